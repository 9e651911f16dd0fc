"""Hugging Face to Hugging Face, for any model, and sources on the Hub."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from tests.consumers.client import old_transformers
from tests.eager import same_bits
from tests.execution import rig
from tests.models import SMOLLM2, build, config_of, contents, edit_weights, logits_of, real, tiny, weights


def test_a_model_of_no_family_is_resharded_and_cast(tmp_path, out):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24
    )
    transformers.BertForMaskedLM(config).save_pretrained(source := tmp_path / "bert")
    summary = streamconv.convert(source, out, to="hf", max_shard_size="10kB", dtype="bf16").summary
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == summary.layout["shards"] > 2 and "no tokenizer" in summary.notes[0]
    model, loading = transformers.BertForMaskedLM.from_pretrained(out, dtype="auto", output_loading_info=True)
    assert not any(loading.values()) and model.dtype is torch.bfloat16
    assert same_bits(weights(out), {name: tensor.bfloat16() for name, tensor in weights(source).items()})


def test_a_cast_leaves_integers_and_what_is_wider_than_the_main_type(tmp_path, out):
    tensors = {
        "main": torch.rand(99).bfloat16(),
        "bias": torch.tensor([7.0, 7.01]),
        "ids": torch.arange(3),
        "mask": torch.ones(2).bool(),
    }
    save_file(tensors, tmp_path / "any.safetensors")
    streamconv.convert(tmp_path / "any.safetensors", out, to="hf", dtype="fp16")
    assert same_bits(weights(out), tensors | {"main": tensors["main"].half()})


def test_a_known_family_has_its_fp32_norms_cast_too(tmp_path, out):
    edit_weights(
        source := tiny("llama").copy(tmp_path / "hf"),
        lambda s: {k: t if "norm" in k else t.half() for k, t in s.items()},
    )
    streamconv.convert(source, out, to="hf", dtype="bf16")
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.bfloat16} and config_of(out)[
        "dtype"
    ] == "bfloat16"


def test_bf16_never_passes_through_fp16(tmp_path, out):
    save_file({"w": (values := torch.tensor([4e-6, 1e5, 1e-30]).bfloat16())}, tmp_path / "any.safetensors")
    streamconv.convert(tmp_path / "any.safetensors", out, to="hf", dtype="fp32")
    assert torch.equal(weights(out)["w"], values.float())


def test_every_dtype_scalars_and_empty_tensors_are_copied(tmp_path, out):
    kinds = "bool uint8 int8 uint16 int32 uint64 float64 complex64 float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tensors = {
        kind: torch.arange(48, dtype=torch.uint8).remainder(2).view(getattr(torch, kind)).reshape(3, -1)
        for kind in kinds.split()
    }
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "odd": torch.ones(3, dtype=torch.int8)}
    save_file(tensors, tmp_path / "any.safetensors")
    streamconv.convert(tmp_path / "any.safetensors", out, to="hf", verify=True)
    assert same_bits(weights(out), tensors)


def test_square_experts_keep_their_orientation_without_a_family(tmp_path, out):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 4, "head_dim": 4, "vocab_size": 50}
    config = transformers.GptOssConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2
    )
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path / "hf")
    streamconv.convert(tmp_path / "hf", out, to="hf", max_shard_size="5kB")
    assert same_bits(weights(out), weights(tmp_path / "hf"))


@pytest.mark.parametrize("name", ["mixtral", "qwen2-moe", "qwen3-moe", "deepseek"])
def test_fused_experts_give_the_same_output_as_separate_ones(name, tmp_path):
    build(name).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any("gate_up_proj" in key for key in weights(tmp_path / "fused"))
    for label, source in ("a", tmp_path / "fused"), ("b", tiny(name).path):
        streamconv.convert(source, tmp_path / label, to="megatron", tp=2, ep=2)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_config_made_from_args_is_read_alike_by_transformers_4(tmp_path, out):
    model = tiny("llama3")
    streamconv.convert(model.path, tmp_path / "m", to="megatron")
    (tmp_path / "m/config.json").unlink()
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert (
        transformers.AutoConfig.from_pretrained(out).rope_parameters.items() >= model.config["rope_parameters"].items()
    )
    assert model.gap([old_transformers().logits(out, model.ids), logits_of(out, model.ids)]) < 1e-4


def test_the_tokenizer_and_remote_code_travel_and_private_files_do_not(tmp_path, out):
    source = tiny("llama").copy(tmp_path / "hf", auto_map={"AutoModel": "modeling_x.XModel"})
    (source / "additional_chat_templates").mkdir()
    travelling = {
        "modeling_x.py": "from .layers import A",
        "layers.py": "",
        "tokenizer.model": "",
        "chat_template.jinja": "x",
    }
    travelling |= {"additional_chat_templates/tool.jinja": "y", "LICENSE": ""}
    for name, text in (travelling | {"train.py": "", ".env": "", "credentials.json": "{}", "optimizer.pt": ""}).items():
        (source / name).write_text(text)
    streamconv.convert(source, tmp_path / "m", to="megatron-dist")
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert contents(out).keys() == {*travelling, "config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.slow
def test_plan_and_inspect_read_only_headers_from_the_hub_and_convert_only_what_it_needs(tmp_path, out):
    env = {"HF_HOME": str(cache := tmp_path / "cache")}
    planned = rig.command("plan", f"hf://{SMOLLM2}", "--to", "megatron", "--tp", 3, "--tensors", env=env).stdout
    assert "linear_qkv.weight  bf16 [320, 576]  <- model.layers.0.self_attn.q_proj.weight, " in planned
    assert "30 layers" in rig.command("inspect", f"hf://{SMOLLM2}@main", env=env).stdout
    assert rig.command("convert", f"hf://{SMOLLM2}", out, "--to", "megatron", "--tp", 2, env=env).returncode == 2
    assert sum(map(len, contents(cache).values())) < 10_000
    assert rig.command("convert", f"hf://{SMOLLM2}", out, "--to", "hf", env=env).returncode == 0
    downloaded = {path.name for path in cache.glob("hub/*/snapshots/*/*")}
    assert "model.safetensors" in downloaded and "README.md" not in downloaded


def test_offline_the_hub_cache_serves():
    real(SMOLLM2)
    offline = rig.command("inspect", f"hf://{SMOLLM2}", env={"HF_HUB_OFFLINE": "1"})
    assert "30 layers" in offline.stdout, offline.stderr


def test_diff_lists_what_differs_and_by_how_much(tmp_path, out, cli):
    source = tiny("opt").copy(tmp_path / "hf")
    streamconv.convert(source, out, to="megatron-dist", dtype="bf16")
    assert "fp32 against bf16" in cli("diff", source, out).out and cli("diff", source, out, "--atol", 0.01).status == 0
    edit_weights(source, lambda tensors: tensors["model.decoder.layers.2.self_attn.k_proj.bias"][5].add_(0.5))
    ran = cli("diff", source, out, "--atol", 0.01, "--json")
    assert ran.status == 1 and [(t["name"], round(t["largest"], 1)) for t in ran.json["tensors"]] == [
        ("layers.2.attention.k.bias", 0.5)
    ]
    ran = cli("diff", tiny("llama").path, tiny("llama3").path)
    assert (
        ran.status == 1
        and "head.weight: only in A" in ran.out
        and "rope: default with theta 500 against llama3" in ran.out
    )
