"""Detects a distributed checkpoint's file from another save by its modification time; its bytes do not tell.

A save writes its files of chunks together, and `.metadata` last. A copy that does not keep times has no such order, and
then nothing is concluded.
"""

import os
import re
from collections.abc import Collection
from datetime import timedelta
from shlex import quote

from zlib_ng.zlib_ng import crc32

from streamconv import manifest
from streamconv.containers.dcp import METADATA, Index
from streamconv.model.ledger import Ledger
from streamconv.storage import File, local

SECOND = 10**9
# A gap that clock skew, or a rank that finishes early, could explain gets only a note.
WORTH_A_NOTE, WORTH_REFUSING = 5 * SECOND, 600 * SECOND
SAMPLES, SAMPLE_SIZE = 64, 4096


def check(index: Index, ledger: Ledger, vouched_for: Collection[File] = ()) -> None:
    if "://" in index.metadata.url:  # an object has the time of its upload
        return
    files, saved = index.chunk_files, _time(index.metadata)
    in_time = [file for file in files if _time(file) <= saved]
    if not in_time or 2 * len(in_time) < len(files):
        return
    others = _other_saves(os.path.dirname(index.metadata.url))
    previous = max((time for time in others.values() if time < saved), default=0)
    early = [file for file in in_time if _time(file) <= previous]
    out_of_order = set(files) - set(in_time)
    if 2 * len(early) <= len(files):
        out_of_order.update(early)
    gaps = _gaps(files, saved)
    suspects = [file for file in files if (file in out_of_order or file in gaps) and file not in vouched_for]
    records = _own_records(index.metadata) if suspects else {}
    for file in suspects:
        if file.name in records:
            if not _begins_as_recorded(file, records[file.name]):
                ledger.refuse(f"{file.url} is not the file that {manifest.NAME} lists. Copy the right one.")
            continue
        if_right = f"If it is the right one, say so: `touch -r {quote(index.metadata.url)} {quote(file.url)}`."
        gap = gaps.get(file, 0)
        when = f"{file.url} was written {timedelta(seconds=abs(gap) // SECOND)} {'after' if gap > 0 else 'before'}"
        if other_save := next((folder for folder in others if _has_same_file(file, folder)), None):
            ledger.refuse(
                f"{file.url} is the file of {other_save}, and not of this save. Copy the right one. {if_right}"
            )
        elif abs(gap) > WORTH_REFUSING:
            ledger.refuse(
                f"{when} the rest of its save, so it may be from another iteration. Copy the right one with its time "
                f"(`cp -p`). {if_right}"
            )
        elif gap > 0:
            ledger.notes.append(f"{when} the rest of its save. Is it from the same iteration?")


def _time(file: File) -> int:
    return int(file.version)


def _gaps(files: list[File], saved: int) -> dict[File, int]:
    """The few files written long after or before all the others, each with its gap in ns (negative if before)."""
    times = sorted(time for time in map(_time, files) if time <= saved)
    first = 0  # the index of the first time that is no outlier
    for n in range(1, (len(times) + 1) // 2):
        if times[n] - times[n - 1] > max(3 * (saved - times[n]), WORTH_A_NOTE):
            first = n
    far = max(3 * (saved - times[first]), WORTH_A_NOTE)
    if 2 * len(times[first:]) <= len(files) or any(saved < _time(file) <= saved + far for file in files):
        return {}
    usual_size = sorted(file.size for file in files)[len(files) // 2]  # a small file may finish early
    before = [file for file in files if _time(file) < times[first] and 2 * file.size >= usual_size]
    after = [file for file in files if _time(file) > saved]
    return {file: _time(file) - times[first] for file in before} | {file: _time(file) - saved for file in after}


def _other_saves(folder: str) -> dict[str, int]:
    """The sibling folders whose names differ from this one's only in numbers, and when each was saved."""
    parent, name = os.path.split(folder)
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", name))))
    try:
        folders = [f"{parent}/{other}" for other in os.listdir(parent) if other != name and pattern.fullmatch(other)]
        paths = {other: f"{other}/{METADATA}" for other in folders}
        return {other: os.stat(path).st_mtime_ns for other, path in paths.items() if os.path.exists(path)}
    except OSError:  # the trainer deletes old saves
        return {}


def _has_same_file(file: File, folder: str) -> bool:
    """Whether the save in `folder` has an equal file, while another of its files differs.

    The second condition is needed because frozen weights give equal files in every save.
    """

    def is_equal(name: str) -> bool:
        ours, theirs = local.stat(f"{os.path.dirname(file.url)}/{name}"), local.stat(f"{folder}/{name}")
        starts = range(0, ours.size, max(ours.size // SAMPLES, SAMPLE_SIZE))
        return ours.size == theirs.size and all(
            ours.read(start, start + SAMPLE_SIZE) == theirs.read(start, start + SAMPLE_SIZE) for start in starts
        )

    try:
        names = [name for name in os.listdir(folder) if name.endswith(".distcp") and name != file.name]
        return is_equal(file.name) and not all(map(is_equal, names))
    except OSError:
        return False


def _own_records(metadata: File) -> dict[str, manifest.FileRecord]:
    """The manifest's records of the files beside `metadata`, if streamconv wrote them. It writes them in any order."""
    root, name = os.path.split(os.path.dirname(metadata.url))
    if not os.path.isfile(path := f"{root}/{manifest.NAME}"):
        return {}
    listed = manifest.decode(local.stat(path).read(), root).files
    records = {os.path.basename(file.path): file for file in listed if os.path.dirname(file.path) == name}
    return records if METADATA in records and records[METADATA].crc32 == crc32(metadata.read()) else {}


def _begins_as_recorded(file: File, record: manifest.FileRecord) -> bool:
    """Whether the file's first few chunks have their recorded checksums."""
    return all(crc32(file.read(chunk.offset, chunk.offset + chunk.size)) == chunk.crc32 for chunk in record.tensors[:8])
