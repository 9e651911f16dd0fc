"""Sources as other tools save them: `python -m benchmarks.foreign NAME SRC DST`."""

import pickle
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import torch

import streamconv
from benchmarks import peers
from streamconv.checkpoints.mega import reading as mega
from streamconv.storage import local
from tests.consumers.client import megatron_trainer


def as_bin(source, target):
    torch.save(peers.load(source), target / "pytorch_model.bin")
    shutil.copy(source / "config.json", target)


def with_tokenizer(source, target):
    """The same weights, with the tokenizer and the name of a class that Megatron-Bridge asks for."""
    from tests.models import edit_config
    from tests.sources import save_tokenizer

    for path in source.glob("model*"):
        (target / path.name).hardlink_to(path)
    shutil.copy(source / "config.json", target)
    edit_config(save_tokenizer(target), architectures=["LlamaForCausalLM"])


def as_dcp(source, target):
    peers.save_dcp({"model": peers.load(source)}, target)
    shutil.copy(source / "config.json", target)


def as_mega(source, target):
    """A MEGA model of the source's size."""
    size, width = sum(path.stat().st_size for path in source.iterdir()), 2048
    args = dict.fromkeys(mega.SETTINGS.values(), 0) | {"normalization_type": "layernorm", "rel_pos_bias": "simple"}
    args |= dict(zip(mega.SIZES.values(), (width, 256, 2 * width, 16, 2 * width, 1024), strict=True))
    saved = {"mega_args": Namespace(**args), "depth": size // (4 * 12 * width**2), "vocab_size": 8000}
    (target / mega.ARGS).write_bytes(pickle.dumps(saved))
    config = mega._config(local.stat(str(target / mega.ARGS)))
    state = {name: torch.rand(shape) for name, _, shape in mega._tensors(config)}
    torch.save({name: state.pop(name) for name in ("weight", "bias")}, target / mega.HEAD)
    torch.save(state, target / mega.ENCODER)


def compressed(source, target):
    """As the vendor writes: h5py's automatic tiles, and LZ4."""
    import h5py
    import hdf5plugin

    with h5py.File(source / "model.mdl") as file:
        peers.save_hdf5(((name, dataset[()]) for name, dataset in file.items()), target, **hdf5plugin.LZ4())
    shutil.copy(source / "params.yaml", target)


def trained(source, target):
    """One real Megatron step at TP2, saved in the default form."""
    start = target.with_name("start")
    streamconv.convert(source, start, to="megatron", megatron_impl="local", tp=2)
    flags = "--ckpt-format torch_dist --use-distributed-optimizer"
    megatron_trainer().train(start, 2, 1, flags, target, 1, observe=False)


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    Path(target).mkdir()
    globals()[name](Path(source), Path(target))
