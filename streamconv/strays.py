"""Files that someone added to an output, and that a loader reads in place of the output's own, or on top of them."""

import posixpath
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

TEMPLATES = "additional_chat_templates"
_SHARDED = ("model.safetensors", "consolidated*.safetensors", "adapter_config.json")
_MEGATRON = ("run_config.yaml", "train_state.pt")
# By the name of a file that streamconv wrote, the paths that override it, from that file's folder.
OVERRIDING = {
    # transformers prefers a single file to an index, and applies an adapter that it finds. vLLM prefers Mistral's
    # consolidated files, follows any index, and without one loads every safetensors file.
    "model.safetensors.index.json": _SHARDED,
    "model.safetensors": (*_SHARDED, "*.safetensors", "model.safetensors.index.json"),
    "config.json": ("generation_config.json",),
    "tokenizer_config.json": (
        *("tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
        *("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja"),
    ),
    # Megatron tells the format by metadata.json, and prefers a run config and a train state to the args.
    "model_optim_rng.pt": tuple(f"../{name}" for name in (*_MEGATRON, "metadata.json", "mp_rank_*/*.pt")),
    ".metadata": _MEGATRON,
    "latest_checkpointed_iteration.txt": ("latest_train_state.pt",),
}


def misleading(listed: Iterable[str], others: Collection[str]) -> dict[str, str]:
    """The files among `others` that change what a loader reads, each with a message."""
    if not others:
        return {}
    globs: dict[str, str] = {}
    for path in listed:
        folder, name = posixpath.split(path)
        globs |= {posixpath.normpath(posixpath.join(folder, glob)): path for glob in OVERRIDING.get(name, ())}
    return {
        other: f"{other} is no part of the output, and loaders read it in place of {path}, or on top of it."
        for other in others
        for glob, path in globs.items()
        if other.count("/") == glob.count("/") and fnmatchcase(other, glob)
    }
