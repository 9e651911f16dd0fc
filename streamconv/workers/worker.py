"""What a worker does with a task, on any engine and any device."""

import errno
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import zip_longest
from threading import Event

from msgspec import Struct
from msgspec.structs import replace

from streamconv.containers.extents import ALIGNMENT
from streamconv.errors import UnfinishedError
from streamconv.plans import Compare, Task, Window
from streamconv.storage import File, side_by_side, ulimits
from streamconv.storage.volumes import Receipt
from streamconv.tensors import Tensor, arithmetic
from streamconv.tensors.arrays import Arrays, TorchArrays
from streamconv.tensors.evaluation import TILE, Evaluator
from streamconv.workers.filling import Filler, Piece

MOST_OPEN_FILES = 32  # on S3, each holds a part in memory
RETRY_DELAYS = (0.1, 0.5, 2.0, 8.0)
LASTING_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT}


class Done(Struct, frozen=True, omit_defaults=True):
    """The result of a task.

    A fill gives, for each window, its receipts and a CRC for each extent's share of it. A compare gives the failed
    checks, and their largest differences. `by_node` has the bytes that each Ray node wrote.
    """

    crcs: list[list[int]] = []
    receipts: list[list[Receipt]] = []
    differences: dict[int, float] = {}
    bytes_read: int = 0
    by_node: dict[str, int] = {}


class Allowance(Struct, frozen=True):
    """What one worker may hold: bytes of buffers and mapped pages, and output files that are open at once."""

    memory: int
    open_files: int

    @staticmethod
    def among(workers: int, memory: int) -> "Allowance":
        """The allowance of each of `workers` workers in this process.

        The workers of a process share five eighths of its spare descriptors. Each also reads a file or two.
        """
        share = ulimits.spare_descriptors() * 5 // 8 // workers
        return Allowance(memory, min(max(share - 2, 1), MOST_OPEN_FILES))


class StoppedError(Exception):
    pass


class Worker:
    def __init__(self, allowance: Allowance, device: str | None, copies: dict[File, File], stop: Event) -> None:
        """Makes a worker on `device`, which is torch's name for it, or None for numpy."""
        memory, self.open_files = allowance.memory, allowance.open_files
        self.arrays = TorchArrays(device) if device else Arrays()
        self.evaluator = Evaluator.within(self.arrays, memory * 3 // 4, copies)
        self.reader = self.evaluator.reader
        self.step = memory // 6  # its source fits the reader's budget even where a cast makes it four times smaller
        self.tile = self.step if device else TILE
        self.stop = stop

    def run(self, task: Task) -> Done:
        delays = iter(RETRY_DELAYS)
        while True:
            self.reader.bytes_read = 0
            try:
                with self.arrays.own_stream(), closing(self.reader):
                    return self._attempt(task)
            except OSError as error:
                delay = next(delays, None)
                if delay is None or error.errno in LASTING_ERRORS:
                    raise UnfinishedError(f"{error}. Fix that and run the job again: it resumes.") from None
                if self.stop.wait(delay):
                    raise StoppedError from None

    def _attempt(self, task: Task) -> Done:
        if isinstance(task, Compare):
            return Done(differences=self._compare(task), bytes_read=self.reader.bytes_read)
        windows, filled = list(task.windows), dict[str, Filler]()
        if len(windows) > self.open_files:
            windows.sort(key=_source_address)  # so that those which share source rows still go together
        for first in range(0, len(windows), self.open_files):
            batch = [self._with_lead_in_crcs(window) for window in windows[first : first + self.open_files]]
            filled |= {filler.window.path: filler for filler in self._fill(batch)}
        fillers = [filled[window.path] for window in task.windows]
        return Done([f.crcs for f in fillers], [f.receipts for f in fillers], bytes_read=self.reader.bytes_read)

    def _with_lead_in_crcs(self, window: Window) -> Window:
        if window.lead_in is None:
            return window
        (summed,) = self._fill([window.lead_in])
        return replace(window, earlier_crcs=dict(zip(summed.offsets, summed.crcs, strict=True)))

    def _fill(self, windows: list[Window]) -> list[Filler]:
        """Fills these windows, and syncs or uploads them.

        Siblings advance together, a step at a time, so that the source rows that they share are read once.
        """
        step = max(self.step // len(windows) // ALIGNMENT, 1) * ALIGNMENT
        with ExitStack() as writers:
            fillers = [Filler(window, writers) for window in windows]
            for skip in range(0, max(window.stop - window.start for window in windows), step):
                self._advance({filler: filler.pieces(skip, skip + step) for filler in fillers})
            self.reader.finish()
            side_by_side(lambda filler: filler.opened.close(), fillers, windows[0].draft)
        return fillers

    def _advance(self, pieces: dict[Filler, list[Piece]]) -> None:
        """Advances each filler by its pieces.

        If their source is too much to hold, as two transposed matrices may be, they go one piece at a time.
        """
        tile = self._hold([tensor for own in pieces.values() for _, tensor in own])
        if tile is None and any(len(own) > 1 for own in pieces.values()):
            for row in zip_longest(*pieces.values()):
                self._advance({filler: [piece] for filler, piece in zip(pieces, row, strict=True) if piece})
            return
        while pieces:
            filler = min(pieces, key=lambda filler: filler.is_busy)
            filler.advance(self.evaluator, pieces.pop(filler), tile or self.step)

    def _compare(self, task: Compare) -> dict[int, float]:
        differences: dict[int, float] = {}
        for index, left, right in task.parts:
            for sides in _matching_slices((left, right), self.step):
                for pair in _matching_slices(sides, self._hold(sides) or self.step):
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
        """Tries to hold the source of `tensors` in memory. Returns the tile size if it fits, and else None.

        A source that is not held is read anew for each tile, which should then be large.
        """
        if self.stop.is_set():
            raise StoppedError
        return self.tile if self.reader.hold(tensors) else None


def _source_address(window: Window) -> tuple[str, int]:
    """The URL and offset of the first stored bytes that the window needs."""
    views = (view for extent in window.extents for view in extent.tensor.stored_views())
    return next(((view.file.url, view.offset) for view in views if view.file), ("", 0))


def _matching_slices(sides: tuple[Tensor, Tensor] | list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    count, step = sides[0].numel, limit // sum(side.dtype.size for side in sides)
    for start in range(0, count, step):
        yield [side.narrow(0, start, min(start + step, count)) for side in sides]
