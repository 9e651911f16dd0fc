"""Qwen2-MoE: Qwen2 with experts, and a shared expert behind a sigmoid gate."""

from streamconv.families.qwen2 import QWEN2
from streamconv.families.spellings import FUSED_EXPERTS, kv_heads, swiglu, windows
from streamconv.model.settings import Derived, Key

SPARSE_LAYERS = Derived(
    "mlp_only_layers",
    lambda config, fields: tuple(
        n
        for n in range(fields.layers)
        if n not in (config.get("mlp_only_layers") or ()) and (n + 1) % config.get("decoder_sparse_step", 1) == 0
    ),
    lambda sparse, arch: {"mlp_only_layers": [n for n in range(arch.layers) if n not in sparse]},
    keys=("decoder_sparse_step",),
)

QWEN2_MOE = QWEN2.variant(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    since=(0, 1),
    settings={
        "layers": Key("num_hidden_layers", 24),
        "hidden": Key("hidden_size", 2048),
        "heads": Key("num_attention_heads", 16),
        "kv_heads": kv_heads(16),
        "ffn": Key("intermediate_size", 5632),
        "qkv_bias": Key("qkv_bias", True),
        "windows": windows(4096, "use_sliding_window", lambda c, n: n % 2 == 0 and n < c.get("max_window_layers", 28)),
        "experts": Key("num_experts", 60),
        "expert_layers": SPARSE_LAYERS,
        "expert_ffn": Key("moe_intermediate_size", 1408),
        "top_k": Key("num_experts_per_tok", 4),
        "normalise_top_k": Key("norm_topk_prob", False),
        "shared_ffn": Key("shared_expert_intermediate_size", 5632),
        "shared_gate": True,
        "balance_loss": Key("router_aux_loss_coef", 0.001),
    },
    layer={
        "router": "mlp.gate",
        **swiglu("experts", "mlp.experts.{expert}"),
        **swiglu("shared", "mlp.shared_expert"),
        "shared_gate": "mlp.shared_expert_gate",
    },
    other_layer=(FUSED_EXPERTS,),
)
