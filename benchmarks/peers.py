"""What people run today, written with care: `python -m benchmarks.peers NAME SRC DST [TP PP [DTYPE]]`.

Each syncs its output, as streamconv does.
"""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COLUMN_PARALLEL, ROW_PARALLEL = (
    ("qkv", "fc1", "embed_tokens", "wte", "lm_head"),
    ("o_proj", "out_proj", "down_proj", "fc2"),
)


def _load(source):
    return {name: t for file in sorted(source.glob("*.safetensors")) for name, t in load_file(file).items()}


def _fused(source, tp):
    config, state = json.loads((source / "config.json").read_text()), _load(source)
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
    return (
        0
        if any(word in name for word in COLUMN_PARALLEL)
        else 1
        if tensor.ndim > 1 and any(word in name for word in ROW_PARALLEL)
        else None
    )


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


def from_ranks(source, target, *_):
    """Load every rank, cat, split the fused tensors, and save."""
    ranks = {
        path.parent.name: torch.load(path, weights_only=False) for path in sorted(source.rglob("model_optim_rng.pt"))
    }
    args, state = next(iter(ranks.values()))["args"], {}
    for stage in sorted({name[10:] for name in ranks}):
        shards = [rank["model"] for name, rank in ranks.items() if name[10:] == stage]
        for name in [name for name, tensor in shards[0].items() if tensor is not None]:
            parts = [shard.pop(name) for shard in shards]
            if name.endswith("qkv.weight"):
                grouped = torch.cat(parts).unflatten(0, (args.num_query_groups, -1))
                rows = [grouped.shape[1] - 2 * args.kv_channels, args.kv_channels, args.kv_channels]
                state |= {
                    f"{stage}{name}{n}": t.flatten(0, 1).contiguous() for n, t in enumerate(grouped.split(rows, 1))
                }
            elif name.endswith("fc1.weight"):
                state |= {f"{stage}{name}{n}": torch.cat([part.chunk(2)[n] for part in parts]) for n in (0, 1)}
            else:
                state[stage + name] = (
                    parts[0] if parts[0].ndim == 1 else torch.cat(parts, int("proj" in name or "fc2" in name))
                )
    save_file(state, target / "model.safetensors")


def to_dcp(source, target):
    from torch.distributed import checkpoint

    checkpoint.save(
        _fused(source, 1)[1], storage_writer=checkpoint.FileSystemWriter(target, thread_count=2), no_dist=True
    )


def from_dcp(source, target):
    """torch's own tool, which does not even unfuse."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(next(source.rglob(".metadata")).parent, target / "model.pt")


def with_transformers(source, target, dtype="auto"):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(target, max_shard_size="1GB")


def to_flash(source, target):
    save_file(_fused(source, 1)[1], target / "model.safetensors")


def to_hdf5(source, target, compressed=""):
    """With `compressed`, as the vendor writes: h5py's automatic tiles, and LZ4."""
    import h5py
    import hdf5plugin

    with h5py.File(target / "model.mdl", "w") as file:
        file.attrs.update({"__version__": 0.4, "__spec__": ""})
        items = (
            ((n, d[()]) for n, d in h5py.File(source / "model.mdl").items())
            if compressed
            else ((n, t.view(torch.int16).numpy()) for n, t in _load(source).items())
        )
        for name, values in items:
            dataset = file.create_dataset(name, data=values, **hdf5plugin.LZ4() if compressed else {})
            dataset.attrs["is_bfloat16"] = values.dtype == "int16"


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
    for path in Path(target).iterdir():
        os.fsync(os.open(path, os.O_RDONLY))
