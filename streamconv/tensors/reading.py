"""The source bytes that evaluation is about to need, read once, in order, within a budget."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping

from streamconv.storage import File, is_remote, local, read_many
from streamconv.storage.pages import Pages
from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.lazy import Tensor
from streamconv.tensors.sources import Literal, Source

# Reading across a gap this small costs less than a second read.
SMALL_GAP = 16 << 10
MOST_MAPS = 32  # each keeps a file descriptor


class Reader:
    def __init__(self, arrays: Arrays, budget: int, copies: Mapping[File, File] | None = None) -> None:
        """`copies` maps remote files to their downloads."""
        self.arrays, self.budget, self.copies = arrays, budget, copies or {}
        self.held: dict[Source, tuple[list[int], list[Array]]] = {}
        self.maps: dict[File, Pages | None] = {}
        self.unheld = 0
        self.bytes_read = 0

    def hold(self, tensors: Iterable[Tensor]) -> bool:
        """Let go of what is held and read what `tensors` need. False, and nothing read, if that is too much."""
        self.held = {}
        self._release()
        runs = _runs(tensors)
        if sum(stop - start for spans in runs.values() for start, stop in spans) > self.budget:
            return False
        remote = [file for file in runs if isinstance(file, File) and is_remote(self.copies.get(file, file).url)]
        ranges = [(self.copies.get(file, file), start, stop) for file in remote for start, stop in runs[file]]
        self.bytes_read += sum(stop - start for _, start, stop in ranges)
        fetched = map(self.arrays.upload, read_many(ranges))
        for file, spans in runs.items():
            loaded = [next(fetched) if file in remote else self._load(file, *span) for span in spans]
            self.held[file] = [start for start, _ in spans], loaded
        return True

    def span(self, source: Source, start: int, stop: int) -> Array:
        if isinstance(source, Literal):
            return self.arrays.upload(source.read(start, stop))
        if source in self.held:
            starts, runs = self.held[source]
            n = bisect_right(starts, start) - 1
            if n >= 0 and stop <= starts[n] + len(runs[n]):
                return runs[n][start - starts[n] : stop - starts[n]]
        if self.unheld + stop - start > self.budget:
            self._release()
        self.unheld += stop - start
        return self._load(source, start, stop)

    def finish(self) -> None:
        """Let go, and prove that what was read was still the planned version: a map shows later writes."""
        self.held = {}
        while self.maps:
            self._forget(next(iter(self.maps)))

    def _release(self) -> None:
        self.unheld = 0
        for pages in filter(None, self.maps.values()):
            pages.release()

    def _load(self, source: Source, start: int, stop: int) -> Array:
        self.bytes_read += stop - start
        if not isinstance(source, File):
            return self.arrays.upload(source.read(start, stop))
        file = self.copies.get(source, source)
        if file not in self.maps:
            if len(self.maps) == MOST_MAPS:
                self._forget(next(iter(self.maps)))
            self.maps[file] = Pages.of(file)
        pages = self.maps[file]
        return self.arrays.upload(pages.load(start, stop) if pages else file.read(start, stop))

    def _forget(self, file: File) -> None:
        if self.maps.pop(file):
            local.require_unchanged(file)


def _runs(tensors: Iterable[Tensor]) -> dict[Source, list[list[int]]]:
    spans = defaultdict(list)
    for tensor in tensors:
        for view in tensor.views():
            if not isinstance(view.source, Literal):
                spans[view.source].append([view.offset, view.end])
    runs: dict[Source, list[list[int]]] = {}
    for file, wanted in spans.items():
        wanted.sort()
        merged = runs[file] = wanted[:1]
        for span in wanted[1:]:
            if span[0] <= merged[-1][1] + SMALL_GAP:
                merged[-1][1] = max(merged[-1][1], span[1])
            else:
                merged.append(span)
    return runs
