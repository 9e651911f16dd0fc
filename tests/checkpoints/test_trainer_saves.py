"""What verl, ms-swift and NeMo 2 really saved. tests/data/README.md says how."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml

import streamconv
from streamconv.checkpoints.megatron import run_config
from tests.models import DATA, config_of, contents, logits_of, reference, stored_logits, weights
from tests.sources import edit_json, load_tokenizer, notes_of

SAVES = DATA / "trainers"
LLAMA, QWEN3, NEMO = SAVES / "llama", SAVES / "qwen3", SAVES / "nemo2"
TRACKER = "latest_checkpointed_iteration.txt"
VERL_LEVELS = (".", TRACKER, "global_step_10", "global_step_10/actor", "global_step_10/actor/model")
SWIFT_LEVELS = (".", "last-checkpoint", "checkpoint-10")


def assert_is(base, folder):
    found, expected = weights(folder), weights(base)
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    model = reference(base)
    assert model.gap(logits_of(folder, model.ids)) == 0 and len(load_tokenizer(folder)) == 102


def assert_scores_as_saved(name, folder, class_name):
    """The stored scores are those of the trainer's own model, for each token."""
    stored = stored_logits(SAVES / f"{name}_scores.safetensors")
    assert config_of(folder)["architectures"] == [class_name]
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = getattr(transformers, class_name).from_pretrained(folder, pad_token_id=0, **options)
    assert not any(loading.values())
    with torch.no_grad():
        found = model.eval()(torch.from_numpy(stored.ids)).logits.numpy()
    np.testing.assert_allclose(found, stored.logits if found.ndim == 3 else stored.logits[:, -1], atol=1e-4)


def copy_of(name, tmp_path):
    return shutil.copytree(SAVES / name, tmp_path / name, symlinks=True)


@pytest.mark.parametrize("level", VERL_LEVELS)
@pytest.mark.parametrize("name", ["verl_export", "verl_both"])
def test_verls_actor_is_found_from_every_level_with_no_flag(name, level, out):
    assert streamconv.convert(source := SAVES / name / level, out, to="hf").iteration == 10
    assert_is(LLAMA, out)
    assert (out / "generation_config.json").exists() and streamconv.verify(out, source=source).ok


def test_what_else_verl_saved_is_named():
    notes = "\n".join(streamconv.inspect(SAVES / "verl_export").notes)
    assert "global_step_10/critic as SRC" in notes and "optimizer state" in notes and "verl's own export" in notes
    assert "huggingface has weights too" in "\n".join(streamconv.inspect(SAVES / "verl_both").notes)


def test_the_folders_that_verl_leaves_empty_hold_no_save(tmp_path, out, refused):
    """git keeps no empty folder, so they are made again."""
    dist, export = copy_of("verl_dist", tmp_path), copy_of("verl_export", tmp_path)
    (dist / "global_step_10/actor/model/huggingface").mkdir()
    (dist / "global_step_10/actor/optimizer/dist_ckpt").mkdir(parents=True)
    (export / "global_step_10/actor/model/dist_ckpt").mkdir()
    assert "which was qwen3" in refused(dist, "--to", "hf")
    assert "optimizer" not in notes_of(streamconv.convert(dist, tmp_path / "of_dist", to="hf", hf_config=QWEN3))
    streamconv.convert(export, out, to="hf")
    assert_is(LLAMA, out)


def test_verls_two_forms_are_one_model():
    model = SAVES / "verl_both/global_step_10/actor/model"
    assert streamconv.diff(model / "dist_ckpt", model / "huggingface").same


@pytest.mark.parametrize("level", [*VERL_LEVELS, "global_step_10/actor/model/dist_ckpt"])
def test_verls_dist_ckpt_alone_needs_the_config_of_the_model_that_is_named(level, out, refused):
    source = SAVES / "verl_dist" / level
    assert "the run began with, which was qwen3" in refused(source, "--to", "hf")
    assert streamconv.inspect(source).format == "megatron-dist"
    streamconv.convert(source, out, to="hf", hf_config=QWEN3)
    assert_is(QWEN3, out)


@pytest.mark.parametrize(
    ("name", "config", "class_name"),
    [
        ("verl_export", None, "LlamaForTokenClassification"),
        ("verl_both", None, "LlamaForTokenClassification"),
        ("verl_dist", QWEN3, "Qwen3ForTokenClassification"),  # that config ties the head
    ],
)
def test_verls_critic_gives_its_values_in_transformers(name, config, class_name, out):
    assert streamconv.convert(SAVES / name / "global_step_10/critic", out, to="hf", hf_config=config).iteration == 10
    assert_scores_as_saved(name, out, class_name)


@pytest.mark.parametrize("level", SWIFT_LEVELS)
def test_swifts_save_is_found_from_every_level_with_no_flag(level, out):
    result = streamconv.convert(source := SAVES / "swift_both" / level, out, to="hf")
    assert result.iteration == 10 and "model.safetensors as SRC" in notes_of(result)
    assert_is(QWEN3, out)
    assert not {TRACKER, "args.json"} & contents(out).keys() and streamconv.verify(out, source=source).ok


def test_a_reshard_of_swifts_run_keeps_its_training_state(out):
    result = streamconv.convert(SAVES / "swift_both", out, to="megatron-dist", tp=2)
    assert "counts are carried" in notes_of(result) and streamconv.diff(out, SAVES / "swift_both").same


def test_swifts_link_tells_which_save_is_whole(tmp_path, out, refused):
    run = copy_of("swift_both", tmp_path)
    shutil.copytree(run / "checkpoint-10", run / "checkpoint-20")
    (run / "checkpoint-20" / TRACKER).write_text("20")
    assert streamconv.inspect(run).iteration == 10
    (run / "last-checkpoint").unlink()
    assert "no `last-checkpoint`" in refused(run, "--to", "hf")
    assert streamconv.convert(run, out, to="hf", iteration=10).iteration == 10


def test_swifts_lora_is_refused_and_its_merged_copy_is_read(tmp_path, out, refused):
    run = copy_of("swift_lora", tmp_path)
    assert all("checkpoint-10-merged as SRC" in refused(run / level, "--to", "hf") for level in SWIFT_LEVELS)
    assert streamconv.convert(run / "checkpoint-10-merged", tmp_path / "merged", to="hf").iteration == 10
    assert_is(QWEN3, tmp_path / "merged")
    shutil.rmtree(run / "checkpoint-10-merged")
    assert "--merge_lora" in refused(run, "--to", "hf")


@pytest.mark.parametrize("via", ["hf", "megatron-dist"])
@pytest.mark.parametrize(
    ("name", "config"), [("swift_reward_export", None), ("swift_reward_export", QWEN3), ("swift_reward_dist", QWEN3)]
)
def test_swifts_reward_model_gives_its_scores_in_transformers(name, config, via, tmp_path, out):
    streamconv.convert(SAVES / name, tmp_path / "via", to=via, hf_config=config)
    streamconv.convert(tmp_path / "via", out, to="hf")
    assert_scores_as_saved(name, out, "Qwen3ForSequenceClassification")


def test_scores_are_no_classifiers_unless_swifts_args_say_so(tmp_path, refused):
    source = copy_of("swift_reward_export", tmp_path) / "checkpoint-10"
    assert config_of(source)["architectures"] == ["Qwen3ForCausalLM"]
    edit_json(source / "args.json", task_type="causal_lm")
    assert "no place for score.weight" in refused(source, "--to", "megatron")
    (source / "args.json").write_text("no JSON")
    assert "no place for score.weight" in refused(source, "--to", "megatron")


@pytest.mark.parametrize("level", [".", "weights"])
def test_nemo_2_exports_with_a_config_and_its_own_tokenizer(level, out, refused):
    assert "--hf-config" in refused(NEMO / level, "--to", "hf")
    assert "nemo_tokenizer" in notes_of(streamconv.convert(NEMO / level, out, to="hf", hf_config=LLAMA))
    assert_is(LLAMA, out)


def test_nemo_2s_training_state_is_not_passed_off_as_megatrons(out, refused):
    assert "Lightning" in refused(NEMO, "--to", "megatron-dist", "--hf-config", LLAMA)
    streamconv.convert(NEMO, out, to="megatron-dist", hf_config=LLAMA, weights_only=True)
    assert streamconv.diff(out, LLAMA).same


def other_config(base, tmp_path, **changes):
    edit_json((folder := shutil.copytree(base, tmp_path / "other")) / "config.json", **changes)
    return folder


@pytest.mark.parametrize("level", [".", "global_step_10/actor/model/dist_ckpt", "global_step_10/critic"])
@pytest.mark.parametrize(
    ("changes", "way_on"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "rope_theta=500"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}, "rope setting"),
        ({"rms_norm_eps": 1e-6}, "--set rms_norm_eps=0.01"),
        ({"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}, "window_size"),
    ],
)
def test_a_config_of_another_model_with_verls_shapes_is_refused(changes, way_on, level, tmp_path, refused):
    config = other_config(QWEN3, tmp_path, **changes)
    message = refused(SAVES / "verl_dist" / level, "--to", "hf", "--hf-config", config)
    assert "transformer_config.json" in message and way_on in message


def test_a_config_cannot_cut_tokens_that_verl_had(tmp_path, refused):
    config = other_config(QWEN3, tmp_path, vocab_size=100)
    for name in "tokenizer.json", "tokenizer_config.json":
        (config / name).unlink()
    assert "vocab_size=102" in refused(SAVES / "verl_dist", "--to", "hf", "--hf-config", config)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_a_config_that_replaces_that_of_verls_export_is_compared_too(role, tmp_path, out, refused):
    source, config = SAVES / "verl_export/global_step_10" / role, other_config(LLAMA, tmp_path, rms_norm_eps=1e-6)
    assert "--set rms_norm_eps=0.01" in refused(source, "--to", "hf", "--hf-config", config)
    streamconv.convert(source, out, to="hf", hf_config=config, set={"rms_norm_eps": 0.01})


@pytest.mark.parametrize(
    ("options", "epsilon"),
    [
        ({"set": {"rms_norm_eps": 0.01}}, 0.01),
        ({"set": {"rms_norm_eps": 1e-6}}, 1e-6),
        ({"ignore_setting": ["layernorm_epsilon"]}, 1e-6),
    ],
)
def test_the_user_settles_a_disagreement_with_verl(options, epsilon, tmp_path, out):
    config = other_config(QWEN3, tmp_path, rms_norm_eps=1e-6)
    streamconv.convert(SAVES / "verl_dist", out, to="hf", hf_config=config, **options)
    assert config_of(out)["rms_norm_eps"] == epsilon


@pytest.mark.parametrize("key", ["softmax_scale", "attn_logit_softcapping"])
def test_what_verl_overrode_is_not_lost(key, tmp_path, out, refused):
    run = copy_of("verl_dist", tmp_path)
    streamconv.convert(run, earlier := tmp_path / "earlier", to="hf", hf_config=QWEN3)
    edit_json(run / "global_step_10/actor/transformer_config.json", **{key: 0.5})
    assert key in refused(run, "--to", "hf", "--hf-config", QWEN3)
    with pytest.raises(streamconv.RefusedError):
        streamconv.convert(run, earlier, to="hf", hf_config=QWEN3)
    with pytest.raises(streamconv.RefusedError, match=key):
        streamconv.diff(run, QWEN3, hf_config=QWEN3)
    streamconv.convert(run, out, to="hf", hf_config=QWEN3, ignore_setting=[key])


def test_the_config_fills_in_what_an_older_verl_did_not_save(tmp_path, out):
    run = copy_of("verl_dist", tmp_path)
    (run / "global_step_10/actor/transformer_config.json").write_text('{"num_layers": 2, "layernorm_epsilon": 0.01}')
    assert "does not show the rope" in notes_of(streamconv.convert(run, out, to="hf", hf_config=QWEN3))
    assert_is(QWEN3, out)


def test_heads_of_another_size_in_the_same_shapes_are_refused(tmp_path, refused):
    config = other_config(LLAMA, tmp_path, num_attention_heads=2, num_key_value_heads=1, head_dim=12)
    assert "--set num_attention_heads=4" in refused(SAVES / "verl_export", "--to", "hf", "--hf-config", config)


@pytest.mark.parametrize("name", ["llama3", "qwen3_yarn", "deepseek_v3"])
def test_the_settings_that_bridge_builds_agree_with_their_own_config(name, tmp_path, out):
    """verl saves the fields of Megatron-Bridge's model config, but for those that hold code."""
    dist = shutil.copytree(DATA / "bridge" / name / "bridge/iter_0000000", tmp_path / "actor/model/dist_ckpt")
    fields = run_config.model_fields(yaml.safe_load((dist / "run_config.yaml").read_text()))
    plain = {key: value for key, value in fields.items() if not isinstance(value, dict) and key != "activation_func"}
    (dist / "run_config.yaml").unlink()
    (tmp_path / "actor/transformer_config.json").write_text(json.dumps(plain))
    assert "is compared with" in notes_of(streamconv.convert(dist, out, to="hf", hf_config=DATA / "bridge" / name))


def test_swifts_args_are_part_of_the_job_that_takes_its_class_from_them(tmp_path, out):
    streamconv.convert(run := copy_of("swift_reward_export", tmp_path), out, to="hf")
    edit_json(run / "checkpoint-10/args.json", task_type="causal_lm")
    assert streamconv.convert(run, out, to="hf", overwrite=True).status == "converted"
    assert config_of(out)["architectures"] == ["Qwen3ForCausalLM"]
