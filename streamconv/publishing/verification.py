"""Checksums bytes again, as they are stored or as a Plan derives them, and names what differs from the manifest."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from zlib_ng.zlib_ng import crc32_combine

from streamconv.containers.extents import Extent
from streamconv.errors import RefusedError, some
from streamconv.execution.driver import Progress, file_records, run_unwritten
from streamconv.execution.engines import Engine
from streamconv.manifest import LATEST, NAME, VERSIONS, FileRecord, Manifest, decode
from streamconv.plans import OutputFile, Plan
from streamconv.storage import File, Folder, local, ulimits
from streamconv.strays import TEMPLATES, misleading
from streamconv.tensors import whole_file
from streamconv.version import __version__

CHUNK = r"(.*)(\[[\d, ]*\])"  # a key of torch_dist, and where the chunk begins in it


def published(location: str) -> tuple[str, Manifest]:
    """The URL and manifest of the output at a DST. If DST holds versions, those of the latest."""
    folder, _ = Folder.at(location)
    if VERSIONS in folder.files:
        folder, _ = Folder.at(f"{folder.url}/{LATEST}")
    if NAME not in folder.files:
        raise RefusedError(f"{folder.url} has no {NAME}. To compare any two checkpoints, use `streamconv diff`.")
    return folder.url, decode(folder.files[NAME].read(), folder.url)


def stored_files(url: str, records: Sequence[FileRecord]) -> dict[str, File]:
    """The files at the top of an output, and all in the folders that hold `records`."""
    folder, _ = Folder.at(url)
    listed = {record.path.partition("/")[0] for record in records} | {TEMPLATES}
    return Folder(folder.url, folder.files, tuple(name for name in folder.folders if name in listed)).walk()


def as_found(path: str, size: int) -> File:
    """A File for a draft. Its modification time is not checked, as it is judged by its checksums."""
    return File(path, size, local.ANY_VERSION)


def stored_problems(
    engine: Engine, records: Sequence[FileRecord], files: Mapping[str, File], progress: Progress | None
) -> list[str]:
    listed = {record.path for record in records}
    problems = [f"{problem} Move it away." for problem in misleading(listed, files.keys() - listed).values()]
    present = []
    for record in records:
        if record.path not in files:
            problems.append(f"{record.path} is missing.")
        elif files[record.path].size != record.size:
            problems.append(f"{record.path} has {files[record.path].size:,} bytes in place of {record.size:,}.")
        else:
            present.append(record)
    damaged = damaged_parts(engine, present, files, progress)
    problems += [f"{part} is damaged." for parts in damaged.values() for part in parts]
    for record in present:
        if record.path.endswith(".safetensors") and record.path not in damaged:
            problems += _library_problems(record, files[record.path])
    return problems


def damaged_parts(
    engine: Engine, records: Sequence[FileRecord], files: Mapping[str, File], progress: Progress | None
) -> dict[str, list[str]]:
    """For each file whose stored bytes differ from its record, the parts that do."""
    plan = Plan(tuple(OutputFile(record.path, tuple(_extents(record, files[record.path]))) for record in records))
    return _differing(records, derive(engine, plan, progress))


def derive(engine: Engine, plan: Plan, progress: Progress | None) -> tuple[FileRecord, ...]:
    """The records that writing the plan would give."""
    plan = Plan(plan.files)
    return file_records(plan, *run_unwritten(engine, plan, progress))


def derived_problems(records: Sequence[FileRecord], derived: Sequence[FileRecord]) -> list[str]:
    parts = _resized(records, derived) or [part for parts in _differing(records, derived).values() for part in parts]
    return [f"{part} is not what the source gives." for part in parts]


def source_problems(manifest: Manifest, derived: Sequence[FileRecord]) -> tuple[list[str], list[str]]:
    """Compares a manifest with the records derived from its source, and returns problems and notes.

    Another release may have put the same tensors in other files, places or chunks.
    """
    if manifest.streamconv_version == __version__:
        return derived_problems(manifest.files, derived), []
    if problems := _tensor_problems(manifest.files, derived):
        return problems, [f"streamconv {manifest.streamconv_version} wrote it. CHANGELOG.md lists the fixes since."]
    if others := differing_files(manifest.files, derived):
        return [], [
            f"streamconv {manifest.streamconv_version} wrote it, so only its tensors were compared with the source. "
            f"From this source, {__version__} gives other bytes for {some(others)}."
        ]
    return [], []


def _tensor_problems(records: Sequence[FileRecord], derived: Sequence[FileRecord]) -> list[str]:
    stored, expected = _by_tensor(records), _by_tensor(derived)
    problems = []
    for name in stored | expected:
        if name not in stored:
            problems.append(f"{name} is missing, and the source gives it.")
        elif stored[name] != expected.get(name):
            problems.append(f"{name} is not what the source gives.")
    return problems


def differing_files(records: Sequence[FileRecord], derived: Sequence[FileRecord]) -> list[str]:
    sums = [{(record.path, record.size, record.crc32) for record in side} for side in (records, derived)]
    return sorted({path for path, _, _ in sums[0] ^ sums[1]})


def _resized(records: Sequence[FileRecord], derived: Sequence[FileRecord]) -> list[str]:
    sizes = [{(record.path, record.size) for record in side} for side in (records, derived)]
    return sorted({path for path, _ in sizes[0] ^ sizes[1]})


def _differing(records: Sequence[FileRecord], found: Sequence[FileRecord]) -> dict[str, list[str]]:
    by_path, parts = {record.path: record for record in found}, {}
    for record in records:
        if record != by_path[record.path]:
            tensors = set(by_path[record.path].tensors)
            named = [f"{tensor.name} in {record.path}" for tensor in record.tensors if tensor not in tensors]
            parts[record.path] = named or [f"{record.path}, outside its tensors," if record.tensors else record.path]
    return parts


def _by_tensor(records: Sequence[FileRecord]) -> dict[str, tuple[int, int]]:
    """The size and CRC of each tensor: of its chunks in their order, or of its ranks' parts in theirs."""
    parts = defaultdict(list)
    for record in records:
        for tensor in record.tensors:
            chunk = re.fullmatch(CHUNK, tensor.name) if record.path.endswith(".distcp") else None
            name, corner = (chunk[1], json.loads(chunk[2])) if chunk else (tensor.name, [])
            parts[name].append((corner, record.path, tensor.size, tensor.crc32))
    sums = {}
    for name, own_parts in parts.items():
        total = crc = 0
        for _, _, size, own in sorted(own_parts):
            total, crc = total + size, crc32_combine(crc, own, size)
        sums[name] = total, crc
    return sums


def _library_problems(record: FileRecord, file: File) -> list[str]:
    """The problems that the safetensors library, which loaders use, finds in a file.

    It maps the whole file, and reads only the header.
    """
    spare = ulimits.spare_address_space()
    if "://" in file.url or not record.tensors or (spare is not None and spare < 2 * file.size):
        return []
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file.url, "numpy") as opened:
            names = set(opened.keys())
    except SafetensorError as error:
        return [f"The safetensors library does not open {record.path} ({error})."]
    if names != {tensor.name for tensor in record.tensors}:
        return [f"The safetensors library finds other tensors in {record.path} than the manifest lists."]
    return []


def _extents(record: FileRecord, file: File) -> Iterator[Extent]:
    data, position = whole_file(file), 0
    for tensor in record.tensors:
        yield Extent(position, data.narrow(0, position, tensor.offset))
        position = tensor.offset + tensor.size
        yield Extent(tensor.offset, data.narrow(0, tensor.offset, position), tensor.name)
    yield Extent(position, data.narrow(0, position, file.size))
