"""What `ulimit` leaves this process."""

import mmap
import os
import resource
from pathlib import Path

PLENTY = 1 << 20


def spare_descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return PLENTY if limit == resource.RLIM_INFINITY else max(limit - len(os.listdir("/dev/fd")), 0)


def spare_address_space() -> int | None:
    """The bytes of address space left under `ulimit -v`, or None without that limit.

    A map counts whole against it, and so does a thread's stack.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    return limit - int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
