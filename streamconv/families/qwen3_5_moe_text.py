"""Qwen3.5-MoE without its vision tower: Qwen3-Next whose DeltaNet has a projection for each part."""

from streamconv.families.qwen3_next import BRIDGE_ATTENTION, BRIDGE_ROUTER, QWEN3_NEXT
from streamconv.families.spellings import EVERY_LAYER, counts
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key

BRIDGE_MODULE = "megatron.bridge.models.qwen.modeling_qwen35"
IN_BRIDGE = BridgeImport(
    config_class=f"{BRIDGE_MODULE}.model_config.Qwen35HybridModelConfig",
    builder=f"{BRIDGE_MODULE}.model_config.Qwen35HybridModelBuilder",
    fields=BRIDGE_ATTENTION | BRIDGE_ROUTER,
    layer_keys="hybrid",
).having(hybrid_stack_spec=f"{BRIDGE_MODULE}.hybrid.qwen35_hybrid_stack_spec", mtp_hybrid_override_pattern="*E")

QWEN3_5_MOE_TEXT = QWEN3_NEXT.variant(
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    classifiers={},
    settings={
        **counts(layers=40, vocab=248320, top_k=8),
        "experts": Key("num_experts", 256),
        "expert_layers": EVERY_LAYER,
        "normalise_top_k": True,
    },
    other_bases=("model.language_model.",),
    only={"mlp_only_layers": []},
    layer={
        ("delta.q", "delta.k", "delta.v"): "linear_attn.in_proj_qkv",
        "delta.z": "linear_attn.in_proj_z",
        "delta.beta": "linear_attn.in_proj_b",
        "delta.alpha": "linear_attn.in_proj_a",
    },
)
