"""The command line, with small tasks and a fault: `python -m tests.execution.faulty '[job, fault]'`.

kill_at N        SIGKILL at the driver's Nth change to storage; with publishing, counted from the start of publishing
kill_past X      SIGKILL once that share of the bytes is done
pause_past X     print a line there, and wait for one
fail_at N        from the Nth write on, `times` writes fail with `errno`
slow S           each write takes S seconds longer
truncate FILE    that file is emptied after the first write of weights
file_system T    every path seems to be on a file system of that type
"""

import contextlib
import itertools
import json
import os
import signal
import sys
import time

from streamconv import plans
from streamconv.cli import main, terminal
from streamconv.job import flag
from streamconv.publishing import committing, journal
from streamconv.storage import mounts
from streamconv.workers import worker

job, fault = json.loads(sys.argv[1])
plans.SMALLEST_TASK, worker.RETRY_DELAYS = 64 << 10, (0.01,) * 3
journal.LEAST_SECONDS = 0  # these jobs are over in less time
changes, writes = itertools.count(), itertools.count()


def count_changes(module, *names):
    for name in names:

        def counted(*args, real=getattr(module, name), **options):  # noqa: B008
            if next(changes) == fault["kill_at"]:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **options)

        setattr(module, name, counted)


def arm():
    count_changes(os, "replace", "unlink", "rmdir", "mkdir", "symlink", "fsync", "pwritev")
    if "s3://" in job["destination"]:
        from streamconv.storage import s3_volume

        count_changes(s3_volume, "request")


def write(*args, real=os.pwritev):
    time.sleep(fault.get("slow", 0))
    if 0 <= next(writes) - fault.get("fail_at", 1 << 60) < fault.get("times", 1 << 60):
        raise OSError(fault["errno"], os.strerror(fault["errno"]))
    count = real(*args)
    if "truncate" in fault and count > 10_000:
        os.truncate(fault.pop("truncate"), 0)
    return count


def watch(done, total):
    if done >= fault.get("kill_past", 2) * total:
        os.kill(os.getpid(), signal.SIGKILL)
    if done >= fault.get("pause_past", 2) * total:
        del fault["pause_past"]
        print("paused", file=sys.__stdout__, flush=True)
        sys.stdin.readline()


os.pwritev, terminal.progress = write, lambda: contextlib.nullcontext(watch)
if "file_system" in fault:
    mounts.file_system = lambda path: fault["file_system"]
if fault.get("publishing"):
    commit = committing.commit
    committing.commit = lambda *args: (arm(), commit(*args))
elif "kill_at" in fault:
    arm()
options = [
    flag(name) + ("" if value is True else f"={value}")
    for name, value in job.items()
    if name not in ("source", "destination")
]
sys.argv[1:] = ["convert", job["source"], job["destination"], *options, "--json"]
main.main()
