"""The three ways in which Megatron's keys hold the layers, and the args that make Megatron ask for each."""

from collections.abc import Collection

from streamconv.blocks.moe import LAYER_FREQ, Moe
from streamconv.checkpoints.megatron import hybrid
from streamconv.checkpoints.megatron.layout import SIZE_ARGS, Layout
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args

HYBRID_FINAL_NORM = "decoder.final_norm"


def of_dist_keys(keys: Collection[str]) -> str:
    if f"{HYBRID_FINAL_NORM}.weight" in keys:
        return "hybrid"
    return "separate" if any(key.startswith("decoder.layers.0.") for key in keys) else "stacked"


def of_rank_files(names: Collection[str], args: Args) -> str:
    """A rank's file never stacks layers, so the args tell what the run would save in torch_dist."""
    if f"{HYBRID_FINAL_NORM}.weight" in names:
        return "hybrid"
    return "stacked" if args.get(LAYER_FREQ) in (None, 1) else "separate"


def with_layer_args(args: Args, of_run: Args, arch: Architecture, layout: Layout) -> Args:
    """The output's args, changed so that Megatron builds the model that has the layout's keys.

    GPTModel stacks its layers unless it is told which have experts. It may be told so even if all have, or none.
    """
    is_told = (of_run | args).get(LAYER_FREQ) not in (None, 1)
    if layout.layer_keys != "separate" and is_told:
        args = args | {LAYER_FREQ: 1}
    would_stack = args.get(LAYER_FREQ) in (None, 1) and all(block.IS_STACKED for block in arch.used)
    if layout.layer_keys == "separate" and would_stack:
        args = args | {LAYER_FREQ: [int(arch.block(Moe).is_in(arch, layer)) for layer in range(arch.layers)]}
    if layout.is_hybrid:  # its pattern says where the stages end
        ends = dict.fromkeys((SIZE_ARGS["first_stage_layers"], SIZE_ARGS["last_stage_layers"]))
        return hybrid.as_hybrid_args(args | ends, arch, layout.stage_layers)
    return args
