"""The source bytes that evaluation is about to need, read once, in order, within a budget."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from msgspec import Struct

from streamconv.storage import Buffer, File, local, read_many
from streamconv.storage.pages import Pages
from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.dtypes import DType
from streamconv.tensors.lazy import Tensor
from streamconv.tensors.sources import Computed, Literal, Source

# Reading across a gap this small costs less than a second read.
SMALL_GAP = 16 << 10
# The next columns of a transposed matrix end at most a row later, so a run is read 1/READ_ON further than asked.
READ_ON = 256
MOST_MAPS = 256  # for each task. The kernel allows a process 65,530, so further files are read plainly

# Fills bytes on the device with whole bands of a computed source, from that offset on. The reader is for its inputs.
Compute = Callable[["Reader", Computed, int, Array], None]


class _Run(Struct, eq=False, gc=False):
    """Neighbouring bytes of one source. They go to the device when they are first cut or computed on."""

    source: Source
    start: int
    stop: int
    data: Buffer = b""
    array: Array = None


class Reader:
    def __init__(self, arrays: Arrays, budget: int, copies: Mapping[File, File], compute: Compute) -> None:
        """Makes a reader that holds at most `budget` bytes. `copies` maps remote files to their downloads."""
        self.arrays, self.budget, self.copies, self.compute = arrays, budget, copies, compute
        self.held: dict[Source, list[_Run]] = {}
        self.maps: dict[File, Pages | None] = {}
        self.of_inputs: Reader | None = None
        self.last_bands: dict[Source, _Run] = {}
        self.unheld = 0
        self.bytes_read = 0

    def hold(self, tensors: Iterable[Tensor]) -> bool:
        """Reads what `tensors` need and releases all else. Returns False, and reads nothing, if that is over budget."""
        wanted = _runs(tensors)
        if not self.of_inputs and any(type(run.source) is Computed for run in wanted):
            self._reader_of_inputs()
        found = [self._find(run.source, run.start, run.stop) for run in wanted]
        if all(found):
            return True
        if _size(wanted) > self.budget:
            return False
        kept = list(dict.fromkeys(filter(None, found)))
        missing = [run for run, old in zip(wanted, found, strict=True) if not old]
        if _size(kept) + _size(missing) > self.budget:
            kept, missing = [], wanted
        del found  # before the next runs are read
        self._release()
        for run in kept:
            self._map(run)
        for run in missing:
            if isinstance(run.source, File):
                run.stop = min(run.stop + (run.stop - run.start) // READ_ON, run.source.size)
        self._load(missing)
        for run in sorted(kept + missing, key=_START):
            self.held.setdefault(run.source, []).append(run)
        return True

    def bytes(self, source: Source, start: int, stop: int) -> Buffer:
        if isinstance(source, Literal):
            return source.read(start, stop)
        run = self._find(source, start, stop) or self._read_unheld(source, start, stop)
        if not run.data:  # it was computed, on the device
            run.data = self.arrays.download(run.array)
        return run.data[start - run.start : stop - run.start]

    def span(self, source: Source, start: int, stop: int) -> Array:
        """The same range as `bytes` gives, as an array on the device."""
        if not (run := self._find(source, start, stop)):
            return self.arrays.upload(self.bytes(source, start, stop))
        if run.array is None:
            run.array = self.arrays.upload(run.data)
        return run.array[start - run.start : stop - run.start]

    def finish(self) -> None:
        """Closes the reader, and checks that each mapped file is still as planned: a map shows later writes."""
        if self.of_inputs:
            self.of_inputs.finish()
        mapped = [file for file, pages in self.maps.items() if pages]
        self.close()
        for file in mapped:
            local.require_unchanged(file)

    def close(self) -> None:
        """Releases every file, even if a traceback still refers to its bytes."""
        for pages in filter(None, self.maps.values()):
            pages.close()
        self.held, self.maps, self.last_bands = {}, {}, {}
        if self.of_inputs:
            self.of_inputs.close()
            self.budget, self.of_inputs = self.budget + self.of_inputs.budget, None

    def _reader_of_inputs(self) -> "Reader":
        """The reader for the inputs of computed sources. It has a third of the budget, until the task ends."""
        if not self.of_inputs:
            self.of_inputs = Reader(self.arrays, self.budget // 3, self.copies, self.compute)
            self.budget -= self.of_inputs.budget
        return self.of_inputs

    def _find(self, source: Source, start: int, stop: int) -> _Run | None:
        runs = self.held.get(source, ())
        after = bisect_right(runs, start, key=_START)
        return runs[after - 1] if after and stop <= runs[after - 1].stop else None

    def _read_unheld(self, source: Source, start: int, stop: int) -> _Run:
        if self.held or self.unheld + stop - start > self.budget:
            self._release()
        self.unheld += stop - start
        if isinstance(source, Computed):  # the next read is likely to lie in the same band
            self.held[source] = [run := _Run(source, *source.bands_around(start, stop))]
        else:
            run = _Run(source, start, stop)
        self._load([run])
        return run

    def _release(self) -> None:
        self.held, self.unheld = {}, 0
        for pages in filter(None, self.maps.values()):
            pages.release()

    def _load(self, runs: list[_Run]) -> None:
        unmapped = []
        for run in runs:
            if isinstance(run.source, Computed):
                self._compute(run, run.source)
                continue
            self.bytes_read += run.stop - run.start
            if not isinstance(run.source, File):
                run.data = memoryview(run.source.read(run.start, run.stop))
            elif not self._map(run):
                unmapped.append((run, self.copies.get(run.source, run.source)))
        fetched = read_many([(file, run.start, run.stop) for run, file in unmapped])
        for (run, _), data in zip(unmapped, fetched, strict=True):
            run.data = memoryview(data)

    def _compute(self, run: _Run, source: Computed) -> None:
        """Fills a run of a computed source.

        One step mostly ends within the band that the next begins in, so each source's last band is kept.
        """
        inputs, xp, done = self._reader_of_inputs(), self.arrays.xp, 0
        run.array = self.arrays.empty((run.stop - run.start,), DType.U8).view(xp.uint8)
        if (kept := self.last_bands.pop(source, None)) and kept.start == run.start:
            done = len(kept.array)
            run.array[:done] = kept.array
        self.compute(inputs, source, run.start + done, run.array[done:])
        self.bytes_read, inputs.bytes_read = self.bytes_read + inputs.bytes_read, 0
        start, stop = source.bands_around(run.stop - 1, run.stop)
        self.last_bands[source] = _Run(source, start, stop, array=xp.asarray(run.array[start - run.start :], copy=True))
        while _size(list(self.last_bands.values())) > self.budget // 8 and len(self.last_bands) > 1:
            del self.last_bands[next(iter(self.last_bands))]

    def _map(self, run: _Run) -> bool:
        if not isinstance(run.source, File):
            return False
        file = self.copies.get(run.source, run.source)
        if file not in self.maps and len(self.maps) < MOST_MAPS:
            self.maps[file] = Pages.of(file)
        if pages := self.maps.get(file):
            run.data = pages.load(run.start, run.stop)
        return bool(pages)


_START = attrgetter("start")


def _size(runs: list[_Run]) -> int:
    return sum([run.stop - run.start for run in runs])


def _runs(tensors: Iterable[Tensor]) -> list[_Run]:
    spans: dict[Source, list[tuple[int, int]]] = defaultdict(list)
    for tensor in tensors:
        for view in tensor.views():
            if isinstance(view.source, Computed):
                spans[view.source].append(view.source.bands_around(view.offset, view.end))
            elif not isinstance(view.source, Literal):
                spans[view.source].append((view.offset, view.end))
    runs = []
    for source, wanted in spans.items():
        wanted.sort()
        runs.append(run := _Run(source, *wanted[0]))
        for start, stop in wanted:
            if start > run.stop + SMALL_GAP:
                runs.append(run := _Run(source, start, stop))
            elif stop > run.stop:
                run.stop = stop
    return runs
