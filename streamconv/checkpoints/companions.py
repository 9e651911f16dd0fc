"""The config, tokenizer and remote code that are copied with the weights."""

import re
from typing import Any

from streamconv.checkpoints.checkpoint import CONFIG, TOKENIZERS, Checkpoint, matches
from streamconv.containers.documents import json_bytes, read_json
from streamconv.model.model import Model
from streamconv.plans import OutputFile
from streamconv.tensors import Tensor, whole_file

LARGEST_CODE = 4 << 20


def read_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return read_json(checkpoint.beside[CONFIG]) if CONFIG in checkpoint.beside else None


def travelling(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The files to copy with the weights, apart from config.json.

    Of the Python files, it has only those that a config's `auto_map` names, and those that they import.
    """
    files = {name: file for name, file in checkpoint.beside.items() if not name.endswith(".py") and name != CONFIG}
    if any(name.endswith(".py") for name in checkpoint.beside):
        configs = [file for name, file in checkpoint.beside.items() if name.endswith("config.json")]
        wanted = [m for file in configs for m in re.findall(r"(\w+)\.\w+['\"]", str(read_json(file).get("auto_map")))]
        while wanted:
            name = f"{wanted.pop()}.py"
            if name in checkpoint.beside and name not in files:
                files[name] = checkpoint.beside[name]
                code = files[name].read(0, LARGEST_CODE).decode(errors="replace")
                wanted += re.findall(r"^\s*from \.(?: import )?(\w+)", code, re.MULTILINE)
    return {name: whole_file(file) for name, file in sorted(files.items())}


def output_files(model: Model, config: dict[str, Any] | None) -> list[OutputFile]:
    files = [OutputFile.of(name, content) for name, content in model.files.items()]
    return files if config is None else [*files, OutputFile.of(CONFIG, json_bytes(config))]


def has_tokenizer(model: Model) -> bool:
    return any(matches(name, TOKENIZERS) for name in model.files)
