"""Hugging Face: safetensors or .bin shards, their index, and a config."""

from contextlib import suppress
from fnmatch import fnmatchcase

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, in_one_folder, of_files
from streamconv.checkpoints.companions import WEIGHTS_KEY
from streamconv.checkpoints.format import Format, Needs
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.storage import Folder

ENDINGS = (".safetensors", ".bin", ".index.json")
WHOLE_MODELS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
BY_NAME = Needs(target="hf", tensors="by name")
FORMATS = (
    Format(
        name="hf",
        description="Hugging Face safetensors (.bin is read too)",
        proof="loaded by transformers with no missing or unused key, logits compared",
        families=("any",),
        reader="hf.reading",
        writer="hf.writing",
        options=("max_shard_size", "hf_class", "config_only"),
        needs=BY_NAME,
    ),
)


def detect(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    """Returns the Hugging Face checkpoint in `folder`, if any. A file that the user names may have any name."""
    if named or (job.config_only and CONFIG in folder.files):
        return of_files("hf", ENDINGS, folder, named, job)
    if (chosen := _chosen_by_config(folder, job)) is not None:
        from streamconv.checkpoints.hf.chosen_weights import with_chosen

        return with_chosen(of_files("hf", ENDINGS, folder, named, job), chosen)
    return in_one_folder("hf", ENDINGS, folder, named, job)


def refuse_adapter(folder: Folder, named: str, job: Job) -> None:
    """Refuses a LoRA adapter: the weights beside it, if any, may not have it merged in."""
    adapters = [name for name in ([named] if named else folder.files) if name.startswith("adapter_model.")]
    if "adapter_config.json" not in folder.files or not adapters:
        return
    whole = next((name for name in WHOLE_MODELS if name in folder.files), None)
    if whole and not named and all(any(fnmatchcase(name, glob) for glob in job.drop) for name in adapters):
        return
    raise RefusedError(
        f"{folder.url} holds a LoRA adapter, which streamconv does not merge. Merge it with PEFT's "
        "`merge_and_unload()` and convert the result."
        + (
            f" For the weights beside it alone (torchtune saves those merged), give {whole} as SRC, or give the "
            "folder with --drop 'adapter_model.*'."
            if whole
            else ""
        )
    )


def _chosen_by_config(folder: Folder, job: Job) -> object:
    """The value of `transformers_weights`. That of --hf-config is about the files of its own folder."""
    if WEIGHTS_KEY in job.set:
        return job.set[WEIGHTS_KEY]
    with suppress(RefusedError):  # the reader reports it, with the other problems
        return read_json(folder.files[CONFIG]).get(WEIGHTS_KEY) if CONFIG in folder.files else None
    return None
