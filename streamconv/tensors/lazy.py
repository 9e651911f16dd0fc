"""Lazy tensors: a shape, a dtype and a recipe. Building one reads nothing.

Slicing, splitting an axis and permuting are pushed down to the strides of the leaves. So a recipe has few kinds of
node, it grows with the number of stored pieces, and a slice of it names exactly the bytes that the slice needs.
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from msgspec import Struct
from msgspec.structs import replace

from streamconv.storage import File
from streamconv.tensors.dtypes import DType
from streamconv.tensors.operation import BandOperation, Operation
from streamconv.tensors.sources import Computed, Literal, Source
from streamconv.tensors.tiled import Tiled

Shape = tuple[int, ...]
BAND_ELEMENTS = 1 << 18  # so that a band's temporaries stay in the cache. An operation's bits may depend on it


class Tensor(Struct, frozen=True, gc=False, tag=True):
    shape: Shape
    dtype: DType

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def views(self) -> "Iterable[View]":
        """The leaves of the recipe."""
        raise NotImplementedError

    def stored_views(self) -> "Iterator[View]":
        """Yields the leaves of the recipe, with a computed one replaced by those of its inputs."""
        for view in self.views():
            if type(view.source) is Computed:
                for tensor in view.source.inputs:
                    yield from tensor.stored_views()
            else:
                yield view

    def origins(self) -> list[str]:
        """The names of the source's tensors that it is made of."""
        return list(dict.fromkeys(view.origin for view in self.stored_views() if view.origin))

    def unstacked(self) -> "Tensor":
        """The same tensor, as a Concat if it is a Stack."""
        return self

    def narrow(self, axis: int, start: int, stop: int) -> "Tensor":
        if not 0 <= start <= stop <= self.shape[axis]:
            raise IndexError(f"{start}:{stop} is outside axis {axis} of {self.shape}")
        if stop - start == self.shape[axis]:
            return self
        if start == stop:
            return zeros(_put(self.shape, axis, 0), self.dtype)
        return self._narrow(axis, start, stop)

    def part(self, axis: int, index: int, count: int) -> "Tensor":
        """One of `count` equal parts."""
        size, rest = divmod(self.shape[axis], count)
        if rest:
            raise ValueError(f"{count} does not divide axis {axis} of {self.shape}")
        return self.narrow(axis, index * size, (index + 1) * size)

    def select(self, index: int) -> "Tensor":
        """The tensor at `index` of the first axis, without that axis."""
        if not 0 <= index < self.shape[0]:
            raise IndexError(f"{index} is outside the first axis of {self.shape}")
        return self._select(index)

    def reshape(self, shape: Shape) -> "Tensor":
        old = self.shape
        if shape == old:
            return self
        if prod(shape) != prod(old):
            raise ValueError(f"cannot reshape {old} to {shape}")
        return self._reshape(shape) if prod(shape) else zeros(shape, self.dtype)

    def permute(self, order: Shape) -> "Tensor":
        raise NotImplementedError

    def repeat(self, axis: int, times: int) -> "Tensor":
        """Repeats each element along `axis`, `times` times."""
        return self._split(axis, 1)._broadcast(axis + 1, times)._merge(axis)

    def _select(self, index: int) -> "Tensor":
        return self.narrow(0, index, index + 1).reshape(self.shape[1:])

    def _reshape(self, shape: Shape) -> "Tensor":
        """Keep the axes that agree at both ends, merge those between, and split them anew."""
        old, most = self.shape, min(len(self.shape), len(shape)) - 1
        head = next((n for n in range(most) if old[n] != shape[n]), most)
        tail = next((n for n in range(most - head) if old[-1 - n] != shape[-1 - n]), most - head)
        tensor = self
        for _ in range(len(old) - head - tail - 1):
            tensor = tensor._merge(head)
        for size in reversed(shape[head + 1 : len(shape) - tail]):
            tensor = tensor._split(head, size)
        return tensor

    def _narrow(self, axis: int, start: int, stop: int) -> "Tensor":
        raise NotImplementedError

    def _broadcast(self, axis: int, size: int) -> "Tensor":
        """Widen an axis of length 1."""
        raise NotImplementedError

    def _split(self, axis: int, inner: int) -> "Tensor":
        """Make two axes of one, the second of length `inner`."""
        raise NotImplementedError

    def _merge(self, axis: int) -> "Tensor":
        """Make one axis of `axis` and the next."""
        shape = self.shape
        return Merged((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]), self.dtype, self, axis)


class View(Tensor, frozen=True, gc=False):
    """Elements of a source. `offset` counts bytes and `strides` count elements; `origin` is the source's name."""

    source: Source
    offset: int
    strides: Shape
    origin: str = ""

    @property
    def file(self) -> File | None:
        source = self.source
        return source if isinstance(source, File) else source.file if isinstance(source, Tiled) else None

    @property
    def end(self) -> int:
        """The byte after the last one that the view touches."""
        if 0 in self.shape:
            return self.offset
        last = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return self.offset + (last + 1) * self.dtype.size

    @property
    def is_contiguous(self) -> bool:
        return _is_dense(self.shape, self.strides)

    def views(self) -> "Iterable[View]":
        return (self,)

    def permute(self, order: Shape) -> "View":
        return self._with(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order))

    def named(self, origin: str) -> "View":
        return replace(self, origin=origin)

    def is_alias_of(self, other: Tensor | None) -> bool:
        return isinstance(other, View) and self.named(other.origin) == other

    def _with(self, shape: Shape, strides: Shape, skip: int = 0) -> "View":
        return View(shape, self.dtype, self.source, self.offset + skip * self.dtype.size, strides, self.origin)

    def _reshape(self, shape: Shape) -> Tensor:
        return self._with(interned(shape), row_major(shape)) if self.is_contiguous else super()._reshape(shape)

    def _select(self, index: int) -> "View":
        return self._with(_rest(self.shape), _rest(self.strides), index * self.strides[0])

    def _narrow(self, axis: int, start: int, stop: int) -> "View":
        return self._with(_put(self.shape, axis, stop - start), self.strides, start * self.strides[axis])

    def _broadcast(self, axis: int, size: int) -> "View":
        return self._with(_put(self.shape, axis, size), _put(self.strides, axis, 0))

    def _split(self, axis: int, inner: int) -> "View":
        size, stride = self.shape[axis], self.strides[axis]
        return self._with(
            _put(self.shape, axis, size // inner, inner), _put(self.strides, axis, stride * inner, stride)
        )

    def _merge(self, axis: int) -> Tensor:
        (outer, inner), (outer_stride, inner_stride) = self.shape[axis : axis + 2], self.strides[axis : axis + 2]
        if outer > 1 and inner > 1 and outer_stride != inner * inner_stride:
            return super()._merge(axis)
        stride = outer_stride if inner == 1 else inner_stride
        return self._with(
            (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :]),
            (*self.strides[:axis], stride, *self.strides[axis + 2 :]),
        )


class Concat(Tensor, frozen=True, gc=False):
    """A join of two or more parts, none empty. Part n lies between `bounds[n]` and `bounds[n + 1]` on `axis`."""

    parts: tuple[Tensor, ...]
    axis: int
    bounds: Shape

    def views(self) -> Iterator[View]:
        for part in self.parts:
            yield from part.views()

    def permute(self, order: Shape) -> Tensor:
        return concat([part.permute(order) for part in self.parts], order.index(self.axis))

    def _select(self, index: int) -> Tensor:
        if self.axis:
            parts = tuple([part._select(index) for part in self.parts])
            return Concat(_rest(self.shape), self.dtype, parts, self.axis - 1, self.bounds)
        n = bisect_right(self.bounds, index) - 1
        return self.parts[n]._select(index - self.bounds[n])

    def _narrow(self, axis: int, start: int, stop: int) -> Tensor:
        if axis != self.axis:
            parts = tuple([part._narrow(axis, start, stop) for part in self.parts])
            return Concat(_put(self.shape, axis, stop - start), self.dtype, parts, self.axis, self.bounds)
        bounds = self.bounds
        hit = range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))
        return concat(
            [self.parts[n].narrow(axis, max(start - bounds[n], 0), min(stop, bounds[n + 1]) - bounds[n]) for n in hit],
            axis,
        )

    def _broadcast(self, axis: int, size: int) -> Tensor:
        return concat([part._broadcast(axis, size) for part in self.parts], self.axis)

    def _split(self, axis: int, inner: int) -> Tensor:
        if axis != self.axis:
            return concat([part._split(axis, inner) for part in self.parts], _after_split(self.axis, axis))
        # Runs of whole rows lie within one part. A row that crosses a bound is a concat along the inner axis.
        edges = sorted({edge for bound in self.bounds for edge in (bound // inner, -(-bound // inner))})
        runs = []
        for first, last in pairwise(edges):
            run = self.narrow(axis, first * inner, last * inner)
            if last - first == 1 and isinstance(run, Concat) and run.axis == axis:
                runs.append(concat([part._split(axis, part.shape[axis]) for part in run.parts], axis + 1))
            else:
                runs.append(run._split(axis, inner))
        return concat(runs, axis)

    def _merge(self, axis: int) -> Tensor:
        if self.axis == axis + 1 and self.shape[axis] > 1:
            return super()._merge(axis)
        return concat([part._merge(axis) for part in self.parts], self.axis - 1 if axis < self.axis else self.axis)


class Merged(Tensor, frozen=True, gc=False):
    """`inner` with `axis` and the next axis merged into one, where strides cannot express that."""

    inner: Tensor
    axis: int

    def views(self) -> Iterable[View]:
        return self.inner.views()

    def permute(self, order: Shape) -> Tensor:
        pairs = [(a, a + 1) if a == self.axis else (_after_split(a, self.axis),) for a in order]
        return self.inner.permute(sum(pairs, ()))._merge(order.index(self.axis))

    def _select(self, index: int) -> Tensor:
        if self.axis:
            return Merged(_rest(self.shape), self.dtype, self.inner._select(index), self.axis - 1)
        row, column = divmod(index, self.inner.shape[1])
        return self.inner._select(row)._select(column)

    def _narrow(self, axis: int, start: int, stop: int) -> Tensor:
        if axis != self.axis:
            return self.inner._narrow(_after_split(axis, self.axis), start, stop)._merge(self.axis)
        width, boxes = self.inner.shape[axis + 1], []
        while start < stop:  # at most three boxes: the end of a row, whole rows, the start of a row
            row, column = divmod(start, width)
            rows = 1 if column else max((stop - start) // width, 1)
            columns = min(width - column, stop - start)
            box = self.inner.narrow(axis, row, row + rows).narrow(axis + 1, column, column + columns)
            boxes.append(box._merge(axis))
            start += rows * columns
        return concat(boxes, axis)

    def _broadcast(self, axis: int, size: int) -> Tensor:
        return self.inner._broadcast(_after_split(axis, self.axis), size)._merge(self.axis)

    def _split(self, axis: int, inner: int) -> Tensor:
        if axis != self.axis:
            return self.inner._split(_after_split(axis, self.axis), inner)._merge(_after_split(self.axis, axis))
        width = self.inner.shape[axis + 1]
        if inner == width:
            return self.inner
        if inner % width == 0:
            return self.inner._split(axis, inner // width)._merge(axis + 1)
        if width % inner == 0:
            return self.inner._split(axis + 1, inner)._merge(axis)
        starts = range(0, self.shape[axis], inner)
        return concat([self._narrow(axis, start, start + inner)._split(axis, inner) for start in starts], axis)


class Elementwise(Tensor, frozen=True, gc=False):
    """An operation on inputs of this shape."""

    inputs: tuple[Tensor, ...]
    operation: Operation

    def views(self) -> Iterator[View]:
        for tensor in self.inputs:
            yield from tensor.views()

    def permute(self, order: Shape) -> Tensor:
        return self._each(lambda tensor: tensor.permute(order))

    def within_layout(self) -> Tensor:
        """The same values, with the last input's outermost join or merge done after the arithmetic."""
        last = self.inputs[-1].unstacked()
        if isinstance(last, Merged):
            return Merged(self.shape, self.dtype, self._split(last.axis, last.inner.shape[last.axis + 1]), last.axis)
        if isinstance(last, Concat):
            return concat([self._narrow(last.axis, *bounds) for bounds in pairwise(last.bounds)], last.axis)
        return self

    def _each(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = tuple([move(tensor) for tensor in self.inputs])
        return Elementwise(inputs[0].shape, self.dtype, inputs, self.operation)

    def _select(self, index: int) -> Tensor:
        inputs = tuple([tensor._select(index) for tensor in self.inputs])
        return Elementwise(inputs[0].shape, self.dtype, inputs, self.operation)

    def _reshape(self, shape: Shape) -> Tensor:
        return self._each(lambda tensor: tensor._reshape(shape))

    def _narrow(self, axis: int, start: int, stop: int) -> Tensor:
        return self._each(lambda tensor: tensor._narrow(axis, start, stop))

    def _broadcast(self, axis: int, size: int) -> Tensor:
        return self._each(lambda tensor: tensor._broadcast(axis, size))

    def _split(self, axis: int, inner: int) -> Tensor:
        return self._each(lambda tensor: tensor._split(axis, inner))

    def _merge(self, axis: int) -> Tensor:
        return self._each(lambda tensor: tensor._merge(axis))


def elementwise(operation: Operation, inputs: Sequence[Tensor], dtype: DType) -> Tensor:
    if any(tensor.shape != inputs[0].shape for tensor in inputs):
        raise ValueError(f"the inputs of {operation} differ in shape")
    return Elementwise(inputs[0].shape, dtype, tuple(inputs), operation)


def computed(operation: BandOperation, inputs: Sequence[Tensor], shape: Shape, dtype: DType) -> View:
    """The result of an operation that needs more than one element. It is cut and joined as stored bytes are."""
    together = operation.rows_together
    band = max(BAND_ELEMENTS // (together * prod(shape[1:]) or 1), 1) * together
    return stored(Computed(operation, tuple(inputs), shape, dtype, band), 0, shape, dtype)


def concat(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    given = list(tensors)
    first = given[0]
    if len(given) == 1:
        return first
    across = _put(first.shape, axis)
    parts: list[Tensor] = []
    for tensor in given:
        if tensor.dtype is not first.dtype or _put(tensor.shape, axis) != across:
            raise ValueError(f"cannot join {tensor.dtype}{tensor.shape} to {first.dtype}{first.shape} on axis {axis}")
        if isinstance(tensor, Concat) and tensor.axis == axis:
            parts += tensor.parts
        elif tensor.shape[axis]:
            parts.append(tensor)
    bounds = tuple(accumulate([part.shape[axis] for part in parts], initial=0))
    shape = _put(first.shape, axis, bounds[-1])
    if 0 in shape:
        return zeros(shape, first.dtype)
    return parts[0] if len(parts) == 1 else Concat(interned(shape), first.dtype, tuple(parts), axis, interned(bounds))


def stored(source: Source, offset: int, shape: Shape, dtype: DType, origin: str = "") -> View:
    return View(shape, dtype, source, offset, row_major(shape), origin)


def literal(data: bytes, dtype: DType = DType.U8) -> View:
    return View(interned((len(data) // dtype.size,)), dtype, Literal(data), 0, (1,))


def whole_file(file: File) -> View:
    return stored(file, 0, (file.size,), DType.U8)


@functools.lru_cache(4096)
def zeros(shape: Shape, dtype: DType) -> View:
    return View(shape, dtype, Literal(bytes(dtype.size)), 0, (0,) * len(shape))


@functools.lru_cache(4096)
def interned(shape: Shape) -> Shape:
    """Returns one shared tuple for all equal shapes.

    A model has many tensors and few shapes, so a shape is kept once, and what follows from it is cached.
    """
    return shape


@functools.lru_cache(4096)
def row_major(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


@functools.lru_cache(4096)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(
        size < 2 or stride == dense for size, stride, dense in zip(shape, strides, row_major(shape), strict=True)
    )


@functools.lru_cache(4096)
def _rest(values: Shape) -> Shape:
    return values[1:]


def _after_split(axis: int, split: int) -> int:
    """The number of `axis` once the axis `split` has become two."""
    return axis + 1 if axis > split else axis


def _put(values: Shape, axis: int, *new: int) -> Shape:
    return values[:axis] + new + values[axis + 1 :]
