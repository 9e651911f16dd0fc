"""What a worker does with a task, on any engine and any device."""

import errno
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import zip_longest

from msgspec import Struct

from streamconv.containers.extents import ALIGNMENT
from streamconv.errors import UnfinishedError
from streamconv.plans import Compare, Fill, Task
from streamconv.storage import File, side_by_side
from streamconv.tensors import Tensor, arithmetic
from streamconv.tensors.arrays import Arrays, TorchArrays
from streamconv.tensors.evaluation import TILE, Evaluator
from streamconv.tensors.reading import Reader
from streamconv.workers.filling import Filler, Piece

RETRY_DELAYS = (0.1, 0.5, 2.0, 8.0)
LASTING_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT}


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
            fillers = [Filler(window, writers) for window in task.windows]
            for skip in range(0, max(window.stop - window.start for window in task.windows), step):
                self._advance({filler: filler.pieces(skip, skip + step) for filler in fillers})
            self.reader.finish()
            side_by_side(lambda filler: filler.writer.close(), fillers, task.windows[0].draft)
        return [filler.crcs for filler in fillers]

    def _advance(self, pieces: dict[Filler, list[Piece]]) -> None:
        """If the source is too much to hold, as two transposed matrices may be, they go one piece at a time."""
        tile = self._hold([tensor for some in pieces.values() for _, tensor in some])
        if tile is None and any(len(some) > 1 for some in pieces.values()):
            for row in zip_longest(*pieces.values()):
                self._advance({filler: [piece] for filler, piece in zip(pieces, row, strict=True) if piece})
            return
        while pieces:
            filler = min(pieces, key=lambda filler: filler.is_busy)
            filler.advance(self.evaluator, pieces.pop(filler), tile or self.step)

    def _compare(self, task: Compare) -> dict[int, float]:
        differences: dict[int, float] = {}
        for index, left, right in task.parts:
            for sides in _in_step((left, right), self.step):
                for pair in _in_step(sides, self._hold(sides) or self.step):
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

    def _hold(self, tensors: list[Tensor]) -> int | None:
        """The tile size, if their source is held. Else it is read anew for each tile, which should then be large."""
        if self.stop.is_set():
            raise StoppedError
        return self.tile if self.reader.hold(tensors) else None


def _in_step(sides: tuple[Tensor, Tensor] | list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    count, step = sides[0].numel, limit // sum(side.dtype.size for side in sides)
    for start in range(0, count, step):
        yield [side.narrow(0, start, min(start + step, count)) for side in sides]
