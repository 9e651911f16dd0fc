"""An output while it is written: its drafts and journal, and the steps that make it appear whole."""

import hashlib
import os
import shutil
from collections.abc import Sequence

import msgspec

from streamconv import manifest as manifests
from streamconv.manifest import Manifest
from streamconv.plans import Fill, Plan, Task
from streamconv.publishing import lease
from streamconv.publishing.destination import Destination
from streamconv.publishing.journal import Entry, Journal
from streamconv.publishing.outputs import Output
from streamconv.storage import side_by_side
from streamconv.storage.volumes import LocalVolume
from streamconv.version import __version__
from streamconv.workers.worker import Done

JOURNAL = "journal"


class Staging:
    """Resumes the staging of this very plan, and clears away any other. The caller holds the lease."""

    def __init__(self, destination: Destination, output: Output, wanted: Manifest, plan: Plan, tasks: Sequence[Task]):
        self.destination, self.volume, self.plan = destination, destination.volume, plan
        digest = _digest(output.url, plan, tasks)
        self.journal = Journal(self.volume, f"{destination.work}/{JOURNAL}", len(tasks))
        entries = [entry for entry in self.journal.read() if entry.staging.startswith(digest)]
        self.journal.staging = next((entry.staging for entry in reversed(entries) if entry.drafts), "")
        entries = [entry for entry in entries if entry.staging == self.journal.staging]
        self.drafts = {path: draft for entry in entries for path, draft in entry.drafts.items()}
        self.done: dict[int, Done] = {number: done for entry in entries for number, done in entry.done.items()}
        # A run that was killed while it published has committed some drafts already.
        self.committed = frozenset(path for path, draft in self.drafts.items() if not self.volume.is_draft(draft))
        was_publishing = len(self.done) == len(tasks) and output.is_of(wanted) and self.committed <= output.files.keys()
        if len(self.drafts) < len(plan.files) or (self.committed and not was_publishing):
            self._begin(output.url, digest)

    @property
    def folder(self) -> str:
        return f"{self.destination.work}/{self.journal.staging}"

    def publish(self, manifest: Manifest, output: Output) -> None:
        work, volume = self.destination.work, self.volume
        if isinstance(volume, LocalVolume) and not os.path.exists(output.url):
            volume.put(f"{self.folder}/{manifests.NAME}", manifest.encode(), work)
            volume.commit_folder(self.folder, output.url)
            return
        # At every step the manifest that is there lists all that is there, so a rerun knows it for its own.
        output.withdraw(volume, but=self.committed)
        volume.put(f"{output.url}/{manifests.NAME}", manifest.encode(), work)
        left = self.drafts.keys() - self.committed
        for paths in sorted(left - {self.plan.entry}), list(left & {self.plan.entry}):
            side_by_side(lambda path: volume.commit(self.drafts[path], f"{output.url}/{path}"), paths, work)

    def _begin(self, url: str, digest: str) -> None:
        clear(self.destination)
        self.journal.staging = f"{digest}-{os.urandom(6).hex()}"
        self.done, self.committed = {}, frozenset()
        urls = {file.path: f"{url}/{file.path}" for file in self.plan.files}
        if not self.destination.is_local:  # uploads outlive a kill, so they are announced before they exist
            self.journal.write(Entry(self.journal.staging, urls=list(urls.values())))
        drafts = side_by_side(
            lambda file: self.volume.draft(urls[file.path], file.size, f"{self.folder}/{file.path}"),
            self.plan.files,
            self.folder,
        )
        self.drafts = dict(zip(urls, drafts, strict=True))
        self.journal.write(Entry(self.journal.staging, drafts=self.drafts), self.destination.work)


def _digest(url: str, plan: Plan, tasks: Sequence[Task]) -> str:
    sizes = [[(w.path, w.stop) for w in task.windows] if isinstance(task, Fill) else task.size for task in tasks]
    digest = hashlib.sha256()
    for part in __version__, url, sizes, plan.entry, plan.checks, *plan.files:
        digest.update(msgspec.msgpack.encode(part))
    return digest.hexdigest()[:24]


def clear(destination: Destination) -> None:
    """Removes all staging but the lease. The journal goes first: it must never vouch for drafts that are gone."""
    volume, work = destination.volume, destination.work
    journal = Journal(volume, f"{work}/{JOURNAL}", 0)
    if not destination.is_local:
        urls = {url for entry in journal.read() for url in entry.urls if url.startswith(f"{destination.url}/")}
        side_by_side(volume.abandon, list(urls), work)
    volume.remove(work, [f"{JOURNAL}/{name}" for name in volume.files(journal.folder)])
    if destination.is_local:
        for entry in [entry for entry in os.scandir(work) if entry.name != lease.FOLDER]:
            shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
