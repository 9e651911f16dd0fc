"""Stacked, separate and hybrid keys: real Megatron loads each, and what it saves comes back."""

import shlex

import numpy as np
import pytest

import streamconv
from streamconv.checkpoints.megatron import hybrid
from streamconv.containers import dcp
from streamconv.storage import Folder
from tests.consumers.client import ConsumerError, megatron_te_trainer
from tests.models import label, logits_of, tiny, weights, with_prediction_layer, world
from tests.runs import FORMS, SAVED_AFTER, assert_carries_on, with_args

TOLERANCE = 1e-3
DIST, RANKS = "megatron-dist", "megatron"
# What slime's scripts/models/qwen3-30B-A3B.sh says, at the sizes of the tiny model. Its --moe-permute-fusion is left
# out, being a GPU kernel.
SLIME = """--num-layers 4 --hidden-size 40 --ffn-hidden-size 56 --vocab-size 101 --untie-embeddings-and-output-weights
    --num-attention-heads 8 --group-query-attention --num-query-groups 2 --kv-channels 6 --qk-layernorm
    --swiglu --disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-2
    --position-embedding-type rope --rotary-percent 1.0 --rotary-base 500
    --num-experts 12 --moe-layer-freq [1,1,1,1] --moe-ffn-hidden-size 24 --moe-router-topk 2 --moe-grouped-gemm
    --moe-router-score-function softmax --moe-router-dtype fp32 --moe-token-dispatcher-type alltoall
    --moe-token-drop-policy probs --moe-aux-loss-coeff 0"""
BESIDE_SLIME = "--seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --tokenizer-type NullTokenizer"


def keys_of(folder):
    (metadata,) = folder.glob("*/.metadata")
    found, _ = Folder.at(str(metadata.parent))
    return set(dcp.Index(found.files, found.url).shapes)


def flags_of(folder):
    return (folder / "megatron_flags.sh").read_text()


@pytest.mark.parametrize(
    ("name", "to", "keys", "layout"),
    [
        ("llama", DIST, "separate", {"pp": 2}),
        ("qwen3-moe", DIST, "separate", {"ep": 2}),
        ("qwen3", DIST, "hybrid", {"tp": 2, "pp": 2}),
        ("qwen3", RANKS, "hybrid", {"pp": 2, "vpp": 2}),
        ("qwen3-yarn", DIST, "hybrid", {}),
        ("qwen2", DIST, "hybrid", {"pp": 2}),
        ("qwen2", RANKS, "hybrid", {"pp": 2, "first_stage_layers": 1}),
        ("llama-biased", DIST, "hybrid", {}),
        ("gpt2", RANKS, "hybrid", {"tp": 2}),
        ("opt", DIST, "hybrid", {}),
        ("qwen2-moe", DIST, "hybrid", {"ep": 2}),
        ("qwen2-moe", RANKS, "hybrid", {"tp": 2, "ep": 2}),
        ("deepseek", DIST, "hybrid", {"tp": 2}),
        ("kimi", RANKS, "hybrid", {"pp": 2, "ep": 2}),
        ("moonlight", DIST, "hybrid", {}),
    ],
    ids=label,
)
def test_megatron_loads_the_keys_and_they_come_back(name, to, keys, layout, out):
    model = tiny(name)
    streamconv.convert(model.path, out, to=to, layer_keys=keys, **layout)
    assert model.gap(megatron_te_trainer().logits(out, model.ids, world(layout))) < TOLERANCE
    assert streamconv.inspect(out).layout["layer_keys"] == keys
    assert ("pretrain_hybrid.py" in flags_of(out)) == (keys == "hybrid")
    assert name == "opt" or streamconv.diff(model.path, out).same  # Megatron lacks OPT's two unused positions


def test_windows_that_count_the_models_layers_fail_that_check(out, monkeypatch):
    monkeypatch.setattr(hybrid, "BY_LAYER", {})
    model = tiny("qwen2")
    streamconv.convert(model.path, out, to=DIST, layer_keys="hybrid")
    assert model.gap(megatron_te_trainer().logits(out, model.ids, 1, "--window-attn-skip-freq [0,1,1,1,0,1,1,1]")) > 0.1


@pytest.mark.parametrize("keys", ["separate", "stacked"])
def test_qwen3_moe_loads_under_slimes_flags_only_with_separate_keys(keys, out):
    model = tiny("qwen3-moe")
    streamconv.convert(model.path, out, to=DIST, layer_keys=keys)
    words = [*SLIME.split(), *BESIDE_SLIME.split(), "--load", str(out)]
    (out / "megatron_flags.sh").write_text(f"MEGATRON_FLAGS=({shlex.join(words)})")
    if keys == "separate":
        assert model.gap(megatron_te_trainer().logits(out, model.ids, 1)) < TOLERANCE
    else:
        with pytest.raises(ConsumerError, match=r"decoder\.layers\.\d\."):
            megatron_te_trainer().logits(out, model.ids, 1)


@pytest.mark.parametrize(
    ("name", "ckpt_format", "ranks", "more"),
    [
        ("qwen2-moe", "torch_dist", 1, ""),
        ("deepseek", "torch", 1, ""),
        ("qwen2", "torch", 2, "--pipeline-model-parallel-size 2 --hybrid-layer-pattern *-*|-*-*-"),
        ("qwen2", "torch_dist", 1, "--window-attn-skip-freq 3"),
        ("llama", "torch_dist", 1, f"--use-rope-scaling --spec {' '.join(hybrid.PLAIN_SPECS[0])}"),
    ],
)
def test_a_hybrid_that_megatron_saved_exports_and_reshards(name, ckpt_format, ranks, more, tmp_path):
    start, run, ids = tmp_path / "start", tmp_path / "run", tiny(name).ids
    streamconv.convert(tiny(name).path, start, to=DIST, layer_keys="hybrid")
    logits = megatron_te_trainer().save_random(start, run, ids, ranks, f"--ckpt-format {ckpt_format} {more}")
    exported = streamconv.convert(run, tmp_path / "hf", to="hf", hf_class=tiny(name).config["architectures"][0])
    assert not [note for note in exported.summary.notes if "does not know" in note]
    assert np.abs(logits_of(tmp_path / "hf", ids) - logits[..., :101]).max() < TOLERANCE
    for keys in None, "separate":
        streamconv.convert(run, tmp_path / str(keys), to=RANKS, layer_keys=keys)
        assert ("--hybrid-layer-pattern" in flags_of(tmp_path / str(keys))) == (keys is None)
        assert np.abs(megatron_te_trainer().logits(tmp_path / str(keys), ids, ranks)[0] - logits).max() < TOLERANCE


def test_a_hybrid_keeps_the_layers_that_have_no_rope(tmp_path, out):
    source, ids = with_args(tmp_path / "run", "llama", no_rope_freq=2), tiny("llama").ids
    streamconv.convert(source, tmp_path / "gpt", to=DIST)
    streamconv.convert(source, out, to=DIST, layer_keys="hybrid")
    ours, theirs = (megatron_te_trainer().logits(folder, ids, 1)[0] for folder in (out, tmp_path / "gpt"))
    assert np.abs(ours - theirs).max() < TOLERANCE < tiny("llama").gap(ours)
    assert streamconv.diff(source, out).same


@pytest.mark.parametrize("to", [DIST, RANKS])
def test_a_hybrid_has_each_block_of_a_prediction_layer_in_a_layer_of_its_own(to, tmp_path, out):
    source = with_prediction_layer(tmp_path / "hf")
    streamconv.convert(source, out, to=to, pp=2, layer_keys="hybrid")
    assert "'+-+E|+E+E/+E'" in flags_of(out)
    _, last = megatron_te_trainer().loaded_tensors(out, 2)
    for in_megatron, in_transformers in {
        "eh_proj.weight": "eh_proj.weight",
        "final_layernorm.weight": "shared_head.norm.weight",
        "mtp_model_layer.layers.0.self_attention.linear_proj.weight": "self_attn.o_proj.weight",
        "mtp_model_layer.layers.1.mlp.router.weight": "mlp.gate.weight",
    }.items():
        assert np.array_equal(last[f"mtp.layers.0.{in_megatron}"], weights(source)[f"model.layers.4.{in_transformers}"])
    megatron_te_trainer().save_random(out, tmp_path / "run", tiny("deepseek").ids, 2)
    streamconv.convert(tmp_path / "run", tmp_path / "gpt", to=RANKS, layer_keys="separate")
    assert streamconv.diff(tmp_path / "run", tmp_path / "gpt").same and streamconv.diff(source, out).same
    drop = ["mtp.*"] if to == DIST else ["*/mtp.*", "mp_rank_00_001/*/embedding.*"]
    streamconv.convert(out, tmp_path / "bare", to="hf", set={"num_nextn_predict_layers": 0}, drop=drop)
    assert streamconv.diff(tiny("deepseek").path, tmp_path / "bare").same


@pytest.mark.parametrize(
    ("name", "form", "before", "after", "layout"),
    [
        ("qwen2-moe", "dp_reshardable", "hybrid", "separate", {"pp": 2}),
        ("qwen3", "per-rank distributed", "hybrid", "stacked", {"pp": 2}),
        ("qwen3", "torch_dist plain", "hybrid", "separate", {}),
        ("qwen3", "fully_reshardable", "stacked", "hybrid", {}),
        ("predicting", "dp_reshardable", "hybrid", "separate", {}),
    ],
    ids=label,
)
def test_training_carries_on_under_other_keys_and_back(name, form, before, after, layout, tmp_path):
    """The other keys must give the next step's loss. Back under the first, every tensor is compared."""
    trainer, (start, run, other, back) = megatron_te_trainer(), (tmp_path / n for n in ("start", "run", "new", "back"))
    source = with_prediction_layer(tmp_path / "hf") if name == "predicting" else tiny(name).path
    streamconv.convert(source, start, to=RANKS, layer_keys=before, **layout)
    *_, saved, later, last = trainer.train(start, world(layout), SAVED_AFTER + 2, FORMS[form], run, SAVED_AFTER)
    streamconv.convert(run, other, to=DIST, layer_keys=after, pp=1)
    assert trainer.train(other, 1, 2)[-1]["loss"] == pytest.approx(last["loss"], rel=1e-5)
    streamconv.convert(other, back, to=DIST, layer_keys=before)
    assert_carries_on(saved, later, *trainer.train(back, 1, 1), tolerance=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("keys", ["separate", "hybrid"])
def test_a_reshard_keeps_the_keys_until_others_are_asked_for(name, keys, tmp_path, out):
    streamconv.convert(tiny(name).path, tmp_path / "ranks", to=RANKS, layer_keys=keys)
    streamconv.convert(tmp_path / "ranks", out, to=DIST, tp=2)
    assert streamconv.inspect(out).layout["layer_keys"] == keys
    streamconv.convert(out, tmp_path / "stacked", to=DIST, layer_keys="stacked")
    streamconv.convert(tiny(name).path, tmp_path / "direct", to=DIST, tp=2)
    assert keys_of(tmp_path / "stacked") == keys_of(tmp_path / "direct")
    assert "[" not in flags_of(tmp_path / "stacked").partition("MEGATRON_FLAGS=(")[2]
    assert streamconv.diff(tiny(name).path, tmp_path / "stacked").same


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("deepseek", "stacked", "layers that are all alike"),
        ("llama3", "hybrid", "cannot build llama3 rope scaling"),
        ("llama", "hybrid --megatron-impl local", "has only --megatron-impl te"),
        ("mixtral", "hybrid --experts sequential", "has only --experts grouped"),
    ],
)
def test_keys_that_megatron_has_no_model_for_are_refused(name, options, cause, refused):
    assert cause in refused(tiny(name).path, "--to", DIST, "--layer-keys", *options.split())


@pytest.mark.parametrize("pattern", ["*-K-*-*-", "G-G--GG-", "+-+-+-+", "*-*E*-*-", "+-+-+-+-", "*-*-*-*-/*E", 7])
def test_a_pattern_that_the_blocks_do_not_spell_is_refused_by_name(pattern, tmp_path, refused):
    source = with_args(tmp_path / "run", "llama", {"layer_keys": "hybrid"}, hybrid_layer_pattern=pattern)
    assert f"hybrid_layer_pattern is {pattern!r}" in refused(source, "--to", DIST)
