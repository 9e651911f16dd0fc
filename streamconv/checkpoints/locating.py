"""Finding a checkpoint by the names of its files. Only a tracker or a shard index is read."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from streamconv.containers.damage import LARGEST_HEADER, parsing
from streamconv.errors import RefusedError, StreamconvError, some
from streamconv.job import Job
from streamconv.storage import File, Folder

CONFIG, TRACKER = "config.json", "latest_checkpointed_iteration.txt"
TOKENIZERS = ("tokenizer.json", "*.model", "*.model.v*", "vocab.*", "*.tiktoken", "tekken.json", "*.spm")
# What travels with the weights. It is a list of names, so that nothing private beside them is copied by chance.
COMPANIONS = (
    *TOKENIZERS,
    *("config.json", "*_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json"),
    *("chat_template.*", "*.jinja", "*.codes", "LICENSE*", "NOTICE*"),
)
TEMPLATES = "additional_chat_templates"
CEREBRAS = "cerebras-2.2"  # one reader serves every release, and tells them apart
HF_WEIGHTS = (".safetensors", ".bin", ".index.json")


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A job reads these files and no others, so they are the source's identity.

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


def locate(job: Job) -> Checkpoint:
    folder, named = Folder.at(job.source)
    checkpoint = _megatron(folder, named, job.iteration) or _flat(folder, named, job)
    if job.hf_config:
        described, config = Folder.at(job.hf_config)
        if (config or CONFIG) not in described.files:
            raise RefusedError(f"--hf-config {job.hf_config} has no {CONFIG}. Give the folder of a Hugging Face model.")
        beside = checkpoint.beside | _companions(described) | {CONFIG: described.files[config or CONFIG]}
        checkpoint = replace(checkpoint, beside=beside)
    return checkpoint


def matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _megatron(folder: Folder, named: str, iteration: int | None) -> Checkpoint | None:
    tracked = None
    if TRACKER in folder.files and named in ("", TRACKER):
        root = folder
        if iteration is None:
            iteration = tracked = _tracked(root)
        name = "release" if iteration is None else f"iter_{iteration:07d}"
        if name not in root.folders:
            others = some([other for other in reversed(root.folders) if other.startswith("iter_")]) or "none"
            raise RefusedError(f"{root.url} has no {name}. Give --iteration N for one that it has ({others}).")
        folder = root.child(name)
    elif _is_iteration(folder):
        parent, found = folder.parent(), re.search(r"/iter_(\d+)$", folder.url)
        root = parent if TRACKER in parent.files else folder
        if iteration is not None and not (found and int(found[1]) == iteration):
            raise RefusedError(f"{folder.url} is not iteration {iteration}. Give the folder that has the tracker file.")
        iteration = int(found[1]) if found else None
    else:
        return None
    if not _is_iteration(folder):
        raise RefusedError(f"{folder.url} has neither mp_rank folders nor metadata.json. Is it still being saved?")
    if tracked is None and TRACKER in root.files:
        with suppress(StreamconvError):  # the job does not depend on it, and the trainer may be writing it
            tracked = _tracked(root)
    files = folder.walk()
    tokenizer = {path.removeprefix("tokenizer/"): file for path, file in files.items() if path.startswith("tokenizer/")}
    return Checkpoint(
        format="megatron-dist" if "metadata.json" in files else "megatron",
        url=folder.url,
        files=files,
        beside=_companions(Folder(folder.url, tokenizer, ())) | _companions(root),
        iteration=iteration,
        tracked=tracked,
    )


def _tracked(root: Folder) -> int | None:
    with parsing(root.files[TRACKER], "tracker file"):
        mark = root.files[TRACKER].read(0, 100).decode("utf-8-sig").strip()
        return None if mark == "release" else int(mark)


def _is_iteration(folder: Folder) -> bool:
    has_chunks = ".metadata" in folder.files or any(name.endswith(".distcp") for name in folder.files)
    return any(name.startswith("mp_rank_") for name in folder.folders) or (
        has_chunks and "metadata.json" in folder.files
    )


def _flat(folder: Folder, named: str, job: Job) -> Checkpoint:
    named = "" if named == CONFIG else named
    names = [named] if named else list(folder.files)
    if "adapter_config.json" in folder.files and any(name.startswith("adapter_model.") for name in names):
        whole = [name for name in names if name.startswith(("model", "pytorch_model")) and name.endswith(HF_WEIGHTS)]
        raise RefusedError(
            f"{folder.url} holds a LoRA adapter, which streamconv does not merge. Merge it with PEFT's "
            "`merge_and_unload()` and convert the result."
            + (f" For the base model alone, give {whole[0]}." if whole else "")
        )
    kinds: dict[str, tuple[str, ...]] = {
        "dcp": (".metadata", ".distcp"),
        CEREBRAS: (".mdl", ".yaml", ".yml") if job.source_config or any(n.endswith(".mdl") for n in names) else (),
        "mega": ("model_args.pkl", "encoder_weights.pt", "mlm_head_weights.pt"),
        "hf": HF_WEIGHTS,
    }
    if job.config_only and named.endswith((".yaml", ".yml")):
        kinds[CEREBRAS] = (named,)
    kind = next((kind for kind, endings in kinds.items() if any(name.endswith(endings) for name in names)), None)
    if kind is None and not named and not (job.config_only and CONFIG in folder.files):
        below = f" It has the folders {some(folder.folders)}: is one of them meant?" if folder.folders else ""
        raise RefusedError(
            f"{folder.url} holds no checkpoint that streamconv knows.{below or ' See `streamconv formats`.'}"
        )
    if job.iteration is not None:
        raise RefusedError("--iteration means nothing for a source that is not a Megatron run. Leave it out.")
    kind = kind or "hf"
    files = {name: file for name, file in folder.files.items() if name.endswith(kinds[kind]) or name == named}
    for index in [file for name, file in files.items() if name.endswith(".index.json") and file.size <= LARGEST_HEADER]:
        others = {
            json.dumps(name, ensure_ascii=plain)[1:]: name
            for name in folder.files.keys() - files.keys()
            for plain in (True, False)
        }
        text = index.read().decode(errors="replace") if others else ""  # it may give its shards any names
        files |= {
            name: folder.files[name] for name in sorted({name for quoted, name in others.items() if quoted in text})
        }
    if job.source_config:
        holder, name = Folder.at(job.source_config)
        if not name:
            raise RefusedError(f"--source-config {job.source_config} is a folder. Give the YAML file.")
        files = {n: file for n, file in files.items() if not n.endswith((".yaml", ".yml"))} | {
            "params.yaml": holder.files[name]
        }
    return Checkpoint(format=kind, url=folder.url, files=files, beside=_companions(folder), named=named)


def _companions(folder: Folder) -> dict[str, File]:
    files = {name: file for name, file in folder.files.items() if matches(name, (*COMPANIONS, "*.py"))}
    if TEMPLATES in folder.folders:
        files |= {f"{TEMPLATES}/{name}": file for name, file in folder.child(TEMPLATES).files.items()}
    return files
