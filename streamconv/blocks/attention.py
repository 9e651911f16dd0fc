"""Softmax attention, with a key and a value for each head or for each group of heads."""

from collections.abc import Iterator
from typing import ClassVar

from streamconv.model.architecture import Architecture, linear
from streamconv.model.block import Block, MegatronLayout, MegatronRule, Position, fused_norm
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Key, Settings, unless_usual

QKV = Q, K, V = "attention.q", "attention.k", "attention.v"
GATE, SINKS = "attention.gate", "attention.sinks"


class Attention(Block, frozen=True):
    POSITION = Position.ATTENTION
    IS_DEFAULT = True
    LETTER = "*"

    qkv_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False  # a sigmoid of one more projection multiplies each head's output
    sinks: bool = False  # each head has a logit that takes a share of the softmax for nothing

    ARGS: ClassVar[Settings] = {
        "attention_gate": unless_usual(Key("attention_output_gate", False)),
        "sinks": unless_usual(Key("softmax_type", "vanilla", choices={"vanilla": False, "learnable": True})),
    }

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        for module, heads in self._projections(arch).items():
            yield from linear(module, heads * arch.head_dim, arch.hidden, self.qkv_bias)
        if self.qk_norm:
            yield from arch.norm_parameters("attention.q_norm", arch.head_dim)
            yield from arch.norm_parameters("attention.k_norm", arch.head_dim)
        if self.sinks:
            yield Parameter(SINKS, (arch.heads,), precision="kept_if_wider")
        yield from linear("attention.out", arch.hidden, arch.heads * arch.head_dim, arch.out_bias)

    def summary(self, arch: Architecture) -> str:
        words = {
            f"{arch.kv_heads} KV groups": arch.kv_heads != arch.heads,
            "gated attention": self.attention_gate,
            "attention sinks": self.sinks,
        }
        return ", ".join(text for text, holds in words.items() if holds)

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        sizes = {"attention heads": arch.heads}
        sizes["rows of queries, keys and values"] = sum(self._projections(arch).values()) * arch.head_dim
        if layout.tp % arch.kv_heads:  # with fewer groups than ranks, Megatron cuts through them
            sizes["KV groups"] = arch.kv_heads
        return sizes

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        if not layout.is_te:
            yield Rule("input_layernorm", ("attention_norm",))
        sinks = "self_attention.core_attention.softmax_offset"
        yield MegatronRule(sinks, (SINKS,), split=ROWS, bare=True, has_extra_state=layout.is_te)
        yield Rule("self_attention.linear_proj", ("attention.out",), split=COLUMNS)
        if layout.is_te:
            yield fused_norm("self_attention.linear_qkv", "attention_norm")
        # Each KV group stays together: its query heads, their gates, its key, and its value.
        yield Rule("self_attention.linear_qkv", (Q, GATE, K, V), groups="kv_heads", split=ROWS)
        yield Rule("self_attention.q_layernorm", ("attention.q_norm",))
        yield Rule("self_attention.k_layernorm", ("attention.k_norm",))

    def _projections(self, arch: Architecture) -> dict[str, int]:
        """The number of heads in each projection of the input."""
        gate = {GATE: arch.heads} if self.attention_gate else {}
        return {Q: arch.heads, **gate, K: arch.kv_heads, V: arch.kv_heads}
