"""Qwen3-VL-MoE: Qwen3-VL with experts in every layer. The released files have them fused and transposed."""

from msgspec.structs import replace

from streamconv.families import qwen3_vl
from streamconv.families.qwen3_moe import QWEN3_MOE
from streamconv.families.qwen_vision import with_vision
from streamconv.families.spellings import EVERY_LAYER, counts, kv_heads
from streamconv.model.rules import Rule
from streamconv.model.settings import Key

GATE_UP, DOWN = ("experts.gate", "experts.up"), "experts.down"
_TEXT = QWEN3_MOE.variant(
    settings={
        **qwen3_vl.TEXT,
        **counts(heads=16, ffn=5632, expert_ffn=1408, top_k=4),
        "kv_heads": kv_heads(16),
        "experts": Key("num_experts", 60, aliases=("num_local_experts",)),
        "expert_layers": EVERY_LAYER,
        "normalise_top_k": True,
    },
    only={"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True},  # Megatron-Bridge builds no other
    inert=("sliding_window",),
    layer={GATE_UP: Rule("mlp.experts.gate_up_proj", bare=True), DOWN: Rule("mlp.experts.down_proj", bare=True)},
    other_layer=(
        {GATE_UP: Rule("mlp.experts.gate_up_proj", transposed=True, bare=True)},
        {DOWN: Rule("mlp.experts.down_proj", transposed=True, bare=True)},
    ),
)
IN_BRIDGE = replace(
    qwen3_vl.IN_BRIDGE,
    config_class="megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider",
    section_classes={
        "vision_config": "transformers.models.qwen3_vl_moe.configuration_qwen3_vl_moe.Qwen3VLMoeVisionConfig"
    },
    from_config={**qwen3_vl.IN_BRIDGE.from_config, "head_dim": "text_config.head_dim"},
).having(masked_softmax_fusion=False)

QWEN3_VL_MOE = with_vision(_TEXT, qwen3_vl.TOKENS, qwen3_vl.MROPE_SECTION).variant(
    model_type="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings=qwen3_vl.DEEPSTACK_LAYERS,
)
