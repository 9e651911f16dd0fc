"""Many like tensors as one, along a new first axis: a layer's experts.

Each step of a recipe then costs the same for any number of them.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from streamconv.tensors.lazy import Merged, Shape, Tensor, View, concat
from streamconv.tensors.sources import Literal

NOWHERE = Literal(b"")


class Stack(Tensor, frozen=True, gc=False):
    """The view `each`, laid at the address of each of `members`."""

    each: View
    members: tuple[View, ...]

    def views(self) -> Iterator[View]:
        return map(self._select, range(len(self.members)))

    def unstacked(self) -> Tensor:
        return _joined(list(self.views()))

    def permute(self, order: Shape) -> Tensor:
        if order[0]:
            return self.unstacked().permute(order)
        return self._of(self.each.permute(tuple(axis - 1 for axis in order[1:])))

    def _of(self, each: View) -> "Stack":
        return Stack((len(self.members), *each.shape), self.dtype, each, self.members)

    def _select(self, index: int) -> View:
        each, member = self.each, self.members[index]
        return View(each.shape, each.dtype, member.source, member.offset + each.offset, each.strides, member.origin)

    def _narrow(self, axis: int, start: int, stop: int) -> Tensor:
        if axis:
            return self._of(self.each._narrow(axis - 1, start, stop))
        if stop - start == 1:
            return _joined([self._select(start)])
        return Stack((stop - start, *self.each.shape), self.dtype, self.each, self.members[start:stop])

    def _broadcast(self, axis: int, size: int) -> Tensor:
        return self._of(self.each._broadcast(axis - 1, size))  # the first axis never has length 1

    def _split(self, axis: int, inner: int) -> Tensor:
        return self._of(self.each._split(axis - 1, inner)) if axis else self.unstacked()._split(axis, inner)

    def _merge(self, axis: int) -> Tensor:
        if not axis:
            return self.unstacked()._merge(axis)
        each = self.each._merge(axis - 1)
        return (
            self._of(each) if isinstance(each, View) else Merged((self.shape[0], *each.shape), self.dtype, self, axis)
        )


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks tensors of one shape and dtype along a new first axis."""
    first = tensors[0]
    if len(tensors) > 1 and isinstance(first, View) and first.numel:
        form = first.shape, first.strides, first.dtype
        members = [view for view in tensors if type(view) is View and (view.shape, view.strides, view.dtype) == form]
        if len(members) == len(tensors):
            each = replace(first, source=NOWHERE, offset=0, origin="")
            return Stack((len(members), *first.shape), first.dtype, each, tuple(members))
    return _joined(tensors)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return concat([tensor.reshape((1, *tensor.shape)) for tensor in tensors])
