"""Each key of each family's config class, flipped: the output follows transformers, or the key is refused by name."""

import copy
import dataclasses
import functools
import itertools
import json

import pytest
import torch
import transformers

import streamconv
from streamconv.checkpoints.hf.overrides import overridden
from streamconv.families import FAMILIES
from streamconv.model.ignoring import IgnoredSettings
from streamconv.model.settings import flattened
from tests.checkpoints.test_families import ENTRIES
from tests.consumers.client import ConsumerError, megatron_bridge, megatron_te_trainer
from tests.models import (
    ALL_CONFIGS,
    GEMMA4_AUDIO,
    Reference,
    auto_class,
    build,
    contents,
    edit_config,
    logits_of,
    table_of_experts,
    tiny,
)

MODELS = {family: entry.models[0].name for family, entry in ENTRIES.items()}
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
    "mlp_layer_types": [["dense", "sparse", "dense", "sparse"]],
    "indexer_types": [["full", "full", "shared", "shared"], ["full", "shared", "shared", "full"]],
    "no_rope_layers": [[0, 1, 1, 0]],
    "mtp_layers_block_type": [["full_attention", "mlp"]],
    "mlp_hidden_act": ["gelu", "mish"],
    "mamba_hidden_act": ["relu"],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "time_step_limit": [[0.0, 0.1]],
    "moe_latent_size": [12],
    "topk_method": ["group_limited_greedy"],
    "clip_qkv": [0.5],
    "scoring_func": ["sigmoid", "relu"],
    "rope_parameters.mrope_section": [[2, 3, 3], [1, 2, 1]],
    "deepstack_visual_indexes": [[2]],
    "hidden_activation": ["silu", "mish"],
    "final_logit_softcapping": [2.0],
    "attn_logit_softcapping": [0.5],
    "use_bidirectional_attention": [True, "all", "vision", None],
    "per_layer_config": [{n: {"head_dim": 12, "num_key_value_heads": 4} for n in "13"}],
    "audio_config": [GEMMA4_AUDIO],
}
# Those of a family whose layers are of other kinds than the usual two.
LAYER_TYPES = {
    "linear_attention": [["linear_attention"] * 3 + ["full_attention"], ["full_attention", "linear_attention"] * 2],
    "indexed_attention": [["full_attention"] * 4],
    "compressed_sparse_attention": [["heavily_compressed_attention", "sliding_attention"] * 2],
    "hash_moe": [["hash_moe"] * 4, ["moe"] * 4, ["moe", "hash_moe"] * 2],
}
# What must change with a key, for transformers to build the model. An Ellipsis removes one that it derives.
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
GOES_WITH = {
    "num_hidden_layers": dict.fromkeys(("layer_types", "mlp_layer_types", "indexer_types", "no_rope_layers"), ...)
    | {"per_layer_config": ...},
    "use_sliding_window": {"layer_types": ..., "sliding_window": 3},
    "max_window_layers": SLIDING | {"layer_types": ...},
    "layer_types": SLIDING | {"per_layer_config": ...},
    "enable_moe_block": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "head_dim": {"rotary_dim": ...},
    "qk_rope_head_dim": {"head_dim": ..., "qk_head_dim": ...},
}
SECTIONS = ("text_config", "vision_config")
TWICE = ("partial_rotary_factor",)
OF_ANY_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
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
NEVER_BUILT = {"return_dict", "vision_config.rope_parameters.rope_type", "rope_parameters.partial_rotary_factor"}
NEVER_BUILT_WITH_LATENTS = {"return_dict", "num_key_value_heads"}
# Keys that transformers reads in a rope's section, and that its classes do not list.
YARN_KEYS = {
    "attention_factor": 1.5,
    "beta_fast": 2.0,
    "beta_slow": 0.1,
    "truncate": False,
    "partial_rotary_factor": 0.5,
}
NEVER_BUILT_IN = {
    "gemma4": {f"vision_config.rope_parameters.{key}" for key in YARN_KEYS},  # its tower has one kind of rope
    "deepseek_v32": {"layer_types", "rope_parameters.partial_rotary_factor"},
    "glm_moe_dsa": {"layer_types"},
    "phi3": {
        f"rope_parameters.{key}" for key in ("attention_factor", "beta_fast", "beta_slow", "truncate", "rope_type")
    },
}


def whole_config(config):
    own = vars(config)  # getattr refuses a key that differs between layers
    fields = {f.name: own[f.name] if f.name in own else getattr(config, f.name) for f in dataclasses.fields(config)}
    whole = json.loads(json.dumps(fields | config.to_dict(), default=str))
    return whole | {name: whole_config(getattr(config, name)) for name in SECTIONS if getattr(config, name, None)}


def saved_config(family):
    """The tiny model's config with every key of its class, and the second names of keys."""
    config = transformers.AutoConfig.from_pretrained(tiny(MODELS[family]).path)
    whole = whole_config(config)
    if "attn_config" in whole:
        inherited = transformers.PretrainedConfig().to_dict()
        whole["attn_config"] = {key: value for key, value in whole["attn_config"].items() if key not in inherited}
    second_names = dict(config.attribute_map)
    for name in (name for name in SECTIONS if whole.get(name)):
        second_names |= {f"{name}.{a}": f"{name}.{b}" for a, b in getattr(config, name).attribute_map.items()}
    return whole, second_names


def other_values(key, value):
    if key in ("layers_block_type", "layer_types") and "mlp" in (value or ()):  # Nemotron's single blocks
        return [value[::-1]]
    if key.endswith("layer_types") and (kinds := [kind for kind in value or () if kind in LAYER_TYPES]):
        return LAYER_TYPES[kinds[0]]
    if key == "layer_types" and value and len(value) == 6:
        return [["full_attention", "sliding_attention"] * 3]
    if key in ("num_experts", "top_k_experts", "moe_intermediate_size") and value is None:
        return [2]
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 1, value // 2]
    assert isinstance(value, float), f"OTHER_VALUES needs an entry for {key}"
    return [value * 3 if value else 0.1, value / 2]


def flips(family):
    """Each key, with the configs in which it has another value."""
    config, second_names = saved_config(family)
    yield from flips_in(config, {second: first for second, first in second_names.items() if "." not in second})
    for name in (name for name in SECTIONS if config.get(name)):
        within = {a.partition(".")[2]: b.partition(".")[2] for a, b in second_names.items() if a.startswith(name)}
        for key, sections in flips_in(config[name], within):
            yield f"{name}.{key}", [config | {name: section} for section in sections]
    if family != "mpt":  # transformers' class for it does not run so
        holder = config.get("text_config", config)
        acausal = holder | {"is_causal": False}
        yield "is_causal", [config | {"text_config": acausal} if "text_config" in config else acausal]


def flips_in(config, second_names):
    """The same for one config or section. A second name of a key takes the first's place."""
    for key, value in flattened(config).items():
        section, _, name = key.rpartition(".")
        if section in ("per_layer_config", "audio_config"):  # they are flipped whole
            continue
        is_whole = key in ("rope_parameters", "attn_config", "compress_rates", *SECTIONS)
        if key in NOT_FLIPPED or is_whole or section in ("id2label", "label2id", *SECTIONS):
            continue
        if section == "rope_parameters" and isinstance(value, dict):  # the rope of one kind of layer
            for inner, ropes in flips_of_rope(value):
                yield f"{key}.{inner}", [config | {section: config[section] | {name: rope}} for rope in ropes]
        elif key == "rope_parameters.rope_type":
            others = [{name: kind, "type": kind, "factor": 2.0} for kind in OTHER_VALUES[key] if kind != value]
            kept = {k: v for k, v in config[section].items() if k in OF_ANY_ROPE}
            yield key, [config | {section: kept | other} for other in others]
        elif key != "rope_parameters.type":
            changes = [
                {section: config[section] | {name: v}} if section else {key: v} for v in other_values(key, value)
            ]
            more = {k: v for k, v in GOES_WITH.get(key, {}).items() if k in config or "sliding_window" in config}
            if key == "qk_rope_head_dim" and "compress_rates" in config:  # there it counts only without these
                more = dict.fromkeys(("rope_parameters", "partial_rotary_factor"), ...)
            if key == "layer_types" and "query_pre_attn_scalar" in config:  # Gemma 3's images must fit in its window
                del more["sliding_window"]
            if key == "num_attention_heads" and "kv_lora_rank" in config:
                changes = [change | {"num_key_value_heads": change[key]} for change in changes]
            if key in TWICE or name in TWICE:  # transformers 5 keeps it in the section too
                changes = [with_both(config, name, (change.get(section) or change)[name]) for change in changes]
            yield key, [{k: v for k, v in (config | more | change).items() if v is not ...} for change in changes]
    if config.get("rope_parameters") and "num_key_value_heads" in config:
        yarn = config["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
        for name, value in YARN_KEYS.items():
            yield f"rope_parameters.{name}", [config | {"rope_parameters": yarn | {name: value}}]
    for second, first in second_names.items():
        if first in config:
            without = {key: value for key, value in config.items() if key not in (first, second)}
            yield second, [without | {second: value} for value in other_values(first, config[first])]


def flips_of_rope(rope):
    linear = rope | {"rope_type": "linear", "type": "linear", "factor": 2.0}
    yield "rope_type", [linear, linear | {"partial_rotary_factor": 1.0}]  # Gemma 4 runs it only on whole heads
    for key, value in (rope | (YARN_KEYS if rope["rope_type"] == "yarn" else {})).items():
        if key not in ("rope_type", "type"):
            values = other_values(key, value) if rope.get(key) == value else [value]
            yield key, [rope | {key: other} for other in values]


def with_both(config, name, value):
    return {"rope_parameters": config["rope_parameters"] | {name: value}} | ({name: value} if name in config else {})


@functools.lru_cache(1)
def usual_weights(name):
    return build(name).state_dict()


def saved_model(config, name, folder):
    """Saves the model of this config, with the tiny model's weights where they fit. None if transformers has none."""
    kind, usual = ALL_CONFIGS[name][0], usual_weights(name)
    ids = tiny(name).ids % 50
    try:
        settings = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
        built = transformers.AutoConfig.for_model(kind, **settings, attn_implementation="eager")
        model = auto_class(built).from_config(built)
        generator = torch.Generator().manual_seed(0)
        for key, tensor in model.state_dict().items():
            if key in usual and usual[key].shape == tensor.shape and not key.endswith("tid2eid"):
                tensor.copy_(usual[key])
            elif key.endswith("tid2eid"):
                tensor.copy_(table_of_experts(tensor.shape, built.n_routed_experts))
            else:
                tensor.normal_(0.5 if tensor.ndim == 1 else 0.0, 0.2, generator=generator)
        model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return Reference(folder, config, ids, logits_of(folder, ids))
    except Exception:
        return None


def format_for(family):
    return next(to for to in ("megatron-dist", "megatron-bridge", "cerebras-2.2") if FAMILIES[family].is_proved_in(to))


def converted(family, model, folder):
    edit_config(model.path, model_type=family)
    streamconv.convert(model.path, folder, to=format_for(family))
    for name in "config.json", "generation_config.json":
        (folder / name).unlink(missing_ok=True)
    return folder


def contents_without_path(output, model):
    """Bridge's run config names the source."""
    return {name: data.replace(bytes(model.path), b"") for name, data in contents(output).items()}


def logits_of_output(family, folder, ids):
    """Cerebras has no model that runs here, so its YAML alone must bring the model back to transformers."""
    if format_for(family) == "megatron-bridge":
        return megatron_bridge().logits(folder / "iter_0000000", ids, 1)
    if format_for(family) == "megatron-dist":
        return megatron_te_trainer().logits(folder, ids, 1)
    streamconv.convert(folder, back := folder.with_suffix(".back"), to="hf")
    return logits_of(back, ids)


def test_every_family_is_walked():
    assert MODELS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("family", MODELS)
def test_every_key_of_the_config_class_is_in_a_class(family):
    config, second_names = saved_config(family)
    flat, dialect = flattened(config), FAMILIES[family].dialect
    seconds = {second: flat[first] for second, first in second_names.items() if first in flat}
    config = overridden(config, seconds | {k: "set" for k, v in flat.items() if v is None and k not in dialect.keys})
    assert dialect.account_for(config, "the config", IgnoredSettings()).unknown == {}


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in MODELS if family != "kimi_k25"])  # only `hf` takes it whole
def test_a_flipped_key_is_followed_or_refused_by_name(family, tmp_path):
    name, dialect = MODELS[family], FAMILIES[family].dialect
    usual = saved_model(saved_config(family)[0], name, tmp_path / "usual")
    usual_output = contents_without_path(converted(family, usual, tmp_path / "usual-out"), usual)
    inert = {*dialect.inert} - {*dialect.only, *(key for field in dialect.settings for key in dialect.keys_of(field))}
    wrong, never_built = {}, set()
    for key, configs in flips(family):
        built = filter(None, (saved_model(config, name, tmp_path / f"{key}-{n}") for n, config in enumerate(configs)))
        models = list(built if key.removeprefix("text_config.") in OTHER_VALUES else itertools.islice(built, 1))
        if not models:
            never_built.add(key)
        for model in models:
            is_idle = model.logits.shape == usual.logits.shape and usual.gap(model.logits) < 1e-5
            if key in inert and not is_idle:
                wrong[key] = "it is listed as inert, and changes the logits"
            try:
                output = converted(family, model, model.path.with_name(f"{model.path.name}-out"))
            except streamconv.RefusedError as error:
                word = "rope" if "rope_parameters" in key or "rotary" in key else key.rpartition(".")[2]
                if REFUSED_AS.get((family, key), word) not in str(error):
                    wrong[key] = f"it is refused as: {error}"
                elif " --" not in str(error):
                    wrong[key] = f"its refusal names no flag: {error}"
                continue
            if is_idle and contents_without_path(output, model) == usual_output:
                continue
            try:
                if (gap := model.gap(logits_of_output(family, output, model.ids))) > 1e-3:
                    wrong[key] = f"the logits differ by {gap:.3g}"
            except ConsumerError as error:
                wrong[key] = f"the consumer fails: {str(error).strip().splitlines()[-1]}"
    expected = NEVER_BUILT_WITH_LATENTS if "kv_lora_rank" in usual.config else NEVER_BUILT
    unbuilt = {key for key in never_built if key.removeprefix("text_config.") not in expected}
    wrong |= dict.fromkeys(unbuilt - NEVER_BUILT_IN.get(family, set()), "transformers builds no model")
    assert not wrong, json.dumps(wrong, indent=1)
