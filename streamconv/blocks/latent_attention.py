"""Multi-head latent attention: keys and values, and perhaps queries, come from a narrow projection of their own.

`head_dim` is the part of a query or key that is not rotated.
"""

from collections.abc import Iterator

from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope, SizeOrZero, linear
from streamconv.model.block import VARIANT, Args, Block, MegatronLayout, Position, fused_norm
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Config, Derived, Fields, Key

SWITCH = "multi_latent_attention"
COMPRESSED = "dsv4_hybrid"  # this variant of attention needs the switch too, and is another block
PLAIN_QUERIES = "streamconv_plain_queries"
YARN_ARGS = yarn.MEGATRON_ARGS | {name: name for name in (yarn.ORIGINAL_LENGTH, *yarn.BETAS)}
ROPE_ARGS = ("rotary_base", "rotary_percent", "rope_type", *YARN_ARGS.values())
# The latent norms of transformers, and of DeepSeek's and Kimi's remote code, have this whatever the config says.
EPSILON_OF_TRANSFORMERS = 1e-6


def _write_qk_norm(is_on: bool, arch: Architecture) -> Args:
    """Returns the args that switch on QK norms and latent attention.

    The KV norm needs this flag. Without a query LoRA, megatron-core 0.21 then adds a norm for queries.
    """
    latent = arch.block(LatentAttention)
    args = {"qk_layernorm": is_on or bool(latent.kv_rank), SWITCH: bool(latent.kv_rank)}
    return args | {PLAIN_QUERIES: True} if latent.kv_rank and not latent.q_rank else args


def _with_old_yarn_values(args: Config) -> Config:
    """The args, with the values that YaRN took in the releases of Megatron-LM that had no flags for them.

    Those before 0.14 have use_legacy_models and no rope_type. They scale from max_position_embeddings, and 0.10 has
    DeepSeek-V2's mscale.
    """
    if "use_legacy_models" not in args or "rope_type" in args:
        return args
    fixed = {yarn.ORIGINAL_LENGTH: args.get("max_position_embeddings"), "mscale": 0.707, "mscale_all_dim": 0.707}
    return fixed | {key: args[key] for key in YARN_ARGS.values() if args.get(key) is not None}


def _read_rope(args: Config, fields: Fields) -> Rope:
    theta = float(args.get("rotary_base") or 10_000)
    factor = args.get("rotary_scaling_factor") or 1
    if factor != 1 and args.get("rope_type") in (None, "yarn"):
        return yarn.from_args(_with_old_yarn_values(args), YARN_ARGS, theta)
    if factor > 1 and args.get("mscale_all_dim"):
        raise ValueError("mscale_all_dim scales the attention of a plain rope_type, which streamconv cannot carry")
    return Rope(theta, share=float(args.get("rotary_percent") or 1))


def _write_rope(rope: Rope, arch: Architecture) -> Args:
    args: Args = {"rotary_base": int(rope.theta), "use_rope_scaling": False}
    args |= {
        "rope_type": "yarn" if rope.kind == "yarn" else "rope",
        "rotary_scaling_factor": 1.0,
        "mscale_all_dim": 0.0,
    }
    args |= {} if rope.share == 1 else {"rotary_percent": rope.share}
    return args | yarn.to_args(rope, YARN_ARGS) if rope.kind == "yarn" else args


class LatentAttention(Block, frozen=True):
    POSITION = Position.ATTENTION
    LETTER = "+"

    kv_rank: SizeOrZero = 0  # 0 for a model without this block
    q_rank: SizeOrZero = 0  # 0 for queries that come straight from the hidden state
    rope_dim: SizeOrZero = 0
    value_dim: SizeOrZero = 0

    ARGS = {
        "kv_heads": Derived(
            "num_query_groups",
            lambda args, fields: fields.heads,
            lambda count, arch: {"group_query_attention": False, "num_query_groups": count},
        ),
        "head_dim": Key("qk_head_dim", 128),
        "positions": Derived(
            "position_embedding_type",
            lambda args, fields: "rope",
            lambda kind, arch: {"position_embedding_type": "rope"},
        ),
        "rope": Derived("rope setting", _read_rope, _write_rope, ROPE_ARGS),
        "kv_rank": Key("kv_lora_rank", 32, null=0),
        "q_rank": Key("q_lora_rank", 0, null=0),
        "rope_dim": Key("qk_pos_emb_head_dim", 64, null=0),
        "value_dim": Key("v_head_dim", 128, null=0),
    }
    ARGS_OF_ANY_MODEL = {
        "qk_norm": Derived(
            "qk_layernorm",
            lambda args, fields: bool(args.get("qk_layernorm")) and not fields.kv_rank,
            _write_qk_norm,
            keys=(SWITCH, PLAIN_QUERIES),
        )
    }
    INERT_ARGS = ("attention_latent_norm_epsilon",)  # only the dsv4_hybrid variant of attention reads it
    BY_LAUNCHER = {PLAIN_QUERIES: "latent attention without a query norm"} | {
        key: f"YaRN's {key}" for key in yarn.BETAS
    }
    HAS_TE_KEYS_WHEN_LOCAL = False

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.kv_rank)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from arch.norm_parameters("attention_norm", arch.hidden)
        queries = arch.heads * (arch.head_dim + self.rope_dim)
        if self.q_rank:
            yield from linear("latent.q_down", self.q_rank, arch.hidden)
            yield from arch.norm_parameters("latent.q_norm", self.q_rank)
            yield from linear("latent.q_up", queries, self.q_rank)
        else:
            yield from linear("latent.q", queries, arch.hidden)
        yield from linear("latent.kv_down", self.kv_rank + self.rope_dim, arch.hidden)
        yield from arch.norm_parameters("latent.kv_norm", self.kv_rank)
        yield from linear("latent.kv_up", arch.heads * (arch.head_dim + self.value_dim), self.kv_rank)
        yield from linear("attention.out", arch.hidden, arch.heads * self.value_dim, arch.out_bias)

    def summary(self, arch: Architecture) -> str:
        return "latent attention"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        sizes = {"attention heads": arch.heads}
        if not layout.is_te:
            sizes |= {"latent query rows": self.q_rank, "latent key rows": self.kv_rank + self.rope_dim}
        return sizes

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("input_layernorm", ("attention_norm",))
        yield Rule("self_attention.linear_proj", ("attention.out",), split=COLUMNS)
        yield Rule("self_attention.linear_q_proj", ("latent.q",), split=ROWS)
        down_split = None if layout.is_te else ROWS  # Transformer Engine keeps the narrow projections whole
        for side in "q", "kv":
            yield Rule(f"self_attention.linear_{side}_down_proj", (f"latent.{side}_down",), split=down_split)
            if layout.is_te:
                yield fused_norm(f"self_attention.linear_{side}_up_proj", f"latent.{side}_norm")
            yield Rule(f"self_attention.linear_{side}_up_proj", (f"latent.{side}_up",), split=ROWS)
        if not layout.is_te:
            yield Rule("self_attention.q_layernorm", ("latent.q_norm",))
            yield Rule("self_attention.kv_layernorm", ("latent.kv_norm",))

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return bool(args.get(SWITCH)) and args.get(VARIANT) != COMPRESSED

    def bridge_fields(self, arch: Architecture) -> Args:
        """Bridge spells the plain rope as YaRN at factor 1."""
        return {} if arch.rope.kind == "yarn" else {"rope_type": "yarn", "mscale_all_dim": 1.0}

    def launch_args(self, arch: Architecture, args: Args) -> Args:
        """Returns the args without which Megatron rejects the model.

        Its fused rope for this block is YaRN's alone. Its parser wants a head size if it cannot derive one, though
        this block does not read it.
        """
        needed: Args = {"apply_rope_fusion": arch.rope.kind == "yarn"}
        return needed | {"kv_channels": self.value_dim} if arch.hidden % arch.heads else needed

    def megatron_notes(self, arch: Architecture) -> Iterator[str]:
        if arch.norm_eps != EPSILON_OF_TRANSFORMERS:
            yield (
                f"Megatron's latent norms use the epsilon {arch.norm_eps:g}; "
                f"those of transformers use {EPSILON_OF_TRANSFORMERS:g}. "
                "Neither has a setting for it, so their logits differ slightly."
            )

    def export_notes(self, arch: Architecture, args: Args) -> Iterator[str]:
        return self.megatron_notes(arch)
