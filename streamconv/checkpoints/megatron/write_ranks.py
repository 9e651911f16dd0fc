"""From a Model to Megatron Core's files, one for each rank."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from streamconv.checkpoints.format import Written
from streamconv.checkpoints.megatron import names, output
from streamconv.checkpoints.megatron.layout import FILE, Rank
from streamconv.checkpoints.megatron.placement import Placement
from streamconv.containers import torch_save
from streamconv.containers.extents import Extent
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import OutputFile
from streamconv.transforms.positions import with_position_padding
from streamconv.transforms.vocabulary import with_vocab_rows


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    layout = output.layout_for(model, job, ledger)
    model = with_position_padding(model, 0, ledger)
    out = output.Output(model, layout, job, ledger, ckpt_format="torch")
    tensors = with_vocab_rows(out.model, out.vocab_rows, ledger).tensors
    has_te_attention = layout.is_te and all(block.HAS_TE_ATTENTION for block in model.arch.used)
    states: dict[Rank, dict[str, Any]] = defaultdict(dict)
    for stored, key, tensor in Placement(model.arch.having(vocab=out.vocab_rows), layout).scatter(tensors):
        held = states[key.rank].setdefault(key.model, {})
        held[key.name] = tensor
        for name in names.extra_states(stored, key.name, layout.is_te):
            held[name] = None  # None means no FP8 state
        if has_te_attention and key.name.endswith("linear_proj.weight"):
            held[key.name.replace("linear_proj.weight", "core_attention._extra_state")] = None
    for rank in layout.ranks():
        for stage in range(rank.pp, len(layout.stage_layers), layout.pp):  # a stage may hold nothing
            states[rank].setdefault(layout.model_key(stage), {})
    return out.written(rank_files(out, out.common_state(), states))


def rank_files(out: output.Output, common: dict[str, Any], states: Mapping[Rank, dict[str, Any]]) -> list[OutputFile]:
    """The file of each rank. Most ranks of a stage differ only in their tensors' values, and are laid out once."""
    layout, files = out.layout, []
    laid_out: dict[object, tuple[Extent, ...]] = {}
    for rank in layout.ranks():
        tensors = {"/".join(path): tensor for path, tensor in torch_save.tensors_in(states[rank])}
        form = rank.pp, tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors.items())
        if form in laid_out:
            extents = torch_save.lay_out_like(laid_out[form], tensors)
        else:
            extents = laid_out[form] = torch_save.lay_out(common | states[rank])
        files.append(OutputFile(f"{out.folder}/{layout.folder(rank)}/{FILE}", extents, f"stage {rank.pp}"))
    return files
