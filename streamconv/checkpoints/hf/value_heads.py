"""Scores that a config does not describe.

Megatron-Bridge exports verl's critics with the head under a language model's name, and a job may ask for another class.
ms-swift saves a reward model with the config of the language model that it began with.
"""

from contextlib import suppress
from typing import Any

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.side_files.names import SWIFT_ARGS
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.classifiers import BIAS_KEY, Scored, label_count, scored_by, scored_by_config
from streamconv.model.family import Family
from streamconv.model.inventory import Inventory
from streamconv.model.ledger import Ledger


def as_scores(
    config: dict[str, Any], family: Family, inventory: Inventory, checkpoint: Checkpoint, job: Job, ledger: Ledger
) -> dict[str, Any]:
    """Gives the stored scores the name that their classifier has for them, and returns that classifier's config.

    `inventory` has a language model's head of one row, or none. Without scores, the config stays as it is.
    """
    modules = (family.head, *family.classifiers.values())
    stored = next((module for module in modules if f"{module}.weight" in inventory.unclaimed), None)
    if stored is None or len(shape := inventory.unclaimed[f"{stored}.weight"].shape) != 2:
        return config
    scored = _chosen(config, family, checkpoint, job)
    _require_given_labels(config, f"{stored}.weight", shape[0], job)
    if stored != family.head and scored in ("", scored_by_config(config)):
        return config
    scored, labels, has_bias = scored or "token", shape[0], f"{stored}.bias" in inventory.unclaimed
    _require_place(stored, scored, family, inventory)
    module, name = family.classifiers[scored], family.classifier_classes[scored]
    if module != stored:
        for param in ("weight", "bias") if has_bias else ("weight",):
            inventory.rename(f"{stored}.{param}", f"{module}.{param}")
    ledger.notes.append(
        f"{stored}.weight has {'one row' if labels == 1 else f'{labels:,} rows'}, so this is a critic or a reward "
        f"model. It is read as {module}.weight, and {CONFIG} now describes a {name}."
    )
    changes: dict[str, Any] = {"architectures": [name], "num_labels": labels}
    if scored == "token" and family.has_score_bias_key:
        changes[BIAS_KEY] = has_bias
    if not isinstance(names := config.get("id2label"), dict) or len(names) != labels:
        config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    return config | changes


def _chosen(config: dict[str, Any], family: Family, checkpoint: Checkpoint, job: Job) -> Scored:
    """What gets the scores: by --hf-class, else by the config or the one that it replaces, else by ms-swift."""
    if job.hf_class:
        classes = family.classifier_classes.values()
        if classes and family.class_named(job.hf_class) not in classes:
            raise RefusedError(f"--hf-class {job.hf_class} does not fit this model. Choose {' or '.join(classes)}.")
        return scored_by(job.hf_class)
    if "architectures" in job.set:
        return scored_by_config(config)
    return scored_by_config(config) or scored_by_config(companions.replaced_config(checkpoint)) or _of_swift(checkpoint)


def _require_given_labels(config: dict[str, Any], stored: str, rows: int, job: Job) -> None:
    """Refuses another number of labels than is stored, if it is the job that gives it."""
    is_set = job.set.get("num_labels") or job.set.get("id2label")
    if (is_set or (job.hf_config and scored_by_config(config))) and label_count(config) != rows:
        raise RefusedError(
            f"{stored} has a row for each label, so num_labels is {rows:,}, and {label_count(config)!s:.40} in "
            f"{'--set' if is_set else '--hf-config'}. Are they of one model? "
            f"If so, give --set num_labels={rows} --set id2label=null --set label2id=null."
        )


def _of_swift(checkpoint: Checkpoint) -> Scored:
    for folder in checkpoint.folders:
        with suppress(RefusedError):  # other tools have files of this name
            if SWIFT_ARGS in folder.files and read_json(folder.files[SWIFT_ARGS]).get("task_type") == "seq_cls":
                return "sequence"
    return ""


def _require_place(stored: str, scored: Scored, family: Family, inventory: Inventory) -> None:
    """Refuses scores that the chosen class cannot hold, with the ways to a class that can."""
    module, has_bias = family.classifiers.get(scored), f"{stored}.bias" in inventory.unclaimed
    if module != stored and f"{module}.weight" in inventory.unclaimed:
        raise RefusedError(f"The source has two heads, {stored} and {module}. Name one with --drop 'NAME.*'.")
    holders = ("token",) if has_bias else ("sequence", "token") if family.has_score_bias_key else ("sequence",)
    if module and scored in holders:
        return
    ways = [f"Give --hf-class {name}." for kind, name in family.classifier_classes.items() if kind in holders]
    if has_bias and "sequence" in family.classifiers:
        sequence = family.classifier_classes["sequence"]
        ways.append(
            f"To do without the bias, which shifts each score, give --hf-class {sequence} --drop {stored}.bias."
        )
    raise RefusedError(
        f"{stored} gives scores {'with' if has_bias else 'without'} a bias, and no class of {family.model_type} has "
        f"those for each {scored}. "
        + (" ".join(ways) or "Convert the Megatron checkpoint that it was exported from, --to megatron-dist.")
    )
