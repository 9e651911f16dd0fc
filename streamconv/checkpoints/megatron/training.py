"""A run's training state: it is carried to torch_dist and checked on the way, or left behind with a note."""

from contextlib import suppress
from typing import Any

from streamconv.checkpoints import save_times
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.megatron import master_samples, model_space, optimizer, param_groups
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.flag_spelling import as_flag
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.checkpoints.megatron.optimizer import MASTER, MOMENTS, PLAIN_MASTER, States
from streamconv.checkpoints.megatron.rank_reading import RankFiles
from streamconv.checkpoints.megatron.runs import RESHARDABLE, Progress, Run
from streamconv.checkpoints.megatron.saved_args import is_plain
from streamconv.containers import torch_save
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.model import main_dtype
from streamconv.model.roles import Role
from streamconv.model.settings import flattened
from streamconv.operations.master import proved_master
from streamconv.storage import File
from streamconv.tensors import DType, Tensor, View

TRAIN_STATE = "train_state.pt"
COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
BESIDE_OPTIMIZER = ("opt_param_scheduler", "num_floating_point_operations_so_far")
UNFIT = (ValueError, LookupError, TypeError, AttributeError)  # from state that is not laid out as expected
FORMS = (RESHARDABLE, "dp_reshardable", model_space.FORM)
NOT_CARRIED = {
    "freeze_base_model_for_mtp": "left most weights without optimizer state",
    "overlap_param_gather_with_optimizer_step": "gave the first virtual stage an optimizer of its own",
}
LIGHTNING = "pytorch-lightning_version"
LEAVE_IT = "Give --weights-only to leave the training state behind."


def is_wanted(saved: RankFiles | DistFiles, job: Job, needs: Needs, ledger: Ledger) -> bool:
    if not saved.has_optimizer or job.weights_only or needs.training_state == "left":
        held = {"optimizer state": saved.has_optimizer, "RNG state": saved.has_rng}
        if state := " and ".join(name for name, is_held in held.items() if is_held):
            ledger.notes.append(f"The source has {state}" + (", left behind." if needs.target else "."))
        return False
    if needs.training_state == "refused":
        ledger.refuse(
            f"The source has optimizer state, which {needs.target} cannot hold. "
            f"Give --to megatron-dist to carry it. {LEAVE_IT}"
        )
    return needs.training_state != "refused"


def read(
    saved: RankFiles | DistFiles,
    arch: Architecture,
    layout: Layout,
    args: Args,
    weights: dict[Role, Tensor],
    job: Job,
) -> tuple[States, Progress]:
    _require_known(saved, arch, layout, args, weights, job)
    try:
        if isinstance(saved, DistFiles):
            states, parts = optimizer.of_dist_files(saved, arch, layout, weights)
        else:
            states, parts = optimizer.of_rank_files(saved, args, weights)
        progress = _progress(parts, saved.common, is_distributed=MASTER in states)
        if unknown := states.keys() - {MASTER, PLAIN_MASTER, *MOMENTS}:
            raise ValueError(f"it has {', '.join(sorted(unknown))}, which Adam does not")
        master = MASTER if MASTER in states else PLAIN_MASTER
        has_masters = master in states or main_dtype(weights.values()) is not DType.F32
        for kind in (*MOMENTS, master) if has_masters else MOMENTS:
            for role, weight in weights.items():
                state = states[kind].get(role)
                if state is None and kind == PLAIN_MASTER and weight.dtype is DType.F32:  # it is its own master
                    continue
                if arch.parameters[role].is_trained and not (
                    state and (state.dtype, state.shape) == (DType.F32, weight.shape)
                ):
                    raise ValueError(f"it has no {kind} in fp32 for {role}")
    except UNFIT as error:
        cause = error if type(error) is ValueError else "it is not laid out as any known form"
        raise RefusedError(
            f"The optimizer state in {saved.checkpoint.url} does not fit the model: {cause}. {LEAVE_IT}"
        ) from None
    return dict(sorted(states.items())), progress


def to_carry(states: States, weights: dict[Role, Tensor], ledger: Ledger) -> States:
    """The states, with masters that fail the job unless they round to their weights."""

    def proved(role: Role, master: Tensor) -> Tensor:
        problem = (
            f"The master copy of {role} does not round to its weight, so the state is not mapped right. {LEAVE_IT}"
        )
        return proved_master(master, weights[role], problem)

    ledger.notes.append(
        "The optimizer, scheduler and sample counts are carried. The RNG state belongs to the old ranks and is not, "
        "so dropout will not repeat."
    )
    masters = [kind for kind in states if kind not in MOMENTS]
    return states | {kind: {role: proved(role, tensor) for role, tensor in states[kind].items()} for kind in masters}


def to_compare(states: States, run: Run) -> tuple[States, dict[str, Any]]:
    """The states and the run's progress, under names that do not depend on the optimizer's form or the layout."""
    assert run.progress
    dense = run.progress.optimizers[0]
    inner = dense.get("optimizer", dense)
    parts = {"grad_scaler": dense.get("grad_scaler"), "optimizer": inner.get("state"), **run.progress.beside}
    parts |= {f"param_groups.{number}": group for number, group in enumerate(inner["param_groups"])}
    progress = {"iteration": run.iteration} | {name: run.args.get(name) or 0 for name in COUNTERS}
    return {kind if kind in MOMENTS else "master": state for kind, state in states.items()}, progress | {
        key: value for key, value in flattened(parts).items() if not isinstance(value, dict)
    }


def require_one_save(
    saved: DistFiles, arch: Architecture, layout: Layout, weights: dict[Role, Tensor], ledger: Ledger
) -> None:
    """Refuses a file that masters or modification times show to be from another iteration.

    A file of chunks does not record its iteration.
    """
    finding = None
    if saved.has_optimizer:
        with suppress(*UNFIT, RefusedError):  # such state is refused only where it is wanted
            states, _ = optimizer.of_dist_files(saved, arch, layout, weights, only_masters=True)
            finding = master_samples.compare(weights, states.get(MASTER) or states.get(PLAIN_MASTER) or {})
    if finding and finding.problems:
        ledger.problems += finding.problems
    else:
        save_times.check(saved.index, ledger, finding.agreeing if finding else ())


def counters(checkpoint: Checkpoint) -> Args:
    """The counts of samples, which newer releases keep beside the args."""
    return {name: count for name, count in _train_state(checkpoint).items() if name in COUNTERS}


def iteration(saved: RankFiles | DistFiles) -> int | None:
    """The iteration that Megatron would go on from. A folder that was copied or renamed does not tell it."""
    checkpoint = saved.checkpoint
    if checkpoint.url.endswith("/release"):  # it has a number only if the job gave one
        if not saved.has_optimizer:
            return checkpoint.iteration
        if checkpoint.iteration is not None:
            raise RefusedError(f"{checkpoint.url} has training state, which has its iteration. Leave out --iteration.")
    state = _train_state(checkpoint)
    for count in state.get("iteration"), state.get("step"), saved.common.get("iteration"):
        if type(count) is int and count > 0:
            return count
    if checkpoint.iteration is None and saved.has_optimizer:
        return 0  # in a release, Megatron would not load the optimizer
    return checkpoint.iteration


def _train_state(checkpoint: Checkpoint) -> dict[str, int]:
    state = torch_save.load(checkpoint.files[TRAIN_STATE]) if TRAIN_STATE in checkpoint.files else {}
    found = {}
    for name, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, View) and isinstance(value.source, File) and value.numel == 1 and not value.dtype.is_float:
            found[name] = int.from_bytes(value.source.read(value.offset, value.end), "little")
    return found


def _require_known(
    saved: RankFiles | DistFiles, arch: Architecture, layout: Layout, args: Args, weights: dict[Role, Tensor], job: Job
) -> None:
    form = optimizer.sharding_type(saved.common)
    twinning = param_groups.twinning_flag(args)
    obstacles = {
        f"The optimizer is {args.get('optimizer')}, and only Adam is carried": args.get("optimizer")
        not in (None, "adam"),
        "NeMo 2's step and scheduler are Lightning's, which Megatron cannot go on from": LIGHTNING in saved.common,
        "Precision-aware Adam is not carried": args.get("use_precision_aware_optimizer"),
        "The legacy model's optimizer is not carried": saved.format == "megatron-legacy",
        f"The optimizer's sharding type is {form!r:.80}, which streamconv does not read": form not in (None, *FORMS),
        f"{twinning} made two parameter groups that Megatron cannot tell apart when it loads them": twinning,
        **{f"{as_flag(key, True)} {effect}": args.get(key) for key, effect in NOT_CARRIED.items()},
        "The optimizer's state is not carried through a rule's `stored_as`": any(
            rule.stored_as for block in arch.used for rule in block.megatron(arch, layout)
        ),
        "--extra-vocab adds rows that have no optimizer state": job.extra_vocab,
        "--dtype would part the weights from their masters": job.dtype
        and DType.named(job.dtype) is not main_dtype(weights.values()),
    }
    if found := [f"{obstacle}. {LEAVE_IT}" for obstacle, holds in obstacles.items() if holds]:
        raise RefusedError(*found)


def _progress(parts: list[Any], common: dict[str, Any], is_distributed: bool) -> Progress:
    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in values.items()
            if key != "params" and (is_plain(value) or isinstance(value, Tensor))
        }

    inners = [part.get("optimizer", part) for part in parts if part]
    # A group that has no parameters on the rank that saved it has not counted its steps.
    counts = [group["step"] for inner in inners for group in inner["param_groups"] if type(group.get("step")) is int]
    optimizers = []
    for part, inner in zip(filter(None, parts), inners, strict=True):
        groups = [param_groups.respelled(kept(group)) for group in inner["param_groups"]]
        small: dict[str, Any] = {
            "param_groups": [group | {"step": max(counts)} if counts else group for group in groups]
        }
        state = inner.get("state") or {}  # torch's own Adam counts steps for each parameter
        steps = [state["common_step"]] if "common_step" in state else [s["step"] for s in state.values() if "step" in s]
        if steps:
            small["state"] = kept({"common_step": steps[0]})
        elif not any("step" in group for group in small["param_groups"]):
            raise ValueError("it has no step count")
        scaler = {"grad_scaler": kept(part["grad_scaler"])} if "grad_scaler" in part else {}
        optimizers.append({"optimizer": small} | scaler if "optimizer" in part else small)
    return Progress(optimizers, kept({key: common[key] for key in BESIDE_OPTIMIZER if key in common}), is_distributed)
