"""From a Model to any of Megatron's formats."""

from collections import defaultdict
from typing import Any

from streamconv.checkpoints import companions
from streamconv.checkpoints.catalogue import Written
from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.locating import TRACKER
from streamconv.checkpoints.megatron import flags, names, sharded, training
from streamconv.checkpoints.megatron.layout import Layout, Rank, chosen
from streamconv.checkpoints.megatron.placement import Placement
from streamconv.checkpoints.megatron.rank_files import FILE
from streamconv.checkpoints.megatron.reading import Run
from streamconv.checkpoints.megatron.settings import MEGATRON, Args, expert_layers
from streamconv.containers import dcp, dcp_writing, torch_save
from streamconv.containers.documents import json_bytes
from streamconv.containers.pickles import Global, Record
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, require_expressible, with_dtype
from streamconv.plans import OutputFile
from streamconv.tensors import DType

CHECKPOINT_VERSION = 3.0
BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
# The args that belong to the source's layout or to the process that saved it.
OUTDATED = {
    *("rank", "local_rank", "world_size", "batch_parallel_size", "save", "load", "model_parallel_size"),
    *("transformer_pipeline_model_parallel_size", "pipeline_model_parallel_layout", "sequence_parallel"),
    *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank", "use_dist_ckpt"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split", "use_legacy_models"),
    *("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards", "orig_vocab_size", "spec"),
}


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    run = model.native if isinstance(model.native, Run) else None
    is_legacy, is_dist = job.to == "megatron-legacy", job.to == "megatron-dist"
    with ledger.gathering():
        _require_fitting(model, job, ledger)
    layout = chosen(job, model.arch, _inherited(run, is_legacy))
    ledger.stop_if_refused()
    if not is_legacy:
        model = model.with_position_padding(0, ledger)
    padded = _padded_vocab(model, layout, run, job)
    if not is_dist:  # which is loaded at any number of rows, with zeros for those that it lacks
        model = model.with_vocab_rows(padded, ledger)
    if run and padded > _trained_rows(model, run) and not job.extra_vocab:
        ledger.notes.append(
            f"The vocabulary is padded further, to {padded:,} rows. They enter the softmax, so the loss moves."
        )
    own = _own_args(model, layout, padded, run, job)
    args = {key: value for key, value in (run.args if run else {}).items() if key not in OUTDATED} | own
    iteration = run.iteration if run else None
    folder = "release" if iteration is None else f"iter_{iteration:07d}"
    common: dict[str, Any] = {
        "args": Record.instance("argparse", "Namespace", args),
        "checkpoint_version": CHECKPOINT_VERSION,
    }
    if is_legacy:
        common["args"] = Record(
            Global("types", "SimpleNamespace"), (), args | {"orig_vocab_size": own["vocab_size"], "rank": 0}
        )
    if iteration is not None or not is_legacy:
        common["iteration"] = iteration or 0
    if run and run.progress:
        common |= training.common_state(run.progress, model.arch, layout, ledger)
        args["use_distributed_optimizer"] = run.progress.is_distributed
    if is_dist:
        files = _sharded_files(model, folder, common, own)
    else:
        files = _rank_files(model, layout, folder, common, is_legacy)
    files += companions.output_files(model, model.config and with_dtype(model.config, model.dtype))
    launch_files, advice = flags.files(model, args, own, is_legacy)
    files += [*launch_files, OutputFile.of(TRACKER, b"release" if iteration is None else b"%d" % iteration)]
    shown = layout.summary(model.arch) | {"vocab_rows": padded}
    return Written(files, TRACKER, {k: v for k, v in shown.items() if not (is_legacy and k == "megatron_impl")}, advice)


def _require_fitting(model: Model, job: Job, ledger: Ledger) -> None:
    arch, family = model.arch, family_choice.of_config(model.config, job)
    require_expressible(arch, MEGATRON, "Megatron", family.dialect if family else None)
    if job.to == "megatron-legacy" and (arch.positions != "learned" or arch.gated or arch.kv_heads != arch.heads):
        raise RefusedError("megatron-legacy is written for GPT-2 and OPT shapes. Choose megatron or megatron-dist.")
    if arch.kv_rank and arch.norm_eps != 1e-6:
        ledger.notes.append(
            f"Megatron's latent norms use the epsilon {arch.norm_eps:g}; those of transformers use 1e-06."
        )


def _inherited(run: Run | None, is_legacy: bool) -> Layout | None:
    if run and is_legacy:
        return Layout(tp=run.layout.tp, pp=run.layout.pp, etp=run.layout.tp, vocab_multiple=run.layout.vocab_multiple)
    return run.layout if run else None


def _trained_rows(model: Model, run: Run) -> int:
    """torch_dist may store fewer rows than its run had."""
    pinned = run.args.get("padded_vocab_size")
    return max(model.vocab_rows, pinned if type(pinned) is int and pinned < model.vocab_rows + (1 << 20) else 0)


def _padded_vocab(model: Model, layout: Layout, run: Run | None, job: Job) -> int:
    """A run's padding rows were trained with the rest, so their number stays unless the ranks cannot share it."""
    rows = _trained_rows(model, run) if run else model.vocab_rows
    if run and not job.vocab_multiple and rows % layout.tp == 0 and not (job.extra_vocab and rows == model.arch.vocab):
        return rows
    return rows + -rows % (layout.vocab_multiple * layout.tp)


def _own_args(model: Model, layout: Layout, padded: int, run: Run | None, job: Job) -> Args:
    """Those that describe the output. They are the flags too."""
    arch, dtype = model.arch, model.dtype
    args = MEGATRON.write(arch) | layout.args()
    if run and arch.expert_layers and expert_layers(run.args, arch.layers) == arch.expert_layers:
        args |= {key: run.args[key] for key in ("moe_layer_freq", "moe_aux_loss_coeff") if key in run.args}
    if run and not run.knows_vocab:
        args["vocab_size"] = None
    if not run:
        args |= {"tokenizer_type": "GPT2BPETokenizer"} if job.to == "megatron-legacy" else {}
    return args | {
        "padded_vocab_size": padded,
        "add_position_embedding": run.args.get("add_position_embedding", True) if run else True,
        "params_dtype": Global("torch", dtype.value),
        "bf16": dtype is DType.BF16,
        "fp16": dtype is DType.F16,
        "ckpt_format": "torch_dist" if job.to == "megatron-dist" else "torch",
        "no_save_optim": not model.states,
        "no_save_rng": True,
    }


def _rank_files(model: Model, layout: Layout, folder: str, common: dict[str, Any], is_legacy: bool) -> list[OutputFile]:
    placement = Placement(model.arch, layout, model.vocab_rows, CHECKPOINT_VERSION if is_legacy else None)
    is_te = layout.megatron_impl == "te"
    states: dict[Rank, dict[str, Any]] = defaultdict(dict)
    for slot, place, tensor in placement.scatter(model.tensors):
        *nesting, name = place.chunk, *place.name.split("/")
        holder = states[place.rank]
        for key in nesting:
            holder = holder.setdefault(key, {})
        holder[name] = tensor
        if not is_legacy:
            holder |= dict.fromkeys(names.extra_states(slot, name, is_te))
            if is_te and name.endswith("linear_proj.weight"):
                holder[name.replace("linear_proj.weight", "core_attention._extra_state")] = None
    return [
        OutputFile(
            f"{folder}/{layout.folder(rank)}/{FILE}", torch_save.lay_out(common | states[rank]), f"stage {rank.pp}"
        )
        for rank in layout.ranks()
    ]


def _sharded_files(model: Model, folder: str, common: dict[str, Any], own: Args) -> list[OutputFile]:
    chunks: list[dcp_writing.Chunk] = []
    objects: dict[str, None] = {}
    by_prefix = {"": model.tensors} | {f"optimizer.state.{kind}.": state for kind, state in model.states.items()}
    for cell in sharded.cells(model.arch, model.vocab_rows, own.get("moe_layer_freq", 1) == 1):
        for prefix, tensors in by_prefix.items():
            if cell.slot.role in tensors:
                tensor = cell.slot.pack(tensors)
                chunks += [
                    chunk
                    for key in cell.keys
                    for chunk in dcp_writing.chunks_of(prefix + key, cell.stack, cell.position, tensor)
                ]
        shard = "_".join(".".join(map(str, numbers)) for numbers in (cell.position or (0,), cell.stack or (1,)))
        for key in cell.keys:
            objects |= {f"{name}/shard_{shard}": None for name in names.extra_states(cell.slot, key, is_te=True)}
    layouts, metadata = dcp_writing.lay_out(chunks, objects)
    return [
        *(OutputFile(f"{folder}/{path}", extents, cuts=cuts) for path, (extents, cuts) in layouts.items()),
        OutputFile.of(f"{folder}/{dcp.METADATA}", metadata),
        OutputFile(f"{folder}/{sharded.COMMON}", torch_save.lay_out(common)),
        OutputFile.of(f"{folder}/metadata.json", json_bytes(BACKENDS)),
    ]
