"""Storage that outputs are written to."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Protocol, cast

from streamconv.errors import RefusedError
from streamconv.storage import huge_pages, libc, local
from streamconv.storage.files import Buffer, store_for

Write = Callable[[list[Buffer]], None]
MOST_BUFFERS = 1024  # in one call of pwritev


class Volume(Protocol):
    """A draft is a file that many workers fill, and that nobody sees at its URL until it is committed."""

    def files(self, url: str) -> dict[str, int]:
        """The size of everything below `url`, by relative path. Links are listed and not followed."""

    def get(self, url: str) -> bytes | None: ...

    def put(self, url: str, data: bytes, scratch: str = "") -> None:
        """With a `scratch` folder on the same volume, atomically and durably."""

    def claim(self, url: str, data: bytes) -> bool:
        """Create `url` unless it exists."""

    def point(self, url: str, name: str, scratch: str) -> None:
        """Make `url` stand for its sibling `name`, atomically."""

    def remove(self, folder: str, paths: Sequence[str]) -> None:
        """Also removes the folders that this leaves empty below `folder`."""

    def draft(self, url: str, size: int, staged_at: str) -> str: ...
    def is_draft(self, draft: str) -> bool: ...
    def writer(self, draft: str, number: int, start: int, stop: int) -> AbstractContextManager[Write]: ...
    def commit(self, draft: str, url: str) -> None: ...

    def abandon(self, url: str) -> None:
        """Give up every draft for `url`."""


def volume_for(url: str) -> Volume:
    if "://" not in url:
        return LocalVolume()
    if not url.startswith("s3://"):
        raise RefusedError(f"streamconv cannot write to {url}. Give a folder or s3://bucket/prefix.")
    return cast(Volume, store_for(url))


class LocalVolume:
    def files(self, url: str) -> dict[str, int]:
        found = {}
        for folder, folders, names in os.walk(url):
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            for path in (f"{folder}/{name}" for name in names + links):
                with suppress(FileNotFoundError):
                    found[os.path.relpath(path, url)] = os.lstat(path).st_size
        return found

    def get(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(url).read_bytes()
        return None

    def put(self, url: str, data: bytes, scratch: str = "") -> None:
        path = Path(f"{scratch}/next" if scratch else url)
        path.parent.mkdir(parents=True, exist_ok=True)
        if scratch:
            path.unlink(missing_ok=True)  # a killed run may have left a link here
        path.write_bytes(data)
        if scratch:
            sync(str(path))
            self.commit(str(path), url)

    def claim(self, url: str, data: bytes) -> bool:
        os.makedirs(os.path.dirname(url), exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError), open(url, "xb") as stream:
            return stream.write(data) == len(data)
        return False

    def point(self, url: str, name: str, scratch: str) -> None:
        Path(scratch, "next").unlink(missing_ok=True)
        os.symlink(name, f"{scratch}/next")
        self.commit(f"{scratch}/next", url)

    def remove(self, folder: str, paths: Sequence[str]) -> None:
        for path in paths:
            Path(folder, path).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(path).parents[:-1]:
                    Path(folder, parent).rmdir()
        with suppress(FileNotFoundError):
            sync(folder)

    def draft(self, url: str, size: int, staged_at: str) -> str:
        os.makedirs(os.path.dirname(staged_at), exist_ok=True)
        Path(staged_at).unlink(missing_ok=True)  # a new inode, which no worker of an earlier run has open
        with open(staged_at, "xb") as stream:
            stream.truncate(size)  # fallocate is serial on tmpfs and absent on NFS 4.1
        return staged_at

    def is_draft(self, draft: str) -> bool:
        return os.path.isfile(draft)

    @contextmanager
    def writer(self, draft: str, number: int, start: int, stop: int) -> Iterator[Write]:
        # Write-only, or an NFS client may read a page and write it back. Never created here: after publishing
        # the path is gone, and a worker that wakes up late fails.
        descriptor = os.open(draft, os.O_WRONLY)

        def write(buffers: list[Buffer]) -> None:
            nonlocal start
            waiting = deque(buffers)
            while waiting:
                count = os.pwritev(descriptor, list(islice(waiting, MOST_BUFFERS)), start)
                libc.start_writeback(descriptor, start, count)
                start += count
                while waiting and count >= len(waiting[0]):
                    count -= len(waiting.popleft())
                if count:
                    waiting[0] = waiting[0][count:]

        try:
            if local.file_system(os.path.dirname(draft)) == "tmpfs":
                huge_pages.request(draft, start, stop)
            yield write
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def commit(self, draft: str, url: str) -> None:
        folder = os.path.dirname(url)
        new = [str(path) for path in (Path(folder), *Path(folder).parents) if not path.exists()]
        os.makedirs(folder, exist_ok=True)
        os.replace(draft, url)
        for changed in folder, *map(os.path.dirname, new):
            sync(changed)

    def abandon(self, url: str) -> None:
        """A local draft goes with the staging folder that holds it."""

    def commit_folder(self, staged: str, url: str) -> None:
        for folder, _, _ in os.walk(staged):
            sync(folder)
        self.commit(staged, url)

    def room(self, url: str) -> int:
        """Free bytes for the folder `url`, counting those that its files take."""
        taken = 0
        for path in self.files(url):
            with suppress(FileNotFoundError):
                taken += os.lstat(f"{url}/{path}").st_blocks * 512
        return shutil.disk_usage(nearest_existing(url)).free + taken


def nearest_existing(path: str) -> str:
    return next(str(parent) for parent in (Path(path), *Path(path).parents) if parent.exists())


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
