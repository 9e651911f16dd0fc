"""Megatron's HybridModel, which makes a layer of each block and lists them in a pattern of letters.

The rest of streamconv knows GPTModel's args. These are translated as they are read, and again as they are written.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from streamconv.errors import RefusedError
from streamconv.model.architecture import MOST_LAYERS, Architecture
from streamconv.model.block import Args, Block, Position, shipped_kinds

PATTERN, OLD_PATTERN, OLD_PREDICTION = "hybrid_layer_pattern", "hybrid_override_pattern", "mtp_hybrid_override_pattern"
SAVED_PATTERN = "streamconv_saved_pattern"  # holds a run's pattern once its args are GPTModel's
# Each layer of the model becomes one of HybridModel's for each of these.
HALVES = (Position.ATTENTION, Position.FEED_FORWARD)
STACK_SPEC = "hybrid_stack_spec"  # in run_config.yaml, the object that --spec named
PLAIN_SPECS = (
    ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
    ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
)
# These have a 0 or a 1 for each layer. A number N instead marks every Nth layer with the value given here.
BY_LAYER = {"window_attn_skip_freq": 0, "no_rope_freq": 1}


def pattern_of(arch: Architecture, stage_layers: Sequence[int] = ()) -> str:
    """The model's pattern, with `|` between stages that have these numbers of letters."""
    letters = "".join(block.LETTER for _, block in arch.blocks if block.POSITION in HALVES)
    main, prediction = letters[: 2 * arch.layers], letters[2 * arch.layers :]
    edges = pairwise(accumulate(stage_layers or [len(main)], initial=0))
    return "|".join(main[start:end] for start, end in edges) + f"/{prediction[:2]}" * arch.prediction_layers


def stage_layers(args: Args) -> tuple[int, ...]:
    """The number of letters on each virtual stage of a run. Empty if its pattern does not divide them."""
    main = str(args.get(SAVED_PATTERN, "")).partition("/")[0]
    return tuple(map(len, main.split("|"))) if "|" in main else ()


def obstacles(arch: Architecture) -> list[str]:
    """What the model has and HybridModel cannot build."""
    found = [
        f"the block {type(block).__name__}"
        for block in arch.used
        if type(block) not in shipped_kinds() or (block.POSITION in HALVES and not block.LETTER)
    ]
    if arch.positions == "rope" and arch.rope.kind == "llama3":
        found.append("llama3 rope scaling")
    return found


def require_same_layers(arch: Architecture, args: Args) -> None:
    """Refuses a run whose pattern has other blocks than the model that its other args describe."""
    saved = args.get(SAVED_PATTERN)
    if saved and str(saved).replace("|", "") != pattern_of(arch):
        raise RefusedError(
            f"The run's {PATTERN} is {saved!r:.200}, and the nearest model that streamconv has for its args is "
            f"{pattern_of(arch)!r:.200}. Keep this checkpoint in Megatron, which reshards torch_dist as it loads."
        )


def as_hybrid_args(args: Args, arch: Architecture, stage_layers: Sequence[int]) -> Args:
    """GPTModel's args for `arch`, as HybridModel needs them."""
    changes: Args = {"num_layers": 2 * arch.layers, PATTERN: pattern_of(arch, stage_layers)}
    for key, mark in BY_LAYER.items():
        if args.get(key):
            changes[key] = [value for value in _for_each_layer(args[key], mark, arch.layers) for _ in HALVES]
    return args | changes


def as_gpt_args(args: Args) -> Args:
    """The args of the GPTModel that computes the same. Those with a pattern that has none stay, and are pinned."""
    pattern = _whole_pattern(args)
    main, *predictions = pattern.replace("|", "").split("/")
    layers = _pairs(main)
    if not layers or any(len(_pairs(prediction)) != 1 for prediction in predictions):
        return args
    changes: Args = {SAVED_PATTERN: pattern, "num_layers": len(layers), "mtp_num_layers": len(predictions) or None}
    changes["use_rope_scaling"] = False  # HybridModel does not read it
    if args.get("spec") in PLAIN_SPECS:
        changes |= {"spec": None, STACK_SPEC: None}
    for kind in shipped_kinds():
        changes |= kind.args_for_layers([kind in pair for pair in layers])
    for key, mark in BY_LAYER.items():
        if args.get(key):
            changes[key] = _for_each_layer(args[key], mark, len(main))[::2]
    said = (PATTERN, OLD_PATTERN, OLD_PREDICTION, "is_hybrid_model", "encoder_num_layers")
    return {key: value for key, value in args.items() if key not in said} | changes


def without_plain_spec(run_config: Args, args: Args) -> Args:
    """The run config without the object for a --spec that the args show to be Megatron's own."""
    return run_config | {STACK_SPEC: None} if STACK_SPEC in args else run_config


def _whole_pattern(args: Args) -> str:
    """The run's pattern, with the prediction layers that older releases keep apart. "" if it has none."""
    pattern, prediction = args.get(PATTERN) or args.get(OLD_PATTERN), args.get(OLD_PREDICTION)
    count = args.get("mtp_num_layers")
    if not isinstance(pattern, str):
        return ""
    if "/" not in pattern and type(count) is int and 0 < count <= MOST_LAYERS:
        return pattern + f"/{prediction!s:.3}" * count
    return pattern


def _pairs(letters: str) -> list[tuple[type[Block], type[Block]]]:
    """The two blocks of each layer. Empty unless the letters are those of whole layers."""
    first, second = ({kind.LETTER: kind for kind in shipped_kinds() if half == kind.POSITION} for half in HALVES)
    try:
        return [(first[a], second[b]) for a, b in zip(letters[::2], letters[1::2], strict=True)]
    except (KeyError, ValueError):
        return []


def _for_each_layer(value: Any, mark: int, layers: int) -> list[Any]:
    if isinstance(value, int):
        return [1 - mark if (layer + 1) % value else mark for layer in range(layers)]
    return value if isinstance(value, list) else [value]
