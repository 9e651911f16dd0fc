"""The feed-forward network of a dense layer, gated or not."""

from collections.abc import Iterator

from streamconv.model.architecture import Architecture, Size, linear
from streamconv.model.block import Block, MegatronLayout, Position, fused_norm
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule


class Mlp(Block, frozen=True):
    POSITION = Position.FEED_FORWARD
    IS_DEFAULT = True
    LETTER = "-"

    ffn: Size

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from arch.norm_parameters("mlp_norm", arch.hidden)
        yield from mlp_parameters("mlp", self.ffn, arch)

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"MLP units": self.ffn}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield fused_norm("mlp.linear_fc1", "mlp_norm") if layout.is_te else Rule("pre_mlp_layernorm", ("mlp_norm",))
        yield from mlp_rules("mlp", "mlp.linear_fc#", layout.tp)


def mlp_parameters(
    prefix: str, width: int, arch: Architecture, experts: int = 0, inputs: int = 0
) -> Iterator[Parameter]:
    inputs = inputs or arch.hidden
    for part in ("gate", "up") if arch.gated else ("up",):
        yield from linear(f"{prefix}.{part}", width, inputs, arch.mlp_bias, experts)
    yield from linear(f"{prefix}.down", inputs, width, arch.mlp_bias, experts)


def mlp_rules(prefix: str, name: str, ranks: int) -> Iterator[Rule]:
    """Yields the rules for Megatron's two MLP linears, whose number replaces the # in `name`.

    A rank holds its share of the gate projection, then its share of the up projection.
    """
    yield Rule(name.replace("#", "1"), (f"{prefix}.gate", f"{prefix}.up"), groups=ranks, split=ROWS)
    yield Rule(name.replace("#", "2"), (f"{prefix}.down",), split=COLUMNS)
