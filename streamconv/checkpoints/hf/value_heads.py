"""A critic's head under the name of a language model's, as Megatron-Bridge exports it for verl."""

from typing import Any

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.errors import RefusedError
from streamconv.model.classifiers import BIAS_KEY, Scored, scored_by
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger


def as_scores(config: dict[str, Any], family: Family, ledger: Ledger) -> dict[str, Any]:
    """Gives a head of one row the name that its classifier has for it, and returns that classifier's config."""
    inventory, listed = ledger.inventory, config.get("architectures")
    scored: Scored = scored_by(listed[0] if isinstance(listed, list) and listed else "") or "token"
    module, head = family.classifiers.get(scored), f"{family.head}.weight"
    has_bias = f"{family.head}.bias" in inventory.unclaimed
    can_lack_bias = scored == "sequence" or family.has_score_bias_key
    if (
        not module
        or f"{module}.weight" in inventory.unclaimed
        or not (scored == "token" if has_bias else can_lack_bias)
    ):
        raise RefusedError(
            f"{head} has one row, so this is a critic, and it fits no class of {family.model_type}. "
            "Convert the Megatron checkpoint that it was exported from, --to megatron-dist."
        )
    for param in ("weight", "bias") if has_bias else ("weight",):
        inventory.rename(f"{family.head}.{param}", f"{module}.{param}")
    name = family.classifier_classes[scored]
    ledger.notes.append(
        f"{head} has one row, so this is a critic or a reward model. It is read as {module}.weight, and {CONFIG} "
        f"now describes a {name}."
    )
    changes: dict[str, Any] = {"architectures": [name], "num_labels": 1}
    if scored == "token" and family.has_score_bias_key:
        changes[BIAS_KEY] = has_bias
    return {key: value for key, value in config.items() if key not in ("id2label", "label2id")} | changes
