"""What people run today, written with care: `python -m benchmarks.peers NAME SRC DST [TP PP [DTYPE]]`.

Each syncs its output, as streamconv does.
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COLUMN_PARALLEL = (
    "qkv",
    "fc1",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "lm_head",
    "output_layer",
    "query",
    "h_to_4h",
)
ROW_PARALLEL = ("o_proj", "out_proj", "down_proj", "linear_proj", "fc2", "dense.", "4h_to_h")


def load(source):
    return {name: t for file in sorted(source.glob("*.safetensors")) for name, t in load_file(file).items()}


def _fused(source, tp):
    config, state = json.loads((source / "config.json").read_text()), load(source)
    groups = config.get("num_key_value_heads") or config.get("num_attention_heads")

    def fuse(parts, new, count):
        for name in [name for name in state if parts[0] in name]:
            pieces = [state.pop(name.replace(parts[0], part)).unflatten(0, (count, -1)) for part in parts]
            state[name.replace(parts[0], new)] = torch.cat(pieces, 1).flatten(0, 1)

    fuse(("q_proj", "k_proj", "v_proj"), "qkv", groups)
    fuse(("gate_proj", "up_proj"), "fc1", tp)
    for name in [name for name in state if "transformer.h." in name and state[name].ndim == 2]:  # GPT-2
        state[name] = state[name].T.contiguous()
    return config, state


def _axis(name, tensor):
    if "norm" not in name and any(word in name for word in COLUMN_PARALLEL):
        return 0
    return 1 if tensor.ndim > 1 and any(word in name for word in ROW_PARALLEL) else None


def _flat(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _stages(source):
    """The args, and each stage's TP ranks."""
    stages = defaultdict(list)
    for path in sorted(source.rglob("model_optim_rng.pt")):
        saved = torch.load(path, weights_only=False, mmap=True)
        stages[path.parent.name[10:]].append(dict(_flat(saved["model"])))
    return saved["args"], stages


def to_ranks(source, target, tp="1", pp="1", dtype=None):
    """Load, cat, chunk, clone and torch.save."""
    tp, pp = int(tp), int(pp)
    config, state = _fused(source, tp)
    layers = config.get("num_hidden_layers") or config["n_layer"]
    for stage in range(pp):
        numbers = {name: next((int(part) for part in name.split(".") if part.isdigit()), None) for name in state}
        mine = [
            n
            for n, layer in numbers.items()
            if (("embed" not in n) * (pp - 1) if layer is None else layer * pp // layers) == stage
        ]
        if stage == pp - 1 and stage and "lm_head.weight" not in state:
            mine += [name for name in state if "embed_tokens" in name]
        for rank in range(tp):
            parts = {
                n: state[n] if (axis := _axis(n, state[n])) is None else state[n].chunk(tp, axis)[rank] for n in mine
            }
            copies = {
                n: t.to(getattr(torch, dtype) if dtype else t.dtype, copy=True, memory_format=torch.contiguous_format)
                for n, t in parts.items()
            }
            torch.save({"model": copies}, target / f"rank_{rank}_{stage}.pt")


def from_ranks(source, target):
    """Load every rank, cat, split the fused tensors, and save."""
    (args, stages), state = _stages(source), {}
    for stage, shards in stages.items():
        for name in shards[0]:
            parts, axis = [shard[name] for shard in shards], _axis(name, shards[0][name])
            if name.endswith(("qkv.weight", "query_key_value.weight")):
                grouped = torch.cat(parts).unflatten(0, (args.num_query_groups, -1))
                rows = [grouped.shape[1] - 2 * args.kv_channels, args.kv_channels, args.kv_channels]
                for n, part in enumerate(grouped.split(rows, 1)):
                    state[f"{stage}{name}{n}"] = part.flatten(0, 1).contiguous()
            elif name.endswith("fc1.weight"):
                state |= {f"{stage}{name}{n}": torch.cat([part.chunk(2)[n] for part in parts]) for n in (0, 1)}
            else:
                state[stage + name] = parts[0] if axis is None else torch.cat(parts, axis)
    save_file(state, target / "model.safetensors")


def to_fewer_ranks(source, target, tp):
    """Load every rank, cat the neighbours, and save one stage."""
    stages = _stages(source)[1]
    for rank in range(int(tp)):
        state = {}
        for stage, shards in stages.items():
            count = len(shards) // int(tp)
            for name, first in shards[0].items():
                parts, axis = [shard[name] for shard in shards[rank * count :][:count]], _axis(name, first)
                if name.endswith("fc1.weight"):
                    parts = [part.chunk(2)[n] for n in (0, 1) for part in parts]
                state[stage + name] = parts[0] if axis is None else torch.cat(parts, axis)
        torch.save({"model": state}, target / f"rank_{rank}.pt")


def with_mbridge(source, target, tp, pp):
    from tests.consumers import environments

    sys.path[:0] = [str(environments.folder(name)) for name in ("mbridge", "megatron-0.16.1")]
    from benchmarks import mbridge_peer

    mbridge_peer.convert(source, target, int(tp), int(pp))


def with_bridge(source, target, verb):
    from tests.consumers import client, environments

    sys.path[:0] = [str(environments.folder(name)) for name in client.BRIDGE_PACKAGES]
    from benchmarks import bridge_peer

    getattr(bridge_peer, verb)(source, target)


def save_dcp(state, target):
    from torch.distributed import checkpoint

    checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter(target, thread_count=2), no_dist=True)


def to_dcp(source, target):
    save_dcp(_fused(source, 1)[1], target)


def from_mega(source, target):
    state = {name: t for path in source.glob("*.pt") for name, t in torch.load(path, mmap=True).items()}
    save_file(state, target / "model.safetensors")


def from_dcp(source, target):
    """torch's own tool, which does not even unfuse."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(next(source.rglob(".metadata")).parent, target / "model.pt")


def with_transformers(source, target):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, dtype="auto").save_pretrained(target, max_shard_size="1GB")


def to_flash(source, target):
    save_file(_fused(source, 1)[1], target / "model.safetensors")


def save_hdf5(items, target, **options):
    import h5py

    with h5py.File(target / "model.mdl", "w") as file:
        file.attrs.update({"__version__": 0.4, "__spec__": ""})
        for name, values in items:
            file.create_dataset(name, data=values, **options).attrs["is_bfloat16"] = values.dtype == "int16"


def to_hdf5(source, target):
    save_hdf5(((name, tensor.view(torch.int16).numpy()) for name, tensor in load(source).items()), target)


def from_hdf5(source, target):
    import h5py
    import hdf5plugin  # noqa: F401

    with h5py.File(source / "model.mdl") as file:
        save_file({name: torch.from_numpy(dataset[()]) for name, dataset in file.items()}, target / "model.safetensors")


def dequantise(source, target):
    """Shard by shard."""
    files = sorted(source.glob("*.safetensors"))
    scales = {name: t for file in files for name, t in load_file(file).items() if name.endswith("_scale_inv")}
    for file in files:
        state = {name: tensor for name, tensor in load_file(file).items() if name not in scales}
        for name, codes in state.items():
            if (scale := scales.get(f"{name}_scale_inv")) is not None:
                spread = scale.repeat_interleave(128, 0)[: codes.shape[0]].repeat_interleave(128, 1)[
                    :, : codes.shape[1]
                ]
                state[name] = codes.float().mul_(spread).bfloat16()
        save_file(state, target / file.name)


if __name__ == "__main__":
    name, source, target, *rest = sys.argv[1:]
    Path(target).mkdir(exist_ok=True)
    globals()[name](Path(source), Path(target), *rest)
    for path in Path(target).rglob("*"):
        os.fsync(os.open(path, os.O_RDONLY))
