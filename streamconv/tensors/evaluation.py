"""From a recipe to its bytes, on numpy or on torch."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from streamconv.errors import FailedError
from streamconv.storage import Buffer, File
from streamconv.tensors import arithmetic
from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.cutting import tiles
from streamconv.tensors.dtypes import DType
from streamconv.tensors.lazy import Concat, Elementwise, Merged, Shape, Tensor, View
from streamconv.tensors.operation import BadValuesError, Values
from streamconv.tensors.reading import Reader
from streamconv.tensors.sources import Computed

# A tile is gathered, checksummed and written while it is still in the core's cache.
TILE = 2 << 20
# A transposing copy touches one cache line for each column, so it takes few columns at a time. They are packed first:
# rows that lie a multiple of 4 KiB apart compete for a few sets of the cache.
TRANSPOSED_COLUMNS = 128
KERNEL_ERRORS = (BadValuesError, OverflowError)


class Evaluator:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.arrays = reader, reader.arrays

    @staticmethod
    def within(arrays: Arrays, budget: int, copies: Mapping[File, File] | None = None) -> "Evaluator":
        """An Evaluator that holds at most `budget` bytes of sources, stored or computed."""
        return Evaluator(Reader(arrays, budget, copies or {}, _compute_bands))

    def stream(self, segment: Tensor, tile: int = TILE) -> Iterator[Buffer]:
        """Yields the segment's bytes in row-major order, a tile at a time."""
        for part in tiles(segment, tile):
            if isinstance(part, View) and part.is_contiguous:
                yield self.reader.bytes(part.source, part.offset, part.offset + part.nbytes)
            else:
                yield self.arrays.download(self.array(part))

    def array(self, tensor: Tensor) -> Array:
        """The bits of a tensor that is small enough to hold. Not to be written to."""
        if isinstance(tensor, View) and tensor.is_contiguous and tensor.numel:
            return self._strided(tensor)
        out = self.arrays.empty(tensor.shape, tensor.dtype)
        if tensor.numel:
            self._fill(tensor, out)
        return out

    def _fill(self, tensor: Tensor, out: Array) -> None:
        tensor = tensor.unstacked()
        if isinstance(tensor, Elementwise):
            tensor = tensor.within_layout()
        if isinstance(tensor, View):
            self._copy(tensor, out)
        elif isinstance(tensor, Concat):
            for part, start in zip(tensor.parts, tensor.bounds, strict=False):
                self._fill(part, _cut(out, tensor.axis, start, start + part.shape[tensor.axis]))
        elif isinstance(tensor, Merged):
            self._fill(tensor.inner, out.reshape(tensor.inner.shape))  # splitting an axis never copies
        else:
            assert isinstance(tensor, Elementwise)
            self._compute(tensor, out)

    def _strided(self, view: View) -> Array:
        return self.arrays.strided(self.reader.span(view.source, view.offset, view.end), view)

    def _copy(self, view: View, out: Array) -> None:
        if view.end - view.offset > self.reader.budget and view.numel > 1:
            # Few elements from a long span: read it in halves.
            axes = [axis for axis, size in enumerate(view.shape) if size > 1]
            self._fill_halves(view, out, max(axes, key=view.strides.__getitem__))
        elif _is_transposed(view) and self.arrays.device == "cpu":
            source = self._strided(view)
            for start in range(0, view.shape[-1], TRANSPOSED_COLUMNS):
                columns = np.s_[..., start : start + TRANSPOSED_COLUMNS]
                out[columns] = self.arrays.xp.asarray(source[columns], copy=True)
        else:
            out[...] = self._strided(view)

    def _compute(self, tensor: Elementwise, out: Array) -> None:
        if tensor.numel > arithmetic.MOST_ELEMENTS and self.arrays.device == "cpu":
            self._fill_halves(tensor, out, next(axis for axis, size in enumerate(tensor.shape) if size > 1))
        else:
            out[None] = self._apply(tensor, [self._operand(operand)[None] for operand in tensor.inputs])

    def _operand(self, tensor: Tensor) -> Array:
        """The array for an input of an operation. A view is not copied, and what it repeats is left to broadcasting."""
        if not isinstance(tensor, View) or tensor.end - tensor.offset > self.reader.budget or _is_transposed(tensor):
            return self.array(tensor)
        once = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        return self._strided(replace(tensor, shape=once))

    def _fill_halves(self, tensor: Tensor, out: Array, axis: int) -> None:
        size = tensor.shape[axis]
        for start, stop in (0, size // 2), (size // 2, size):
            self._fill(tensor.narrow(axis, start, stop), _cut(out, axis, start, stop))

    def _apply(self, tensor: Elementwise, inputs: list[Array]) -> Array:
        values = [Values(bits, operand.dtype) for bits, operand in zip(inputs, tensor.inputs, strict=True)]
        try:
            result = tensor.operation.compute(self.arrays, values, tensor.dtype)
        except KERNEL_ERRORS as error:
            raise _naming_sources(error, tensor.inputs, tensor.dtype) from None
        shape = tuple(inputs[0].shape)
        for bits in inputs[1:]:
            shape = tuple(map(max, shape, bits.shape))
        return _checked(result, tensor.operation, self.arrays, shape, tensor.dtype)


def _compute_bands(reader: Reader, source: Computed, start: int, data: Array) -> None:
    arrays, evaluator, operation = reader.arrays, Evaluator(reader), source.operation
    first, last = start // source.row_size, (start + len(data)) // source.row_size
    if first == last:
        return
    out = data.view(arrays.bits[source.dtype.size]).reshape(last - first, *source.shape[1:])
    is_held = reader.hold(operation.inputs_of(source.inputs, range(first, last)))
    for top in range(first, last, source.band):
        rows = range(top, min(top + source.band, last))
        inputs = operation.inputs_of(source.inputs, rows)
        if not is_held:
            reader.hold(inputs)
        values = [Values(evaluator.array(tensor), tensor.dtype) for tensor in inputs]
        try:
            result = operation.compute(arrays, values, rows, source.dtype)
        except KERNEL_ERRORS as error:
            raise _naming_sources(error, inputs, source.dtype) from None
        shape = (len(rows), *source.shape[1:])
        out[top - first : rows.stop - first] = _checked(result, operation, arrays, shape, source.dtype)


def _checked(result: Array, operation: object, arrays: Arrays, shape: Shape, dtype: DType) -> Array:
    """A kernel's result. Storing one of another type or shape would convert or repeat it in silence."""
    bits = arrays.bits[dtype.size]
    if not hasattr(result, "dtype") or result.dtype != bits or tuple(result.shape) != shape:
        found = f"{result.dtype} of {list(result.shape)}" if hasattr(result, "dtype") else f"{result!r:.40}"
        raise FailedError(
            f"The operation {type(operation).__name__} gave {found}, where the bits of {dtype} of {list(shape)} are "
            "expected. Return `from_float32(arrays, values, dtype)`, with a value for each element."
        )
    return result


def _naming_sources(error: Exception, inputs: Sequence[Tensor], dtype: DType) -> FailedError:
    """A kernel's error, with the names of the source's tensors."""
    names = " or ".join(dict.fromkeys(name for tensor in inputs for name in tensor.origins()))
    too_large = f"holds a value too large for {dtype}. Choose a --dtype with a wider range, or leave it out."
    return FailedError(f"{names} {too_large if isinstance(error, OverflowError) else error}")


def _is_transposed(view: View) -> bool:
    return len(view.shape) > 1 and view.strides[-1] > 1


def _cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]
