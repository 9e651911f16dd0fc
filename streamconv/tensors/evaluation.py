"""From a recipe to its bytes, on numpy or on torch."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from streamconv.errors import FailedError
from streamconv.storage import Buffer
from streamconv.tensors import arithmetic
from streamconv.tensors.arrays import Array
from streamconv.tensors.cutting import tiles
from streamconv.tensors.lazy import Concat, Elementwise, Finite, Master, Merged, Scaled, Tensor, View
from streamconv.tensors.reading import Reader

# A tile is gathered, summed and written while it is still in the core's cache.
TILE = 2 << 20
# A transposing copy touches one cache line for each column, so it takes few columns at a time. They are packed first:
# rows that lie a multiple of 4 KiB apart compete for a few sets of the cache.
TRANSPOSE_BLOCK = 128


class Evaluator:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.arrays = reader, reader.arrays

    def stream(self, stretch: Tensor, tile: int = TILE) -> Iterator[Buffer]:
        """Its bytes in row-major order."""
        for part in tiles(stretch, tile):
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
        if view.end - view.offset > self.reader.budget:  # few elements from a long span: read it in halves
            axes = range(len(view.shape))
            self._fill_halves(view, out, max(axes, key=lambda axis: view.strides[axis] * (view.shape[axis] > 1)))
        elif _is_transposed(view) and self.arrays.device == "cpu":
            source = self._strided(view)
            for start in range(0, view.shape[-1], TRANSPOSE_BLOCK):
                block = np.s_[..., start : start + TRANSPOSE_BLOCK]
                out[block] = self.arrays.xp.asarray(source[block], copy=True)
        else:
            out[...] = self._strided(view)

    def _compute(self, tensor: Elementwise, out: Array) -> None:
        if tensor.numel > arithmetic.BLOCK and self.arrays.device == "cpu":
            self._fill_halves(tensor, out, next(axis for axis, size in enumerate(tensor.shape) if size > 1))
        else:
            out[None] = self._apply(tensor, [self._operand(operand)[None] for operand in tensor.inputs])

    def _operand(self, tensor: Tensor) -> Array:
        """A view is used where it lies, and what it repeats is left to broadcasting."""
        if not isinstance(tensor, View) or tensor.end - tensor.offset > self.reader.budget or _is_transposed(tensor):
            return self.array(tensor)
        once = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        return self._strided(replace(tensor, shape=once))

    def _fill_halves(self, tensor: Tensor, out: Array, axis: int) -> None:
        size = tensor.shape[axis]
        for start, stop in (0, size // 2), (size // 2, size):
            self._fill(tensor.narrow(axis, start, stop), _cut(out, axis, start, stop))

    def _apply(self, tensor: Elementwise, inputs: list[Array]) -> Array:
        types = [operand.dtype for operand in tensor.inputs]
        if isinstance(tensor, Finite):
            if not arithmetic.all_finite(inputs[0], tensor.dtype):
                raise FailedError(f"{origins(tensor)} holds a NaN or an infinity. Convert an earlier checkpoint.")
            return inputs[0]
        if isinstance(tensor, Master):
            if not arithmetic.rounds_to(self.arrays, inputs[1], types[1], inputs[0], types[0]):
                raise FailedError(tensor.problem)
            return inputs[1]
        try:
            if isinstance(tensor, Scaled):
                return arithmetic.dequantise(self.arrays, inputs[0], types[0], inputs[1], types[1], tensor.dtype)
            return arithmetic.cast(self.arrays, inputs[0], types[0], tensor.dtype)
        except OverflowError:
            raise FailedError(
                f"{origins(tensor)} holds a value too large for {tensor.dtype}. Choose a --dtype with a wider range, "
                "or leave it out."
            ) from None


def origins(tensor: Tensor) -> str:
    return " or ".join(dict.fromkeys(view.origin for view in tensor.views() if view.origin))


def _is_transposed(view: View) -> bool:
    return len(view.shape) > 1 and view.strides[-1] > 1


def _cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]
