"""Forked ranks that meet through a file and talk gloo over the loopback interface only."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", NO_VCS_VERSION="1")

import torch
import torch.distributed as dist

TIMEOUT = 240


class RankError(Exception):
    pass


def run(world, function):
    """What `function()` returns on each rank."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [fork.Process(target=_rank, args=(rank, world, function, scratch)) for rank in range(world)]
        deadline = time.monotonic() + TIMEOUT
        try:
            for process in ranks:
                process.start()
            while (
                any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks) and time.monotonic() < deadline
            ):
                time.sleep(0.02)
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # older savers leave helper processes behind
                process.kill()
                process.join()
        if any(process.exitcode for process in ranks):
            errors = sorted(Path(scratch).glob("error*"))
            raise RankError(errors[0].read_text() if errors else "a rank died or timed out")
        return [torch.load(f"{scratch}/result{rank}", weights_only=False) for rank in range(world)]


def _rank(rank, world, function, scratch):
    os.setpgid(0, 0)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    status = 0
    try:
        meeting = f"file://{scratch}/meet"
        dist.init_process_group("gloo", meeting, timedelta(seconds=TIMEOUT), world_size=world, rank=rank)
        torch.save(function(), f"{scratch}/result{rank}")
        dist.barrier()
    except BaseException:
        Path(scratch, f"error{time.monotonic_ns()}").write_text(f"rank {rank}: {traceback.format_exc()}")
        status = 2
    sys.stdout.flush()
    os._exit(status)
