"""Runs the tasks of a Plan on an engine, and combines their checksums."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32_combine

from streamconv.execution.engines import Engine
from streamconv.manifest import FileRecord, TensorRecord
from streamconv.plans import Fill, Parts, Plan, Task, cut
from streamconv.storage import File
from streamconv.workers.worker import Done

Progress = Callable[[int, int], None]
Sums = dict[str, dict[int, int]]


def source_files(plan: Plan) -> list[File]:
    return list(filter(None, dict.fromkeys(view.file for view in plan.stored_views())))


def drive(
    engine: Engine,
    tasks: Sequence[Task],
    done: dict[int, Done],
    drafts: Mapping[str, str],
    progress: Progress | None = None,
) -> Generator[tuple[int, Done], None, None]:
    """Runs the tasks that are not in `done`, and adds each result to it. Tasks that need others' checksums run last."""
    total, finished = sum(task.size for task in tasks), sum(tasks[number].size for number in done)
    late = {n for n, task in enumerate(tasks) if isinstance(task, Fill) and any(w.is_late for w in task.windows)}
    if progress:
        progress(finished, total)
    for is_late in False, True:
        sums = _sums(tasks, done) if is_late else {}
        batch = {
            number: _addressed(task, drafts, sums)
            for number, task in enumerate(tasks)
            if number not in done and (number in late) == is_late
        }
        with closing(engine.run(batch)) as results:
            for number, result in results:
                done[number] = result
                finished += tasks[number].size
                if progress:
                    progress(finished, total)
                yield number, result


def run_unwritten(engine: Engine, plan: Plan, progress: Progress | None) -> tuple[list[Task], dict[int, Done]]:
    """Runs every task without writing, for its checksums and comparisons."""
    tasks, done = cut(plan, Parts()), dict[int, Done]()
    engine.prepare(source_files(plan), "")
    for _ in drive(engine, tasks, done, {}, progress):
        pass
    return tasks, done


def differences(engine: Engine, plan: Plan, progress: Progress | None) -> dict[int, float]:
    """The largest difference within each check that fails."""
    gaps: dict[int, float] = {}
    for done in run_unwritten(engine, plan, progress)[1].values():
        gaps |= {index: max(gap, gaps.get(index, 0.0)) for index, gap in done.differences.items()}
    return gaps


def file_records(plan: Plan, tasks: Sequence[Task], done: Mapping[int, Done]) -> tuple[FileRecord, ...]:
    sums, records = _sums(tasks, done), []
    for file in plan.files:
        crc, tensors = 0, []
        for extent in file.extents:
            size = extent.tensor.nbytes
            own = sums[file.path][extent.offset] if size else 0
            crc = crc32_combine(crc, own, size)
            if extent.name:
                tensors.append(TensorRecord(extent.name, extent.offset, size, own))
        records.append(FileRecord(file.path, file.size, crc, tuple(tensors)))
    return tuple(records)


def _addressed(task: Task, drafts: Mapping[str, str], sums: Sums) -> Task:
    if not isinstance(task, Fill):
        return task
    return Fill(
        tuple(
            replace(window, draft=drafts.get(window.path, ""), earlier_crcs=sums[window.path] if window.is_late else {})
            for window in task.windows
        )
    )


def _sums(tasks: Sequence[Task], done: Mapping[int, Done]) -> Sums:
    """For each file, the CRC of each extent as far as it is written. A file's windows are in the order of the tasks."""
    sums: Sums = defaultdict(dict)
    for number, task in enumerate(tasks):
        if isinstance(task, Fill) and number in done:
            for window, crcs in zip(task.windows, done[number].crcs, strict=True):
                known = sums[window.path]
                for extent, crc in zip(window.extents, crcs, strict=True):
                    earlier = known.get(extent.offset)
                    known[extent.offset] = crc32_combine(earlier, crc, window.share(extent)) if earlier else crc
    return sums
