"""The config, tokenizer and remote code that are copied with the weights."""

from typing import Any

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.side_files.names import TOKENIZER_CONFIG, is_vocabulary
from streamconv.containers.documents import json_bytes, read_json
from streamconv.model.model import Model
from streamconv.plans import OutputFile
from streamconv.tensors import Tensor, whole_file

WEIGHTS_KEY = "transformers_weights"  # it names a file of the source, so it is untrue of any output


def read_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return read_json(checkpoint.beside[CONFIG]) if CONFIG in checkpoint.beside else None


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
