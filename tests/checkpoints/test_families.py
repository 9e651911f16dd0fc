"""Every family: its logits in real Megatron, its way back from each format, and its defaults.

A new family needs one entry in ENTRIES. flash-attn, Cerebras and megatron-legacy meet their consumers in files of their
own.
"""

import copy
from dataclasses import dataclass, field

import pytest
import transformers
from huggingface_hub.errors import StrictDataclassError

import streamconv
from streamconv.families import FAMILIES
from tests.consumers.client import MEGATRON_VERSIONS, megatron_core, megatron_te_trainer, megatron_trainer
from tests.eager import same_bits
from tests.models import ALL_CONFIGS, config_of, edit_config, label, logits_of, tiny, weights, world

TOLERANCE = 1e-3
MEGATRON_FORMATS = ("megatron", "megatron-dist")


@dataclass(frozen=True)
class Tiny:
    """A model of tests/models.py."""

    name: str
    layouts: tuple[dict, ...] = ()  # for Megatron, which takes no model that has none
    core_versions: tuple[str, ...] = MEGATRON_VERSIONS  # those that can build it without the flags file
    impls: tuple[str, ...] = ("te", "local")


@dataclass(frozen=True)
class Entry:
    models: list[Tiny]
    transformers_type: str = ""  # if transformers knows the family by another model_type
    other_defaults: dict[str, str] = field(default_factory=dict)  # fields that differ from transformers', and why
    padding_rows: dict[str, int] = field(default_factory=dict)  # first rows of tensors that Megatron Core leaves out


ONE_LAYOUT = ({"tp": 2, "pp": 2},)
DENSE = ({"tp": 2, "pp": 2, "vpp": 2}, {"tp": 4}, {"pp": 3, "first_stage_layers": 1, "last_stage_layers": 1})
SPARSE = (
    {"tp": 2, "pp": 2, "ep": 2},
    {"tp": 2, "etp": 1, "ep": 4},
    {"pp": 2, "vpp": 2, "ep": 2},
    {"pp": 2, "last_stage_layers": 1},
)
LATENT = ({"tp": 2, "pp": 2, "ep": 2}, {"pp": 2, "vpp": 2})
HYBRID = {"layer_keys": "hybrid"}
RECURRENT = ({"tp": 2, "pp": 2, "vpp": 2}, {"tp": 4, "pp": 2, **HYBRID}, {"tp": 4})
RECURRENT_SPARSE = ({"tp": 2, "pp": 2, "ep": 2}, {"tp": 2, "pp": 2, "ep": 2, **HYBRID})
BY_TENSORS = "llm-foundry and transformers have opposite defaults, so a checkpoint's tensors decide"


def newer(name, layouts, impls=("te",)):
    return Tiny(name, layouts, core_versions=(), impls=impls)


BOTH = ("te", "local")
ENTRIES = {
    "glm4_moe": Entry([newer("glm4", RECURRENT_SPARSE, BOTH)]),
    "glm4_moe_lite": Entry([newer("glm4-lite", LATENT[:1], BOTH)]),
    "qwen3_next": Entry([newer("qwen3-next", RECURRENT_SPARSE)]),
    "qwen3_5_text": Entry([newer("qwen3.5", RECURRENT)]),
    "qwen3_5_moe_text": Entry([newer("qwen3.5-moe", RECURRENT_SPARSE)]),
    "gpt_oss": Entry([newer("gpt-oss", RECURRENT_SPARSE, BOTH)]),
    "deepseek_v32": Entry([newer("deepseek-v3.2", RECURRENT_SPARSE)]),
    "glm_moe_dsa": Entry([newer("glm5", LATENT[:1]), newer("glm5-shared", RECURRENT_SPARSE)]),
    "nemotron_h": Entry(
        [
            newer("nemotron", ({"tp": 2, "pp": 2, "ep": 2}, {"tp": 4, "pp": 3, "vpp": 2})),
            newer("nemotron-latent", SPARSE[:1]),
        ]
    ),
    "deepseek_v4": Entry([newer("deepseek-v4", ({"pp": 2, "ep": 2, **HYBRID}, {"pp": 2, "vpp": 2, **HYBRID}))]),
    "minimax_m2": Entry([Tiny("minimax")]),
    "qwen3_5": Entry([Tiny("qwen3.5-vl")]),
    "qwen3_5_moe": Entry([Tiny("qwen3.5-vl-moe")]),
    "qwen3_vl": Entry([Tiny("qwen3-vl")]),
    "qwen3_vl_moe": Entry([Tiny("qwen3-vl-moe")]),
    "olmoe": Entry([Tiny("olmoe")]),
    "gemma3_text": Entry([Tiny("gemma3")]),
    "gemma4_text": Entry([Tiny("gemma4"), Tiny("gemma4-moe"), Tiny("gemma4-small")]),
    "gemma3": Entry([Tiny("gemma3-vl")]),
    "gemma4": Entry([Tiny("gemma4-vl-moe"), Tiny("gemma4-vl-small")]),
    "kimi_k25": Entry([Tiny("kimi-vl")]),
    "phi3": Entry([newer("phi3", ONE_LAYOUT, BOTH)]),
    "smollm3": Entry([newer("smollm3", (*ONE_LAYOUT, {"pp": 2, **HYBRID}), BOTH)]),
    "seed_oss": Entry([newer("seed-oss", ONE_LAYOUT, BOTH)]),
    "ministral": Entry([newer("ministral", ONE_LAYOUT, BOTH)]),
    "deepseek_v2": Entry([newer("deepseek-v2", LATENT[:1], BOTH), newer("deepseek-v2-lite", LATENT[:1], BOTH)]),
    "llama": Entry([Tiny("llama", DENSE), Tiny("llama3", ONE_LAYOUT), Tiny("llama-biased", ONE_LAYOUT)]),
    "mistral": Entry([Tiny("mistral", DENSE)]),
    "mixtral": Entry([Tiny("mixtral", SPARSE)]),
    "qwen2": Entry([Tiny("qwen2", DENSE)]),
    "qwen2_moe": Entry([Tiny("qwen2-moe", SPARSE)]),
    "qwen3": Entry([Tiny("qwen3", DENSE), Tiny("qwen3-yarn", ({"tp": 2},), core_versions=())]),
    "qwen3_moe": Entry([Tiny("qwen3-moe", SPARSE)]),
    # Without a query LoRA, 0.21 builds the model only through the launcher.
    "deepseek_v3": Entry([Tiny("deepseek", LATENT), Tiny("moonlight", LATENT, core_versions=("0.16.1",))]),
    "kimi_k2": Entry([Tiny("kimi", LATENT)], transformers_type="deepseek_v3"),
    "opt": Entry(
        [Tiny("opt", DENSE), Tiny("galactica", ONE_LAYOUT), Tiny("opt-350m")],
        padding_rows={"model.decoder.embed_positions.weight": 2},
    ),
    "gpt2": Entry([Tiny("gpt2", DENSE)]),
    "mpt": Entry(
        [Tiny("mpt")],
        other_defaults=dict.fromkeys(("positions", "norm", "qkv_bias", "out_bias", "mlp_bias"), BY_TENSORS),
    ),
}


def formats_of(family):
    return [found for found in streamconv.formats() if found.writer and {family, "any"} & set(found.families)]


def case(family, model, to, options, is_slow=False):
    marks = [pytest.mark.slow] if is_slow else []
    return pytest.param(family, model, to, options, marks=marks, id=f"{family}-{model.name}-{to}-{label(options)}")


def megatron_cases(options_for):
    """`options_for(model)` lists the options to convert a model with. Each is tried in each of Megatron's formats."""
    return [
        case(family, model, found.name, options)
        for family, entry in ENTRIES.items()
        for found in formats_of(family)
        if found.name in MEGATRON_FORMATS
        for model in entry.models
        for options in options_for(model)
    ]


def source_of(family, model, folder):
    return tiny(model.name).copy(folder / "source", model_type=family)


def transformers_type(family):
    return ENTRIES[family].transformers_type or family


def test_every_family_has_an_entry_with_models_of_its_own():
    assert ENTRIES.keys() == FAMILIES.keys()
    for family, entry in ENTRIES.items():
        assert {ALL_CONFIGS[model.name][0] for model in entry.models} == {transformers_type(family)}


def test_the_families_with_layouts_are_those_that_megatron_takes():
    with_layouts = {family for family, entry in ENTRIES.items() if any(model.layouts for model in entry.models)}
    for to in MEGATRON_FORMATS:
        assert with_layouts == {family for family in FAMILIES if to in [found.name for found in formats_of(family)]}


def layouts_for_core(model):
    return model.layouts if model.core_versions else ()


@pytest.mark.parametrize(("family", "model", "to", "layout"), megatron_cases(layouts_for_core))
def test_megatron_core_built_from_the_config_alone_matches_transformers(family, model, to, layout, tmp_path, out):
    """This check owes nothing to the flags file. torch_dist must load at any layout and into either kind of layers."""
    options = {"megatron_impl": "local", **layout} if to == "megatron" else {}
    streamconv.convert(source_of(family, model, tmp_path), out, to=to, **options)
    expected = tiny(model.name)
    for version in model.core_versions:
        assert expected.gap(megatron_core(version).logits(expected.config, out, expected.ids, **layout)) < TOLERANCE


def layouts_for_transformer_engine(model):
    """Experts are grouped by default, so the first layout that spreads them is tried with sequential ones too."""
    sequential = [layout | {"experts": "sequential"} for layout in model.layouts[:1] if "ep" in layout]
    if model.name.startswith(("nemotron", "deepseek-v4")):  # HybridModel has only grouped ones
        return model.layouts
    return [*model.layouts, *sequential[:1]]


@pytest.mark.parametrize(("family", "model", "to", "options"), megatron_cases(layouts_for_transformer_engine))
def test_transformer_engine_layers_built_from_the_flags_match_transformers(family, model, to, options, tmp_path, out):
    streamconv.convert(source_of(family, model, tmp_path), out, to=to, **options)
    expected = tiny(model.name)
    assert expected.gap(megatron_te_trainer().logits(out, expected.ids, world(options))) < TOLERANCE


def layouts_for_local_layers(model):
    return model.layouts[:1] if "local" in model.impls else ()


@pytest.mark.parametrize(("family", "model", "to", "layout"), megatron_cases(layouts_for_local_layers))
def test_local_layers_built_from_the_flags_match_transformers(family, model, to, layout, tmp_path, out):
    streamconv.convert(source_of(family, model, tmp_path), out, to=to, megatron_impl="local", **layout)
    expected = tiny(model.name)
    assert expected.gap(megatron_trainer().logits(out, expected.ids, world(layout))) < TOLERANCE


def options_for_the_way_back(model, to):
    if to in MEGATRON_FORMATS:
        local = [layout | {"megatron_impl": "local"} for layout in model.layouts if "layer_keys" not in layout]
        return [*model.layouts, *(local if "local" in model.impls else ())]
    if to == "megatron-bridge":
        return model.layouts[:1] or [{}]
    if to == "megatron-legacy":
        return ONE_LAYOUT if model.layouts else ()
    return [{}]


WAYS_BACK = [
    case(family, model, found.name, options, is_slow=number > 0 or model is not entry.models[0] or found.name == "hf")
    for family, entry in ENTRIES.items()
    for found in formats_of(family)
    if found.reader
    for model in entry.models
    for number, options in enumerate(options_for_the_way_back(model, found.name))
]


@pytest.mark.parametrize(("family", "model", "to", "options"), WAYS_BACK)
def test_a_model_comes_back_bit_for_bit_with_the_same_logits(family, model, to, options, tmp_path, out):
    source = source_of(family, model, tmp_path)
    streamconv.convert(source, tmp_path / "there", to=to, **options)
    streamconv.convert(tmp_path / "there", out, to="hf")
    expected = weights(source)
    if to in MEGATRON_FORMATS:
        for name, rows in ENTRIES[family].padding_rows.items():
            expected[name][:rows] = 0
    assert same_bits(weights(out), expected)
    assert config_of(out)["model_type"] == family
    edit_config(out, model_type=transformers_type(family))
    assert tiny(model.name).gap(logits_of(out, tiny(model.name).ids)) < 1e-5


def filled_in(family, config):
    """The config with every default that transformers gives it."""
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
    return transformers.AutoConfig.for_model(transformers_type(family), **settings).to_dict()


def settings_of(family, config):
    """Every field that the family reads from a config, or the reason for refusing it."""
    try:
        architecture = FAMILIES[family].dialect.read(config, "the config")
    except streamconv.RefusedError as error:
        return {"refused": str(error)}
    return {name: getattr(architecture, name) for name in FAMILIES[family].settings}


def other_defaults(family, config):
    """The fields that change when transformers fills in the config, each with its two values."""
    ours, theirs = settings_of(family, config), settings_of(family, filled_in(family, config))
    if ("refused" in ours) != ("refused" in theirs):
        return {"refused": (ours.get("refused"), theirs.get("refused"))}
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


@pytest.mark.parametrize("family", ENTRIES)
def test_an_empty_config_has_the_defaults_of_transformers(family):
    assert "refused" not in settings_of(family, {})
    found = other_defaults(family, {})
    assert found.keys() == ENTRIES[family].other_defaults.keys(), found


def with_one_key_left_out(config):
    """Each such config, by the name of the key. Keys within a section are left out too."""
    for key, value in config.items():
        yield key, {other: config[other] for other in config if other != key}
        if isinstance(value, dict):
            for inner, section in with_one_key_left_out(value):
                yield f"{key}.{inner}", config | {key: section}


@pytest.mark.parametrize(
    ("family", "name"), [(family, model.name) for family, entry in ENTRIES.items() for model in entry.models]
)
@pytest.mark.slow
def test_a_key_that_is_left_out_has_the_default_of_transformers(family, name):
    """A config as it is written by hand has older spellings; as transformers saves it, it has every key."""
    _, by_hand = ALL_CONFIGS[name]
    found = {}
    for whole in by_hand, config_of(tiny(name).path):
        assert "refused" not in settings_of(family, whole)
        for key, config in with_one_key_left_out(whole):
            try:
                differing = other_defaults(family, config)
            except (KeyError, StrictDataclassError):  # transformers takes no config without this key
                continue
            for setting in differing.keys() - ENTRIES[family].other_defaults.keys():
                found[f"{setting} without {key}"] = differing[setting]
    assert found == {}
