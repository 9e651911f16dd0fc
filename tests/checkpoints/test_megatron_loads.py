"""Real Megatron loads what is written, and computes what transformers computes."""

import math

import pytest
import torch
from msgspec.structs import replace

import streamconv
from streamconv.checkpoints.megatron import names
from tests.consumers.client import MEGATRON_VERSIONS, ConsumerError, megatron_core, megatron_trainer
from tests.models import GPT2, SMOLLM2, real, tiny

TOLERANCE = 1e-3
FORMATS = ("megatron", "megatron-dist")
DENSE = [{"tp": 2, "pp": 2, "vpp": 2}, {"tp": 4}, {"pp": 3, "first_stage_layers": 1, "last_stage_layers": 1}]
SPARSE = [
    {"tp": 2, "pp": 2, "ep": 2},
    {"tp": 2, "etp": 1, "ep": 4},
    {"pp": 2, "vpp": 2, "ep": 2},
    {"pp": 2, "last_stage_layers": 1},
]
LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "opt", "gpt2"), DENSE),
    **dict.fromkeys(("llama3", "llama-biased", "galactica"), ({"tp": 2, "pp": 2},)),
    **dict.fromkeys(("mixtral", "qwen2-moe", "qwen3-moe"), SPARSE),
    **dict.fromkeys(("deepseek", "kimi", "moonlight"), ({"tp": 2, "pp": 2, "ep": 2}, {"pp": 2, "vpp": 2})),
}


def label(value):
    return "-".join(f"{key}{size}" for key, size in value.items()) if isinstance(value, dict) else None


def world(layout):
    tp = layout.get("tp", 1)
    return layout.get("pp", 1) * math.lcm(tp, layout.get("etp", tp) * layout.get("ep", 1))


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("name", "layout"), [(n, layout) for n in LAYOUTS for layout in LAYOUTS[n]], ids=label)
def test_megatron_core_loads_strictly_and_matches_transformers(name, layout, to, tmp_path):
    model = tiny(name)
    # Transformer Engine keeps whole two latent projections that the local layers cut, so its files cannot stand in.
    impl = "local" if "kv_lora_rank" in model.config and "tp" in layout else None
    streamconv.convert(model.path, tmp_path / "out", to=to, megatron_impl=impl, **layout if to == "megatron" else {})
    # Without a query LoRA, 0.21 builds the model only through the launcher, as the test of the flags file does.
    for version in MEGATRON_VERSIONS[: 1 if name == "moonlight" else None]:
        assert model.gap(megatron_core(version).logits(model.config, tmp_path / "out", model.ids, **layout)) < TOLERANCE


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("name", "layout"), [(SMOLLM2, {"tp": 3, "pp": 2}), (GPT2, {"tp": 2, "pp": 2})], ids=label)
def test_real_weights_from_the_hub_match_transformers(name, layout, to, tmp_path):
    model = real(name)
    streamconv.convert(f"hf://{name}", tmp_path / "out", to=to, **layout)
    for version in MEGATRON_VERSIONS:
        assert model.gap(megatron_core(version).logits(model.config, tmp_path / "out", model.ids, **layout)) < TOLERANCE


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("fused", "groups"), [("linear_qkv", 1), ("mlp.linear_fc1", 4)])
def test_a_wrong_order_of_fused_rows_fails_that_check(fused, groups, to, tmp_path, monkeypatch):
    right = names.core_rules
    monkeypatch.setattr(
        names, "core_rules", lambda *a: [replace(r, groups=groups) if r.name.endswith(fused) else r for r in right(*a)]
    )
    model = tiny("llama")
    streamconv.convert(model.path, tmp_path / "out", to=to, tp=2)
    assert 0.1 < model.gap(megatron_core("0.16.1").logits(model.config, tmp_path / "out", model.ids, tp=2)) < math.inf


def test_an_absent_tied_head_fails_that_check(tmp_path):
    model = tiny("qwen2")
    streamconv.convert(model.path, tmp_path / "out", to="megatron", pp=2)
    last = tmp_path / "out/release/mp_rank_00_001/model_optim_rng.pt"
    state = torch.load(last, weights_only=False)
    del state["model"]["output_layer.weight"]
    torch.save(state, last)
    with pytest.raises(ConsumerError, match=r"Missing key.*output_layer.weight"):
        megatron_core("0.16.1").logits(model.config, tmp_path / "out", model.ids, pp=2)


BY_FLAGS = [(name, layouts[index]) for name, layouts in LAYOUTS.items() for index in (0, -1)]


@pytest.mark.parametrize(
    ("name", "layout", "to"),
    [(*case, FORMATS[n % 2]) for n, case in enumerate([*BY_FLAGS, ("qwen3-yarn", {"tp": 2})])],
    ids=label,
)
def test_the_flags_file_alone_builds_and_loads_the_model(name, layout, to, tmp_path):
    model = tiny(name)
    streamconv.convert(model.path, tmp_path / "out", to=to, megatron_impl="local", **layout)
    assert model.gap(megatron_trainer().logits(tmp_path / "out", model.ids, world(layout))) < TOLERANCE


@pytest.mark.parametrize(("name", "layout"), [(SMOLLM2, {"tp": 3}), (GPT2, {"pp": 2})], ids=label)
def test_the_flags_file_loads_real_weights_with_their_tokenizer(name, layout, tmp_path):
    model = real(name)
    streamconv.convert(model.path, tmp_path / "out", to="megatron", megatron_impl="local", dtype="fp32", **layout)
    assert model.gap(megatron_trainer().logits(tmp_path / "out", model.ids, world(layout))) < TOLERANCE


@pytest.mark.parametrize("name", ["opt", "kimi", "moonlight"])
def test_flags_that_need_the_launcher_fail_without_it(name, tmp_path):
    model = tiny(name)
    result = streamconv.convert(model.path, tmp_path / "out", to="megatron", megatron_impl="local")
    assert "megatron_launcher.py" in result.advice
    with pytest.raises(ConsumerError, match="unrecognized arguments"):
        megatron_trainer().logits(tmp_path / "out", model.ids, 1, use_launcher=False)
