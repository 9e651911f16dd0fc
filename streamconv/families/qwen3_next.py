"""Qwen3-Next: Qwen2-MoE with DeltaNet in most layers, gated attention in the rest, and norms whose gain is 1 + w."""

from streamconv.families.qwen2_moe import QWEN2_MOE
from streamconv.families.spellings import counts, marked_layers, rope
from streamconv.model.family import BridgeImport
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Key

INTERVAL = "full_attention_interval"
BRIDGE_ATTENTION = {"autocast_dtype": "bfloat16", "hetereogenous_dist_checkpoint": True}
BRIDGE_ROUTER = {
    "moe_aux_loss_coeff": 1e-3,
    "moe_router_dtype": "fp32",
    "moe_router_load_balancing_type": "global_aux_loss",
}


def _is_linear(config: Config, layer: int) -> bool:
    return bool((layer + 1) % config.get(INTERVAL, 4))


QWEN3_NEXT = QWEN2_MOE.variant(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    since=(0, 2),
    bridge=BridgeImport(fields=BRIDGE_ATTENTION | BRIDGE_ROUTER, layer_keys="separate"),
    settings={
        **counts(layers=48, kv_heads=2, head_dim=256, expert_ffn=512, top_k=10),
        **dict.fromkeys(("norm_plus_one", "qk_norm", "attention_gate"), True),
        **dict.fromkeys(("qkv_bias", "out_bias"), Key("attention_bias", False)),
        "activation": Key("hidden_act", "silu", choices={"silu": "silu", "swish": "silu"}),  # DeltaNet's gate is SiLU
        "rope": rope(10_000, share=0.25),
        "windows": (),
        "delta_layers": marked_layers("layer_types", "linear_attention", "full_attention", _is_linear, INTERVAL),
        "delta_key_heads": Key("linear_num_key_heads", 16),
        "delta_key_dim": Key("linear_key_head_dim", 128),
        "delta_value_heads": Key("linear_num_value_heads", 32),
        "delta_value_dim": Key("linear_value_head_dim", 128),
        "delta_taps": Key("linear_conv_kernel_dim", 4),
        "experts": Key("num_experts", 512),
        "normalise_top_k": Key("norm_topk_prob", True),
        "shared_ffn": Key("shared_expert_intermediate_size", 512),
        "prediction_layers": Key("mtp_num_hidden_layers", 1, choices={0: 0, 1: 1}),  # the names have room for one
    },
    only={"use_sliding_window": False, "attn_output_gate": True, "mtp_use_dedicated_embeddings": False},
    noted={"mamba_ssm_dtype": "float32"},
    layer={
        ("attention.q", "attention.gate"): Rule("self_attn.q_proj", groups="heads"),
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        ("delta.q", "delta.k", "delta.v", "delta.z"): Rule("linear_attn.in_proj_qkvz", groups="delta_key_heads"),
        ("delta.beta", "delta.alpha"): Rule("linear_attn.in_proj_ba", groups="delta_key_heads"),
        ("delta.conv_q", "delta.conv_k", "delta.conv_v"): "linear_attn.conv1d",
        "delta.dt_bias": Rule("linear_attn.dt_bias", bare=True),
        "delta.a_log": Rule("linear_attn.A_log", bare=True),
        "delta.norm": "linear_attn.norm",
        "delta.out": "linear_attn.out_proj",
        "prediction.embedding_norm": "pre_fc_norm_embedding",
        "prediction.hidden_norm": "pre_fc_norm_hidden",
        "prediction.join": "fc",
        "prediction.final_norm": "norm",
    },
    prediction_prefix=lambda depth, module: "mtp." if module.startswith("prediction.") else f"mtp.layers.{depth}.",
)
