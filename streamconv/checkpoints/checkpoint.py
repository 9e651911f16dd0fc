"""A checkpoint as it is found, by the names of its files."""

import json
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from streamconv.containers.damage import LARGEST_HEADER
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.manifest import BYSTANDERS
from streamconv.storage import File, Folder

CONFIG = "config.json"


class Tokenizer(Struct, frozen=True):
    """The files of one tokenizer, with its chat templates. `option` named its folder, unless it is the source's own."""

    folder: Folder
    files: dict[str, File]
    option: Literal["", "--tokenizer", "--hf-config"] = ""


class Checkpoint(Struct, frozen=True, kw_only=True):
    """The files of a source checkpoint, and its format.

    `named` is the file that the user pointed to, if any. `tracked` is the iteration that the run's tracker names.
    """

    format: str
    url: str
    files: dict[str, File]
    folders: tuple[Folder, ...]  # the folder of the weights, and then that of their run if there is one
    described_in: tuple[Folder, ...] = ()  # where a trainer keeps the config or the tokenizer, apart from those
    notes: tuple[str, ...] = ()  # on what was chosen within the source
    named: str = ""
    chosen: str = ""  # the weights that the config names
    iteration: int | None = None
    tracked: int | None = None
    beside: dict[str, File] = {}  # the config, tokenizer and remote code that travel, by their paths in the output
    copies: dict[str, File] = {}  # what --copy matches
    tokenizers: tuple[Tokenizer, ...] = ()  # the first is the one that travels
    consulted: tuple[File, ...] = ()  # the files besides code that `beside` was chosen from
    verl_settings: File | None = None  # the model as verl built it

    @property
    def identity(self) -> tuple[File, ...]:
        """The files that decide the output's bytes."""
        own = [file for path, file in self.files.items() if not (self.is_run and path.endswith(BYSTANDERS))]
        files = (*own, *self.consulted, *self.beside.values(), *self.copies.values())
        return tuple(dict.fromkeys((*files, self.verl_settings) if self.verl_settings else files))

    @property
    def is_run(self) -> bool:
        return self.format.startswith("megatron")

    @property
    def has_iterations(self) -> bool:
        """Whether it is a trainer's step, or a run that is no `release` that stands alone."""
        has_others = any(name.startswith("iter_") for folder in self.folders for name in folder.folders)
        return self.iteration is not None or (self.is_run and (has_others or not self.url.endswith("/release")))


def in_one_folder(format: str, endings: tuple[str, ...], folder: Folder, named: str, job: Job) -> Checkpoint | None:
    """The checkpoint of the files with these endings, if the named file has one, or without a name if any file does."""
    if not any(name.endswith(endings) for name in ([named] if named else folder.files)):
        return None
    return of_files(format, endings, folder, named, job)


def of_files(format: str, endings: tuple[str, ...], folder: Folder, named: str, job: Job) -> Checkpoint:
    if job.iteration is not None:
        raise RefusedError(
            "--iteration means nothing for a source that is not a Megatron run, unless it numbers an output in one of "
            "Megatron's formats. Leave it out."
        )
    files = {name: file for name, file in folder.files.items() if name.endswith(endings) or name == named}
    for index in [file for name, file in files.items() if name.endswith(".index.json")]:
        files |= mentioned_in(index, {name: file for name, file in folder.files.items() if name not in files})
    return Checkpoint(format=format, url=folder.url, files=files, folders=(folder,), named=named)


def mentioned_in(index: File, files: Mapping[str, File]) -> dict[str, File]:
    """Those of `files` whose names occur in the shard index, which may give its shards any names."""
    text = index.read().decode(errors="replace") if files and index.size <= LARGEST_HEADER else ""
    return {
        name: files[name]
        for name in sorted(files)
        if any(quoted[1:] in text for quoted in {json.dumps(name), json.dumps(name, ensure_ascii=False)})
    }
