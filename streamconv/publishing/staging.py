"""An output while it is written: its drafts, and the journal of what is in them."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence

from streamconv.containers.extents import Extent
from streamconv.execution.engines import Engine, StartOverError
from streamconv.job import FamilyObject
from streamconv.plans import Fill, Plan, Task, Window
from streamconv.publishing import lease
from streamconv.publishing.destination import Destination
from streamconv.publishing.fingerprints import fingerprint
from streamconv.publishing.journal import Entry, Journal
from streamconv.publishing.outputs import Output
from streamconv.publishing.verification import as_found
from streamconv.sizes import format_size
from streamconv.storage import File, Folder, is_remote, side_by_side
from streamconv.storage.volumes import Receipt
from streamconv.tensors import whole_file
from streamconv.version import __version__
from streamconv.workers.worker import Done

log = logging.getLogger("streamconv")

JOURNAL = "journal"
SECOND_LOOKS = (0.2, 1.0, 3.0)  # seconds between retries, for a client that sees another's writes late


class Staging:
    """The drafts and journal of one output.

    It resumes the staging of the same plan, and clears away any other. The caller holds the lease.
    """

    def __init__(self, destination: Destination, output: Output, plan: Plan, tasks: Sequence[Task]) -> None:
        self.destination, self.volume, self.url = destination, destination.volume, output.url
        self.plan, self.tasks, self.digest = plan, tasks, _digest(destination, output.url, plan, tasks)
        self.sizes = {file.path: file.size for file in plan.files}
        self.journal = Journal(self.volume, f"{destination.work}/{JOURNAL}", len(tasks))
        entries = [entry for entry in self.journal.read() if entry.staging.startswith(self.digest)]
        self.journal.staging = next((entry.staging for entry in reversed(entries) if entry.drafts), "")
        entries = [entry for entry in entries if entry.staging == self.journal.staging]
        self.drafts = {path: draft for entry in entries for path, draft in entry.drafts.items()}
        self.done: dict[int, Done] = {number: done for entry in entries for number, done in entry.done.items()}
        # A run that was killed while it published has committed some drafts already.
        self.committed = frozenset(self.misshapen_drafts())
        was_publishing = (
            len(self.done) == len(tasks)
            and output.is_of(destination.wanted)
            and all(output.files.get(path) == self.sizes[path] for path in self.committed)
        )
        if self.committed and not was_publishing:
            log.warning("The drafts of an earlier run are missing or damaged, so its work is done again.")
        if len(self.drafts) < len(plan.files) or (self.committed and not was_publishing):
            self.begin()

    @property
    def folder(self) -> str:
        return f"{self.destination.work}/{self.journal.staging}"

    def begin(self) -> None:
        """Starts afresh, with drafts under new names that no worker of an earlier attempt has open."""
        clear(self.destination)
        self.journal.staging, self.journal.batch = f"{self.digest}-{os.urandom(6).hex()}", {}
        self.done, self.committed = {}, frozenset()
        urls = {file.path: f"{self.url}/{file.path}" for file in self.plan.files}
        if not self.destination.is_local:  # uploads outlive a kill, so they are journalled before they exist
            self.journal.write(Entry(self.journal.staging, urls=list(urls.values())))
        drafts = side_by_side(
            lambda file: self.volume.draft(urls[file.path], file.size, f"{self.folder}/{file.path}"),
            self.plan.files,
            self.folder,
        )
        self.drafts = dict(zip(urls, drafts, strict=True))
        self.journal.write(Entry(self.journal.staging, drafts=self.drafts), self.destination.work)

    def check_earlier_work(self, engine: Engine) -> None:
        """Forgets each finished task whose bytes are gone or damaged. All that can be read is checksummed again."""
        if not self.done:
            return
        files, fills = self.readable_files(), self._fills()
        rereads = {
            number: Fill(tuple(_as_stored(window, files[window.path]) for window in windows))
            for number, fill in fills.items()
            if (windows := [window for window in fill.windows if window.path in files])
        }
        if rereads:
            log.info("Checking the %s that an earlier run wrote.", format_size(sum(t.size for t in rereads.values())))
        damaged = set() if self.destination.is_local else set(self.unconfirmed())
        for number, found in engine.run(rereads):
            recorded = zip(fills[number].windows, self.done[number].crcs, strict=True)
            if found.crcs != [crcs for window, crcs in recorded if window.path in files]:
                damaged.add(number)
        if damaged and self.committed:
            raise StartOverError("Files that an earlier run began to publish are damaged.")
        if damaged:
            size = format_size(sum(self.tasks[number].size for number in damaged))
            log.warning("Of what an earlier run wrote, %s is damaged or lost, and is written again.", size)
            self.forget(damaged)

    def misshapen_drafts(self) -> list[str]:
        """The paths of the drafts that are gone, or have another size."""
        paths = sorted(self.drafts)
        are_sound = side_by_side(
            lambda path: self.volume.is_draft(self.drafts[path], self.sizes[path]), paths, self.folder
        )
        return [path for path, is_sound in zip(paths, are_sound, strict=True) if not is_sound]

    def forget(self, numbers: set[int]) -> None:
        self.done = {number: done for number, done in self.done.items() if number not in numbers}

    def readable_files(self) -> dict[str, File]:
        """The drafts and committed files that can be read back. An upload cannot be read until it is complete."""
        if self.destination.is_local:
            places = self.drafts | {path: f"{self.url}/{path}" for path in self.committed}
            return {path: as_found(place, self.sizes[path]) for path, place in places.items()}
        found = Folder.at(self.url)[0].walk() if self.committed else {}
        return {path: found[path] for path in self.committed}

    def receipts(self) -> dict[str, dict[Receipt, int]]:
        """For each file, the task that gave each receipt."""
        receipts: dict[str, dict[Receipt, int]] = defaultdict(dict)
        for number, fill in self._fills().items():
            for window, own in zip(fill.windows, self.done[number].receipts, strict=True):
                receipts[window.path] |= dict.fromkeys(own, number)
        return receipts

    def unconfirmed(self) -> dict[int, str]:
        """The tasks whose receipts the storage does not confirm, each with the path of such a file."""
        receipts = self.receipts()
        pending = {path: list(own) for path, own in receipts.items() if path not in self.committed}
        is_mount = self.destination.is_local and is_remote(self.folder)
        for pause in 0, *(SECOND_LOOKS if is_mount else ()):
            if pending:
                time.sleep(pause)
            requests = [(self.drafts[path], own) for path, own in pending.items()]
            answers = side_by_side(lambda request: self.volume.unconfirmed(*request), requests, self.folder)
            pending = {path: list(own) for path, own in zip(pending, answers, strict=True) if own}
        return {receipts[path][receipt]: path for path, own in pending.items() for receipt in own}

    def _fills(self) -> dict[int, Fill]:
        """The Fill tasks that are done."""
        return {number: task for number in self.done if isinstance(task := self.tasks[number], Fill)}


def _as_stored(window: Window, file: File) -> Window:
    data = whole_file(file)
    extents = tuple(Extent(extent.offset, data.narrow(0, extent.offset, extent.end)) for extent in window.extents)
    return Window(window.path, window.start, window.stop, extents)


def _digest(destination: Destination, url: str, plan: Plan, tasks: Sequence[Task]) -> str:
    """A hash of the plan and its tasks, which tells whether earlier work can be resumed.

    The plan does not show the code of a user's own operations. A family's file is among the sources; an object may have
    changed unseen, so its work is not resumed.
    """
    job = destination.job
    code = os.urandom(8) if isinstance(job.family, FamilyObject) else destination.wanted.identity
    sizes = [[(w.path, w.stop) for w in task.windows] if isinstance(task, Fill) else task.size for task in tasks]
    return fingerprint([__version__, code, url, sizes, plan.entry, plan.checks, *plan.files])


def clear(destination: Destination) -> None:
    """Removes all staging but the lease. The journal goes first: it must never list drafts that are gone."""
    volume, work = destination.volume, destination.work
    journal = Journal(volume, f"{work}/{JOURNAL}", 0)
    if not destination.is_local:
        from streamconv.storage.s3_volume import S3Volume

        urls = {url for entry in journal.read() for url in entry.urls if url.startswith(f"{destination.url}/")}
        side_by_side(S3Volume().abandon, list(urls), work)
    volume.remove(work, [f"{JOURNAL}/{name}" for name in volume.files(journal.folder)])
    if destination.is_local:
        for entry in [entry for entry in os.scandir(work) if entry.name != lease.FOLDER]:
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)  # NFS keeps a file while a lost worker has it open
            else:
                os.unlink(entry)
            if os.path.lexists(entry):
                log.warning("%s could not be deleted. The next run tries again.", entry.path)
