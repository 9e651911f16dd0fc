"""Qwen3-VL: Qwen3 with a vision tower, whose deeper layers feed the first text layers too."""

from streamconv.blocks.vision_tower import DEEPSTACK
from streamconv.families.qwen3 import QWEN3
from streamconv.families.qwen_vision import BRIDGE_FIELDS, BRIDGE_TOKENS, with_vision
from streamconv.families.spellings import counts, rope
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key, Settings

TOKENS, MROPE_SECTION = (151655, 151656, 151652, 151653), (24, 20, 20)
TEXT: Settings = {**counts(max_positions=128000), "rope": rope(500_000), "windows": ()}
DEEPSTACK_LAYERS: Settings = {"deepstack_layers": Key(DEEPSTACK, (8, 16, 24))}
IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider",
    builder="",
    section_classes={"vision_config": "transformers.models.qwen3_vl.configuration_qwen3_vl.Qwen3VLVisionConfig"},
    fields=BRIDGE_FIELDS | {"deallocate_pipeline_outputs": True},
    from_config=BRIDGE_TOKENS,
)

QWEN3_VL = with_vision(QWEN3.variant(settings=TEXT), TOKENS, MROPE_SECTION).variant(
    model_type="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings=DEEPSTACK_LAYERS,
)
