"""Every format, and finding the one that a source has."""

from msgspec.structs import replace

from streamconv.checkpoints import cerebras, flash_attn, fsdp, hf, mega, megatron
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint, companions_in
from streamconv.checkpoints.format import Format
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.storage import Folder

FORMATS: dict[str, Format] = {
    format.name: format for package in (hf, megatron, flash_attn, cerebras, fsdp, mega) for format in package.FORMATS
}
# The first detector that matches wins. hf is last: its files may lie beside those of any other format.
DETECTORS = (megatron.detect, hf.refuse_adapter, fsdp.detect, cerebras.detect, mega.detect, hf.detect)


def locate(job: Job) -> Checkpoint:
    """Finds the job's source and detects its format. Only a tracker or a shard index is read."""
    folder, named = Folder.at(job.source)
    checkpoint = next(
        filter(None, (detect(folder, "" if named == CONFIG else named, job) for detect in DETECTORS)), None
    )
    if checkpoint is None:
        below = f" It has the folders {some(folder.folders)}: is one of them meant?" if folder.folders else ""
        raise RefusedError(
            f"{folder.url} holds no checkpoint that streamconv knows.{below or ' See `streamconv formats`.'}"
        )
    if job.source_config and checkpoint.format != cerebras.NEWEST:
        raise RefusedError("--source-config means nothing for this source. For a config.json, give --hf-config.")
    if job.hf_config:
        described, config = Folder.at(job.hf_config)
        if (config or CONFIG) not in described.files:
            raise RefusedError(f"--hf-config {job.hf_config} has no {CONFIG}. Give the folder of a Hugging Face model.")
        beside = checkpoint.beside | companions_in(described) | {CONFIG: described.files[config or CONFIG]}
        checkpoint = replace(checkpoint, beside=beside)
    return checkpoint
