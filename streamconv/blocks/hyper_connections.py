"""Hyper-connections: the residual is several streams, which each half of a layer reads, writes and mixes.

A last mix makes one hidden state of them. Megatron trains all these tensors in fp32.
"""

from collections.abc import Collection, Iterator
from typing import ClassVar

from streamconv.blocks.compressed_attention import CONNECTIONS, WindowAttention
from streamconv.blocks.moe import Moe
from streamconv.model.architecture import Architecture, SizeOrZero
from streamconv.model.block import Args, Block, MegatronLayout, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key

SWITCH, STREAMS = CONNECTIONS, "mhc_num_residual_streams"
INNER = "inner_layer."  # in HybridModel, this goes before the names of the block that a connection wraps
SCALES = {"read_scale": "alpha_pre", "write_scale": "alpha_post", "mix_scale": "alpha_res"}
MIX = {"weights": "hc_head_fn", "bias": "hc_head_base", "scale": "hc_head_scale"}
# Megatron adds the first to a connection's weights. Up to the second, what the last mix adds is lost in rounding.
USUAL_EPSILON, HARMLESS_EPSILON = 1e-6, 1e-5


def _read_streams(args: Config, fields: Fields) -> object:
    return Key(STREAMS, 4).read(args, fields) if args.get(SWITCH) else 0


def _mix_parameters(prefix: str, arch: Architecture) -> Iterator[Parameter]:
    shapes = (arch.streams, arch.streams * arch.hidden), (arch.streams,), (1,)
    for role, shape in zip(MIX, shapes, strict=True):
        yield Parameter(f"{prefix}_{role}", shape, precision="kept")


class LastMix(Block, frozen=True):
    """It has the settings of all the connections."""

    POSITION = Position.AFTER_LAYERS

    sinkhorn_steps: SizeOrZero = 0
    stream_eps_in_root: bool = True  # the norm of the streams adds its epsilon before it takes the root
    last_mix_eps: float = USUAL_EPSILON  # added to the weight of each stream

    ARGS = {
        "streams": Derived(SWITCH, _read_streams, lambda count, arch: {SWITCH: True, STREAMS: count}, (STREAMS,)),
        "sinkhorn_steps": Key("mhc_sinkhorn_iterations", 20),
        "stream_eps_in_root": Key("mhc_norm_eps_inside_sqrt", True),
        "last_mix_eps": Derived("norm_epsilon in the last mix", lambda args, fields: fields.norm_eps),
    }
    SWITCHES = {SWITCH: False}
    ONLY_ARGS = {"mhc_learned_output_contract": True}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(arch.streams)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        return _mix_parameters("last_mix", arch)

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        return ("last_mix_eps",) if self.last_mix_eps <= HARMLESS_EPSILON else ()

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not arch.block(WindowAttention).compress_ratios or len(arch.block(Moe).expert_layers) < arch.layers:
            yield "streams", "is known only for layers that each have compressed attention and experts"

    def summary(self, arch: Architecture) -> str:
        return f"{arch.streams} residual streams"

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for role, name in MIX.items():
            yield Rule(f"decoder.{name}", (f"last_mix_{role}",), bare=True)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return WindowAttention.is_in_args(args)

    def launch_args(self, arch: Architecture, args: Args) -> Args:
        return {key: args[key] for key in ("mhc_keep_mappings_in_fp32",) if key in args}


class PredictionMix(Block, frozen=True):
    """The last mix of a prediction layer. Megatron creates it before the rest of that layer."""

    POSITION = Position.LAYER_START

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(arch.streams) and layer >= arch.layers

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        return _mix_parameters("prediction.mix", arch)

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for role, name in MIX.items():
            yield Rule(name, (f"prediction.mix_{role}",), bare=True)


class AttentionConnection(Block, frozen=True):
    POSITION = Position.LAYER_END
    AROUND: ClassVar[Position] = Position.ATTENTION
    PREFIX: ClassVar[str] = "attention_streams"

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(arch.streams)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        """Yields the tensors. A row gives a stream's weight for reading, for writing, or for passing to one other."""
        rows = arch.streams * (2 + arch.streams)
        shapes = {"weights": (rows, arch.streams * arch.hidden), "bias": (rows,)} | dict.fromkeys(SCALES, (1,))
        for role, shape in shapes.items():
            yield Parameter(f"{self.PREFIX}.{role}", shape, precision="kept")

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for role, name in (SCALES | {"bias": "bias", "weights": "mapping_proj.weight"}).items():
            yield Rule(f"hyper_connection.{name}", (f"{self.PREFIX}.{role}",), bare=True)


class FeedForwardConnection(AttentionConnection, frozen=True):
    AROUND = Position.FEED_FORWARD
    PREFIX = "moe_streams"
