"""`streamconv.json`: the record of an output. It depends on the job and the source alone, never on the run."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import RefusedError
from streamconv.storage import File

NAME = "streamconv.json"
# In the folder of --keep-versions: the list of versions, the name of the newest, and the names that versions have.
VERSIONS, LATEST = "streamconv-versions.json", "latest"
VERSION_NAME = re.compile(r"v\d+|iter_(\d+)(-\d+)?")
VERSION = 1
# Scripts and logs. They shape no output unless they travel, so one that appears in a source makes no other job.
BYSTANDERS = (".py", ".pyc", ".ipynb", ".sh", ".md", ".log", ".out", ".err")


class TensorRecord(Struct, frozen=True, gc=False):
    name: str
    offset: int
    size: int
    crc32: int


class FileRecord(Struct, frozen=True):
    path: str
    size: int
    crc32: int
    tensors: tuple[TensorRecord, ...]


class Manifest(Struct, frozen=True, kw_only=True):
    """The record of an output: its job, its source, and the checksums of its files.

    `job` has the options that shape the output. `dropped` says why each source tensor, or a part, was left, and
    `left_files` why each other file or folder of the source was. Those are no part of the job's identity.
    """

    manifest_version: int = VERSION
    streamconv_version: str
    job: dict[str, Any]
    source: str
    source_files: tuple[File, ...]
    iteration: int | None
    dropped: dict[str, str]
    left_files: dict[str, str] = {}
    checked_finite: bool = False
    entry: str
    files: tuple[FileRecord, ...]

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    def is_of_same_job(self, other: "Manifest") -> bool:
        """Whether `other` has this job and source.

        Another release may have consulted fewer side files, or counted scripts and logs. Its output's bytes are derived
        again in any case.
        """
        counted = {file.url for file in other.source_files}
        files = {file for file in self.source_files if file.url in counted or not file.url.endswith(BYSTANDERS)}
        if self.streamconv_version != other.streamconv_version and files <= set(other.source_files):
            return replace(self, source_files=other.source_files).identity == other.identity
        return self.identity == other.identity

    @property
    def identity(self) -> bytes:
        """The job and its source, encoded for comparison.

        It does not matter whether the job named the iteration or the tracker did.
        """
        options = {name: value for name, value in self.job.items() if name != "iteration"}
        return msgspec.json.encode((options, self.source, self.source_files, self.iteration))


class _Versioned(Struct):
    manifest_version: int


def decode(data: bytes, folder: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).manifest_version
        if version > VERSION:
            raise RefusedError(f"{folder}/{NAME} has version {version}, from a newer release. Upgrade streamconv.")
        manifest = msgspec.json.decode(data, type=Manifest)
        for file in manifest.files:
            _validate(file)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise RefusedError(
            f"{folder}/{NAME} is damaged ({error}), so the files beside it are unknown and were left alone. "
            "Remove them yourself, or write to another folder."
        ) from None
    return manifest


def iteration_of_version(name: str) -> int | None:
    found = VERSION_NAME.fullmatch(name)
    return int(found[1]) if found and found[1] else None


def stays_inside(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.replace("\\", "/").split("/"))


def _validate(file: FileRecord) -> None:
    if not stays_inside(file.path):
        raise ValueError(f"the path {file.path} leaves its folder")
    position = 0
    for tensor in file.tensors:
        if not position <= tensor.offset <= tensor.offset + tensor.size <= file.size:
            raise ValueError(f"{tensor.name} does not fit in {file.path}")
        position = tensor.offset + tensor.size
