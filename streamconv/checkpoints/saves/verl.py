"""verl: `global_step_N/actor`, with `dist_ckpt/` and `huggingface/` in it or, in newer releases, in its `model/`.

Its SFT trainer has no `actor`, and saves into the step's own folder.
"""

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf import slices
from streamconv.checkpoints.megatron.iterations import TRACKER, tracked_in
from streamconv.checkpoints.saves.save import Save, below, has_hf_weights, is_ordered, name_of
from streamconv.checkpoints.saves.steps import Steps, naming_critic, step_numbers
from streamconv.checkpoints.side_files.layout_files import VERL_SETTINGS
from streamconv.containers import dcp
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.storage import Folder

MODEL, DIST, HF, CONTENTS = "model", "dist_ckpt", "huggingface", "ckpt_contents.json"
ADAPTERS = ("lora_adapter", "adapter_checkpoint")
STEPS = Steps("global_step_", lambda run: tracked_in(run) if TRACKER in run.files else None)


def of_tracked_run(folder: Folder, job: Job) -> Save | None:
    """verl's tracker has the name of Megatron's, and only the folders beside it tell them apart."""
    is_megatrons = any(name == "release" or name.startswith("iter_") for name in folder.folders)
    if TRACKER in folder.files and step_numbers(STEPS.prefix, folder) and not is_megatrons:
        return STEPS.of_run(folder, job, _in_step)
    return None


def of_weights(folder: Folder, job: Job) -> Save | None:
    """`huggingface` or `dist_ckpt` itself. That has no args, and takes the config beside it unless the job has one."""
    if name_of(folder) == DIST and not job.hf_config and (described := below(folder.parent(), HF)):
        return STEPS.numbered(_of_dist(folder, described), folder, job)
    if name_of(folder) in (DIST, HF) and is_ordered(job):
        return STEPS.numbered(Save(folder), folder, job)
    return None


def require_config(weights: Folder, job: Job) -> None:
    """Refuses to convert a `dist_ckpt` that nothing describes. verl fills `huggingface/` only when it exports there."""
    if not job.to or job.hf_config or name_of(weights) != DIST or CONFIG in weights.files:
        return
    holder = weights.parent()
    if name_of(holder) != MODEL or below(holder, HF) or CONTENTS not in (saved := holder.parent()).files:
        return
    base = read_json(saved.files[VERL_SETTINGS]).get("hf_model_id") if VERL_SETTINGS in saved.files else None
    raise RefusedError(
        f"verl saved no config with {weights.url}. Give --hf-config with the folder of the model that the run began "
        f"with{f', which was {base!s:.200}' if base else ''}. With `hf_model` in save_contents, verl saves one."
    )


def find(folder: Folder, job: Job) -> Save | None:
    if step_numbers(STEPS.prefix, folder):
        return STEPS.of_run(folder, job, _in_step)
    holder = folder.parent() if name_of(folder) == HF else folder  # it has a config, and no weights
    if name_of(holder) == MODEL and {DIST, HF} & set(holder.folders):
        holder = holder.parent()
    save = _in_step(holder)
    return save and STEPS.numbered(save, folder, job)


def _in_step(step: Folder) -> Save | None:
    actor = below(step, "actor")
    return naming_critic(_of_model(actor), step, "actor", "critic") if actor else _of_model(step)


def _of_model(folder: Folder) -> Save | None:
    """The save in the folder of an actor or a critic."""
    holder = below(folder, MODEL) or folder
    if holder is not folder and (below(folder, DIST) or below(folder, HF)) and {DIST, HF} & set(holder.folders):
        raise RefusedError(
            f"{folder.url} has both of verl's layouts, which may be of different saves. "
            f"Give the {DIST} or {HF} folder that you mean as SRC."
        )
    dist, hf = below(holder, DIST), below(holder, HF)
    exported = hf if hf and has_hf_weights(hf) else None
    if dist or exported:
        _refuse_lora(folder, exported)
    if dist and (not exported or _has_weights(dist)):
        save = _of_dist(dist, hf)
        notes = [f"{exported.url} has weights too, which are not read. For those, give it as SRC."] if exported else []
        return Save(dist, save.described_in, notes=(*save.notes, *notes, *_optimizer_notes(folder)))
    if exported:
        note = f"The weights are verl's own export, {exported.url}."
        if dist:
            note += f" {dist.url} has none, or lacks its metadata.json."
        return Save(exported, notes=(note, *_optimizer_notes(folder)))
    if ranks := [name for name in folder.files if name.startswith("model_world_size_")]:
        raise RefusedError(
            f"{folder.url} has {some(ranks)}: each holds one rank's part of a model that verl trained with FSDP. "
            + slices.MERGE_VERLS
        )
    return None


def _of_dist(dist: Folder, hf: Folder | None) -> Save:
    if hf is None or CONFIG not in hf.files:
        return Save(dist, (hf,) if hf else ())
    return Save(dist, (hf,), notes=(f"verl saves no args, so {hf.url} describes the model, or else --hf-config.",))


def _has_weights(dist: Folder) -> bool:
    """In the older layout it may hold the optimizer alone."""
    return "metadata.json" in dist.files and any(
        key.endswith("word_embeddings.weight") and "optimizer." not in key
        for key in dcp.Index(dist.files, dist.url).shapes
    )


def _optimizer_notes(folder: Folder) -> list[str]:
    if below(folder, "optimizer", DIST):
        return [f"The optimizer state in {folder.url}/optimizer is a checkpoint of its own, and is not read."]
    return []


def _refuse_lora(folder: Folder, exported: Folder | None) -> None:
    backend = read_json(folder.files[CONTENTS]).get("backend") if CONTENTS in folder.files else None
    if (isinstance(backend, dict) and backend.get("peft")) or any(name in folder.folders for name in ADAPTERS):
        merged = f" If {exported.url} has it merged in, give that as SRC." if exported else ""
        raise RefusedError(
            f"{folder.url} is the save of a LoRA run, and streamconv merges no adapter. "
            f"Merge it with PEFT's `merge_and_unload()` and convert the result.{merged}"
        )
