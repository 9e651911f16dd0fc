"""Gemma 4's towers: one for images, and in the small models one for sound, each projected to the text's width."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from streamconv.blocks import scaled_mlp, scaled_moe
from streamconv.blocks.native_tower import NativeTower, inert_in, section
from streamconv.model.architecture import MOST_LAYERS, Architecture, Size, SizeOrZero, linear
from streamconv.model.block import MegatronLayout
from streamconv.model.roles import Parameter
from streamconv.model.settings import Config, Derived, Fields, Key, Settings

VISION, AUDIO = "vision_config", "audio_config"
BOTH_WAYS = "text_config.use_bidirectional_attention"
Layers = Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
CLIPS = ("input_min", "input_max", "output_min", "output_max")


class VisionRope(Struct, frozen=True):
    rope_theta: float = 100.0


class Vision(Struct, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    rope_parameters: VisionRope = VisionRope()
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class Audio(Struct, frozen=True):
    hidden_size: Size = 1024
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 8
    hidden_act: str = "silu"
    subsampling_conv_channels: tuple[Size, Size] = (128, 32)
    conv_kernel_size: Size = 5
    residual_weight: float = 0.5
    attention_chunk_size: Size = 12
    attention_context_left: SizeOrZero = 13
    attention_context_right: SizeOrZero = 0
    attention_logit_cap: float = 50.0
    attention_invalid_logits_value: float = -1e9
    use_clipped_linears: bool = True
    rms_norm_eps: float = 1e-6
    gradient_clipping: float = 1e10
    output_proj_dims: Size = 1536


def _read_both_ways(config: Config, fields: Fields) -> bool:
    if config.get(BOTH_WAYS) not in (None, "vision"):
        raise ValueError(f"{BOTH_WAYS} is {config[BOTH_WAYS]!r:.40}, which streamconv cannot carry")
    return config.get(BOTH_WAYS) == "vision"


def _read_rope_kind(config: Config, fields: Fields) -> str:
    rope = config.get(f"{VISION}.rope_parameters") or {}
    if rope.get("rope_type", "axial") not in ("axial", "default"):
        raise ValueError(f"{VISION}.rope_parameters is {rope!r:.80}, which streamconv cannot carry")
    return "axial"


# Megatron-Bridge keeps the configs of transformers, so both spell these alike.
SETTINGS: Settings = {
    "image_tower": section(VISION, Vision, is_optional=True),
    "image_rope_kind": Derived(f"{VISION}.rope_parameters", _read_rope_kind),
    "audio_tower": section(AUDIO, Audio, is_optional=True),
    "images_attend_both_ways": Derived(BOTH_WAYS, _read_both_ways, lambda on, a: {BOTH_WAYS: "vision" if on else None}),
    "image_token": Key("image_token_id", 258880),
    "video_token": Key("video_token_id", 258884),
    "audio_token": Key("audio_token_id", 258881),
    "pad_token": Key("text_config.pad_token_id", 0),
}
ONLY = {f"{VISION}.rope_theta": None, f"{VISION}.rope_scaling": None}
INERT = (*inert_in(VISION, "max_position_embeddings", "global_head_dim", "default_output_length"), *inert_in(AUDIO))
INERT += ("vision_soft_tokens_per_image",)


class VisionAndAudioTowers(NativeTower, frozen=True):
    image_tower: Vision | None = None
    image_rope_kind: str = "axial"
    audio_tower: Audio | None = None
    images_attend_both_ways: bool = False  # an image's tokens see each other, in the layers that slide
    image_token: SizeOrZero = 0
    video_token: SizeOrZero = 0
    audio_token: SizeOrZero = 0
    pad_token: SizeOrZero = 0  # each layer's own embedding looks this up in place of those

    ARGS = {**SETTINGS, "hidden": Key("hidden_size", aliases=("text_config.hidden_size",))}
    ONLY_ARGS = ONLY
    INERT_ARGS = INERT

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.image_tower or self.audio_tower)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(scaled_mlp.BUILDER) in (scaled_mlp.BUILDERS[1], scaled_moe.BUILDERS[1])

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        if self.image_tower:
            yield from _of_vision(self.image_tower)
            yield from linear("embed_vision.embedding_projection", arch.hidden, self.image_tower.hidden_size)
        if self.audio_tower:
            yield from _of_audio(self.audio_tower)
            yield from linear("embed_audio.embedding_projection", arch.hidden, self.audio_tower.output_proj_dims)

    def summary(self, arch: Architecture) -> str:
        towers = {"a vision": self.image_tower, "an audio": self.audio_tower}
        return ", ".join(f"{what} tower of {t.num_hidden_layers} layers" for what, t in towers.items() if t)

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if not self.image_tower:
            yield f"Megatron-Bridge has no audio tower without a {VISION}. For the text alone, give --drop '*audio*'."


def _of_vision(tower: Vision) -> Iterator[Parameter]:
    width, units, clipped = tower.hidden_size, tower.intermediate_size, tower.use_clipped_linears
    queries, keys = tower.num_attention_heads * tower.head_dim, tower.num_key_value_heads * tower.head_dim
    for buffer in ("std_bias", "std_scale") if tower.standardize else ():
        yield Parameter("vision_tower", (width,), buffer, is_trained=False)
    patches = "vision_tower.patch_embedder"
    yield Parameter(patches, (2, tower.position_embedding_size, width), "position_embedding_table")
    yield from linear(f"{patches}.input_proj", width, 3 * tower.patch_size**2)
    for layer in (f"vision_tower.encoder.layers.{n}" for n in range(tower.num_hidden_layers)):
        attention = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
        yield from _linears(f"{layer}.self_attn", clipped, **attention, o_proj=(width, queries))
        yield from _norms(f"{layer}.self_attn", tower.head_dim, "q_norm", "k_norm")
        mlp = {"gate_proj": (units, width), "up_proj": (units, width), "down_proj": (width, units)}
        yield from _linears(f"{layer}.mlp", clipped, **mlp)
        yield from _norms(layer, width, "input_layernorm", "post_attention_layernorm")
        yield from _norms(layer, width, "pre_feedforward_layernorm", "post_feedforward_layernorm")


def _of_audio(tower: Audio) -> Iterator[Parameter]:
    width, clipped, (first, second) = tower.hidden_size, tower.use_clipped_linears, tower.subsampling_conv_channels
    head_dim, entry = width // tower.num_attention_heads, "audio_tower.subsample_conv_projection"
    heads = tower.num_attention_heads * head_dim
    for n, (inputs, outputs) in enumerate(((1, first), (first, second))):
        yield Parameter(f"{entry}.layer{n}.conv", (outputs, inputs, 3, 3))
        yield from _norms(f"{entry}.layer{n}", outputs, "norm")
    yield from linear(f"{entry}.input_proj_linear", width, first // 4 * second)
    for layer in (f"audio_tower.layers.{n}" for n in range(tower.num_hidden_layers)):
        for mlp in f"{layer}.feed_forward1", f"{layer}.feed_forward2":
            yield from _linears(mlp, clipped, ffw_layer_1=(4 * width, width), ffw_layer_2=(width, 4 * width))
            yield from _norms(mlp, width, "pre_layer_norm", "post_layer_norm")
        yield Parameter(f"{layer}.self_attn", (head_dim,), "per_dim_scale")
        attention = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (heads, width))
        yield from _linears(f"{layer}.self_attn", clipped, **attention, post=(width, width))
        yield from linear(f"{layer}.self_attn.relative_k_proj", heads, width)
        yield from _linears(f"{layer}.lconv1d", clipped, linear_start=(2 * width, width), linear_end=(width, width))
        yield Parameter(f"{layer}.lconv1d.depthwise_conv1d", (width, 1, tower.conv_kernel_size))
        yield from _norms(f"{layer}.lconv1d", width, "pre_layer_norm", "conv_norm")
        yield from _norms(layer, width, "norm_pre_attn", "norm_post_attn", "norm_out")
    yield from linear("audio_tower.output_proj", tower.output_proj_dims, width, bias=True)


def _linears(within: str, is_clipped: bool, **shapes: tuple[int, int]) -> Iterator[Parameter]:
    """Linears, which may keep their inputs and outputs between stored bounds."""
    for name, shape in shapes.items():
        for bound in CLIPS if is_clipped else ():
            yield Parameter(f"{within}.{name}", (), bound, is_trained=False)
        yield Parameter(f"{within}.{name}.linear", shape)


def _norms(within: str, width: int, *names: str) -> list[Parameter]:
    return [Parameter(f"{within}.{name}", (width,)) for name in names]
