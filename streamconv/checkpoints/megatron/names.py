"""What Megatron calls each role, and how it fuses and cuts them. A layer's names are within that layer."""

from streamconv.checkpoints.megatron.layout import Layout
from streamconv.model.architecture import ATTENTION, Architecture, Role
from streamconv.model.rules import COLUMNS, ROWS, Rule, Slot

HEAD, LEGACY_TIED_HEAD = "output_layer.weight", "word_embeddings_for_head/weight"
LEGACY = "language_model/"
# A prediction layer's own transformer layer has the first name up to megatron-core 0.16 and in torch_dist.
PREDICTION_BODIES = ("transformer_layer", "mtp_model_layer")
EXPERTS = {
    "sequential": "mlp.experts.local_experts.{expert}.linear_fc#.{param}",
    "grouped": "mlp.experts.linear_fc#.{param}{expert}",
    "stacked": "mlp.experts.experts.linear_fc#.{param}{expert}",  # in torch_dist, where the number is left empty
}


def core_rules(arch: Architecture, layout: Layout) -> list[Rule]:
    is_te = layout.megatron_impl == "te"

    def norm(module: str, own_name: str, fused_into: str | None) -> Rule:
        """Transformer Engine makes a norm part of the linear that follows it."""
        return Rule(f"{fused_into}.layer_norm_{{param}}" if is_te and fused_into else own_name, (module,))

    def mlp(block: str, name: str, ranks: int) -> list[Rule]:
        """Each rank holds its share of the gate, then its share of the up projection."""
        fc1 = Rule(name.replace("#", "1"), (f"{block}.gate", f"{block}.up"), groups=ranks, split=ROWS)
        return [fc1, Rule(name.replace("#", "2"), (f"{block}.down",), split=COLUMNS)]

    down_split = None if is_te else ROWS
    return [
        Rule("embedding.word_embeddings", ("embedding",), split=ROWS),
        Rule("embedding.position_embeddings", ("positions",)),
        Rule("decoder.final_layernorm", ("final_norm",)),
        Rule("output_layer", ("head",), split=ROWS),
        norm("attention_norm", "input_layernorm", None if arch.kv_rank else "self_attention.linear_qkv"),
        # Each KV group stays together: its query heads, then its key, then its value.
        Rule("self_attention.linear_qkv", ATTENTION, groups=arch.kv_heads, split=ROWS),
        Rule("self_attention.q_layernorm", ("attention.q_norm",)),
        Rule("self_attention.k_layernorm", ("attention.k_norm",)),
        Rule("self_attention.linear_proj", ("attention.out",), split=COLUMNS),
        Rule("self_attention.linear_q_proj", ("latent.q",), split=ROWS),
        Rule("self_attention.linear_q_down_proj", ("latent.q_down",), split=down_split),
        Rule("self_attention.linear_q_up_proj", ("latent.q_up",), split=ROWS),
        Rule("self_attention.linear_kv_down_proj", ("latent.kv_down",), split=down_split),
        Rule("self_attention.linear_kv_up_proj", ("latent.kv_up",), split=ROWS),
        norm("latent.q_norm", "self_attention.q_layernorm", "self_attention.linear_q_up_proj"),
        norm("latent.kv_norm", "self_attention.kv_layernorm", "self_attention.linear_kv_up_proj"),
        norm("mlp_norm", "pre_mlp_layernorm", "mlp.linear_fc1"),
        *mlp("mlp", "mlp.linear_fc#", layout.tp),
        Rule("pre_mlp_layernorm", ("moe_norm",)),
        Rule("mlp.router", ("router",)),
        Rule("mlp.router.expert_bias", ("router_bias",), bare=True),
        *mlp("experts", EXPERTS[layout.experts], layout.etp),
        *mlp("shared", "mlp.shared_experts.linear_fc#", layout.tp),
        Rule("mlp.shared_experts.gate_weight", ("shared_gate",), bare=True),
        Rule("enorm", ("prediction.embedding_norm",)),
        Rule("hnorm", ("prediction.hidden_norm",)),
        Rule("eh_proj", ("prediction.join",), split=ROWS),
        Rule("final_layernorm", ("prediction.final_norm",)),
    ]


def legacy_rules(arch: Architecture, layout: Layout, version: float = 3.0) -> list[Rule]:
    """A slash is a level of nesting."""
    # A rank's rows are [3, head, dim] in version 0, [head, dim, 3] in 1.0, and [head, 3, dim] since.
    groups = layout.tp if version < 1 else arch.heads * arch.head_dim if version < 2 else arch.kv_heads
    return [
        Rule(LEGACY + "embedding/word_embeddings/{param}", ("embedding",), split=ROWS),
        Rule(LEGACY + "embedding/position_embeddings/{param}", ("position_padding", "positions")),
        Rule(LEGACY + "encoder/final_layernorm", ("final_norm",)),
        Rule(LEGACY + "output_layer/{param}", ("head",), split=ROWS),
        Rule("input_layernorm", ("attention_norm",)),
        Rule("self_attention.query_key_value", ATTENTION, groups=groups, split=ROWS),
        Rule("self_attention.dense", ("attention.out",), split=COLUMNS),
        Rule("post_attention_layernorm", ("mlp_norm",)),
        Rule("mlp.dense_h_to_4h", ("mlp.gate", "mlp.up"), groups=layout.tp, split=ROWS),
        Rule("mlp.dense_4h_to_h", ("mlp.down",), split=COLUMNS),
    ]


def prediction_prefixes(role: Role, arch: Architecture) -> list[str]:
    """Empty for a role that is no part of a prediction layer."""
    if role.layer is None or role.layer < arch.layers:
        return []
    prefix = f"mtp.layers.{role.layer - arch.layers}."
    return [prefix] if role.module.startswith("prediction.") else [f"{prefix}{body}." for body in PREDICTION_BODIES]


def extra_states(slot: Slot, name: str, is_te: bool) -> list[str]:
    """Linears have one, and so have Transformer Engine's norms and its attention. None stands for no FP8 state."""
    module, _, param = name.rpartition(".")
    is_linear = "linear_" in module or module.endswith("eh_proj")
    if slot.role.param != "weight" or not param.startswith("weight") or not (is_linear or (is_te and "norm" in module)):
        return []
    return [f"{module}._extra_state"]
