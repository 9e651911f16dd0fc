"""Which files of a folder hold the weights, and the tensors in them."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.containers import safetensors, torch_save
from streamconv.containers.damage import parsing
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError, some
from streamconv.manifest import stays_inside
from streamconv.model.ledger import Ledger
from streamconv.storage import File, side_by_side
from streamconv.tensors import Tensor, View

# In the order that transformers prefers them.
SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX = ".index.json"
ACCESSORIES = ("value_head", "v_head", "mm_projector", "adapter_model", "optimizer", "scheduler")
WRAPPING_KEYS = ("state_dict", "model_state_dict", "model", "module")


def index(checkpoint: Checkpoint, ledger: Ledger) -> dict[str, Tensor]:
    name = checkpoint.named or checkpoint.chosen or _choose(checkpoint)
    if name not in SINGLE_FILES or checkpoint.named or "_rank_" in checkpoint.url:
        _require_whole(checkpoint, name)
    if not name.endswith(INDEX):
        return state_dict(checkpoint.files[name], ledger)
    listed = _weight_map(checkpoint.files[name])
    ledger.files_read[checkpoint.files[name].url] = {}

    def read(shard: str) -> dict[str, Tensor]:
        held: dict[str, Tensor] = {}
        with ledger.gathering():
            if not stays_inside(shard) or "/" in shard:
                raise RefusedError(f"{name} points to {shard}, outside its own folder. Fix the index.")
            if shard not in checkpoint.files:
                raise RefusedError(
                    f"{checkpoint.url}/{shard} is missing, and {name} lists it. Download or copy it again."
                )
            held = state_dict(checkpoint.files[shard], ledger)
            if missing := sorted(listed[shard] - held.keys()):
                raise RefusedError(f"{name} puts {some(missing)} in {shard}, which lacks it. Are they from one save?")
            if unlisted := sorted(held.keys() - listed[shard]):
                ledger.refuse(
                    f"{shard} holds {some(unlisted)}, and {name} does not put it there. Are they from one save?"
                )
        return held

    tensors: dict[str, Tensor] = {}
    for shard, held in zip(sorted(listed), side_by_side(read, sorted(listed), checkpoint.files[name].url), strict=True):
        for key in held.keys() & tensors.keys():
            ledger.refuse(f"{key} is stored twice, once in {shard}. Are these shards from two different saves?")
        tensors |= held
    for sibling in _unlisted_siblings(checkpoint, set(listed)):
        ledger.refuse(f"{sibling} is numbered as one of the shards, and {name} does not list it. Fix the index.")
    return tensors


def state_dict(file: File, ledger: Ledger) -> dict[str, Tensor]:
    if ".safetensors" in file.name or (not file.name.endswith((".bin", ".pt", ".pth")) and file.read(8, 9) == b"{"):
        found, ledger.files_read[file.url] = safetensors.read(file)
        return found
    ledger.files_read[file.url] = {}
    tree: Any = torch_save.load(file)
    while isinstance(tree, dict) and (key := next((k for k in WRAPPING_KEYS if isinstance(tree.get(k), dict)), None)):
        if beside := [str(other) for other in tree if other != key]:
            ledger.notes.append(
                f"The weights are under `{key}` in {file.name}. Left behind beside them: {some(beside)}."
            )
        tree = tree[key]
    if not isinstance(tree, dict) or not any(isinstance(value, Tensor) for value in tree.values()):
        raise RefusedError(f"{file.url} holds no state dict. Save `model.state_dict()`, not the model.")
    tensors: dict[str, Tensor] = {}
    for key, value in tree.items():
        if isinstance(value, View):
            tensors[str(key)] = value.named(str(key))
        elif value is not None and not str(key).endswith("_extra_state"):
            ledger.refuse(f"{key} in {file.url} is not a plain tensor. Save a state dict of dense tensors.")
    return tensors


def _choose(checkpoint: Checkpoint) -> str:
    files = checkpoint.files
    for single in SINGLE_FILES:
        if single in files and single + INDEX in files and single not in _weight_map(files[single + INDEX]):
            raise RefusedError(
                f"{checkpoint.url} has both {single} and {single + INDEX}, so one is stale, and transformers would "
                "take the first. Remove the stale one, or give the path of the right one as SRC."
            )
        for name in single + INDEX, single:
            if name in files:
                return name
    for ending in INDEX, ".safetensors", ".bin":
        if names := [name for name in files if name.endswith(ending) and name != "training_args.bin"]:
            return _only(checkpoint, names)
    raise RefusedError(f"{checkpoint.url} holds no weights. Download them too.")


def _only(checkpoint: Checkpoint, names: list[str]) -> str:
    """The one file of weights that has no usual name."""
    from streamconv.checkpoints.hf import slices

    slices.refuse_folder(checkpoint.folders[0], names)
    if any(map(slices.is_shard, names)):
        raise RefusedError(
            f"{checkpoint.url} has {some(names)} and no {SINGLE_FILES[0] + INDEX}. "
            "Download or copy the index too: no shard is a model by itself."
        )
    if len(names) == 1 and names[0].startswith(ACCESSORIES):
        raise RefusedError(f"{checkpoint.url} has {names[0]}, and not the model's own weights. Download them too.")
    if len(names) > 1:
        raise RefusedError(
            f"{checkpoint.url} has {some(names)} and no {SINGLE_FILES[0] + INDEX}. If they are parts of one model, "
            "download the index too. If one is a whole model, give its path as SRC."
        )
    return names[0]


def _require_whole(checkpoint: Checkpoint, name: str) -> None:
    """Refuses a file that is a shard of a model, or one rank's part of it."""
    if name.endswith(INDEX) and "_rank_" not in checkpoint.url:
        return
    from streamconv.checkpoints.hf import slices

    for other, file in checkpoint.files.items():
        listed: Collection[str] = ()
        if other.endswith(INDEX):
            with suppress(RefusedError):  # the job does not depend on another index
                listed = _weight_map(file)
        if name in listed and len(listed) > 1:
            raise RefusedError(f"{name} is one of the {len(listed)} shards of a model. Give {file.url} as SRC.")
    slices.refuse_file(checkpoint.folders[0], name)
    if slices.is_shard(name):
        raise RefusedError(
            f"{name} is one shard of a model. Put all of them in one folder with their index, and give that as SRC."
        )


def _weight_map(file: File) -> dict[str, set[str]]:
    document, listed = read_json(file), defaultdict(set)
    with parsing(file, "shard index"):
        for name, shard in document["weight_map"].items():
            if not isinstance(shard, str):
                raise ValueError(f"{name} has no file name")
            listed[shard.removeprefix("./")].add(name)
    return listed


def _unlisted_siblings(checkpoint: Checkpoint, listed: set[str]) -> list[str]:
    """The files that the index omits, though they are numbered in a series that it lists (model-00003-of-00003)."""

    def series(name: str) -> str:
        return re.sub(r"\d+(?=-of-\d)", "#", name)

    known = {series(name) for name in listed}
    return [name for name in checkpoint.files if name not in listed and series(name) in known]
