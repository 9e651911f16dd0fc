"""`diff` compares settings and training state as well as weights."""

import argparse
import json
import shutil
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml

import streamconv
from streamconv.checkpoints.megatron import pinned_args, trainer_args
from tests.models import YARN, edit_config, tiny, weights
from tests.runs import run, with_args

REMOTE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}


def test_configs_are_compared_without_a_family(tmp_path, cli):
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model("gpt_neox", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(a := tmp_path / "a")
    edit_config(b := shutil.copytree(a, tmp_path / "b"), transformers_version="4.0", use_cache=False)
    assert streamconv.diff(a, b).same
    edit_config(b, use_parallel_residual=False)
    ran = cli("diff", a, b)
    assert ran.status == 1 and "use_parallel_residual: True against False" in ran.out
    assert streamconv.diff(a, b, ignore_setting="use_parallel_residual").same
    (b / "config.json").unlink()
    assert "B has no config.json, so no settings were compared." in cli("diff", a, b).out


@pytest.mark.parametrize(
    ("both", "only_b", "word"),
    [
        ({}, {"is_causal": False}, "is_causal"),
        ({}, {"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_act": "mish"}, {"rms_norm_eps": 0.5}, "norm_eps"),
        ({"hidden_act": "mish"}, {"hidden_act": "tanh"}, "hidden_act"),
        (DYNAMIC, {"max_position_embeddings": 8}, "max_positions"),
        (REMOTE | {"scale_emb": 1}, {"scale_emb": 12}, "scale_emb"),
        ({"rope_parameters": YARN}, {"rope_parameters": YARN | {"attn_factor": 0.8}}, "attn_factor"),
        ({"architectures": ["LlamaModel"]}, {"rms_norm_eps": 0.5}, "norm_eps"),
    ],
)
def test_one_odd_setting_hides_no_difference(both, only_b, word, tmp_path):
    a, b = tiny("llama").copy(tmp_path / "a", **both), tiny("llama").copy(tmp_path / "b", **both | only_b)
    assert streamconv.diff(b, b).same
    for found in streamconv.diff(a, b), streamconv.diff(b, a):
        assert not found.same and not found.tensors and word in " ".join(found.settings)


def test_a_run_is_compared_with_a_model_that_has_an_odd_setting(tmp_path):
    found = streamconv.diff(with_args(tmp_path / "run", "llama"), tiny("llama").copy(tmp_path / "b", is_causal=False))
    assert (found.tensors, found.settings) == ((), ("is_causal: none against False",)) and found.compared == 39


def test_unknown_args_are_compared(tmp_path):
    a, b = (with_args(tmp_path / str(gain), "llama", our_gain=gain) for gain in (1, 2))
    assert streamconv.diff(a, b).settings == ("our_gain: 1 against 2",)


def test_keys_that_do_not_change_the_logits_are_named(tmp_path):
    found = streamconv.diff(tiny("llama").path, tiny("llama").copy(tmp_path / "b", eos_token_id=9))
    assert found.same and "eos_token_id" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "form", "dtype"), [("llama", "per-rank plain", "fp32"), ("qwen2-moe", "dp_reshardable", "bf16")]
)
def test_training_state_is_compared_across_layouts(name, form, dtype, tmp_path):
    source, _, _ = run(name, form, dtype, 2, **({"ep": 2} if "moe" in name else {"tp": 2}))
    streamconv.convert(source, state := tmp_path / "state", to="megatron-dist", tp=1, pp=2)
    streamconv.convert(source, bare := tmp_path / "bare", to="hf")
    both, one = streamconv.diff(source, state), streamconv.diff(source, bare)
    assert both.same and one.same and both.compared > 2.9 * one.compared
    assert (both.notes, one.notes) == ((), ("Only A has training state, so that was not compared.",))


def test_a_changed_moment_or_schedule_is_a_difference(tmp_path):
    source, _, _ = run("llama", "per-rank plain", "fp32", 1)
    streamconv.convert(source, edited := tmp_path / "edited", to="megatron-dist")
    common = torch.load(path := edited / "iter_0000002/common.pt", weights_only=False)
    common["opt_param_scheduler"]["num_steps"] = 0
    torch.save(common, path)
    files = json.loads((edited / "streamconv.json").read_text())["files"]
    (edited / "streamconv.json").unlink()
    file, tensor = next((f, t) for f in files for t in f["tensors"] if "exp_avg_sq.embedding" in t["name"])
    with open(edited / file["path"], "r+b") as stream:
        stream.seek(tensor["offset"])
        stream.write(struct.pack("<f", 1.0))
    found = streamconv.diff(source, edited)
    assert [(tensor.name, round(tensor.largest)) for tensor in found.tensors] == [("exp_avg_sq of embedding.weight", 1)]
    assert found.settings == ("opt_param_scheduler.num_steps: 8 against 0",)
    assert streamconv.diff(source, edited, weights_only=True).same


def test_the_state_beside_fsdp_weights_is_compared(tmp_path):
    for name, moment, rate in ("a", 1.0, 0.1), ("b", 2.0, 0.2):
        optimizer = {"state": {"exp_avg": torch.full((3,), moment)}, "lr": rate, "betas": (0.9, 0.95)}
        dcp.save(
            {"model": weights(tiny("llama").path), "optim": optimizer}, checkpoint_id=tmp_path / name, no_dist=True
        )
    assert streamconv.diff(tmp_path / "a", tmp_path / "a").same
    found = streamconv.diff(tmp_path / "a", tmp_path / "b", hf_config=tiny("llama").path)
    assert [tensor.name for tensor in found.tensors] == ["optim.state.exp_avg"]
    assert found.settings == ("optim.lr: 0.1 against 0.2",)


def test_hf_config_and_set_do_not_hide_a_sides_own_config(tmp_path):
    source, base = with_args(tmp_path / "run", "llama"), tiny("llama").path
    streamconv.convert(source, other := tmp_path / "other", to="hf", hf_config=base, set="rope_theta=77")
    assert not streamconv.diff(source, other, hf_config=base).same
    assert streamconv.diff(source, other, hf_config=base, set="rope_theta=77").same
    assert not streamconv.diff(base, other, hf_config=base, set="rope_theta=77").same


def test_a_null_differs_from_a_default_without_a_family(tmp_path):
    a, b = (tiny("llama").copy(tmp_path / name, model_type="ours") for name in "ab")
    edit_config(b, final_logit_softcapping=None, rope_scaling=None, sep_token_id=None)
    assert streamconv.diff(a, b).settings == ("final_logit_softcapping: none against None",)


def test_unknown_args_are_compared_beside_a_config_too(tmp_path):
    a, b = (with_args(tmp_path / str(gain), "llama", our_gain=gain) for gain in (1, 2))
    assert streamconv.diff(a, b, hf_config=tiny("llama").path).settings == ("our_gain: 1 against 2",)
    assert "our_gain" in streamconv.diff(a, tiny("llama").path, hf_config=tiny("llama").path).notes[0]


def test_what_only_one_side_has_is_named(tmp_path):
    (note,) = streamconv.diff(tiny("llama").path, tiny("llama").copy(tmp_path / "b", sliding_window=4)).notes
    assert "sliding_window" in note
    (note,) = streamconv.diff(tiny("llama").path, tiny("llama").copy(tmp_path / "c", **REMOTE)).notes
    assert "auto_map" in note
    capped = with_args(tmp_path / "run", "mixtral", moe_expert_capacity_factor=0.5)
    assert "moe_expert_capacity_factor" in streamconv.diff(capped, tiny("mixtral").path).notes[0]


@pytest.mark.parametrize("is_described", [False, True])
def test_pinned_args_are_compared(is_described, tmp_path):
    options = {"hf_config": tiny("llama").path} if is_described else {}
    a = with_args(tmp_path / "a", "llama", softmax_scale=0.5)
    twin, b = (with_args(tmp_path / str(n), "llama", {"tp": 2}, softmax_scale=n) for n in (0.5, 0.25))
    assert streamconv.diff(a, twin, **options).same
    for other, value in (b, 0.25), (tiny("llama").path, "none"):
        found = streamconv.diff(a, other, **options)
        assert (found.same, found.tensors, found.compared) == (False, (), 39)
        assert found.settings == (f"softmax_scale: 0.5 against {value}",)
    assert streamconv.diff(a, b, ignore_setting="softmax_scale", **options).same


@pytest.mark.slow
def test_no_pinned_arg_is_refused_or_overlooked(tmp_path):
    plain = with_args(tmp_path / "plain", "llama")
    pinned = pinned_args.ONLY | trainer_args.ONLY
    del pinned["mtp_use_repeated_layer"]  # it does nothing in a model with no layer to repeat
    for key, harmless in pinned.items():
        value = {bool: not harmless, int: 2, list: ["x"], dict: {"softmax_scale": 2}}.get(type(harmless), "K*K-")
        found = streamconv.diff(plain, with_args(tmp_path / key, "llama", **{key: value}))
        assert found.settings and not found.tensors, key


def test_a_pinned_arg_differs_from_a_model_that_has_no_config(tmp_path):
    ((bare := tiny("llama").copy(tmp_path / "bare")) / "config.json").unlink()
    found = streamconv.diff(with_args(tmp_path / "run", "llama", softmax_scale=0.5), bare)
    assert (found.tensors, found.settings) == ((), ("softmax_scale: 0.5 against none",))


def test_a_pinned_arg_that_holds_an_object_is_never_the_same(tmp_path):
    a, b = (with_args(tmp_path / str(n), "llama", wide_residual=argparse.Namespace(gain=n)) for n in (1, 2))
    assert "wide_residual" in streamconv.diff(a, b).settings[0]


@pytest.mark.slow
def test_code_that_a_run_config_names_is_compared_with_its_arguments(tmp_path):
    for alpha in 1, 2:
        streamconv.convert(tiny("llama").path, tmp_path / str(alpha), to="megatron-bridge")
        (path,) = (tmp_path / str(alpha)).rglob("run_config.yaml")
        path.write_text(
            yaml.safe_dump(yaml.safe_load(path.read_text()) | {"peft": {"_target_": "x.LoRA", "alpha": alpha}})
        )
    assert streamconv.diff(tmp_path / "1", tmp_path / "1").same
    assert streamconv.diff(tmp_path / "1", tmp_path / "2").settings == ("peft.alpha: 1 against 2",)


def with_added_tensor(folder, value, **args):
    """A run with a pinned arg that adds a tensor."""
    run = with_args(folder, "llama", moe_shortcut_connection=True, **args)
    state = torch.load(path := run / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    state["model"]["decoder.layers.0.shortcut_norm.weight"] = torch.full((4,), value)
    torch.save(state, path)
    return run


def test_runs_whose_pinned_arg_adds_tensors_are_compared_as_they_are_stored(tmp_path):
    a = with_added_tensor(tmp_path / "a", 1.0)
    found = streamconv.diff(a, with_added_tensor(tmp_path / "twin", 1.0, lr=0.5))
    assert found.same and found.compared and "as they are stored" in " ".join(found.notes)
    found = streamconv.diff(a, with_added_tensor(tmp_path / "b", 2.0, rotary_base=7))
    assert [tensor.largest for tensor in found.tensors] == [1.0] and "rotary_base" in found.settings[0]
    for other in with_args(tmp_path / "plain", "llama"), tiny("llama").path:
        found = streamconv.diff(other, a)
        assert not found.same and found.settings == ("moe_shortcut_connection: none against True",)
    assert "No tensors were compared" in " ".join(found.notes)


def test_a_run_that_does_not_fit_its_args_is_refused_without_a_pinned_one(tmp_path):
    with pytest.raises(streamconv.RefusedError, match="Shapes disagree"):
        streamconv.diff(with_args(tmp_path / "a", "llama", ffn_hidden_size=8), with_added_tensor(tmp_path / "b", 1.0))


@pytest.mark.parametrize(
    ("switch", "detail"),
    [
        ({"use_mup": True}, "mup_output_mult"),
        ({"enable_mhc_connections": True}, "mhc_sinkhorn_iterations"),
        ({"wide_residual_num_streams": 2}, "wide_residual_retention_max_forget"),
        ({"experimental_attention_variant": "dsv4_hybrid"}, "csa_window_size"),
        ({"experimental_attention_variant": "dsv4_hybrid"}, "dsa_indexer_topk"),
        ({"train_type": "lora", "lora_rank": 8}, "lora_alpha"),
    ],
)
def test_an_arg_that_only_a_pinned_one_reads_is_compared_beside_it(switch, detail, tmp_path):
    a, b = (with_args(tmp_path / f"on{n}", "llama", **switch, **{detail: n}) for n in (0, 2))
    assert streamconv.diff(a, b).settings == (f"{detail}: 0 against 2",)
    assert streamconv.diff(a, a).same and streamconv.diff(a, b, ignore_setting=detail).same
    assert streamconv.diff(*(with_args(tmp_path / f"off{n}", "llama", **{detail: n}) for n in (0, 2))).same


@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize("args", [{"yaml_cfg": "model.yaml"}, {"our_gains": argparse.Namespace(first=1)}])
def test_what_is_not_read_of_two_runs_is_not_the_same(args, is_described, tmp_path):
    a, b = (with_args(tmp_path / name, "llama", **args) for name in "ab")
    options = {"hf_config": tiny("llama").path} if is_described else {}
    assert "is not read" in streamconv.diff(a, b, **options).settings[0]
    assert streamconv.diff(a, b, ignore_setting=list(args), **options).same


def test_runs_that_are_compared_as_stored_differ_by_their_configs_and_objects(tmp_path):
    a, b = (with_added_tensor(tmp_path / name, 1.0, softmax_scale=0.5) for name in "ab")
    for folder, epsilon in (a, 0.5), (b, 0.25):
        shutil.copy(tiny("llama").path / "config.json", folder)
        edit_config(folder, rms_norm_eps=epsilon)
    assert streamconv.diff(a, b).settings == ("rms_norm_eps: 0.5 against 0.25",)
    a, b = (
        with_added_tensor(tmp_path / str(n), 1.0, softmax_scale=0.5, our_gains=argparse.Namespace(first=n))
        for n in (1, 2)
    )
    assert "our_gains" in streamconv.diff(a, b).settings[0]
