"""A checkpoint as it is found, by the names of its files."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from streamconv.containers.damage import LARGEST_HEADER
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.storage import File, Folder

CONFIG = "config.json"
TOKENIZERS = ("tokenizer.json", "*.model", "*.model.v*", "vocab.*", "*.tiktoken", "tekken.json", "*.spm")
# The files that are copied with the weights. It is an allowlist, so that nothing private is copied by chance.
COMPANIONS = (
    *TOKENIZERS,
    *("config.json", "*_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json"),
    *("chat_template.*", "*.jinja", "*.codes", "LICENSE*", "NOTICE*"),
)
TEMPLATES = "additional_chat_templates"


class Checkpoint(Struct, frozen=True, kw_only=True):
    """The files of a source checkpoint, and its format.

    A job reads these files and no others, so they are the source's identity.

    `named` is the file that the user pointed to, if any. `beside` may hold a config, a tokenizer and remote code.
    `tracked` is the iteration that the run's tracker names.
    """

    format: str
    url: str
    files: dict[str, File]
    beside: dict[str, File]
    named: str = ""
    iteration: int | None = None
    tracked: int | None = None

    @property
    def identity(self) -> tuple[File, ...]:
        return tuple(dict.fromkeys((*self.files.values(), *self.beside.values())))


def in_one_folder(format: str, endings: tuple[str, ...], folder: Folder, named: str, job: Job) -> Checkpoint | None:
    """The checkpoint of the files with these endings, if the named file has one, or without a name if any file does."""
    if not any(name.endswith(endings) for name in ([named] if named else folder.files)):
        return None
    return of_files(format, endings, folder, named, job)


def of_files(format: str, endings: tuple[str, ...], folder: Folder, named: str, job: Job) -> Checkpoint:
    if job.iteration is not None:
        raise RefusedError("--iteration means nothing for a source that is not a Megatron run. Leave it out.")
    files = {name: file for name, file in folder.files.items() if name.endswith(endings) or name == named}
    for index in [file for name, file in files.items() if name.endswith(".index.json")]:
        files |= _mentioned_in(index, {name: file for name, file in folder.files.items() if name not in files})
    return Checkpoint(format=format, url=folder.url, files=files, beside=companions_in(folder), named=named)


def companions_in(folder: Folder) -> dict[str, File]:
    files = {name: file for name, file in folder.files.items() if matches(name, (*COMPANIONS, "*.py"))}
    if TEMPLATES in folder.folders:
        files |= {f"{TEMPLATES}/{name}": file for name, file in folder.child(TEMPLATES).files.items()}
    return files


def matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _mentioned_in(index: File, files: Mapping[str, File]) -> dict[str, File]:
    """Those of `files` whose names occur in the shard index, which may give its shards any names."""
    text = index.read().decode(errors="replace") if files and index.size <= LARGEST_HEADER else ""
    return {
        name: files[name]
        for name in sorted(files)
        if any(quoted[1:] in text for quoted in {json.dumps(name), json.dumps(name, ensure_ascii=False)})
    }
