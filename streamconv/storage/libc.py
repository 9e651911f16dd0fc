"""The C library calls that Python lacks, or makes without releasing the GIL."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p

M_ARENA_MAX, MAP_FIXED = -8, 0x10
MADV_DONTFORK, MADV_POPULATE_READ, MADV_COLLAPSE = 10, 22, 25
SYNC_FILE_RANGE_WRITE = 2
MAP_FAILED = c_void_p(-1).value

_library = ctypes.CDLL(None)
madvise, mmap, munmap = _library.madvise, _library.mmap, _library.munmap
madvise.argtypes = c_void_p, c_size_t, c_int
mmap.argtypes, mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64), c_void_p
munmap.argtypes = c_void_p, c_size_t


def share_one_heap() -> None:
    """Makes all threads allocate from one malloc arena.

    glibc gives each thread a heap, and each heap keeps the large buffers that its requests have freed.
    """
    if set_option := getattr(_library, "mallopt", None):
        set_option(M_ARENA_MAX, 1)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Starts writing a range to disk, so that the disk works while the next bytes are made.

    Errors are left for fsync to report.
    """
    if start := getattr(_library, "sync_file_range", None):
        start(descriptor, c_int64(offset), c_int64(size), SYNC_FILE_RANGE_WRITE)
