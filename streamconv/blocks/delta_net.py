"""Linear attention with a gated delta rule, behind a short convolution."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from streamconv.model.architecture import Architecture, SizeOrZero, linear
from streamconv.model.block import (
    VARIANT,
    Args,
    Block,
    MegatronLayout,
    MegatronRule,
    Position,
    fused_norm,
    needs_transformer_engine,
)
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Config, Derived, Fields, Key

QKV = ("delta.q", "delta.k", "delta.v")
Z, BETA, ALPHA = "delta.z", "delta.beta", "delta.alpha"
CONVOLUTIONS = ("delta.conv_q", "delta.conv_k", "delta.conv_v")
FREQ = "linear_attention_freq"


def _read_layers(args: Config, fields: Fields) -> tuple[int, ...]:
    """A number N gives every Nth layer full attention. A list has a 1 for each layer with this block."""
    freq, layers = args.get(FREQ) or 1, range(fields.layers)
    return tuple(n for n in layers if ((n + 1) % freq if isinstance(freq, int) else freq[n]))


def _write_layers(layers: tuple[int, ...], arch: Architecture) -> Args:
    return DeltaNet.args_for_layers([n in layers for n in range(arch.layers)])


class DeltaNet(Block, frozen=True):
    POSITION = Position.ATTENTION
    LETTER = "G"
    IS_STACKED = False

    delta_layers: tuple[int, ...] = ()
    delta_key_heads: SizeOrZero = 0
    delta_key_dim: SizeOrZero = 0
    delta_value_heads: SizeOrZero = 0
    delta_value_dim: SizeOrZero = 0
    delta_taps: SizeOrZero = 0

    ARGS = {
        "delta_layers": Derived(FREQ, _read_layers, _write_layers, (VARIANT,)),
        "delta_key_heads": Key("linear_num_key_heads", 16),
        "delta_key_dim": Key("linear_key_head_dim", 128),
        "delta_value_heads": Key("linear_num_value_heads", 32),
        "delta_value_dim": Key("linear_value_head_dim", 128),
        "delta_taps": Key("linear_conv_kernel_dim", 4),
    }

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return layer in self.delta_layers

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        keys, values = self.delta_key_heads * self.delta_key_dim, self.delta_value_heads * self.delta_value_dim
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        for module, convolution, width in zip(QKV, CONVOLUTIONS, (keys, keys, values), strict=True):
            yield from linear(module, width, arch.hidden)
            yield Parameter(convolution, (width, 1, self.delta_taps))
        for module, width in (Z, values), (BETA, self.delta_value_heads), (ALPHA, self.delta_value_heads):
            yield from linear(module, width, arch.hidden)
        for module in "delta.dt_bias", "delta.a_log":
            yield Parameter(module, (self.delta_value_heads,), precision="kept_if_wider")
        yield Parameter("delta.norm", (self.delta_value_dim,), precision="kept_if_wider")  # always a plain gain
        yield from linear("delta.out", arch.hidden, values)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not self.delta_key_heads or self.delta_value_heads % self.delta_key_heads:
            yield (
                "delta_key_heads",
                f"({self.delta_key_heads}) does not divide the {self.delta_value_heads} value heads",
            )

    def summary(self, arch: Architecture) -> str:
        return f"DeltaNet in {len(self.delta_layers)} layers"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"DeltaNet key heads": self.delta_key_heads}

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterable[str]:
        return needs_transformer_engine("DeltaNet", layout)

    def megatron_shifts(self, arch: Architecture) -> Mapping[str, float]:
        """Megatron builds this norm as it does all the others."""
        return {"delta.norm": -1.0} if arch.norm_plus_one else {}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        def in_parts(module: str, roles: tuple[str, ...], has_extra_state: bool) -> Rule:
            """A rank holds its share of each role, end to end."""
            name, parts = f"self_attention.{module}", ("query", "key", "value", "z", "beta", "alpha")[: len(roles)]
            keys = tuple(f"{name}.{{param}}.{part}" for part in parts)
            return MegatronRule(name, roles, layout.tp, ROWS, dist_names=keys, has_extra_state=has_extra_state)

        yield Rule("self_attention.dt_bias", ("delta.dt_bias",), split=ROWS, bare=True)
        yield Rule("self_attention.A_log", ("delta.a_log",), split=ROWS, bare=True)
        yield fused_norm("self_attention.in_proj", "attention_norm")
        yield in_parts("in_proj", (*QKV, Z, BETA, ALPHA), has_extra_state=True)
        yield in_parts("conv1d", CONVOLUTIONS, has_extra_state=False)
        yield Rule("self_attention.out_norm", ("delta.norm",))
        yield MegatronRule("self_attention.out_proj", ("delta.out",), split=COLUMNS, has_extra_state=True)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(VARIANT) in ("gdn", "gated_delta_net")

    @classmethod
    def args_for_layers(cls, has_block: Sequence[bool]) -> Args:
        return {VARIANT: "gdn", FREQ: [int(has) for has in has_block]} if any(has_block) else {}

    @classmethod
    def recounted(cls, args: Config, is_for_hybrid: bool) -> Args:
        """The pattern says where this block is, yet Megatron's config wants a list."""
        return {FREQ: [n for has in args[FREQ] for n in (has, 0)]} if is_for_hybrid and args.get(FREQ) else {}
