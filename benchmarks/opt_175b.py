"""A plain torch computation of what OPT's ranks must hold: `python -m benchmarks.opt_175b SRC DST TP PP`."""

import json
import sys
from pathlib import Path

import torch

from benchmarks import peers


def expected(source, config, rank, stage, tp, pp):
    def stored(name):
        return source[f"model.decoder.{name}"]

    rows = -(-config["vocab_size"] // (128 * tp)) * 128
    if stage in (0, pp - 1):
        words = stored("embed_tokens.weight")[rank * rows :][:rows]
        words = torch.cat([words, words.new_zeros(rows - len(words), words.shape[1])])
        yield "output_layer.weight" if stage else "embedding.word_embeddings.weight", words
    if stage == 0:
        yield "embedding.position_embeddings.weight", stored("embed_positions.weight")[2:]
    layers, heads = config["num_hidden_layers"] // pp, config["num_attention_heads"]
    for param in "weight", "bias":
        if stage == pp - 1:
            yield f"decoder.final_layernorm.{param}", stored(f"final_layer_norm.{param}")
        for number in range(layers):
            theirs, ours = f"layers.{stage * layers + number}.", f"decoder.layers.{number}."
            qkv = [stored(f"{theirs}self_attn.{part}_proj.{param}").chunk(heads) for part in "qkv"]
            own = range(rank * heads // tp, (rank + 1) * heads // tp)
            yield f"{ours}self_attention.linear_qkv.{param}", torch.cat([part[head] for head in own for part in qkv])
            yield f"{ours}self_attention.linear_qkv.layer_norm_{param}", stored(f"{theirs}self_attn_layer_norm.{param}")
            yield f"{ours}mlp.linear_fc1.{param}", stored(f"{theirs}fc1.{param}").chunk(tp)[rank]
            yield f"{ours}mlp.linear_fc1.layer_norm_{param}", stored(f"{theirs}final_layer_norm.{param}")
            for module, name in ("self_attention.linear_proj", "self_attn.out_proj"), ("mlp.linear_fc2", "fc2"):
                whole = stored(f"{theirs}{name}.{param}")
                yield f"{ours}{module}.{param}", whole.chunk(tp, 1)[rank] if param == "weight" else whole


def check(source, target, tp, pp):
    config, state, count = json.loads((source / "config.json").read_text()), peers.load(source), 0
    for stage in range(pp):
        for rank in range(tp):
            path = target / f"release/mp_rank_{rank:02d}_{stage:03d}/model_optim_rng.pt"
            held = torch.load(path, weights_only=False, mmap=True)["model"]
            for name, tensor in expected(state, config, rank, stage, tp, pp):
                assert torch.equal(held.pop(name).view(torch.int16), tensor.view(torch.int16)), (path, name)
                count += 1
            assert all(value is None for value in held.values()), path
    print(f"All {count:,} tensors of {config['num_hidden_layers']} layers equal those of a plain torch computation.")


if __name__ == "__main__":
    check(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
