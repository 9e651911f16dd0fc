"""The vision tower of Qwen3-VL and Qwen3.5, whose features take the place of an image's tokens.

Positions then have three axes, and `mrope_section` shares the rope's frequencies out among them.
"""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from streamconv.model import config_keys
from streamconv.model.architecture import MOST_LAYERS, Architecture, Rope, SizeOrZero, layer_norm, linear
from streamconv.model.block import Args, Block, MegatronLayout, MegatronRule, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import COLUMNS, ROWS, Rule
from streamconv.model.settings import Config, Derived, Fields, Key, Settings, also_read_as

SECTION = "vision_config"
THETA = 10_000.0


def _read_theta(config: Config, fields: Fields) -> float:
    """The base of the tower's own rope, which Megatron-Bridge has fixed."""
    rope = config.get(f"{SECTION}.rope_parameters") or {}
    if rope.get("rope_theta", THETA) != THETA or rope.get("rope_type", "axial") not in ("axial", "default"):
        raise ValueError(f"{SECTION}.rope_parameters is {rope!r:.80}, which streamconv cannot carry")
    return THETA


# Megatron-Bridge keeps the config of transformers, so both spell these alike.
SIZES: Settings = {
    "vision_layers": also_read_as(f"{SECTION}.num_hidden_layers", Key(f"{SECTION}.depth", 27)),
    "vision_hidden": Key(f"{SECTION}.hidden_size", 1152),
    "vision_ffn": Key(f"{SECTION}.intermediate_size", 4304),
    "vision_heads": also_read_as(f"{SECTION}.num_attention_heads", Key(f"{SECTION}.num_heads", 16)),
    "vision_theta": Derived(f"{SECTION}.rope_parameters", _read_theta),
    "vision_channels": Key(f"{SECTION}.in_channels", 3),
    "vision_patch": Key(f"{SECTION}.patch_size", 16),
    "vision_frames": Key(f"{SECTION}.temporal_patch_size", 2),
    "vision_merge": Key(f"{SECTION}.spatial_merge_size", 2),
    "vision_positions": Key(f"{SECTION}.num_position_embeddings", 2304),
    "vision_out": Key(f"{SECTION}.out_hidden_size", 3584),
}
DEEPSTACK = f"{SECTION}.deepstack_visual_indexes"
TOKENS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
ONLY = {f"{SECTION}.hidden_act": "gelu_pytorch_tanh"}
# The modules of one of its layers in Megatron, their roles, and the axis that TP cuts. Each head's rows stay together.
LAYER = (
    ("self_attention.linear_proj", ("out",), COLUMNS),
    ("self_attention.linear_qkv.layer_norm_{param}", ("attention_norm",), None),
    ("self_attention.linear_qkv", ("q", "k", "v"), ROWS),
    ("mlp.linear_fc1.layer_norm_{param}", ("mlp_norm",), None),
    ("mlp.linear_fc1", ("up",), ROWS),
    ("mlp.linear_fc2", ("down",), COLUMNS),
)


def _read_rope(args: Config, fields: Fields) -> Rope:
    for key in "use_rope_scaling", "rotary_seq_len_interpolation_factor":
        if args.get(key):
            raise ValueError(f"{key} is set beside mrope, which streamconv cannot carry")
    return Rope(float(args.get("rotary_base") or 10_000), share=float(args.get("rotary_percent") or 1))


def _write_rope(rope: Rope, arch: Architecture) -> Args:
    return {"rotary_base": int(rope.theta), "rotary_percent": rope.share}


class VisionTower(Block, frozen=True):
    POSITION = Position.TOWER
    ONLY_IN_BRIDGE = "vision tower"

    vision_layers: Annotated[int, Meta(ge=0, le=MOST_LAYERS)] = 0  # 0 for a model without this block
    vision_hidden: SizeOrZero = 0
    vision_ffn: SizeOrZero = 0
    vision_heads: SizeOrZero = 0
    vision_theta: float = THETA
    vision_channels: SizeOrZero = 0
    vision_patch: SizeOrZero = 0
    vision_frames: SizeOrZero = 0
    vision_merge: SizeOrZero = 0
    vision_positions: SizeOrZero = 0
    vision_out: SizeOrZero = 0
    deepstack_layers: tuple[int, ...] = ()  # their features are merged too, and added in the first text layers
    mrope_section: tuple[int, ...] = ()
    image_token_id: SizeOrZero = 0
    video_token_id: SizeOrZero = 0
    vision_start_token_id: SizeOrZero = 0
    vision_end_token_id: SizeOrZero = 0

    ARGS = {
        **SIZES,
        **{token: Key(token) for token in TOKENS},
        "deepstack_layers": Key(DEEPSTACK, ()),
        "mrope_section": Key("mrope_section"),
        "positions": Key("position_embedding_type", choices={"mrope": "rope"}),
        "rope": Derived("rope setting", _read_rope, _write_rope, ("rotary_base", "rotary_percent")),
    }
    ONLY_ARGS = {**ONLY, "use_hf_vision_model": False, "add_encoder": True, "add_decoder": True}
    INERT_ARGS = (
        *(f"{SECTION}.{key}" for key in (*config_keys.INERT, "_target_")),
        # Bridge has copies of some sizes here, and builds the tower from those in the section.
        *("patch_size", "temporal_patch_size", "spatial_merge_size", "in_channels", "num_position_embeddings"),
        *("out_hidden_size", "deepstack_visual_indexes", "hf_text_config", "language_max_sequence_length"),
        *("freeze_language_model", "freeze_vision_model", "freeze_vision_projection", "bos_token_id", "eos_token_id"),
        *("vision_cuda_graph_impl", "vision_cuda_graph_scope", "max_vision_cuda_graph_seq_length", "dist_train"),
        *(f"vision_recompute_{part}" for part in ("granularity", "method", "modules", "num_layers")),
        *(
            "vision_dp_when_cp",
            "apply_rotary_pos_emb_in_fp32",
            "decoder_sparse_step",
            "head_dim",
            "pretrained_model_name",
        ),
    )

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.vision_layers)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return isinstance(args.get(SECTION), dict) and args.get("position_embedding_type") == "mrope"

    @property
    def mergers(self) -> list[str]:
        return [*(f"vision.deepstack.{n}" for n in range(len(self.deepstack_layers))), "vision.merger"]

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        width, merged = self.vision_hidden, self.vision_hidden * self.vision_merge**2
        patch = self.vision_channels, self.vision_frames, self.vision_patch, self.vision_patch
        yield Parameter("vision.patches", (width, *patch))
        yield Parameter("vision.patches", (width,), "bias")
        yield Parameter("vision.positions", (self.vision_positions, width))
        for layer in (f"vision.{n}" for n in range(self.vision_layers)):
            yield from layer_norm(f"{layer}.attention_norm", width)
            for module in "q", "k", "v", "out":
                yield from linear(f"{layer}.{module}", width, width, bias=True)
            yield from layer_norm(f"{layer}.mlp_norm", width)
            yield from linear(f"{layer}.up", self.vision_ffn, width, bias=True)
            yield from linear(f"{layer}.down", width, self.vision_ffn, bias=True)
        for merger in self.mergers:  # the last has its norm before it joins the patches, and the others after
            yield from layer_norm(f"{merger}.norm", width if merger == "vision.merger" else merged)
            yield from linear(f"{merger}.up", merged, merged, bias=True)
            yield from linear(f"{merger}.down", self.vision_out, merged, bias=True)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if not self.vision_heads or self.vision_hidden % self.vision_heads:
            yield "vision_heads", f"({self.vision_heads}) does not divide the tower's width, {self.vision_hidden}"

    def summary(self, arch: Architecture) -> str:
        return f"a vision tower of {self.vision_layers} layers"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"heads of the vision tower": self.vision_heads, "MLP units of the vision tower": self.vision_ffn}

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if layout.stage_layers and layout.stage_layers[0] < (count := len(self.deepstack_layers)):
            yield f"The tower feeds {count} layers, all on the first stage. Give --first-stage-layers {count}."

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("vision_model.patch_embed.proj", ("vision.patches",))
        yield Rule("vision_model.pos_embed", ("vision.positions",))
        for n in range(self.vision_layers):
            within, at = f"vision_model.decoder.layers.{n}", (n, self.vision_layers)
            for name, modules, split in LAYER:
                roles = tuple(f"vision.{n}.{module}" for module in modules)
                yield MegatronRule(
                    f"{within}.{name}", roles, self.vision_heads if len(roles) > 1 else 1, split, stacked_at=at
                )
        for n, merger in enumerate(self.mergers):
            is_deep = n < len(self.deepstack_layers)
            within = f"vision_model.decoder.deepstack_merger_list.{n}" if is_deep else "vision_model.merger"
            place = (n, len(self.deepstack_layers)) if is_deep else None
            for name, module, split in (
                ("patch_norm", "norm", None),
                ("linear_fc1", "up", ROWS),
                ("linear_fc2", "down", COLUMNS),
            ):
                yield MegatronRule(f"{within}.{name}", (f"{merger}.{module}",), split=split, stacked_at=place)

    def bridge_fields(self, arch: Architecture) -> Args:
        return {"spatial_merge_size": self.vision_merge}
