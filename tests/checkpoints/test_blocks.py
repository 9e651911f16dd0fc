"""The newer blocks: faults that their logits must show, layouts that Megatron lacks, and their training."""

import numpy as np
import pytest
import torch

import streamconv
from streamconv.blocks.delta_net import DeltaNet
from streamconv.families import FAMILIES
from streamconv.model.rules import Rule
from tests.consumers.client import megatron_bridge, megatron_te_trainer
from tests.eager import same_bits
from tests.models import NEWER, config_of, edit_weights, label, logits_of, tiny, weights, world
from tests.runs import assert_carries_on, resume, run

FAR = 1e-2
QKVZ, GATE_UP = ("delta.q", "delta.k", "delta.v", "delta.z"), ("experts.gate", "experts.up")
# Each gives tensors of the right shapes.
WRONG_RULES = {
    "DeltaNet's parts are not grouped": ("qwen3-next", {QKVZ: "linear_attn.in_proj_qkvz"}),
    "beta and alpha are swapped": (
        "qwen3.5",
        {"delta.beta": "linear_attn.in_proj_a", "delta.alpha": "linear_attn.in_proj_b"},
    ),
    "the gates follow all the queries": ("qwen3.5", {("attention.q", "attention.gate"): "self_attn.q_proj"}),
    "square experts are not transposed": ("gpt-oss", {"experts.down": Rule("mlp.experts.down_proj", bare=True)}),
    "the gate is the first half": ("gpt-oss", {GATE_UP: Rule("mlp.experts.gate_up_proj", transposed=True, bare=True)}),
    "B and C are swapped": ("nemotron", {("mamba.z", "mamba.x", "mamba.c", "mamba.b", "mamba.dt"): "mixer.in_proj"}),
}
WRONG_FLAGS = [
    ("glm5", "--dsa-indexer-rope-interleaved", ""),
    ("deepseek-v3.2", "--dsa-indexer-topk 7", "--dsa-indexer-topk 24"),
    ("glm4", "--rotary-percent 0.5", ""),
    ("gpt-oss", "--glu-linear-offset 1.0", ""),
    ("smollm3", "--no-rope-freq '[0,1,0,1]'", ""),
]


def gap(name, checkpoint, layout=None):
    return tiny(name).gap(megatron_te_trainer().logits(checkpoint, tiny(name).ids, world(layout or {})))


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_the_logits_show_a_wrong_rule(fault, out):
    name, rules = WRONG_RULES[fault]
    streamconv.convert(tiny(name).path, out, to="megatron", family=_with_rules(name, rules), ignore_setting=["*"])
    assert gap(name, out) > FAR


def _with_rules(name, rules):
    return FAMILIES[NEWER[name][0]].variant(layer=rules)


@pytest.mark.parametrize(("name", "flag", "other"), WRONG_FLAGS)
def test_the_logits_show_a_wrong_flag(name, flag, other, out):
    streamconv.convert(tiny(name).path, out, to="megatron")
    flags = out / "megatron_flags.sh"
    assert flag in flags.read_text()
    flags.write_text(flags.read_text().replace(flag, other))
    assert gap(name, out) > FAR


def test_the_logits_show_a_norm_that_is_not_shifted(out, monkeypatch):
    monkeypatch.setattr(DeltaNet, "megatron_shifts", lambda self, arch: {})
    streamconv.convert(tiny("qwen3.5").path, out, to="megatron")
    assert gap("qwen3.5", out) > FAR


@pytest.mark.parametrize(
    ("name", "ending"),
    [("gpt-oss", "sinks"), ("minimax", "q_norm.weight"), ("nemotron-latent", "fc1_latent_proj.weight")],
)
def test_the_logits_in_bridge_show_rows_in_another_order(name, ending, tmp_path, out):
    source = tiny(name).copy(tmp_path / "source")
    edit_weights(source, lambda tensors: {k: t.flip(0) if k.endswith(ending) else t for k, t in tensors.items()})
    streamconv.convert(source, out, to="megatron-bridge")
    assert tiny(name).gap(megatron_bridge().logits(out / "iter_0000000", tiny(name).ids, 1)) > FAR


@pytest.mark.parametrize(
    ("name", "options", "cure"),
    [
        ("qwen3.5", "--to megatron --megatron-impl local", "--megatron-impl te"),
        ("qwen3.5", "--to megatron-dist --layer-keys stacked", "Give separate"),
        ("qwen3.5", "--to megatron --tp 8", "DeltaNet key heads. Choose 1, 2 or 4"),
        ("qwen3.5", "--to megatron-bridge --layer-keys separate", "--layer-keys hybrid, or --to megatron-dist"),
        ("gpt-oss", "--to megatron --tp 2 --etp 2", "--etp 1"),
        ("glm5-shared", "--to megatron --pp 4", "has an indexer: [2]"),
        ("nemotron", "--to megatron --layer-keys separate", "--layer-keys hybrid"),
        ("minimax", "--to megatron-dist", "Give --to megatron-bridge"),
        ("olmoe", "--to megatron-bridge --tp 2", "--tp 1"),
        ("qwen3-vl", "--to megatron-bridge --pp 4", "--first-stage-layers 2"),
    ],
)
def test_what_megatron_cannot_build_is_refused_with_the_cure(name, options, cure, refused):
    assert cure in refused(tiny(name).path, *options.split())


def test_a_run_that_only_bridge_builds_stays_with_bridge(refused, tmp_path):
    streamconv.convert(tiny("minimax").path, tmp_path / "run", to="megatron-bridge")
    assert "Give --to megatron-bridge" in refused(tmp_path / "run", "--to", "megatron-dist")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("qwen3-next", {"tp": 2, "ep": 2}, {"tp": 1, "pp": 2, "layer_keys": "hybrid"}),
        ("qwen3.5", {"tp": 2, "layer_keys": "hybrid"}, {"tp": 4, "layer_keys": "separate"}),
        ("gpt-oss", {"tp": 2, "ep": 2}, {"tp": 1, "ep": 1, "pp": 2}),
        ("glm5-shared", {"layer_keys": "hybrid", "pp": 2}, {"tp": 2, "pp": 1, "layer_keys": "separate"}),
        ("nemotron", {"tp": 2, "pp": 2}, {"tp": 4, "pp": 1}),
    ],
    ids=label,
)
def test_a_run_that_megatron_saved_reshards_and_exports_without_a_config(name, before, after, tmp_path, out):
    ids, start, saved = tiny(name).ids, tmp_path / "start", tmp_path / "run"
    streamconv.convert(tiny(name).path, start, to="megatron", **before)
    expected = megatron_te_trainer().save_random(start, saved, ids, world(before))[..., :101]
    assert "does not know" not in str(streamconv.inspect(saved))
    streamconv.convert(saved, out, to="megatron-dist", **after)
    (found, *_) = megatron_te_trainer().logits(out, ids, world(before | after))
    assert np.abs(found[..., :101] - expected).max() < 1e-3
    streamconv.convert(saved, tmp_path / "hf", to="hf")
    assert config_of(tmp_path / "hf")["model_type"] == NEWER[name][0]
    assert np.abs(logits_of(tmp_path / "hf", ids)[..., :101] - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "form", "before", "after"),
    [
        ("qwen3-next", "dp_reshardable", {"ep": 2}, {"ep": 1, "pp": 2}),
        ("qwen3-next", "per-rank plain", {"pp": 2}, {"ep": 2, "pp": 1}),
        ("qwen3.5", "fully_reshardable", {"layer_keys": "hybrid"}, {"pp": 2}),
        ("gpt-oss", "dp_reshardable", {"ep": 2}, {"ep": 1, "pp": 2}),
        ("gpt-oss", "per-rank distributed", {"pp": 2}, {"ep": 2, "pp": 1}),
        ("nemotron-latent", "dp_reshardable", {}, {"pp": 2}),
        ("glm5-shared", "dp_reshardable", {}, {"pp": 2}),
    ],
    ids=label,
)
def test_training_goes_on_after_a_reshard(name, form, before, after, out):
    source, saved, later = run(name, form, "fp32", world(before), impl="te", **before)
    assert_carries_on(saved, later, *resume(source, out, world(after), impl="te", **after), tolerance=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron"])
def test_masters_and_moments_in_bf16_go_to_another_tp_size_unshifted(name, out):
    source, saved, _ = run(name, "dp_reshardable", "bf16", 2, impl="te", tp=2)
    loaded, _ = resume(source, out, 1, impl="te", tp=1)
    # Under TP the stand-in's gradients are not summed, so the ranks' copies of a tensor that is not cut drift apart.
    is_whole = ("layer_norm_", "layernorm", "final_norm", "out_norm", "router")
    assert_carries_on({k: v for k, v in saved.items() if not any(word in k for word in is_whole)}, {}, loaded, {}, 0)
    source, saved, _ = run(name, "dp_reshardable", "bf16", 1, impl="te")
    loaded, _ = resume(source, out.with_name("cut"), 2, impl="te", tp=2)
    assert_carries_on(saved, {}, loaded, {}, 0)


NORM = "model.layers.0.linear_attn.norm.weight"
IN_MEGATRON = "decoder.layers.0.self_attention.out_norm.weight"


def with_small_gains(folder, dtype):
    """Below 0.5, w - 1 has fewer bits than w."""
    source = tiny("qwen3.5").copy(folder)
    edit_weights(source, lambda tensors: {k: (t / 37 if k == NORM else t).to(dtype) for k, t in tensors.items()})
    gain = weights(source)[NORM]
    assert not torch.equal(gain - 1 + 1, gain)
    return source


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("to", ["megatron", "megatron-dist", "megatron-bridge"])
def test_an_untrained_norm_comes_back_exactly_even_after_a_reshard(to, dtype, tmp_path, out):
    source = with_small_gains(tmp_path / "source", dtype)
    streamconv.convert(source, tmp_path / "first", to=to)
    streamconv.convert(tmp_path / "first", tmp_path / "second", to="megatron", tp=2)
    for imported in "first", "second":
        streamconv.convert(tmp_path / imported, out, to="hf", overwrite=True)
        assert same_bits(weights(out), weights(source))
        assert streamconv.diff(source, tmp_path / imported).same


def test_a_norm_that_was_cast_on_import_comes_back_as_that_cast(tmp_path, out):
    source = with_small_gains(tmp_path / "source", torch.float32)
    streamconv.convert(source, tmp_path / "run", to="megatron", dtype="bf16")
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert torch.equal(weights(out)[NORM], weights(source)[NORM].bfloat16())


def test_a_norm_that_changed_in_one_element_owes_nothing_to_the_kept_original(tmp_path, out):
    streamconv.convert(with_small_gains(tmp_path / "source", torch.bfloat16), tmp_path / "run", to="megatron")
    (file,) = (tmp_path / "run").rglob("model_optim_rng.pt")
    state = torch.load(file, weights_only=False)
    state["model"][IN_MEGATRON][3] = -0.5
    torch.save(state, file)
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert torch.equal(weights(out)[NORM], state["model"][IN_MEGATRON] + 1)
    streamconv.convert(tmp_path / "run", tmp_path / "wide", to="hf", dtype="fp32")
    assert torch.equal(weights(tmp_path / "wide")[NORM], state["model"][IN_MEGATRON].float() + 1)


@pytest.mark.parametrize("most", [float("inf"), 1e308, {"__float__": "Infinity"}], ids=str)
def test_nemotron_as_it_is_released_plans_with_no_flag(most, tmp_path):
    keys = {"time_step_limit": [0.0, most], "head_dim": ..., "attention_head_dim": 6, "rms_norm_eps": 1e-5}
    keys |= {"layers_block_type": ..., "hybrid_override_pattern": "M-M*EM", "auto_map": {"AutoModel": "modeling.Model"}}
    source = tiny("nemotron").copy(tmp_path / "source", **keys)
    (source / "modeling.py").write_text("")
    assert streamconv.plan(source, to="megatron").layout["layer_keys"] == "hybrid"


def test_an_untrained_norm_comes_back_exactly_after_a_widening_reshard(tmp_path, out):
    source = with_small_gains(tmp_path / "source", torch.bfloat16)
    streamconv.convert(source, tmp_path / "first", to="megatron-dist")
    streamconv.convert(tmp_path / "first", tmp_path / "second", to="megatron-dist", dtype="fp32")
    streamconv.convert(tmp_path / "second", out, to="hf")
    assert torch.equal(weights(out)[NORM], weights(source)[NORM].float())


@pytest.mark.parametrize("name", ["nemotron", "qwen3.5", "gpt-oss", "glm5-shared", "smollm3"])
def test_fewer_layers_cut_the_configs_lists_of_them(name, out):
    kept = 4 if name == "nemotron" else 2  # transformers needs a layer of attention
    streamconv.convert(tiny(name).path, out, to="hf", set={"num_hidden_layers": kept}, drop=[f"*.layers.[{kept}-9].*"])
    assert np.isfinite(logits_of(out, tiny(name).ids)).all()


def test_hf_class_names_the_family_of_a_run_for_bridge(refused, tmp_path, out):
    streamconv.convert(tiny("ministral").path, run := tmp_path / "run", to="megatron-dist")
    (run / "config.json").unlink()
    assert "--hf-class MinistralForCausalLM" in refused(run, "--to", "megatron-bridge")
    assert streamconv.convert(run, out, to="megatron-bridge", hf_class="MinistralForCausalLM").status == "converted"


def test_mamba_has_only_megatrons_epsilon(refused, tmp_path):
    source = tiny("nemotron").path
    assert "layer_norm_epsilon (1e-06)" in refused(source, "--to", "megatron", "--set", "layer_norm_epsilon=1e-6")
    streamconv.convert(source, run := tmp_path / "run", to="megatron")
    (run / "config.json").unlink()
    (path,) = run.rglob("*.pt")
    saved = torch.load(path, weights_only=False)
    saved["args"].norm_epsilon = saved["args"].layernorm_epsilon = 1e-6
    torch.save(saved, path)
    assert "The nearest, nemotron_h," in refused(run, "--to", "hf")
