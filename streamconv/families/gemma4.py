"""Gemma 4: its language model, with a vision tower and perhaps an audio tower."""

from msgspec.structs import replace

from streamconv.blocks import scaled_mlp, scaled_moe
from streamconv.blocks import vision_and_audio_towers as towers
from streamconv.families.gemma4_text import GEMMA4_TEXT, OF_DENSE, OF_EXPERTS, in_bridge
from streamconv.families.sections import around
from streamconv.model.architecture import Architecture
from streamconv.model.family import BridgeImport, Names

CONFIGS = "megatron.bridge.models.gemma_vl.gemma4_vl_config.Gemma4"
SECTIONS = {
    f"{part.lower()}_config": f"transformers.models.gemma4.configuration_gemma4.Gemma4{part}Config"
    for part in ("Text", "Vision", "Audio")
}


def _with_towers(facts: BridgeImport) -> BridgeImport:
    return replace(
        facts,
        section_classes=SECTIONS,
        inner_fields=(towers.VISION, "image_token_id"),
        from_config={key: key for key in ("bos_token_id", "eos_token_id", "vision_soft_tokens_per_image")},
    )


def _names(arch: Architecture) -> Names:
    return {module: f"model.{module}" for module in arch.block(towers.VisionAndAudioTowers).modules(arch)}


DENSE = in_bridge(f"{CONFIGS}DenseVL", scaled_mlp.BUILDERS[1], **OF_DENSE, scatter_embedding_sequence_parallel=True)
SPARSE = in_bridge(f"{CONFIGS}VL", scaled_moe.BUILDERS[1], **OF_EXPERTS)
GEMMA4 = around(GEMMA4_TEXT, tied=True).variant(
    model_type="gemma4",
    architecture="Gemma4ForConditionalGeneration",
    since=(0, 2),
    bridge=_with_towers(DENSE).or_with_experts(_with_towers(SPARSE)),
    settings=towers.SETTINGS,
    only=towers.ONLY,
    inert=(*towers.INERT, "boi_token_id", "eoi_token_id", "boa_token_id", "eoa_token_id", "eoa_token_index"),
    base="model.language_model.",
    tower=_names,
    tower_globs=("*vision*", "*audio*"),
    text_form=GEMMA4_TEXT,
)
