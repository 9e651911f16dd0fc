"""The steps from roles to a stored tensor, and back. They work on the last axes, so experts may lie along a first."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from streamconv.operations.cast import cast, uncast
from streamconv.operations.finite import FINITE, finite
from streamconv.tensors import DType, Elementwise, Operation, Shape, Tensor, concat, elementwise
from streamconv.tensors.joins import pieces, with_pieces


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
    """A change between a tensor as the model means it and as a format stores it.

    It gets one expert at a time, unless it `TAKES_ALL_EXPERTS` along a first axis, which is faster to plan.
    """

    TAKES_ALL_EXPERTS: ClassVar[bool] = False

    @abstractmethod
    def pack(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack(self, tensor: Tensor) -> Tensor: ...

    def shape(self, shape: Shape) -> Shape:
        """The stored shape of a tensor that has `shape` before this step."""
        return shape


class Transpose(Step):
    TAKES_ALL_EXPERTS = True

    def pack(self, tensor: Tensor) -> Tensor:
        *lead, rows, columns = range(len(tensor.shape))
        return tensor.permute((*lead, columns, rows))

    def unpack(self, tensor: Tensor) -> Tensor:
        return self.pack(tensor)

    def shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1], shape[-2])


class Arithmetic(Step):
    """A step that stores the values after the operation `there`, which `back` undoes.

    Each may round, so a tensor that is read and stored again in one job goes through neither. With --dtype,
    they work in the wider of the two dtypes.
    """

    TAKES_ALL_EXPERTS = True

    def __init__(self, there: Operation, back: Operation) -> None:
        self.there, self.back = there, back

    def pack(self, tensor: Tensor) -> Tensor:
        return _applied(self.there, self.back, tensor)

    def unpack(self, tensor: Tensor) -> Tensor:
        return _applied(self.back, self.there, tensor)


def cast_before_arithmetic(tensor: Tensor, dtype: DType) -> Tensor:
    """Casts the tensor. A widening cast goes before the Arithmetic that it was read with, which then rounds less."""
    if dtype.size <= tensor.dtype.size or not any(map(_is_arithmetic, pieces(tensor))):
        return cast(tensor, dtype)

    def widened(piece: Tensor) -> Tensor:
        if isinstance(piece, Elementwise) and _is_arithmetic(piece):
            return elementwise(piece.operation, [cast_before_arithmetic(piece.inputs[0], dtype)], dtype)
        return cast(piece, dtype)

    return with_pieces(tensor, widened)


def _is_arithmetic(tensor: Tensor) -> bool:
    return isinstance(tensor, Elementwise) and [operand.dtype for operand in tensor.inputs] == [tensor.dtype]


def _applied(operation: Operation, inverse: Operation, tensor: Tensor) -> Tensor:
    """The tensor after `operation`. It looks through joins, checks and narrowing casts for an `inverse` to cancel."""

    def applied(piece: Tensor) -> Tensor:
        if isinstance(piece, Elementwise) and piece.operation == inverse:
            return piece.inputs[0]
        if isinstance(piece, Elementwise) and piece.operation is FINITE:
            return finite(_applied(operation, inverse, piece.inputs[0]))
        if (wider := uncast(piece)).dtype.size > piece.dtype.size:
            return cast(_applied(operation, inverse, wider), piece.dtype)
        return elementwise(operation, [piece], piece.dtype)

    return with_pieces(tensor, applied)
