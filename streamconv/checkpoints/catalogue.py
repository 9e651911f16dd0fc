"""Every format, and finding the one that a source has."""

from msgspec.structs import replace

from streamconv.checkpoints import cerebras, flash_attn, fsdp, hf, mega, megatron
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Format
from streamconv.checkpoints.side_files.gathering import with_side_files
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.storage import Folder

FORMATS: dict[str, Format] = {
    format.name: format for package in (hf, megatron, flash_attn, cerebras, fsdp, mega) for format in package.FORMATS
}
# The first detector that matches wins. hf is last: its files may lie beside those of any other format.
DETECTORS = (megatron.detect, hf.refuse_adapter, fsdp.detect, cerebras.detect, mega.detect, hf.detect)


def locate(job: Job) -> Checkpoint:
    """Finds the job's source and detects its format. No file of weights is read.

    A source that has no iterations takes the job's, if the target has a place for one.
    """
    try:
        return _locate(job)
    except RefusedError:
        if job.iteration is None or job.to not in [format.name for format in megatron.FORMATS]:
            raise
        checkpoint = _locate(replace(job, iteration=None))
        if checkpoint.has_iterations:
            raise
    return replace(checkpoint, iteration=job.iteration)


def _locate(job: Job) -> Checkpoint:
    folder, named = Folder.at(job.source)
    checkpoint = next(
        filter(None, (detect(folder, "" if named == CONFIG else named, job) for detect in DETECTORS)), None
    )
    if checkpoint is None:
        from streamconv.checkpoints.hf import slices

        slices.refuse_folder(folder, list(folder.files))
        below = f" It has the folders {some(folder.folders)}: is one of them meant?" if folder.folders else ""
        raise RefusedError(
            f"{folder.url} holds no checkpoint that streamconv knows.{below or ' See `streamconv formats`.'}"
        )
    if job.source_config and checkpoint.format != cerebras.NEWEST:
        raise RefusedError("--source-config means nothing for this source. For a config.json, give --hf-config.")
    return with_side_files(checkpoint, job)
