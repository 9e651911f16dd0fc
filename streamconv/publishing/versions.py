"""`--keep-versions`: a folder under DST for each output, and `latest`, which always names a whole one."""

import logging
import os
import re
from itertools import count

import msgspec

from streamconv import manifest as manifests
from streamconv.errors import RefusedError, some
from streamconv.manifest import Manifest
from streamconv.publishing.outputs import NOT_CONTENT, Output, remove_if_empty
from streamconv.storage.volumes import Volume

log = logging.getLogger("streamconv")

INDEX, LATEST, KEEP = "streamconv-versions.json", "latest", "KEEP"


class Index(msgspec.Struct):
    """The folders that streamconv made here, oldest first. It removes no others."""

    versions: list[str]


class Versions:
    def __init__(self, volume: Volume, url: str, work: str) -> None:
        self.volume, self.url, self.work = volume, url, work
        try:
            names = msgspec.json.decode(volume.get(f"{url}/{INDEX}") or b'{"versions": []}', type=Index).versions
        except msgspec.DecodeError as error:
            raise RefusedError(f"{url}/{INDEX} is damaged ({error}). Mend it, or write to another folder.") from None
        present = {path.partition("/")[0] for path in volume.files(url) if not path.startswith(NOT_CONTENT)}
        if foreign := sorted(present - ({*names, INDEX, LATEST} if INDEX in present else set())):
            raise RefusedError(
                f"{url} holds {some(foreign)}, which is no version. Move that away, or choose another DST."
            )
        self.names = [name for name in names if name in present - {INDEX, LATEST}]
        # A run that was killed while it pruned leaves folders with no file.
        self.emptied = [name for name in names if name not in present and re.fullmatch(r"(v|iter_)[\d-]+", name)]

    def output_for(self, wanted: Manifest) -> Output:
        """The version that this job made or began, or else a new one."""
        for name in reversed(self.names):
            output = self._output(name)
            if output.is_of(wanted) and not output.edited and (output.is_whole or not output.foreign):
                return output
        if wanted.iteration is None:
            last = max((int(name[1:]) for name in self.names if name[1:].isdecimal()), default=0)
            return self._output(f"v{last + 1:06d}")
        names = (f"iter_{wanted.iteration:07d}" + (f"-{n}" if n > 1 else "") for n in count(1))
        return self._output(next(name for name in names if name not in self.names))

    def enter(self, output: Output) -> None:
        name = output.url.rpartition("/")[2]
        self._record([*(other for other in self.names if other != name), name])

    def advance(self, keep: int) -> None:
        """Point to the newest, then prune. A version that the user marked or changed stays, and is not counted."""
        self.volume.point(f"{self.url}/{LATEST}", self.names[-1], self.work)
        kept, gone = 1, []
        for name in reversed(self.names[:-1]):
            output = self._output(name)
            if theirs := output.foreign + output.edited:
                if KEEP not in theirs:
                    log.warning("%s stays, because someone added or edited %s.", output.url, some(theirs))
            elif output.is_whole and kept < keep:
                kept += 1
            else:
                output.withdraw(self.volume)
                self.volume.remove(output.url, [manifests.NAME])
                _remove_empty_folders(output.url)
                gone += [] if self.volume.files(output.url) else [name]
        self._record([name for name in self.names if name not in gone])

    def _output(self, name: str) -> Output:
        return Output.at(self.volume, f"{self.url}/{name}")

    def _record(self, names: list[str]) -> None:
        while self.emptied:
            _remove_empty_folders(f"{self.url}/{self.emptied.pop()}")
        if names != self.names:
            self.volume.put(f"{self.url}/{INDEX}", msgspec.json.encode(Index(names)), self.work)
        self.names = names


def _remove_empty_folders(url: str) -> None:
    for folder, _, _ in os.walk(url, topdown=False):
        remove_if_empty(folder)
