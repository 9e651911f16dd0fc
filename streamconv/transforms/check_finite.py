"""--check-finite: fails a job whose tensors hold a NaN or an infinity."""

from msgspec.structs import replace

from streamconv.model.model import Model
from streamconv.operations.finite import finite


def checked_finite(model: Model) -> Model:
    states = {kind: {role: finite(tensor) for role, tensor in state.items()} for kind, state in model.states.items()}
    return replace(model.with_each_weight(lambda name, tensor: finite(tensor)), states=states)
