"""Gemma 3: its language model, with a SigLIP tower."""

from streamconv.blocks.native_tower import inert_in, section
from streamconv.blocks.post_norm_layer import PROVIDERS
from streamconv.blocks.siglip_tower import NORM, PROJECTION, PROJECTOR, VISION, Siglip, SiglipTower
from streamconv.families.gemma3_text import GEMMA3_TEXT
from streamconv.families.sections import LANGUAGE_MODEL_FIRST, around
from streamconv.model.architecture import Architecture
from streamconv.model.family import BridgeImport, Names
from streamconv.model.rules import Rule
from streamconv.model.settings import Key, also_read_as

TOWER = "vision_tower.vision_model."  # as released. transformers 5 reads that, and has other names of its own


def _names(arch: Architecture) -> Names:
    return {
        **{module: module.replace("vision_tower.", TOWER) for module in arch.block(SiglipTower).modules(arch)},
        NORM: "multi_modal_projector.mm_soft_emb_norm",
        PROJECTION: Rule("multi_modal_projector.mm_input_projection_weight", transposed=True, bare=True),
    }


IN_BRIDGE = BridgeImport(
    config_class=PROVIDERS[1],
    builder="",
    section_classes={
        VISION: "transformers.models.siglip.configuration_siglip.SiglipVisionConfig",
        PROJECTOR: "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
    },
    from_config={"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id"},
).having(autocast_dtype="bfloat16", deallocate_pipeline_outputs=True, make_vocab_size_divisible_by=128, bos_token_id=0)
GEMMA3 = around(GEMMA3_TEXT, tied=True).variant(
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        "siglip": section(VISION, Siglip),
        "siglip_head": Key(f"{VISION}.vision_use_head", True),
        "siglip_tokens": Key("mm_tokens_per_image", 256),
        "siglip_token_id": also_read_as("image_token_id", Key("image_token_index", 262144)),
    },
    only={f"{VISION}.model_type": "siglip_vision_model"},
    inert=(*inert_in(VISION), *(f"{end}_token_{word}" for end in ("boi", "eoi") for word in ("index", "id"))),
    base="language_model.model.",
    head="language_model.lm_head",
    renames={
        **LANGUAGE_MODEL_FIRST,
        **dict.fromkeys((TOWER, f"model.{TOWER}", "vision_tower.", "model.vision_tower."), TOWER),
        "model.multi_modal_projector.": "multi_modal_projector.",
    },
    tower=_names,
    tower_globs=("*vision_tower.*", "*multi_modal_projector.*"),
    text_form=GEMMA3_TEXT,
)
