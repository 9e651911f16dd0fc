"""A user's family, with a block and an operation of its own. Tests give this file to --family.

Each head has a sink: a logit that takes a share of the softmax for nothing. The family stores half its depth.
The block stands in for the sinks that ship, so that real Megatron can judge it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamconv.blocks.attention import Attention
from streamconv.families.llama import LLAMA
from streamconv.model.architecture import Architecture
from streamconv.model.block import MegatronLayout
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Key
from streamconv.model.steps import Arithmetic
from streamconv.tensors import Array, Arrays, DType, Operation, Values
from streamconv.tensors.arithmetic import from_float32, to_float32


@dataclass(frozen=True)
class Times(Operation):
    factor: float

    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        return from_float32(arrays, to_float32(arrays, *inputs[0]) * self.factor, dtype)


class SinkAttention(Attention, frozen=True):
    has_sinks: bool = False

    ARGS = {"has_sinks": Key("softmax_type", "vanilla", choices={"vanilla": False, "learnable": True}), "sinks": False}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return self.has_sinks

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        yield Parameter("attention.depth", (arch.heads,))

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("self_attention.core_attention.softmax_offset", ("attention.depth",), split=ROWS, bare=True)
        yield from super().megatron(arch, layout)


SINKING = LLAMA.variant(
    model_type="sinking",
    architecture="SinkingForCausalLM",
    blocks=(SinkAttention,),
    settings={"has_sinks": Key("use_sinks", True)},
    layer={"attention.depth": Rule("self_attn.depth", bare=True, stored_as=Arithmetic(Times(-0.5), Times(-2)))},
)
