"""Gemma 4's attention, whose heads have one shape in the layers that slide and another in the rest.

Values are normalised, with no weight. Megatron-Bridge has local layers for the dense model, and Transformer Engine's
for the one with experts; their feed-forward blocks have the args.
"""

from collections.abc import Iterator
from typing import ClassVar

from streamconv.blocks.attention import QKV, K, V
from streamconv.blocks.moe import Moe
from streamconv.blocks.post_norm_layer import ATTENTION_POST_NORM, PostNormAttention
from streamconv.model.architecture import Architecture, SizeOrZero
from streamconv.model.block import MegatronLayout, MegatronRule, fused_norm
from streamconv.model.roles import Parameter, Role
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Config

VALUE_EPS = 1e-6  # of the values' norm in Bridge's dense model


class SlidingAttention(PostNormAttention, frozen=True):
    IS_STACKED_BY_NAME = True
    MODULE: ClassVar[str] = "self_attention_sliding"  # in torch_dist

    full_head_dim: SizeOrZero = 0
    full_kv_heads: SizeOrZero = 0
    keys_are_values: bool = False  # in the layers without a window, before each has its norm
    shared_kv_layers: SizeOrZero = (
        0  # so many last layers use the keys and values of the last earlier one of their kind
    )
    logit_cap: float = 0.0  # if not 0, a tanh keeps the model's logits within this

    ARGS = {}
    ONLY_ARGS = {}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return self.post_norms == "gemma4" and bool(arch.windows[layer])

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return False

    def shaped(self, arch: Architecture) -> Architecture:
        """The architecture with the heads of this kind of layer."""
        return arch

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        for parameter in super().parameters(self.shaped(arch)):
            if _is_fused(arch) or parameter.module != ATTENTION_POST_NORM:
                yield parameter

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if _is_fused(arch):
            yield from super().contradictions(arch)
        elif arch.norm_eps != VALUE_EPS:
            yield "norm_eps", f"({arch.norm_eps:g}) is not {VALUE_EPS:g}, at which Megatron-Bridge fixes some norms"
        if arch.heads % (self.full_kv_heads or arch.heads + 1):
            yield "full_kv_heads", f"({self.full_kv_heads}) does not divide the {arch.heads} heads"
        if set(arch.windows[: max(arch.layers - self.shared_kv_layers, 0)]) != set(arch.windows):
            yield "shared_kv_layers", f"({self.shared_kv_layers}) leaves a kind of layer with no keys to share"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return super().cut_by_tp(self.shaped(arch), layout)

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        is_fused, qkv = _is_fused(arch), f"{self.MODULE}.linear_qkv"
        if not is_fused:
            yield plain_norm("input_layernorm", "attention_norm")
        yield Rule(f"{self.MODULE}.linear_proj", ("attention.out",), split=COLUMNS)
        if is_fused:
            yield Rule(f"{self.MODULE}.linear_proj.post_layernorm", (ATTENTION_POST_NORM,))
            yield fused_norm(qkv, "attention_norm")
        yield Rule(qkv, QKV, groups=self.shaped(arch).kv_heads, split=ROWS)
        for part in "qk":
            yield MegatronRule(f"{self.MODULE}.{part}_layernorm", (f"attention.{part}_norm",), has_extra_state=is_fused)

    def megatron_notes(self, arch: Architecture) -> Iterator[str]:
        if _is_fused(arch):
            yield from super().megatron_notes(arch)


class FullAttention(SlidingAttention, frozen=True):
    MODULE = "self_attention_global"

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return self.post_norms == "gemma4" and not arch.windows[layer]

    def shaped(self, arch: Architecture) -> Architecture:
        return arch.having(head_dim=self.full_head_dim, kv_heads=self.full_kv_heads)

    def summary(self, arch: Architecture) -> str:
        return f"heads of {self.full_head_dim} where no window slides"


def _is_fused(arch: Architecture) -> bool:
    """Whether the norms around attention are parts of its linears, as in the model with experts."""
    return bool(arch.block(Moe).experts)


def plain_norm(name: str, module: str) -> Rule:
    """The rule for a norm of Bridge's own, which saves no state beside its weight."""
    return MegatronRule(name, (module,), has_extra_state=False)


def first_shared_layer(arch: Architecture) -> int:
    return arch.layers - arch.block(SlidingAttention).shared_kv_layers


def unused_roles(arch: Architecture) -> dict[Role, Role | None]:
    """The roles that Bridge holds and never computes with. Its import fills each with another role, or with zeros."""
    unused: dict[Role, Role | None] = {}
    for layer, window in enumerate(arch.windows):
        if layer >= first_shared_layer(arch):
            unused |= {Role(module, layer=layer): None for module in (K, V, "attention.k_norm")}
        elif arch.block(SlidingAttention).keys_are_values and not window:
            unused[Role(V, layer=layer)] = Role(K, layer=layer)
    return unused
