"""The account of a config's keys, --set and --ignore-setting. Where a refusal names flags, the tests give them."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml

import streamconv
from streamconv.families.llama import LLAMA
from streamconv.job import Job
from tests.consumers.client import megatron_te_trainer
from tests.models import DATA, DENSE, YARN, config_of, edit_config, logits_of, reference, resave, tiny
from tests.runs import with_args

REMOTE = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
ALIBI = DATA / "mpt/alibi4_bf16"


def advised(message, after=""):
    """The flags that a message gives first, after some words."""
    rest = message[message.index(after) :]
    found = re.search(r"(--(set|ignore-setting) ('[^']*'|\S+?(?=\.?(\s|$))) ?)+", rest)
    return shlex.split(found[0])


def notes_of(source, **options):
    return " ".join(streamconv.plan(source, **options).notes)


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (["a=1", "b=1e-5", "c=null", "d=silu", "e=True"], {"a": 1, "b": 1e-5, "c": None, "d": "silu", "e": True}),
        ('rope_scaling={"factor": 2.0}', {"rope_scaling": {"factor": 2.0}}),
        (['name="12"', "path=a=b"], {"name": "12", "path": "a=b"}),
        (yaml.safe_load("rms_norm_eps: 1e-5"), {"rms_norm_eps": 1e-5}),
    ],
)
def test_values_are_read_as_people_type_them(given, values):
    assert Job.parse({"source": "model", "set": given}).set == values


@pytest.mark.parametrize("given", ["rope_theta", "=3", "a=NaN", "a={'b': 1}", ["a=1", "a=2"], 3, {1: 2}])
def test_what_is_no_assignment_is_refused(given):
    with pytest.raises(streamconv.RefusedError, match="--set cannot be"):
        Job.parse({"source": "model", "set": given})


def test_an_unknown_key_of_a_shipped_family_travels_with_a_note(tmp_path, out):
    source = tiny("llama").copy(tmp_path / "hf", scale_emb=12)
    assert "scale_emb=12" in " ".join(streamconv.convert(source, out, to="megatron").summary.notes)
    assert config_of(out)["scale_emb"] == 12


def test_an_unknown_key_of_remote_code_is_refused_in_both_directions(tmp_path, out, refused, cli):
    source = tiny("llama").copy(tmp_path / "hf", scale_emb=12, auto_map=REMOTE)
    flags = advised(refused(source, "--to", "megatron"))
    assert flags == ["--ignore-setting", "scale_emb"]
    assert cli("convert", source, ranks := tmp_path / "ranks", "--to", "megatron", *flags).status == 0
    assert "scale_emb" in refused(ranks, "--to", "hf")
    assert "scale_emb" in notes_of(ranks, to="megatron", tp=2)
    assert streamconv.convert(source, out, to="hf").summary.notes[-1].startswith("The source has no tokenizer")


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("granite", ["embedding_multiplier", "logits_scaling", "residual_multiplier"]), ("smollm3", ["no_rope_layers"])],
)
def test_a_users_family_must_say_something_of_every_key(model_type, keys, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, **DENSE, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source := tmp_path / "hf")
    with pytest.raises(streamconv.RefusedError) as refusal:
        streamconv.plan(source, to="megatron", family=LLAMA.variant(model_type=model_type))
    assert all(f"--ignore-setting {key}." in str(refusal.value) for key in keys)
    unknown = tuple(re.findall(r"--ignore-setting (\w+)", str(refusal.value)))
    assert streamconv.plan(source, to="megatron", family=LLAMA.variant(model_type=model_type, inert=unknown)).size


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral", "router_jitter_noise", 0.01),
        ("opt", "layerdrop", 0.1),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 262144}),
    ],
)
def test_a_key_for_training_or_serving_alone_is_named(name, key, value, tmp_path):
    assert key not in notes_of(tiny(name).path, to="megatron")
    assert key in notes_of(tiny(name).copy(tmp_path / "hf", **{key: value}), to="megatron")


def test_no_glob_can_lose_a_setting_that_is_mapped(tmp_path, out):
    source = tiny("llama3").copy(tmp_path / "hf", is_causal=False)
    result = streamconv.convert(source, out, to="megatron", ignore_setting=["*", "rope_theta"])
    assert "is_causal=False" in result.summary.notes[-2] and "rope_theta matches no" in result.summary.notes[-1]
    assert tiny("llama3").gap(megatron_te_trainer().logits(out, tiny("llama3").ids, 1)) < 1e-3


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rope_theta": float("nan"), "rope_parameters": ...}, "not a finite number"),
        ({"rope_parameters": {"rope_type": "linear", "factor": float("inf")}}, "not a finite number"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": float("nan")}}, "no positive factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta cannot be 0"),
        ({"rms_norm_eps": float("nan")}, "not a finite number"),
        ({"hidden_size": 40.5}, "hidden_size cannot be 40.5"),
        ({"hidden_act": "mish"}, "hidden_act cannot be 'mish'"),
        ({"num_key_value_heads": 3}, "does not divide"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused_with_a_flag_and_inspected(config, cause, tmp_path, refused):
    source = tiny("llama").copy(tmp_path / "hf", **config)
    message = refused(source, "--to", "megatron")
    assert cause in message and "--set " in message
    assert cause in " ".join(streamconv.inspect(source).notes)


def test_a_size_may_be_written_with_a_point(tmp_path, out):
    streamconv.convert(tiny("llama").copy(tmp_path / "hf", hidden_size=40.0, head_dim=6.0), out, to="megatron")
    assert "--hidden-size 40\n" in (out / "megatron_flags.sh").read_text()
    streamconv.convert(with_args(tmp_path / "run", "llama", ffn_hidden_size=56.0), back := tmp_path / "back", to="hf")
    assert tiny("llama").gap(logits_of(back, tiny("llama").ids)) < 1e-5


@pytest.mark.parametrize("to", ["hf", "megatron-dist"])
def test_plain_weights_lose_the_fp8_config_that_was_copied_beside_them(to, tmp_path, out):
    streamconv.convert(tiny("qwen3").copy(tmp_path / "hf", quantization_config=FP8), out, to=to)
    assert "quantization_config" not in config_of(out)


def test_a_rope_that_engines_read_differently_converts_either_way(tmp_path, refused, cli):
    rope = YARN | {"rope_theta": 500.0}
    source = tiny("qwen3-yarn").copy(tmp_path / "hf", rope_parameters=rope | {"attn_factor": 0.8782488562869419})
    message = refused(source, "--to", "megatron-dist")
    as_transformers, as_vllm = advised(message), advised(message) + advised(message, "vLLM")
    by_vllm = reference(tiny("qwen3-yarn").copy(tmp_path / "vllm", rope_parameters=rope | {"attention_factor": 1.0}))
    assert by_vllm.gap(tiny("qwen3-yarn").logits) > 0.1
    for flags, expected in (as_transformers, tiny("qwen3-yarn")), (as_vllm, by_vllm):
        ranks, back = tmp_path / f"ranks{len(flags)}", tmp_path / f"back{len(flags)}"
        assert cli("convert", source, ranks, "--to", "megatron-dist", *flags).status == 0
        assert expected.gap(megatron_te_trainer().logits(ranks, expected.ids, 1)) < 1e-3
        assert "attn_factor" not in json.dumps(config_of(ranks))
        (ranks / "config.json").unlink()
        streamconv.convert(ranks, back, to="hf")
        assert expected.gap(logits_of(back, expected.ids)) < 1e-4


def test_a_setting_that_the_target_lacks_can_be_done_without(tmp_path, out, refused, cli):
    source = tiny("llama").copy(
        tmp_path / "hf", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500}
    )
    assert cli("convert", source, out, "--to", "megatron", *advised(refused(source, "--to", "megatron"))).status == 0
    assert tiny("llama").gap(megatron_te_trainer().logits(out, tiny("llama").ids, 1)) < 1e-3


@pytest.mark.parametrize(
    ("name", "args", "config"),
    [
        ("llama", {"rotary_base": 10_000}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("llama", {"norm_epsilon": 0.5, "layernorm_epsilon": 0.5}, {"rms_norm_eps": 0.5}),
        ("llama3", {"use_rope_scaling": False}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("mistral", {"window_size": None}, {"sliding_window": None}),
        ("mixtral", {"moe_router_topk": 3}, {"num_experts_per_tok": 3}),
    ],
)
def test_set_settles_a_disagreement_either_way(name, args, config, tmp_path, refused, cli):
    source, base = with_args(tmp_path / "run", name, **args), tiny(name)
    as_trained = reference(base.copy(tmp_path / "trained", **config))
    job = "--to", "hf", "--hf-config", base.path
    message = refused(source, *job)
    for side, expected in ("If the former", as_trained), ("If config.json", base):
        assert cli("convert", source, out := tmp_path / side, *job, *advised(message, side)).status == 0
        assert expected.gap(logits_of(out, base.ids)) < 1e-5
    assert as_trained.gap(base.logits) > 1e-4


@pytest.mark.parametrize("args", [{"rotary_percent": 0.5}, {"qk_l2_norm": True}, {"final_logit_softcapping": 3.0}])
@pytest.mark.parametrize("has_config", [False, True])
def test_an_arg_that_the_export_cannot_have_can_be_ignored(args, has_config, tmp_path, out, refused, cli):
    source = with_args(tmp_path / "run", "llama-biased", **args)
    job = ("--to", "hf", "--hf-config", tiny("llama-biased").path) if has_config else ("--to", "hf")
    flags = advised(refused(source, *job), "--ignore-setting")
    ran = cli("convert", source, out, *job, *flags)
    assert ran.status == 0 and f"Ignored, as --ignore-setting says: {next(iter(args))}" in ran.out
    assert tiny("llama-biased").gap(logits_of(out, tiny("llama").ids)) < 1e-5
    assert next(iter(args)) in str(streamconv.inspect(source)) or "rotary_percent" in args  # that is a setting


def test_an_unknown_arg_is_refused_noted_or_kept(tmp_path, out, refused, cli):
    source = with_args(tmp_path / "run", "llama", our_gain=2.5, our_hook=print, our_switch=False, our_path=None)
    message = refused(source, "--to", "hf")
    assert "our_gain=2.5" in message and "our_hook" in message and "our_switch" not in message
    assert "our_switch=False" in notes_of(source, to="hf", ignore_setting=["our-gain", "our_h*"])
    assert cli("plan", source, "--to", "hf", *advised(message)).status == 0
    assert "our_gain=2.5" in notes_of(source, to="hf", hf_config=tiny("llama").path)
    assert "our_gain=2.5" in " ".join(streamconv.inspect(source).notes)
    assert "our_gain=2.5" in " ".join(streamconv.convert(source, out, to="megatron", tp=2).summary.notes)
    with pytest.raises(streamconv.RefusedError, match=r"our_gain=2\.5"):
        streamconv.plan(out, to="hf")


def test_set_reaches_a_run_that_has_no_config_and_its_flags(tmp_path, out):
    source, keys = with_args(tmp_path / "run", "llama"), {"rope_theta": 77.0, "eos_token_id": [5, 7]}
    expected = reference(tiny("llama").copy(tmp_path / "hf", rope_parameters={"rope_theta": 77.0}))
    streamconv.convert(source, out, to="hf", set=keys)
    assert expected.gap(logits_of(out, expected.ids)) < 1e-5 and config_of(out)["eos_token_id"] == [5, 7]
    assert streamconv.verify(out, source=source).ok
    streamconv.convert(source, ranks := tmp_path / "ranks", to="megatron", set=keys)
    assert expected.gap(megatron_te_trainer().logits(ranks, expected.ids, 1)) < 1e-3


@pytest.mark.parametrize(("name", "key"), [("llama-biased", "rope_scaling"), ("mistral", "sliding_window")])
def test_what_set_takes_away_does_not_stay_in_the_args_of_a_reshard(name, key, tmp_path, out):
    streamconv.convert(tiny(name).path, source := tmp_path / "run", to="megatron")
    streamconv.convert(source, ranks := tmp_path / "ranks", to="megatron", set={key: None})
    streamconv.convert(ranks, out, to="hf")
    assert reference(out).gap(megatron_te_trainer().logits(ranks, tiny(name).ids, 1)) < 1e-3
    assert reference(out).gap(tiny(name).logits) > 0.01


@pytest.mark.parametrize("saved_by", ["transformers 4", "transformers 5"])
@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 77.0, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 77.0}},
        {"rope_parameters.rope_theta": 77.0} | {f"rope_scaling.{key}": value for key, value in YARN.items()},
    ],
)
def test_the_rope_may_be_set_in_either_spelling(saved_by, keys, tmp_path, out):
    older = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": None} if saved_by.endswith("4") else {}
    streamconv.convert(tiny("qwen3").copy(tmp_path / "hf", **older), out, to="hf", set=keys)
    expected = reference(tiny("qwen3").copy(tmp_path / "expected", rope_parameters=YARN | {"rope_theta": 77.0}))
    assert expected.gap(logits_of(out, expected.ids)) == 0


@pytest.mark.parametrize("to", ["hf", "megatron"])
@pytest.mark.parametrize("source_format", ["hf", "megatron"])
@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("intermediate_size=48", "Shapes disagree"),
        ("hidden_size=wide", "hidden_size cannot be 'wide'"),
        ("rope_theta=1M", "Give a number"),
        ("num_hidden_layers=2", "layers"),
        ("rope_thetta=5", "Did you mean rope_theta?"),
        ("hidden_size.x=3", "is no section"),
    ],
)
def test_set_is_checked(source_format, to, assignment, cause, tmp_path, refused):
    source = tiny("llama").path if source_format == "hf" else with_args(tmp_path / "run", "llama")
    assert cause in refused(source, "--to", to, "--set", assignment)


def test_a_runs_longer_context_reaches_the_config_and_leaves_its_rope_alone(tmp_path, out):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}  # its original length is the config's length
    base = reference(tiny("qwen3").copy(tmp_path / "base", rope_parameters=rope))
    streamconv.convert(base.path, source := tmp_path / "run", to="megatron")
    state = torch.load(path := next(source.rglob("*.pt")), weights_only=False)
    state["args"].max_position_embeddings = 4096
    torch.save(state, path)
    streamconv.convert(source, out, to="hf", hf_config=base.path)
    assert config_of(out)["max_position_embeddings"] == 4096 and base.gap(logits_of(out, base.ids)) < 1e-5


def cerebras_run(folder, **settings):
    """The vendor's sample with other settings. An Ellipsis removes one."""
    shutil.copytree(ALIBI / "cs22", folder)
    document = yaml.safe_load((path := next(folder.glob("*.yaml"))).read_text())
    params = {key: value for key, value in (document["model"] | settings).items() if value is not ...}
    path.write_text(yaml.safe_dump({"model": params}))
    return folder


def test_what_a_config_omits_is_as_the_cerebras_yaml_says(tmp_path, out):
    base = shutil.copytree(ALIBI / "hf", tmp_path / "base")
    edit_config(base, layer_norm_epsilon=..., tie_word_embeddings=...)
    trained = shutil.copytree(base, tmp_path / "trained")
    resave(trained, lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"].flip(0)})
    edit_config(trained, layer_norm_epsilon=0.01, tie_word_embeddings=False)
    streamconv.convert(trained, source := tmp_path / "run", to="cerebras-2.2")
    streamconv.convert(source, out, to="hf", hf_config=base)
    assert (config_of(out)["layer_norm_epsilon"], config_of(out)["tie_word_embeddings"]) == (0.01, False)
    expected = reference(trained)
    assert np.array_equal(logits_of(out, expected.ids), expected.logits)


def test_omitted_dropouts_are_the_model_zoos_dropout_rate(tmp_path, out):
    source = cerebras_run(tmp_path / "run", dropout_rate=0.2, attention_dropout_rate=..., embedding_dropout_rate=...)
    notes = streamconv.convert(source, out, to="hf").summary.notes
    config = config_of(out)
    assert (config["resid_pdrop"], config["emb_pdrop"], config["attn_config"]["attn_pdrop"]) == (0.2, 0.2, 0.2)
    streamconv.convert(source, out, to="hf", set=advised(" ".join(notes))[1], overwrite=True)
    assert reference(out).config["attn_config"]["attn_pdrop"] == 0


def test_a_cerebras_yaml_is_accounted_for(tmp_path, out, refused, cli):
    source = cerebras_run(tmp_path / "run", embeddings_scale=10.0, our_note="x")
    assert "embeddings_scale" in " ".join(streamconv.inspect(source).notes)
    job = "--to", "hf", *advised(refused(source, "--to", "hf"))
    ran = cli("convert", source, out, *job, *advised(refused(source, *job)))
    assert ran.status == 0 and "our_note='x'" in ran.out
    options = {"to": "cerebras-2.1", "ignore_setting": "embeddings_scale", "set": "layer_norm_epsilon=0.5"}
    streamconv.convert(source, older := tmp_path / "older", **options)
    assert yaml.safe_load((older / "params.yaml").read_text())["model"]["layer_norm_epsilon"] == 0.5


def test_set_leaves_no_tensor_or_switch_behind_that_transformers_would_ignore(out, refused):
    assert "--drop" in refused(tiny("llama").path, "--to", "hf", "--set", "tie_word_embeddings=true")
    assert "more than the 4 experts" in refused(tiny("mixtral").path, "--to", "hf", "--set", "num_experts_per_tok=9")
    job = tiny("qwen2").path, "--to", "hf", "--set", "use_sliding_window=false"
    streamconv.convert(job[0], out, to="hf", set=[job[-1], advised(refused(*job))[1]])
    assert reference(out).gap(tiny("qwen2").logits) > 0.01


def test_set_keeps_the_ropes_other_keys_without_a_family(tmp_path, out, refused):
    sizes = {key: DENSE[key] for key in ("vocab_size", "intermediate_size", "num_hidden_layers")} | {"hidden_size": 64}
    for kind, more in ("gpt_neox", {"num_attention_heads": 4, "rotary_pct": 0.5}), ("gemma3_text", {"head_dim": 8}):
        config = transformers.AutoConfig.for_model(kind, **sizes, **more)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
    assert "a rope for each kind of layer" in refused(tmp_path / "gemma3_text", "--to", "hf", "--set", "rope_theta=77")
    streamconv.convert(tmp_path / "gpt_neox", out, to="hf", set="rope_scaling=null")
    assert config_of(out) == config_of(tmp_path / "gpt_neox")


def test_a_flag_overrides_one_key_of_a_job_files_set(tmp_path, out, cli):
    job = {"source": str(tiny("llama").path), "destination": str(out), "to": "hf", "set": {"rms_norm_eps": 0.5}}
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert cli("run", path, "--set", "max_position_embeddings=1_000").status == 0
    assert (config_of(out)["rms_norm_eps"], config_of(out)["max_position_embeddings"]) == (0.5, 1000)


@pytest.mark.parametrize("value", [12.0, print])
def test_no_reshard_launders_an_unknown_arg(value, tmp_path, refused):
    source = with_args(tmp_path / "run", "llama", our_gain=value, rotary_percent=0.5)
    streamconv.convert(source, ranks := tmp_path / "ranks", to="megatron-dist", set="max_position_embeddings=128")
    assert "--max-position-embeddings 128\n" in (ranks / "megatron_flags.sh").read_text()
    assert "our_gain" in refused(ranks, "--to", "hf", "--ignore-setting", "rotary_percent")


def test_a_guessed_context_length_is_still_named_after_a_reshard(tmp_path):
    (bridge,) = (DATA / "bridge").glob("llama*/bridge")
    streamconv.convert(bridge, ranks := tmp_path / "ranks", to="megatron-dist")
    assert "does not say its context length" in notes_of(ranks, to="hf")


def test_a_generated_config_states_the_only_keys_of_a_users_family(tmp_path, out):
    only = {
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 6**-0.5,
    }
    granite = LLAMA.variant(model_type="granite", architecture="GraniteForCausalLM", only=only)
    streamconv.convert(
        with_args(tmp_path / "run", "llama"), out, to="hf", family=granite, hf_class=granite.architecture
    )
    assert tiny("llama").gap(logits_of(out, tiny("llama").ids)) < 1e-4
