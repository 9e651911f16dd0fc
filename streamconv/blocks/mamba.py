"""Mamba-2: a state-space layer behind a short convolution. It occurs in models whose layers are single blocks."""

from collections.abc import Iterator

from streamconv.model.architecture import Architecture, SizeOrZero, linear
from streamconv.model.block import Block, MegatronLayout, MegatronRule, Position, fused_norm
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Config, Key

INPUTS = ("mamba.z", "mamba.x", "mamba.b", "mamba.c", "mamba.dt")
CONVOLUTIONS = ("mamba.conv_x", "mamba.conv_b", "mamba.conv_c")
EPSILON_OF_MEGATRON = 1e-5  # of this block's own norm, whatever the args say


class Mamba(Block, frozen=True):
    POSITION = Position.ATTENTION
    LETTER = "M"

    mamba_heads: SizeOrZero = 0
    mamba_head_dim: SizeOrZero = 0
    mamba_state_dim: SizeOrZero = 0
    mamba_groups: SizeOrZero = 0
    mamba_taps: SizeOrZero = 0
    mamba_norm_eps: float = EPSILON_OF_MEGATRON

    ARGS = {
        "mamba_heads": Key("mamba_num_heads", lambda fields: 2 * fields.hidden // fields.mamba_head_dim),
        "mamba_head_dim": Key("mamba_head_dim", 64),
        "mamba_state_dim": Key("mamba_state_dim", 128),
        "mamba_groups": Key("mamba_num_groups", 8),
        "mamba_taps": 4,
        "mamba_norm_eps": EPSILON_OF_MEGATRON,
    }
    INERT_ARGS = ("mamba_chunk_size",)

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return False  # only its letter puts it in a layer

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        inner, states = self.mamba_heads * self.mamba_head_dim, self.mamba_groups * self.mamba_state_dim
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        for module, width in zip(INPUTS, (inner, inner, states, states, self.mamba_heads), strict=True):
            yield from linear(module, width, arch.hidden)
        for module, width in zip(CONVOLUTIONS, (inner, states, states), strict=True):
            yield Parameter(module, (width, 1, self.mamba_taps))
            yield Parameter(module, (width,), "bias")
        for module in "mamba.dt_bias", "mamba.a_log", "mamba.d":
            yield Parameter(module, (self.mamba_heads,), precision="kept_if_wider")
        yield Parameter("mamba.norm", (inner,))
        yield from linear("mamba.out", arch.hidden, inner)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not self.mamba_groups or self.mamba_heads % self.mamba_groups:
            yield "mamba_groups", f"({self.mamba_groups}) does not divide the {self.mamba_heads} Mamba heads"

    def summary(self, arch: Architecture) -> str:
        return f"Mamba-2 in {arch.layer_letters.count(self.LETTER)} layers"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"Mamba groups": self.mamba_groups}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        """A rank holds its share of each part of a projection or a convolution, end to end."""
        keys = tuple(f"mixer.conv1d.{{param}}.{part}" for part in ("x", "B", "C"))
        yield MegatronRule("mixer.conv1d_{param}", CONVOLUTIONS, layout.tp, ROWS, dist_names=keys)
        for name, module in ("dt_bias", "mamba.dt_bias"), ("A_log", "mamba.a_log"), ("D", "mamba.d"):
            yield Rule(f"mixer.{name}", (module,), split=ROWS, bare=True)
        yield fused_norm("mixer.in_proj", "attention_norm")
        keys = tuple(f"mixer.in_proj.{{param}}.{part}" for part in ("z", "x", "B", "C", "dt"))
        yield MegatronRule("mixer.in_proj", INPUTS, layout.tp, ROWS, dist_names=keys, has_extra_state=True)
        yield MegatronRule("mixer.norm", ("mamba.norm",), split=ROWS, has_extra_state=False)
        yield MegatronRule("mixer.out_proj", ("mamba.out",), split=COLUMNS, has_extra_state=True)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return cls.LETTER in str(args.get("hybrid_layer_pattern") or "")
