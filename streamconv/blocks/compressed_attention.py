"""Attention to a window of tokens, and in some layers also to one summary for each run of 4 or 128 earlier tokens.

All heads share one vector for each token or summary, which is both their key and their value.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from streamconv.blocks.latent_attention import COMPRESSED, PLAIN_QUERIES, SWITCH
from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope, SizeOrZero, linear
from streamconv.model.block import VARIANT, Args, Block, MegatronLayout, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key

RATIOS, THETA, KERNELS = "csa_compress_ratios", "csa_compress_rotary_base", "dsa_kernel_backend"
CONNECTIONS = "enable_mhc_connections"
RATIO_OF_LETTER = {"W": 0, "C": 4, "H": 128}
# This block does not lengthen queries and keys as YaRN would, so it reads no mscale.
YARN_ARGS = {"factor": "rotary_scaling_factor"} | {name: name for name in (yarn.ORIGINAL_LENGTH, *yarn.BETAS)}
CORE = "self_attention.core_attention"
GROUPED_OUT = "compressed.out_down"
INDEX_SETTINGS = ("compress_top_k", "compress_index_heads", "compress_index_dim")


def args_for_letters(letters: Sequence[str]) -> Args:
    """The args for layers whose attention has these letters in a hybrid pattern, which overrides the run's list."""
    if RATIO_OF_LETTER.keys().isdisjoint(letters):
        return {}
    return {VARIANT: COMPRESSED, RATIOS: [RATIO_OF_LETTER.get(letter, 0) for letter in letters]}


def _read_ratios(args: Config, fields: Fields) -> tuple[int, ...]:
    ratios = tuple(args.get(RATIOS) or ())[: fields.layers]
    if len(ratios) < fields.layers or not set(ratios) <= set(RATIO_OF_LETTER.values()):
        raise ValueError(f"{RATIOS} must have 0, 4 or 128 for each layer of the {VARIANT} {COMPRESSED}")
    return ratios


def _read_qk_norm(args: Config, fields: Fields) -> bool:
    """False: that setting is for a norm on each head. Here the arg gives the two norms that this block always has."""
    if not args.get("qk_layernorm"):
        raise ValueError(f"qk_layernorm is off, and streamconv knows {COMPRESSED} attention only with its norms")
    return False


def _read_compress_rope(args: Config, fields: Fields) -> Rope:
    return yarn.from_args(args, YARN_ARGS, float(Key(THETA).read(args, fields)))


def _write_compress_rope(rope: Rope, arch: Architecture) -> Args:
    scaling = yarn.to_args(rope, YARN_ARGS) if rope.kind == "yarn" else {YARN_ARGS["factor"]: 1.0}
    return {THETA: rope.theta, "rope_type": "yarn"} | scaling


def _compressor(prefix: str, ratio: int, width: int, arch: Architecture) -> Iterator[Parameter]:
    """Yields the tensors that make summaries. At ratio 4 a summary covers the run before its own too."""
    rows = 2 * width if ratio == 4 else width
    yield Parameter(f"{prefix}.values", (rows, arch.hidden), precision="kept_if_wider")
    yield Parameter(f"{prefix}.gate", (rows, arch.hidden), precision="kept_if_wider")
    yield Parameter(f"{prefix}.position_bias", (ratio, rows), precision="kept")
    yield from arch.norm_parameters(f"{prefix}.norm", width)


def _compressor_rules(prefix: str, name: str) -> Iterator[Rule]:
    yield Rule(f"{name}.ape", (f"{prefix}.position_bias",), bare=True)
    for role, module in ("values", "linear_wkv"), ("gate", "linear_wgate"), ("norm", "norm"):
        yield Rule(f"{name}.{module}", (f"{prefix}.{role}",))


class WindowAttention(Block, frozen=True):
    """That of a layer without summaries, as a prediction layer is. It has the model's `rope`."""

    POSITION = Position.ATTENTION
    LETTER = "W"
    IS_STACKED = False
    HAS_TE_ATTENTION = False
    RATIO: ClassVar[int] = 0

    compress_ratios: tuple[int, ...] = ()  # for each layer, the tokens in a summary; empty for a model without this
    compress_window: SizeOrZero = 0
    compress_rope: Rope = Rope()  # that of the layers with summaries
    compress_top_k: SizeOrZero = 0
    compress_index_heads: SizeOrZero = 0
    compress_index_dim: SizeOrZero = 0
    query_rank: SizeOrZero = 0
    rotated_dim: SizeOrZero = 0  # the last part of a head
    inner_norm_eps: float = 1e-6  # of the norms on the narrow queries and on the keys
    out_groups: SizeOrZero = 0  # each group of heads is projected to `out_rank` before the output
    out_rank: SizeOrZero = 0

    ARGS = {
        "compress_ratios": Derived(
            RATIOS, _read_ratios, lambda ratios, arch: {VARIANT: COMPRESSED, RATIOS: list(ratios)}, (VARIANT,)
        ),
        "kv_heads": Derived(
            "num_query_groups",
            lambda args, fields: 1,
            lambda count, arch: {"group_query_attention": False, "num_query_groups": count},
        ),
        "head_dim": Derived(
            "v_head_dim", Key("v_head_dim", 128).read, lambda size, arch: {"v_head_dim": size, "kv_channels": size}
        ),
        "qk_norm": Derived(
            "qk_layernorm", _read_qk_norm, lambda _, arch: {"qk_layernorm": True, SWITCH: True}, (SWITCH, PLAIN_QUERIES)
        ),
        "positions": Derived(
            "position_embedding_type",
            Key("position_embedding_type", "rope", choices=dict.fromkeys(("rope", "yarn", "none"), "rope")).read,
            lambda kind, arch: {"position_embedding_type": "rope"},
        ),
        "rope": Derived(
            "rotary_base",
            lambda args, fields: Rope(float(args.get("rotary_base") or 10_000)),
            lambda rope, arch: {"rotary_base": int(rope.theta), "use_rope_scaling": False},
        ),
        "compress_rope": Derived(THETA, _read_compress_rope, _write_compress_rope, tuple(YARN_ARGS.values())),
        "compress_window": Key("csa_window_size", 128),
        "compress_top_k": Key("dsa_indexer_topk", 0, null=0),
        "compress_index_heads": Key("dsa_indexer_n_heads", 0, null=0),
        "compress_index_dim": Key("dsa_indexer_head_dim", 0, null=0),
        "query_rank": Key("q_lora_rank"),
        "rotated_dim": Key("qk_pos_emb_head_dim", 64),
        "inner_norm_eps": Key("attention_latent_norm_epsilon", lambda fields: fields.norm_eps),
        "out_groups": Key("output_projection_groups", 8),
        "out_rank": Key("output_projection_lora_rank", 1024),
    }
    ONLY_ARGS = {"csa_dense_mode": False, "rotary_percent": 1}
    BY_LAUNCHER = {key: f"YaRN's {key}" for key in yarn.BETAS}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        if not self.compress_ratios:
            return False
        return (self.compress_ratios[layer] if layer < len(self.compress_ratios) else 0) == self.RATIO

    def like(self, arch: Architecture, layer: int) -> int:
        return layer

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        width, narrow = arch.heads * arch.head_dim, self.out_groups * self.out_rank
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        yield from linear("compressed.q_down", self.query_rank, arch.hidden)
        yield from arch.norm_parameters("compressed.q_norm", self.query_rank)
        yield from linear("compressed.q_up", width, self.query_rank)
        yield from linear("compressed.kv", arch.head_dim, arch.hidden)
        yield from arch.norm_parameters("compressed.kv_norm", arch.head_dim)
        if self.RATIO:
            yield from _compressor("compressor", self.RATIO, arch.head_dim, arch)
        yield Parameter("attention.sinks", (arch.heads,), precision="kept")
        yield from linear(GROUPED_OUT, narrow, width // (self.out_groups or 1))
        yield from linear("attention.out", arch.hidden, narrow, arch.out_bias)

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        idle = () if IndexedSummaryAttention.RATIO in self.compress_ratios else INDEX_SETTINGS
        return idle if any(self.compress_ratios) else (*idle, "compress_rope")

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not arch.streams:
            yield "compress_ratios", f"is for {COMPRESSED} attention, which is known only with hyper-connections"
        if not self.out_groups or arch.heads * arch.head_dim % self.out_groups:
            yield "out_groups", f"({self.out_groups}) does not divide the {arch.heads * arch.head_dim} units of heads"
        if self.rotated_dim % 2 or not 0 < self.rotated_dim <= arch.head_dim:
            yield "rotated_dim", f"({self.rotated_dim}) is no even part of a head of {arch.head_dim}"
        for field in "compress_window", "query_rank", "out_rank":
            if not getattr(self, field):
                yield field, "cannot be 0"

    def summary(self, arch: Architecture) -> str:
        layers = self.compress_ratios.count(self.RATIO)
        return f"{self.RATIO}:1 compression in {layers} layers" if self.RATIO else ""

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if layout.tp > 1:
            yield "Megatron cannot cut compressed attention. Give --tp 1, and spread the model with --ep and --pp."
        if self.rotated_dim == arch.head_dim:
            yield "Megatron needs a part of each head that is not rotated, and this model has none. --to hf keeps it."

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("input_layernorm", ("attention_norm",))
        yield Rule("self_attention.linear_o_group_proj", (GROUPED_OUT,), bare=True)
        yield Rule(f"{CORE}.attn_sink", ("attention.sinks",), bare=True)
        yield from _compressor_rules("compressor", f"{CORE}.compressor")
        yield Rule(f"{CORE}.indexer.linear_wq_b", ("indexer.q",))
        yield Rule(f"{CORE}.indexer.linear_weights_proj", ("indexer.weights",))
        yield from _compressor_rules("indexer", f"{CORE}.indexer.compressor")
        yield Rule("self_attention.linear_proj", ("attention.out",))
        for role in "q_down", "q_up", "kv":
            yield Rule(f"self_attention.linear_{role}_proj", (f"compressed.{role}",))
        for side in "kv", "q":
            yield Rule(f"self_attention.{side}_layernorm", (f"compressed.{side}_norm",))

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        """It is known only beside hyper-connections. Without them its variant stays pinned."""
        return args.get(VARIANT) == COMPRESSED and bool(args.get(CONNECTIONS))

    @classmethod
    def recounted(cls, args: Config, is_for_hybrid: bool) -> Args:
        """A hybrid's list has a 0 for each layer of experts, and covers the prediction layers."""
        if not is_for_hybrid:
            return {}
        ratios = [*args[RATIOS], *[0] * (args.get("mtp_num_layers") or 0)]
        return {RATIOS: [value for ratio in ratios for value in (ratio, 0)]}

    def launch_args(self, arch: Architecture, args: Args) -> Args:
        """Returns the args without which it fails, and those by which the source's run trained its indexers.

        It rejects a mask, even the causal one. Its default kernels need packages that Megatron does not bring.
        """
        kept = {key: args[key] for key in ("dsa_indexer_loss_coeff", "dsa_indexer_use_sparse_loss") if key in args}
        return kept | {"create_attention_mask_in_dataloader": False, KERNELS: args.get(KERNELS) or "none"}


class SummaryAttention(WindowAttention, frozen=True):
    """That of a layer which attends to every summary."""

    LETTER = "H"
    RATIO = 128


class IndexedSummaryAttention(WindowAttention, frozen=True):
    """That of a layer in which an indexer, with summaries of its own, chooses those to attend to."""

    LETTER = "C"
    RATIO = 4

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        yield from linear("indexer.q", self.compress_index_heads * self.compress_index_dim, self.query_rank)
        yield Parameter("indexer.weights", (self.compress_index_heads, arch.hidden), precision="kept_if_wider")
        yield from _compressor("indexer", self.RATIO, self.compress_index_dim, arch)
