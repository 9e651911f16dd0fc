"""Files on a mounted file system."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamconv.errors import RefusedError, SourceChangedError
from streamconv.storage.files import File, Folder
from streamconv.storage.mounts import HOUSEKEEPING, is_remote
from streamconv.storage.remote import side_by_side

# For a file that is judged by its checksums alone. Clients need not agree on the time of one that was just written.
ANY_VERSION = ""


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
        entries = sorted((e for e in found if not HOUSEKEEPING.fullmatch(e.name)), key=lambda entry: entry.name)
    files = side_by_side(stat, [entry.path for entry in entries if entry.is_file()], f"{url}/")
    return Folder(url, {file.name: file for file in files}, tuple(entry.name for entry in entries if entry.is_dir()))


def stat(path: str) -> File:
    return _identify(path, fresh_status(path))


def fresh_status(path: str) -> os.stat_result:
    """`os.stat`, bypassing a network file system's cache.

    A network client answers `stat` from its cache for up to a minute. Only an open makes it ask the server.
    """
    if is_remote(path):
        with suppress(PermissionError), open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno())
    return os.stat(path)


def read(file: File, start: int, stop: int) -> bytes:
    with opened(file) as descriptor:
        data = os.pread(descriptor, stop - start, start)
    if len(data) != stop - start:
        raise OSError(errno.EIO, "short read", file.url)
    return data


def require_unchanged(file: File) -> None:
    with opened(file):
        pass


def _identify(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, str(status.st_mtime_ns))


def require_same(file: File, descriptor: int) -> None:
    found = _identify(file.url, os.fstat(descriptor))
    if found.size != file.size or file.version not in (found.version, ANY_VERSION):
        raise SourceChangedError.of(file.url)


@contextmanager
def opened(file: File) -> Iterator[int]:
    """Opens a file, and on leaving raises SourceChangedError if it has changed.

    The check comes after the use, so that it covers the bytes that were read.
    """
    try:
        descriptor = os.open(file.url, os.O_RDONLY)
    except FileNotFoundError:
        raise SourceChangedError.of(file.url) from None
    try:
        yield descriptor
        require_same(file, descriptor)
    finally:
        os.close(descriptor)
