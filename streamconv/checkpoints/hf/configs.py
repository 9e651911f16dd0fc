"""A source's config.json: the account of its keys, and its agreement with the source's own description."""

import shlex
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.hf.overrides import (
    PARAMETERS,
    SCALING,
    TEXT,
    THETA,
    in_its_section,
    overridden,
    with_lists_cut,
)
from streamconv.families import FAMILIES
from streamconv.job import Job, suggestion
from streamconv.model.architecture import Architecture
from streamconv.model.config_keys import OF_SAMPLING
from streamconv.model.family import Family
from streamconv.model.ignoring import listed
from streamconv.model.ledger import Ledger
from streamconv.model.settings import Config, Dialect, Reading, describe, flattened
from streamconv.model.ways_on import flags_for, keys_between

LAYERS = "num_hidden_layers"
# Lists of the layers, each with the keys that count only in its absence.
OVERRULING = {
    "layer_types": {"use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval"},
    "no_rope_layers": {"no_rope_layer_interval"},
}
# The entries of `auto_map` that make transformers run a model's own code.
MODEL_CLASSES = ("AutoModel", "AutoModelForCausalLM")


def with_set(config: dict[str, Any] | None, job: Job, ledger: Ledger) -> dict[str, Any] | None:
    """The config with the keys of --set. A key that neither it nor its family has is taken for a typing mistake."""
    if config is None or not job.set:
        return config
    layers = job.set.get(LAYERS, job.set.get(f"{TEXT}.{LAYERS}"))
    changed = overridden(with_lists_cut(config, layers) if type(layers) is int else config, job.set)
    family = family_choice.of_config(changed, job)
    of_rope = [in_its_section(config, key) for key in (THETA, SCALING, PARAMETERS)]
    of_text = [key for key in flattened(config) if key.startswith(f"{TEXT}.")]
    known = dict.fromkeys([*config, *of_text, *of_rope, *(family.dialect.keys if family else ())])
    given = {key.removeprefix(f"{TEXT}.") for key in job.set}
    for key, overruled in OVERRULING.items():
        if flattened(config).get(in_its_section(config, key)) and given & overruled and key not in given:
            ledger.refuse(f"{key} in {CONFIG} says what each layer is, whatever else is set. Add --set {key}=null.")
    numbers = {key.rpartition(".")[2] for key, value in flattened(config).items() if type(value) in (int, float)}
    for key, value in job.set.items():
        if isinstance(value, str) and key.rpartition(".")[2] in numbers:
            ledger.refuse(f"--set {key} cannot be {value!r:.80}. Give a number, such as 1000000 or 1e-5.")
        path = in_its_section(config, key).split(".")
        if ".".join(path) in known or ".".join(path[: 2 if path[0] == TEXT else 1]) in known:
            continue
        if family is None:
            ledger.notes.append(f"--set adds {key}, which {CONFIG} did not have.")
        elif not ledger.ignored.covers(key, value):
            close = suggestion(key, known)
            ledger.refuse(
                f"--set {key} is no key of this {family.model_type} config. {close if '?' in close else 'Check it.'} "
                f"To add it all the same, give --ignore-setting {key}."
            )
    return changed


def without_tower(config: dict[str, Any], family: Family, ledger: Ledger) -> tuple[dict[str, Any], Family]:
    """The config and the family for weights that have no vision tower: those of the language model within."""
    text = family.text_form
    if text is None or not isinstance(config.get(TEXT), dict):
        return config, family
    ledger.notes.append(f"There is no vision tower, so {CONFIG} now describes the {text.model_type} model alone.")
    outer = {key: config[key] for key in ("dtype", "torch_dtype", "eos_token_id") if key in config}
    named = {"model_type": text.model_type, "architectures": [text.architecture]}
    tied = {"tie_word_embeddings": family.dialect.read(config, CONFIG).tied}
    return outer | {key: value for key, value in config[TEXT].items() if key != "auto_map"} | named | tied, text


def accounted(config: Config, family: Family, ledger: Ledger, is_translated: bool) -> Reading:
    """Reads a config, and accounts for the keys that no setting holds.

    `is_translated` says that the model passes between Hugging Face's format and another, which would lose them.
    The result's `unknown` has only the keys that may change the logits.
    """
    reading = family.dialect.account_for(config, CONFIG, ledger.ignored)
    flat = flattened(config)
    noted = {key: flat[key] for key, usual in family.noted_keys.items() if flat.get(key) not in (None, usual)}
    noted = {key: value for key, value in noted.items() if not ledger.ignored.covers(key, value)}
    unknown = {key: value for key, value in reading.unknown.items() if value != OF_SAMPLING.get(key.rpartition(".")[2])}
    auto_map = config.get("auto_map")
    has_own_code = isinstance(auto_map, dict) and any(name in auto_map for name in MODEL_CLASSES)
    if family is FAMILIES.get(family.model_type) and not has_own_code:
        noted, unknown = noted | unknown, {}
    if noted and is_translated:
        ledger.notes.append(
            f"Only {CONFIG} holds these, with which transformers' model does not compute. Training, "
            f"a cache or a serving engine may: {listed(noted)}."
        )
    if has_own_code and is_translated:
        ledger.notes.append(
            f"{CONFIG} names remote code, which is not read. The model is taken to be a {family.model_type}."
        )
    for key, value in unknown.items():
        if not is_translated:
            ledger.notes.append(f"{CONFIG} has {key}={value!r:.40}, which streamconv does not know.")
        elif has_own_code:
            ledger.refuse(
                f"In {CONFIG}, {key} is {value!r:.80}. streamconv does not know it, and the model's remote code may "
                f"compute with it. If it does not matter, give --ignore-setting {key}."
            )
        else:
            ledger.refuse(
                f"In {CONFIG}, {key} is {value!r:.80}, and the family {family.model_type} says nothing of it. "
                "Map it in `settings`. If it cannot change the logits, list it in `inert`, "
                f"or give --ignore-setting {key}."
            )
    return Reading(reading.architecture, unknown)


def account_for_run(
    unknown: dict[str, Any], is_vouched_for: bool, is_translated: bool, fate: str, ledger: Ledger
) -> dict[str, Any]:
    """Refuses or names a run's own settings that are in no class. Returns those that are set and not vouched for."""
    doubtful = {} if is_vouched_for else {key: value for key, value in unknown.items() if value}
    if doubtful and is_translated:
        flags = " ".join(f"--ignore-setting {shlex.quote(key[:80])}" for key in list(doubtful)[:30])
        ledger.refuse(
            f"The run has settings that streamconv does not know, and that may change the model: {listed(doubtful)}. "
            f"Give --hf-config with the model's folder to vouch for it. If they do not matter, give {flags}."
        )
    elif unknown:
        fate = fate or "They are taken to be harmless."
        ledger.notes.append(f"The run has settings that streamconv does not know: {listed(unknown)}. {fate}")
    return doubtful


def family_for_set(arch: Architecture, source: Dialect, job: Job, ledger: Ledger, must_fit: bool) -> Family:
    """The family in whose keys --set is read, for a source that has no config."""
    if named := family_choice.of_config(job.set, job):
        return named
    if must_fit:
        return family_choice.of_architecture(arch, source, job, ledger)
    return family_choice.nearest(arch, family_choice.known(job).values())


def settled(arch: Architecture, family: Family, job: Job) -> Architecture:
    """The architecture of a source's own description, with whatever --set says of it."""
    if not job.set or isinstance(before := family.dialect.read_back(arch), str):
        return arch
    after = _mapped(overridden(family.dialect.write(arch), job.set), family, "the source's settings after --set")
    fields = [field for field in after.__struct_fields__ if hasattr(arch, field)]
    return arch.having(**{f: getattr(after, f) for f in fields if getattr(after, f) != getattr(before, f)})


def disagreements(
    arch: Architecture, source: Dialect, where: str, by_config: Architecture, family: Family
) -> list[str]:
    """A problem for each setting in which the source's own description and the config differ."""
    problems = []
    for field in arch.differences(by_config):
        ways = []
        if flags := flags_for(family.dialect, by_config, field, arch):
            ways.append(f"If the former is right, give {flags}.")
        if (
            hasattr(by_config, field)
            and arch.having(**{field: getattr(by_config, field)}).parameters == arch.parameters
        ):
            can_be_set = field not in family.dialect.cannot_express(arch)
            if flags := flags_for(family.dialect if can_be_set else source, arch, field, by_config):
                ways.append(f"If {CONFIG} is right, give {flags}.")
        problems.append(
            f"{source.label(field)} is {describe(arch, field)} in {where}, and {describe(by_config, field)} in "
            f"{CONFIG}. Are they of one model? If not, give its own config with --hf-config. {' '.join(ways)}".strip()
        )
    return problems


def describing(config: dict[str, Any], family: Family, arch: Architecture, **settings: object) -> dict[str, Any]:
    """The config of `arch`, changed to have these settings and no other change.

    A key whose default follows from one of them is written out, as YaRN's original length.
    """
    wanted = arch.having(**settings)
    changed = overridden(config, keys_between(family.dialect, arch, wanted))
    return overridden(changed, keys_between(family.dialect, _mapped(changed, family, CONFIG), wanted))


def _mapped(config: Config, family: Family, where: str) -> Architecture:
    """What the mapped keys say. The others have been accounted for already."""
    return replace(family.dialect, only={}).read(config, where)
