"""Sparse attention: an indexer chooses the tokens that each one attends to.

A layer may have no indexer, and take the choice of the last layer that has.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from streamconv.blocks.latent_attention import LatentAttention
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture, SizeOrZero, linear
from streamconv.model.block import VARIANT, Args, MegatronLayout, needs_transformer_engine
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, unless_usual

FREQ, OFFSET = "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"
EPSILON = "dsa_indexer_k_norm_epsilon"
INDEXER = "self_attention.core_attention.indexer"


def sharing_layers(layers: int, freq: int, offset: int) -> tuple[int, ...]:
    """The layers without an indexer, if the first `offset` have one, and then every `freq`th."""
    return tuple(n for n in range(layers) if max(n + 1 - offset, 0) % freq)


def _read_sharing(args: Config, fields: Fields) -> tuple[int, ...]:
    return sharing_layers(fields.layers, args.get(FREQ) or 1, args.get(OFFSET) or 1)


def _write_sharing(sharing: tuple[int, ...], arch: Architecture) -> Args:
    if not sharing:
        return {}
    offset = sharing[0]
    following = next(n for n in range(offset, arch.layers + 1) if n not in sharing)
    return {FREQ: following - offset + 1} | ({OFFSET: offset} if offset > 1 else {})


class SparseAttention(LatentAttention, frozen=True):
    """That of a layer without an indexer."""

    LETTER = "D"

    index_top_k: SizeOrZero = 0  # 0 for a model without this block
    index_heads: SizeOrZero = 0
    index_dim: SizeOrZero = 0
    index_rope_interleaved: bool = False
    index_norm_eps: float = 1e-6
    index_loss: float = 0.0  # the weight of the only loss that trains the indexers
    layers_without_indexer: tuple[int, ...] = ()

    ARGS = {
        **LatentAttention.ARGS,
        "index_top_k": Derived(
            "dsa_indexer_topk",
            Key("dsa_indexer_topk").read,
            lambda count, arch: {VARIANT: "dsa", "dsa_indexer_topk": count},
            (VARIANT,),
        ),
        "index_heads": Key("dsa_indexer_n_heads"),
        "index_dim": Key("dsa_indexer_head_dim"),
        "index_rope_interleaved": unless_usual(Key("dsa_indexer_rope_interleaved", False)),
        "index_norm_eps": Key(EPSILON, lambda fields: fields.norm_eps),
        "index_loss": Key("dsa_indexer_loss_coeff", 0.0),
        "layers_without_indexer": Derived(FREQ, _read_sharing, _write_sharing, (OFFSET,)),
    }
    ONLY_ARGS = {
        "dsa_indexer_kpool": 1,
        "dsa_indexer_scoring_relu": True,
        "dsa_fwd_use_dense_attn": False,
        "dsa_indexer_mode": "standard",
    }
    HAS_TE_ATTENTION = False
    HAS_TE_KEYS_WHEN_LOCAL = True  # it has no local layers

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.index_top_k) and layer in self.layers_without_indexer

    def like(self, arch: Architecture, layer: int) -> int:
        return layer  # a prediction layer has an indexer, whatever the last layer has

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        return ("index_loss",)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not self.q_rank:
            yield "q_rank", "is not set, and the indexer takes its queries from that projection"
        if 0 in self.layers_without_indexer:
            yield "layers_without_indexer", "leaves the first layer with no choice of tokens to take"

    def summary(self, arch: Architecture) -> str:
        return f"{len(self.layers_without_indexer)} layers that share an indexer"

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        yield from needs_transformer_engine("sparse attention", layout)
        is_alone = layout.stage_layers and not layout.stage_layers[layout.prediction_stage]
        if arch.prediction_layers and is_alone and not layout.is_hybrid:
            yield (
                "GPTModel builds a prediction layer with sparse attention only on a stage that has another layer. "
                "Put a t beside the m in --pp-layout, or give --layer-keys hybrid."
            )
        per_layer = arch.blocks_per_layer if layout.is_hybrid else 1
        firsts = [-(-start // per_layer) for start in accumulate(layout.stage_layers[:-1])]
        if stranded := [layer for layer in firsts if layer in self.layers_without_indexer]:
            starts = [n for n in range(1, arch.layers) if n not in self.layers_without_indexer]
            yield (
                f"A stage would begin with layer {stranded[0]}, which takes an earlier layer's choice of tokens. Give "
                f"--pp-layout or --first-stage-layers so that each begins with a layer that has an indexer: {starts}."
            )

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        """Yields the rules of the plain block, with the indexer's after the first, and norms that stand alone."""
        first, *others = (rule for rule in super().megatron(arch, layout) if ".layer_norm_" not in rule.name)
        yield first
        for role, module in ("q", "linear_wq_b"), ("k", "linear_wk"), ("k_norm", "k_norm"):
            yield Rule(f"{INDEXER}.{module}", (f"indexer.{role}",))
        yield Rule(f"{INDEXER}.linear_weights_proj", ("indexer.weights",))
        yield from others
        yield Rule("self_attention.q_layernorm", ("latent.q_norm",))
        yield Rule("self_attention.kv_layernorm", ("latent.kv_norm",))

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(VARIANT) == "dsa"

    @classmethod
    def args_for_layers(cls, has_block: Sequence[bool]) -> Args:
        return {VARIANT: "dsa"} if any(has_block) else {}

    @classmethod
    def recounted(cls, args: Config, is_for_hybrid: bool) -> Args:
        """In a hybrid, the layer that GPTModel numbers N, counting from 1, has its attention in layer 2N - 1."""
        freq, offset = args.get(FREQ) or 1, args.get(OFFSET) or 1
        if freq == 1 or args.get(VARIANT) != "dsa":
            return {}
        if is_for_hybrid:
            return {FREQ: 2 * freq, OFFSET: 2 * offset - 1}
        if freq % 2 or not offset % 2:
            raise RefusedError(
                f"The run's {FREQ} ({freq}) and {OFFSET} ({offset}) make a layer take the choice of one that has no "
                "attention, so Megatron cannot run it. Use a sound save."
            )
        return {FREQ: freq // 2, OFFSET: (offset + 1) // 2}

    def launch_args(self, arch: Architecture, args: Args) -> Args:
        """Its attention demands sequence parallelism under TP, and has no fused rope."""
        kept = {key: args[key] for key in ("dsa_indexer_use_sparse_loss",) if key in args}
        needed = {"apply_rope_fusion": False, "sequence_parallel": args["tensor_model_parallel_size"] > 1}
        return super().launch_args(arch, args) | kept | needed


class IndexedAttention(SparseAttention, frozen=True):
    """That of a layer with an indexer."""

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.index_top_k) and layer not in self.layers_without_indexer

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        own = [
            *linear("indexer.q", self.index_heads * self.index_dim, self.q_rank),
            *linear("indexer.k", self.index_dim, arch.hidden),
            *(Parameter("indexer.k_norm", (self.index_dim,), param) for param in ("weight", "bias")),
            *linear("indexer.weights", self.index_heads, arch.hidden),
        ]
        for parameter in own:
            yield replace(parameter, is_trained=self.index_loss > 0, precision="kept_if_wider")

    def summary(self, arch: Architecture) -> str:
        return f"sparse attention to {self.index_top_k:,} tokens"
