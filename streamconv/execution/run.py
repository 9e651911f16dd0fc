"""One run of a job, from the look at DST to the published output."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import FailedError, StreamconvError, UnfinishedError
from streamconv.execution import staging
from streamconv.execution.destination import Destination
from streamconv.execution.driver import Progress, drive, file_records, source_files
from streamconv.execution.engines import open_engine
from streamconv.execution.lease import Lease
from streamconv.execution.outputs import Output, remove_if_empty
from streamconv.execution.verification import derived_problems, stored_problems
from streamconv.manifest import Manifest
from streamconv.plans import Fill, Plan, cut
from streamconv.storage import local, read_many
from streamconv.storage.volumes import nearest_existing


class Work(Struct, frozen=True):
    """What this run did. `by_node` has the bytes that each Ray node, or GPU of a node, wrote."""

    bytes_written: int = 0
    bytes_resumed: int = 0
    bytes_read: int = 0
    engine: str = ""
    by_node: dict[str, int] = {}


def rehearse(destination: Destination, plan: Plan) -> None:
    destination.require_room(plan.size)
    with open_engine(destination.job) as engine:
        shared = nearest_existing(destination.url) if destination.is_local else ""
        engine.prepare(source_files(plan), shared, rehearsal=True)


def tidy(destination: Destination, wanted: Manifest) -> None:
    """For an output that is whole: the last steps, which a killed run may not have reached."""
    if destination.versions or destination.volume.files(destination.work):
        with _leased(destination):
            _finish(destination, destination.survey(wanted))


def carry_out(destination: Destination, wanted: Manifest, plan: Plan, progress: Progress | None) -> tuple[str, Work]:
    """`wanted` is the manifest, all but its files. Returns where the output is."""
    destination.require_room(plan.size)
    tasks, sources = cut(plan, destination.parts), source_files(plan)
    with _leased(destination) as lease, open_engine(destination.job) as engine:
        output = destination.survey(wanted)
        stage = staging.Staging(destination, output, wanted, plan, tasks)
        resumed = sum(tasks[number].size for number in stage.done if isinstance(tasks[number], Fill))
        by_node: Counter[str] = Counter()
        try:
            engine.prepare(sources, stage.folder if destination.is_local else "")
            with closing(drive(engine, tasks, stage.done, stage.drafts, progress)) as results:
                for number, done in results:
                    if done.differences:
                        raise FailedError(*dict.fromkeys(plan.checks[check].problem for check in done.differences))
                    stage.journal.add(number, done)
                    by_node[done.node] += tasks[number].size * isinstance(tasks[number], Fill)
            stage.journal.flush()
            read_many([(file, 0, 1) for file in sources if not file.url.startswith("hf://")])  # still the same source
            manifest = replace(wanted, entry=plan.entry, files=file_records(plan, tasks, stage.done))
            if destination.job.verify and not stage.committed:
                problems = derived_problems(engine, manifest.files, plan, progress)
                if destination.is_local:  # an upload cannot be read back; the server checked each part as it came
                    drafts = {path: local.stat(draft) for path, draft in stage.drafts.items()}
                    problems += stored_problems(engine, manifest.files, drafts, progress)
                if problems:
                    raise FailedError(*problems, "Check the storage and the memory of the workers, and run again.")
        except BaseException as error:
            with suppress(OSError):
                can_resume = isinstance(error, UnfinishedError) or not isinstance(error, StreamconvError)
                if lease.is_held():
                    stage.journal.flush() if can_resume or _was_refused(error, resumed) else staging.clear(destination)
            raise
        lease.confirm()
        output = _survey_again(destination, wanted)
        if destination.versions:
            destination.versions.enter(output)
        stage.publish(manifest, output)
        _finish(destination, output)
    read = sum(done.bytes_read for done in stage.done.values())
    return output.url, Work(by_node.total(), resumed, read, engine.name, {k: n for k, n in by_node.items() if k})


def _was_refused(error: BaseException, resumed: int) -> bool:
    """An unfit cluster is no reason to throw away an earlier run's work."""
    return resumed > 0 and not isinstance(error, FailedError)


def _survey_again(destination: Destination, wanted: Manifest) -> Output:
    try:
        return destination.survey(wanted)
    except StreamconvError as error:
        raise UnfinishedError(*error.problems) from None


def _finish(destination: Destination, output: Output) -> None:
    if destination.versions and destination.job.keep_versions:
        destination.versions.enter(output)
        destination.versions.advance(destination.job.keep_versions)
    staging.clear(destination)


@contextmanager
def _leased(destination: Destination) -> Iterator[Lease]:
    lease = Lease(destination.volume, destination.work, destination.url)
    lease.take()
    try:
        yield lease
    finally:
        with suppress(OSError):
            lease.release()
        remove_if_empty(destination.work)
        if destination.job.keep_versions:
            remove_if_empty(destination.url)
