"""Megatron checkpoints that real training saved, and some whose args are not those that streamconv writes."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch

import streamconv
from tests.consumers.client import megatron_te_trainer, megatron_trainer
from tests.models import tiny

DISTRIBUTED = "--use-distributed-optimizer"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 3000"
FORMS = {
    "per-rank plain": "--ckpt-format torch",
    "per-rank distributed": f"--ckpt-format torch {DISTRIBUTED} {BUCKETS}",
    "dp_reshardable": f"--ckpt-format torch_dist {DISTRIBUTED} {BUCKETS}",
    "torch_dist plain": "--ckpt-format torch_dist",
    "fully_reshardable": f"--ckpt-format torch_dist {DISTRIBUTED} --dist-ckpt-optim-fully-reshardable",
}
SAVED_AFTER = 2
scratch = tempfile.TemporaryDirectory(prefix="runs")


@functools.cache
def run(name, form, dtype, world, more="", impl="local", **layout):
    """The run's folder, its state when it saved, and its state one step later."""
    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    streamconv.convert(tiny(name).path, folder / "start", to="megatron", megatron_impl=impl, dtype=dtype, **layout)
    flags = f"{FORMS[form]} {more}"
    states = trainer_for(impl).train(folder / "start", world, SAVED_AFTER + 1, flags, folder / "run", SAVED_AFTER)
    return folder / "run", states[SAVED_AFTER], states[-1]


def trainer_for(impl):
    return megatron_te_trainer() if impl == "te" else megatron_trainer()


def resume(source, folder, world, more="", impl="local", **options):
    streamconv.convert(source, folder, to="megatron-dist", **options)
    return trainer_for(impl).train(folder, world, 1, more)


def assert_carries_on(saved, later, loaded, stepped, tolerance):
    assert saved["adam_step"] == SAVED_AFTER and any(name.startswith("exp_avg_sq.") for name in saved)
    for name in saved.keys() - {"loss", "lr"}:
        assert np.array_equal(loaded[name], saved[name]), name
    for name, expected in later.items():
        assert np.linalg.norm(stepped[name] - expected) <= tolerance * np.linalg.norm(expected), name


def with_args(folder, name, options=(), /, **args):
    """A tiny model's per-rank checkpoint, with no config and with changed args. An Ellipsis removes one."""
    streamconv.convert(tiny(name).path, folder, to="megatron", **dict(options))
    (folder / "config.json").unlink()
    for path in folder.rglob("*.pt"):
        state = torch.load(path, weights_only=False)
        state["args"].__dict__ = {key: value for key, value in (vars(state["args"]) | args).items() if value is not ...}
        torch.save(state, path)
    return folder
