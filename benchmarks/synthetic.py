"""Checkpoints of true shapes and meaningless values: `python -m benchmarks.synthetic FOLDER NAME BYTES SEED`.

With 0 bytes, the files are sparse.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np

from streamconv.checkpoints.hf.writing import shard_files
from streamconv.families import FAMILIES
from streamconv.model.rules import bind, in_stored_order
from streamconv.tensors import DType, zeros

OPT = {"model_type": "opt", "vocab_size": 50272}
DEEPSEEK = {"model_type": "deepseek_v3", "num_nextn_predict_layers": 0}
FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
FIXED = {
    "opt-175b": OPT | {"hidden_size": 12288, "num_hidden_layers": 96, "num_attention_heads": 96, "ffn_dim": 49152},
    "kimi-k2": DEEPSEEK
    | FP8
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
    | {"vocab_size": 163840, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
}


def config_for(name, size, rng):
    """Widths are drawn at random, and the depth brings the size near `size`."""
    if name in FIXED:
        return FIXED[name]
    if ":" in name:  # a true shape with fewer layers
        return FIXED[name.partition(":")[0]] | {"num_hidden_layers": int(name.partition(":")[2])}
    scale = max(round((size / 4e9) ** 0.4 * rng.randint(8, 12)), 2)
    hidden, vocab = 256 * scale, rng.randint(3000, 5000) * scale + 1
    llama = {
        "hidden_size": hidden,
        "num_attention_heads": 32,
        "num_key_value_heads": rng.choice([8, 16]),
        "vocab_size": vocab,
    }
    llama |= {"head_dim": hidden // 32, "intermediate_size": 32 * rng.randint(20 * scale, 30 * scale)}
    shapes = {
        "llama": {"model_type": "llama"} | llama,
        "opt": OPT | {"hidden_size": hidden, "num_attention_heads": 32, "ffn_dim": 4 * hidden, "vocab_size": vocab},
        "gpt2": {"model_type": "gpt2", "n_embd": hidden, "n_head": 32, "vocab_size": vocab},
        "mpt": {"model_type": "mpt", "d_model": hidden, "n_heads": 32, "vocab_size": vocab, "no_bias": True}
        | {"attn_config": {"alibi": True}},
        "experts": {"model_type": "qwen3_moe"}
        | llama
        | {"hidden_size": 256, "head_dim": 8, "num_experts": 1024}
        | {"moe_intermediate_size": 80},
        "fp8": DEEPSEEK
        | FP8
        | {"hidden_size": hidden, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"vocab_size": 8000, "intermediate_size": 2 * hidden, "first_k_dense_replace": 1, "n_routed_experts": 64}
        | {"moe_intermediate_size": 64 * rng.randint(12, 20)},
    }
    config, depth = shapes[name], {"gpt2": "n_layer", "mpt": "n_layers"}.get(name, "num_hidden_layers")
    two, four = (sum(t.nbytes for t in tensors_of(config | {depth: n}).values()) for n in (2, 4))
    return config | {depth: 2 * max(round((size - two) / (four - two)) + 1, 1)}


def tensors_of(config):
    family = FAMILIES[config["model_type"]]
    dtype = DType.F16 if family.model_type == "opt" else DType.BF16
    arch = family.dialect.read(family.complete_config(config, ()), "the config")
    tensors = {}
    stored_tensors = bind(family.forms(family.base)[0], arch, "the family")
    for stored, names, expert in in_stored_order((stored, stored.names()) for stored in stored_tensors):
        name, shape = names[expert or 0], stored.shape
        if "quantization_config" in config and "_proj" in name:
            tensors[name] = zeros(shape, DType.F8_E4M3)
            tensors[f"{name}_scale_inv"] = zeros(tuple(-(-size // 128) for size in shape), DType.F32)
        else:
            tensors[name] = zeros(shape, DType.F32 if arch.parameters[stored.role].precision == "kept" else dtype)
    return tensors


def write(folder, config, tensors, shard_size, seed=0, filled=lambda name: True):
    """Tensors that are not `filled` are holes in their files."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(1 << 23, np.float32) * 0.02
    pools = {
        DType.F16: values.astype(np.float16).view(np.uint8),
        DType.BF16: (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8),
        DType.F32: np.abs(values).view(np.uint8),
        DType.F8_E4M3: rng.integers(0, 0x7F, 1 << 24, np.uint8) | rng.integers(0, 2, 1 << 24, np.uint8) << 7,
    }
    for file in shard_files(tensors, shard_size):
        with open(folder / file.path, "wb") as out:
            for extent in file.extents:
                out.seek(extent.offset)
                if not extent.name:
                    out.write(extent.literal_bytes)
                while extent.name and filled(extent.name) and out.tell() < extent.end:
                    out.write(pools[extent.tensor.dtype][4 * rng.integers(1 << 20) :][: extent.end - out.tell()])
            out.truncate(file.size)
    dtype = "float16" if config["model_type"] == "opt" else "bfloat16"
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))


def make(folder, name, size, seed):
    if name == "one-tensor":
        return write(folder, {"model_type": "unknown"}, {"table": zeros((size // 8192, 4096), DType.BF16)}, size)
    config = config_for(name, size, random.Random(f"{name}{seed}"))
    tensors = tensors_of(config)
    return write(folder, config, tensors, None, seed, lambda _: size > 0)


if __name__ == "__main__":
    make(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
