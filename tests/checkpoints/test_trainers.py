"""What the trainers built on Megatron add to its args and its run config."""

import ast
import itertools
import shutil

import pytest
import torch
import yaml

import streamconv
from streamconv.checkpoints.megatron import run_config, trainer_args
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.model.ignoring import IgnoredSettings
from streamconv.storage import local
from tests.consumers import environments
from tests.consumers.client import megatron_te_trainer, megatron_trainer
from tests.models import DATA, LLAMA3, YARN, build, config_of, logits_of, reference, stored_logits, tiny

BRIDGE = DATA / "bridge"
PROVIDER = "megatron.bridge.models.gpt_provider"
NO_ROPE_SCALING = {"use_rope_scaling": False, "rotary_seq_len_interpolation_factor": None, "rope_scaling_factor": 8.0}
NO_ROPE_SCALING |= {"position_embedding_type": "rope", "rotary_scaling_factor": 1.0, "mscale_all_dim": 0.0}
SLIME = {"hf_checkpoint": "org/model", "use_critic": True, "eps_clip": 0.2, "rollout_top_p": 1.0}
SLIME |= {"sglang_mem_fraction_static": 0.7, "router_policy": "cache_aware", "eval_datasets": [range(3)]}
SLIME |= {"custom_model_provider_path": None, "megatron_to_hf_mode": "raw", "lora_rank": 0, "seq_length": 32}
SWIFT = {"train_type": "full", "task_type": "causal_lm", "lora_rank": 8, "partial_rotary_factor": None}
SWIFT |= {"rope_scaling": None, "use_shared_expert_gate": False, "megatron_model_meta": range(3)}
PAI = {"patch_tokenizer_type": "Qwen2Tokenizer", "transformer_type": "megatron", "sliding_window": 3, "moe_topk": 1}
PAI |= {"tokenizer_type": "NullTokenizer", "vocab_size": -1, "rotary_scale_factor": 1, "router_type": "topk"}


def changed(settings, changes):
    """An Ellipsis removes its key."""
    return {key: value for key, value in (settings | changes).items() if value is not ...}


@pytest.fixture
def run(tmp_path):
    """A Megatron checkpoint of a model, with no config and with a trainer's args."""
    numbers = itertools.count()

    def make(model, args):
        folder = tmp_path / f"run{next(numbers)}"
        streamconv.convert(model.path, folder, to="megatron", megatron_impl="local", vocab_multiple=1)
        (folder / "config.json").unlink()
        for path in folder.rglob("*.pt"):
            state = torch.load(path, weights_only=False)
            state["args"].__dict__ = changed(vars(state["args"]), args)
            torch.save(state, path)
        return folder

    return make


@pytest.fixture
def bridge(tmp_path):
    """A checkpoint that Megatron-Bridge saved, with changes to its model's settings and to other sections."""

    def make(name, model=None, **sections):
        folder = shutil.copytree(BRIDGE / name / "bridge", tmp_path / "bridge")
        document = yaml.safe_load((path := next(folder.rglob("run_config.yaml"))).read_text())
        outer = document["model"]
        for key, value in (model or {}).items():
            section = outer["transformer"] if key in outer.get("transformer", ()) else outer
            section.pop(key) if value is ... else section.update({key: value})
        path.write_text(yaml.safe_dump(document | sections))
        return folder

    return make


@pytest.fixture
def variant(tmp_path):
    def make(name, **changes):
        build(name, **changes).save_pretrained(tmp_path / "variant")
        return reference(tmp_path / "variant")

    return make


def gap(name, folder):
    expected = stored_logits(BRIDGE / name / "logits.safetensors")
    return expected.gap(logits_of(folder, expected.ids))


def function(name, **keywords):
    return {"_target_": name} | ({"_partial_": True, "_args_": []} | keywords if keywords else {"_call_": False})


def exported(cli, source, out, *options):
    ran = cli("convert", source, out, "--to", "hf", *options)
    assert ran.status == 0, ran.err
    return ran.out + ran.err


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("name", ["llama3", "qwen3_yarn", "deepseek_v3"])
def test_what_bridge_saved_gives_the_logits_of_its_source(name, has_config, cli, out):
    said = exported(cli, BRIDGE / name / "bridge", out, *["--hf-config", BRIDGE / name] * has_config)
    assert gap(name, out) < 1e-4 and "streamconv does not know" not in said


@pytest.mark.parametrize("name", ["llama3", "qwen3_yarn", "deepseek_v3"])
def test_the_flags_of_a_resharded_bridge_run_build_its_model(name, out, tmp_path):
    streamconv.convert(BRIDGE / name / "bridge", out, to="megatron-dist")
    expected = stored_logits(BRIDGE / name / "logits.safetensors")
    assert expected.gap(megatron_te_trainer().logits(out, expected.ids, 1)) < 1e-3
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert gap(name, tmp_path / "back") < 1e-4


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("deepseek_v3", {"yarn_rotary_scaling_factor": 9.0, "yarn_mscale": 3.0, "yarn_mscale_all_dim": 2.0}),
        ("deepseek_v3", {"max_position_embeddings": 7, "_target_": "megatron.bridge.models.DeepSeekV3Provider"}),
        ("qwen3_yarn", {"rotary_scaling_factor": 9.0, "mscale": 3.0, "mscale_all_dim": 2.0}),
        ("qwen3_yarn", {"rotary_scaling_factor": None}),
        ("qwen3_yarn", {"yarn_mscale": 3.0}),  # it acts only beside yarn_mscale_all_dim
        ("llama3", {"use_rope_scaling": None, "activation_func": function("torch.nn.functional.silu")}),
        ("llama3", {"transformer_layer_spec": function(f"{PROVIDER}.default_layer_spec"), "pre_wrap_hooks": []}),
        ("llama3", {"share_embeddings_and_output_weights": ...}),
    ],
)
@pytest.mark.slow
def test_fields_that_bridge_does_not_read_change_nothing(name, model, bridge, cli, out):
    exported(cli, bridge(name, model), out)
    assert gap(name, out) < 1e-4 and config_of(out)["max_position_embeddings"] >= 128


def test_bridge_does_not_round_yarns_range_when_that_field_is_null(bridge, cli, out):
    exported(cli, bridge("qwen3_yarn", {"yarn_correction_range_round_to_int": None}), out)
    assert config_of(out)["rope_scaling"]["truncate"] is False


def test_yarn_whose_numbers_bridge_did_not_save_needs_a_config(bridge, refused):
    source = bridge("qwen3_yarn", {"yarn_rotary_scaling_factor": ...})
    assert "give --hf-config" in refused(source, "--to", "hf")


@pytest.mark.parametrize("length", [8192, 16])
def test_the_llama31_provider_of_2025_scales_its_rope_in_fields_of_its_own(length, bridge, cli, out):
    fields = {"scale_factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": length}
    fields |= {"rope_scaling": False, "_target_": "megatron.bridge.models.llama.llama_provider.Llama31ModelProvider"}
    exported(cli, bridge("llama3", fields), out)
    assert config_of(out)["rope_scaling"] == LLAMA3 | {"type": "llama3", "original_max_position_embeddings": length}
    assert (gap("llama3", out) < 1e-4) == (length == 8192)


@pytest.mark.parametrize(
    ("word", "name"),
    [("fast_gelu", "gelu_new"), ("gelu", "gelu"), ("squared_relu", "relu2"), ("torch.nn.functional.relu", "relu")],
)
def test_the_builder_form_names_its_activation_in_a_word(word, name, bridge, cli, out):
    exported(cli, bridge("llama3", {"activation_func": word}), out)
    assert config_of(out)["hidden_act"] == name


def test_an_activation_from_a_users_module_is_not_taken_for_its_namesake(bridge, refused):
    assert "mine.silu" in refused(bridge("llama3", {"activation_func": function("mine.silu")}), "--to", "hf")


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("transformer_layer_spec", function("megatron.bridge.models.llama.bidirectional_layer_spec")),
        ("transformer_layer_spec", function("mine.default_layer_spec")),
        ("transformer_layer_spec", function(f"{PROVIDER}.default_layer_spec", qk_l2_norm=True)),
        ("transformer_layer_spec", {"_target_": "ModuleSpec", "submodules": {"a": {"b": {"c": {"d": 1}}}}}),
        ("mtp_layer_spec", "mine.spec"),
        ("transformations", {"_target_": "megatron.training.ModelTransformConfig"}),
        ("pre_wrap_hooks", [function("mine.hook")]),
        ("yarn_rotary_scaling_factor", 4.0),
    ],
)
@pytest.mark.slow
def test_code_that_a_run_config_names_is_refused_by_name(key, model, bridge, refused, cli, out):
    source = bridge("llama3", {key: model})
    for options in ["hf"], ["hf", "--hf-config", BRIDGE / "llama3"], ["megatron-dist"]:
        assert f"give --ignore-setting {key}." in refused(source, "--to", *options)
    assert cli("inspect", source).status == 0
    exported(cli, source, out, "--ignore-setting", key)
    assert gap("llama3", out) < 1e-4


def test_a_builder_of_a_users_own_and_an_adapter_are_refused_by_name(bridge, refused):
    message = refused(bridge("llama3", {"_builder_": "mine.Builder"}, peft={"_target_": "LoRA"}), "--to", "hf")
    assert "--ignore-setting model_builder" in message and "--ignore-setting peft" in message


def test_an_object_in_a_run_config_is_accounted_for(bridge, refused):
    source = bridge("llama3", {"mixer": {"a": {"b": {"c": {"d": 1}}}}})
    assert "mixer='an object'" in refused(source, "--to", "hf")


@pytest.mark.parametrize("kind", ["HuggingFaceTokenizer", "NullTokenizer"])
def test_the_dummy_size_of_bridges_tokenizer_cuts_no_token(kind, bridge, cli, out, tmp_path):
    source = bridge("llama3", tokenizer={"tokenizer_type": kind, "tokenizer_model": "org/model", "vocab_size": 32})
    shutil.rmtree(next(source.rglob("tokenizer")))
    exported(cli, source, out)
    assert config_of(out)["vocab_size"] == 128 and gap("llama3", out) < 1e-4
    streamconv.convert(source, tmp_path / "resharded", to="megatron-dist", tp=2)
    flags = (tmp_path / "resharded/megatron_flags.sh").read_text()
    assert "--vocab-size 128\n" in flags and "--tokenizer-model org/model\n" in flags


def test_megatrons_own_run_config_has_the_padded_size_in_its_model():
    path = next((DATA / "megatron/mlm0.21.0_qwen3_tp2_pp2_vpp2/torch").rglob("run_config.yaml"))
    args = run_config.read(local.stat(str(path)), has_hf_config=False)
    assert (args["vocab_size"], args["padded_vocab_size"]) == (101, 256)


@pytest.mark.parametrize(
    ("trained_at", "has_config", "length", "note"),
    [(64, False, 64, "length that it trained at"), (64, True, 16384, ""), (32768, True, 32768, "context is longer")],
)
def test_bridges_seq_length_is_only_the_length_that_it_trained_at(
    trained_at, has_config, length, note, bridge, cli, out
):
    source = bridge("llama3", {"seq_length": trained_at})
    assert note in exported(cli, source, out, *["--hf-config", BRIDGE / "llama3"] * has_config)
    assert config_of(out)["max_position_embeddings"] == length and gap("llama3", out) < 1e-4


@pytest.mark.parametrize(
    ("model", "sections", "cause"),
    [
        ({}, {"tokenizer": 3}, "tokenizer holds no keys"),
        ({"transformer": [1]}, {}, "transformer holds no keys"),
        ({"activation_func": 3}, {}, "activation_func cannot be 3"),
        ({"vocab_size": "many"}, {}, "vocab_size cannot be 'many'"),
        ({"rotary_base": "high"}, {}, "run_config.yaml"),
        ({"num_layers": [2]}, {}, "num_layers cannot be [2]"),
        ({"old_context_len": 8192}, {}, "scale_factor"),
    ],
)
def test_a_malformed_run_config_is_refused_with_its_cause(model, sections, cause, bridge, refused, cli):
    source = bridge("llama3", model, **sections)
    assert cause in refused(source, "--to", "hf")
    assert cli("inspect", source).status == 0


def test_a_run_config_without_a_model_is_refused(bridge, refused):
    next((source := bridge("llama3")).rglob("run_config.yaml")).write_text("train: {}")
    assert "it has no model section" in refused(source, "--to", "hf")


def test_every_field_of_bridges_plain_models_is_in_a_class(tmp_path):
    """The fields that its classes inherit are Megatron's own."""
    models = environments.folder("megatron-bridge-0.8.0") / "megatron/bridge/models"
    files = "gpt_provider", "mla_provider", "transformer_config", "gpt/model_config", "gpt/gpt_builder", "common/base"
    fields = {
        line.target.id
        for name in (*files, "mistral/mistral_provider")
        for node in ast.walk(ast.parse((models / f"{name}.py").read_text()))
        if isinstance(node, ast.ClassDef)
        for line in node.body
        if isinstance(line, ast.AnnAssign) and "ClassVar" not in ast.unparse(line.annotation)
    }
    assert {"transformer_layer_spec", "yarn_beta_fast", "hf_model_text_only"} <= fields
    saved = {name for name in fields if not name.startswith("_")} - run_config.IN_RUN_CONFIG.keys()
    model = yaml.safe_load(next((BRIDGE / "qwen3_yarn").rglob("run_config.yaml")).read_text())["model"]
    model = model.pop("transformer") | model | {"num_moe_experts": 2}
    given = {key: value for key, value in model.items() if value is not None}
    (path := tmp_path / "run_config.yaml").write_text(yaml.safe_dump({"model": dict.fromkeys(saved, False) | given}))
    args = run_config.read(local.stat(str(path)), has_hf_config=False)
    dialect = dialect_of(args, ())
    args = {key: value for key, value in args.items() if key not in dialect.only}
    assert not dialect.account_for(args, "the fields", IgnoredSettings()).unknown


def test_no_key_of_a_trainer_is_both_inert_and_pinned():
    assert not trainer_args.INERT & trainer_args.ONLY.keys()


@pytest.mark.parametrize(
    "args", [SLIME, SWIFT, PAI, SWIFT | {"train_type": "lora", "merge_lora": True}, {"train_type": "lora"}]
)
def test_a_trainers_usual_args_need_no_flag(args, run, cli, out):
    model = tiny("qwen3")
    assert "streamconv does not know" not in exported(cli, run(model, args), out)
    assert model.gap(logits_of(out, model.ids)) < 1e-5


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        (SLIME, "custom_model_provider_path", "mine.provider"),
        (SLIME, "post_mlp_layernorm", True),
        (SWIFT, "train_type", "lora"),
        (SWIFT, "task_type", "embedding"),
        (SWIFT, "rope_scaling", {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}),
        (SWIFT, "rope_scaling", {"rope_type": "yarn", "factor": "four"}),
        (SWIFT, "rope_scaling", "yarn"),
        (SWIFT, "rope_scaling", range(3)),
        (PAI, "use_alibi_mask", True),
        (PAI, "rotary_scale_factor", 4),
    ],
)
def test_an_arg_of_a_trainer_that_changes_the_model_is_refused_by_name(trainer, key, value, run, refused, cli, out):
    model = tiny("qwen3")
    source = run(model, trainer | {key: value})
    for options in ["hf"], ["hf", "--hf-config", model.path], ["megatron"]:
        assert f"give --ignore-setting {key}." in refused(source, "--to", *options)
    assert cli("inspect", source).status == 0
    exported(cli, source, out, "--ignore-setting", key)
    assert model.gap(logits_of(out, model.ids)) < 1e-5


@pytest.mark.parametrize(
    ("args", "key"),
    [
        (SLIME | {"megatron_to_hf_mode": "bridge"}, "megatron_to_hf_mode"),
        ({"router_temperature": 2.0}, "router_temperature"),
        ({"sliding_window": 3}, "sliding_window"),
        ({"rope_theta": 77.0}, "rope_theta"),
    ],
)
def test_an_arg_that_may_change_the_model_needs_a_config(args, key, run, refused, cli, out):
    source = run(tiny("qwen3"), args)
    assert f"--ignore-setting {key}" in refused(source, "--to", "hf")
    assert key in exported(cli, source, out, "--hf-config", tiny("qwen3").path)


def test_slimes_placeholder_is_not_passed_off_as_the_context_length(run, cli, out):
    assert "does not say its context length" in exported(cli, run(tiny("qwen3"), SLIME | {"seq_length": 64}), out)


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("llama3", LLAMA3),
        ("llama-biased", {"type": "linear", "rope_type": "linear", "factor": 2.0}),
        ("qwen3-yarn", YARN),
        ("deepseek", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
    ],
)
def test_the_rope_scaling_of_swift_is_carried(name, scaling, run, cli, out, tmp_path):
    model = tiny(name)
    source = run(model, SWIFT | NO_ROPE_SCALING | {"rope_scaling": scaling})
    for folder, options in (tmp_path / "alone", []), (tmp_path / "vouched", ["--hf-config", model.path]):
        exported(cli, source, folder, *options)
        assert model.gap(logits_of(folder, model.ids)) < 1e-5
    streamconv.convert(source, out, to="megatron", megatron_impl="local")
    assert model.gap(megatron_trainer().logits(out, model.ids, 1)) < 1e-3
    exported(cli, out, tmp_path / "back")
    assert model.gap(logits_of(tmp_path / "back", model.ids)) < 1e-5


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "linear", "factor": 2.5},
        LLAMA3 | {"original_max_position_embeddings": 8},
    ],
)
def test_a_rope_of_swift_that_megatron_has_no_flags_for_goes_only_to_hf(
    scaling, variant, run, refused, cli, out, tmp_path
):
    model = variant("qwen3", rope_scaling=scaling, max_position_embeddings=16)
    source = run(tiny("qwen3"), SWIFT | {"rope_scaling": scaling, "max_position_embeddings": 16})
    exported(cli, source, tmp_path / "hf")
    assert model.gap(logits_of(tmp_path / "hf", model.ids)) < 1e-5 < model.gap(tiny("qwen3").logits)
    assert "--to hf keeps it. To do without it, which changes the model, give --set rope_scaling=null" in refused(
        source, "--to", "megatron"
    )
    assert cli("convert", source, out, "--to", "megatron", "--set", "rope_scaling=null").status == 0
    exported(cli, out, tmp_path / "plain")
    assert tiny("qwen3").gap(logits_of(tmp_path / "plain", model.ids)) < 1e-5


def test_two_rope_scalings_at_once_are_refused(run, refused):
    message = refused(run(tiny("llama-biased"), SWIFT | {"rope_scaling": YARN}), "--to", "hf")
    assert "so is Megatron's own linear scaling" in message and "--ignore-setting rope_scaling" in message


def test_swift_has_its_own_names_for_the_shared_gate_and_the_rotary_share(run, cli, out, refused, tmp_path):
    model = tiny("qwen2-moe")
    exported(cli, run(model, {"moe_shared_expert_gate": False, "use_shared_expert_gate": True}), tmp_path / "hf")
    assert model.gap(logits_of(tmp_path / "hf", model.ids)) < 1e-5
    source = run(tiny("qwen3"), SWIFT | {"partial_rotary_factor": 0.5})
    assert "rotary_percent" in refused(source, "--to", "hf")
    streamconv.convert(source, out, to="megatron")
    assert "--rotary-percent 0.5\n" in (out / "megatron_flags.sh").read_text()


def test_swift_4_takes_its_model_from_a_config_and_may_override_it(run, refused, cli, out, tmp_path):
    def of_swift_4(model, **args):
        folder = run(model, {})
        state = torch.load(path := next(folder.rglob("*.pt")), weights_only=False)
        state["args"].__dict__ = {"swift_version": "4.6.0", "tuner_type": "full", "megatron_extra_kwargs": {}} | args
        torch.save(state, path)
        return folder

    model, base = tiny("deepseek"), tiny("deepseek").copy(tmp_path / "base", num_nextn_predict_layers=1)
    source = of_swift_4(model, mtp_num_layers=None)
    assert "Give --hf-config" in refused(source, "--to", "hf")
    exported(cli, source, tmp_path / "hf", "--hf-config", base)
    assert model.gap(logits_of(tmp_path / "hf", model.ids)) < 1e-5
    for args, flag in [
        ({"rope_scaling": YARN}, "--set 'rope_scaling="),
        ({"megatron_extra_kwargs": {"rotary_base": 77}}, "--set rope_theta=77"),
    ]:
        assert flag in refused(of_swift_4(tiny("llama3"), **args), "--to", "hf", "--hf-config", tiny("llama3").path)


def test_pais_llama31_scales_its_rope_with_no_arg(variant, run, refused, cli, out):
    model = variant("llama3", rope_scaling=LLAMA3 | {"factor": 8.0})
    args = PAI | {"patch_tokenizer_type": "LLama3Tokenizer", "use_rope_scaling": ..., "rope_scaling_factor": ...}
    source = run(model, args)
    assert "Give --hf-config" in refused(source, "--to", "hf")
    exported(cli, source, out, "--hf-config", model.path)
    assert model.gap(logits_of(out, model.ids)) < 1e-5


def test_pais_llama3_does_not_scale_its_rope(run, cli, out):
    args = PAI | {"patch_tokenizer_type": "LLama3Tokenizer", "use_rope_scaling": ..., "max_position_embeddings": 8192}
    exported(cli, run(tiny("llama"), args), out, "--hf-class", "LlamaForCausalLM")
    assert tiny("llama").gap(logits_of(out, tiny("llama").ids)) < 1e-5


def test_pais_deepseek_v2_has_yarns_mscales_with_no_arg(variant, run, cli, out):
    model = variant("deepseek", rope_scaling=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707})
    exported(cli, run(model, PAI | dict.fromkeys(("mscale", "mscale_all_dim", "rope_type"), ...)), out)
    assert model.gap(logits_of(out, model.ids)) < 1e-5
