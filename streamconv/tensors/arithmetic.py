"""Float arithmetic on raw bits, with the same result on every device: nearest even, and one NaN."""

import numpy as np

from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.dtypes import FP8, DType

# Elements at a time: few enough that the wide temporaries stay in the cache, and enough to keep GIL contention low.
MOST_ELEMENTS = 1 << 20
INFINITY = {DType.F16: 0x7C00, DType.BF16: 0x7F80, DType.F32: 0x7F80_0000, DType.F64: 0x7FF0 << 48}
# These FP8 types have no infinity, or spend their last codes on it and on NaN.
INFINITY |= {DType.F8_E4M3: 0x7F, DType.F8_E5M2: 0x7C}
NAN = {DType.F16: 0x7E00, DType.BF16: 0x7FC0, DType.F32: 0x7FC0_0000}


def cast(arrays: Arrays, bits: Array, old: DType, new: DType) -> Array:
    """Converts the bits of `old` floats to those of the nearest `new` ones.

    Raises OverflowError if a finite value has no finite neighbour in `new`.
    """
    if old.size == 2 and DType.F16 in (old, new):
        result = arrays.look_up(_table(arrays, old, new), bits)
    else:
        result = _round(arrays, to_float32(arrays, bits, old), new)
    if not all_finite(result, new):
        if ((magnitude(result, new) >= INFINITY[new]) & (magnitude(bits, old) < INFINITY[old])).any():
            raise OverflowError
        result = arrays.xp.where(magnitude(result, new) > INFINITY[new], NAN[new], result)
    return result


def from_float32(arrays: Arrays, floats: Array, dtype: DType) -> Array:
    """The bits of the nearest values. Raises OverflowError as `cast` does."""
    return cast(arrays, floats.view(arrays.xp.int32), DType.F32, dtype)


def rounds_to(arrays: Arrays, bits: Array, old: DType, expected: Array, new: DType) -> bool:
    try:
        return not ((bits if old is new else cast(arrays, bits, old, new)) != expected).any()
    except OverflowError:
        return False


def magnitude(bits: Array, dtype: DType) -> Array:
    return bits & ((1 << (8 * dtype.size - 1)) - 1)


def all_finite(bits: Array, dtype: DType) -> bool:
    return bool(magnitude(bits, dtype).max() < INFINITY[dtype])


def largest_difference(arrays: Arrays, left: Array, left_type: DType, right: Array, right_type: DType) -> float:
    """The largest absolute difference between two flat arrays. NaN if only one side of a pair is NaN."""
    largest = 0.0
    for start in range(0, len(left), MOST_ELEMENTS):
        a = _to_float64(arrays, left[start : start + MOST_ELEMENTS], left_type)
        b = _to_float64(arrays, right[start : start + MOST_ELEMENTS], right_type)
        with np.errstate(all="ignore"):
            gaps = arrays.xp.where((a == b) | ((a != a) & (b != b)), 0.0, abs(a - b))
        largest = float(np.maximum(largest, float(gaps.max())))
    return largest


def _to_float64(arrays: Arrays, bits: Array, dtype: DType) -> Array:
    """The values as float64. Types that numpy has no numbers for count as their codes."""
    xp = arrays.xp
    if dtype in (DType.F16, DType.BF16, *FP8):
        return arrays.convert(to_float32(arrays, bits, dtype), xp.float64)
    native = not dtype.is_quantised and dtype is not DType.C64
    return arrays.convert(bits.view(getattr(xp, dtype.value)) if native else bits, xp.float64)


def to_float32(arrays: Arrays, bits: Array, dtype: DType) -> Array:
    """The numbers that the bits stand for."""
    xp = arrays.xp
    if dtype is DType.BF16:
        wide = arrays.convert(bits, xp.int32)
        wide <<= 16
        return wide.view(xp.float32)
    if dtype in FP8:
        if (dtype, DType.F32) not in arrays.tables:
            arrays.tables[dtype, DType.F32] = arrays.upload(_fp8_values(dtype).tobytes()).view(xp.float32)
        return arrays.look_up(arrays.tables[dtype, DType.F32], bits)
    with np.errstate(all="ignore"):
        return arrays.convert(bits.view(getattr(xp, dtype.value)), xp.float32)


def _round(arrays: Arrays, floats: Array, dtype: DType) -> Array:
    xp = arrays.xp
    if dtype is not DType.BF16:
        with np.errstate(all="ignore"):
            return arrays.convert(floats, getattr(xp, dtype.value)).view(arrays.bits[dtype.size])
    if xp.isnan(floats.max()):  # rounding would carry a NaN's payload into its sign
        floats = xp.where(xp.isnan(floats), float("nan"), floats)
    bits = floats.view(xp.int32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return arrays.convert(rounded, xp.int16)


def _fp8_values(dtype: DType) -> Array:
    codes = np.arange(256)
    if dtype is DType.F8_E5M2:  # the high byte of an fp16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent, fraction = (codes >> 3) & 15, (codes & 7) / 8
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    return (np.where((codes & 0x7F) == 0x7F, np.nan, sizes) * np.where(codes & 0x80, -1, 1)).astype(np.float32)


def _table(arrays: Arrays, old: DType, new: DType) -> Array:
    """A look-up table of every value of `old` in `new`. It beats numpy, which converts fp16 one element at a time."""
    if (old, new) not in arrays.tables:
        arrays.tables[old, new] = _round(arrays, to_float32(arrays, every_code(arrays, old), old), new)
    return arrays.tables[old, new]


def every_code(arrays: Arrays, dtype: DType) -> Array:
    return arrays.convert(arrays.xp.arange(1 << (8 * dtype.size), device=arrays.device), arrays.bits[dtype.size])
