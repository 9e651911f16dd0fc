"""Whether a job may write to DST, and where its work goes until it is whole."""

import os

from streamconv.errors import RefusedError, some
from streamconv.execution.engines import inside_ray_job
from streamconv.job import Job, flag
from streamconv.manifest import Manifest
from streamconv.plans import Parts
from streamconv.publishing.outputs import WORK, Output
from streamconv.publishing.versions import INDEX, Versions
from streamconv.sizes import format_size
from streamconv.storage import local
from streamconv.storage.volumes import LocalVolume, nearest_existing, volume_for

# These take one writer for each file, in order, and have no atomic rename.
OBJECT_MOUNTS = ("mountpoint-s3", "s3fs", "gcsfuse", "goofys", "geesefs", "rclone", "blobfuse")
# A worker holds the parts of a task in memory, so tasks are smaller.
S3_PARTS = Parts(smallest=6 << 20, most=10_000, largest_task=24 << 20)


def canonical(location: str) -> str:
    return location.rstrip("/") if "://" in location else local.absolute(location)


class Destination:
    def __init__(self, job: Job) -> None:
        if not job.destination:
            raise RefusedError("The job has no destination. Give `destination`.")
        self.job, self.url = job, canonical(job.destination)
        self.volume = volume_for(self.url)
        self.is_local = isinstance(self.volume, LocalVolume)
        self.parts = Parts() if self.is_local else S3_PARTS
        self.work = f"{self.url}/{WORK}"
        self.versions: Versions | None = None
        if self.is_local and not job.keep_versions:
            parent, name = os.path.split(self.url)
            sibling = os.path.join(parent, f".{name}{WORK}")
            if not os.path.exists(self.url) or (os.path.exists(sibling) and not os.path.ismount(self.url)):
                self.work = sibling

    def survey(self, wanted: Manifest) -> Output:
        """The folder that the output goes to. Refuses if anything of the user's could be lost."""
        if problems := self._misplacements(wanted):
            raise RefusedError(*problems)
        if self.job.keep_versions:
            self.versions = Versions(self.volume, self.url, self.work)
            return self.versions.output_for(wanted)
        output = Output.at(self.volume, self.url)
        if output.is_whole and output.is_of(wanted):
            return output
        if INDEX in output.files:
            raise RefusedError(f"{self.url} holds versions. Give --keep-versions N to add one, or choose another DST.")
        if output.foreign:
            raise RefusedError(
                f"{self.url} holds {some(output.foreign)}, which streamconv did not write. "
                "Move that away, or choose another DST."
            )
        if output.manifest and not self.job.overwrite and (output.edited or not output.is_of(wanted)):
            what = "edited files" if output.is_of(wanted) else "the output of other options or another source"
            raise RefusedError(f"{self.url} holds {what}. Give --overwrite to replace it, or choose another DST.")
        return output

    def require_room(self, size: int) -> None:
        if isinstance(self.volume, LocalVolume) and size > (room := self.volume.room(self.work)):
            raise RefusedError(
                f"The output needs {format_size(size)}, and the disk of {self.url} has {format_size(room)} free. "
                "Free some space, or choose a DST on another disk."
            )

    def _misplacements(self, wanted: Manifest) -> list[str]:
        job, problems = self.job, []
        source = canonical(job.source)
        if is_within(self.url, source) or any(is_within(canonical(file.url), self.url) for file in wanted.source_files):
            problems.append(f"{self.url} is, holds or lies inside the source. Choose a DST apart from it.")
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
            elif (kind := local.file_system(existing)).removeprefix("fuse.").startswith(OBJECT_MOUNTS):
                problems.append(
                    f"{self.url} is on an object store mounted through FUSE ({kind}), which cannot take parallel "
                    "writes. Give DST as s3://bucket/prefix."
                )
        return problems


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
