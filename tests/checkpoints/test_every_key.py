"""Each key of each family's config class, flipped: the output follows transformers, or the key is refused by name."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers

import streamconv
from streamconv.families import FAMILIES
from streamconv.model.ignoring import IgnoredSettings
from streamconv.model.settings import flattened
from tests.consumers.client import megatron_te_trainer
from tests.models import ALL_CONFIGS, Reference, build, contents, edit_config, logits_of, tiny

MODELS = {
    **{name: name for name in ("llama", "mistral", "mixtral", "qwen2", "qwen3", "opt", "gpt2", "mpt")},
    "qwen2_moe": "qwen2-moe",
    "qwen3_moe": "qwen3-moe",
    "deepseek_v3": "deepseek",
    "kimi_k2": "kimi",
}
# These say what the file is, and transformers writes them itself.
NOT_FLIPPED = {"model_type", "architectures", "transformers_version", "_name_or_path", "dtype"}
OTHER_VALUES = {
    "hidden_act": ["relu", "mish"],
    "activation_function": ["gelu", "silu", "mish"],
    "layer_types": [["full_attention", "sliding_attention"] * 2],
    "sliding_window": [3],
    "mlp_only_layers": [[2]],
    "pad_token_id": [3],
    "bos_token_id": [3],
    "eos_token_id": [3],
    "id2label": [{"0": "no", "1": "yes"}],
    "label2id": [{"no": 0, "yes": 1}],
    "problem_type": ["regression"],
    "summary_activation": ["tanh"],
    "summary_type": ["mean"],
    "init_device": ["meta"],
    "logit_scale": [0.5],
    "norm_type": ["rmsnorm"],
    "rope_parameters.rope_type": ["linear", "dynamic", "yarn"],
    "attn_config.attn_type": ["multiquery_attention"],
    "attn_config.attn_impl": ["flash"],
    "attn_config.clip_qkv": [0.5],
    "attn_config.softmax_scale": [0.1],
}
# What must change with a key, for transformers to build the model. An Ellipsis removes one that it derives.
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
GOES_WITH = {
    "num_hidden_layers": {"layer_types": ...},
    "use_sliding_window": {"layer_types": ..., "sliding_window": 3},
    "max_window_layers": SLIDING | {"layer_types": ...},
    "layer_types": SLIDING,
    "qk_rope_head_dim": {"head_dim": ..., "qk_head_dim": ...},
}
# Keys that are refused under another name. transformers' MPT ignores these, and so saves tensors that contradict them.
REFUSED_AS = {
    ("opt", "hidden_size"): "word_embed_proj_dim",
    ("mpt", "attn_config.attn_type"): "Wqkv",
    ("mpt", "attn_config.alibi"): "wpe",
    ("mpt", "expansion_ratio"): "up_proj",
    ("mpt", "no_bias"): "bias",
}
# transformers runs no model with another value of these. A partial rope works only under latent attention, and that
# needs a KV head for each head.
NEVER_BUILT = {"return_dict", "rope_parameters.partial_rotary_factor"}
NEVER_BUILT_WITH_LATENTS = {"return_dict", "num_key_value_heads"}
# Keys that transformers reads in a rope's section, and that its classes do not list.
YARN_KEYS = {
    "attention_factor": 1.5,
    "beta_fast": 2.0,
    "beta_slow": 0.1,
    "truncate": False,
    "partial_rotary_factor": 0.5,
}


def saved_config(family):
    """The tiny model's config with every key of its class."""
    config = transformers.AutoConfig.from_pretrained(tiny(MODELS[family]).path)
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    whole = json.loads(json.dumps(fields | config.to_dict(), default=str))
    if "attn_config" in whole:
        inherited = transformers.PretrainedConfig().to_dict()
        whole["attn_config"] = {key: value for key, value in whole["attn_config"].items() if key not in inherited}
    return whole, config.attribute_map


def other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 1, value // 2]
    assert isinstance(value, float), f"OTHER_VALUES needs an entry for {key}"
    return [value * 3 if value else 0.1]


def flips(family):
    """Each key, with the configs in which it has another value. A second name of a key takes the first's place."""
    config, second_names = saved_config(family)
    for key, value in flattened(config).items():
        section, _, name = key.rpartition(".")
        if key in NOT_FLIPPED or key in ("rope_parameters", "attn_config") or section in ("id2label", "label2id"):
            continue
        if key == "rope_parameters.rope_type":
            others = [{name: kind, "type": kind, "factor": 2.0} for kind in OTHER_VALUES[key] if kind != value]
            theta = {"rope_theta": config[section]["rope_theta"]}
            yield key, [config | {section: theta | other} for other in others]
        elif key != "rope_parameters.type":
            changes = [
                {section: config[section] | {name: v}} if section else {key: v} for v in other_values(key, value)
            ]
            more = GOES_WITH.get(key, {})
            if key == "num_attention_heads" and "kv_lora_rank" in config:
                more = {"num_key_value_heads": None}
            yield key, [{k: v for k, v in (config | more | change).items() if v is not ...} for change in changes]
    if config.get("rope_parameters"):
        yarn = config["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
        for name, value in YARN_KEYS.items():
            yield f"rope_parameters.{name}", [config | {"rope_parameters": yarn | {name: value}}]
    for second, first in second_names.items():
        without = {key: value for key, value in config.items() if key not in (first, second)}
        yield second, [without | {second: value} for value in other_values(first, config[first])]
    if family != "mpt":  # transformers' class for it does not run so
        yield "is_causal", [config | {"is_causal": False}]


def saved_model(config, name, folder):
    """Saves the model of this config, with the tiny model's weights where they fit. None if transformers has none."""
    kind, usual = ALL_CONFIGS[name][0], build(name).state_dict()
    ids = tiny(name).ids % 50
    try:
        settings = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **settings, attn_implementation="eager")
        )
        generator = torch.Generator().manual_seed(0)
        for key, tensor in model.state_dict().items():
            if key in usual and usual[key].shape == tensor.shape:
                tensor.copy_(usual[key])
            else:
                tensor.normal_(0.5 if tensor.ndim == 1 else 0.0, 0.2, generator=generator)
        model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return Reference(folder, config, ids, logits_of(folder, ids))
    except Exception:
        return None


def converted(family, model, folder):
    edit_config(model.path, model_type=family)
    to = "cerebras-2.2" if family == "mpt" else "megatron-dist"
    streamconv.convert(model.path, folder, to=to)
    for name in "config.json", "generation_config.json":
        (folder / name).unlink(missing_ok=True)
    return folder


def logits_of_output(family, folder, ids):
    """Cerebras has no model that runs here, so its YAML alone must bring the model back to transformers."""
    if family != "mpt":
        return megatron_te_trainer().logits(folder, ids, 1)
    streamconv.convert(folder, back := folder.with_suffix(".back"), to="hf")
    return logits_of(back, ids)


def test_every_family_is_walked():
    assert MODELS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("family", MODELS)
def test_every_key_of_the_config_class_is_in_a_class(family):
    config, second_names = saved_config(family)
    config |= {second: config[first] for second, first in second_names.items()}
    dialect = FAMILIES[family].dialect
    config |= {key: "set" for key, value in config.items() if value is None and key not in dialect.keys}
    assert dialect.account_for(config, "the config", IgnoredSettings()).unknown == {}


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_a_flipped_key_is_followed_or_refused_by_name(family, tmp_path):
    name, dialect = MODELS[family], FAMILIES[family].dialect
    usual = saved_model(saved_config(family)[0], name, tmp_path / "usual")
    usual_output = contents(converted(family, usual, tmp_path / "usual-out"))
    inert = {*dialect.inert} - {*dialect.only, *(key for field in dialect.settings for key in dialect.keys_of(field))}
    wrong, never_built = {}, set()
    for key, configs in flips(family):
        models = [saved_model(config, name, tmp_path / f"{key}-{n}") for n, config in enumerate(configs)]
        models = [model for model in models if model]
        if not models:
            never_built.add(key)
        for model in models if key in OTHER_VALUES else models[:1]:
            is_idle = model.logits.shape == usual.logits.shape and usual.gap(model.logits) < 1e-5
            if key in inert and not is_idle:
                wrong[key] = "it is listed as inert, and changes the logits"
            try:
                output = converted(family, model, model.path.with_name(f"{model.path.name}-out"))
            except streamconv.RefusedError as error:
                word = "rope" if key.startswith("rope") else key.rpartition(".")[2]
                if REFUSED_AS.get((family, key), word) not in str(error):
                    wrong[key] = f"it is refused as: {error}"
                elif " --" not in str(error):
                    wrong[key] = f"its refusal names no flag: {error}"
                continue
            if is_idle and contents(output) == usual_output:
                continue
            if (gap := model.gap(logits_of_output(family, output, model.ids))) > 1e-3:
                wrong[key] = f"the logits differ by {gap:.3g}"
    assert not wrong, json.dumps(wrong, indent=1)
    assert never_built <= (NEVER_BUILT_WITH_LATENTS if "kv_lora_rank" in usual.config else NEVER_BUILT)
