"""Storage where each access is a round trip to a server, so that several should be under way at once."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from streamconv.storage import libc, local
from streamconv.storage.files import File

LOCAL_FILE_SYSTEMS = {"", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
REQUESTS_IN_FLIGHT = 16
T = TypeVar("T")
R = TypeVar("R")


def is_remote(url: str) -> bool:
    return "://" in url or local.file_system(os.path.dirname(url)) not in LOCAL_FILE_SYSTEMS


def side_by_side(request: Callable[[T], R], items: Sequence[T], url: str) -> list[R]:
    """`url` is on the storage that the requests go to. If that is local, they take turns."""
    if len(items) < 2 or not is_remote(url):
        return [request(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    libc.share_one_heap()
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(request, items))


def read_many(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    return side_by_side(lambda request: File.read(*request), ranges, ranges[0][0].url) if ranges else []
