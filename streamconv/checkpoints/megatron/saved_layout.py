"""The layout that a run had, with the options that would give its stages again."""

from contextlib import suppress

from msgspec.structs import replace

from streamconv.checkpoints.megatron import hybrid, pp_layout
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.checkpoints.megatron.layout_choice import layers_by_stage
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args


def of_args(args: Args, arch: Architecture, layer_keys: str) -> Layout:
    """The layout in the args, with the layers of each stage if the args tell them."""
    layout = replace(Layout.from_args(args), layer_keys=layer_keys)
    if layout.is_hybrid:  # HybridModel has these modules whatever the args say
        layout = replace(layout, megatron_impl="te", experts="grouped")
    counts = _stage_layers(layout, args, arch)
    if not counts or len(counts) % layout.pp:
        return layout
    return with_stage_layers(replace(layout, vpp=len(counts) // layout.pp), counts, args, arch)


def with_stage_layers(layout: Layout, counts: tuple[int, ...], args: Args, arch: Architecture) -> Layout:
    """The layout with these numbers of layers, and if they are uneven, the options that give them."""
    layout = replace(layout, stage_layers=counts, first_stage_layers=None, last_stage_layers=None)
    if layout.is_hybrid:
        each = arch.blocks_per_layer
        if len(set(counts)) == 1 or any(count % each for count in counts):  # no option cuts through a layer
            return layout
        return replace(layout, pp_layout=pp_layout.of_stage_layers([n // each for n in counts], arch.prediction_layers))
    text = _saved_text(args, arch)
    if text and pp_layout.layers_by_stage(text) == counts:
        return replace(layout, pp_layout=text)
    stages = [sum(counts[stage :: layout.pp]) for stage in range(layout.pp)]
    if len(set(stages)) == 1:
        return layout
    return replace(layout, first_stage_layers=stages[0] or None, last_stage_layers=stages[-1] or None)


def _saved_text(args: Args, arch: Architecture) -> str | None:
    return pp_layout.saved(args.get(pp_layout.ARG), arch.layers, arch.prediction_layers)


def _stage_layers(layout: Layout, args: Args, arch: Architecture) -> tuple[int, ...]:
    """The number of Megatron's layers on each virtual stage. Empty if the args do not tell."""
    with suppress(ValueError):
        if layout.is_hybrid:
            return hybrid.stage_layers(args) or layers_by_stage(layout, arch.blocks_per_layer * arch.layers)
        if args.get(pp_layout.ARG):
            text = _saved_text(args, arch)
            return pp_layout.layers_by_stage(text) if text else ()
        # Each of these takes the place of a layer on its stage.
        first, last = (1 if args.get(f"account_for_{end}_in_pipeline_split") else 0 for end in ("embedding", "loss"))
        counts = list(layers_by_stage(layout, arch.layers + first + last))
        counts[0] -= first
        counts[-1] -= last
        return tuple(counts)
    return ()
