"""What a run has finished, for the next run. Only the driver writes it, and only after the bytes are synced.

It is a folder of small records, as neither S3 nor NFS has a safe append. A record that is lost costs only its tasks.
"""

import logging
import time

import msgspec
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from streamconv.storage import side_by_side
from streamconv.storage.volumes import Volume
from streamconv.workers.worker import Done

log = logging.getLogger("streamconv")

# A record is written for each fiftieth of the tasks, within these bounds on the seconds between two records.
RECORDS = 50
LEAST_SECONDS, MOST_SECONDS = 0.1, 2.0


class Entry(Struct, frozen=True, omit_defaults=True):
    """One record of the journal.

    `staging` names one set of drafts: a digest of the Plan and its tasks, and a random word. So work for other options
    never counts, and nor does what a stalled run reports of drafts that are gone.
    """

    staging: str
    urls: list[str] = []
    drafts: dict[str, str] = {}
    done: dict[int, Done] = {}


def encode(entry: Entry) -> bytes:
    body = msgspec.json.encode(entry)
    return b"%08x" % crc32(body) + body


def decode(data: bytes) -> Entry | None:
    try:
        return msgspec.json.decode(data[8:], type=Entry) if data[:8] == b"%08x" % crc32(data[8:]) else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class Journal:
    def __init__(self, volume: Volume, folder: str, tasks: int) -> None:
        self.volume, self.folder, self.staging = volume, folder, ""
        self.batch_size = max(tasks // RECORDS, 1)
        self.batch: dict[int, Done] = {}
        self.flushed = time.monotonic()
        self.count = 0

    def read(self) -> list[Entry]:
        entries, names = [], sorted(self.volume.files(self.folder))
        records = side_by_side(lambda name: self.volume.get(f"{self.folder}/{name}"), names, self.folder)
        for name, record in zip(names, records, strict=True):
            self.count = max(self.count, int(name) + 1 if name.isdecimal() else 0)
            if entry := decode(record or b""):
                entries.append(entry)
            else:
                log.warning("%s/%s is damaged. The work that it recorded is done again.", self.folder, name)
        return entries

    def write(self, entry: Entry, scratch: str = "") -> None:
        self.volume.put(f"{self.folder}/{self.count:08d}", encode(entry), scratch)
        self.count += 1

    def add(self, number: int, done: Done) -> None:
        self.batch[number] = Done(done.crcs, done.receipts)
        wait = LEAST_SECONDS if len(self.batch) >= self.batch_size else MOST_SECONDS
        if time.monotonic() - self.flushed >= wait:
            self.flush()

    def flush(self) -> None:
        if self.batch:
            self.write(Entry(self.staging, done=self.batch))
        self.batch, self.flushed = {}, time.monotonic()
