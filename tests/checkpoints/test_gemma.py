"""Gemma 3 and 4 in real Megatron-Bridge, beyond the tests that walk all families; and Kimi K2.5's language model."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml
from msgspec.structs import replace
from torch.distributed.checkpoint import FileSystemReader

import streamconv
from streamconv.blocks.post_norm_layer import PostNormAttention, PostNormMlp
from streamconv.blocks.scaled_mlp import ScaledMlp, WideScaledMlp
from streamconv.blocks.scaled_moe import ScaledMoe
from streamconv.blocks.siglip_tower import SiglipTower
from streamconv.blocks.two_kind_attention import FullAttention, SlidingAttention
from streamconv.blocks.vision_and_audio_towers import VisionAndAudioTowers
from streamconv.families import FAMILIES
from streamconv.model.ignoring import IgnoredSettings
from tests.consumers.client import megatron_bridge, megatron_te_trainer
from tests.eager import same_bits
from tests.models import (
    ALL_CONFIGS,
    GEMMA3,
    SIGLIP,
    build,
    config_of,
    edit_config,
    edit_weights,
    label,
    logits_of,
    reference,
    tiny,
    weights,
    world,
)
from tests.sources import save_tokenizer

BRIDGE, FIRST = "megatron-bridge", "iter_0000000"
IMAGE, AUDIO = 101, 103
RANDOM = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
# An image of 6 x 6 patches becomes 4 tokens, and one of 4 x 6 becomes 6.
IMAGE3 = np.array([[5, 6, *[IMAGE] * 4, 7, 8, 9]]), {"pixel_values": RANDOM(1, 3, 12, 12)}
PATCHES = torch.cartesian_prod(torch.arange(4), torch.arange(6))[None]
PIXELS4 = {"pixel_values": RANDOM(1, 24, 12), "image_position_ids": PATCHES}
IMAGE4 = np.array([[5, 6, *[IMAGE] * 6, 7, 8, 9, 10]]), PIXELS4
SOUND = {"input_features": RANDOM(1, 16, 8)}
INPUTS = {
    "gemma3-vl": IMAGE3,
    "gemma4-vl-moe": IMAGE4,
    "gemma4-vl-small": (np.array([[5, 6, *[IMAGE] * 6, 7, *[AUDIO] * 4, 8]]), PIXELS4 | SOUND),
}


def source_of(name, folder):
    """Gemma 3 gets another size of image than Bridge's import knows, and a short window."""
    if name != "gemma3-vl":
        return tiny(name).path
    tower = SIGLIP | {"image_size": 12, "patch_size": 2, "layer_norm_eps": 1e-2}
    build(name, text_config=GEMMA3 | {"vocab_size": 106}, vision_config=tower, mm_tokens_per_image=4).save_pretrained(
        folder / "source"
    )
    return folder / "source"


def gap(name, source, checkpoint, layout):
    """On an image, and on sound, if the model has the towers."""
    if name not in INPUTS:
        return tiny(name).gap(megatron_bridge().logits(checkpoint / FIRST, tiny(name).ids, world(layout)))
    ids, inputs = INPUTS[name]
    more = {"token_type_ids" if name == "gemma3-vl" else "mm_token_type_ids": torch.from_numpy(ids == IMAGE).long()}
    if "input_features" in inputs:
        more["input_features_mask"] = torch.ones(1, 16, dtype=torch.bool)
    expected = logits_of(source, ids, **inputs, **more)
    found = megatron_bridge().logits(checkpoint / FIRST, ids, world(layout), **inputs)
    return np.abs(np.stack(found)[..., : expected.shape[-1]] - expected).max()


@pytest.mark.parametrize(
    ("name", "layout"),
    [("gemma3-vl", {"tp": 2, "pp": 2}), ("gemma4-vl-moe", {"tp": 2, "pp": 2, "ep": 2}), ("gemma4-vl-small", {"tp": 2})],
    ids=label,
)
def test_images_and_sound_give_the_logits_of_transformers(name, layout, tmp_path, out):
    streamconv.convert(source := source_of(name, tmp_path), out, to=BRIDGE, **layout)
    assert gap(name, source, out, layout) < 1e-3


@pytest.mark.parametrize(
    ("name", "kind", "one", "other"),
    [
        ("gemma3", PostNormAttention, "attention_norm", "attention.post_norm"),
        ("gemma3", PostNormMlp, "mlp_norm", "mlp.post_norm"),
        ("gemma4", SlidingAttention, "attention.k", "attention.v"),
        ("gemma4-small", FullAttention, "attention.k", "attention.v"),
        ("gemma4", ScaledMlp, "attention.post_norm", "mlp.post_norm"),
        ("gemma4-small", WideScaledMlp, "layer_input.norm", "mlp.post_norm"),
        ("gemma4-moe", ScaledMoe, "moe_norm", "mlp_norm"),
        ("gemma3-vl", SiglipTower, *(f"vision_tower.encoder.layers.0.self_attn.{part}_proj" for part in "kv")),
        ("gemma4-vl-small", VisionAndAudioTowers, *(f"audio_tower.layers.0.self_attn.{p}_proj.linear" for p in "kv")),
    ],
)
def test_the_logits_show_two_roles_of_a_block_that_are_swapped(name, kind, one, other, monkeypatch, tmp_path, out):
    rules, swap = kind.megatron, {one: other, other: one}

    def swapped(*args):
        return [
            replace(rule, modules=tuple(swap.get(module, module) for module in rule.modules)) for rule in rules(*args)
        ]

    monkeypatch.setattr(kind, "megatron", swapped)
    streamconv.convert(source := source_of(name, tmp_path), out, to=BRIDGE)
    assert gap(name, source, out, {}) > 1e-2


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("gemma3-vl", {"tp": 2}, {"tp": 1, "pp": 2}),
        ("gemma4", {}, {"tp": 2}),
        ("gemma4-vl-moe", {"pp": 2}, {"pp": 1, "ep": 2}),
        ("gemma4-vl-small", {"tp": 2}, {"tp": 1}),
    ],
    ids=label,
)
def test_a_run_with_no_config_is_resharded_with_its_moments_and_exported(name, before, after, tmp_path, out):
    start, run, train = tmp_path / "start", tmp_path / "run", megatron_bridge().train
    streamconv.convert(source_of(name, tmp_path), start, to=BRIDGE, dtype="bf16", **before)
    *_, expected = train(start, world(before), 1, save=run, save_after=1, pretrained_checkpoint=str(start))
    streamconv.convert(run, out, to=BRIDGE, **after)
    (found,) = train(out, world(after), 0, load=str(out))
    assert any(key.startswith("exp_avg.") for key in expected)
    np.testing.assert_equal(found, expected)

    streamconv.convert(run, back := tmp_path / "back", to="hf")
    streamconv.convert(run, vouched := tmp_path / "vouched", to="hf", hf_config=start)
    assert config_of(back)["model_type"] == config_of(start)["model_type"]
    assert reference(vouched).gap(logits_of(back, reference(vouched).ids)) < 1e-5


def with_unused_key_norms(name, folder):
    """Bridge's import needs a key norm in the layers that share keys, which transformers does not save."""

    def add(tensors):
        for key in [key for key in tensors if key.endswith("q_norm.weight")]:
            tensors.setdefault(key.replace("q_norm", "k_norm"), tensors[key].clone())

    edit_weights(shutil.copytree(name, folder), add)
    return save_tokenizer(folder)


def stored(checkpoint):
    """The keys of a checkpoint's tensors and objects, with the tensors' shapes."""
    entries = FileSystemReader(checkpoint / FIRST).read_metadata().state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in entries.items() if not key.startswith("common_state")}


@pytest.mark.parametrize("name", ["gemma4", "gemma4-vl-small"])
def test_the_dense_gemma_4_goes_through_bridges_own_import_and_export(name, tmp_path, out):
    """Bridge's import makes it bf16, and needs a vocabulary that takes no padding."""
    text, sizes = ALL_CONFIGS[name][1].get("text_config"), {"vocab_size": 128, "vocab_size_per_layer_input": 132}
    build(name, **{"text_config": text | sizes} if text else sizes).bfloat16().save_pretrained(
        rounded := tmp_path / "bf16"
    )
    source, theirs, bridge = with_unused_key_norms(rounded, tmp_path / "source"), tmp_path / "theirs", megatron_bridge()
    bridge.import_ckpt(source, theirs)
    streamconv.convert(theirs, back := tmp_path / "back", to="hf")
    assert same_bits(weights(back), weights(rounded))
    assert reference(rounded).gap(logits_of(back, reference(rounded).ids)) < 1e-5

    streamconv.convert(source, out, to=BRIDGE)
    ours, wanted = bridge.settings(out / FIRST), bridge.settings(theirs / FIRST)
    assert {key: (ours[key], wanted[key]) for key in wanted if ours[key] != wanted[key] and key != "text_config"} == {}
    assert stored(out).keys() == stored(theirs).keys()
    bridge.export_ckpt(source, out, tmp_path / "exported")
    exported = weights(tmp_path / "exported")
    assert same_bits({key: exported[key] for key in weights(rounded)}, weights(rounded))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention", "full_attention"]}),
        ("gemma3", {"sliding_window_pattern": 2, "tie_word_embeddings": False}),
        ("gemma4", {"attention_k_eq_v": False, "per_layer_config": {n: {"num_key_value_heads": 4} for n in "13"}}),
        ("gemma4-moe", {"attention_k_eq_v": False, "layer_types": ["sliding_attention"] * 4}),
    ],
)
def test_other_patterns_of_layers_go_there_and_back_with_no_config(name, changes, tmp_path, out):
    build(name, **changes).save_pretrained(source := tmp_path / "source")
    expected = reference(source)
    streamconv.convert(source, out, to=BRIDGE)
    assert expected.gap(megatron_bridge().logits(out / FIRST, expected.ids, 1)) < 1e-3
    (out / "config.json").unlink()
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert expected.gap(logits_of(tmp_path / "back", expected.ids)) < 1e-5


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("gemma3", ("--to", "megatron-dist"), "--to megatron-bridge"),
        ("gemma4-vl-moe", ("--to", "megatron"), "--to megatron-bridge"),
        ("gemma4", ("--to", BRIDGE, "--pp", "2"), "--pp 1"),
        ("gemma4-moe", ("--to", BRIDGE, "--pp", "2", "--vpp", "2"), "--vpp 1"),
        ("gemma4-small", ("--to", BRIDGE, "--layer-keys", "stacked"), "separate"),
        ("gemma4-moe", ("--to", BRIDGE, "--set", "num_kv_shared_layers=2"), "num_kv_shared_layers"),
        ("gemma3-vl", ("--to", BRIDGE, "--set", "text_config.sliding_window=255"), "mm_tokens_per_image"),
        ("gemma3", ("--to", BRIDGE, "--set", "rms_norm_eps=0.01"), "rms_norm_eps"),
    ],
)
def test_what_bridge_cannot_build_is_refused(name, options, words, refused):
    assert words in refused(tiny(name).path, *options)


def test_a_run_is_refused_for_megatron_lm_and_for_a_projector_that_does_not_fit(refused, tmp_path):
    streamconv.convert(source_of("gemma3-vl", tmp_path), run := tmp_path / "run", to=BRIDGE)
    assert "--to megatron-bridge" in refused(run, "--to", "megatron-dist")
    document = yaml.safe_load((path := run / FIRST / "run_config.yaml").read_text())
    document["model"]["vision_projector_config"]["image_size"] = 896
    path.write_text(yaml.safe_dump(document))
    assert "vision_projector_config.image_size" in refused(run, "--to", "hf")


def test_the_audio_tower_has_every_key_and_default_of_its_config_class():
    dialect, audio = FAMILIES["gemma4"].dialect, transformers.Gemma4AudioConfig().to_dict()
    reading = dialect.account_for({"audio_config": audio}, "the config", IgnoredSettings())
    assert reading.unknown == {}
    assert reading.architecture == dialect.read({"audio_config": {}}, "the config")


@pytest.mark.parametrize("name", ["gemma3-vl", "gemma4-vl-small", "gemma4-vl-moe"])
def test_a_copy_with_another_setting_has_the_same_tensors(name, out):
    streamconv.convert(tiny(name).path, out, to="hf", set={"text_config.max_position_embeddings": 99})
    assert same_bits(weights(out), weights(tiny(name).path))


def in_memory(key):
    """The name of a tensor of Gemma 3 in transformers' model, under which some trainers save it."""
    return "model." + key.replace("language_model.model.", "language_model.").replace("vision_model.", "")


def test_other_names_of_gemma_3_are_kept_in_a_copy_and_read_by_role(tmp_path, out):
    source = tiny("gemma3-vl").copy(tmp_path / "source")
    edit_weights(source, lambda tensors: {in_memory(key): tensor for key, tensor in tensors.items()})
    streamconv.convert(source, tmp_path / "copy", to="hf")
    assert same_bits(weights(tmp_path / "copy"), weights(source))
    streamconv.convert(source, tmp_path / "run", to=BRIDGE)
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert same_bits(weights(out), weights(tiny("gemma3-vl").path))


@pytest.mark.parametrize(
    ("name", "globs"),
    [("gemma3-vl", ["*vision_tower.*", "*multi_modal_projector.*"]), ("gemma4-vl-small", ["*vision*", "*audio*"])],
)
def test_without_its_towers_a_gemma_is_its_language_model(name, globs, tmp_path, out):
    model, run = tiny(name), tmp_path / "run"
    streamconv.convert(model.path, run, to=BRIDGE, drop=globs)
    assert model.gap(megatron_bridge().logits(run / FIRST, model.ids, 1)) < 1e-3
    streamconv.convert(run, out, to="hf", hf_config=model.path)
    assert model.gap(logits_of(out, model.ids)) < 1e-5


def test_the_refusal_of_kimi_k25_leads_to_its_language_model(refused, tmp_path, out):
    model, run, globs = tiny("kimi-vl"), tmp_path / "run", ["*vision_tower.*", "*mm_projector.*"]
    for to in BRIDGE, "megatron-dist":
        assert " ".join(f"--drop '{glob}'" for glob in globs) in refused(model.path, "--to", to)
    streamconv.convert(model.path, run, to="megatron-dist", drop=globs)
    assert model.gap(megatron_te_trainer().logits(run, model.ids, 1)) < 1e-3
    streamconv.convert(model.path, tmp_path / "bridge", to=BRIDGE, drop=globs, tp=2, ep=2)
    assert model.gap(megatron_bridge().logits(tmp_path / "bridge" / FIRST, model.ids, 4)) < 1e-3
    streamconv.convert(run, out, to="hf", hf_config=model.path)
    assert model.gap(logits_of(out, model.ids)) < 1e-5
    streamconv.convert(model.path, tmp_path / "copy", to="hf")
    assert same_bits(weights(tmp_path / "copy"), weights(model.path))


def test_the_scheme_within_a_borrowed_config_does_not_describe_plain_weights(tmp_path, out):
    source = tiny("gemma4-vl-moe").copy(tmp_path / "release")
    streamconv.convert(source, tmp_path / "run", to=BRIDGE)
    scheme = {"quantization_config": {"quant_method": "compressed-tensors"}}
    edit_config(source, text_config=config_of(source)["text_config"] | scheme)
    streamconv.convert(tmp_path / "run", out, to="hf", hf_config=source)
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize(
    ("setting", "named", "way_on"),
    [
        ("sliding_window_pattern=2", "--set layer_types=null", {"sliding_window_pattern": 2, "layer_types": None}),
        (
            "rope_local_base_freq=7",
            "--set rope_parameters.sliding_attention.rope_theta",
            {"rope_parameters.sliding_attention.rope_theta": 7.0},
        ),
    ],
)
def test_a_key_that_the_config_would_overrule_cannot_be_set(setting, named, way_on, refused, out):
    model = tiny("gemma3")
    assert named in refused(model.path, "--to", "hf", "--set", setting)
    streamconv.convert(model.path, out, to="hf", set=way_on)
    assert model.gap(logits_of(out, model.ids)) > 1e-3


def test_extra_tokens_need_rows_in_the_embedding_of_each_layer(refused):
    assert "--extra-vocab adds" in refused(tiny("gemma4-small").path, "--to", BRIDGE, "--extra-vocab", 20)


def test_a_copy_without_one_of_two_towers_says_so(out):
    notes = streamconv.convert(tiny("gemma4-vl-small").path, out, to="hf", drop=["*audio*"]).summary.notes
    assert any("still describes *audio*" in note for note in notes)


def test_a_null_share_of_the_rope_in_a_run_config_is_refused(refused, tmp_path):
    streamconv.convert(tiny("gemma4-moe").path, tmp_path / "run", to=BRIDGE)
    path = tmp_path / "run" / FIRST / "run_config.yaml"
    path.write_text(path.read_text().replace("global_rotary_percent: 0.5", "global_rotary_percent: null"))
    assert "--ignore-setting" in refused(tmp_path / "run", "--to", "hf")
