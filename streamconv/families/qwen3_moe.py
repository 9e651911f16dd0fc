"""Qwen3-MoE: Qwen3 with the experts of Qwen2-MoE, and no shared one."""

from streamconv.families.qwen2_moe import SPARSE_LAYERS
from streamconv.families.qwen3 import QWEN3
from streamconv.families.spellings import FUSED_EXPERTS, kv_heads, swiglu, width_per_head, windows
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key

QWEN3_MOE = QWEN3.variant(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    since=(0, 1),
    bridge=BridgeImport(fields={"autocast_dtype": "bfloat16", "moe_aux_loss_coeff": 1e-3}),
    settings={
        "layers": Key("num_hidden_layers", 24),
        "hidden": Key("hidden_size", 2048),
        "kv_heads": kv_heads(4),
        "head_dim": Key("head_dim", width_per_head),
        "ffn": Key("intermediate_size", 6144),
        "windows": windows(4096, "use_sliding_window"),
        "experts": Key("num_experts", 128, aliases=("num_local_experts",)),
        "expert_layers": SPARSE_LAYERS,
        "expert_ffn": Key("moe_intermediate_size", 768),
        "top_k": Key("num_experts_per_tok", 8),
        "normalise_top_k": Key("norm_topk_prob", False),
        "balance_loss": Key("router_aux_loss_coef", 0.001),
    },
    inert=("max_window_layers",),
    layer={"router": "mlp.gate", **swiglu("experts", "mlp.experts.{expert}")},
    other_layer=(FUSED_EXPERTS,),
)
