"""ms-swift's `checkpoint-N`: safetensors beside a tracker, whose iteration may hold no more than the args."""

from streamconv.checkpoints.megatron.dist_keys import COMMON
from streamconv.checkpoints.megatron.iterations import TRACKER, folder_of, tracked_in
from streamconv.checkpoints.saves.save import Save, below, has_hf_weights, name_of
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
    return Save(folder, iteration=number, notes=(note,), is_hf=True)


def of_one(folder: Folder, job: Job) -> Save | None:
    """A `checkpoint-N` with Megatron's weights. Its tracker names that save, and not the run's newest."""
    if not (name_of(folder).startswith("checkpoint-") and TRACKER in folder.files):
        return None
    number = tracked_in(folder)
    others = [name for name in folder.folders if name.startswith("iter_") and name != folder_of(number)]
    return None if others or job.iteration not in (None, number) else Save(folder, iteration=number)
