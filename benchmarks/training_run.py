"""Steps that need a process of their own: `python -m benchmarks.steps NAME ...`."""

import sys
import time
from pathlib import Path

import streamconv


def train(source, target):
    """One real Megatron step at TP2, saved in the default form."""
    from tests.consumers.client import megatron_trainer

    start = target.with_name("start")
    streamconv.convert(source, start, to="megatron", megatron_impl="local", tp=2, overwrite=True)
    flags = "--ckpt-format torch_dist --use-distributed-optimizer"
    megatron_trainer().train(start, 2, 1, flags, target, 1, observe=False)


def engine(source, target, ray):
    """Prints the seconds of the whole call, and its bytes a second once a quarter of the tasks are done."""
    ticks, convert, began = [], streamconv.convert, time.perf_counter()
    options = {"to": "megatron", "tp": 4, "pp": 2, "ray": str(ray)}
    convert(source, target, progress=lambda done, _: done and ticks.append((time.perf_counter(), done)), **options)
    (first, early), (last, total) = ticks[len(ticks) // 4], ticks[-1]
    print(time.perf_counter() - began, (total - early) / (last - first))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
