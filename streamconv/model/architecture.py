"""What a model computes, in no format's words, and which tensors that takes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from streamconv.tensors import Shape

Size = Annotated[int, Meta(ge=1, le=1 << 30)]
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 30)]
MOST_LAYERS, MOST_EXPERTS_IN_ALL = 4096, 500_000


class Role(NamedTuple):
    """What a tensor is for. A tensor of an opaque model has its stored name as `module`, and no `param`."""

    module: str
    param: str = "weight"
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        module = self.module if self.expert is None else self.module.replace(".", f".{self.expert}.", 1)
        return ("" if self.layer is None else f"layers.{self.layer}.") + module + (self.param and f".{self.param}")


EMBEDDING, HEAD, POSITION_PADDING = Role("embedding"), Role("head"), Role("position_padding")
ATTENTION = Q, K, V = "attention.q", "attention.k", "attention.v"


class Rope(Struct, frozen=True):
    """`kind` and the keys of `scaling` are spelt as in transformers."""

    theta: float = 10_000.0
    kind: str = "default"
    scaling: dict[str, Any] = {}


class Architecture(Struct, frozen=True, kw_only=True):
    layers: Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
    hidden: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    ffn: Size
    vocab: Size
    max_positions: Size
    tied: bool = False

    norm: Literal["rms", "layer", "layer_without_bias", "layer_without_parameters"] = "rms"
    norm_eps: float = 1e-5
    norm_first: bool = True
    final_norm: bool = True
    qk_norm: bool = False
    attention_scale: float = 0.0  # 0 for the usual, one over the root of the head size
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    positions: Literal["rope", "learned", "alibi"] = "rope"
    rope: Rope = Rope()
    position_padding: SizeOrZero = 0  # rows before the first position, which only padding tokens look up
    embedding_dim: SizeOrZero = 0  # if not 0, the embedding has this width and is projected to `hidden` and back
    windows: tuple[SizeOrZero, ...] = ()  # for each layer, how many tokens it attends to; 0 for all

    # Latent attention, if `kv_rank` is not 0. `head_dim` is then the part of a query or key that is not rotated.
    kv_rank: SizeOrZero = 0
    q_rank: SizeOrZero = 0
    rope_dim: SizeOrZero = 0
    value_dim: SizeOrZero = 0

    experts: SizeOrZero = 0
    expert_layers: tuple[int, ...] = ()
    expert_ffn: SizeOrZero = 0
    top_k: SizeOrZero = 0
    normalise_top_k: bool = True
    router_score: str = "softmax"
    router_bias: bool = False
    router_scale: float = 1.0
    router_groups: SizeOrZero = 1
    router_top_groups: SizeOrZero = 1
    router_group_best: SizeOrZero = 0  # a group scores the sum of so many of its best experts
    shared_ffn: SizeOrZero = 0
    shared_gate: bool = False

    # Multi-token prediction: more layers like the last, numbered after it, each with a few modules of its own.
    prediction_layers: Annotated[int, Meta(ge=0, le=64)] = 0

    # Settings that change the arithmetic and that only the source's format has words for.
    extras: dict[str, Any] = {}

    # These matter to training alone. They are carried where the target has a place for them.
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    embedding_dropout: float = 0.0
    balance_loss: float = 0.0

    def canonical(self) -> "Architecture":
        """Without what has no bearing on the logits."""
        idle: list[str] = [
            "position_padding",
            "attention_dropout",
            "hidden_dropout",
            "embedding_dropout",
            "balance_loss",
        ]
        if self.positions != "rope":
            idle.append("rope")
        if not self.kv_rank:
            idle += "q_rank", "rope_dim", "value_dim"
        if not (self.experts and self.expert_layers):
            idle += "experts", "expert_layers", "expert_ffn", "top_k", "normalise_top_k", "router_score", "router_bias"
            idle += "router_scale", "shared_ffn", "shared_gate"
        if not self.experts or self.router_top_groups >= self.router_groups:
            idle += "router_groups", "router_top_groups", "router_group_best"
        return replace(
            self,
            ffn=1 if self.experts and len(self.expert_layers) == self.layers else self.ffn,
            max_positions=self.max_positions if self.positions == "learned" else 1,
            windows=self.windows if any(self.windows) else (),
            **{field: getattr(_PLAIN, field) for field in idle},
        )

    def differences(self, other: "Architecture") -> list[str]:
        a, b = self.canonical(), other.canonical()
        return [field for field in self.__struct_fields__ if getattr(a, field) != getattr(b, field)]

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts) and min(layer, self.layers - 1) in self.expert_layers

    def shapes(self, vocab_rows: int | None = None) -> dict[Role, Shape]:
        """Every tensor, unfused, unsharded and in the order of use. A linear's weight is (outputs, inputs)."""
        return dict(self._shapes(vocab_rows or self.vocab))

    def _shapes(self, rows: int) -> Iterator[tuple[Role, Shape]]:
        width = self.embedding_dim or self.hidden
        yield EMBEDDING, (rows, width)
        if self.positions == "learned":
            if self.position_padding:
                yield POSITION_PADDING, (self.position_padding, self.hidden)
            yield Role("positions"), (self.max_positions, self.hidden)
        if self.embedding_dim:
            yield Role("project_in"), (self.hidden, width)
            yield Role("project_out"), (width, self.hidden)
        for layer in range(self.layers + self.prediction_layers):
            if layer >= self.layers:
                for module in "embedding_norm", "hidden_norm", "final_norm":
                    yield from self._norm(f"prediction.{module}", self.hidden, layer)
                yield from _linear("prediction.join", self.hidden, 2 * self.hidden, False, layer)
            yield from self._norm("attention_norm", self.hidden, layer)
            yield from self._latent_attention(layer) if self.kv_rank else self._attention(layer)
            yield from self._norm("moe_norm" if self.has_experts(layer) else "mlp_norm", self.hidden, layer)
            yield from self._moe(layer) if self.has_experts(layer) else self._mlp("mlp", self.ffn, layer)
        if self.final_norm:
            yield from self._norm("final_norm", self.hidden)
        if not self.tied:
            yield HEAD, (rows, width)

    def _norm(self, module: str, width: int, layer: int | None = None) -> Iterator[tuple[Role, Shape]]:
        for param in {"layer": ("weight", "bias"), "layer_without_parameters": ()}.get(self.norm, ("weight",)):
            yield Role(module, param, layer), (width,)

    def _attention(self, layer: int) -> Iterator[tuple[Role, Shape]]:
        for module, heads in (Q, self.heads), (K, self.kv_heads), (V, self.kv_heads):
            yield from _linear(module, heads * self.head_dim, self.hidden, self.qkv_bias, layer)
        if self.qk_norm:
            yield from self._norm("attention.q_norm", self.head_dim, layer)
            yield from self._norm("attention.k_norm", self.head_dim, layer)
        yield from _linear("attention.out", self.hidden, self.heads * self.head_dim, self.out_bias, layer)

    def _latent_attention(self, layer: int) -> Iterator[tuple[Role, Shape]]:
        queries = self.heads * (self.head_dim + self.rope_dim)
        if self.q_rank:
            yield from _linear("latent.q_down", self.q_rank, self.hidden, False, layer)
            yield from self._norm("latent.q_norm", self.q_rank, layer)
            yield from _linear("latent.q_up", queries, self.q_rank, False, layer)
        else:
            yield from _linear("latent.q", queries, self.hidden, False, layer)
        yield from _linear("latent.kv_down", self.kv_rank + self.rope_dim, self.hidden, False, layer)
        yield from self._norm("latent.kv_norm", self.kv_rank, layer)
        yield from _linear("latent.kv_up", self.heads * (self.head_dim + self.value_dim), self.kv_rank, False, layer)
        yield from _linear("attention.out", self.hidden, self.heads * self.value_dim, self.out_bias, layer)

    def _mlp(self, block: str, width: int, layer: int, expert: int | None = None) -> Iterator[tuple[Role, Shape]]:
        for part in ("gate", "up") if self.gated else ("up",):
            yield from _linear(f"{block}.{part}", width, self.hidden, self.mlp_bias, layer, expert)
        yield from _linear(f"{block}.down", self.hidden, width, self.mlp_bias, layer, expert)

    def _moe(self, layer: int) -> Iterator[tuple[Role, Shape]]:
        yield from _linear("router", self.experts, self.hidden, self.mlp_bias, layer)
        if self.router_bias:
            yield Role("router_bias", "weight", layer), (self.experts,)
        for expert in range(self.experts):
            yield from self._mlp("experts", self.expert_ffn, layer, expert)
        if self.shared_ffn:
            yield from self._mlp("shared", self.shared_ffn, layer)
            if self.shared_gate:
                yield from _linear("shared_gate", 1, self.hidden, False, layer)


def _linear(
    module: str, outputs: int, inputs: int, bias: bool, layer: int, expert: int | None = None
) -> Iterator[tuple[Role, Shape]]:
    yield Role(module, "weight", layer, expert), (outputs, inputs)
    if bias:
        yield Role(module, "bias", layer, expert), (outputs,)


_PLAIN = Architecture(layers=1, hidden=1, heads=1, kv_heads=1, head_dim=1, ffn=1, vocab=1, max_positions=1)
