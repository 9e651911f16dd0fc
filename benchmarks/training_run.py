"""One real Megatron step at TP2, saved in the default form: `python -m benchmarks.training_run SRC DST`."""

import sys
from pathlib import Path

import streamconv
from tests.consumers.client import megatron_trainer

if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    start = target.with_name("start")
    streamconv.convert(source, start, to="megatron", megatron_impl="local", tp=2)
    flags = "--ckpt-format torch_dist --use-distributed-optimizer"
    megatron_trainer().train(start, 2, 1, flags, target, 1, observe=False)
