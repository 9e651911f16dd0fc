"""The weights within the folders that trainers, and --keep-versions, put around them."""

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.saves import nemo, swift, verl, versions
from streamconv.checkpoints.saves.save import Save, holds_weights, is_ordered
from streamconv.job import Job
from streamconv.storage import Folder


def find(folder: Folder, job: Job) -> Save | None:
    """The save that the user means by this folder. None leaves the folder to the formats, as it is."""
    save = _find(folder, job)
    verl.require_config(save.weights if save else folder, job)
    return save


def _find(folder: Folder, job: Job) -> Save | None:
    save = versions.find(folder, job) or swift.find(folder, job) or verl.of_tracked_run(folder, job)
    if not save and is_ordered(job):
        save = versions.of_one(folder, job) or swift.of_one(folder, job)
    if save or (job.config_only and CONFIG in folder.files):
        return save
    if holds_weights(folder):
        return verl.of_weights(folder, job) or nemo.of_weights(folder, job)
    return swift.of_run(folder, job) or verl.find(folder, job) or nemo.find(folder, job)
