"""Casting to another float type: the nearest value, ties to even. A finite value that would overflow is an error."""

from collections.abc import Sequence

from streamconv.tensors import Array, Arrays, DType, Elementwise, Operation, Tensor, Values, arithmetic, elementwise


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if dtype is tensor.dtype else elementwise(CAST, [tensor], dtype)


def uncast(tensor: Tensor) -> Tensor:
    """The tensor that this one is a cast of, or else this one."""
    return tensor.inputs[0] if isinstance(tensor, Elementwise) and tensor.operation is CAST else tensor


class Cast(Operation):
    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        return arithmetic.cast(arrays, *inputs[0], dtype)


CAST = Cast()
