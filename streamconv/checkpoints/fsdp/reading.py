"""A distributed checkpoint as FSDP training saves it: Hugging Face names, somewhere in a nested state dict."""

import re
from collections import defaultdict

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamconv.checkpoints import save_times
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.fsdp import megatron_fsdp
from streamconv.checkpoints.hf.reading import interpret
from streamconv.containers import dcp
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.tensors import Tensor

TRAINING_STATE = re.compile(r"optim(izer)?s?(_state(_dict)?)?|(lr_)?schedulers?|dataloader|train_state|rng(_state)?")
MODEL_KEYS = ("model", "module", "model_state_dict", "state_dict")


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    index = dcp.Index(checkpoint.files, checkpoint.url)
    megatron_fsdp.refuse(index, checkpoint.url)
    save_times.check(index, ledger)
    holders: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key in index.shapes:
        *holder, name = index.paths.get(key, (key,))
        if not any(TRAINING_STATE.fullmatch(part) for part in holder or key.split(".")[:1]):
            holders[tuple(holder)][name] = key
    named = [holder for holder in holders if holder and holder[-1] in MODEL_KEYS]
    candidates = named or list(holders)
    if len(candidates) != 1:
        found = (
            f"tensors under {some(['.'.join(holder) or 'its top' for holder in candidates])}"
            if candidates
            else "no weights"
        )
        raise RefusedError(f"{checkpoint.url} has {found}. Save it with the weights alone under the key `model`.")
    keys = holders[candidates[0]]
    depth = max(len(candidates[0]), 1)
    beside = sorted({*index.shapes, *index.objects} - set(keys.values()))
    others = {".".join(key.split(".")[:depth]) for key in beside}
    if others:
        ledger.notes.append(f"Left behind beside the weights: {some(sorted(others))}.")
    tensors: dict[str, Tensor] = {}
    for name, key in keys.items():
        with ledger.gathering():
            tensors[name] = index.tensor(key, name)
    model = replace(interpret(tensors, checkpoint, job, needs, ledger), has_training_state=bool(beside))
    if needs.training_state == "compared":
        return replace(model, progress={key: _comparable(index, key) for key in beside})
    return model


def _comparable(index: dcp.Index, key: str) -> object:
    """A tensor or a number as it is, and any other object as the checksum of its bytes."""
    if key in index.shapes:
        return index.tensor(key)
    if isinstance(value := index.load(key), int | float | str):
        return value
    path, start, stop = index.objects[key]
    return f"an object with the CRC {crc32(index.files[path].read(start, stop)):08x}"
