"""Huge pages for files on tmpfs, where most of a write's time goes into the kernel's bookkeeping for each page.

A huge page needs that once, in place of once for every 4 KiB.
"""

import mmap
import os
from contextlib import ExitStack

from streamconv.storage import libc

HUGE_PAGE = 2 << 20
AT_ONCE = 8 * HUGE_PAGE  # they count as this process's memory while they are made
IN_PLACE = mmap.MAP_SHARED | libc.MAP_FIXED


def request(path: str, start: int, stop: int) -> None:
    """Asks for the huge pages that begin in this range of a file on tmpfs. No byte changes, whatever the answer.

    Linux grants them from 6.1 on, while it has some, unless they are denied to this process or to tmpfs.
    """
    with open(path, "rb", buffering=0) as file, ExitStack() as stack:
        descriptor = file.fileno()
        first = start + -start % HUGE_PAGE
        last = min(stop + -stop % HUGE_PAGE, os.fstat(descriptor).st_size // HUGE_PAGE * HUGE_PAGE)
        room = libc.mmap(None, AT_ONCE + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if room == libc.MAP_FAILED:
            return
        stack.callback(libc.munmap, room, AT_ONCE + HUGE_PAGE)
        address = room + -room % HUGE_PAGE  # it must be aligned as the offset is
        for offset in range(first, last, AT_ONCE):
            size = min(AT_ONCE, last - offset)
            if libc.mmap(address, size, mmap.PROT_READ, IN_PLACE, descriptor, offset) != address:
                return
            for page in range(address, address + size, HUGE_PAGE):  # a huge page is made only around a page that exists
                libc.madvise(page, mmap.PAGESIZE, libc.MADV_POPULATE_READ)
            if libc.madvise(address, size, libc.MADV_COLLAPSE):
                return
