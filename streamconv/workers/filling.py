"""One window of an output file while it is written and checksummed."""

from bisect import bisect_right
from contextlib import ExitStack

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.containers.extents import Extent
from streamconv.plans import Window, flat_range, reaching_into
from streamconv.storage import Buffer
from streamconv.storage.volume_choice import volume_for
from streamconv.storage.volumes import Receipt, Writer
from streamconv.tensors import Literal, Tensor
from streamconv.tensors.cutting import segments
from streamconv.tensors.evaluation import TILE, Evaluator

# A hint between this process's threads: two that write one file wait for each other in the kernel.
_being_written: set[str] = set()

Piece = tuple[int, Tensor]  # a segment, after the index of its extent in the window


class Filler:
    """Writes and checksums one window. Without a draft, the window is only checksummed."""

    def __init__(self, window: Window, writers: ExitStack) -> None:
        self.window = window
        self.offsets = [extent.offset for extent in window.extents]
        self.crcs = [0] * len(window.extents)
        self.writer: Writer | None = None
        self.opened = writers.enter_context(ExitStack())  # closing it syncs or uploads
        if window.draft:
            writer = volume_for(window.draft).writer(window.draft, window.start, window.stop, window.part_size)
            self.writer = self.opened.enter_context(writer)

    @property
    def receipts(self) -> list[Receipt]:
        return self.writer.receipts if self.writer else []

    @property
    def is_busy(self) -> bool:
        return self.window.draft in _being_written

    def pieces(self, skip: int, until: int) -> list[Piece]:
        """The segments in that range of the window."""
        window, pieces = self.window, list[Piece]()
        start, stop = window.start + skip, min(window.start + until, window.stop)
        if start >= stop:
            return []
        numbers = reaching_into(self.offsets, start, stop)
        for n in numbers:
            extent = window.extents[n]
            tensor = extent.tensor
            if n == numbers[0] or n == numbers[-1]:
                first, last = max(start - extent.offset, 0), min(stop, extent.end) - extent.offset
                if last - first < tensor.nbytes:
                    tensor = flat_range(tensor, first // tensor.dtype.size, last // tensor.dtype.size)
            for segment in segments(tensor):
                pieces.append((n, segment))
        return pieces

    def advance(self, evaluator: Evaluator, pieces: list[Piece], tile: int) -> None:
        """Evaluates, checksums and writes the next segments of the window.

        Small buffers are written together, since each call hands the interpreter's lock to another thread.
        """
        _being_written.add(self.window.draft)
        extents, crcs, batch, size = self.window.extents, self.crcs, [], 0
        try:
            for n, tensor in pieces:
                for data in evaluator.stream(
                    self._patched(extents[n], tensor) if extents[n].crc_patches else tensor, tile
                ):
                    crcs[n] = crc32(data, crcs[n])
                    batch.append(data)
                    if (size := size + len(data)) >= TILE // 2:
                        self._write(batch)
                        batch, size = [], 0
            self._write(batch)
        finally:
            _being_written.discard(self.window.draft)

    def _write(self, buffers: list[Buffer]) -> None:
        if self.writer:
            self.writer.write(buffers)

    def _patched(self, extent: Extent, part: Tensor) -> Tensor:
        """`part` of the extent, with the checksums filled in."""
        data = bytearray(extent.literal_bytes)
        for position, offset in extent.crc_patches:
            crc = self.window.earlier_crcs.get(offset, 0)
            n = bisect_right(self.offsets, offset) - 1
            if n >= 0 and self.offsets[n] == offset:
                crc = crc32_combine(crc, self.crcs[n], self.window.share(self.window.extents[n]))
            data[position : position + 4] = crc.to_bytes(4, "little")
        return replace(part, source=Literal(bytes(data)))
