"""Brings a run config up to date with the output, and proves that it describes the output's model."""

import math
from typing import Any

from streamconv.blocks import scaled_mlp
from streamconv.checkpoints.megatron import run_config
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.bridge import fields
from streamconv.checkpoints.megatron.output import OUTDATED, Output
from streamconv.checkpoints.megatron.settings import dialect_for, without_unread_scaling
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.settings import describe

# These hold for one pipeline, and Bridge derives them anew or does without.
OF_A_PIPELINE = {
    **dict.fromkeys(("pipeline_model_parallel_layout", "microbatch_group_size_per_vp_stage")),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
}
# Megatron overlaps a pipeline's transfers only between virtual stages.
WITHOUT_VIRTUAL_STAGES = {"overlap_p2p_comm": False, "overlap_p2p_comm_warmup_flush": False, "batch_p2p_comm": True}
OF_EXPERT_PARALLELISM = ("overlap_moe_expert_parallel_comm", "delay_wgrad_compute")


def with_changed_model(document: dict[str, Any], out: Output, job: Job) -> dict[str, Any]:
    """A source's run config, with what --set and --dtype have changed. What --ignore-setting names stays in it."""
    before, after = fields.of_model(_model_in(document, out)), fields.of_model(out.model.arch)
    changes = {key: value for key, value in after.items() if before.get(key) != value}
    if job.dtype:
        changes |= dict.fromkeys(fields.DTYPE_FIELDS, out.model.dtype.value) | fields.of_dtype(out.model.dtype)
    model = _without(document["model"], before.keys() - after.keys())
    return document | {"model": fields.with_fields(model, changes)}


def for_output(document: dict[str, Any], out: Output, job: Job) -> dict[str, Any]:
    """The run config with the output's layout and vocabulary, and with what state it has."""
    saved, layout = run_config.model_fields(document), out.layout
    outdated: Args = OF_A_PIPELINE | {key: None for key in OUTDATED if key.endswith("_weight_shards")}
    outdated |= WITHOUT_VIRTUAL_STAGES if layout.vpp == 1 else {}
    outdated |= {"sequence_parallel": False, "tp_comm_overlap": False} if layout.tp == 1 else {}
    outdated |= {"defer_embedding_wgrad_compute": False} if layout.pp == 1 else {}
    outdated |= dict.fromkeys(OF_EXPERT_PARALLELISM, False) if layout.ep == 1 else {}
    outdated |= {"hetereogenous_dist_checkpoint": False} if layout.layer_keys == "stacked" else {}
    changes = {key: value for key, value in outdated.items() if key in saved}
    changes |= fields.of_layout(layout, out.model.arch) | _vocabulary(saved, out, job)
    if "moe_layer_freq" in out.own_args and not layout.is_hybrid:
        changes["moe_layer_freq"] = out.own_args["moe_layer_freq"]
    state = {"save_optim": bool(out.model.states), "save_rng": False, "dist_ckpt_optim_fully_reshardable": True}
    document = document | {
        "model": fields.with_fields(document["model"], changes),
        "checkpoint": document["checkpoint"] | state,
    }
    _require_same_model(document, out)
    return document


def always_pads(model_fields: Args) -> bool:
    """Whether the builder pads the embedding to the multiple itself, whatever should_pad_vocab and the TP size are."""
    return model_fields.get("_builder_") in scaled_mlp.BUILDERS


def _vocabulary(saved: Args, out: Output, job: Job) -> Args:
    """The fields by which Bridge pads the embedding: to a run's number of rows, and else only where TP needs it."""
    tokens, tp = out.model.arch.vocab, out.layout.tp
    multiple = job.vocab_multiple or saved.get("make_vocab_size_divisible_by") or out.layout.vocab_multiple
    if always_pads(saved):
        multiple = math.lcm(multiple, tp)
        if out.run and tokens + -tokens % multiple != out.vocab_rows:
            multiple = out.vocab_rows
        return {"vocab_size": tokens, "make_vocab_size_divisible_by": multiple}
    if not out.run:
        should_pad = bool(job.vocab_multiple or tokens % tp)
    else:
        gives_rows = tokens + -tokens % (multiple * tp) == out.vocab_rows
        should_pad = out.vocab_rows > tokens or (gives_rows and bool(saved.get("should_pad_vocab")))
        if should_pad and not gives_rows:
            multiple = out.vocab_rows // tp
    return {"vocab_size": tokens, "should_pad_vocab": should_pad, "make_vocab_size_divisible_by": multiple}


def _model_in(document: dict[str, Any], out: Output) -> Architecture:
    args = without_unread_scaling(run_config.as_args(document))
    args["vocab_size"] = out.model.arch.vocab
    return dialect_of(args, ()).account_for(args, "the run config", out.ledger.ignored).architecture


def _require_same_model(document: dict[str, Any], out: Output) -> None:
    arch = out.model.arch
    source = out.model.dialect or dialect_for(arch)
    if lost := arch.differences(_model_in(document, out)):
        what = ", ".join(f"{source.label(field)} ({describe(arch, field)})" for field in lost)
        raise RefusedError(f"Megatron-Bridge's config cannot express this model's {what}. Give --to megatron-dist.")


def _without(section: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key not in keys}
    return kept | {"transformer": _without(kept["transformer"], keys)} if kept.get("transformer") else kept
