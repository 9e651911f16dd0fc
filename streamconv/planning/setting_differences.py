"""How the settings of two models differ, whether or not streamconv has a family for them."""

from collections.abc import Mapping
from typing import Any

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf import configs, family_choice
from streamconv.checkpoints.hf.overrides import PARAMETERS, SCALING, THETA, overridden
from streamconv.checkpoints.hf.quantised import KEY as QUANTISATION
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.config_keys import BOOKKEEPING, INERT
from streamconv.model.ignoring import IgnoredSettings
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.settings import Reading, describe


def setting_differences(a: Model, b: Model, job: Job) -> tuple[list[str], list[str]]:
    """The differences that may change the logits, and notes on the rest."""
    ours, theirs = _reading(a, job), _reading(b, job)
    left, right = _keys(a.config or {}), _keys(b.config or {})
    if not (ours and theirs):
        of_runs = differing_keys(a.unknown if a.native else {}, b.unknown if b.native else {})
        if bare := [side for side, model in (("A", a), ("B", b)) if model.config is None]:
            other = "other " if of_runs else ""
            return of_runs, [f"{side} has no {CONFIG}, so no {other}settings were compared." for side in bare]
        return differing_configs(a.config or {}, b.config or {}, job) + of_runs, []
    found = _differing_fields(ours.architecture, theirs.architecture)
    found += differing_keys(ours.unknown, theirs.unknown)
    notes = []
    if vouched := [line for line in differing_keys(a.vouched, b.vouched) if line not in found]:
        if a.native and b.native:
            found += vouched
        else:
            notes.append(f"Only the run has these, which streamconv does not know: {'; '.join(vouched)}.")
    mapped = _mapped_keys(a, job) | _mapped_keys(b, job)
    others = [key for key in _differing(left, right) if (key in left and key in right) or _is_telling(key, mapped)]
    others = [key for key in others if (left.get(key) or right.get(key)) and a.config and b.config]
    if others and not found:
        notes.append(
            f"The configs also differ in {', '.join(others)}, which transformers' model does not compute with."
        )
    return found, notes


def differing_configs(a: Mapping[str, Any], b: Mapping[str, Any], job: Job) -> list[str]:
    """The differences of two configs that no family reads. A null counts: it may switch off what is on by default."""
    ignored = IgnoredSettings(job.ignore_setting)
    differing = _differing(_keys(a, with_nulls=True), _keys(b, with_nulls=True))
    return [line for key, line in differing.items() if not ignored.covers(key, None)]


def differing_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return list(_differing(_keys(a), _keys(b)).values())


def _mapped_keys(model: Model, job: Job) -> set[str]:
    family = family_choice.of_config(model.config, job)
    return {*family.dialect.keys} - {*family.noted_keys} if family else set()


def _is_telling(key: str, mapped: set[str]) -> bool:
    """Whether it says something that only one config has this key, and is no mere default that is written out."""
    section = key.partition(".")[0]
    return section == "auto_map" or not (section == "rope" or mapped & {key, section})


def _reading(model: Model, job: Job) -> Reading | None:
    """The model's architecture, with the settings that it cannot hold as `unknown`. None without a family."""
    if model.architecture:
        return Reading(model.architecture, model.unknown)
    family = family_choice.of_config(model.config, job)
    if not (family and model.config):
        return None
    ledger = Ledger(ignore_setting=job.ignore_setting)
    config = family.complete_config(model.config, model.carried)
    odd = family.dialect.unsupported(config)
    try:
        reading = configs.accounted(overridden(config, dict.fromkeys(odd)), family, ledger, is_translated=False)
    except RefusedError:
        return None
    odd = {key: value for key, value in odd.items() if not ledger.ignored.covers(key, value)}
    return Reading(reading.architecture, reading.unknown | odd | {QUANTISATION: config.get(QUANTISATION)})


def _differing_fields(a: Architecture, b: Architecture) -> list[str]:
    return [f"{field}: {describe(a, field)} against {describe(b, field)}" for field in a.differences(b)]


def _differing(left: dict[str, Any], right: dict[str, Any]) -> dict[str, str]:
    def shown(keys: dict[str, Any], key: str) -> str:
        return f"{keys[key]!r:.120}" if key in keys else "none"

    differing = [key for key in left | right if (key in left) != (key in right) or left[key] != right[key]]
    return {key: f"{key}: {shown(left, key)} against {shown(right, key)}" for key in differing}


def _keys(config: Mapping[str, Any], prefix: str = "", with_nulls: bool = False) -> dict[str, Any]:
    """The keys that are set, at any depth, with the rope's under one spelling and without those of bookkeeping."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        if key in (SCALING, PARAMETERS) and isinstance(value, dict):
            rope = {"rope_type" if name == "type" else name: item for name, item in value.items() if item != "default"}
            found |= _keys(rope, f"{prefix}rope.")
        elif isinstance(value, dict):
            found |= _keys(value, f"{prefix}{key}.", with_nulls)
        elif value is None and (not with_nulls or key in (SCALING, PARAMETERS) or key in INERT):
            continue
        elif key not in BOOKKEEPING:
            is_theta = key == THETA and not prefix.endswith("rope.")
            found[f"{prefix}rope.{key}" if is_theta else f"{prefix}{key}"] = value
    return found
