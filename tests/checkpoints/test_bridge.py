"""`megatron-bridge`, against the real Megatron-Bridge."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

import streamconv
from streamconv.families import FAMILIES
from tests.consumers.client import ConsumerError, megatron_bridge
from tests.eager import same_bits
from tests.models import (
    DATA,
    build,
    config_of,
    edit_weights,
    label,
    logits_of,
    reference,
    tiny,
    weights,
    with_prediction_layer,
    world,
)
from tests.sources import save_run, save_tokenizer

TOLERANCE = 1e-3
BRIDGE, FIRST = "megatron-bridge", "iter_0000000"
DENSE, SPARSE = {"tp": 2, "pp": 2}, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}
# For each family that Bridge imports: a model of tests/models.py, and a layout.
IMPORTS = {
    "llama": ("llama3", DENSE),
    "mistral": ("mistral", DENSE),
    "qwen2": ("qwen2", DENSE),
    "qwen3": ("qwen3-yarn", DENSE),
    "qwen3_moe": ("qwen3-moe", SPARSE),
    "deepseek_v3": ("deepseek", SPARSE),
    "kimi_k2": ("kimi", SPARSE),
    "glm4_moe": ("glm4", SPARSE),
    "glm4_moe_lite": ("glm4-lite", SPARSE),
    "qwen3_next": ("qwen3-next", SPARSE),
    "qwen3_5_text": ("qwen3.5", DENSE),
    "qwen3_5_moe_text": ("qwen3.5-moe", SPARSE),
    "qwen3_5": ("qwen3.5-vl", DENSE),
    "qwen3_5_moe": ("qwen3.5-vl-moe", SPARSE),
    "qwen3_vl": ("qwen3-vl", DENSE),
    "qwen3_vl_moe": ("qwen3-vl-moe", SPARSE),
    "gpt_oss": ("gpt-oss", SPARSE),
    "glm_moe_dsa": ("glm5-shared", SPARSE),
    "nemotron_h": ("nemotron-latent", SPARSE),
    "deepseek_v4": ("deepseek-v4", {"pp": 2, "ep": 2}),
    "minimax_m2": ("minimax", SPARSE),
    "olmoe": ("olmoe", {"pp": 2, "ep": 2}),
    "gemma3_text": ("gemma3", DENSE),
    "gemma3": ("gemma3-vl", DENSE),
    "gemma4": ("gemma4-vl-moe", SPARSE),
    "gemma4_text": ("gemma4-moe", SPARSE),
}
# Bridge builds these from its plain classes, and has no import or export of them.
WITHOUT_CONVERTER = {
    "deepseek_v2": ("deepseek-v2-lite", SPARSE),
    "deepseek_v32": ("deepseek-v3.2", SPARSE),
    "ministral": ("ministral", DENSE),
    "phi3": ("phi3", DENSE),
    "seed_oss": ("seed-oss", DENSE),
    "smollm3": ("smollm3", DENSE),
}
# Bridge's import leaves out Qwen2's sliding window, and so computes another model.
MISSED_BY_BRIDGE = {"qwen2": {"window_size", "window_attn_skip_freq", "cp_comm_type"}}
# Its import keeps a copy of transformers' text config, which nothing in it reads for these families.
LEFT_OUT = {"qwen3_vl": {"hf_text_config"}, "qwen3_vl_moe": {"hf_text_config"}}
LEFT_OUT |= {"gemma4": {"text_config"}}  # of which it reads three keys, and we write those
ALWAYS_BF16 = {"gpt_oss", "gemma3", "gemma4_text"}
_scratch = tempfile.TemporaryDirectory(prefix="bridge")


@functools.cache
def source_of(family):
    return save_tokenizer(tiny(IMPORTS[family][0]).copy(Path(_scratch.name, family), model_type=family))


@functools.cache
def source_for_bridge(family):
    """Bridge stores some families in bf16 whatever the source has, so those get one that has that."""
    if family not in ALWAYS_BF16:
        return source_of(family)
    streamconv.convert(source_of(family), folder := Path(_scratch.name, f"{family}-bf16"), to="hf", dtype="bf16")
    return folder


@functools.cache
def imported_by_bridge(family):
    megatron_bridge().import_ckpt(source_for_bridge(family), folder := Path(_scratch.name, f"{family}-imported"))
    return folder


def gap(name, iteration, layout=None):
    return tiny(name).gap(megatron_bridge().logits(iteration, tiny(name).ids, world(layout or {})))


def run_config(iteration):
    return yaml.safe_load((iteration / "run_config.yaml").read_text())


def flat(section, prefix=""):
    found = {}
    for key, value in section.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def differing(ours, theirs):
    return {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)}


def differing_settings(ours, theirs):
    return differing(*(megatron_bridge().settings(folder / FIRST) for folder in (ours, theirs)))


def test_every_family_that_is_offered_is_proved():
    offered = {name: family.bridge.has_converter for name, family in FAMILIES.items() if family.bridge}
    assert offered == dict.fromkeys(IMPORTS, True) | dict.fromkeys(WITHOUT_CONVERTER, False)


@pytest.mark.parametrize("family", IMPORTS)
def test_bridge_builds_an_import_from_its_run_config_and_matches_transformers(family, out):
    name, layout = IMPORTS[family]
    streamconv.convert(source_of(family), out, to=BRIDGE, **layout)
    assert gap(name, out / FIRST, layout) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *WITHOUT_CONVERTER.values(),
        ("gemma4", {"tp": 2}),
        ("gemma4", {"layer_keys": "separate"}),
        ("gemma4-small", {"tp": 2}),
        ("gemma4-vl-small", {"tp": 2}),
        ("gemma4-moe", {"pp": 2, "first_stage_layers": 1, "layer_keys": "separate"}),
        ("gemma3", {"pp": 2, "vpp": 3}),
        ("nemotron", {"tp": 2, "pp": 2, "first_stage_layers": 1}),
        ("moonlight", {"pp": 2, "pp_layout": "Et|tttL"}),
        ("llama-biased", {"pp": 2, "first_stage_layers": 1}),
        ("qwen3", {"pp": 2, "vpp": 2}),
        ("qwen3", {"layer_keys": "separate"}),
    ],
    ids=label,
)
def test_bridge_builds_other_models_and_pipelines(name, layout, out):
    streamconv.convert(tiny(name).path, out, to=BRIDGE, **layout)
    assert gap(name, out / FIRST, layout) < TOLERANCE


def test_the_logits_show_a_wrong_run_config(out):
    streamconv.convert(source_of("llama"), out, to=BRIDGE)
    document = run_config(out / FIRST)
    document["model"]["rope_scaling_factor"] = 1.0
    (out / FIRST / "run_config.yaml").write_text(yaml.safe_dump(document))
    assert gap("llama3", out / FIRST) > TOLERANCE


def test_the_logits_show_swapped_weights(tmp_path, out):
    def swap(tensors):
        keys, values = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "kv")
        tensors[keys], tensors[values] = tensors[values], tensors[keys]

    edit_weights(source := tiny("llama3").copy(tmp_path / "source"), swap)
    streamconv.convert(source, out, to=BRIDGE)
    assert gap("llama3", out / FIRST) > TOLERANCE


@pytest.mark.parametrize("family", IMPORTS)
def test_bridges_export_returns_the_source(family, out, tmp_path):
    streamconv.convert(source_of(family), out, to=BRIDGE, **IMPORTS[family][1])
    megatron_bridge().export_ckpt(source_of(family), out, tmp_path / "exported")
    found = weights(tmp_path / "exported")
    if family == "deepseek_v4":  # it leaves the table of experts in the int32 of its model
        found = {name: tensor.long() if name.endswith("tid2eid") else tensor for name, tensor in found.items()}
    assert same_bits(found, weights(source_of(family)))


@pytest.mark.parametrize("family", IMPORTS)
def test_bridges_own_import_comes_back_bit_for_bit(family, out):
    result = streamconv.convert(imported_by_bridge(family), out, to="hf")
    assert result.summary.source.format == BRIDGE
    found = weights(out)
    if family == "gpt_oss":  # it widens the sinks
        found = {name: tensor.bfloat16() if name.endswith("sinks") else tensor for name, tensor in found.items()}
    assert same_bits(found, weights(source_for_bridge(family)))
    expected = reference(source_for_bridge(family)) if family in ALWAYS_BF16 else tiny(IMPORTS[family][0])
    assert (expected.gap(logits_of(out, expected.ids)) < 1e-5) == (family not in MISSED_BY_BRIDGE)


@pytest.mark.parametrize("family", IMPORTS)
def test_every_field_of_the_model_is_as_in_bridges_own_import(family, out):
    streamconv.convert(source_for_bridge(family), out, to=BRIDGE)
    found = differing_settings(out, imported_by_bridge(family))
    assert found.keys() == (MISSED_BY_BRIDGE | LEFT_OUT).get(family, set()), found


def with_all_layers_sparse(folder):
    changes = {"first_k_dense_replace": 0, "q_lora_rank": None, "rope_scaling": None, "aux_loss_alpha": 0.02}
    build("deepseek", initializer_range=0.006, **changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("save", [with_prediction_layer, with_all_layers_sparse])
def test_other_deepseeks_have_the_fields_and_keys_of_bridges_own_import(save, out, tmp_path):
    source = save_tokenizer(save(tmp_path / "source"))
    megatron_bridge().import_ckpt(source, tmp_path / "theirs")
    streamconv.convert(source, out, to=BRIDGE)
    assert differing_settings(out, tmp_path / "theirs") == {}
    shutil.copy(tmp_path / "theirs" / FIRST / "run_config.yaml", out / FIRST)
    expected = tiny("deepseek") if save is with_prediction_layer else reference(source)
    assert expected.gap(megatron_bridge().logits(out / FIRST, expected.ids, 1)) < TOLERANCE


def test_a_model_in_bf16_has_the_fields_of_bridges_own_import(out, tmp_path):
    build("llama", vocab_size=192).bfloat16().save_pretrained(source := tmp_path / "source")
    megatron_bridge().import_ckpt(save_tokenizer(source), tmp_path / "theirs")
    streamconv.convert(source, out, to=BRIDGE)
    assert differing_settings(out, tmp_path / "theirs") == {}


def test_an_import_has_the_files_the_train_state_and_the_tokenizer_of_bridges_own(out):
    theirs = imported_by_bridge("llama")
    streamconv.convert(source_of("llama"), out, to=BRIDGE)
    for path in theirs.rglob("*"):
        assert (out / path.relative_to(theirs)).exists()
    for name in "latest_train_state.pt", f"{FIRST}/train_state.pt":
        torch.testing.assert_close(torch.load(out / name), torch.load(theirs / name))
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "0"
    for section in "checkpoint", "tokenizer":
        assert run_config(out / FIRST)[section].items() <= run_config(theirs / FIRST)[section].items()
    assert megatron_bridge().tokens_of(out / FIRST, "w5 w7") == [5, 7]


def test_the_tokenizer_travels_there_and_back_with_nothing_left(out, tmp_path):
    there = streamconv.convert(source_of("llama"), tmp_path / "there", to=BRIDGE).summary
    back = streamconv.convert(tmp_path / "there", out, to="hf").summary
    assert (there.left_files, list(back.left_files), back.source.format) == ({}, ["streamconv.json"], BRIDGE)
    assert (out / "tokenizer.json").read_bytes() == (source_of("llama") / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("llama3", {"pp": 2}, {"tp": 2, "pp": 1}),
        ("qwen3-moe", {"ep": 2}, {"pp": 2, "ep": 1}),
        ("deepseek", {"tp": 2, "etp": 2}, {"tp": 1, "etp": 1, "ep": 2}),
    ],
    ids=label,
)
def test_bridge_resumes_a_resharded_run_with_its_step_and_moments(name, before, after, out, tmp_path):
    start, run = tmp_path / "start", tmp_path / "run"
    streamconv.convert(tiny(name).path, start, to=BRIDGE, dtype="bf16", extra_vocab=3, **before)
    train = megatron_bridge().train
    expected = train(start, world(before), 3, save=run, save_after=2, pretrained_checkpoint=str(start))[2:]
    streamconv.convert(run, out, to=BRIDGE, **after)
    resumed = train(out, world(after), 1, load=str(out))
    assert (resumed[0]["iteration"], resumed[0]["adam_step"], resumed[0]["operations"]) == (2, 2, 2e9)
    for found, wanted in zip(resumed, expected, strict=True):
        assert found.keys() == wanted.keys()
        for key in wanted:
            assert not np.isnan(found[key]).any(), key
            np.testing.assert_allclose(found[key], wanted[key], rtol=1e-6, err_msg=key)

    changed = differing(*(flat(run_config(folder / "iter_0000002")) for folder in (out, run)))
    assert all(key.startswith("checkpoint.") or "parallel" in key or "vp_stage" in key for key in changed), changed

    if name == "llama3":
        streamconv.convert(run, bare := tmp_path / "bare", to=BRIDGE, weights_only=True, **after)
        (fresh,) = train(bare, world(after), 0, load=str(bare))
        assert (fresh["iteration"], fresh["adam_step"]) == (2, 0)


def test_bridge_resumes_a_run_whose_vocabulary_the_new_ranks_cannot_share(out, tmp_path):
    start, run, train = tmp_path / "start", tmp_path / "run", megatron_bridge().train
    streamconv.convert(tiny("qwen3").path, start, to=BRIDGE, dtype="bf16")
    *_, expected = train(start, 1, 1, save=run, save_after=1, pretrained_checkpoint=str(start))
    streamconv.convert(run, out, to=BRIDGE, tp=2)
    (found,) = train(out, 2, 0, load=str(out))
    for key in (key for key in expected if key.endswith("output_layer.weight")):
        np.testing.assert_array_equal(found[key], np.pad(expected[key], [(0, 1), (0, 0)]), err_msg=key)


def test_bridge_resumes_a_run_that_went_through_megatron_dist(out, tmp_path):
    start, run, train = tmp_path / "start", tmp_path / "run", megatron_bridge().train
    streamconv.convert(tiny("qwen3").path, start, to=BRIDGE, dtype="bf16")
    streamconv.convert(tiny("qwen3").path, dist := tmp_path / "dist", to="megatron-dist", dtype="bf16")
    _, *expected = train(start, 1, 2, save=run, save_after=1, pretrained_checkpoint=str(dist))
    streamconv.convert(run, tmp_path / "for_megatron_lm", to="megatron-dist")
    streamconv.convert(tmp_path / "for_megatron_lm", out, to=BRIDGE)
    assert not any(np.isnan(values).any() for values in expected[-1].values())
    for found, wanted in zip(train(out, 1, 1, load=str(out)), expected, strict=True):
        np.testing.assert_equal(found, wanted | {"operations": found["operations"]})  # only train_state.pt has those


def test_a_run_of_megatron_lm_keeps_its_rows_and_its_routing(out, tmp_path):
    streamconv.convert(tiny("qwen3-moe").path, run := tmp_path / "run", to="megatron", tp=2)
    (run / "config.json").unlink()
    for file in run.rglob("model_optim_rng.pt"):
        state = torch.load(file, weights_only=False)
        vars(state["args"]).update(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=0.03)
        torch.save(state, file)
    result = streamconv.convert(run, out, to=BRIDGE, tp=1)
    settings = megatron_bridge().settings(out / FIRST)
    assert (settings["moe_router_load_balancing_type"], settings["moe_aux_loss_coeff"]) == ("seq_aux_loss", 0.03)
    logits = megatron_bridge().logits(out / FIRST, tiny("qwen3-moe").ids, 1)
    assert logits[0].shape[-1] == result.summary.layout["vocab_rows"] == 256
    assert tiny("qwen3-moe").gap(logits) < TOLERANCE


def test_set_and_dtype_reach_the_run_config_of_a_bridge_source(out, tmp_path):
    source = DATA / "bridge/qwen3_yarn"
    streamconv.convert(source / "bridge", out, to=BRIDGE, dtype="fp16", set={"rope_scaling": None, "rope_theta": 9})
    settings = megatron_bridge().settings(out / FIRST)
    assert [settings[key] for key in ("position_embedding_type", "rotary_base", "params_dtype", "fp16")] == [
        *("rope", 9, "torch.float16", True)
    ]
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert "yarn" not in str(config_of(tmp_path / "back"))


def test_a_layer_spec_that_is_ignored_stays_in_the_run_config(out, tmp_path):
    source = shutil.copytree(DATA / "bridge/llama3/bridge", tmp_path / "source")
    document, spec = run_config(source / FIRST), {"_target_": "mine.layers", "_call_": False}
    document["model"]["transformer_layer_spec"] = spec
    (source / FIRST / "run_config.yaml").write_text(yaml.safe_dump(document))
    streamconv.convert(source, out, to=BRIDGE, pp=2, ignore_setting=["transformer_layer_spec"])
    assert run_config(out / FIRST)["model"]["transformer_layer_spec"] == spec


@pytest.mark.parametrize("activation", ["gelu_new", "relu2"])
@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_bridge_builds_other_activations(name, activation, out, tmp_path):
    expected = reference(tiny(name).copy(tmp_path / "source", hidden_act=activation))
    streamconv.convert(expected.path, out, to=BRIDGE)
    assert expected.gap(megatron_bridge().logits(out / FIRST, expected.ids, 1)) < TOLERANCE


def test_another_megatron_format_says_that_it_leaves_the_run_config(cli, out):
    said = cli("convert", DATA / "bridge/llama3/bridge", out, "--to", "megatron-dist")
    assert "--to megatron-bridge" in " ".join((said.out + said.err).split())


@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
def test_a_family_that_bridge_lacks_is_sent_to_megatron_dist(name, refused, tmp_path):
    assert "megatron-dist" in refused(tiny(name).path, "--to", BRIDGE)
    streamconv.convert(tiny(name).path, tmp_path / "run", to="megatron-dist")
    assert "--to megatron-dist" in refused(tmp_path / "run", "--to", BRIDGE)


def test_hybrid_keys_are_refused(refused):
    assert "--layer-keys separate" in refused(tiny("qwen3").path, "--to", BRIDGE, "--layer-keys", "hybrid")


def test_a_reward_model_is_not_taken_for_a_language_model(refused, out, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny("qwen3").path, num_labels=1, pad_token_id=0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(source := tmp_path / "source")
    assert "reward model" in refused(source, "--to", BRIDGE)
    streamconv.convert(source, out, to="megatron-dist")
    with pytest.raises(ConsumerError, match="no_persist_layer_norm"):
        megatron_bridge().settings(out / "release")


@pytest.mark.parametrize(("key", "value"), [("spec", ["mine", "layers"]), ("mixing", 2)])
def test_what_a_run_config_would_lose_is_refused(key, value, refused, tmp_path):
    run = save_run(tmp_path / "run", **{key: value})
    assert key in refused(run, "--to", BRIDGE)


@pytest.mark.parametrize("name", ["mistral", "mixtral", "deepseek", "gpt2"])
def test_bridge_builds_a_megatron_dist_output_from_its_args(name, out):
    streamconv.convert(tiny(name).path, out, to="megatron-dist")
    assert gap(name, out / "release") < TOLERANCE


@pytest.mark.parametrize("name", ["llama3", "llama-biased", "qwen3-yarn", "moonlight", "opt"])
def test_bridge_does_not_open_args_that_it_would_misread(name, out):
    streamconv.convert(tiny(name).path, out, to="megatron-dist")
    with pytest.raises(ConsumerError, match="no_persist_layer_norm"):
        megatron_bridge().settings(out / "release")


@pytest.mark.parametrize(
    "options", [{"set": 'rope_scaling={"rope_type":"linear","factor":4.0}'}, {"layer_keys": "hybrid"}]
)
def test_bridge_does_not_open_a_reshard_that_it_would_misread(options, out, tmp_path):
    streamconv.convert(tiny("llama").path, first := tmp_path / "first", to="megatron-dist")
    streamconv.convert(first, out, to="megatron-dist", **options)
    with pytest.raises(ConsumerError, match="no_persist_layer_norm"):
        megatron_bridge().settings(out / "release")


def test_bridge_builds_local_layers_from_the_args(out):
    streamconv.convert(tiny("qwen3").path, out, to="megatron-dist", megatron_impl="local")
    assert gap("qwen3", out / "release") < TOLERANCE


def test_bridge_builds_a_deepseek_that_has_only_dense_layers(out, tmp_path):
    build("deepseek", num_hidden_layers=2, first_k_dense_replace=2).save_pretrained(source := tmp_path / "source")
    streamconv.convert(source, out, to=BRIDGE)
    expected = reference(source)
    assert expected.gap(megatron_bridge().logits(out / FIRST, expected.ids, 1)) < TOLERANCE


def test_a_normalised_choice_of_one_expert_is_refused(refused, tmp_path):
    source = tiny("qwen3-moe").copy(tmp_path / "source", num_experts_per_tok=1)
    assert "--set norm_topk_prob=false" in refused(source, "--to", BRIDGE)


def test_overlaps_that_the_new_layout_forbids_are_turned_off(out, tmp_path):
    streamconv.convert(tiny("qwen3-moe").path, source := tmp_path / "source", to=BRIDGE, pp=2, ep=2)
    document, overlaps = (
        run_config(source / FIRST),
        ("overlap_moe_expert_parallel_comm", "defer_embedding_wgrad_compute"),
    )
    document["model"]["transformer"] |= dict.fromkeys(overlaps, True)
    (source / FIRST / "run_config.yaml").write_text(yaml.safe_dump(document))
    streamconv.convert(source, out, to=BRIDGE, pp=1, ep=1)
    assert gap("qwen3-moe", out / FIRST) < TOLERANCE
