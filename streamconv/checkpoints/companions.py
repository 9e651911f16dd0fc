"""The config, tokenizer and remote code that are copied with the weights."""

from contextlib import suppress
from typing import Any

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.side_files.names import TOKENIZER_CONFIG, is_vocabulary
from streamconv.containers.documents import json_bytes, read_json
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.classifiers import label_count, label_names, scored_by_config
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import OutputFile
from streamconv.tensors import Tensor, whole_file

WEIGHTS_KEY = "transformers_weights"  # it names a file of the source, so it is untrue of any output
PROBLEM = "problem_type"  # it says whether the labels exclude each other


def read_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return read_json(checkpoint.beside[CONFIG]) if CONFIG in checkpoint.beside else None


def replaced_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The source's own config, if --hf-config takes its place. It may be damaged, and is then taken to be empty."""
    folders = (*checkpoint.folders, *reversed(checkpoint.described_in))
    own = next((folder.files[CONFIG] for folder in folders if CONFIG in folder.files), None)
    with suppress(RefusedError):
        return read_json(own) if own and own != checkpoint.beside.get(CONFIG) else {}
    return {}


def with_label_names(
    config: dict[str, Any], given: dict[str, Any], checkpoint: Checkpoint, job: Job, ledger: Ledger
) -> dict[str, Any]:
    """A classifier's config, with the label names of the `given` one that it came from, or else the source's."""
    if not scored_by_config(config):
        return config
    count = label_count(config)
    if not label_names(config, count):
        config = config | label_names(given, count)
    own = replaced_config(checkpoint)
    if not scored_by_config(own) or label_count(own) != count:
        return config
    is_named = label_names(config, count) or any(key.startswith(("id2label", "label2id")) for key in job.set)
    kept = {} if is_named else label_names(own, count)
    if own.get(PROBLEM) and not config.get(PROBLEM) and PROBLEM not in job.set:
        kept[PROBLEM] = own[PROBLEM]
    if kept:
        ledger.notes.append(f"--hf-config does not give {', '.join(kept)}, so those of the source's {CONFIG} stay.")
    return config | kept


def travelling(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The files to copy with the weights, apart from config.json."""
    return {name: whole_file(file) for name, file in sorted(checkpoint.beside.items()) if name != CONFIG}


def output_files(model: Model, config: dict[str, Any] | None) -> list[OutputFile]:
    files = [OutputFile.of(name, content) for name, content in model.files.items()]
    if config is None:
        return files
    kept = {key: value for key, value in config.items() if key != WEIGHTS_KEY or value is None}
    return [*files, OutputFile.of(CONFIG, json_bytes(kept))]


def has_tokenizer(model: Model) -> bool:
    return TOKENIZER_CONFIG in model.files or any(map(is_vocabulary, model.files))
