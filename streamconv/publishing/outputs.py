"""A folder that may hold an output of streamconv, as it is found."""

import os
from contextlib import suppress

from msgspec import Struct

from streamconv import manifest as manifests
from streamconv.manifest import Manifest
from streamconv.storage.volumes import Volume

WORK = ".streamconv"
NOT_CONTENT = (f"{WORK}/", "lost+found/")


class Output(Struct, frozen=True):
    url: str
    files: dict[str, int]
    manifest: Manifest | None

    @staticmethod
    def at(volume: Volume, url: str) -> "Output":
        files = {path: size for path, size in volume.files(url).items() if not path.startswith(NOT_CONTENT)}
        data = volume.get(f"{url}/{manifests.NAME}") if manifests.NAME in files else None
        return Output(url, files, None if data is None else manifests.decode(data, url))

    @property
    def listed(self) -> dict[str, int]:
        return {file.path: file.size for file in self.manifest.files} if self.manifest else {}

    @property
    def foreign(self) -> list[str]:
        """NFS keeps a deleted file under a name of its own while a reader has it open."""
        others = self.files.keys() - self.listed.keys() - {manifests.NAME}
        return sorted(path for path in others if not os.path.basename(path).startswith(".nfs"))

    @property
    def is_whole(self) -> bool:
        return self.manifest is not None and self.listed.items() <= self.files.items()

    @property
    def edited(self) -> list[str]:
        return [path for path, size in self.listed.items() if self.files.get(path, size) != size]

    def is_of(self, wanted: Manifest) -> bool:
        return self.manifest is not None and self.manifest.is_of_same_job(wanted)

    def withdraw(self, volume: Volume, but: frozenset[str] = frozenset()) -> None:
        """Removes the listed files that were found here, the one that loaders open first before the others."""
        if self.manifest:
            paths = sorted((self.listed.keys() & self.files.keys()) - but)
            volume.remove(self.url, [path for path in paths if path == self.manifest.entry])
            volume.remove(self.url, [path for path in paths if path != self.manifest.entry])


def remove_if_empty(url: str) -> None:
    with suppress(OSError):
        os.rmdir(url)
