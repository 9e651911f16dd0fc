"""The args that change what a model computes and that no setting holds, each with its harmless value."""

from typing import Any

# These change the arithmetic and no tensor, and no family has them: another Megatron checkpoint can keep them. Each has
# a flag. Those that matter to one block alone are in its `extras`.
EXTRAS = {
    "rotary_interleaved": False,
    "qk_l2_norm": False,
    "attn_logit_softcapping": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "spec": None,
}
# These are always refused, unless a block has a setting of that name.
ONLY: dict[str, Any] = {
    # Other kinds of model.
    **dict.fromkeys(("retro_add_retriever", "vision_pretraining"), False),
    "decoder_num_layers": None,
    # Layers of several kinds. A pattern that the blocks can spell is translated, and never gets here.
    **dict.fromkeys(("hybrid_override_pattern", "mtp_hybrid_override_pattern")),
    **dict.fromkeys(("hybrid_attention_ratio", "hybrid_mlp_ratio"), 0),
    **dict.fromkeys(("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json")),
    **dict.fromkeys(("is_hybrid_model", "heterogeneous_block_specs"), False),
    "hybrid_stack_spec": None,
    "per_block_parameters": [],
    # Attention, residual streams and experts that no block knows.
    **dict.fromkeys(("experimental_attention_variant", "linear_attention_type")),
    **dict.fromkeys(("wide_residual", "wide_residual_num_streams")),
    **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")),
    "enable_hyper_connections": False,
    **dict.fromkeys(("use_mup", "mtp_use_repeated_layer", "moe_shortcut_connection"), False),
    # Arithmetic that Megatron's parser has no flag for, so that a flags file could not keep it.
    **dict.fromkeys(("softmax_scale", "final_logit_softcapping")),
    **dict.fromkeys(("enable_gpt_oss", "export_qk_l2_norm", "export_moe_apply_probs_on_input"), False),
    # Gemma's. In a run that is not built with Megatron-Bridge's classes for it, other code must have read these.
    **dict.fromkeys(("scale_embeddings_by_hidden_size", "attention_k_eq_v", "num_kv_shared_layers"), False),
    **dict.fromkeys(("interleaved_attn_pattern", "sliding_window_rope_base", "full_attention_rope_base")),
    **dict.fromkeys(("full_attention_rope_partial_factor", "global_rotary_percent")),
    # Only the legacy model reads this, so another checkpoint would take the flag and compute something else.
    "apply_residual_connection_post_layernorm": False,
    # The model is built from that file, whatever the other args say.
    "yaml_cfg": None,
}
