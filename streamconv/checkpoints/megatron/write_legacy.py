"""From a Model to the rank files of Megatron's former GPT model, as Pai-Megatron-Patch loads them."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints.format import Written
from streamconv.checkpoints.megatron import output
from streamconv.checkpoints.megatron.layout import Layout, Rank
from streamconv.checkpoints.megatron.placement import Placement
from streamconv.checkpoints.megatron.write_ranks import rank_files
from streamconv.containers.pickles import Global, Record
from streamconv.job import Job
from streamconv.model.classifiers import scored_in
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.transforms.vocabulary import with_vocab_rows


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    arch, run = model.arch, output.run_of(model)
    if arch.positions != "learned" or arch.gated or arch.kv_heads != arch.heads or scored_in(arch):
        ledger.refuse(
            "megatron-legacy is written for language models of GPT-2 and OPT shapes. Choose megatron or megatron-dist."
        )
    kept = None
    if run:
        kept = Layout(tp=run.layout.tp, pp=run.layout.pp, etp=run.layout.tp, vocab_multiple=run.layout.vocab_multiple)
    layout = output.layout_for(model, job, ledger, kept)
    out = output.Output(model, layout, job, ledger, "torch", {} if run else {"tokenizer_type": "GPT2BPETokenizer"})
    tensors = with_vocab_rows(model, out.vocab_rows, ledger).tensors
    placement = Placement(arch.having(vocab=out.vocab_rows), layout, output.CHECKPOINT_VERSION)
    states: dict[Rank, dict[str, Any]] = defaultdict(dict)
    for _, key, tensor in placement.scatter(tensors):
        *nesting, name = key.model, *key.name.split("/")
        held = states[key.rank]
        for level in nesting:
            held = held.setdefault(level, {})
        held[name] = tensor
    args = out.args | {"orig_vocab_size": out.own_args["vocab_size"], "rank": 0}
    common = out.common_state() | {"args": Record(Global("types", "SimpleNamespace"), (), args)}
    if out.iteration is None:
        del common["iteration"]
    written = out.written(rank_files(out, common, states), {"use_legacy_models": True, "transformer_impl": "local"})
    return replace(written, layout={name: value for name, value in written.layout.items() if name != "megatron_impl"})
