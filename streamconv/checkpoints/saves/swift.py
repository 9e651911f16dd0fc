"""ms-swift's `checkpoint-N`: safetensors beside a tracker, whose iteration may hold no more than the args."""

from streamconv.checkpoints.megatron.dist_keys import COMMON
from streamconv.checkpoints.megatron.iterations import TRACKER, folder_of, tracked_in
from streamconv.checkpoints.saves.save import Save, below, has_hf_weights
from streamconv.job import Job
from streamconv.storage import Folder

ARGS = "args.json"


def find(folder: Folder, job: Job) -> Save | None:
    """Without ms-swift's args.json, weights beside a tracker may be those that the run began with."""
    has_export = has_hf_weights(folder) or "adapter_config.json" in folder.files
    if not (TRACKER in folder.files and ARGS in folder.files and has_export):
        return None
    number = tracked_in(folder)
    name = folder_of(number)
    if job.iteration not in (None, number) or any(other.startswith("iter_") for other in set(folder.folders) - {name}):
        return None
    saved = below(folder, name)
    if saved and (saved.folders or saved.files.keys() - {COMMON}):
        return None
    note = f"ms-swift saved no weights in {name}, so those beside the tracker are read."
    return Save(folder, iteration=number, tracked=number, notes=(note,), is_hf=True)
