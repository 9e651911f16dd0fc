"""One run of a job, from checking DST to publishing the output."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import FailedError, RefusedError, StreamconvError, UnfinishedError, cause_of, some
from streamconv.execution.driver import Progress, drive, file_records, source_files
from streamconv.execution.engines import Engine, StartOverError
from streamconv.execution.opening import open_engine
from streamconv.manifest import NAME, Manifest
from streamconv.plans import Fill, Plan, cut
from streamconv.publishing import committing, staging, verification
from streamconv.publishing.destination import Destination
from streamconv.publishing.lease import Lease
from streamconv.publishing.outputs import Output, remove_if_empty
from streamconv.storage import read_many
from streamconv.storage.local_volume import nearest_existing
from streamconv.version import __version__

log = logging.getLogger("streamconv")

MOST_STARTS = 3


class Work(Struct, frozen=True):
    """What this run did. `by_node` has the bytes that each Ray node, or GPU of a node, wrote."""

    output: str
    bytes_written: int
    bytes_resumed: int
    bytes_read: int
    engine: str
    by_node: dict[str, int]
    pruned: tuple[str, ...]
    is_backfill: bool


def rehearse(destination: Destination, plan: Plan) -> None:
    destination.require_room(plan.size)
    with open_engine(destination.job) as engine:
        shared = nearest_existing(destination.url) if destination.is_local else ""
        engine.prepare(source_files(plan), shared, rehearsal=True)


def tidy(destination: Destination, output: Output) -> tuple[tuple[str, ...], bool]:
    """Takes the last steps for an output that is up to date, which a killed run may not have reached.

    Returns the versions that were pruned, and whether the job is a backfill.
    """
    pruned: tuple[str, ...] = ()
    is_backfill = False
    if destination.versions or destination.volume.files(destination.work):
        with _leased(destination):
            if destination.is_done(found := destination.survey()):
                is_backfill = _enter(destination, found)
                pruned = _finish(destination, found, is_backfill)
    is_moved = destination.versions and destination.versions.is_elsewhere(output.name)
    if output.manifest and output.manifest.streamconv_version != __version__ and not is_moved:
        # This release has derived the same bytes. Recording its version spares the next run that work.
        with only_warning(f"{output.url}/{NAME} was not updated"), _leased(destination):
            if Output.at(destination.volume, output.url).manifest == output.manifest:
                sources = destination.wanted.source_files
                manifest = replace(output.manifest, streamconv_version=__version__, source_files=sources)
                destination.volume.put(f"{output.url}/{NAME}", manifest.encode(), destination.work)
    return pruned, is_backfill


def carry_out(destination: Destination, plan: Plan, record: Manifest, progress: Progress | None) -> Work:
    """Writes and publishes the plan. `record` is its manifest, as yet without the files."""
    destination.require_room(plan.size)
    with _leased(destination) as lease, open_engine(destination.job) as engine:
        output = destination.survey()
        writing = _Writing(engine, staging.Staging(destination, output, plan, cut(plan, destination.parts)), progress)
        stage = writing.stage
        try:
            writing.write_all(replaces=bool(output.own))
            records = file_records(plan, stage.tasks, stage.done)
            manifest = replace(record, entry=plan.entry, files=records)
            if destination.job.verify:
                writing.verify(manifest)
        except BaseException as error:
            with suppress(OSError):
                if lease.is_held():
                    if _can_resume(error, stage):
                        stage.journal.flush()
                    else:
                        staging.clear(destination)
            if writing.written and isinstance(error, RefusedError):
                raise UnfinishedError(*error.problems) from None
            raise
        lease.confirm()
        output = _survey_again(destination)
        is_backfill = _enter(destination, output)
        committing.commit(stage, manifest, output)
        if destination.versions:
            with only_warning("The next run reads this version again"):
                destination.edits.vouch_for(Output(output.url, dict(stage.sizes), (), manifest))
        pruned = _finish(destination, output, is_backfill)
    written = sum(task.size for task in stage.tasks if isinstance(task, Fill)) - writing.resumed
    read = sum(done.bytes_read for done in stage.done.values())
    return Work(output.url, written, writing.resumed, read, engine.name, dict(writing.by_node), pruned, is_backfill)


class _Writing:
    """Fills the drafts, and checks that their bytes arrived."""

    def __init__(self, engine: Engine, stage: staging.Staging, progress: Progress | None) -> None:
        self.engine, self.stage, self.progress = engine, stage, progress
        self.by_node: Counter[str] = Counter()
        self.resumed, self.written = 0, False

    def write_all(self, replaces: bool) -> None:
        stage, sources = self.stage, source_files(self.stage.plan)
        for start in range(1, MOST_STARTS + 1):
            try:
                self.engine.prepare(sources, stage.folder if stage.destination.is_local else "")
                stage.check_earlier_work(self.engine)
                self.resumed = sum(task.size for n in stage.done if isinstance(task := stage.tasks[n], Fill))
                self._write_the_rest()
                break
            except StartOverError as error:
                stage.begin()
                self.by_node.clear()
                if start == MOST_STARTS:
                    raise UnfinishedError(f"{error} Run the job again.") from None
                log.warning("%s The output is begun again.", error)
        if stage.destination.is_local:
            self._require_arrival()
        elif replaces and (unlisted := stage.unconfirmed()):
            # The listing may be what is wrong, and completing an upload checks its parts. But by then the
            # earlier output has begun to go.
            stage.forget(set(unlisted))
            self._write_the_rest()
        read_many([(file, 0, 1) for file in sources if not file.url.startswith("hf://")])  # raises if a source changed

    def verify(self, manifest: Manifest) -> None:
        """Derives every byte again, and reads local drafts back, for --verify.

        An upload cannot be read back. The server checked each part as it came.
        """
        derived = verification.derive(self.engine, self.stage.plan, self.progress)
        problems = verification.derived_problems(manifest.files, derived)
        if self.stage.destination.is_local:
            files = self.stage.readable_files()
            problems += verification.stored_problems(self.engine, manifest.files, files, self.progress)
        if problems:
            raise FailedError(*problems, "Check the storage and the memory of the workers, and run again.")

    def _write_the_rest(self) -> None:
        stage = self.stage
        with closing(drive(self.engine, stage.tasks, stage.done, stage.drafts, self.progress)) as results:
            for number, done in results:
                if done.differences:
                    raise FailedError(*dict.fromkeys(stage.plan.checks[check].problem for check in done.differences))
                stage.journal.add(number, done)
                self.by_node.update(done.by_node)
                self.written = True
        stage.journal.flush()

    def _require_arrival(self) -> None:
        stage = self.stage
        lost = (set(stage.misshapen_drafts()) - stage.committed) or set(stage.unconfirmed().values())
        if lost:
            raise UnfinishedError(
                f"The storage of {stage.url} lost bytes of {some(sorted(lost))} that it had confirmed, so nothing is "
                "published. Check it, and run the job again: it reads all that was written, and redoes what is lost."
            )


@contextmanager
def only_warning(consequence: str) -> Iterator[None]:
    """Logs a storage error or a StreamconvError as a warning, in the steps after publishing.

    An error would tell the caller that nothing was published.
    """
    try:
        yield
    except (OSError, StreamconvError) as error:
        log.warning("%s: %s.", consequence, cause_of(error))


def _can_resume(error: BaseException, stage: staging.Staging) -> bool:
    if isinstance(error, RefusedError):  # an unfit cluster is no reason to throw work away
        return bool(stage.done)
    return isinstance(error, UnfinishedError) or not isinstance(error, FailedError)


def _survey_again(destination: Destination) -> Output:
    try:
        return destination.survey()
    except StreamconvError as error:
        raise UnfinishedError(*error.problems) from None


def _enter(destination: Destination, output: Output) -> bool:
    """Gives a version its place among the others, and returns whether it is a backfill."""
    if not destination.versions:
        return False
    is_backfill = destination.versions.is_backfill(output, destination.tracked)
    destination.versions.enter(output, is_backfill)
    return is_backfill


def _finish(destination: Destination, output: Output, is_backfill: bool) -> tuple[str, ...]:
    """Moves `latest`, prunes old versions and clears the staging. Returns the versions that were pruned."""
    pruned = []
    if versions := destination.versions:
        versions.move_latest(output, is_backfill)
        pruned = [] if is_backfill else versions.prune()
        with only_warning("The index of versions was not updated"):
            versions.save()
    with only_warning(f"{destination.work} was not cleared away"):
        staging.clear(destination)
    return tuple(pruned)


@contextmanager
def _leased(destination: Destination) -> Iterator[Lease]:
    lease = Lease(destination.volume, destination.work, destination.url)
    lease.take()
    try:
        folders = [Path(folder) for folder in destination.source_folders if "://" not in folder]
        if any(lease.shows_in(str(above)) for above in {a for folder in folders for a in (folder, *folder.parents)}):
            raise RefusedError(destination.overlap())
        yield lease
    finally:
        with suppress(OSError):
            lease.release()
        remove_if_empty(destination.work)
        if destination.job.keep_versions:
            remove_if_empty(destination.url)
