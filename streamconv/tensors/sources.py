"""Where the bytes of a view come from: a file, or one of these."""

from msgspec import Struct

from streamconv.storage import Buffer, File
from streamconv.tensors.tiled import Tiled


class Literal(Struct, frozen=True, gc=False):
    data: bytes

    def read(self, start: int, stop: int) -> Buffer:
        return memoryview(self.data)[start:stop]


class Noise(Struct, frozen=True, gc=False):
    """Endless rows of normally distributed fp32. Each row has its own seed, so any part can be made alone."""

    seed: int
    width: int
    std: float

    def read(self, start: int, stop: int) -> Buffer:
        from numpy.random import RandomState  # unlike Generator, its stream is frozen across numpy releases

        row_bytes = 4 * self.width
        rows = range(start // row_bytes, -(-stop // row_bytes))
        data = b"".join(RandomState([self.seed, r]).normal(0, self.std, self.width).astype("<f4").data for r in rows)
        return memoryview(data)[start % row_bytes :][: stop - start]


Source = File | Literal | Noise | Tiled
