"""Kimi K2.5: Kimi K2 with a vision tower.

Megatron-Bridge builds that tower from the model's remote code, so only the language model is converted. It becomes a
deepseek_v3, as in transformers, which has no kimi_k2.
"""

from streamconv.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from streamconv.families.sections import LANGUAGE_MODEL_FIRST, around

KIMI_K25 = around(KIMI_K2, tied=True).variant(
    model_type="kimi_k25",
    architecture="Kimi_K25ForConditionalGeneration",
    since=(0, 2),
    # Only the tower and its processor read these.
    inert=(
        *("vision_config", "projection_hidden_size", "projection_layer_norm_eps", "use_unified_vision_chunk"),
        *("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
        *("media_placeholder_token_id", "video_placeholder", "ignore_index"),
    ),
    base="language_model.model.",
    head="language_model.lm_head",
    # As it saves, transformers takes the language model's layers for the tower's blocks.
    renames={**LANGUAGE_MODEL_FIRST, "language_model.model.blocks.": "language_model.model.layers."},
    tower_globs=("*vision_tower.*", "*mm_projector.*"),
    text_form=DEEPSEEK_V3,
)
