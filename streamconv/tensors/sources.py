"""Where the bytes of a view come from: a file, or one of these."""

from math import prod
from typing import TYPE_CHECKING

from msgspec import Struct

from streamconv.storage import Buffer, File
from streamconv.tensors.dtypes import DType
from streamconv.tensors.operation import BandOperation
from streamconv.tensors.tiled import Tiled

if TYPE_CHECKING:
    from streamconv.tensors.lazy import Tensor


class Literal(Struct, frozen=True, gc=False):
    data: bytes

    def read(self, start: int, stop: int) -> Buffer:
        return memoryview(self.data)[start:stop]


class Computed(Struct, frozen=True, cache_hash=True):
    """The row-major result of an operation, which is made `band` rows at a time."""

    operation: BandOperation
    inputs: "tuple[Tensor, ...]"
    shape: tuple[int, ...]
    dtype: DType
    band: int

    @property
    def row_size(self) -> int:
        return prod(self.shape[1:]) * self.dtype.size

    def bands_around(self, start: int, stop: int) -> tuple[int, int]:
        """The bytes of the whole bands that hold this range."""
        size = self.band * self.row_size
        return start - start % size, min(stop + -stop % size, self.shape[0] * self.row_size)


Source = File | Literal | Computed | Tiled
