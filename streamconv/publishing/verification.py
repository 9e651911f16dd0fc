"""Summing up bytes again, as they are stored or as a Plan derives them, and naming what differs from the manifest."""

from collections.abc import Iterator, Mapping, Sequence

from streamconv import manifest as manifests
from streamconv.containers.extents import Extent
from streamconv.errors import RefusedError
from streamconv.execution.driver import Progress, file_records, run_unwritten
from streamconv.execution.engines import Engine
from streamconv.manifest import FileRecord, Manifest
from streamconv.plans import OutputFile, Plan
from streamconv.publishing.versions import INDEX, LATEST
from streamconv.storage import File, Folder
from streamconv.tensors import whole_file


def published(location: str) -> tuple[str, dict[str, File], Manifest]:
    """The output at a DST: its URL, its files and its manifest. Of versions, the latest."""
    folder, _ = Folder.at(location)
    if INDEX in folder.files:
        folder, _ = Folder.at(f"{folder.url}/{LATEST}")
    if manifests.NAME not in folder.files:
        raise RefusedError(
            f"{folder.url} has no {manifests.NAME}. To compare any two checkpoints, use `streamconv diff`."
        )
    manifest = manifests.decode(folder.files[manifests.NAME].read(), folder.url)
    listed = {file.path.partition("/")[0] for file in manifest.files}
    files = Folder(folder.url, folder.files, tuple(name for name in folder.folders if name in listed)).walk()
    return folder.url, files, manifest


def stored_problems(
    engine: Engine, records: Sequence[FileRecord], files: Mapping[str, File], progress: Progress | None
) -> list[str]:
    problems, present = [], []
    for record in records:
        if record.path not in files:
            problems.append(f"{record.path} is missing.")
        elif files[record.path].size != record.size:
            problems.append(f"{record.path} has {files[record.path].size:,} bytes in place of {record.size:,}.")
        else:
            present.append(record)
    plan = Plan(tuple(OutputFile(record.path, tuple(_extents(record, files[record.path]))) for record in present))
    return problems + [f"{part} is damaged." for part in _differing(engine, plan, present, progress)]


def derived_problems(engine: Engine, records: Sequence[FileRecord], plan: Plan, progress: Progress | None) -> list[str]:
    sizes = {(file.path, file.size) for file in plan.files} ^ {(record.path, record.size) for record in records}
    parts = sorted({path for path, _ in sizes}) or _differing(engine, Plan(plan.files), records, progress)
    return [f"{part} is not what the source gives." for part in parts]


def _differing(engine: Engine, plan: Plan, records: Sequence[FileRecord], progress: Progress | None) -> list[str]:
    found = {record.path: record for record in file_records(plan, *run_unwritten(engine, plan, progress))}
    parts = []
    for record in records:
        if record != found[record.path]:
            tensors = set(found[record.path].tensors)
            named = [f"{tensor.name} in {record.path}" for tensor in record.tensors if tensor not in tensors]
            parts += named or [f"{record.path}, outside its tensors," if record.tensors else record.path]
    return parts


def _extents(record: FileRecord, file: File) -> Iterator[Extent]:
    data, position = whole_file(file), 0
    for tensor in record.tensors:
        yield Extent(position, data.narrow(0, position, tensor.offset))
        position = tensor.offset + tensor.size
        yield Extent(tensor.offset, data.narrow(0, tensor.offset, position), tensor.name)
    yield Extent(position, data.narrow(0, position, file.size))
