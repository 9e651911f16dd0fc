"""Real Megatron loads real weights and prediction layers, and a wrong checkpoint fails to pass for a right one.

test_families.py loads each family's tiny models.
"""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import streamconv
from streamconv.checkpoints.megatron import names
from streamconv.model.rules import bind
from tests.consumers.client import (
    MEGATRON_VERSIONS,
    ConsumerError,
    megatron_core,
    megatron_te_trainer,
    megatron_trainer,
)
from tests.models import GPT2, SMOLLM2, label, real, tiny, weights, with_prediction_layer, world

TOLERANCE = 1e-3
FORMATS = ("megatron", "megatron-dist")


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("name", "layout"), [(SMOLLM2, {"tp": 3, "pp": 2}), (GPT2, {"tp": 2, "pp": 2})], ids=label)
def test_real_weights_from_the_hub_match_transformers(name, layout, to, tmp_path):
    model = real(name)
    impl = "local" if to == "megatron" else None  # torch_dist loads into either kind of layers
    streamconv.convert(f"hf://{name}", tmp_path / "out", to=to, megatron_impl=impl, **layout)
    for version in MEGATRON_VERSIONS:
        assert model.gap(megatron_core(version).logits(model.config, tmp_path / "out", model.ids, **layout)) < TOLERANCE


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("fused", "groups"), [("linear_qkv", 1), ("mlp.linear_fc1", 4)])
def test_a_wrong_order_of_fused_rows_fails_that_check(fused, groups, to, tmp_path, monkeypatch):
    def bind_wrongly(*arguments):
        return [replace(s, groups=groups) if s.rule.name.endswith(fused) else s for s in bind(*arguments)]

    monkeypatch.setattr(names, "bind", bind_wrongly)
    model = tiny("llama")
    streamconv.convert(model.path, tmp_path / "out", to=to, tp=2, megatron_impl="local")
    assert 0.1 < model.gap(megatron_core("0.16.1").logits(model.config, tmp_path / "out", model.ids, tp=2)) < math.inf


def test_an_absent_tied_head_fails_that_check(tmp_path):
    model = tiny("qwen2")
    streamconv.convert(model.path, tmp_path / "out", to="megatron", megatron_impl="local", pp=2)
    last = tmp_path / "out/release/mp_rank_00_001/model_optim_rng.pt"
    state = torch.load(last, weights_only=False)
    del state["model"]["output_layer.weight"]
    torch.save(state, last)
    with pytest.raises(ConsumerError, match=r"Missing key.*output_layer.weight"):
        megatron_core("0.16.1").logits(model.config, tmp_path / "out", model.ids, pp=2)


@pytest.mark.parametrize(("impl", "trainer"), [("te", megatron_te_trainer), ("local", megatron_trainer)])
@pytest.mark.parametrize(("name", "layout"), [(SMOLLM2, {"tp": 3}), (GPT2, {"pp": 2})], ids=label)
def test_the_flags_file_loads_real_weights_with_their_tokenizer(name, layout, impl, trainer, tmp_path):
    model = real(name)
    streamconv.convert(model.path, tmp_path / "out", to="megatron", megatron_impl=impl, dtype="fp32", **layout)
    assert model.gap(trainer().logits(tmp_path / "out", model.ids, world(layout))) < TOLERANCE


@pytest.mark.parametrize("name", ["opt", "kimi", "moonlight"])
def test_flags_that_need_the_launcher_fail_without_it(name, tmp_path):
    model = tiny(name)
    result = streamconv.convert(model.path, tmp_path / "out", to="megatron", megatron_impl="local")
    assert "megatron_launcher.py" in result.advice
    with pytest.raises(ConsumerError, match="unrecognized arguments"):
        megatron_trainer().logits(tmp_path / "out", model.ids, 1, use_launcher=False)


@pytest.mark.parametrize("to", FORMATS)
def test_transformer_engine_finds_each_tensor_of_a_prediction_layer_in_its_module(to, tmp_path):
    """No logits depend on this layer, so its tensors are compared in the loaded model."""
    source = with_prediction_layer(tmp_path / "hf")
    streamconv.convert(source, tmp_path / "out", to=to, tp=2, pp=2)
    *_, left, right = megatron_te_trainer().loaded_tensors(tmp_path / "out", 4)
    stored = {name.removeprefix("model.layers.4."): tensor.numpy() for name, tensor in weights(source).items()}
    attention = "mtp_model_layer.self_attention"
    whole = {
        "enorm.weight": "enorm.weight",
        "hnorm.weight": "hnorm.weight",
        "final_layernorm.weight": "shared_head.norm.weight",
        "mtp_model_layer.input_layernorm.weight": "input_layernorm.weight",
        "mtp_model_layer.pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
        "mtp_model_layer.mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
        f"{attention}.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
        f"{attention}.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
        f"{attention}.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
        f"{attention}.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
    }
    for rank in left, right:
        for in_megatron, in_transformers in whole.items():
            assert np.array_equal(rank[f"mtp.layers.0.{in_megatron}"], stored[in_transformers]), in_megatron
    joined = np.concatenate([rank["mtp.layers.0.eh_proj.weight"] for rank in (left, right)])
    assert np.array_equal(joined, stored["eh_proj.weight"])
    assert np.array_equal(left["embedding.word_embeddings.weight"][:101], stored["embed_tokens.weight"])


@pytest.mark.parametrize(
    ("to", "flag", "problem"),
    [
        ("megatron", "--add-qkv-bias", r"lacks \['decoder.layers.0.self_attention.linear_qkv.bias"),
        ("megatron", "--no-moe-grouped-gemm", r"lacks .*local_experts.*no use for .*linear_fc1.weight0"),
        ("megatron-dist", "--moe-shared-expert-intermediate-size 8", r"shared_experts.* not in state dict"),
    ],
)
def test_flags_for_another_model_fail_the_check_under_transformer_engine(to, flag, problem, tmp_path):
    model = tiny("qwen3-moe")
    streamconv.convert(model.path, tmp_path / "out", to=to)
    with pytest.raises(ConsumerError, match=problem):
        megatron_te_trainer().logits(tmp_path / "out", model.ids, 1, flag)


@pytest.mark.parametrize("to", FORMATS)
def test_a_tensor_that_the_model_has_no_use_for_fails_the_check_under_transformer_engine(to, tmp_path):
    model = tiny("qwen3")
    streamconv.convert(model.path, tmp_path / "out", to=to)
    flags = tmp_path / "out/megatron_flags.sh"
    flags.write_text(flags.read_text().replace("--qk-layernorm", ""))
    with pytest.raises(ConsumerError, match=r"no use for .*k_layernorm.weight.*q_layernorm.weight"):
        megatron_te_trainer().logits(tmp_path / "out", model.ids, 1)
