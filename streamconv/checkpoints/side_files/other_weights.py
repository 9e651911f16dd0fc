"""Weights beside the model's own, such as a value head. The job stops unless they are copied or dropped."""

import glob
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.side_files import kinds
from streamconv.checkpoints.side_files.names import MODULES
from streamconv.containers.documents import read_json_list
from streamconv.errors import RefusedError, some
from streamconv.model.ledger import Ledger
from streamconv.storage import File, side_by_side

PROMPTS = "config_sentence_transformers.json"
MOST_LOOKS = 64  # into folders, or into the headers of files
MOST_FLAGS = 20


def among(
    rest: Mapping[str, File | None], checkpoint: Checkpoint, is_one_file: bool, copied: Collection[str]
) -> list[str]:
    """Those of the files and folders that the model may need. `rest` has those that are neither read nor copied."""
    passed_over = (".", "adapter_model.") if checkpoint.named else (".",)  # to name the weights is to leave an adapter
    unknown = {
        path: file
        for path, file in rest.items()
        if kinds.kind_of(path) == kinds.OTHER and not path.startswith(passed_over)
    }
    files = {path: file for path, file in unknown.items() if file and _holds_weights(path, checkpoint)}
    if is_one_file:  # the others in its folder may have nothing to do with it
        return _complements(files, checkpoint)
    modules = _modules(rest, checkpoint, copied)
    folders = [path for path, file in unknown.items() if file is None and path not in modules]
    if checkpoint.is_run:  # the folders of its iteration are listed already, and those beside the run may be anything
        holders = {f"{path.partition('/')[0]}/" for path in checkpoint.files if _holds_weights(path, checkpoint)}
        inner = [path for path in folders if path in holders]
    else:
        inner = _weights_in(folders, checkpoint)
    return sorted({*files, *modules, *inner})


def refuse_loss(paths: list[str], checkpoint: Checkpoint, ledger: Ledger) -> None:
    if paths:
        globs = [shlex.quote(glob.escape(path.rstrip("/"))) for path in paths[:MOST_FLAGS]]
        copy, drop = (" ".join(f"{flag} {pattern}" for pattern in globs) for flag in ("--copy", "--drop"))
        ledger.refuse(
            f"{checkpoint.folders[-1].url} has more of a model than is converted: {some(paths)}. "
            f"To carry that as it is, give {copy}. To leave it, give {drop}."
        )


def holds_other_weights(name: str, checkpoint: Checkpoint) -> bool:
    return kinds.kind_of(name) == kinds.OTHER and _holds_weights(name, checkpoint)


def _holds_weights(path: str, checkpoint: Checkpoint) -> bool:
    name = path.rpartition("/")[2]
    if checkpoint.is_run:  # trainers pickle all sorts of things beside their saves
        return kinds.may_be_weights(name) and (name.endswith(".safetensors") or "head" in name)
    return kinds.may_be_weights(name) and kinds.kind_of(name) != kinds.TRAINING_STATE


def _modules(rest: Mapping[str, File | None], checkpoint: Checkpoint, copied: Collection[str]) -> list[str]:
    """What sentence-transformers computes with after the model: the list of its modules, and their folders."""
    listing = checkpoint.folders[-1].files.get(MODULES)
    if listing is None:
        return []
    folders = []
    with suppress(RefusedError):  # the list itself still stops the job
        folders = [f"{module.get('path')}/" for module in read_json_list(listing) if isinstance(module, dict)]
    starts = (MODULES, PROMPTS, *folders)
    return [path for path in rest if path.startswith(starts) and "/." not in path and path not in copied]


def _weights_in(folders: list[str], checkpoint: Checkpoint) -> list[str]:
    """The folders that have weights at their top. No tree is walked."""
    top = checkpoint.folders[0]

    def has_weights(path: str) -> bool:
        with suppress(PermissionError, FileNotFoundError):
            return any(_holds_weights(name, checkpoint) for name in top.child(path[:-1]).files)
        return False

    looked = folders[:MOST_LOOKS]
    return [path for path, has in zip(looked, side_by_side(has_weights, looked, f"{top.url}/"), strict=True) if has]


def _complements(files: Mapping[str, File], checkpoint: Checkpoint) -> list[str]:
    """The files of the same type as the named one that share no tensor's name with it: the rest of its model."""
    from streamconv.checkpoints.hf import shards

    def names(file: File) -> set[str]:
        with suppress(RefusedError, PermissionError):
            return set(shards.state_dict(file, Ledger()))
        return set()

    ending = "." + checkpoint.named.rpartition(".")[2]
    alike = [path for path in files if path.endswith(ending) and ending in (".safetensors", ".bin")][:MOST_LOOKS]
    own = names(checkpoint.files[checkpoint.named]) if alike else set()
    return [path for path in alike if (theirs := names(files[path])) and own.isdisjoint(theirs)]


def refuse_shard(checkpoint: Checkpoint) -> None:
    """Refuses the named file if others that differ from it only in a number hold the rest of its model."""
    named, series = checkpoint.named, re.sub(r"\d+", "#", checkpoint.named)
    numbered = {
        name: f for name, f in checkpoint.files.items() if name != named and re.sub(r"\d+", "#", name) == series
    }
    if shards := _complements(numbered, checkpoint):
        raise RefusedError(
            f"{named} is one shard of a model, with {some(shards)}. Download or write their "
            "model.safetensors.index.json, and give that as SRC."
        )
