"""Settings that change the model and no tensor's shape, in their rarer spellings."""

import shutil

import pytest
import yaml

import streamconv
from tests.consumers.client import megatron_trainer
from tests.models import DATA, config_of, edit_weights, logits_of, reference, tiny, weights
from tests.runs import with_args

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def run(tmp_path):
    return lambda name, args, **options: with_args(tmp_path / "run", name, options, **args)


def flags(folder):
    return (folder / "megatron_flags.sh").read_text()


def test_plain_weights_lose_the_quantisation_of_the_config_that_they_borrow(run, tmp_path):
    model, base = tiny("llama"), tiny("llama").copy(tmp_path / "base", quantization_config=FP8)
    for source in run("llama", {}), model.path:
        streamconv.convert(source, out := tmp_path / f"from-{source.name}", to="hf", hf_config=base)
        assert "quantization_config" not in config_of(out) and model.gap(logits_of(out, model.ids)) < 1e-5


def test_tokens_that_a_run_added_are_not_cut_as_padding(run, tmp_path, refused):
    source = run("llama", {"vocab_size": None}, vocab_multiple=8)
    base = tiny("llama").copy(tmp_path / "base", vocab_size=96)
    assert "too many to be padding" in refused(source, "--to", "hf", "--hf-config", base)


def test_an_unknown_vocabulary_stays_unknown_through_a_reshard(run, tmp_path, out, refused):
    source = run("llama", {"vocab_size": None})
    assert "--hf-config" in refused(source, "--to", "megatron", "--extra-vocab", 3)
    streamconv.convert(source, tmp_path / "resharded", to="megatron", tp=2)
    streamconv.convert(tmp_path / "resharded", out, to="hf", hf_config=tiny("llama").path)
    assert streamconv.diff(out, tiny("llama").path).same


def test_the_rope_scaling_of_megatron_bridge_is_read(tmp_path, out):
    source = shutil.copytree(DATA / "megatron/mlm0.21.0_qwen3_tp2_pp2_vpp2/torch_dist", tmp_path / "run")
    document = yaml.safe_load((path := next(source.rglob("run_config.yaml"))).read_text())
    document["model"] |= {"scale_factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
    path.write_text(yaml.safe_dump(document))
    with pytest.raises(streamconv.RefusedError, match=r"in the args.*llama3.*factor 32.0.*run_config.yaml"):
        streamconv.plan(source, to="hf")


@pytest.mark.parametrize(
    ("name", "args", "key", "value"),
    [
        ("llama", {"rotary_base": ..., "rope_theta": 5e5}, "rope_theta", 5e5),
        ("llama", {"spec": ["local"]}, "model_type", "llama"),
        ("qwen2-moe", {"moe_shared_expert_gate": ...}, "model_type", "qwen2_moe"),
        ("gpt2", {"bias_gelu_fusion": False, "openai_gelu": True}, "activation_function", "gelu_new"),
    ],
)
def test_older_args_are_read(name, args, key, value, run, out):
    streamconv.convert(run(name, args), out, to="hf", hf_class=tiny(name).config["architectures"][0])
    assert config_of(out)[key] == value


def test_routing_that_is_limited_to_devices_keeps_its_groups(run, out, refused):
    source = run("mixtral", {"moe_router_topk_limited_devices": 1}, ep=2)
    assert "No Hugging Face family fits" in refused(source, "--to", "hf")
    streamconv.convert(source, out, to="megatron", ep=4)
    assert "--moe-router-num-groups 2\n" in flags(out) and "--moe-router-group-topk 1\n" in flags(out)


def test_a_reshard_keeps_how_the_router_trains(run, out):
    args = {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": [0.001, 0.01]}
    args |= {"moe_router_bias_update_rate": 0.0, "moe_z_loss_coeff": 0.002}
    streamconv.convert(run("mixtral", args, megatron_impl="local"), out, to="megatron")
    for line in "type aux_loss seq_aux_loss", "aux-loss-coeff 0.001 0.01", "update-rate 0.0", "z-loss-coeff 0.002":
        assert f"{line}\n" in flags(out)
    assert tiny("mixtral").gap(megatron_trainer().logits(out, tiny("mixtral").ids, 1)) < 1e-3


def test_a_run_keeps_its_sentencepiece_tokenizer(run, out):
    source = run("llama", {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": "/data/tokenizer.model"})
    (source / "tokenizer.model").write_bytes(b"pieces")
    streamconv.convert(source, out, to="megatron")
    assert "--tokenizer-type Llama2Tokenizer\n" in flags(out)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen3-yarn", {"original_max_position_embeddings": 32}),
        ("gpt2", {"n_head": ..., "num_attention_heads": 4}),
        ("llama", {"architectures": 3}),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(name, config, tmp_path, out):
    source = tiny(name).copy(tmp_path / "hf", **config)
    streamconv.convert(source, out, to="megatron", megatron_impl="local")
    streamconv.convert(out, back := tmp_path / "back", to="hf")
    model = reference(back)
    assert model.gap(megatron_trainer().logits(out, model.ids, 1)) < 1e-3


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_tied_model_may_store_the_head_alone(to, tmp_path, out):
    source, embedding = tiny("llama3").copy(tmp_path / "hf"), "model.embed_tokens.weight"
    edit_weights(source, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(embedding)}))
    assert embedding not in weights(source)
    streamconv.convert(source, out, to=to)
    assert streamconv.diff(out, tiny("llama3").path).same


def test_an_interleaved_rope_does_not_cross_to_a_hybrid(run, refused):
    source = run("llama", {"rotary_interleaved": True})
    assert "Give --layer-keys stacked" in refused(source, "--to", "megatron-dist", "--layer-keys", "hybrid")


@pytest.mark.parametrize(
    ("before", "after"),
    [({"pp": 2, "first_stage_layers": 1}, {"pp": 4}), ({"pp": 3, "last_stage_layers": 2}, {"pp": 2})],
)
def test_uneven_stages_that_no_longer_fit_are_left_with_a_note(before, after, run, out):
    notes = streamconv.convert(run("llama", {}, **before), out, to="megatron", **after).summary.notes
    assert "does not fit these stages" in str(notes) and "pipeline-num-layers" not in flags(out)
