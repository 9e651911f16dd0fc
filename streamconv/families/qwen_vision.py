"""What Qwen's multimodal families add to a language model: a vision tower, and a rope with three axes."""

from typing import Any

from msgspec.structs import replace

from streamconv.blocks import vision_tower
from streamconv.blocks.vision_tower import VisionTower
from streamconv.families.sections import around, in_section
from streamconv.model import config_keys
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.family import Family, Names
from streamconv.model.settings import Config, Derived, Fields, Key

BRIDGE_FIELDS = {"attention_softmax_in_fp32": True, "bias_activation_fusion": True}
BRIDGE_TOKENS = {"bos_token_id": "text_config.bos_token_id", "eos_token_id": "text_config.eos_token_id"}
LAYER = {
    ("attention_norm",): "norm1",
    ("q", "k", "v"): "attn.qkv",
    ("out",): "attn.proj",
    ("mlp_norm",): "norm2",
    ("up",): "mlp.linear_fc1",
    ("down",): "mlp.linear_fc2",
}
MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}


def with_vision(text: Family, tokens: tuple[int, ...], mrope_section: tuple[int, ...]) -> Family:
    """The parent of a multimodal family. The other arguments are its defaults, the tokens in the block's order."""
    rope = text.settings["rope"]
    assert isinstance(rope, Derived)

    def read_section(config: Config, fields: Fields) -> object:
        parts = [config.get(key) or {} for key in ("rope_scaling", "rope_parameters")]
        return next((part["mrope_section"] for part in parts if "mrope_section" in part), mrope_section)

    def write_rope(value: Rope, arch: Any) -> dict[str, Any]:
        keys = rope.write(value, arch)
        axes = {"mrope_section": list(arch.mrope_section), "mrope_interleaved": True}
        return keys | {"rope_scaling": (keys["rope_scaling"] or {"rope_type": "default"}) | axes}

    return around(text).variant(
        settings={
            **vision_tower.SIZES,
            **{name: Key(name, token) for name, token in zip(vision_tower.TOKENS, tokens, strict=True)},
            "rope": in_section(replace(rope, write=write_rope)),
            "mrope_section": in_section(Derived("rope_scaling", read_section)),
        },
        only=vision_tower.ONLY,
        inert=tuple(f"{vision_tower.SECTION}.{key}" for key in config_keys.INERT),
        base="model.language_model.",
        tower=_names,
        tower_globs=("*visual.*",),
    )


def _names(arch: Architecture) -> Names:
    tower = arch.block(VisionTower)
    names: dict[str | tuple[str, ...], str] = {"vision.patches": "patch_embed.proj", "vision.positions": "pos_embed"}
    for n in range(tower.vision_layers):
        names |= {tuple(f"vision.{n}.{role}" for role in roles): f"blocks.{n}.{name}" for roles, name in LAYER.items()}
    for merger in tower.mergers:
        stored = merger.removeprefix("vision.").replace("deepstack", "deepstack_merger_list")
        names |= {f"{merger}.{role}": f"{stored}.{name}" for role, name in MERGER.items()}
    return {roles: f"model.visual.{name}" for roles, name in names.items()}
