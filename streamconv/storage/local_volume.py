"""Writing to a mounted file system. A draft is a file in a staging folder, and a rename commits it."""

import errno
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from streamconv.storage import huge_pages, libc, local, mounts
from streamconv.storage.files import Buffer
from streamconv.storage.remote import side_by_side
from streamconv.storage.volumes import LINK, UNREADABLE, Receipt

MOST_BUFFERS = 1024  # in one call of pwritev
SAMPLE = 16  # bytes in a receipt


class LocalWriter:
    """Writes a range of a local draft.

    Its receipts are samples from near the two ends of the range. Neither is all zeros, as a lost write would be.
    """

    def __init__(self, descriptor: int, start: int) -> None:
        self.descriptor, self.position = descriptor, start
        self.receipts: list[Receipt] = []

    def write(self, buffers: list[Buffer]) -> None:
        if not buffers:
            return
        if not self.receipts:
            self._sample_first(buffers)
        waiting = deque(buffers)
        while waiting:
            count = os.pwritev(self.descriptor, list(islice(waiting, MOST_BUFFERS)), self.position)
            libc.start_writeback(self.descriptor, self.position, count)
            self.position += count
            while waiting and count >= len(waiting[0]):
                count -= len(waiting.popleft())
            if count:
                waiting[0] = waiting[0][count:]
        if any(last := buffers[-1][-SAMPLE:]):
            self.receipts[1:] = [(self.position - len(last), last.hex())]

    def _sample_first(self, buffers: list[Buffer]) -> None:
        position = self.position
        for data in buffers:
            at = 0 if any(data[:SAMPLE]) or not data else int(np.frombuffer(data, np.uint8).argmax())
            if any(sample := data[at : at + SAMPLE]):
                self.receipts.append((position + at, sample.hex()))
                return
            position += len(data)


class LocalVolume:
    def files(self, url: str) -> dict[str, int]:
        found: dict[str, int] = {}
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(url) as listing:
            entries = [entry for entry in listing if not mounts.HOUSEKEEPING.fullmatch(entry.name)]
        for entry in entries:
            if entry.is_symlink():
                found[entry.name] = LINK
            elif entry.is_dir():
                found |= self._within(entry)
            else:
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat().st_size
        return found

    def _within(self, entry: os.DirEntry[str]) -> dict[str, int]:
        try:
            return {f"{entry.name}/{path}": size for path, size in (self.files(entry.path) or {"": 0}).items()}
        except PermissionError:
            return {entry.name: UNREADABLE}

    def stamps(self, url: str, paths: Sequence[str]) -> list[str]:
        def stamp(path: str) -> str:
            with suppress(FileNotFoundError):
                status = local.fresh_status(f"{url}/{path}")
                return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            return ""

        return side_by_side(stamp, paths, f"{url}/")

    def get(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Path(url).read_bytes()
        return None

    def put(self, url: str, data: bytes, scratch: str = "") -> None:
        path = Path(f"{scratch}/next" if scratch else url)
        if scratch:
            path.unlink(missing_ok=True)  # a killed run may have left a link here
        try:
            path.write_bytes(data)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        if scratch:
            sync(str(path))
            move({str(path): url})

    def claim(self, url: str, data: bytes) -> bool:
        os.makedirs(os.path.dirname(url), exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError), open(url, "xb") as stream:
            return stream.write(data) == len(data)
        return False

    def point(self, url: str, name: str, scratch: str) -> None:
        Path(scratch, "next").unlink(missing_ok=True)
        os.symlink(name, f"{scratch}/next")
        move({f"{scratch}/next": url})

    def require_removable(self, folder: str, paths: Sequence[str]) -> None:
        parents = {str(Path(folder, above)) for path in paths for above in Path(path).parents}
        inside = parents - {folder} | {f"{folder}/{path}" for path in paths}
        if mounted := sorted(inside & mounts.mount_points().keys()):
            raise OSError(errno.EBUSY, "something is mounted there, and nothing is deleted through a mount", mounted[0])
        for parent in sorted(parents):
            _require_no_link(parent)
            if os.path.isdir(parent) and not os.access(parent, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "the folder is not writable", parent)

    def remove(self, folder: str, paths: Sequence[str]) -> None:
        for path in paths:
            _require_no_link(os.path.dirname(f"{folder}/{path}"))
            if not path.endswith("/"):
                Path(folder, path).unlink(missing_ok=True)
        remove_empty_folders(folder, paths)
        with suppress(FileNotFoundError):
            sync(folder)

    def draft(self, url: str, size: int, staged_at: str) -> str:
        os.makedirs(os.path.dirname(staged_at), exist_ok=True)
        with open(staged_at, "xb") as stream:
            stream.truncate(size)  # fallocate is serial on tmpfs and absent on NFS 4.1
        return staged_at

    def is_draft(self, draft: str, size: int) -> bool:
        """Whether `draft` is a file of this size with no second name.

        One with a second name, by a link of either kind, may be someone's file, and is not written to.
        """
        if not os.path.isfile(draft) or os.path.realpath(draft) != draft:
            return False
        status = local.fresh_status(draft)
        return status.st_size == size and status.st_nlink <= 1

    @contextmanager
    def writer(self, draft: str, start: int, stop: int, part_size: int) -> Iterator[LocalWriter]:
        # Write-only, or an NFS client may read a page and write it back. Never created here: after publishing
        # the path is gone, and a worker that wakes up late fails.
        descriptor = os.open(draft, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            if mounts.file_system(os.path.dirname(draft)) == "tmpfs":
                huge_pages.request(draft, start, stop)
            yield LocalWriter(descriptor, start)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def unconfirmed(self, draft: str, receipts: Sequence[Receipt]) -> set[Receipt]:
        with open(draft, "rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                if mounts.is_remote(draft):  # so that the server answers, and not this host's cache
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            found = side_by_side(lambda receipt: os.pread(file.fileno(), SAMPLE, receipt[0]).hex(), receipts, draft)
        return {receipt for receipt, data in zip(receipts, found, strict=True) if not data.startswith(receipt[1])}

    def room(self, url: str) -> int:
        """Free bytes for the folder `url`, counting those that its files take."""
        taken = 0
        for path in self.files(url):
            with suppress(FileNotFoundError):
                taken += os.lstat(f"{url}/{path}").st_blocks * 512
        return shutil.disk_usage(nearest_existing(url)).free + taken


def move(targets: Mapping[str, str]) -> None:
    """Renames each path to its target, durably."""
    changed = {os.path.dirname(path) for pair in targets.items() for path in pair}
    for folder in {os.path.dirname(target) for target in targets.values()}:
        changed |= {str(path.parent) for path in (Path(folder), *Path(folder).parents) if not path.exists()}
        os.makedirs(folder, exist_ok=True)
    for path, target in targets.items():
        os.replace(path, target)
    for folder in changed:
        sync(folder)


def remove_empty_folders(top: str, paths: Iterable[str]) -> None:
    """Removes the empty folders below `top` on the way to `paths`."""
    for folder in sorted({os.path.dirname(path) for path in paths}, reverse=True):
        with suppress(OSError):
            _require_no_link(f"{top}/{folder}".rstrip("/"))
            for parent in (Path(folder), *Path(folder).parents)[:-1]:
                Path(top, parent).rmdir()


def nearest_existing(path: str) -> str:
    return next(str(parent) for parent in (Path(path), *Path(path).parents) if parent.exists())


def sync(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder that may be written to and not read
        return os.sync()
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_no_link(folder: str) -> None:
    """Raises OSError if `folder` is reached through a symbolic link.

    DST itself is resolved beforehand, so a link on the way is one that someone put inside it.
    """
    if os.path.realpath(folder) != folder:
        raise OSError(errno.ELOOP, "it is reached through a link, and nothing is deleted through one", folder)
