"""Finding the files of an output that someone has edited, even if they kept their size."""

from msgspec import Struct

from streamconv.execution.thread_engine import ThreadEngine
from streamconv.job import Job
from streamconv.publishing.fingerprints import fingerprint
from streamconv.publishing.outputs import Output
from streamconv.publishing.verification import damaged_parts, stored_files
from streamconv.storage.volumes import Volume


class Verdict(Struct, frozen=True):
    """Which files of weights were edited, when their times or ETags had the digest `stamp`."""

    stamp: str
    edited: list[str] = []


class Edits:
    """Finds edited files, and caches the verdict by the name of their folder.

    Weights are read only if they were touched since their last verdict.
    """

    def __init__(self, job: Job, volume: Volume) -> None:
        self.job, self.volume = job, volume
        self.verdicts: dict[str, Verdict] = {}

    def of(self, output: Output) -> list[str]:
        """The paths of the output's files that were edited.

        Files without tensors are small, and are always read: some file systems keep times to the second only.
        """
        if output.resized:
            return output.resized
        if edited := self._read(output, of_weights=False):
            return edited
        stamp = self._stamp(output)
        if output.name not in self.verdicts or self.verdicts[output.name].stamp != stamp:
            self.verdicts[output.name] = Verdict(stamp, self._read(output, of_weights=True))
        return self.verdicts[output.name].edited

    def vouch_for(self, output: Output) -> None:
        """Records that an output which was just published has no edits."""
        self.verdicts[output.name] = Verdict(self._stamp(output))

    def _stamp(self, output: Output) -> str:
        return fingerprint([repr(self.volume.stamps(output.url, output.own))])

    def _read(self, output: Output, of_weights: bool) -> list[str]:
        listed = output.manifest.files if output.manifest else ()
        records = [file for file in listed if file.path in output.files and bool(file.tensors) == of_weights]
        if not records:
            return []
        engine = ThreadEngine(Job(source=output.url, workers=self.job.workers, memory=self.job.memory))
        return list(damaged_parts(engine, records, stored_files(output.url, records), None))
