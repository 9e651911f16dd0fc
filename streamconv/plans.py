"""The Plan and its tasks: plain data that says where every output byte comes from."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

from msgspec import Struct

from streamconv.containers.extents import ALIGNMENT, Extent
from streamconv.tensors import Tensor, View, literal

# Enough tasks that an interrupted run loses little, each large enough that handing it out costs nothing.
FEWEST_TASKS, SMALLEST_TASK, LARGEST_TASK = 32, 4 << 20, 128 << 20


class OutputFile(Struct, frozen=True):
    """Files of one `group` are cut from the same source rows, as the TP ranks of a stage are.

    `cuts`, if given, are the only offsets at which one task may end and another begin.
    """

    path: str
    extents: tuple[Extent, ...]
    group: str = ""
    cuts: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        position = 0
        for extent in self.extents:
            if extent.offset != position or position % extent.tensor.dtype.size:
                raise ValueError(f"{self.path} has a gap, an overlap or a misaligned tensor at {position}")
            position = extent.end

    @property
    def size(self) -> int:
        return self.extents[-1].end if self.extents else 0

    @staticmethod
    def of(path: str, content: bytes | Tensor) -> "OutputFile":
        return OutputFile(path, (Extent(0, literal(content) if isinstance(content, bytes) else content),))


class Check(Struct, frozen=True):
    """Two tensors that must have the same bits, and what to tell the user if they do not."""

    left: Tensor
    right: Tensor
    problem: str


class Plan(Struct, frozen=True):
    """`entry` is the file that loaders open first, and so the one that is published last."""

    files: tuple[OutputFile, ...]
    checks: tuple[Check, ...] = ()
    entry: str = ""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def views(self) -> Iterator[View]:
        for file in self.files:
            for extent in file.extents:
                yield from extent.tensor.views()
        for check in self.checks:
            yield from check.left.views()
            yield from check.right.views()


class Window(Struct, frozen=True):
    """Part `number` of a file, with the extents that reach into it. `draft` is where it is written, if anywhere."""

    path: str
    number: int
    start: int
    stop: int
    extents: tuple[Extent, ...]
    draft: str = ""
    earlier_crcs: dict[int, int] = {}

    @property
    def is_late(self) -> bool:
        """It holds checksums of earlier windows, which the driver must give it as `earlier_crcs`."""
        return any(offset < self.start for extent in self.extents for _, offset in extent.seals)

    def share(self, extent: Extent) -> int:
        return min(extent.end, self.stop) - max(extent.offset, self.start)


class Fill(Struct, frozen=True):
    windows: tuple[Window, ...]

    @property
    def size(self) -> int:
        return sum(window.stop - window.start for window in self.windows)


class Compare(Struct, frozen=True):
    """Flat parts of checks, each with the check's index."""

    parts: tuple[tuple[int, Tensor, Tensor], ...]

    @property
    def size(self) -> int:
        return sum(left.nbytes for _, left, _ in self.parts)


Task = Fill | Compare


class Parts(Struct, frozen=True):
    """What a storage demands of the windows of one file. The last window may be smaller."""

    smallest: int = ALIGNMENT
    most: int = 1 << 30
    largest_task: int = LARGEST_TASK


def cut(plan: Plan, parts: Parts, task_size: int | None = None) -> list[Task]:
    """Checks first, so that a bad source fails early. Then groups take turns, so that workers rarely share a file."""
    work = plan.size + sum(check.left.nbytes for check in plan.checks)
    size = task_size or min(max(work // FEWEST_TASKS, SMALLEST_TASK), parts.largest_task)
    groups = defaultdict(list)
    for file in plan.files:
        groups[file.group or file.path].append(file)
    turns = zip_longest(*(_fills(files, size, parts) for files in groups.values()))
    return [*_compares(plan.checks, size), *(fill for turn in turns for fill in turn if fill)]


def _fills(siblings: list[OutputFile], task_size: int, parts: Parts) -> Iterator[Fill]:
    largest = max(file.size for file in siblings)
    step = max(task_size // len(siblings), parts.smallest, largest // (parts.most - 1))
    step += -step % ALIGNMENT
    by_file = [list(_windows(file, step, parts.smallest)) for file in siblings]
    late = [windows.pop() for windows in by_file if windows[-1].is_late]  # which no other window may wait with
    for windows in *zip_longest(*by_file), late:
        if windows:
            yield Fill(tuple(filter(None, windows)))


def _windows(file: OutputFile, step: int, smallest: int) -> Iterator[Window]:
    edges = [0]
    if file.cuts is not None:
        for offset in file.cuts:
            if offset - edges[-1] >= step and offset < file.size:
                edges.append(offset)
    else:
        sealed = next((extent.offset for extent in file.extents if extent.seals), None)
        body = file.size if sealed is None else sealed - sealed % ALIGNMENT
        edges += range(step, body, step)
        if sealed is not None and len(edges) > 1 and body - edges[-1] >= smallest:
            edges.append(body)  # the window that waits for all the others should be short
    assert all(edge % ALIGNMENT == 0 for edge in edges)
    offsets = [extent.offset for extent in file.extents]
    for number, (start, stop) in enumerate(pairwise([*edges, file.size])):
        inside = [file.extents[n] for n in reaching_into(offsets, start, stop)]
        yield Window(file.path, number, start, stop, tuple(extent for extent in inside if extent.tensor.numel))


def _compares(checks: Sequence[Check], task_size: int) -> Iterator[Compare]:
    batch: list[tuple[int, Tensor, Tensor]] = []
    size = 0
    for index, check in enumerate(checks):
        count, step = check.left.numel, task_size // check.left.dtype.size
        for start in range(0, count, step):
            left, right = (flat_range(side, start, min(start + step, count)) for side in (check.left, check.right))
            batch.append((index, left, right))
            size += left.nbytes
            if size >= task_size:
                yield Compare(tuple(batch))
                batch, size = [], 0
    if batch:
        yield Compare(tuple(batch))


def reaching_into(offsets: Sequence[int], start: int, stop: int) -> range:
    """Of the extents that begin at `offsets`, the indices of those that reach into a range of the file."""
    return range(max(bisect_right(offsets, start) - 1, 0), bisect_left(offsets, stop))


def flat_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor.reshape((tensor.numel,)).narrow(0, start, stop)
