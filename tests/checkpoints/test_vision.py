"""Qwen's vision tower: an image in real Megatron-Bridge, and the language model without it."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import streamconv
from streamconv.blocks import vision_tower
from tests.consumers.client import megatron_bridge, megatron_te_trainer
from tests.eager import same_bits
from tests.models import IMAGE_TOKENS, config_of, edit_weights, label, logits_of, tiny, weights, world

IMAGE, _, START, END = IMAGE_TOKENS.values()
# An image of 4 x 6 patches, which become 6 tokens.
IDS = np.array([[5, 6, START, *[IMAGE] * 6, END, 7, 8, 9, 10, 11, 12]])
PIXELS = {
    "pixel_values": torch.randn(24, 3 * 2 * 2 * 2, generator=torch.Generator().manual_seed(0)),
    "image_grid_thw": torch.tensor([[1, 4, 6]]),
}


def image_gap(name, checkpoint, layout):
    expected = logits_of(tiny(name).path, IDS, mm_token_type_ids=torch.from_numpy(IDS == IMAGE).long(), **PIXELS)
    found = megatron_bridge().logits(checkpoint / "iter_0000000", IDS, world(layout), **PIXELS)
    return np.abs(np.stack(found) - expected).max()


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen3-vl", {"tp": 2, "pp": 2}), ("qwen3.5-vl-moe", {"tp": 2})], ids=label
)
def test_an_image_gives_the_logits_of_transformers(name, layout, out):
    streamconv.convert(tiny(name).path, out, to="megatron-bridge", **layout)
    assert image_gap(name, out, layout) < 1e-3


def test_the_logits_of_an_image_show_heads_that_are_not_kept_together(out, monkeypatch):
    rules = vision_tower.VisionTower.megatron
    monkeypatch.setattr(
        vision_tower.VisionTower, "megatron", lambda *a: (replace(rule, groups=1) for rule in rules(*a))
    )
    streamconv.convert(tiny("qwen3-vl").path, out, to="megatron-bridge")
    assert image_gap("qwen3-vl", out, {}) > 1e-2


def test_bridge_resumes_a_resharded_run_with_the_moments_of_its_tower(out, tmp_path):
    start, run, train = tmp_path / "start", tmp_path / "run", megatron_bridge().train
    streamconv.convert(tiny("qwen3-vl").path, start, to="megatron-bridge", dtype="bf16", tp=2)
    *_, expected = train(start, 2, 1, save=run, save_after=1, pretrained_checkpoint=str(start))
    streamconv.convert(run, out, to="megatron-bridge", tp=1, pp=2)
    (found,) = train(out, 2, 0, load=str(out))
    assert any(key.startswith("exp_avg.vision_model.") for key in expected)
    np.testing.assert_equal(found, expected)


def test_the_released_experts_of_qwen3_vl_are_transposed(tmp_path, out):
    source = tiny("qwen3-vl-moe").copy(tmp_path / "source")
    edit_weights(source, lambda tensors: {k: t.mT.contiguous() if ".experts." in k else t for k, t in tensors.items()})
    assert tiny("qwen3-vl-moe").gap(logits_of(source, tiny("qwen3-vl-moe").ids)) == 0
    streamconv.convert(source, tmp_path / "run", to="megatron-bridge")
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert same_bits(weights(out), weights(tiny("qwen3-vl-moe").path))


@pytest.mark.parametrize("name", ["qwen3.5-vl", "qwen3.5-vl-moe"])
def test_the_refusal_for_megatron_lm_leads_to_the_language_model_alone(name, refused, tmp_path, out):
    model, run = tiny(name), tmp_path / "run"
    message = refused(model.path, "--to", "megatron-dist")
    assert "--to megatron-bridge" in message and "--drop '*visual.*'" in message
    streamconv.convert(model.path, run, to="megatron-dist", drop=["*visual.*"])
    assert model.gap(megatron_te_trainer().logits(run, model.ids, 1)) < 1e-3
    result = streamconv.convert(run, out, to="hf", hf_config=model.path)
    assert any("no vision tower" in note for note in result.summary.notes)
    assert config_of(out)["model_type"] == model.config["text_config"]["model_type"]
    assert model.gap(logits_of(out, model.ids)) < 1e-5


def test_a_part_of_a_tower_is_refused(refused):
    assert "lacks" in refused(tiny("qwen3.5-vl").path, "--to", "megatron-bridge", "--drop", "*visual.blocks.*")


def test_set_reaches_the_rope_of_the_language_model(tmp_path, out):
    streamconv.convert(tiny("qwen3.5-vl").path, out, to="megatron-bridge", set={"text_config.rope_theta": 7})
    rope = config_of(out)["text_config"]["rope_parameters"]
    assert (rope["rope_theta"], rope["mrope_section"]) == (7, [2, 1, 1])
    assert megatron_bridge().settings(out / "iter_0000000")["rotary_base"] == 7


@pytest.mark.parametrize("to", ["hf", "megatron-dist"])
def test_set_finds_a_key_of_the_language_model_without_its_section(to, out):
    drop = [] if to == "hf" else ["*visual.*"]
    streamconv.convert(tiny("qwen3.5-vl").path, out, to=to, drop=drop, set={"rope_theta": 100, "rms_norm_eps": 0.5})
    config = config_of(out)
    text = config.get("text_config", config)
    assert (text["rope_parameters"]["rope_theta"], text["rms_norm_eps"], "rope_theta" in config) == (100, 0.5, False)


def test_set_refuses_a_mistyped_key_of_the_language_model(refused):
    assert "rms_norm_eps?" in refused(tiny("qwen3.5-vl").path, "--to", "hf", "--set", "text_config.rms_norm_ep=1")


def test_added_tokens_are_counted_in_the_language_models_section(tmp_path, out):
    streamconv.convert(tiny("qwen3-vl").path, tmp_path / "run", to="megatron-bridge", extra_vocab=4)
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert logits_of(out, tiny("qwen3-vl").ids).shape[-1] == 110


def test_a_model_without_its_tower_is_copied_with_a_note(tmp_path, out):
    streamconv.convert(tiny("qwen3.5-vl").path, tmp_path / "text", to="hf", drop=["*visual.*"])
    notes = streamconv.convert(tmp_path / "text", out, to="hf").summary.notes
    assert any("no vision tower" in note for note in notes) and same_bits(weights(out), weights(tmp_path / "text"))


def test_a_language_model_is_not_exported_as_one_with_a_tower(tmp_path, refused):
    streamconv.convert(tiny("qwen3.5").path, run := tmp_path / "run", to="megatron-dist")
    (run / "config.json").unlink()
    assert "Choose Qwen3_5ForCausalLM" in refused(run, "--to", "hf", "--hf-class", "Qwen3_5ForConditionalGeneration")


def test_a_classifier_of_a_family_that_has_none_is_not_taken_for_a_language_model(tmp_path, refused):
    source = tiny("qwen3.5-vl").copy(tmp_path / "source", architectures=["Qwen3_5ForSequenceClassification"])
    message = refused(source, "--to", "megatron-bridge")
    assert "no such classifier" in message and "--drop" not in message


def test_the_whole_model_is_a_reference_for_its_language_model(tmp_path, out):
    source = tiny("kimi-vl").path
    streamconv.convert(source, tmp_path / "run", to="megatron-dist", drop=["*vision_tower.*", "*mm_projector.*"])
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert streamconv.verify(out, logits=source).ok
