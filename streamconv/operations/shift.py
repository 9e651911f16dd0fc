"""Adding a number to each element, and undoing that exactly where the original was kept."""

from collections.abc import Sequence

from streamconv.tensors import Array, Arrays, BandOperation, DType, Operation, Tensor, Values, computed
from streamconv.tensors.arithmetic import from_float32, to_float32


class Shift(Operation):
    def __init__(self, by: float) -> None:
        self.by = by

    def __eq__(self, other: object) -> bool:
        """A shift and its inverse are made apart, and cancel by being equal to those of a step."""
        return isinstance(other, Shift) and other.by == self.by

    def __hash__(self) -> int:
        return hash(self.by)

    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        return from_float32(arrays, to_float32(arrays, *inputs[0]) + self.by, dtype)


def original_if_unchanged(stored: Tensor, as_imported: Tensor, original: Tensor, otherwise: Tensor) -> Tensor:
    """`original` if every element of `stored` is as it was imported, and else all of `otherwise`."""
    operation = IfUnchanged(stored.shape[0])
    return computed(operation, [stored, as_imported, original, otherwise], stored.shape, otherwise.dtype)


class IfUnchanged(BandOperation):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    @property
    def rows_together(self) -> int:
        return self.rows

    def compute(self, arrays: Arrays, inputs: Sequence[Values], rows: range, dtype: DType) -> Array:
        stored, as_imported, original, otherwise = inputs
        return otherwise.bits if (stored.bits != as_imported.bits).any() else original.bits
