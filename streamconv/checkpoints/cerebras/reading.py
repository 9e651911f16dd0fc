"""From a `.mdl` file and its YAML to a Model."""

from typing import Any

from msgspec import Struct

from streamconv.checkpoints import companions
from streamconv.checkpoints.cerebras.mapping import CARRIED, CEREBRAS, FIRST_RELEASE, SECTION, implied, stored_tensors
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import shards
from streamconv.containers.documents import read_yaml
from streamconv.errors import RefusedError, some
from streamconv.families.mpt import MPT
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, stand_ins
from streamconv.model.settings import describe, flattened
from streamconv.operations.cast import cast
from streamconv.storage import File
from streamconv.tensors import Tensor

OLDER_NAMES = ("relative_pe_helper.slopes", "embedding_layer.position_embeddings.weight")


class Params(Struct, frozen=True):
    """The source's whole YAML, which is kept when converting to another Cerebras release."""

    document: dict[str, Any]


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    file = _only_file(
        checkpoint, (".yaml", ".yml"), "Give --source-config FILE with the YAML that it was trained with."
    )
    document = read_yaml(file)
    if not isinstance(params := document.get(SECTION), dict):
        raise RefusedError(f"{file.url} has no `{SECTION}:` section. Give the params file of releases 2.0 to 2.2.")
    if not isinstance(document.get("runconfig") or {}, dict):
        raise RefusedError(f"`runconfig:` in {file.url} holds no keys and values. Fix it, or take it out.")
    arch, release = CEREBRAS.read(params, file.name), checkpoint.format
    if job.config_only:
        tensors = stand_ins(arch)
    else:
        inventory = ledger.inventory
        found = _tensors(_only_file(checkpoint, (".mdl",), "Give the path of the one to convert as SRC."), ledger)
        inventory.enter(found, lambda name: name.removeprefix(f"{SECTION}."))  # a trainer wraps the model once more
        release = FIRST_RELEASE if any(name in inventory.stored_names for name in OLDER_NAMES) else release
        tensors = {stored.role: inventory.take(stored.name(), stored.shape) for stored in stored_tensors(arch, release)}
        for name, (expected, meaning) in implied(arch, tensors, release).items():
            if name in inventory.unclaimed:
                problem = f"{name} is not {meaning}, and MPT has no place for it. To lose it, give --drop '*{name}'."
                inventory.take_copy(name, cast(expected, inventory.unclaimed[name].dtype), problem)
        inventory.close(f"the model in {file.name}")
    return Model(
        format=release,
        architecture=arch,
        tensors=tensors,
        config=_config(arch, params, checkpoint, needs),
        files=companions.travelling(checkpoint),
        native=Params(document),
    )


def _only_file(checkpoint: Checkpoint, endings: tuple[str, ...], fix: str) -> File:
    names = [name for name in checkpoint.files if name.endswith(endings)]
    names = [checkpoint.named] if checkpoint.named in names else names
    if len(names) != 1:
        raise RefusedError(f"{checkpoint.url} has {some(names) or f'no {endings[0]} file'}. {fix}")
    return checkpoint.files[names[0]]


def _tensors(file: File, ledger: Ledger) -> dict[str, Tensor]:
    if file.read(0, 2) == b"PK":  # the vendor's loader takes a plain torch.save too
        return shards.state_dict(file, ledger)
    from streamconv.containers import hdf5

    tensors, others = hdf5.index(file, SECTION)
    if others:
        ledger.notes.append(f"Left behind beside the weights in {file.name}: {some(others)}.")
    return tensors


def _config(arch: Architecture, params: dict[str, Any], checkpoint: Checkpoint, needs: Needs) -> dict[str, Any] | None:
    """The config.json beside the weights, which must agree with the YAML; or else a config made from the YAML."""
    if (config := companions.read_config(checkpoint)) is not None:
        other = MPT.dialect.read({**flattened(MPT.config(arch)), **flattened(config)}, CONFIG)
        if fields := arch.differences(other):
            raise RefusedError(
                *(
                    f"{CEREBRAS.label(field)} is {describe(arch, field)} in the YAML, and {describe(other, field)} "
                    f"in {CONFIG}. Are they of one model?"
                    for field in fields
                )
            )
        return config
    if needs.tensors == "by name":
        MPT.dialect.require_expressible(arch, "MPT", CEREBRAS)
    elif MPT.dialect.cannot_express(arch):
        return None
    return MPT.config(arch) | {key: params[key] for key in CARRIED if isinstance(params.get(key), float)}
