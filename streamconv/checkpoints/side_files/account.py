"""The account of the source's files: each is read, travels, or is left for a reason."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.side_files.gathering import SAVED_TOKENIZER
from streamconv.checkpoints.side_files.layout_files import LATEST_TRAIN_STATE, OF_A_RANK, TRACKER, is_of_saves
from streamconv.checkpoints.side_files.names import is_of_model, is_of_tokenizer
from streamconv.job import Job
from streamconv.model.inventory import BY_REQUEST
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.storage import File
from streamconv.tensors import whole_file


class Left(Struct, frozen=True):
    """Why each file or folder of the source does not travel. A folder's name ends with a slash.

    The manifest has only the `lasting` ones, and none that come and go beside the source, as a run's logs do.
    """

    reasons: dict[str, str] = {}
    lasting: dict[str, str] = {}


class FileAccount:
    """It is opened before the source is read, as --drop may name files as well as tensors."""

    def __init__(self, checkpoint: Checkpoint, job: Job, ledger: Ledger) -> None:
        self.checkpoint, self.job, self.ledger = checkpoint, job, ledger
        self.entries = _entries(checkpoint)
        self.copies: dict[str, File] = {}
        self.lost_metadata: dict[str, str] = {}
        paths = [*self.entries, *checkpoint.copies, *checkpoint.beside]
        ledger.inventory.file_globs = {
            glob for glob in job.drop if any(names(glob, path) or _leads_into(glob, path) for path in paths)
        }

    def with_files(self, model: Model, keeps_metadata: bool) -> Model:
        """The model with what --copy adds, and with the `__metadata__` of its safetensors files."""
        unwanted = [path for path in model.files if path in self.job.drop and self._is_dropped(path)]  # by no wildcard
        model = replace(model, files={path: file for path, file in model.files.items() if path not in unwanted})
        if any(stated not in ({}, {"format": "pt"}) for stated in self.ledger.files_read.values()):
            from streamconv.checkpoints.hf import metadata

            kept, self.lost_metadata = metadata.merged(self.ledger.files_read, keeps_metadata)
            model = replace(model, metadata=kept)
        if not self.checkpoint.copies:
            return model
        from streamconv.checkpoints.side_files import copies

        unused = {file for file in self.entries.values() if file and not self._is_read(file)}
        found = copies.to_write(self.checkpoint, unused, self.ledger)
        self.copies = {path: file for path, file in found.items() if not self._is_dropped(path)}
        if not found and not any(file in self.checkpoint.beside.values() for file in self.checkpoint.copies.values()):
            self.ledger.refuse("--copy matches only files that the output has its own form of. Leave it out.")
        added = {path: whole_file(file) for path, file in self.copies.items() if path not in model.files}
        if taken := [path for path in self.copies if path not in added]:
            self.ledger.refuse(f"--copy matches {taken[0]}, and the output has its own. Give a narrower glob.")
        return replace(model, files=model.files | added)

    def close(self, written: list[str]) -> Left:
        """Names what is left, and refuses to lose weights. `written` are the output's paths."""
        if self.copies:
            from streamconv.checkpoints.side_files import copies

            copies.require_no_clash(self.copies, written, self.ledger)
        if self.ledger.inventory.is_incomplete:  # which files hold the model is not known
            return Left()
        if self.checkpoint.format == "hf" and any(sign.isdigit() for sign in self.checkpoint.named):
            from streamconv.checkpoints.side_files import other_weights

            other_weights.refuse_shard(self.checkpoint)
        paths = {*written, *(path.partition(f"/{SAVED_TOKENIZER}/")[2] for path in written)}
        carried = [file for path, file in (self.checkpoint.beside | self.copies).items() if path in paths]
        config, chosen = self.checkpoint.beside.get(CONFIG), self.checkpoint.files.get(self.checkpoint.chosen)
        urls = {file.url for file in (*carried, config, chosen) if file}
        rest = {
            path: file
            for path, file in _opened(self.entries, self.checkpoint, urls).items()
            if not (file and (file.url in urls or self._is_read(file)))
        }
        left = self._left(rest) if rest else Left()
        for glob in sorted(self.ledger.inventory.file_globs):
            if not self.ledger.inventory.drop[glob]:
                self.ledger.refuse(
                    f"--drop {glob} matches no tensor, and no file that is left. `streamconv plan` lists those files, "
                    "and `streamconv inspect --tensors` the tensors."
                )
        return Left(left.reasons | self.lost_metadata, left.lasting | self.lost_metadata)

    def _left(self, rest: Mapping[str, File | None]) -> Left:
        from streamconv.checkpoints.side_files import kinds, other_weights

        checkpoint, reasons, lasting = self.checkpoint, {}, {}
        is_one_file = bool(checkpoint.named) and not kinds.is_usual_weights(checkpoint.named)
        needed = [] if self.job.config_only else other_weights.among(rest, checkpoint, is_one_file, self.copies)
        other_weights.refuse_loss([path for path in needed if not self._is_dropped(path)], checkpoint, self.ledger)
        for path in sorted({*rest, *needed}):
            name = path.encode(errors="backslashreplace").decode()
            if self._is_dropped(path):
                reasons[name] = lasting[name] = BY_REQUEST
                continue
            reasons[name] = self._replaced(path) or kinds.kind_of(path)
            if not is_one_file and not (checkpoint.is_run and reasons[name] in (kinds.RECORD, kinds.TRAINING_STATE)):
                lasting[name] = reasons[name]
        return Left(reasons, lasting)

    def _replaced(self, path: str) -> str:
        """The reason for a file that has given way to another folder's, if it has."""
        name, beside = path.removeprefix(f"{SAVED_TOKENIZER}/"), self.checkpoint.beside
        own = self.entries.get(path)
        if own and own in beside.values():
            return "--config-only writes no such file"
        if is_of_tokenizer(name) and self.checkpoint.tokenizers and not name.endswith("/"):
            return "not of the tokenizer that travels"
        return "replaced by another folder's" if is_of_model(name) and name in beside else ""

    def _is_read(self, file: File) -> bool:
        checkpoint = self.checkpoint
        if checkpoint.format == "hf":
            return file.url in self.ledger.files_read
        if checkpoint.is_run:  # its entries have only what Megatron's readers do not open
            return False
        is_rival = checkpoint.named.endswith(".mdl") and file.name.endswith(".mdl") and file.name != checkpoint.named
        return file in checkpoint.files.values() and not is_rival

    def _is_dropped(self, path: str) -> bool:
        globs = [glob for glob in self.ledger.inventory.file_globs if names(glob, path)]
        self.ledger.inventory.drop |= dict.fromkeys(globs, True)
        return bool(globs)


def names(glob: str, path: str) -> bool:
    """Whether a glob of --drop names this file or folder, or a folder that holds it."""
    pattern = glob.removeprefix("./").rstrip("/")
    return any(fnmatchcase(name, pattern) for name in (path, path.rstrip("/"), path.partition("/")[0]))


def _leads_into(glob: str, path: str) -> bool:
    return path.endswith("/") and "/" in glob and fnmatchcase(path[:-1], glob.removeprefix("./").partition("/")[0])


def _entries(checkpoint: Checkpoint) -> dict[str, File | None]:
    """The files and folders at the top of the source. Of a run's iteration, it has those that no reader opens."""
    entries: dict[str, File | None] = {}
    for folder in reversed(checkpoint.folders):
        found: dict[str, File | None] = {**folder.files, **dict.fromkeys(f"{name}/" for name in folder.folders)}
        if checkpoint.is_run and folder.url == checkpoint.url:
            found = {name: file for name, file in found.items() if not is_of_saves(name)}
            found |= {
                path: file
                for path, file in checkpoint.files.items()
                if path.startswith("mp_rank_") and file.name not in OF_A_RANK
            }
            own_name = folder.url.rpartition("/")[2]
            entries.pop(f"{own_name}/", None)
            found = {f"{own_name}/{name}" if entries.get(name) else name: file for name, file in found.items()}
        entries |= found
    for tracker in TRACKER, LATEST_TRAIN_STATE:
        entries.pop(tracker, None)
    return entries


def _opened(
    entries: Mapping[str, File | None], checkpoint: Checkpoint, used: Collection[str]
) -> dict[str, File | None]:
    """The entries, with each folder that has one of the `used` URLs replaced by what it holds."""
    holders = {url[: at + 1] for url in used for at, sign in enumerate(url) if sign == "/"}
    opened = dict(entries)
    waiting = [(f"{name}/", folder, name) for folder in checkpoint.folders for name in folder.folders]
    while waiting:
        path, parent, name = waiting.pop()
        if (path in entries or path in opened) and f"{parent.url}/{name}/" in holders:
            child = parent.child(name)
            opened.pop(path, None)
            opened |= {path + inner: file for inner, file in child.files.items()}
            opened |= dict.fromkeys(f"{path}{inner}/" for inner in child.folders)
            waiting += [(f"{path}{inner}/", child, inner) for inner in child.folders]
    return opened
