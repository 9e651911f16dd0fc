"""A memory-mapped file whose pages are released by range, so that it never takes much memory."""

import fcntl
import mmap
import signal
import weakref

import numpy as np

from streamconv.storage import libc, local, ulimits
from streamconv.storage.files import Buffer, File
from streamconv.storage.mounts import is_remote

# The kernel maps a page's neighbours along with it, up to a huge page of them.
NEIGHBOURS = 2 << 20


class _Addresses:
    """The address range of a map, which is unmapped once nothing views it. Python's own maps each keep a descriptor."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        weakref.finalize(self, libc.munmap, address, size).atexit = False


class Pages:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.bytes = address, np.asarray(_Addresses(address, size)).data
        self.first, self.last = size, 0
        libc.madvise(address, size, libc.MADV_DONTFORK)  # or a child of the caller would keep the lease

    @staticmethod
    def of(file: File) -> "Pages | None":
        """Maps `file`, or returns None where plain reads are safer or faster."""
        if is_remote(file.url):  # a page fault would be a round trip, and a file that vanishes a SIGBUS
            return None
        if ulimits.spare_address_space() is not None:
            return None
        with local.opened(file) as descriptor:
            if not _take_read_lease(descriptor):
                return None
            local.require_same(file, descriptor)
            address = libc.mmap(None, file.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            return None if address == libc.MAP_FAILED else Pages(address, file.size)

    def load(self, start: int, stop: int) -> Buffer:
        self.first, self.last = min(self.first, start - start % mmap.PAGESIZE), max(self.last, stop)
        return self.bytes[start:stop]

    def release(self) -> None:
        """Releases the loaded pages. Their buffers stay valid: touching one brings it in again."""
        if self.first < self.last:
            first, last = max(self.first - NEIGHBOURS, 0), min(self.last + NEIGHBOURS, len(self.bytes))
            libc.madvise(self.address + first, last - first, mmap.MADV_DONTNEED)
        self.first, self.last = len(self.bytes), 0

    def close(self) -> None:
        """Releases the file, and so its lease. A view that a traceback has kept shows zeros from now on."""
        zeros = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_FIXED
        libc.mmap(self.address, len(self.bytes), mmap.PROT_READ, zeros, -1, 0)


def _take_read_lease(descriptor: int) -> bool:
    """Takes a read lease on the file, which lasts as long as the map, and returns whether it was granted.

    None is granted for another user's file, for one that a writer has open, or outside Linux.

    Touching a page that was truncated away kills the process. Under a lease, whoever saves over the file waits for the
    end of this task, and the next task finds the file changed.
    """
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the notice of a waiting writer, ignored by default
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (OSError, AttributeError):
        return False
    return True
