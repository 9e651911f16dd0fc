"""A mapped file whose pages are let go by range, so that it never counts for much memory."""

import fcntl
import mmap
import signal

import numpy as np

from streamconv.storage import libc, local
from streamconv.storage.files import Buffer, File
from streamconv.storage.remote import is_remote

# The kernel maps a page's neighbours along with it, up to a huge page of them.
NEIGHBOURS = 2 << 20


class Pages:
    def __init__(self, pages: mmap.mmap) -> None:
        self.bytes = memoryview(pages)
        self.address = np.frombuffer(self.bytes, np.uint8).ctypes.data
        self.first, self.last = len(pages), 0

    @staticmethod
    def of(file: File) -> "Pages | None":
        """None where plain reads are the safer or the faster way."""
        if is_remote(file.url):  # a page fault would be a round trip, and a file that vanishes a SIGBUS
            return None
        with local.opened(file) as descriptor:
            if not _hold_off_writers(descriptor):
                return None
            local.require_same(file, descriptor)
            return Pages(mmap.mmap(descriptor, file.size, prot=mmap.PROT_READ))

    def load(self, start: int, stop: int) -> Buffer:
        self.first, self.last = min(self.first, start - start % mmap.PAGESIZE), max(self.last, stop)
        return self.bytes[start:stop]

    def release(self) -> None:
        """What was loaded stays valid: touching it brings it in again."""
        if self.first < self.last:
            first, last = max(self.first - NEIGHBOURS, 0), min(self.last + NEIGHBOURS, len(self.bytes))
            libc.madvise(self.address + first, last - first, mmap.MADV_DONTNEED)
        self.first, self.last = len(self.bytes), 0


def _hold_off_writers(descriptor: int) -> bool:
    """Touching a page that was truncated away kills the process. Under a lease, whoever saves over the file waits for
    the end of this task, and the next task finds the file changed. False if a writer has it open already."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the notice of a waiting writer, ignored by default
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except (OSError, AttributeError):  # another user's file, or not Linux
        pass
    return True
