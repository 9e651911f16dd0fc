"""The multi-token prediction layers of the newer families, which transformers does not build."""

import copy

import pytest
import torch
import transformers

import streamconv
from tests.consumers.client import megatron_bridge, megatron_te_trainer
from tests.eager import same_bits
from tests.models import config_of, edit_weights, label, logits_of, tiny, weights, world
from tests.sources import save_tokenizer

QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK = tuple(f"model.layers.4.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
NEMOTRON = ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm")
COUNT = {"num_nextn_predict_layers": 1}
# For each model: its config's keys; the prefixes of the layers to copy, and of the copies; and the layer's own modules.
LAYERS = {
    "qwen3-next": ({}, {"model.layers.3.": "mtp.layers.0."}, QWEN),
    "qwen3.5-moe": ({"mtp_num_hidden_layers": 1}, {"model.layers.3.": "mtp.layers.0."}, QWEN),
    "glm4": (COUNT, {"model.layers.3.": "model.layers.4."}, DEEPSEEK),
    "glm5-shared": (COUNT, {"model.layers.2.": "model.layers.4."}, DEEPSEEK),
    "nemotron-latent": (
        COUNT,
        {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.3.": "mtp.layers.1."},
        NEMOTRON,
    ),
}


def with_prediction(name, folder):
    keys, prefixes, own = LAYERS[name]
    generator = torch.Generator().manual_seed(1)

    def add(tensors):
        for old, new in prefixes.items():
            tensors |= {
                new + key.removeprefix(old): 0.9 * t.flip(-1) for key, t in tensors.items() if key.startswith(old)
            }
        for module, shape in zip(own, [(40,), (40,), (40, 80), (40,)], strict=True):
            tensors[f"{module}.weight"] = torch.rand(shape, generator=generator) - (0.5 if len(shape) > 1 else 0)
        if own is DEEPSEEK:
            tensors["model.layers.4.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors["model.layers.4.shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    edit_weights(tiny(name).copy(folder, **keys), add)
    return folder


@torch.no_grad()
def predicted_in_transformers(name, source, scratch):
    """Each token's hidden state is joined to the next token's embedding, and goes through a model of one layer."""
    _, prefixes, own = LAYERS[name]
    embedding_norm, hidden_norm, join, last_norm = (weights(source)[f"{module}.weight"] for module in own)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name).path, attn_implementation="eager")

    def normalised(values, weight):
        norm = copy.deepcopy(model.model.norm)
        norm.weight.copy_(weight)
        return norm(values)

    ids = torch.from_numpy(tiny(name).ids)
    hidden, following = model.model(ids).last_hidden_state[:, :-1], model.model.embed_tokens(ids[:, 1:])
    joined = torch.cat([normalised(following, embedding_norm), normalised(hidden, hidden_norm)], -1) @ join.T

    (prefix,) = prefixes.values()
    kinds = {"layer_types": ["full_attention"]} if own is QWEN else {"first_k_dense_replace": 0}
    layer = {f"model.layers.0.{k.removeprefix(prefix)}": t for k, t in weights(source).items() if k.startswith(prefix)}
    layer |= {"model.norm.weight": last_norm}
    edit_weights(tiny(name).copy(scratch, num_hidden_layers=1, **kinds), lambda tensors: tensors | layer)
    alone = transformers.AutoModelForCausalLM.from_pretrained(scratch, attn_implementation="eager")
    return alone.model(inputs_embeds=joined).last_hidden_state.numpy()


@pytest.mark.parametrize(
    ("name", "layer_keys"), [("qwen3-next", "separate"), ("qwen3.5-moe", "hybrid"), ("glm4", "separate")]
)
def test_megatrons_prediction_equals_one_made_of_the_modules_of_transformers(name, layer_keys, tmp_path, out):
    source = with_prediction(name, tmp_path / "source")
    streamconv.convert(source, out, to="megatron-dist", layer_keys=layer_keys)
    found = megatron_te_trainer().predicted(out, tiny(name).ids)[:, :-1]
    assert abs(found - predicted_in_transformers(name, source, tmp_path / "alone")).max() < 1e-3


def test_that_comparison_shows_swapped_norms(tmp_path, out):
    source = with_prediction("qwen3-next", tmp_path / "source")
    expected = predicted_in_transformers("qwen3-next", source, tmp_path / "alone")
    first, second = (f"{module}.weight" for module in QWEN[:2])
    edit_weights(source, lambda tensors: tensors | {first: tensors[second], second: tensors[first]})
    streamconv.convert(source, out, to="megatron-dist")
    assert abs(megatron_te_trainer().predicted(out, tiny("qwen3-next").ids)[:, :-1] - expected).max() > 1e-2


@pytest.mark.parametrize(
    "options", [{"to": "megatron", "tp": 2, "pp": 2}, {"to": "megatron-dist", "layer_keys": "hybrid"}], ids=label
)
@pytest.mark.parametrize("name", LAYERS)
def test_megatron_loads_all_of_the_layer_and_it_comes_back(name, options, tmp_path, out):
    source = with_prediction(name, tmp_path / "source")
    streamconv.convert(source, tmp_path / "run", **options)
    assert tiny(name).gap(megatron_te_trainer().logits(tmp_path / "run", tiny(name).ids, world(options))) < 1e-3
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert same_bits(weights(out), weights(source))


@pytest.mark.parametrize("name", ["qwen3.5-moe", "glm4", "nemotron-latent"])
def test_bridges_own_import_of_the_layer_is_ours(name, tmp_path, out):
    source = save_tokenizer(with_prediction(name, tmp_path / "source"))
    megatron_bridge().import_ckpt(source, tmp_path / "theirs")
    streamconv.convert(source, out, to="megatron-bridge")
    assert streamconv.diff(tmp_path / "theirs", out, atol=1e-6).same
    assert tiny(name).gap(megatron_bridge().logits(out / "iter_0000000", tiny(name).ids, 1)) < 1e-3


@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-latent"])
def test_drop_leaves_the_layer_out_and_the_config_says_so(name, tmp_path, out):
    streamconv.convert(with_prediction(name, tmp_path / "source"), out, to="megatron", drop=["mtp.*"])
    assert [config_of(out)[key] for key in LAYERS[name][0]] == [0]
    assert "mtp" not in (out / "megatron_flags.sh").read_text().replace("--mtp-num-layers 0", "")


def test_the_layers_experts_may_be_fused_where_the_others_are_not(tmp_path, out):
    source = with_prediction("qwen3.5-moe", tmp_path / "source")

    def fuse(tensors):
        parts = {
            p: torch.stack([tensors.pop(f"mtp.layers.0.mlp.experts.{n}.{p}_proj.weight") for n in range(4)])
            for p in ("gate", "up", "down")
        }
        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.cat([parts["gate"], parts["up"]], 1)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = parts["down"]

    expected = {name: tensor.clone() for name, tensor in weights(source).items()}
    edit_weights(source, fuse)
    streamconv.convert(source, tmp_path / "run", to="megatron")
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert same_bits(weights(out), expected)


@pytest.mark.parametrize("layer_keys", ["separate", "hybrid"])
def test_a_save_without_args_may_lack_the_layer_that_its_config_announces(layer_keys, tmp_path, out):
    streamconv.convert(tiny("qwen3.5-moe").path, tmp_path / "run", to="megatron-dist", layer_keys=layer_keys)
    torch.save({}, tmp_path / "run/release/common.pt")
    streamconv.convert(tmp_path / "run", out, to="hf", hf_config=with_prediction("qwen3.5-moe", tmp_path / "base"))
    assert config_of(out)["mtp_num_hidden_layers"] == 0
    assert tiny("qwen3.5-moe").gap(logits_of(out, tiny("qwen3.5-moe").ids)) < 1e-5


@pytest.mark.parametrize("to", ["megatron", "megatron-bridge"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-latent", "glm4"])
def test_drop_leaves_the_layer_out_of_a_run_too(name, to, tmp_path, out):
    streamconv.convert(with_prediction(name, tmp_path / "source"), tmp_path / "run", to=to)
    streamconv.convert(tmp_path / "run", tmp_path / "without", to=to, drop=["*mtp.*"])
    streamconv.convert(tmp_path / "without", out, to="hf")
    assert same_bits(weights(out), weights(tiny(name).path))
    assert [config_of(out)[key] for key in LAYERS[name][0]] == [0]


def test_gpt_model_has_no_stage_for_a_sparse_prediction_layer_alone(refused, tmp_path):
    source = with_prediction("glm5-shared", tmp_path / "source")
    assert "--layer-keys hybrid" in refused(source, "--to", "megatron-dist", "--pp-layout", "Etttt|mL")
