"""FP8 codes with one scale for each box of the matrix: their products in fp32, rounded as by a cast."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from streamconv.tensors import Array, Arrays, DType, Operation, Tensor, Values, elementwise
from streamconv.tensors.arithmetic import every_code, from_float32, to_float32

MOST_TABLES = 128  # tables of 256 entries, as many as an int16 can index


def dequantised(codes: Tensor, scales: Tensor, box: Sequence[int], dtype: DType) -> Tensor:
    """Multiplies FP8 codes by their scales.

    `box` is the size that one scale covers, over the last two axes. Boxes at the edges may be smaller.
    """
    for axis, size in enumerate(box, len(codes.shape) - 2):
        scales = scales.repeat(axis, size).narrow(axis, 0, codes.shape[axis])
    return elementwise(SCALE, [codes, scales], dtype)


class Scale(Operation):
    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        """Returns the bits of each code times its scale.

        Where many codes share each scale, the 256 results of each are computed and looked up.
        """
        (codes, scales), xp = inputs, arrays.xp
        count = prod(scales.bits.shape)
        if count <= MOST_TABLES and 256 * count < prod(codes.bits.shape):
            with suppress(OverflowError):  # the code that overflows may not occur in the tensor
                every = Values(every_code(arrays, codes.dtype), codes.dtype)
                table = _products(arrays, every, Values(scales.bits.reshape(-1, 1), scales.dtype), dtype)
                starts = arrays.convert(xp.arange(0, 256 * count, 256, device=arrays.device), xp.int16)
                return arrays.look_up(table.reshape(-1), codes.bits.view(xp.uint8) + starts.reshape(scales.bits.shape))
        return _products(arrays, codes, scales, dtype)


SCALE = Scale()


def _products(arrays: Arrays, codes: Values, scales: Values, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return from_float32(arrays, to_float32(arrays, *codes) * to_float32(arrays, *scales), dtype)
