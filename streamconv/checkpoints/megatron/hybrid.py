"""Megatron's HybridModel, which makes a layer of each block and lists them in a pattern of letters.

The rest of streamconv knows GPTModel's args. These are translated as they are read, and again as they are written. A
pattern whose letters do not pair up into GPTModel's layers stays, as a setting.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from streamconv.blocks import compressed_attention, hyper_connections
from streamconv.errors import RefusedError
from streamconv.model.architecture import MOST_LAYERS, Architecture
from streamconv.model.block import HALVES, VARIANT, Args, shipped_kinds
from streamconv.model.settings import Config, Derived, Fields, Settings

PATTERN, OLD_PATTERN, OLD_PREDICTION = "hybrid_layer_pattern", "hybrid_override_pattern", "mtp_hybrid_override_pattern"
SAVED_PATTERN = "streamconv_saved_pattern"  # holds a run's pattern once its args are GPTModel's
STACK_SPEC = "hybrid_stack_spec"  # in run_config.yaml, the object that --spec named
PLAIN_SPECS = (
    ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
    ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
)
# These have a 0 or a 1 for each layer. A number N instead marks every Nth layer with the value given here.
BY_LAYER = {"window_attn_skip_freq": 0, "no_rope_freq": 1}
SINGLE_BLOCKS = "M*-E"  # the letters that a model of single blocks may have


def pattern_of(arch: Architecture, stage_layers: Sequence[int] = ()) -> str:
    """The model's pattern, with `|` between stages that have these numbers of letters."""
    letters = "".join(block.LETTER for _, block in arch.blocks if block.POSITION in HALVES)
    count = arch.blocks_per_layer * arch.layers
    main, prediction = letters[:count], letters[count:]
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


def why_needed(arch: Architecture) -> str:
    """Why GPTModel cannot build the model, or "" if it can."""
    if arch.layer_letters:
        return "Each layer of this model is a single block, as only a HybridModel has it."
    return "Only a HybridModel has the learned mix that ends this model's hyper-connections." if arch.streams else ""


def require_same_layers(arch: Architecture, args: Args) -> None:
    """Refuses a run whose pattern has other blocks than the model that its other args describe."""
    saved = args.get(SAVED_PATTERN)
    if args.get(hyper_connections.SWITCH) and arch.streams and not saved:
        raise RefusedError(
            f"The run has {hyper_connections.SWITCH} and no {PATTERN}. streamconv knows hyper-connections only as "
            "HybridModel builds them. Keep this checkpoint in Megatron, which reshards torch_dist as it loads."
        )
    letters = str(saved).replace("|", "")
    if not arch.prediction_layers:  # a job may leave them behind
        letters = letters.partition("/")[0]
    if saved and letters != pattern_of(arch):
        raise RefusedError(
            f"The run's {PATTERN} is {saved!r:.200}, and the nearest model that streamconv has for its args is "
            f"{pattern_of(arch)!r:.200}. Keep this checkpoint in Megatron, which reshards torch_dist as it loads."
        )


def as_hybrid_args(args: Args, arch: Architecture, stage_layers: Sequence[int]) -> Args:
    """GPTModel's args for `arch`, as HybridModel needs them."""
    changes: Args = {"num_layers": arch.blocks_per_layer * arch.layers, PATTERN: pattern_of(arch, stage_layers)}
    if arch.layer_letters:
        return args | changes
    for key, mark in BY_LAYER.items():
        if args.get(key):
            changes[key] = [value for value in for_each_layer(args[key], mark, arch.layers) for _ in HALVES]
    for block in arch.used:
        changes |= block.recounted(args, is_for_hybrid=True)
    return args | changes


def as_gpt_args(args: Args) -> Args:
    """The args of the GPTModel that computes the same. Those with a pattern that no blocks spell stay as they are."""
    pattern = _whole_pattern(args)
    main, *predictions = pattern.replace("|", "").split("/")
    if not main or not _are_alike(predictions):
        return args
    changes: Args = {SAVED_PATTERN: pattern, "mtp_num_layers": len(predictions) or None}
    changes["use_rope_scaling"] = False  # HybridModel does not read it
    if args.get("spec") in PLAIN_SPECS:
        changes |= {"spec": None, STACK_SPEC: None}
    if _are_single_blocks(main):
        changes |= _for_layers(args, list(main)) | {PATTERN: pattern.replace("|", "")}
    elif layers := _pairs(main):
        changes |= _of_whole_layers(args, layers)
    else:
        return args
    said = (PATTERN, OLD_PATTERN, OLD_PREDICTION, "is_hybrid_model", "encoder_num_layers")
    return {key: value for key, value in args.items() if key not in said} | changes


def _of_whole_layers(args: Args, layers: list[str]) -> Args:
    changes = _for_layers(args, layers)
    for key, mark in BY_LAYER.items():
        if args.get(key):
            changes[key] = for_each_layer(args[key], mark, 2 * len(layers))[::2]
    with_variant = args | changes
    for kind in shipped_kinds():
        changes |= kind.recounted(with_variant, is_for_hybrid=False)
    return changes


def _for_layers(args: Args, layers: list[str]) -> Args:
    """The args that give each layer the blocks with its letters. A run's own variant of attention stays."""
    changes: Args = {"num_layers": len(layers)} | compressed_attention.args_for_letters([each[0] for each in layers])
    for kind in shipped_kinds():
        changes |= kind.args_for_layers([kind.LETTER in tuple(letters) for letters in layers])
    return changes | {VARIANT: args[VARIANT]} if args.get(VARIANT) else changes


def _read_letters(args: Config, fields: Fields) -> str:
    pattern = str(args.get(PATTERN) or "")
    main, *predictions = pattern.split("/")
    if pattern and not (_are_single_blocks(main) and len(main) == fields.layers and _are_alike(predictions)):
        raise ValueError(f"{PATTERN} is {args[PATTERN]!r:.80}, whose layers streamconv has no blocks for")
    return main


def _are_single_blocks(letters: str) -> bool:
    return set(letters) <= set(SINGLE_BLOCKS) and ("M" in letters or not _pairs(letters))


def _are_alike(predictions: list[str]) -> bool:
    """Whether each prediction layer is the same one whole layer."""
    return all(_pairs(letters) == predictions[:1] for letters in predictions)


def _write_letters(letters: str, arch: Architecture) -> Args:
    return {PATTERN: letters + f"/{arch.prediction_letters}" * arch.prediction_layers} if letters else {}


SETTINGS: Settings = {
    "layer_letters": Derived(PATTERN, _read_letters, _write_letters),
    "prediction_letters": Derived(PATTERN, lambda args, fields: str(args.get(PATTERN) or "").partition("/")[2][:2]),
}


def without_plain_spec(run_config: Args, args: Args) -> Args:
    """The run config without the object for a --spec that the args show to be Megatron's own."""
    return run_config | {STACK_SPEC: None} if STACK_SPEC in args else run_config


def _whole_pattern(args: Args) -> str:
    """The run's pattern, with the prediction layers that older releases keep apart. "" if it has none."""
    pattern, prediction = args.get(PATTERN) or args.get(OLD_PATTERN), args.get(OLD_PREDICTION)
    count = args.get("mtp_num_layers")
    if not isinstance(pattern, str):
        return ""
    pattern = pattern.rstrip("/")  # Megatron-Bridge ends it so for a model without prediction layers
    if "/" not in pattern and type(count) is int and 0 < count <= MOST_LAYERS:
        return pattern + f"/{prediction!s:.3}" * count
    return pattern


def _pairs(letters: str) -> list[str]:
    """The two letters of each layer. Empty unless they are those of whole layers."""
    first, second = ({kind.LETTER for kind in shipped_kinds() if half == kind.POSITION} for half in HALVES)
    if len(letters) % 2 or not (set(letters[::2]) <= first and set(letters[1::2]) <= second):
        return []
    return [letters[start : start + 2] for start in range(0, len(letters), 2)]


def for_each_layer(value: Any, mark: int, layers: int) -> list[Any]:
    """A list with a 0 or a 1 for each layer. A number N gives every Nth layer the `mark`."""
    if isinstance(value, int):
        return [1 - mark if (layer + 1) % value else mark for layer in range(layers)]
    return value if isinstance(value, list) else [value]
