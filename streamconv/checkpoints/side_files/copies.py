"""--copy: more files that travel."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from streamconv import manifest
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.side_files.layout_files import is_of_layout, is_of_saves
from streamconv.checkpoints.side_files.names import is_of_model, is_of_tokenizer
from streamconv.errors import RefusedError, some
from streamconv.model.ledger import Ledger
from streamconv.storage import File, Folder
from streamconv.strays import TEMPLATES, misleading

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def matching(globs: Sequence[str], checkpoint: Checkpoint) -> dict[str, File]:
    """The files that the globs name in the source."""
    found: dict[str, File] = {}
    problems = []
    for glob in globs:
        parts = [part for part in glob.split("/") if part not in ("", ".")] or [""]
        files: dict[str, File] = {}
        for folder in (*checkpoint.described_in, *reversed(checkpoint.folders)):
            files |= _below(_without_saves(folder, checkpoint), parts)
        if not files:
            problems.append(
                f"--copy {glob} matches no side file in {checkpoint.folders[-1].url}. Give a path within that folder; "
                "`streamconv plan` without it lists the files that are left."
            )
        elif odd := [path for path in files if not (path.isprintable() and manifest.stays_inside(path))]:
            problems.append(f"--copy {glob} matches {odd[0]!a}, a name that a manifest cannot record. Rename it.")
        found |= files
    if problems:
        raise RefusedError(*problems)
    return found


def to_write(checkpoint: Checkpoint, unused: Collection[File], ledger: Ledger) -> dict[str, File]:
    """The copies that do not travel anyway. `unused` are the source's files that are neither read nor dropped."""
    of_source = {*checkpoint.files.values(), *(f for folder in checkpoint.folders for f in folder.files.values())}
    files = {
        path: file
        for path, file in sorted(checkpoint.copies.items())
        if (file in unused or file not in of_source) and file not in checkpoint.beside.values()
    }
    if rivals := [path for path in files if _is_of_another_origin(path, checkpoint)]:
        ledger.refuse(
            f"--copy would mix {some(rivals)} into a tokenizer or config from another folder. Choose those whole, "
            "with --tokenizer and --hf-config, and give a narrower --copy."
        )
    return {path: file for path, file in files.items() if path not in rivals}


def require_no_clash(copies: Mapping[str, File], written: Sequence[str], ledger: Ledger) -> None:
    """Refuses a copy that takes the place of one of the output's own files, or that loaders read in place of one."""
    own = list(written)
    for path in copies.keys() & set(written):
        own.remove(path)
    taken = {path.lower() for path in (*own, manifest.NAME)}  # a file system may ignore case
    holders = {str(parent) for path in taken for parent in PurePosixPath(path).parents}
    overriding = misleading([path for path in own if path != SINGLE or INDEX not in own], copies.keys())
    for path in copies:
        lower = PurePosixPath(path.lower())
        if str(lower) in taken | holders or any(str(parent) in taken for parent in lower.parents):
            ledger.refuse(f"--copy matches {path}, and the output has its own. Give a narrower glob, or --drop {path}.")
        elif path in overriding or path.startswith(".streamconv"):
            ledger.refuse(
                f"--copy matches {path}, which loaders would read in place of the output's own files, or on top of "
                f"them. Give a narrower glob, or --drop {path}."
            )


def _is_of_another_origin(path: str, checkpoint: Checkpoint) -> bool:
    if "/" in path and not path.startswith(f"{TEMPLATES}/"):
        return False
    return (is_of_tokenizer(path) and bool(checkpoint.tokenizers)) or (is_of_model(path) and path in checkpoint.beside)


def _without_saves(folder: Folder, checkpoint: Checkpoint) -> Folder:
    """The folder without what holds or describes the source's own weights."""

    def is_side(name: str) -> bool:
        return not is_of_layout(name) and not (checkpoint.is_run and is_of_saves(name))

    files = {name: file for name, file in folder.files.items() if is_side(name)}
    return Folder(folder.url, files, tuple(filter(is_side, folder.folders)))


def _below(folder: Folder, parts: Sequence[str]) -> dict[str, File]:
    """The files whose paths match part by part, as in a shell. A folder that matches is taken with all in it."""
    part, *rest = parts

    def fits(name: str) -> bool:
        return name == part or (fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")))

    found = {} if rest else {name: file for name, file in folder.files.items() if fits(name)}
    for name in filter(fits, folder.folders):
        found |= {f"{name}/{path}": file for path, file in _below(folder.child(name), rest or ["*"]).items()}
    return found
