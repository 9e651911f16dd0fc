"""The Plan and its tasks: plain data that says where every output byte comes from."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

from msgspec import Struct
from msgspec.structs import replace

from streamconv.containers.extents import ALIGNMENT, Extent
from streamconv.tensors import Tensor, View, literal

# Enough tasks that an interrupted run loses little, each large enough that handing it out costs nothing.
FEWEST_TASKS, SMALLEST_TASK, LARGEST_TASK = 32, 16 << 20, 128 << 20
# Where parts must be equal, a window that cannot begin at a cut reads up to one part twice. So it has several.
PARTS_BETWEEN_CUTS = 8


class OutputFile(Struct, frozen=True):
    """A file to write. Files of one `group` are cut from the same source rows, as the TP ranks of a stage are.

    `cuts`, if given, are the offsets at which a window can begin without a checksum of what lies before it.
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
            position += extent.tensor.nbytes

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
    """Every byte of the output, and the checks that must pass.

    `entry` is the file that loaders open first, and so the one that is published last.
    """

    files: tuple[OutputFile, ...]
    checks: tuple[Check, ...] = ()
    entry: str = ""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def stored_views(self) -> Iterator[View]:
        for file in self.files:
            for extent in file.extents:
                if not extent.is_literal:
                    yield from extent.tensor.stored_views()
        for check in self.checks:
            yield from check.left.stored_views()
            yield from check.right.stored_views()


class Window(Struct, frozen=True):
    """A range of a file, with the extents that reach into it. `draft` is where it is written, if anywhere.

    It is uploaded in parts of `part_size`. `lead_in` is a range before it, which is checksummed and not written, for
    the checksums that this window holds.
    """

    path: str
    start: int
    stop: int
    extents: tuple[Extent, ...]
    part_size: int = 0
    lead_in: "Window | None" = None
    draft: str = ""
    earlier_crcs: dict[int, int] = {}

    @property
    def first_summed(self) -> int:
        """The offset of the earliest extent whose checksum the window holds, or the window's start if that is lower."""
        return min([self.start, *(offset for extent in self.extents for _, offset in extent.crc_patches)])

    @property
    def is_late(self) -> bool:
        """Whether it holds checksums of earlier windows, which the driver must give it as `earlier_crcs`."""
        return self.lead_in is None and self.first_summed < self.start

    def share(self, extent: Extent) -> int:
        return min(extent.end, self.stop) - max(extent.offset, self.start)


class Fill(Struct, frozen=True):
    windows: tuple[Window, ...]

    @property
    def size(self) -> int:
        return sum(window.stop - window.start for window in self.windows)


class Compare(Struct, frozen=True):
    """A task that compares flat parts of checks, each with the check's index."""

    parts: tuple[tuple[int, Tensor, Tensor], ...]

    @property
    def size(self) -> int:
        return sum(left.nbytes for _, left, _ in self.parts)


Task = Fill | Compare


class Parts(Struct, frozen=True):
    """What a storage demands of the parts of one file. The last part may be smaller.

    With `are_equal`, windows begin on one grid, whatever the file's `cuts`.
    """

    smallest: int = ALIGNMENT
    largest: int = LARGEST_TASK
    most: int = 1 << 30
    are_equal: bool = False


def cut(plan: Plan, parts: Parts, task_size: int | None = None) -> list[Task]:
    """Cuts a Plan into tasks.

    Checks come first, so that a bad source fails early. Then groups take turns, so that workers rarely share a file.
    """
    work = plan.size + sum(check.left.nbytes for check in plan.checks)
    size = task_size or min(max(work // FEWEST_TASKS, SMALLEST_TASK), LARGEST_TASK)
    groups = defaultdict(list)
    for file in plan.files:
        groups[file.group or file.path].append(file)
    turns = zip_longest(*(_fills(files, size, parts) for files in groups.values()))
    return [*_compares(plan.checks, size), *(fill for turn in turns for fill in turn if fill)]


def _fills(siblings: list[OutputFile], task_size: int, parts: Parts) -> Iterator[Fill]:
    has_cuts = siblings[0].cuts is not None
    wanted = task_size // PARTS_BETWEEN_CUTS if has_cuts else min(task_size, parts.largest) // len(siblings)
    part_size = _round_up(
        max(wanted, parts.smallest, max(file.size for file in siblings) // (parts.most - 1)), ALIGNMENT
    )
    by_file = []
    for file in siblings:
        if has_cuts:
            edges = _edges_at_cuts(file, max(task_size, part_size), part_size if parts.are_equal else ALIGNMENT)
        else:
            edges = _even_edges(file, part_size, part_size if parts.are_equal else ALIGNMENT)
        by_file.append(list(_windows(file, edges, part_size)))
    late = [windows.pop() for windows in by_file if windows[-1].is_late]  # late windows get a task of their own
    for windows in *zip_longest(*by_file), late:
        if windows:
            yield Fill(tuple(filter(None, windows)))


def _edges_at_cuts(file: OutputFile, step: int, grid: int) -> list[int]:
    edges = [0]
    for offset in file.cuts or ():
        if offset - edges[-1] >= step and _round_up(offset, grid) < file.size:
            edges.append(_round_up(offset, grid))
    return edges


def _even_edges(file: OutputFile, step: int, grid: int) -> list[int]:
    """The start of each window, `step` bytes apart.

    A zip's directory lies in one window, which waits for all the others, and so should be short.
    """
    patched = next((extent.offset for extent in file.extents if extent.crc_patches), None)
    if patched is None:
        return [0, *range(step, file.size, step)]
    last = patched - patched % grid
    return [0, *range(step, last, step), last] if last >= step else [0]


def _windows(file: OutputFile, edges: list[int], part_size: int) -> Iterator[Window]:
    offsets = [extent.offset for extent in file.extents]

    def between(start: int, stop: int) -> Window:
        inside = [file.extents[n] for n in reaching_into(offsets, start, stop)]
        return Window(file.path, start, stop, tuple(extent for extent in inside if extent.tensor.numel), part_size)

    assert all(edge % ALIGNMENT == 0 for edge in edges)
    for start, stop in pairwise([*edges, file.size]):
        window = between(start, stop)
        if file.cuts is not None and window.is_late:  # the grid has moved its start into a chunk
            window = replace(window, lead_in=between(window.first_summed, start))
        yield window


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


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
