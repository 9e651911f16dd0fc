"""The args that change what a model computes and that no setting holds, each with its harmless value."""

from typing import Any

# These change the arithmetic and no tensor, and no family has them: another Megatron checkpoint can keep them.
EXTRAS = {
    "rotary_percent": 1,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "apply_layernorm_1p": False,
    "apply_residual_connection_post_layernorm": False,
    "softmax_scale": None,
    "qk_l2_norm": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "glu_linear_offset": 0,
    "moe_apply_probs_on_input": False,
    "spec": None,
}
# These change the model in ways that no block knows, unless one has a setting of that name.
ONLY: dict[str, Any] = {
    **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "heterogeneous_layers_config_path")),
    **dict.fromkeys(("experimental_attention_variant", "wide_residual_num_streams", "moe_latent_size")),
    **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")),
    **dict.fromkeys(("attention_output_gate", "enable_mhc_connections", "moe_shortcut_connection"), False),
    **dict.fromkeys(("use_mup", "mtp_use_repeated_layer", "moe_num_hash_layers"), False),
    "softmax_type": "vanilla",
}
