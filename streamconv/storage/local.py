"""Files on a mounted file system."""

import errno
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamconv.errors import RefusedError, SourceChangedError
from streamconv.storage.files import File, Folder


def absolute(path: str) -> str:
    whole = os.path.realpath(os.path.expanduser(path))
    if re.search("[\ud800-\udfff]", whole):
        raise RefusedError(f"The path {whole} is not UTF-8, which a manifest cannot record. Rename it.")
    return whole


def resolve(location: str) -> tuple[str, str]:
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        return absolute(path), ""
    if os.path.isfile(path):  # not resolved itself: in a hub cache it links to a nameless blob
        return absolute(os.path.dirname(path)), os.path.basename(path)
    hint = f" For a model on the Hugging Face Hub, write hf://{location}." if location.count("/") == 1 else ""
    raise RefusedError(f"{location} does not exist. Check the path.{hint}")


def listing(url: str) -> Folder:
    with os.scandir(url) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    files = {entry.name: _identify(entry.path, entry.stat()) for entry in entries if entry.is_file()}
    return Folder(url, files, tuple(entry.name for entry in entries if entry.is_dir()))


def stat(path: str) -> File:
    return _identify(path, os.stat(path))


def read(file: File, start: int, stop: int) -> bytes:
    with opened(file) as descriptor:
        data = os.pread(descriptor, stop - start, start)
    if len(data) != stop - start:
        raise OSError(errno.EIO, "short read", file.url)
    return data


def require_unchanged(file: File) -> None:
    with opened(file):
        pass


@functools.cache
def file_system(path: str) -> str:
    """The type of the file system that holds `path`, or "" where the system has no /proc to tell."""
    table = Path("/proc/self/mounts")
    if not table.exists():
        return ""
    mounts = {}
    for line in os.fsdecode(table.read_bytes()).splitlines():
        device, point, kind, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
        mounts[point] = f"fuse.{device}" if kind == "fuse" else kind
    return next((mounts[str(p)] for p in (Path(path), *Path(path).parents) if str(p) in mounts), "")


def _identify(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, str(status.st_mtime_ns))


def require_same(file: File, descriptor: int) -> None:
    if _identify(file.url, os.fstat(descriptor)) != file:
        raise SourceChangedError.of(file.url)


@contextmanager
def opened(file: File) -> Iterator[int]:
    """The identity is checked after the use, so that it vouches for the bytes that were read."""
    try:
        descriptor = os.open(file.url, os.O_RDONLY)
    except FileNotFoundError:
        raise SourceChangedError.of(file.url) from None
    try:
        yield descriptor
        require_same(file, descriptor)
    finally:
        os.close(descriptor)
