"""The interfaces of arithmetic. An operation is pickled for the workers, and never changes.

One kernel serves numpy and torch: `arrays.xp` is the library, and arrays hold raw bits (see `arrays.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.dtypes import DType

if TYPE_CHECKING:
    from streamconv.tensors.lazy import Tensor


class Values(NamedTuple):
    bits: Array
    dtype: DType


class BadValuesError(Exception):
    """Raised by a kernel. Its text follows the name of the tensor: "holds a NaN. Convert ..."."""


class _Kernel:
    def __repr__(self) -> str:
        """The same in every process, so that a resumed job knows its plan again."""
        return f"{type(self).__name__}({vars(self)})"


class Operation(_Kernel, ABC):
    """An elementwise operation: each element of the result depends only on the same element of each input."""

    @abstractmethod
    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        """The bits of the result. Inputs may be any part of their tensors, are broadcast, and must not be changed."""


class BandOperation(_Kernel, ABC):
    """An operation whose result is made in bands of whole rows, on a grid that no task or rank can move."""

    @property
    def rows_together(self) -> int:
        """A band has a multiple of so many rows, unless it is the last."""
        return 1

    def inputs_of(self, inputs: "Sequence[Tensor]", rows: range) -> "Sequence[Tensor]":
        """The parts of the inputs that these rows of the result depend on."""
        return [tensor.narrow(0, rows.start, rows.stop) for tensor in inputs]

    @abstractmethod
    def compute(self, arrays: Arrays, inputs: Sequence[Values], rows: range, dtype: DType) -> Array:
        """The bits of those rows, from those parts, which must not be changed."""
