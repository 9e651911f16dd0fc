"""Hugging Face: safetensors or .bin shards, their index, and a config."""

from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, in_one_folder, of_files
from streamconv.checkpoints.format import Format, Needs
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.storage import Folder

ENDINGS = (".safetensors", ".bin", ".index.json")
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
    return in_one_folder("hf", ENDINGS, folder, named, job)


def refuse_adapter(folder: Folder, named: str, job: Job) -> None:
    """Refuses a LoRA adapter: any weights beside it do not have it merged in."""
    names = [named] if named else list(folder.files)
    if "adapter_config.json" in folder.files and any(name.startswith("adapter_model.") for name in names):
        whole = [name for name in names if name.startswith(("model", "pytorch_model")) and name.endswith(ENDINGS)]
        raise RefusedError(
            f"{folder.url} holds a LoRA adapter, which streamconv does not merge. Merge it with PEFT's "
            "`merge_and_unload()` and convert the result."
            + (f" For the base model alone, give {whole[0]}." if whole else "")
        )
