"""Block-scaled FP8, and multi-token prediction layers."""

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.workers.devices import STAND_IN
from tests.consumers.client import MEGATRON_VERSIONS, megatron_core, megatron_trainer
from tests.eager import raw, same_bits
from tests.models import (
    config_of,
    edit_config,
    edit_weights,
    logits_of,
    reference,
    tiny,
    weights,
    with_prediction_layer,
)

BLOCK = [16, 6]  # which leaves ragged edges both ways
FP8 = {"quant_method": "fp8", "weight_block_size": BLOCK}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def dequantised(codes, scales, dtype=torch.bfloat16, block=BLOCK):
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]).to(dtype)


def scales_for(codes, block=BLOCK):
    blocks = (-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=True))
    return torch.rand(*codes.shape[:-2], *blocks, generator=torch.Generator().manual_seed(codes.numel())) / 100 + 0.001


@pytest.fixture
def quantised(tmp_path):
    """Its scales are in other shards than its weights. Also gives the state dict that it stands for."""
    source, plain, stored = tiny("deepseek").copy(tmp_path / "whole", quantization_config=FP8), {}, {}
    for name, tensor in weights(source).items():
        plain[name] = stored[name] = tensor if name.endswith("bias") else tensor.bfloat16()
        if "_proj" in name:
            stored[name] = codes = (tensor * 100).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales = scales_for(codes)
            plain[name] = dequantised(codes, scales)
    edit_weights(source, lambda _: stored)
    streamconv.convert(source, tmp_path / "fp8", to="hf", max_shard_size="20kB")
    assert same_bits(weights(tmp_path / "fp8"), stored) and config_of(tmp_path / "fp8")["quantization_config"] == FP8
    return tmp_path / "fp8", plain


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("block", [BLOCK, [128, 128]], ids=["computed", "looked up"])
def test_all_256_codes_equal_a_plain_fp32_computation(block, kind, dtype, device, tmp_path, out, monkeypatch):
    monkeypatch.setenv(STAND_IN, "cpu")
    codes = (torch.arange(2 * 257 * 301) % 256).to(torch.uint8).view(kind).reshape(2, 257, 301)
    scales = scales_for(codes, block)
    streamconv.convert(one_weight(tmp_path, codes, scales, block), out, to="hf", dtype=str(dtype), device=device)
    (ours,), expected = weights(out).values(), dequantised(codes, scales, dtype, block)
    assert torch.equal(ours.isnan(), expected.isnan()) and raw(ours[~ours.isnan()]) == raw(expected[~ours.isnan()])


def one_weight(folder, codes, scales, block):
    (source := folder / "fp8").mkdir(exist_ok=True)
    save_file({"w": codes, "w_scale_inv": scales}, source / "model.safetensors")
    (source / "config.json").write_text("{}")
    edit_config(source, quantization_config=FP8 | {"weight_block_size": block})
    return source


def test_a_scheme_within_the_language_models_section_is_followed(tmp_path, out):
    codes = torch.randn(20, 10).to(torch.float8_e4m3fn)
    source = one_weight(tmp_path, codes, scales := scales_for(codes), BLOCK)
    edit_config(source, quantization_config=..., text_config={"quantization_config": FP8})
    streamconv.convert(source, out, to="hf", dtype="bf16")
    assert torch.equal(weights(out)["w"], dequantised(codes, scales))
    assert "quantization_config" not in config_of(out)["text_config"]


def test_only_a_code_that_occurs_can_overflow(tmp_path, out, refused):
    values, scales = torch.full((128, 128), 2.0), torch.tensor([[1000.0]])
    source = one_weight(tmp_path, values.to(torch.float8_e4m3fn), scales, [128, 128])
    streamconv.convert(source, tmp_path / "fits", to="hf", dtype="fp16")
    assert (weights(tmp_path / "fits")["w"] == 2000).all()
    values[77, 5] = 448
    one_weight(tmp_path, values.to(torch.float8_e4m3fn), scales, [128, 128])
    assert "too large for fp16" in refused(source, "--to", "hf", "--dtype", "fp16", status=1)


def test_dequantising_keeps_the_router_bias_in_fp32_and_clears_the_config(quantised, tmp_path, out):
    source, plain = quantised
    streamconv.convert(source, out, to="hf", dtype="bf16")
    assert same_bits(weights(out), plain) and weights(out)[BIAS].dtype is torch.float32
    assert "quantization_config" not in config_of(out)
    model = reference(out)
    streamconv.convert(
        source, tmp_path / "m", to="megatron", dtype="bf16", tp=2, ep=2, megatron_impl="local"
    )  # cuts through blocks
    assert streamconv.diff(tmp_path / "m", out).same
    assert model.gap(megatron_core("0.16.1").logits(model.config, tmp_path / "m", model.ids, tp=2, ep=2)) < 1e-3


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_the_router_bias_of_an_fp32_model_is_not_cast(to, out):
    streamconv.convert(tiny("deepseek").path, out, to=to, dtype="bf16")
    dtypes = {tensor.name: tensor.dtype for tensor in streamconv.inspect(out, tensors=True).tensors}
    kept = "router" if to == "hf" else "router_bias"  # transformers keeps the router's weight in fp32 too
    assert {dtype for name, dtype in dtypes.items() if kept in name} == {"fp32"}
    assert {dtype for name, dtype in dtypes.items() if kept not in name} == {"bf16"}


def test_fp8_that_cannot_be_made_sense_of_is_refused(quantised, refused):
    source, _ = quantised
    assert "cannot hold. Give --dtype bf16" in refused(source, "--to", "megatron")
    assert "have no _scale_inv" in refused(
        source, "--to", "hf", "--dtype", "bf16", "--drop", "*0.mlp.up_proj.weight_scale_inv"
    )
    assert "has no fp8 weight" in refused(source, "--to", "hf", "--drop", "*0.mlp.up_proj.weight")
    edit_config(source, quantization_config=FP8 | {"weight_block_size": [128, 128]})
    assert "weight_block_size" in refused(source, "--to", "hf", "--dtype", "bf16")
    edit_config(source, quantization_config=...)
    assert "fp8 without a quantization_config" in refused(source, "--to", "hf", "--dtype", "bf16")


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4", "bitsandbytes"])
def test_other_schemes_are_copied_and_never_cast(method, tmp_path, refused, out):
    source = tiny("llama").copy(tmp_path / "hf", quantization_config={"quant_method": method})
    edit_weights(
        source, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.weight": torch.ones(7, dtype=torch.uint8)})
    )
    assert f"quantised ({method})" in refused(source, "--to", "hf", "--dtype", "fp16")
    streamconv.convert(source, out, to="hf")
    assert same_bits(weights(out), weights(source))


@pytest.fixture
def predicting(tmp_path):
    return with_prediction_layer(tmp_path / "hf")


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_a_prediction_layer_has_megatrons_names_and_shapes_and_comes_back(to, predicting, tmp_path, out):
    model, layout = tiny("deepseek"), {"tp": 2, "pp": 2}
    streamconv.convert(predicting, out, to=to, megatron_impl="local", **layout)
    for version in MEGATRON_VERSIONS:
        config = model.config | {"num_nextn_predict_layers": 1}
        assert model.gap(megatron_core(version).logits(config, out, model.ids, **layout)) < 1e-3
    assert model.gap(megatron_trainer().logits(out, model.ids, 4)) < 1e-3
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert same_bits(weights(tmp_path / "back"), weights(predicting))


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_dropping_the_prediction_layer_updates_its_count(to, predicting, out):
    streamconv.convert(predicting, out, to=to, drop="model.layers.4.*")
    assert config_of(out)["num_nextn_predict_layers"] == 0 and streamconv.diff(out, tiny("deepseek").path).same


def test_a_prediction_layer_that_the_config_does_not_announce_is_not_lost(predicting, refused):
    edit_config(predicting, num_nextn_predict_layers=0)
    assert "no place for model.layers.4." in refused(predicting, "--to", "megatron")


def test_kimi_k2_is_known_by_its_own_model_type(tmp_path, out):
    streamconv.convert(tiny("kimi").copy(tmp_path / "hf", model_type="kimi_k2"), tmp_path / "m", to="megatron-dist")
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert config_of(out)["model_type"] == "kimi_k2"
    edit_config(out, model_type="deepseek_v3")
    assert tiny("kimi").gap(logits_of(out, tiny("kimi").ids)) == 0


def test_no_groups_of_experts_are_refused(refused):
    assert "n_group" in refused(tiny("deepseek").path, "--to", "megatron-dist", "--set", "n_group=0")
