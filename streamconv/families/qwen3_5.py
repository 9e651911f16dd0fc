"""Qwen3.5, dense and with experts: its text models, with a vision tower."""

from streamconv.blocks.vision_tower import DEEPSTACK
from streamconv.families.qwen3_5_moe_text import QWEN3_5_MOE_TEXT
from streamconv.families.qwen3_5_text import QWEN3_5_TEXT
from streamconv.families.qwen3_next import BRIDGE_ROUTER
from streamconv.families.qwen_vision import BRIDGE_FIELDS, BRIDGE_TOKENS, with_vision
from streamconv.model.family import BridgeImport, Family

BRIDGE_MODULE = "megatron.bridge.models.qwen_vl"


def _with_tower(text: Family, model_type: str, stem: str, prediction: str) -> Family:
    in_bridge = BridgeImport(
        config_class=f"{BRIDGE_MODULE}.qwen35_vl_config.Qwen35VLModelConfig",
        builder=f"{BRIDGE_MODULE}.qwen35_vl_builder.Qwen35VLModelBuilder",
        transformer_class=f"{BRIDGE_MODULE}.qwen35_vl_config.Qwen35VLTransformerConfig",
        section_classes={
            "vision_config": f"transformers.models.{model_type}.configuration_{model_type}.{stem}VisionConfig"
        },
        fields=BRIDGE_FIELDS | BRIDGE_ROUTER,
        from_config=BRIDGE_TOKENS,
        layer_keys="hybrid",
    ).having(
        hetereogenous_dist_checkpoint=True,
        hybrid_stack_spec=f"{BRIDGE_MODULE}.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec",
        mtp_hybrid_override_pattern=prediction,
    )
    return with_vision(text, (248056, 248057, 248053, 248054), (11, 11, 10)).variant(
        model_type=model_type,
        architecture=f"{stem}ForConditionalGeneration",
        since=(0, 2),
        bridge=in_bridge,
        only={DEEPSTACK: []},
        text_form=text,
    )


QWEN3_5 = _with_tower(QWEN3_5_TEXT, "qwen3_5", "Qwen3_5", "*-")
QWEN3_5_MOE = _with_tower(QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5Moe", "*E")
