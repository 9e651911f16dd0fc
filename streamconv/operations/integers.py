"""Changing the width of signed integers. A value that does not fit is an error."""

from collections.abc import Sequence

from streamconv.tensors import Array, Arrays, BadValuesError, DType, Operation, Tensor, Values, elementwise


def as_integers(tensor: Tensor, dtype: DType) -> Tensor:
    """The tensor in `dtype`, if it has int32 or int64. Any other stays as it is."""
    if tensor.dtype is dtype or tensor.dtype not in (DType.I32, DType.I64):
        return tensor
    return elementwise(RESIZE, [tensor], dtype)


class Resize(Operation):
    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        resized = arrays.convert(inputs[0].bits, arrays.bits[dtype.size])
        if (resized != inputs[0].bits).any():
            raise BadValuesError(f"holds a number that {dtype} cannot. Use a sound save.")
        return resized


RESIZE = Resize()
