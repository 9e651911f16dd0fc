"""MPT to the Cerebras Model Zoo and back, beside the vendor's own converter and loader."""

import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
import transformers
import yaml
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

import streamconv
from streamconv.containers import hdf5
from streamconv.storage import local
from tests.consumers.client import cerebras
from tests.eager import eager, raw, same_bits
from tests.models import DATA, config_of, edit_config, edit_weights, logits_of, stored_logits, weights

ALIBI, LEARNED, MULTIQUERY = (DATA / "mpt" / name for name in ("alibi4_bf16", "learned_bias_fp16", "multiquery"))
RELEASES = {"2.0": "cs20", "2.1": "cs21", "2.2": "cs22"}


def by_h5py(folder):
    with h5py.File(next(folder.glob("*.mdl"))) as file:
        found = {
            name[6:]: (torch.from_numpy(d[()]), d.attrs["is_bfloat16"])
            for name, d in file.items()
            if name[:6] == "model."
        }
    return {name: tensor.view(torch.bfloat16) if is_bf16 else tensor for name, (tensor, is_bf16) in found.items()}


def params(folder):
    return yaml.safe_load(next(folder.glob("*.yaml")).read_text())


def original(sample):
    return weights(sample / "hf") or torch.load(sample / "hf/pytorch_model.bin")


def vendor_copy(folder, sample=ALIBI, **settings):
    shutil.copytree(sample / "cs22", folder)
    next(folder.glob("*.yaml")).write_text(yaml.safe_dump({"model": params(folder)["model"] | settings}))
    return folder


def hf_copy(folder, sample=ALIBI, attention=(), **config):
    shutil.copytree(sample / "hf", folder)
    edit_config(folder, attn_config=config_of(folder)["attn_config"] | dict(attention), **config)
    return folder


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("sample", [ALIBI, LEARNED], ids=["alibi", "learned"])
def test_the_vendors_loader_finds_what_the_vendors_converter_writes(sample, release, out):
    streamconv.convert(sample / "hf", out, to=f"cerebras-{release}")
    expected = by_h5py(sample / RELEASES[release])
    if (sample, release) == (ALIBI, "2.0"):  # the vendor's converter forgets the frozen biases that 2.0 loads
        norms = [name for name in expected if "norm" in name or "ln_f" in name]
        expected |= {name.replace("weight", "bias"): torch.zeros_like(expected[name]) for name in norms}
    for loader in "2.0.3", "2.2.1", "2.10.0":
        assert cerebras(loader).load(out / "model.mdl") == {
            n: (str(t.dtype), tuple(t.shape), raw(t)) for n, t in expected.items()
        }
    assert params(out) == params(sample / RELEASES[release])


@pytest.mark.parametrize("release", RELEASES.values())
@pytest.mark.parametrize("sample", [ALIBI, LEARNED], ids=["alibi", "learned"])
def test_the_vendors_files_come_back_bit_for_bit(sample, release, out):
    result = streamconv.convert(sample / release, out, to="hf")
    assert same_bits(weights(out), original(sample))
    assert config_of(next((sample / "back_from_cs22").iterdir())).items() <= config_of(out).items()
    if sample == ALIBI:
        expected = stored_logits(ALIBI / "hf_logits.safetensors")
        assert expected.gap(logits_of(out, expected.ids)) < 1e-4
    else:
        assert "llm-foundry" in result.summary.notes[0]


def test_learned_positions_and_biases_give_the_model_zoos_logits(tmp_path, out):
    """transformers' MPT cannot compute this model, and its GPT-2 can."""
    streamconv.convert(LEARNED / "cs22", out, to="hf")
    names = {
        "blocks": "h",
        "norm_1": "ln_1",
        "norm_2": "ln_2",
        "norm_f": "ln_f",
        "Wqkv": "c_attn",
        "out_proj": "c_proj",
    }
    names |= {"ffn": "mlp", "up_proj": "c_fc", "down_proj": "c_proj"}
    state = {
        ".".join(names.get(p, p) for p in k.split(".")[1:]): t.t() if "blocks" in k else t
        for k, t in weights(out).items()
    }
    sizes = {"vocab_size": 101, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_inner": 64, "n_positions": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, activation_function="gelu")).eval()
    model.transformer.load_state_dict(state)
    expected = stored_logits(LEARNED / "cs22_logits.safetensors")
    assert expected.gap(model(torch.from_numpy(expected.ids)).logits.detach().numpy()) < 1e-4


@pytest.mark.parametrize(("old", "new"), [("cs20", "2.1"), ("cs21", "2.2")])
def test_upgrades_are_the_vendors(old, new, out):
    streamconv.convert(ALIBI / old, out, to=f"cerebras-{new}")
    vendors = DATA / f"mpt/alibi4_bf16_upgrades/{old}_to_{RELEASES[new]}"
    assert same_bits(by_h5py(out), by_h5py(vendors)) and params(out) == params(vendors)


def test_a_training_config_keeps_its_other_sections(tmp_path, out):
    document = {
        "model": params(ALIBI / "cs20")["model"] | {"use_bfloat16": True, "precision_opt_level": 1},
        "optimizer": {"eps": 1e-8},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(document))
    streamconv.convert(
        next((ALIBI / "cs20").glob("*.mdl")), out, to="cerebras-2.1", source_config=tmp_path / "run.yaml"
    )
    new = params(out)
    assert (new["model"]["fp16_type"], new["runconfig"], new["optimizer"]) == (
        "bfloat16",
        {"precision_opt_level": 1},
        {"eps": 1e-8},
    )


@pytest.mark.parametrize("path", sorted((DATA / "cstorch_save").iterdir()), ids=lambda path: path.name)
def test_both_file_versions_are_read_with_their_tied_tensors(path):
    tensors, others = hdf5.index(local.stat(str(path)), "model")
    with h5py.File(path) as file:
        matrix, small = (
            torch.from_numpy(file["model.a.weight"][()]).view(torch.bfloat16),
            torch.from_numpy(file["model.f32"][()]),
        )
    assert same_bits(
        {n: eager(t) for n, t in tensors.items()}, {"a.weight": matrix, "tied.weight": matrix, "f32": small}
    )
    assert others == ["global_step"]


@pytest.mark.parametrize("block", [0, 256])
def test_ragged_compressed_tiles_in_a_trainers_wrapper_and_any_order(block, tmp_path, out):
    source = vendor_copy(tmp_path / "cs", LEARNED)
    tensors = {name: tensor.round() for name, tensor in by_h5py(source).items()}  # so that they do shrink
    with h5py.File(next(source.glob("*.mdl")), "w") as file:
        file.attrs.update({"__version__": 0.4, "__spec__": "00"})
        file["optimizer.state.0.exp_avg"] = np.zeros(3)
        for name, tensor in sorted(tensors.items(), reverse=True):
            file.create_dataset(
                f"model.model.{name}", data=tensor.numpy(), chunks=(21, 13)[: tensor.ndim], **hdf5plugin.LZ4(block)
            )
    assert "optimizer" in streamconv.convert(source, out, to="hf").summary.notes[0]
    assert same_bits(weights(out), {name: tensor.round() for name, tensor in original(LEARNED).items()})


@pytest.mark.parametrize("heads", [1, 3, 6, 12, 24])
def test_slopes_for_any_head_count_are_those_of_transformers(heads, tmp_path, out):
    streamconv.convert(hf_copy(tmp_path / "hf", n_heads=heads), out, to="cerebras-2.2")
    slopes = by_h5py(out)["embedding_layer.position_embed_helper.slopes"]
    assert torch.allclose(slopes.flatten(), -build_mpt_alibi_tensor(heads, 2)[:, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("groups", [1, 2])
def test_fewer_key_heads_are_cut_at_the_right_rows(groups, tmp_path, out):
    source, name = shutil.copytree(MULTIQUERY / "hf", tmp_path / "hf"), "transformer.blocks.0.attn.Wqkv.weight"
    if groups == 2:  # twice as many heads of half the size: the same rows
        edit_config(source, n_heads=8, attn_config={"attn_type": "grouped_query_attention", "kv_n_heads": 2})
    streamconv.convert(source, out, to="cerebras-2.2")
    parts = [by_h5py(out)[f"transformer_decoder.layers.0.self_attn.proj_{part}_dense_layer.weight"] for part in "qkv"]
    assert [len(part) for part in parts] == [32, 8, 8] and torch.equal(torch.cat(parts), original(MULTIQUERY)[name])
    assert params(out)["model"].get("extra_attention_params") == ({"num_kv_groups": 2} if groups == 2 else None)
    (out / "config.json").unlink()
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert same_bits(weights(tmp_path / "back"), original(MULTIQUERY))
    assert config_of(tmp_path / "back")["attn_config"].get("kv_n_heads", 1) == groups


def test_a_headless_model_gets_a_tied_head_and_can_come_back_headless(tmp_path, out):
    streamconv.convert(ALIBI / "cs22", headless := tmp_path / "headless", to="hf", hf_class="MPTModel")
    assert not any(transformers.MptModel.from_pretrained(headless, output_loading_info=True)[1].values())
    assert "wte.weight" in weights(headless)
    streamconv.convert(headless, out, to="cerebras-2.2")
    assert same_bits(by_h5py(out), by_h5py(ALIBI / "cs22"))


def test_an_untied_head_goes_both_ways(tmp_path, out):
    streamconv.convert(ALIBI / "hf", source := tmp_path / "hf", to="hf")
    edit_config(source, tie_word_embeddings=False)
    edit_weights(source, lambda tensors: tensors.update({"lm_head.weight": tensors["transformer.wte.weight"] + 1}))
    streamconv.convert(source, out, to="cerebras-2.0")
    assert torch.equal(by_h5py(out)["lm_head.weight"], weights(source)["lm_head.weight"])
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert same_bits(weights(tmp_path / "back"), weights(source))


@pytest.mark.parametrize("name", ["lm_head.weight", "relative_pe_helper.slopes", "ln_f.weight", "ln_f.bias"])
def test_a_trained_head_slopes_or_bias_is_not_lost_in_silence(name, tmp_path, refused):
    streamconv.convert(ALIBI / "hf", source := tmp_path / "cs", to="cerebras-2.0")
    with h5py.File(source / "model.mdl", "r+") as file:
        file[f"model.{name}"][0] += 1
    assert f"{name} is not" in refused(source, "--to", "hf", status=1)


def test_defaults_that_the_two_libraries_disagree_on_come_from_the_tensors(tmp_path, out):
    source = shutil.copytree(ALIBI / "hf", tmp_path / "hf")
    edit_config(source, no_bias=..., attn_config=...)
    streamconv.convert(source, out, to="cerebras-2.2")
    assert params(out) == params(ALIBI / "cs22")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"layer_norm_epsilon": 1e-3}, {"layer_norm_epsilon": 1e-3}),
        ({"layer_norm_epsilon": ..., "norm_eps": 1e-3}, {"layer_norm_epsilon": 1e-3}),
        ({"expansion_ratio": 2.5}, {"filter_size": 120}),
        (
            {"norm_type": "low_precision_rmsnorm", "emb_pdrop": 0.25},
            {"norm_type": "rmsnorm", "embedding_dropout_rate": 0.25},
        ),
        ({"attention": {"softmax_scale": 1.0}}, {"attention_type": "dot_product"}),
    ],
)
def test_config_only_carries_each_setting(config, expected, tmp_path, out):
    streamconv.convert(hf_copy(tmp_path / "hf", **config) / "config.json", out, to="cerebras-2.2", config_only=True)
    assert sorted(path.name for path in out.iterdir()) == ["params.yaml", "streamconv.json"]
    assert {key: repr(params(out)["model"][key]) for key in expected} == {
        key: repr(value) for key, value in expected.items()
    }


def test_config_only_takes_the_defaults_of_the_vendors_converter(tmp_path, out):
    (source := tmp_path / "hf").mkdir()
    (source / "config.json").write_text('{"model_type": "mpt"}')
    streamconv.convert(source, out, to="cerebras-2.2", config_only=True)
    sizes = {"hidden_size": 2048, "num_heads": 16, "num_hidden_layers": 24, "filter_size": 8192}
    assert params(out)["model"] == params(LEARNED / "cs22")["model"] | sizes | {
        "max_position_embeddings": 2048,
        "vocab_size": 50368,
    }
    streamconv.convert(out / "params.yaml", tmp_path / "back", to="hf", config_only=True)
    assert {"d_model": 2048, "expansion_ratio": 4, "no_bias": False}.items() <= config_of(tmp_path / "back").items()


@pytest.mark.parametrize(
    "setting",
    [
        {"clip_qkv": 6},
        {"prefix_lm": True},
        {"sliding_window_size": 8},
        {"qk_ln": True},
        {"rope": True},
        {"alibi_bias_max": 16},
        {"softmax_scale": 0.5},
    ],
    ids=str,
)
def test_attention_that_cerebras_cannot_express_is_refused_by_name(setting, tmp_path, refused):
    assert next(iter(setting)) in refused(hf_copy(tmp_path / "hf", attention=setting), "--to", "cerebras-2.2")


@pytest.mark.parametrize(
    "setting",
    [
        {"logit_scale": 0.5},
        {"embedding_fraction": 0.5},
        {"ffn_config": {"ffn_type": "mptglu"}},
        {"learned_pos_emb": False},
    ],
    ids=str,
)
def test_other_settings_that_it_cannot_express_are_refused_by_name(setting, tmp_path, refused):
    assert next(iter(setting)) in refused(hf_copy(tmp_path / "hf", LEARNED, **setting), "--to", "cerebras-2.2")


@pytest.mark.parametrize(
    "setting",
    [
        *({"alibi_trainable_slopes": True}, {"pos_scaling_factor": 2.0}, {"scale_qk_dot_by_layer_idx": True}),
        *(
            {"norm_type": "layernorm"},
            {"use_projection_bias_in_attention": True},
            {"filter_size": 120},
            {"nonlinearity": "relu"},
        ),
        *(
            {"position_embedding_type": "rotary"},
            {"embeddings_scale": 10},
            {"norm_first": False},
            {"use_bias_in_output": True},
        ),
    ],
    ids=str,
)
def test_what_mpt_cannot_express_is_refused_by_name(setting, tmp_path, refused):
    assert next(iter(setting)) in refused(vendor_copy(tmp_path / "cs", **setting), "--to", "hf", "--config-only")


def test_an_unfinished_file_or_one_without_its_yaml_is_refused(tmp_path, refused):
    source = vendor_copy(tmp_path / "cs")
    with h5py.File(next(source.glob("*.mdl")), "r+") as file:
        del file.attrs["__spec__"]
    assert "did not finish" in refused(source, "--to", "hf")
    next(source.glob("*.yaml")).unlink()
    assert "--source-config" in refused(source, "--to", "hf")
