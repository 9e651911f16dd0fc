"""ms-swift's `checkpoint-N`: safetensors beside a tracker, whose iteration may hold no more than the args."""

from streamconv.checkpoints.megatron.dist_keys import COMMON
from streamconv.checkpoints.megatron.iterations import TRACKER, folder_of, tracked_in
from streamconv.checkpoints.saves.save import Save, below, has_hf_weights, name_of
from streamconv.checkpoints.saves.steps import Steps, step_numbers
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.storage import Folder

ARGS, LAST = "args.json", "last-checkpoint"


def _newest(run: Folder) -> int | None:
    """ms-swift moves this link once a save is whole. In a bucket, it is a copy or is absent."""
    last = below(run, LAST)
    return tracked_in(last) if last and TRACKER in last.files else None


STEPS = Steps("checkpoint-", _newest, mark=f"`{LAST}`")


def of_run(folder: Folder, job: Job) -> Save | None:
    """The output folder of a Megatron run. Those of ms-swift's other trainers have no trackers."""
    if ARGS not in folder.files:
        return None
    steps = (folder.child(f"{STEPS.prefix}{number}") for number in step_numbers(STEPS.prefix, folder))
    if not any(TRACKER in step.files for step in steps):
        return None
    return STEPS.of_run(folder, job, lambda step: find(step, job) or Save(step))


def find(folder: Folder, job: Job) -> Save | None:
    """Without ms-swift's args.json, weights beside a tracker may be those that the run began with."""
    if not (TRACKER in folder.files and ARGS in folder.files):
        return None
    if not has_hf_weights(folder):
        _refuse_lora(folder)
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
    if not (name_of(folder).startswith(STEPS.prefix) and TRACKER in folder.files):
        return None
    number = tracked_in(folder)
    others = [name for name in folder.folders if name.startswith("iter_") and name != folder_of(number)]
    return None if others or job.iteration not in (None, number) else Save(folder, iteration=number)


def _refuse_lora(folder: Folder) -> None:
    if "adapter_config.json" not in folder.files:
        return
    is_merged = f"{name_of(folder)}-merged" in folder.parent().folders
    cure = f"Give {folder.url}-merged as SRC." if is_merged else "Merge it in ms-swift, with --merge_lora true."
    raise RefusedError(f"{folder.url} holds a LoRA adapter, which streamconv does not merge. {cure}")
