"""Softmax attention, with a key and a value for each head or for each group of heads."""

from collections.abc import Iterator

from streamconv.model.architecture import Architecture, linear
from streamconv.model.block import Block, MegatronLayout, Position, fused_norm
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule

QKV = Q, K, V = "attention.q", "attention.k", "attention.v"


class Attention(Block, frozen=True):
    POSITION = Position.ATTENTION
    IS_DEFAULT = True
    LETTER = "*"

    qkv_bias: bool = False
    qk_norm: bool = False

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        for module, heads in (Q, arch.heads), (K, arch.kv_heads), (V, arch.kv_heads):
            yield from linear(module, heads * arch.head_dim, arch.hidden, self.qkv_bias)
        if self.qk_norm:
            yield from arch.norm_parameters("attention.q_norm", arch.head_dim)
            yield from arch.norm_parameters("attention.k_norm", arch.head_dim)
        yield from linear("attention.out", arch.hidden, arch.heads * arch.head_dim, arch.out_bias)

    def summary(self, arch: Architecture) -> str:
        return "" if arch.kv_heads == arch.heads else f"{arch.kv_heads} KV groups"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        sizes = {"attention heads": arch.heads}
        sizes["rows of queries, keys and values"] = (arch.heads + 2 * arch.kv_heads) * arch.head_dim
        if layout.tp % arch.kv_heads:  # with fewer groups than ranks, Megatron cuts through them
            sizes["KV groups"] = arch.kv_heads
        return sizes

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        if not layout.is_te:
            yield Rule("input_layernorm", ("attention_norm",))
        yield Rule("self_attention.linear_proj", ("attention.out",), split=COLUMNS)
        if layout.is_te:
            yield fused_norm("self_attention.linear_qkv", "attention_norm")
        # Each KV group stays together: its query heads, then its key, then its value.
        yield Rule("self_attention.linear_qkv", QKV, groups="kv_heads", split=ROWS)
        yield Rule("self_attention.q_layernorm", ("attention.q_norm",))
        yield Rule("self_attention.k_layernorm", ("attention.k_norm",))
