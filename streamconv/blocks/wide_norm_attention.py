"""Attention whose query and key norms span all the heads. Megatron-Bridge has a layer spec for each of two models."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from streamconv.blocks.attention import Attention
from streamconv.model.architecture import Architecture
from streamconv.model.block import MegatronLayout, MegatronRule
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Config, Key

SPEC = "transformer_layer_spec"
SPECS = {
    "megatron.bridge.models.minimax_m2.minimax_m2_provider.minimax_m2_layer_spec": "split",
    "megatron.bridge.models.olmoe.olmoe_provider.olmoe_layer_spec": "whole",
}
NORMS = ("attention.q_norm", "attention.k_norm")


class WideNormAttention(Attention, frozen=True):
    LETTER = ""
    ONLY_IN_BRIDGE = "query and key norms that span all heads"

    wide_norms: Literal["", "split", "whole"] = ""  # how the ranks hold them; "" for a model without this block

    ARGS = {**Attention.ARGS, "wide_norms": Key(SPEC, choices=SPECS)}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.wide_norms)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(SPEC) in list(SPECS)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        heads = dict(zip(NORMS, (arch.heads, arch.kv_heads), strict=True))
        for parameter in super().parameters(arch):
            if parameter.module in heads:
                yield replace(parameter, shape=(heads[parameter.module] * arch.head_dim,))
            else:
                yield parameter

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return super().cut_by_tp(arch, layout) | {"KV groups": arch.kv_heads}

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if self.wide_norms == "whole" and layout.tp > 1:
            yield "Megatron-Bridge cannot run this model's query and key norms under TP. Give --tp 1."
        if self.wide_norms == "whole" and arch.kv_heads != arch.heads:
            yield "Megatron-Bridge needs num_key_value_heads to equal num_attention_heads. --to hf keeps it."

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for rule in super().megatron(arch, layout):
            if rule.modules[0] in NORMS and self.wide_norms == "split":
                yield MegatronRule(rule.name, rule.modules, split=ROWS, has_extra_state=False)
            else:
                yield rule
