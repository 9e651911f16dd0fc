"""A file that is yet to be written: runs of bytes, one after another."""

from collections.abc import Sequence

from msgspec import Struct

from streamconv.tensors import DType, Literal, Tensor, View, literal, zeros

# Two NFS clients that write into one page lose data, and some hosts have pages of 64 KiB.
ALIGNMENT = 64 << 10


class Extent(Struct, frozen=True, gc=False):
    """A run of an output file: one tensor, or the container's own bytes, for which `name` is empty.

    A CRC patch `(position, offset)` says that the four bytes at `position` in this extent are the CRC32 of the earlier
    extent at `offset` in the file.
    """

    offset: int
    tensor: Tensor
    name: str = ""
    crc_patches: tuple[tuple[int, int], ...] = ()

    @property
    def end(self) -> int:
        return self.offset + self.tensor.nbytes

    @property
    def is_literal(self) -> bool:
        return type(self.tensor) is View and type(self.tensor.source) is Literal

    @property
    def literal_bytes(self) -> bytes:
        assert isinstance(self.tensor, View) and isinstance(self.tensor.source, Literal)
        return self.tensor.source.data


class Extents:
    """Builds a file from its start. Literal bytes between two tensors become one extent."""

    def __init__(self) -> None:
        self.size = 0
        self._done: list[Extent] = []
        self._bytes = bytearray()
        self._crc_patches: list[tuple[int, int]] = []

    def write(self, data: bytes | bytearray, crc_patches: Sequence[tuple[int, int]] = ()) -> None:
        """Appends literal bytes. A patch's position counts from the start of `data`."""
        if crc_patches:
            self._crc_patches += [(len(self._bytes) + position, offset) for position, offset in crc_patches]
        self._bytes += data
        self.size += len(data)

    def place(self, tensor: Tensor, name: str) -> None:
        self.flush()
        self._done.append(Extent(self.size, tensor, name))
        self.size += tensor.nbytes

    def pad(self, multiple: int) -> None:
        if gap := -self.size % multiple:
            self.place(zeros((gap,), DType.U8), "")

    def paste(self, extents: Sequence[Extent]) -> None:
        """Appends the extents of a whole file."""
        self.flush()
        base = self.size
        for extent in extents:
            crc_patches = extent.crc_patches and tuple(
                [(position, base + offset) for position, offset in extent.crc_patches]
            )
            self._done.append(Extent(base + extent.offset, extent.tensor, extent.name, crc_patches))
        self.size += extents[-1].end

    def flush(self) -> None:
        if self._bytes:
            self._done.append(
                Extent(self.size - len(self._bytes), literal(bytes(self._bytes)), "", tuple(self._crc_patches))
            )
            self._bytes, self._crc_patches = bytearray(), []

    def finish(self) -> tuple[Extent, ...]:
        self.flush()
        return tuple(self._done)
