"""Weights that Megatron stores with a number added, as it does the gain of DeltaNet's norm less 1.

The sum rounds. So an import keeps the original in the checkpoint's common state, beside the sum that it stored, and an
export takes the original only while the weight still is that sum. No trainer saves that part of the state again.

The optimizer's masters and moments are never shifted: they are of the weight as Megatron holds it.
"""

from typing import Any

from msgspec.structs import replace

from streamconv.model.architecture import Architecture
from streamconv.model.model import Model
from streamconv.model.roles import Role
from streamconv.model.steps import Arithmetic
from streamconv.operations.cast import cast
from streamconv.operations.shift import Shift, original_if_unchanged
from streamconv.tensors import Tensor

ORIGINALS = "streamconv_originals"
Originals = dict[str, dict[str, Tensor]]  # for each role's name, its "original" and the sum that was "stored"


def as_stored(model: Model, of_run: Originals | None) -> tuple[Model, Originals]:
    """The model with Megatron's weights, and the originals of those that differ. A run has its own, or none."""
    shifted = {role: step.pack(model.tensors[role]) for role, step in _steps(model.arch).items()}
    originals: Originals = {}
    for role, stored in shifted.items():
        if of_run is None:
            originals[str(role)] = {"original": model.tensors[role], "stored": stored}
        elif pair := of_run.get(str(role)):
            originals[str(role)] = {part: cast(tensor, stored.dtype) for part, tensor in pair.items()}
    return replace(model, tensors=model.tensors | shifted) if shifted else model, originals


def as_meant(tensors: dict[Role, Tensor], arch: Architecture, originals: Originals) -> dict[Role, Tensor]:
    """Megatron's weights as the model means them."""
    meant = dict(tensors)
    for role, step in _steps(arch).items():
        meant[role] = step.unpack(tensors[role])
        if kept := originals.get(str(role)):
            meant[role] = original_if_unchanged(tensors[role], kept["stored"], kept["original"], meant[role])
    return meant


def originals_in(common: dict[str, Any], tensors: dict[Role, Tensor], arch: Architecture) -> Originals:
    """The originals in a checkpoint's common state that have the shape and the dtype of their weights."""
    kept, found = common.get(ORIGINALS), {}
    for role in _steps(arch) if isinstance(kept, dict) else ():
        pair, weight = common[ORIGINALS].get(str(role)), tensors[role]
        if isinstance(pair, dict) and all(_is_like(pair.get(part), weight) for part in ("original", "stored")):
            found[str(role)] = {part: pair[part] for part in ("original", "stored")}
    return found


def _is_like(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (weight.shape, weight.dtype)


def _steps(arch: Architecture) -> dict[Role, Arithmetic]:
    shifts = {module: by for block in arch.used for module, by in block.megatron_shifts(arch).items()}
    steps = {module: Arithmetic(Shift(by), Shift(-by)) for module, by in shifts.items()}
    return {role: steps[role.module] for role in arch.parameters if role.module in steps} if steps else {}
