"""NeMo-RL's `step_N/policy/weights`, and NeMo 2's `weights/` beside `context/`."""

from streamconv.checkpoints.saves.save import Save, below, name_of
from streamconv.checkpoints.saves.steps import Steps, naming_critic, step_numbers
from streamconv.job import Job
from streamconv.storage import Folder

WEIGHTS, CONTEXT, STEP = "weights", "context", "step_"
# NeMo-RL has no tracker. It saves into tmp_step_N, and renames that once it is whole.
STEPS = Steps(STEP, lambda run: max(step_numbers(STEP, run), default=None))


def of_weights(folder: Folder) -> Save | None:
    """NeMo 2's `weights` itself."""
    is_nemos = name_of(folder) == WEIGHTS and "metadata.json" in folder.files and "run_config.yaml" not in folder.files
    return _of_nemo_2(folder.parent()) if is_nemos else None


def find(folder: Folder, job: Job) -> Save | None:
    if step_numbers(STEP, folder):
        return STEPS.of_run(folder, job, _in_step)
    if save := _of_nemo_2(folder):
        return save
    save = _in_step(folder) or (_of_model(folder) if name_of(folder) in ("policy", "value") else None)
    return save and STEPS.numbered(save, folder, job)


def _of_nemo_2(folder: Folder) -> Save | None:
    weights = below(folder, WEIGHTS)
    if weights is None or CONTEXT not in folder.folders:
        return None
    found = below(folder, CONTEXT, "nemo_tokenizer"), below(folder, CONTEXT, "artifacts")
    note = (
        f"NeMo's own settings in {folder.url}/{CONTEXT} are not read, so --hf-config must be of the model as trained."
    )
    return Save(weights, tuple(filter(None, found)), notes=(note,))


def _in_step(step: Folder) -> Save | None:
    policy = below(step, "policy")
    return naming_critic(_of_model(policy), step, "policy", "value") if policy else None


def _of_model(folder: Folder) -> Save | None:
    """Megatron and DCP save into `weights`. Automodel has its ranks in `model`, and may merge them below that."""
    weights = (
        below(folder, WEIGHTS, "model", "consolidated") or below(folder, WEIGHTS, "model") or below(folder, WEIGHTS)
    )
    tokenizer = below(folder, "tokenizer")
    return Save(weights, (tokenizer,) if tokenizer else ()) if weights else None
