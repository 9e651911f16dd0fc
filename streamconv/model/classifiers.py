"""How transformers spells a reward model or a critic: a class that has scores in place of the head."""

from collections.abc import Mapping
from typing import Any, Literal

from streamconv.model.architecture import Architecture
from streamconv.model.settings import Config, Derived, Fields, Key, Setting, Settings

# What gets the scores. A language model has none.
Scored = Literal["", "sequence", "token"]
ENDINGS: dict[Scored, str] = {"sequence": "ForSequenceClassification", "token": "ForTokenClassification"}
BIAS_KEY = "token_classification_bias"
DEFAULT_LABELS = 2


def scored_by(class_name: object) -> Scored:
    return next((scored for scored, ending in ENDINGS.items() if str(class_name).lower().endswith(ending.lower())), "")


def scored_in(arch: Architecture) -> Scored:
    scored: Scored = getattr(arch, "scored", "")
    return scored


def scored_by_config(config: Config) -> Scored:
    listed = config.get("architectures")
    return scored_by(listed[0]) if isinstance(listed, list) and listed else ""


def label_count(config: Config) -> object:
    names = config.get("id2label")
    return config.get("num_labels") or (len(names) if isinstance(names, dict) else DEFAULT_LABELS)


def label_names(config: Config, count: object) -> dict[str, Any]:
    """The keys that name this many labels. Empty if the config has another number, or transformers' placeholders."""
    names = config.get("id2label")
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))) or len(names) != count:
        return {}
    if all(name == f"LABEL_{number}" for number, name in names.items()):
        return {}
    return {"id2label": names, "label2id": {str(name): int(number) for number, name in names.items()}}


def spelt(classes: Mapping[Scored, str], has_bias_key: bool, tied: Setting) -> Settings:
    """The settings of the scores in a family that has these classes. `tied` is its setting for a language model."""

    def read_scored(config: Config, fields: Fields) -> Scored:
        listed = config.get("architectures")
        name = str(listed[0]).lower() if isinstance(listed, list) and listed else ""
        return next((scored for scored, own in classes.items() if own.lower() == name), "")

    def write_scored(scored: Scored, arch: Architecture) -> dict[str, Any]:
        return {"architectures": [classes[scored]]} if scored in classes else {}

    def read_bias(config: Config, fields: Fields) -> object:
        return fields.scored == "token" and (config.get(BIAS_KEY, True) if has_bias_key else True)

    def write_bias(has_bias: bool, arch: Architecture) -> dict[str, Any]:
        return {BIAS_KEY: False} if has_bias_key and scored_in(arch) == "token" and not has_bias else {}

    return {
        "scored": Derived("architectures", read_scored, write_scored),
        "labels": Derived("num_labels", _read_labels, _write_labels, ("id2label", "label2id")),
        "score_bias": Derived(BIAS_KEY, read_bias, write_bias),
        "tied": _unless_scored(tied),
    }


def _read_labels(config: Config, fields: Fields) -> object:
    if not fields.scored:
        return 0
    count, names = config.get("num_labels"), config.get("id2label")
    if count is None:
        count = DEFAULT_LABELS if names is None else len(names)
    elif names is not None and len(names) != count:
        raise ValueError(f"num_labels is {count!r:.40} and id2label has {len(names)} labels")
    if not count:
        raise ValueError("num_labels cannot be 0 in a classifier")
    return count


def _write_labels(count: int, arch: Architecture) -> dict[str, Any]:
    if not count:
        return {}
    names = [f"LABEL_{number}" for number in range(count)]
    return {
        "num_labels": count,
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
    }


def _unless_scored(tied: Setting) -> Derived:
    """A classifier has no head to tie, though its config keeps the key of the model that it was made from."""
    if not isinstance(tied, Key | Derived):
        return Derived("tied", lambda config, fields: tied and not fields.scored)
    return Derived(
        tied.name, lambda config, fields: tied.read(config, fields) and not fields.scored, tied.write, tied.keys
    )
