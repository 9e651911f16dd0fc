"""A folder that may hold an output of streamconv, as it is found."""

import os
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from streamconv import manifest as manifests
from streamconv.manifest import Manifest
from streamconv.storage.mounts import HOUSEKEEPING
from streamconv.storage.volumes import Volume
from streamconv.strays import misleading

WORK = ".streamconv"
LEFT_BY_FILE_BROWSERS = (".DS_Store", "Thumbs.db")


class Output(Struct, frozen=True):
    url: str
    files: dict[str, int]
    empty_folders: tuple[str, ...]
    manifest: Manifest | None

    @staticmethod
    def at(volume: Volume, url: str, found: Mapping[str, int] | None = None) -> "Output":
        """Lists the folder at `url` and reads its manifest. `found` is its `contents`, if they are known already."""
        found = contents(volume, url) if found is None else found
        data = volume.get(f"{url}/{manifests.NAME}") if manifests.NAME in found else None
        return Output(
            url=url,
            files={path: size for path, size in found.items() if not path.endswith("/")},
            empty_folders=tuple(sorted(path for path in found if path.endswith("/"))),
            manifest=None if data is None else manifests.decode(data, url),
        )

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def listed(self) -> dict[str, int]:
        return {file.path: file.size for file in self.manifest.files} if self.manifest else {}

    @property
    def own(self) -> list[str]:
        """The listed files that are there."""
        return sorted(self.listed.keys() & self.files.keys())

    @property
    def entry(self) -> list[str]:
        """The file that loaders open first, if it is there."""
        return [self.manifest.entry] if self.manifest and self.manifest.entry in self.own else []

    @property
    def foreign(self) -> list[str]:
        return sorted(self.files.keys() - self.listed.keys() - {manifests.NAME})

    @property
    def foreign_folders(self) -> list[str]:
        """The empty folders that no listed file belongs in."""
        listed = self.listed
        return [name for name in self.empty_folders if listed and not any(path.startswith(name) for path in listed)]

    @property
    def misleading(self) -> dict[str, str]:
        return misleading(self.listed, self.foreign)

    @property
    def resized(self) -> list[str]:
        return [path for path, size in self.listed.items() if self.files.get(path, size) != size]

    @property
    def is_whole(self) -> bool:
        return self.manifest is not None and self.listed.items() <= self.files.items()

    def is_of(self, wanted: Manifest) -> bool:
        return self.manifest is not None and self.manifest.is_of_same_job(wanted)


def contents(volume: Volume, url: str) -> dict[str, int]:
    """The size of each file below `url` that is an output's or the user's.

    A folder with nothing but a file browser's notes counts as empty.
    """
    found = {}
    for path, size in volume.files(url).items():
        folder, _, name = path.rpartition("/")
        if name not in LEFT_BY_FILE_BROWSERS:
            found[path] = size
        elif folder:
            found[f"{folder}/"] = 0
    return {path: size for path, size in found.items() if _is_content(path)}


def _is_content(path: str) -> bool:
    """False for streamconv's work in progress, and for what the system leaves there. Those are never the user's."""
    names = path.split("/")
    return names[0] != WORK and not any(map(HOUSEKEEPING.fullmatch, names))


def remove_if_empty(url: str) -> None:
    with suppress(OSError):
        os.rmdir(url)
