"""Every format, and finding the one that a source has."""

import re
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from streamconv.checkpoints import cerebras, flash_attn, fsdp, hf, mega, megatron
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Format
from streamconv.checkpoints.side_files.gathering import with_side_files
from streamconv.checkpoints.side_files.layout_files import TRACKER
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.manifest import VERSIONS
from streamconv.storage import Folder

Detector = Callable[[Folder, str, Job], Checkpoint | None]

FORMATS: dict[str, Format] = {
    format.name: format for package in (hf, megatron, flash_attn, cerebras, fsdp, mega) for format in package.FORMATS
}
# The first detector that matches wins. hf is last: its files may lie beside those of any other format.
DETECTORS = (megatron.detect, hf.refuse_adapter, fsdp.detect, cerebras.detect, mega.detect, hf.detect)
# A source that is named so, or has a file or folder of such a name, may have its weights within.
NESTING = re.compile(
    rf"(global_)?step_\d+|actor|model|dist_ckpt|huggingface|policy|weights|args\.json|{re.escape(VERSIONS)}"
)
NUMBERED = r"(checkpoint-|iter_)\d+(-.+)?|consolidated"  # one save, which may have a tracker of its own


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
    named = "" if named == CONFIG else named
    checkpoint = _of_save(folder, named, job) or _detected(folder, named, job, DETECTORS)
    if job.source_config and checkpoint.format != cerebras.NEWEST:
        raise RefusedError("--source-config means nothing for this source. For a config.json, give --hf-config.")
    return with_side_files(checkpoint, job)


def _of_save(folder: Folder, named: str, job: Job) -> Checkpoint | None:
    """The checkpoint within a trainer's folders, or within those of --keep-versions."""
    names = folder.url.rpartition("/")[2], *folder.folders, *folder.files
    may_be_numbered = (job.keep_versions or job.iteration is not None) and re.fullmatch(NUMBERED, names[0])
    if named not in ("", TRACKER) or not (may_be_numbered or any(map(NESTING.fullmatch, names))):
        return None
    from streamconv.checkpoints import saves

    save = saves.find(folder, job)
    if save is None:
        return None
    detectors = (hf.refuse_adapter, hf.detect) if save.is_hf else DETECTORS
    found = _detected(save.weights, "", job if save.iteration is None else replace(job, iteration=None), detectors)
    if save.iteration is not None:
        found = replace(found, iteration=save.iteration, tracked=save.tracked)
    return replace(found, described_in=save.described_in, notes=(*save.notes, *found.notes))


def _detected(folder: Folder, named: str, job: Job, detectors: Iterable[Detector]) -> Checkpoint:
    if checkpoint := next(filter(None, (detect(folder, named, job) for detect in detectors)), None):
        return checkpoint
    from streamconv.checkpoints.hf import slices

    slices.refuse_folder(folder, list(folder.files))
    below = f" It has the folders {some(folder.folders)}: is one of them meant?" if folder.folders else ""
    raise RefusedError(
        f"{folder.url} holds no checkpoint that streamconv knows.{below or ' See `streamconv formats`.'}"
    )
