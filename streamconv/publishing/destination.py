"""Whether a job may write to DST, and where its work goes until it is whole."""

import os
from pathlib import Path

from streamconv.errors import RefusedError, cause_of, some
from streamconv.execution.engines import inside_ray_job
from streamconv.job import Job, flag
from streamconv.manifest import VERSIONS, Manifest, stays_inside
from streamconv.plans import Parts
from streamconv.publishing.edits import Edits
from streamconv.publishing.outputs import WORK, Output
from streamconv.publishing.versions import Versions
from streamconv.sizes import format_size
from streamconv.storage import local, mounts
from streamconv.storage.local_volume import LocalVolume, nearest_existing
from streamconv.storage.volume_choice import volume_for
from streamconv.storage.volumes import UNREADABLE

# A worker holds a part of each of its files in memory. R2 takes only equal parts, and any store takes those.
S3_PARTS = Parts(smallest=6 << 20, largest=24 << 20, most=10_000, are_equal=True)


def canonical(location: str) -> str:
    return location.rstrip("/") if "://" in location else local.absolute(location)


class Destination:
    """DST, as one job sees it. `tracked` is the iteration that the source's tracker names.

    `outdated` has the outputs of this job that another release wrote otherwise than this one does, and how.
    """

    def __init__(self, job: Job, wanted: Manifest, tracked: int | None) -> None:
        if not job.destination:
            raise RefusedError("The job has no destination. Give `destination`.")
        self.job, self.wanted, self.tracked, self.url = job, wanted, tracked, canonical(job.destination)
        if "://" in self.url and not stays_inside(self.url.partition("://")[2]):
            raise RefusedError(f"{self.url} has an empty part, `.` or `..`. Is a variable in it not set?")
        self.volume = volume_for(self.url)
        self.is_local = isinstance(self.volume, LocalVolume)
        self.parts = Parts() if self.is_local else S3_PARTS
        self.work = f"{self.url}/{WORK}"
        self.edits = Edits(job, self.volume)
        self.outdated: dict[str, str] = {}
        self.versions: Versions | None = None
        if self.is_local and not job.keep_versions:
            parent, name = os.path.split(self.url)
            sibling = os.path.join(parent, f".{name}{WORK}")
            if not os.path.exists(self.url) or (os.path.exists(sibling) and not os.path.ismount(self.url)):
                self.work = sibling
        self.source_folders = {os.path.dirname(canonical(file.url)) for file in wanted.source_files if "/" in file.url}

    def survey(self) -> Output:
        """Looks at DST, and returns the folder that the output goes to. Refuses if a user's file could be lost."""
        if problems := self._inapplicable_options() + self._misplacements():
            raise RefusedError(*problems)
        if self.job.keep_versions:
            self.versions = Versions(self.job, self.volume, self.url, self.work, self.edits)
            output = self.versions.output_for(self.wanted, self.outdated)
        else:
            output = Output.at(self.volume, self.url)
        if not self.is_done(output):
            self._require_replaceable(output)
        return output

    def is_done(self, output: Output) -> bool:
        is_sound = output.is_whole and not output.misleading
        return is_sound and output.is_of(self.wanted) and output.url not in self.outdated

    def require_room(self, size: int) -> None:
        if isinstance(self.volume, LocalVolume) and size > (room := self.volume.room(self.work)):
            raise RefusedError(
                f"The output needs {format_size(size)}, and the disk of {self.url} has {format_size(room)} free. "
                "Free some space, or choose a DST on another disk."
            )

    def overlap(self) -> str:
        return f"{self.url} is, holds or lies inside the source. Choose a DST apart from it."

    def _require_replaceable(self, output: Output) -> None:
        url, move_it = output.url, "Move that away, or choose another DST."
        if VERSIONS in output.files:
            raise RefusedError(f"{url} holds versions. Give --keep-versions N to add one, or choose another DST.")
        if output.misleading and output.is_whole and output.is_of(self.wanted):
            raise RefusedError(*(f"In {url}, {problem} {move_it}" for problem in output.misleading.values()))
        if unreadable := [path for path, size in output.files.items() if size == UNREADABLE]:
            raise RefusedError(f"In {url}, {some(unreadable)} may not be read. Change that, or choose another DST.")
        if output.foreign:
            raise RefusedError(f"{url} holds {some(output.foreign)}, which streamconv did not write. {move_it}")
        if output.manifest and not self.job.overwrite and (what := self._worth_keeping(output)):
            raise RefusedError(f"{url} holds {what}. Give --overwrite to replace it, or choose another DST.")
        try:
            self.volume.require_removable(url, output.own)
        except OSError as error:
            raise RefusedError(
                f"The output in {url} cannot be replaced ({cause_of(error)}). Change that, or choose another DST."
            ) from None

    def _worth_keeping(self, output: Output) -> str:
        if not output.is_of(self.wanted):
            return "the output of other options or another source"
        if output.url in self.outdated:
            return self.outdated[output.url]
        edited = self.edits.of(output)
        return f"edited files ({some(edited)})" if edited else ""

    def _inapplicable_options(self) -> list[str]:
        problems = []
        for option in [option for option in ("keep_every", "promote") if getattr(self.job, option)]:
            if not self.job.keep_versions:
                problems.append(f"{flag(option)} means nothing without --keep-versions. Add that, or leave it out.")
            elif self.wanted.iteration is None:
                problems.append(f"{flag(option)} means nothing for a source that has no iteration. Leave it out.")
        return problems

    def _misplacements(self) -> list[str]:
        job, problems = self.job, []
        if self._overlaps_source():
            problems.append(self.overlap())
        for option, path in ("destination", job.destination), ("metrics_file", job.metrics_file):
            if inside_ray_job() and path and "://" not in path and not os.path.isabs(os.path.expanduser(path)):
                problems.append(
                    f"{flag(option)} {path} is relative, and in a Ray job that is a scratch folder which Ray deletes. "
                    "Give an absolute path on shared storage."
                )
        if self.is_local:
            existing = nearest_existing(self.url)
            if not os.path.isdir(existing):
                problems.append(f"{existing} is a file. Choose a DST that is a folder, or does not exist yet.")
            elif not os.access(existing, os.W_OK):
                problems.append(f"{existing} is not writable. Change its permissions, or choose another DST.")
            elif mounts.is_object_store(existing):
                problems.append(
                    f"{self.url} is on an object store mounted through FUSE ({mounts.file_system(existing)}), which "
                    "cannot take parallel writes. Give DST as s3://bucket/prefix."
                )
            for path in self.work, f"{self.work}/lease", f"{self.work}/journal":
                if os.path.islink(path):
                    problems.append(f"{path} is a link, where streamconv keeps and deletes its work. Remove the link.")
        return problems

    def _overlaps_source(self) -> bool:
        """Whether DST is, holds or lies inside the source.

        It compares names, and inodes too: a bind mount gives a folder a second path.
        """
        source = canonical(self.job.source)
        if is_within(self.url, source) or any(is_within(folder, self.url) for folder in self.source_folders):
            return True
        if not self.is_local:
            return False
        above = {_identity(str(folder)) for folder in (Path(self.url), *Path(self.url).parents)}
        below = {os.path.dirname(f"{self.url}/{path}") for path in self.volume.files(self.url)}
        holders = {_identity(folder) for folder in self.source_folders}
        return bool(({_identity(source)} & above | holders & set(map(_identity, below))) - {None})


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _identity(path: str) -> tuple[int, int] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino
