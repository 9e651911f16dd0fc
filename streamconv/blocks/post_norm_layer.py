"""Gemma 3's layer: a norm after its attention and after its MLP too, and another rope in the layers that slide.

A model with these multiplies its embedding by the root of the hidden size. Only Megatron-Bridge builds one.
"""

import math
from collections.abc import Collection, Iterator
from typing import ClassVar, Literal

from streamconv.blocks.attention import Attention
from streamconv.blocks.mlp import Mlp
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.block import Args, MegatronLayout
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, Settings

PROVIDERS = (
    "megatron.bridge.models.gemma.gemma3_provider.Gemma3ModelProvider",
    "megatron.bridge.models.gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider",
)
SPEC = "megatron.bridge.models.gemma.gemma3_provider.gemma3_layer_spec"
SLIDING, FULL = "sliding_attention", "full_attention"
PATTERN = "interleaved_attn_pattern"
ATTENTION_POST_NORM, MLP_POST_NORM = "attention.post_norm", "mlp.post_norm"
# Bridge makes the norm that is part of a linear with Megatron's default, whatever the model's is.
FUSED_EPS = 1e-5


def _slides(pattern: list[int] | list[str], layers: int) -> list[bool]:
    """A pattern has a word for each layer, or else counts the sliding layers and the full ones that repeat."""
    if isinstance(pattern[0], str):
        return [pattern[n] == SLIDING for n in range(layers)]
    sliding, full = map(int, pattern)
    return [n % (sliding + full) < sliding for n in range(layers)]


def _read_windows(args: Config, fields: Fields) -> tuple[int, ...]:
    return tuple(args["window_size"] if slides else 0 for slides in _slides(args[PATTERN], fields.layers))


def _write_windows(windows: tuple[int, ...], arch: Architecture) -> Args:
    slides = [bool(size) for size in windows]
    first_full = [*slides, False].index(False)
    counts = [[5, 1], [first_full, [*slides[first_full:], True].index(True)]]
    words = [SLIDING if size else FULL for size in windows]
    pattern = next((pair for pair in counts if _slides(pair, len(slides)) == slides), words)
    return {"window_size": max(windows) or arch.max_positions, "window_attn_skip_freq": None, PATTERN: pattern}


def base_of(args: Config, number: int) -> float:
    """The base of the sliding layers' rope, at 0, or of the other layers', at 1."""
    return float(args["rotary_base"][number])


def _read_rope(args: Config, fields: Fields) -> Rope:
    factor = args.get("rope_scaling_factor") or 1
    return Rope(base_of(args, 1)) if factor == 1 else Rope(base_of(args, 1), "linear", {"factor": factor})


def write_bases(rope: Rope, arch: Architecture) -> Args:
    bases = [arch.block(PostNormAttention).sliding_rope.theta, rope.theta]
    return {"rotary_base": bases, "rope_scaling_factor": rope.scaling.get("factor", 1.0)}


# How Bridge's Gemma 3 spells these, and its Gemma 4 with experts.
ARGS_OF_TWO_KINDS: Settings = {
    "positions": Key("position_embedding_type", choices={"rope": "rope"}),
    "windows": Derived("window_size", _read_windows, _write_windows, (PATTERN, "window_attn_skip_freq")),
    "sliding_rope": Derived("rotary_base", lambda args, fields: Rope(base_of(args, 0))),
    "attention_scale": Key("softmax_scale", lambda fields: 1 / math.sqrt(fields.head_dim)),
}
# Both of Bridge's ropes would be stretched by this.
ONLY_OF_TWO_KINDS = {"rotary_seq_len_interpolation_factor": None}


class PostNormAttention(Attention, frozen=True):
    IS_DEFAULT = False
    LETTER = ""
    ONLY_IN_BRIDGE = "norms after each attention and MLP"

    post_norms: Literal["", "gemma3", "gemma4"] = ""  # whose layers they are; "" for a model without them
    sliding_rope: Rope = Rope()  # the architecture's rope is that of the layers without a window

    ARGS: ClassVar[Settings] = {
        **Attention.ARGS,
        **ARGS_OF_TWO_KINDS,
        "post_norms": Key("transformer_layer_spec", SPEC, choices={SPEC: "gemma3"}),
        "norm_plus_one": Key("apply_layernorm_1p", True),
        "rope": Derived("rope setting", _read_rope, write_bases, ("rotary_base", "rope_scaling_factor")),
    }
    ONLY_ARGS = {**ONLY_OF_TWO_KINDS, "is_vision_language": False}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return self.post_norms == "gemma3"

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get("_target_") in PROVIDERS

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        yield from arch.norm_parameters(ATTENTION_POST_NORM, arch.hidden)

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        if all(arch.windows):
            return ("rope",)
        return () if any(arch.windows) else ("sliding_rope",)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if arch.norm_eps > FUSED_EPS:
            yield "norm_eps", f"({arch.norm_eps:g}) is above {FUSED_EPS:g}, at which Megatron-Bridge fixes some norms"

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for rule in super().megatron(arch, layout):
            yield rule
            if rule.modules == ("attention.out",):
                yield Rule(f"{rule.name}.post_layernorm", (ATTENTION_POST_NORM,))

    def bridge_fields(self, arch: Architecture) -> Args:
        return {"cp_comm_type": None}  # as Bridge's import leaves it

    def megatron_notes(self, arch: Architecture) -> Iterator[str]:
        if arch.norm_eps != FUSED_EPS:
            yield (
                f"Megatron-Bridge computes the norms after this model's linears with an epsilon of {FUSED_EPS:g}, "
                f"and transformers with {arch.norm_eps:g}. No setting changes that."
            )


class PostNormMlp(Mlp, frozen=True):
    IS_DEFAULT = False
    LETTER = ""

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return arch.block(PostNormAttention).post_norms == "gemma3"

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        yield from arch.norm_parameters(MLP_POST_NORM, arch.hidden)

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield from super().megatron(arch, layout)
        yield Rule("mlp.linear_fc2.post_layernorm", (MLP_POST_NORM,))
