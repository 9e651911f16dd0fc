"""The steps from roles to a stored tensor, and back. They work on the last axes, so experts may lie along a first."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from streamconv.tensors import Elementwise, Operation, Shape, Tensor, concat, elementwise


class Fuse(NamedTuple):
    """The rows of several tensors in one: the first of `groups` parts of each, then the second, and so on."""

    shapes: tuple[Shape, ...]
    groups: int

    @property
    def shape(self) -> Shape:
        if len(self.shapes) == 1:
            return self.shapes[0]
        return (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        lead = self._lead(parts[0])
        grouped = [part.reshape(lead + self._grouped(shape)) for part, shape in zip(parts, self.shapes, strict=True)]
        return concat(grouped, self._axis(lead)).reshape(lead + self.shape)

    def cut(self, whole: Tensor) -> list[Tensor]:
        if len(self.shapes) == 1:
            return [whole]
        lead = self._lead(whole)
        grouped, parts, start = whole.reshape(lead + self._grouped(self.shape)), [], 0
        for shape in self.shapes:
            stop = start + shape[0] // self.groups
            parts.append(grouped.narrow(self._axis(lead), start, stop).reshape(lead + shape))
            start = stop
        return parts

    def _lead(self, tensor: Tensor) -> Shape:
        return tensor.shape[: len(tensor.shape) - len(self.shapes[0])]

    def _grouped(self, shape: Shape) -> Shape:
        return (self.groups, shape[0] // self.groups, *shape[1:]) if self.groups > 1 else shape

    def _axis(self, lead: Shape) -> int:
        """The axis along which a group's parts follow each other."""
        return len(lead) + 1 if self.groups > 1 else len(lead)


class Step(ABC):
    """A change between a tensor as the model means it and as a format stores it."""

    @abstractmethod
    def pack(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack(self, tensor: Tensor) -> Tensor: ...

    def shape(self, shape: Shape) -> Shape:
        """The stored shape of a tensor that has `shape` before this step."""
        return shape


class Transpose(Step):
    def pack(self, tensor: Tensor) -> Tensor:
        *lead, rows, columns = range(len(tensor.shape))
        return tensor.permute((*lead, columns, rows))

    def unpack(self, tensor: Tensor) -> Tensor:
        return self.pack(tensor)

    def shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1], shape[-2])


class Arithmetic(Step):
    """A step that stores the values after the operation `there`, which `back` undoes.

    Each may round, so a tensor that is read and stored again in one job goes through neither.
    """

    def __init__(self, there: Operation, back: Operation) -> None:
        self.there, self.back = there, back

    def pack(self, tensor: Tensor) -> Tensor:
        return _applied(self.there, self.back, tensor)

    def unpack(self, tensor: Tensor) -> Tensor:
        return _applied(self.back, self.there, tensor)


def _applied(operation: Operation, inverse: Operation, tensor: Tensor) -> Tensor:
    if isinstance(tensor, Elementwise) and tensor.operation == inverse:
        return tensor.inputs[0]
    return elementwise(operation, [tensor], tensor.dtype)
