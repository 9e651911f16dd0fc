"""`fully_sharded_model_space`, in which the state of each rank's part of a weight is stored flat.

A weight [X, Y] that was cut into parts [x, y] has the state [X / x, Y / y, x * y]. Layers and experts are axes with
parts of length 1. SwiGLU's gate and up halves are parts of their own, so they lie in the weight's order.
"""

from math import prod

from streamconv.tensors import Shape, Tensor, concat

FORM = "fully_sharded_model_space"


def unflattened(state: Tensor, shape: Shape) -> Tensor:
    """Returns the state in its weight's shape, or as it is if it is no flattened form of that shape."""
    grid = state.shape[:-1]
    if len(grid) != len(shape) or state.numel != prod(shape) or not state.numel:
        return state
    if any(size % count for size, count in zip(shape, grid, strict=True)):
        return state
    return _joined(state, tuple(size // count for size, count in zip(shape, grid, strict=True)), axis=0)


def _joined(state: Tensor, part: Shape, axis: int) -> Tensor:
    if axis == len(part):
        return state.reshape(part)
    return concat([_joined(state.select(n), part, axis + 1) for n in range(state.shape[0])], axis)
