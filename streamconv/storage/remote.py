"""Storage where each access is a round trip to a server, so that several should be under way at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from streamconv.storage import libc, ulimits
from streamconv.storage.files import File
from streamconv.storage.mounts import is_remote

REQUESTS_IN_FLIGHT = 16  # for each caller
T = TypeVar("T")
R = TypeVar("R")


class _Threads:
    """The budget of threads for requests.

    Each request has a file or a socket open. So all callers together get a quarter of the spare descriptors.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lent = self.most = 0

    @contextmanager
    def borrowed(self, wanted: int) -> Iterator[int]:
        """Lends up to `wanted` threads, as many as are free. It never waits: a request may make requests of its own."""
        with self.lock:
            if not self.lent:
                self.most = ulimits.spare_descriptors() // 4 if ulimits.spare_address_space() is None else 4
            count = min(wanted, self.most - self.lent)
            self.lent += count
        try:
            yield count
        finally:
            with self.lock:
                self.lent -= count


_threads = _Threads()


def side_by_side(request: Callable[[T], R], items: Sequence[T], url: str) -> list[R]:
    """Calls `request` on each item: in parallel if `url` is on remote storage, and else in turn.

    `url` is on the storage that the requests go to.
    """
    if len(items) > 1 and is_remote(url):
        from concurrent.futures import ThreadPoolExecutor

        libc.share_one_heap()
        with _threads.borrowed(min(len(items), REQUESTS_IN_FLIGHT)) as count:
            if count > 1:
                with ThreadPoolExecutor(count) as pool:
                    return list(pool.map(request, items))
    return [request(item) for item in items]


def read_many(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    return side_by_side(lambda request: File.read(*request), ranges, ranges[0][0].url) if ranges else []
