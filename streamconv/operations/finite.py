"""A check that passes a tensor through, and fails if it holds a NaN or an infinity."""

from collections.abc import Sequence

from streamconv.tensors import Array, Arrays, BadValuesError, DType, Operation, Tensor, Values, arithmetic, elementwise
from streamconv.tensors.dtypes import FP8


def finite(tensor: Tensor) -> Tensor:
    return elementwise(FINITE, [tensor], tensor.dtype) if tensor.dtype.is_float or tensor.dtype in FP8 else tensor


class Finite(Operation):
    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        if not arithmetic.all_finite(*inputs[0]):
            raise BadValuesError("holds a NaN or an infinity. Convert an earlier checkpoint.")
        return inputs[0].bits


FINITE = Finite()
