"""Times whole processes. This one stays small, since a child's peak memory starts from its parent's."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from streamconv.storage.huge_pages import request

CORES = len(os.sched_getaffinity(0))
PR_SET_THP_DISABLE = 41
BLOCK = os.urandom(1 << 22)


@dataclass
class Timing:
    wall: float
    cpu: float
    memory: int
    out: str


def timed(argv, env=None, huge_pages=True):
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, argv)],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | (env or {}),
            preexec_fn=None if huge_pages else lambda: ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0),
        )
        out = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        log.seek(0)
        assert status == 0, f"{argv} failed:\n{out}{log.read()[-3000:]}"
    return Timing(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10, out)


def fastest(timings):
    """A shared machine only ever adds time. The memory is the most of any."""
    return replace(min(timings, key=lambda timing: timing.wall), memory=max(timing.memory for timing in timings))


def files(folder):
    return [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files(folder))


def remove(folder):
    shutil.rmtree(folder, ignore_errors=True)


def fill(folder, size):
    """Equal files, two for each core, of `size` bytes in all."""

    def resize(number):
        with open(folder / str(number), "ab") as out:
            while out.tell() < size // (2 * CORES):
                out.write(BLOCK)
            out.truncate(size // (2 * CORES))
            os.fsync(out.fileno())

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(resize, range(2 * CORES)))


def parallel_copy(source, target):
    """One `cp` for each core at a time, synced as streamconv's output is."""
    script = f'mkdir "$1" && find "$0" -type f | xargs -P {CORES} -I @ cp --reflink=never @ "$1" && sync "$1"/*'
    return ["sh", "-c", script, source, target]


def warm(folder):
    subprocess.run(["cat", *files(folder)], stdout=subprocess.DEVNULL, check=True)


def evict(folder):
    for path in files(folder):
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_memory(tmpfs, size, huge):
    """A virtual machine hands idle pages back to its host, and whoever touches them next runs three times slower.

    `huge` is the kind of page that the next process writes to.
    """
    if not huge:
        fill(tmpfs / "touched", size)
        return remove(tmpfs / "touched")
    with tempfile.NamedTemporaryFile(dir=tmpfs) as file, ThreadPoolExecutor(CORES) as pool:
        file.truncate(size)
        return list(pool.map(lambda at: request(file.name, at, at + (1 << 27)), range(0, size, 1 << 27)))
