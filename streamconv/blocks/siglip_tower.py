"""Gemma 3's SigLIP tower, and the projector that pools its patches into an image's tokens."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from streamconv.blocks.native_tower import NativeTower, inert_in, section
from streamconv.blocks.post_norm_layer import PROVIDERS
from streamconv.model.architecture import MOST_LAYERS, Architecture, Size, SizeOrZero, layer_norm, linear
from streamconv.model.block import Args, MegatronLayout, MegatronRule
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Config, Derived, Fields, Key

VISION, PROJECTOR = "vision_config", "vision_projector_config"
HEAD = f"{VISION}.vision_use_head"
NORM, PROJECTION = "multi_modal_projector.mm_soft_embed_norm", "multi_modal_projector.proj"


class Siglip(Struct, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, Meta(ge=1, le=MOST_LAYERS)] = 12
    num_attention_heads: Size = 12
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    attention_dropout: float = 0.0


def _projector(tower: Siglip, hidden: int) -> Args:
    """The fields of the projector's config that repeat other settings."""
    sizes = {"input_size": tower.hidden_size, "image_size": tower.image_size, "patch_dim": tower.patch_size}
    return sizes | {"hidden_size": hidden, "layernorm_epsilon": tower.layer_norm_eps}


def _read_tokens(args: Config, fields: Fields) -> object:
    for key, value in _projector(fields.siglip, fields.hidden).items():
        if (given := args.get(f"{PROJECTOR}.{key}")) != value:
            raise ValueError(f"{PROJECTOR}.{key} is {given!r:.40}, and the rest of the model needs {value}")
    return args.get(f"{PROJECTOR}.tokens_per_image", 256)


def _write_tokens(count: int, arch: Architecture) -> Args:
    fields = _projector(arch.block(SiglipTower).siglip or Siglip(), arch.hidden) | {"tokens_per_image": count}
    fields |= {"ffn_hidden_size": 10240, "kv_channels": 320}  # nothing reads these, which Bridge's import has so
    return {f"{PROJECTOR}.{key}": value for key, value in fields.items()} | {"mm_tokens_per_image": count}


class SiglipTower(NativeTower, frozen=True):
    siglip: Siglip | None = None
    siglip_head: bool = False  # it pools the whole image, for no use here. Bridge never builds it
    siglip_tokens: SizeOrZero = 0  # for each image
    siglip_token_id: SizeOrZero = 0

    ARGS = {
        "siglip": section(VISION, Siglip),
        "siglip_head": Derived(HEAD, lambda args, fields: False, lambda on, arch: {HEAD: False}),
        "siglip_tokens": Derived(f"{PROJECTOR}.tokens_per_image", _read_tokens, _write_tokens),
        "siglip_token_id": Key("image_token_id", 262144),
    }
    ONLY_ARGS = {
        "is_vision_language": True,
        f"{PROJECTOR}.normalization": "RMSNorm",
        f"{PROJECTOR}.layernorm_zero_centered_gamma": True,
    }
    INERT_ARGS = (*inert_in(VISION), "mm_tokens_per_image", "return_dict")

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return self.siglip is not None

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get("_target_") == PROVIDERS[1]

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        tower = self.siglip or Siglip()
        width, patch = tower.hidden_size, tower.patch_size
        yield Parameter("vision_tower.embeddings.patch_embedding", (width, tower.num_channels, patch, patch))
        yield Parameter("vision_tower.embeddings.patch_embedding", (width,), "bias")
        yield Parameter("vision_tower.embeddings.position_embedding", ((tower.image_size // patch) ** 2, width))
        for layer in (f"vision_tower.encoder.layers.{n}" for n in range(tower.num_hidden_layers)):
            yield from layer_norm(f"{layer}.layer_norm1", width)
            for part in "k", "v", "q", "out":
                yield from linear(f"{layer}.self_attn.{part}_proj", width, width, bias=True)
            yield from layer_norm(f"{layer}.layer_norm2", width)
            yield from linear(f"{layer}.mlp.fc1", tower.intermediate_size, width, bias=True)
            yield from linear(f"{layer}.mlp.fc2", width, tower.intermediate_size, bias=True)
        yield from layer_norm("vision_tower.post_layernorm", width)
        yield Parameter(NORM, (width,))
        yield from linear(PROJECTION, arch.hidden, width)

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        """Within an image, Bridge's window hides later tokens too, and that of transformers only earlier ones."""
        if 0 < (window := max(arch.windows, default=0)) < self.siglip_tokens:
            cause = f"({self.siglip_tokens}) is more than the sliding_window of {window}"
            yield "siglip_tokens", f"{cause}, and Megatron-Bridge then attends in another way than transformers"

    def summary(self, arch: Architecture) -> str:
        return f"a vision tower of {(self.siglip or Siglip()).num_hidden_layers} layers"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"outputs of the vision projector": arch.hidden}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        """The projector is of Megatron's modules."""
        yield from (rule for rule in super().megatron(arch, layout) if rule.name not in (NORM, PROJECTION))
        yield MegatronRule(NORM, (NORM,), has_extra_state=True)
        yield MegatronRule(PROJECTION, (PROJECTION,), split=ROWS, has_extra_state=True)
