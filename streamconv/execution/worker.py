"""What a worker does with a task, on any engine and any device."""

import errno
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32, crc32_combine

from streamconv.containers.extents import ALIGNMENT, Extent
from streamconv.errors import UnfinishedError
from streamconv.plans import Compare, Fill, Task, Window, flat_range
from streamconv.storage import File, side_by_side
from streamconv.storage.volumes import Write, volume_for
from streamconv.tensors import Literal, Tensor, arithmetic
from streamconv.tensors.arrays import Arrays, TorchArrays
from streamconv.tensors.cutting import stretches
from streamconv.tensors.evaluation import TILE, Evaluator
from streamconv.tensors.reading import Reader

RETRY_DELAYS = (0.1, 0.5, 2.0, 8.0)
LASTING_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT}
# A hint between this process's threads: two that write one file wait for each other in the kernel.
_being_written: set[str] = set()

Piece = tuple[int, Tensor]  # a stretch, after the index of its extent in the window


class Done(Struct, frozen=True, omit_defaults=True):
    """A fill gives a CRC for each extent's share of each window. A compare gives the failed checks, and their gaps."""

    crcs: list[list[int]] = []
    differences: dict[int, float] = {}
    bytes_read: int = 0
    node: str = ""


class StoppedError(Exception):
    pass


class Worker:
    def __init__(
        self, memory: int, device: str | None, copies: dict[File, File], stop: threading.Event, node: str = ""
    ) -> None:
        """`device` is torch's name for it, or None for numpy."""
        self.arrays = TorchArrays(device) if device else Arrays()
        self.reader = Reader(self.arrays, memory * 3 // 4, copies)
        self.evaluator = Evaluator(self.reader)
        self.step = memory // 6  # its source fits the reader's budget even where a cast makes it four times smaller
        self.tile = self.step if device else TILE
        self.stop, self.node = stop, node

    def run(self, task: Task) -> Done:
        delays = iter(RETRY_DELAYS)
        while True:
            self.reader.bytes_read = 0
            try:
                with self.arrays.own_stream():
                    crcs, differences = (self._fill(task), {}) if isinstance(task, Fill) else ([], self._compare(task))
                return Done(crcs, differences, self.reader.bytes_read, self.node)
            except OSError as error:
                self.reader.finish()  # a source that shrinks under its map shows as EFAULT
                delay = next(delays, None)
                if delay is None or error.errno in LASTING_ERRORS:
                    raise UnfinishedError(f"{error}. Mend that and run the job again: it carries on.") from None
                if self.stop.wait(delay):
                    raise StoppedError from None

    def _fill(self, task: Fill) -> list[list[int]]:
        """Siblings advance together, a step at a time, so that the source rows that they share are read once."""
        step = max(self.step // len(task.windows) // ALIGNMENT, 1) * ALIGNMENT
        with ExitStack() as writers:
            fillers = [_Filler(window, writers) for window in task.windows]
            for skip in range(0, max(window.stop - window.start for window in task.windows), step):
                pieces = {filler: filler.pieces(skip, skip + step) for filler in fillers}
                if self._hold([tensor for some in pieces.values() for _, tensor in some]):
                    self._advance(pieces, self.tile)
                    continue
                for row in zip_longest(*pieces.values()):  # a few columns of two transposed matrices span them both
                    self._advance_piece({filler: [piece] for filler, piece in zip(pieces, row, strict=True) if piece})
            self.reader.finish()
            side_by_side(lambda filler: filler.writer.close(), fillers, task.windows[0].draft)
        return [filler.crcs for filler in fillers]

    def _advance_piece(self, pieces: "dict[_Filler, list[Piece]]") -> None:
        self._advance(pieces, self._tile_for([tensor for some in pieces.values() for _, tensor in some]))

    def _advance(self, pieces: "dict[_Filler, list[Piece]]", tile: int) -> None:
        while pieces:
            filler = min(pieces, key=lambda filler: filler.window.draft in _being_written)
            filler.advance(self.evaluator, pieces.pop(filler), tile)

    def _compare(self, task: Compare) -> dict[int, float]:
        differences: dict[int, float] = {}
        for index, left, right in task.parts:
            for sides in _in_step((left, right), self.step):
                for pair in _in_step(sides, self._tile_for(sides)):
                    if (difference := self._difference(*pair)) is not None:
                        differences[index] = max(difference, differences.get(index, 0.0))
        self.reader.finish()
        return differences

    def _difference(self, left: Tensor, right: Tensor) -> float | None:
        a, b = self.evaluator.array(left), self.evaluator.array(right)
        if left.dtype is right.dtype and not (a != b).any():
            return None
        largest = arithmetic.largest_difference(self.arrays, a, left.dtype, b, right.dtype)
        return math.inf if math.isnan(largest) else largest

    def _tile_for(self, tensors: list[Tensor]) -> int:
        """A source too scattered to hold is read anew for each tile, so those are large."""
        return self.tile if self._hold(tensors) else self.step

    def _hold(self, tensors: list[Tensor]) -> bool:
        if self.stop.is_set():
            raise StoppedError
        return self.reader.hold(tensors)


class _Filler:
    """One window while it is filled. Without a draft it is only summed."""

    def __init__(self, window: Window, writers: ExitStack) -> None:
        self.window = window
        self.offsets = [extent.offset for extent in window.extents]
        self.crcs = [0] * len(window.extents)
        self.write: Write = lambda buffers: None
        self.writer = writers.enter_context(ExitStack())  # closing it syncs or uploads
        if window.draft:
            writer = volume_for(window.draft).writer(window.draft, window.number, window.start, window.stop)
            self.write = self.writer.enter_context(writer)

    def pieces(self, skip: int, until: int) -> list[Piece]:
        """The stretches in that range of the window."""
        window, pieces = self.window, list[Piece]()
        start, stop = window.start + skip, min(window.start + until, window.stop)
        numbers = range(max(bisect_right(self.offsets, start) - 1, 0), bisect_left(self.offsets, stop) * (start < stop))
        for n in numbers:
            extent = window.extents[n]
            tensor = extent.tensor
            if n == numbers[0] or n == numbers[-1]:
                first, last = max(start - extent.offset, 0), min(stop, extent.end) - extent.offset
                if last - first < tensor.nbytes:
                    tensor = flat_range(tensor, first // tensor.dtype.size, last // tensor.dtype.size)
            for stretch in stretches(tensor):
                pieces.append((n, stretch))
        return pieces

    def advance(self, evaluator: Evaluator, pieces: list[Piece], tile: int) -> None:
        """Small buffers are written together, since each call hands the interpreter's lock to another thread."""
        _being_written.add(self.window.draft)
        extents, crcs, batch, size = self.window.extents, self.crcs, [], 0
        try:
            for n, tensor in pieces:
                for data in evaluator.stream(self._sealed(extents[n], tensor) if extents[n].seals else tensor, tile):
                    crcs[n] = crc32(data, crcs[n])
                    batch.append(data)
                    if (size := size + len(data)) >= TILE // 2:
                        self.write(batch)
                        batch, size = [], 0
            self.write(batch)
        finally:
            _being_written.discard(self.window.draft)

    def _sealed(self, extent: Extent, part: Tensor) -> Tensor:
        return replace(part, source=Literal(self._seal(extent)))

    def _seal(self, extent: Extent) -> bytes:
        data = bytearray(extent.literal_bytes)
        for position, offset in extent.seals:
            crc = self.window.earlier_crcs.get(offset, 0)
            n = bisect_right(self.offsets, offset) - 1
            if n >= 0 and self.offsets[n] == offset:
                crc = crc32_combine(crc, self.crcs[n], self.window.share(self.window.extents[n]))
            data[position : position + 4] = crc.to_bytes(4, "little")
        return bytes(data)


def _in_step(sides: tuple[Tensor, Tensor] | list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    count, step = sides[0].numel, limit // sum(side.dtype.size for side in sides)
    for start in range(0, count, step):
        yield [side.narrow(0, start, min(start + step, count)) for side in sides]
