"""The ids of the special tokens in config.json and generation_config.json. `generate()` stops at those of eos."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.side_files.names import GENERATION_CONFIG
from streamconv.checkpoints.tokens.counting import Special, special
from streamconv.containers.documents import json_bytes, read_json
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.tensors import literal

EOS, PAD = "eos_token_id", "pad_token_id"


def with_token_ids(
    model: Model, checkpoint: Checkpoint, foreign: Collection[str], is_export: bool, job: Job, ledger: Ledger
) -> Model:
    """The model, with the ids of the tokenizer that travels. `foreign` are the configs from another folder than it."""
    tokens = special(checkpoint.tokenizers[0]) if checkpoint.tokenizers else Special({}, frozenset())
    limit = model.arch.vocab if model.architecture else None
    ids = {f"{role}_token_id": n for role, n in tokens.roles.items() if limit is None or n < limit}
    stops = (model.config or {}).get(EOS) is not None
    if model.config is None:
        model = replace(model, token_ids=ids)
    else:
        changes = _changes(model.config, ids, tokens, CONFIG in foreign)
        if model.config.get(PAD) is not None and PAD in changes and PAD not in job.set:
            ledger.notes.append(  # some models count positions from it
                f"{PAD} is {model.config[PAD]!r:.40} in {CONFIG}, and the tokenizer pads with {ids[PAD]}. "
                f"--set {PAD}={changes.pop(PAD)} changes it."
            )
        changes = {key: value for key, value in changes.items() if key not in job.set}
        model = replace(model, config=model.config | changes)
        _say(CONFIG, changes, ledger)
    if GENERATION_CONFIG in checkpoint.beside and GENERATION_CONFIG in model.files:
        generation = read_json(checkpoint.beside[GENERATION_CONFIG])
        stops = stops or generation.get(EOS) is not None
        changes = _changes(generation, ids, tokens, GENERATION_CONFIG in foreign)
        _say(GENERATION_CONFIG, {key: value for key, value in changes.items() if key not in job.set}, ledger)
        if changes := changes | {key: value for key, value in job.set.items() if key.endswith("_token_id")}:
            model = replace(model, files=model.files | {GENERATION_CONFIG: literal(json_bytes(generation | changes))})
    if is_export and not stops and EOS not in ids and model.architecture:
        ledger.notes.append(f"The tokenizer names no end token, so generate() may not stop. --set {EOS}=N gives one.")
    return model


def _changes(config: Mapping[str, Any], ids: Mapping[str, int], tokens: Special, is_foreign: bool) -> dict[str, Any]:
    """The ids that a config with no end token lacks, and those in which a foreign one contradicts the tokenizer.

    The config's own end tokens stay beside the new one, if they are special tokens of this tokenizer too.
    """
    changes: dict[str, Any] = {}
    for key, value in ids.items():
        stated = config.get(key)
        listed = stated if isinstance(stated, list) else [stated]
        if stated is None:
            if config.get(EOS) is None and EOS in ids:
                changes[key] = value
        elif is_foreign and value not in listed:
            kept = [n for n in listed if key == EOS and type(n) is int and n in tokens.added]
            changes[key] = [value, *kept] if kept else value
    return changes


def _say(name: str, changes: Mapping[str, Any], ledger: Ledger) -> None:
    if changes:
        said = ", ".join(f"{key}={value}" for key, value in changes.items())
        ledger.notes.append(f"{name} gets the ids of the tokenizer that travels: {said}.")
