"""One run of a job, from the look at DST to the published output."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import FailedError, RefusedError, StreamconvError, UnfinishedError
from streamconv.execution.driver import Progress, drive, file_records, source_files
from streamconv.execution.opening import open_engine
from streamconv.manifest import Manifest
from streamconv.plans import Fill, Plan, cut
from streamconv.publishing import staging
from streamconv.publishing.destination import Destination
from streamconv.publishing.lease import Lease
from streamconv.publishing.outputs import Output, remove_if_empty
from streamconv.publishing.verification import derived_problems, published, stored_problems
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


def check_again(destination: Destination, output: Output, plan: Plan | None, progress: Progress | None) -> None:
    """For an output that is whole: --verify, and with a `plan` the --check-finite that it was written without."""
    _, files, manifest = published(output.url)
    with open_engine(destination.job) as engine:
        problems = stored_problems(engine, manifest.files, files, progress) if destination.job.verify else []
        problems += derived_problems(engine, manifest.files, plan, progress) if plan else []
    if problems:
        raise FailedError(*problems, f"Delete those files from {output.url}, and run the job again.")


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
                if lease.is_held():
                    stage.journal.flush() if _can_resume(error, stage) else staging.clear(destination)
            if by_node and isinstance(error, RefusedError):
                raise UnfinishedError(*error.problems) from None
            raise
        lease.confirm()
        output = _survey_again(destination, wanted)
        if destination.versions:
            destination.versions.enter(output)
        stage.publish(manifest, output)
        _finish(destination, output)
    read = sum(done.bytes_read for done in stage.done.values())
    return output.url, Work(by_node.total(), resumed, read, engine.name, {k: n for k, n in by_node.items() if k})


def _can_resume(error: BaseException, stage: staging.Staging) -> bool:
    if isinstance(error, RefusedError):  # an unfit cluster is no reason to throw work away
        return bool(stage.done)
    return isinstance(error, UnfinishedError) or not isinstance(error, FailedError)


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
