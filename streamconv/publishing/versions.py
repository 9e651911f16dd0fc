"""`--keep-versions`: a folder under DST for each output, and `latest`, which always names a whole one."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection
from itertools import count

import msgspec

from streamconv import manifest as manifests
from streamconv.errors import RefusedError, StreamconvError, cause_of, some
from streamconv.job import Job
from streamconv.manifest import LATEST, VERSION_NAME, VERSIONS, Manifest, iteration_of_version
from streamconv.publishing.edits import Edits, Verdict
from streamconv.publishing.outputs import Output, contents, remove_if_empty
from streamconv.storage import mounts
from streamconv.storage.volumes import LINK, Volume

log = logging.getLogger("streamconv")

KEEP = "KEEP"


class Index(msgspec.Struct, omit_defaults=True):
    """The folders that streamconv made here, oldest first. It removes no others.

    `promoted` is the one that `latest` names in place of the newest, until a newer one comes.
    """

    versions: list[str]
    promoted: str = ""
    verdicts: dict[str, Verdict] = {}


class Versions:
    def __init__(self, job: Job, volume: Volume, url: str, work: str, edits: Edits) -> None:
        self.job, self.volume, self.url, self.work, self.edits = job, volume, url, work, edits
        try:
            self.index = msgspec.json.decode(volume.get(f"{url}/{VERSIONS}") or b'{"versions": []}', type=Index)
        except msgspec.DecodeError as error:
            raise RefusedError(f"{url}/{VERSIONS} is damaged ({error}). Fix it, or write to another folder.") from None
        edits.verdicts = self.index.verdicts | edits.verdicts
        self.promoted = self.index.promoted
        self.found: dict[str, dict[str, int]] = defaultdict(dict)
        for path, size in contents(volume, url).items():
            name, _, within = path.partition("/")
            self.found[name][within if "/" in path else "."] = size
        self.names = [
            name for name in dict.fromkeys(self.index.versions) if name in self.found and VERSION_NAME.fullmatch(name)
        ]
        self.mount_points = mounts.mount_points()
        self._require_only_versions()

    def output_for(self, wanted: Manifest, outdated: Collection[str]) -> Output:
        """The version that this job made or began, or else a new one."""
        for name in reversed(self.names):
            output = self._output(name)
            if output and output.is_of(wanted) and output.url not in outdated and self._is_usable(output):
                return output
        if wanted.iteration is None:
            last = max((int(name[1:]) for name in self.names if name.startswith("v")), default=0)
            name = f"v{last + 1:06d}"
        else:
            names = (f"iter_{wanted.iteration:07d}" + (f"-{n}" if n > 1 else "") for n in count(1))
            name = next(name for name in names if name not in self.names or not self._holds_files(name))
        return Output.at(self.volume, f"{self.url}/{name}", {})

    def is_backfill(self, output: Output, tracked: int | None) -> bool:
        """Whether the job asked for an iteration before a published one, or for one that the trainer has abandoned.

        `tracked` is the iteration that the source's tracker names. A job that only follows it is never a backfill:
        after a restart from an earlier iteration, the trainer's new saves are the newest.
        """
        iteration = iteration_of_version(output.name)
        if iteration is None or (self.job.iteration is None and iteration == tracked):
            return False
        others = [
            iteration_of_version(name) or 0 for name in self.names if name != output.name and self._holds_files(name)
        ]
        if not others:
            return False
        if tracked is not None and iteration > tracked:
            return True
        if self.names[-1] != output.name and iteration < others[-1]:
            return True
        return any(iteration < other and (tracked is None or other <= tracked) for other in others)

    def enter(self, output: Output, is_backfill: bool) -> None:
        """Adds a version to the index before it is published, so that a later run recognises the folder as its own."""
        name = output.name
        if not is_backfill and self.names[-1:] != [name]:
            self.names, self.promoted = [*(other for other in self.names if other != name), name], ""
        elif name not in self.names:
            later = (
                n
                for n, other in enumerate(self.names)
                if (iteration_of_version(other) or 0) > (iteration_of_version(name) or 0)
            )
            self.names.insert(next(later, len(self.names) - 1), name)
        self.save()

    def move_latest(self, output: Output, is_backfill: bool) -> None:
        if self.job.promote:
            self.promoted = output.name if is_backfill else ""
            self.save()
        elif is_backfill:
            log.warning(
                "%s is older than the newest version, so `latest` stays; --promote moves it. The next run that is no "
                "backfill may prune it, unless you put a KEEP file in it.",
                output.url,
            )
            return
        promoted = self._output(self.promoted) if self.promoted in self.names else None
        self.volume.point(
            f"{self.url}/{LATEST}", (promoted if promoted and promoted.is_whole else output).name, self.work
        )

    def prune(self) -> list[str]:
        """Deletes what is older than the versions to keep, and returns their URLs. A failure is only a warning."""
        kept, pruned = 1, []
        for name in reversed(self.names[:-1]):
            try:
                if self.is_elsewhere(name):
                    continue
                output = Output.at(self.volume, f"{self.url}/{name}", self._contents(name))
                if self._is_kept_by_user(output):
                    continue
                if kept < (self.job.keep_versions or 1) and output.files:
                    if output.is_whole:
                        kept += 1
                elif not self._is_spared(name) and Output.at(self.volume, output.url) == output:  # still unchanged
                    self._delete(output)
                    if output.files:
                        pruned.append(output.url)
            except (OSError, StreamconvError) as error:
                log.warning("%s/%s was not pruned: %s.", self.url, name, cause_of(error))
        return pruned

    def _require_only_versions(self) -> None:
        known = {*self.names, VERSIONS, LATEST} if VERSIONS in self.found else set()
        if foreign := sorted(name for name in self.found.keys() - known if self._holds_files(name)):
            raise RefusedError(
                f"{self.url} holds {some(foreign)}, which is no version. Move that away, or choose another DST."
            )
        latest = self.found.get(LATEST, {".": LINK})
        if latest != {".": LINK} and not (latest.keys() == {"."} and self._holds_a_name(LATEST)):
            raise RefusedError(f"{self.url}/{LATEST} is not the pointer that streamconv made. Move it away.")

    def _holds_a_name(self, name: str) -> bool:
        text = self.volume.get(f"{self.url}/{name}") if self.found[name]["."] < 100 else b""
        return bool(VERSION_NAME.fullmatch((text or b"").decode(errors="replace").strip()))

    def _holds_files(self, name: str) -> bool:
        return any(path and not path.endswith("/") for path in self.found[name])

    def is_elsewhere(self, name: str) -> bool:
        """Whether a version is a link or a mount, which leads to something that the user has moved elsewhere."""
        return "." in self.found[name] or f"{self.url}/{name}" in self.mount_points

    def _contents(self, name: str) -> dict[str, int]:
        return {path: size for path, size in self.found[name].items() if path}

    def _output(self, name: str) -> Output | None:
        """The version `name`, or None if it cannot be read, which must not hold up the next version."""
        found = None if self.is_elsewhere(name) else self._contents(name)
        try:
            return Output.at(self.volume, f"{self.url}/{name}", found)
        except (RefusedError, PermissionError):
            return None

    def _is_usable(self, output: Output) -> bool:
        """Whether a version can serve as the job's result, or as a folder that the job may complete."""
        if output.is_whole:
            return not output.misleading
        return not (self.is_elsewhere(output.name) or output.foreign or self.edits.of(output))

    def _is_kept_by_user(self, output: Output) -> bool:
        """Whether the user marked a version with KEEP, or changed it. Such a version stays, and is not counted."""
        if any(path.partition("/")[0] == KEEP for path in (*output.foreign, *output.empty_folders)):
            return True
        if theirs := output.foreign + output.foreign_folders or self.edits.of(output):
            log.warning("%s stays, because someone added or edited %s.", output.url, some(theirs))
        return bool(theirs)

    def _is_spared(self, name: str) -> bool:
        iteration, every = iteration_of_version(name), self.job.keep_every
        return name == self.promoted or (every is not None and iteration is not None and iteration % every == 0)

    def _delete(self, output: Output) -> None:
        """Deletes a version: first the file that loaders open first, and last the manifest."""
        volume, url = self.volume, output.url
        volume.require_removable(url, list(output.files))
        if output.files:
            log.info("Deleting %s, which is older than the %s versions to keep.", url, self.job.keep_versions)
        volume.remove(url, output.entry)
        volume.remove(url, [*(path for path in output.own if path not in output.entry), *output.empty_folders])
        volume.remove(url, [manifests.NAME])
        remove_if_empty(url)
        if not os.path.isdir(url):  # NFS keeps a file there while a reader has it open
            self.names.remove(output.name)

    def save(self) -> None:
        verdicts = {name: verdict for name, verdict in self.edits.verdicts.items() if name in self.names}
        index = Index(list(self.names), self.promoted, verdicts)
        if index != self.index:
            self.volume.put(f"{self.url}/{VERSIONS}", msgspec.json.encode(index), self.work)
            self.index = index
