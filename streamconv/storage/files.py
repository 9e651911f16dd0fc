"""Files and folders, wherever they are stored."""

import importlib
import io
from typing import Any, BinaryIO, Protocol, cast

from msgspec import Struct

from streamconv.errors import RefusedError

Buffer = bytes | bytearray | memoryview

STORES = {"": "local", "hf": "hub", "s3": "s3"}
READ_AHEAD = 64 << 10


class File(Struct, frozen=True, gc=False, cache_hash=True):
    """One version of a file. Reading it after it has changed raises SourceChangedError."""

    url: str
    size: int
    version: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None else min(stop, self.size)
        return store_for(self.url).read(self, start, stop) if start < stop else b""

    def open(self, start: int = 0, stop: int | None = None) -> BinaryIO:
        """A part of the file as a seekable stream, for libraries that want one."""
        return io.BufferedReader(_Stream(self, start, self.size if stop is None else stop), READ_AHEAD)


class Folder(Struct, frozen=True):
    """A listing, taken once, so that a job sees one state of its source."""

    url: str
    files: dict[str, File]
    folders: tuple[str, ...]

    @staticmethod
    def at(location: str) -> "tuple[Folder, str]":
        """The folder that a user named. If they named a file: its folder, and its name."""
        url, name = store_for(location).resolve(location)
        return store_for(url).listing(url), name

    def child(self, name: str) -> "Folder":
        return store_for(self.url).listing(f"{self.url}/{name}")

    def parent(self) -> "Folder":
        return store_for(self.url).listing(self.url.rpartition("/")[0] or "/")

    def walk(self) -> dict[str, File]:
        """Every file below, by relative path."""
        found = dict(self.files)
        for name in self.folders:
            found |= {f"{name}/{path}": file for path, file in self.child(name).walk().items()}
        return found


class Store(Protocol):
    def resolve(self, location: str) -> tuple[str, str]: ...
    def listing(self, url: str) -> Folder: ...
    def read(self, file: File, start: int, stop: int) -> bytes: ...


def store_for(url: str) -> Store:
    """The store that reads URLs of this scheme.

    Stores are imported on first use: their client libraries take longer to load than a small job takes to run.
    """
    scheme = url.partition("://")[0] if "://" in url else ""
    if scheme not in STORES:
        known = " or ".join(f"{name}://" for name in STORES if name)
        raise RefusedError(f"{scheme}:// is not a storage that streamconv knows. Give a path, {known}.")
    return cast(Store, importlib.import_module(f"streamconv.storage.{STORES[scheme]}"))


class _Stream(io.RawIOBase):
    def __init__(self, file: File, start: int, stop: int) -> None:
        self.file, self.start, self.size, self.position = file, start, stop - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        stop = min(self.position + len(buffer), self.size)
        data = self.file.read(self.start + self.position, self.start + stop)
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
