"""The rest of a dense Gemma 4's layer: an MLP between norms, perhaps an embedding of its own, and a scale."""

from collections.abc import Iterator
from typing import ClassVar

from streamconv.blocks.mlp import Mlp, mlp_parameters, mlp_rules
from streamconv.blocks.post_norm_layer import ATTENTION_POST_NORM, MLP_POST_NORM, SLIDING, PostNormAttention
from streamconv.blocks.two_kind_attention import first_shared_layer, plain_norm
from streamconv.model.architecture import Architecture, Rope, SizeOrZero, linear
from streamconv.model.block import Args, Block, MegatronLayout, MegatronRule, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Config, Derived, Fields, Key, Settings

BUILDER = "model_builder"
BUILDERS = (
    "megatron.bridge.models.gemma.gemma4_builder.Gemma4DenseModelBuilder",
    "megatron.bridge.models.gemma_vl.gemma4_vl_builder.Gemma4DenseVLModelBuilder",
)
LAYER_SCALE = Parameter("layer_scale", (1,), is_trained=False)
LAYER_SCALE_RULE = Rule("layer_scalar", (LAYER_SCALE.module,), bare=True)
SLIDES, SLIDING_BASE = "window_attn_skip_freq", "sliding_window_rope_base"
FULL_BASE, FULL_SHARE = "full_attention_rope_base", "full_attention_rope_partial_factor"
# The model with experts spells these alike.
ARGS_OF_BOTH: Settings = {
    "post_norms": Derived(BUILDER, lambda args, fields: "gemma4"),
    "positions": Key("position_embedding_type", choices={"rope": "rope"}),
    "keys_are_values": Key("attention_k_eq_v", False),
    "logit_cap": Key("final_logit_softcapping", 30.0, null=0.0),
}


def _read_windows(args: Config, fields: Fields) -> tuple[int, ...]:
    window, slides = args.get("window_size"), args.get(SLIDES)
    if window and window[1]:
        raise ValueError(f"window_size is {window!r:.40}, which lets a token attend to later ones")
    if not isinstance(slides, list):
        slides = [not slides or bool((n + 1) % slides) for n in range(fields.layers)]
    return tuple(window[0] + 1 if window and slides[n] in (1, SLIDING) else 0 for n in range(fields.layers))


def _write_windows(windows: tuple[int, ...], arch: Architecture) -> Args:
    return {"window_size": [(max(windows) or arch.max_positions) - 1, 0], SLIDES: [bool(size) for size in windows]}


class LayerEmbedding(Block, frozen=True):
    """An embedding of each token for each layer, to which a projection of the usual embedding is added."""

    POSITION = Position.AFTER_LAYERS  # Bridge creates it last

    layer_embedding_dim: SizeOrZero = 0
    layer_embedding_vocab: SizeOrZero = 0

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.layer_embedding_dim)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        width = arch.layers * self.layer_embedding_dim
        yield Parameter("layer_embedding", (self.layer_embedding_vocab, width))
        yield from linear("layer_embedding.projection", width, arch.hidden)
        yield Parameter("layer_embedding.norm", (self.layer_embedding_dim,))

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if self.layer_embedding_vocab < arch.vocab:
            yield "layer_embedding_vocab", f"({self.layer_embedding_vocab:,}) is less than vocab_size, {arch.vocab:,}"

    def summary(self, arch: Architecture) -> str:
        return "an embedding for each layer"

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        width = arch.layers * self.layer_embedding_dim
        return {"rows of the layers' embedding": self.layer_embedding_vocab, "columns of the layers' embedding": width}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("per_layer_embedding", ("layer_embedding",), split=ROWS)
        yield MegatronRule("per_layer_model_proj", ("layer_embedding.projection",), split=ROWS, has_extra_state=True)
        yield plain_norm("per_layer_proj_norm", "layer_embedding.norm")


class ScaledMlp(Mlp, frozen=True):
    IS_DEFAULT = False
    LETTER = ""
    WIDTHS: ClassVar[int] = 1

    doubles_shared_mlp: bool = False  # the layers that share keys and values have an MLP of twice the width

    ARGS: ClassVar[Settings] = {
        **ARGS_OF_BOTH,
        "qk_norm": True,
        "attention_scale": Key("softmax_scale", 1.0, null=1.0),
        "windows": Derived("window_size", _read_windows, _write_windows, (SLIDES,)),
        "rope": Derived(
            "rope setting",
            lambda args, fields: Rope(float(args.get(FULL_BASE) or 1e6), "proportional", share=float(args[FULL_SHARE])),
            lambda rope, arch: {FULL_BASE: rope.theta, FULL_SHARE: rope.share},
            (FULL_BASE, FULL_SHARE),
        ),
        "sliding_rope": Derived(
            SLIDING_BASE,
            lambda args, fields: Rope(float(args.get(SLIDING_BASE) or 1e4)),
            lambda rope, arch: {SLIDING_BASE: rope.theta},
        ),
        "full_head_dim": Key("global_kv_channels", 512, null=lambda fields: fields.head_dim),
        "full_kv_heads": Key("num_global_query_groups", 2, null=lambda fields: fields.kv_heads),
        "shared_kv_layers": Key("num_kv_shared_layers", 18),
        "doubles_shared_mlp": Key("use_double_wide_mlp", False),
        "layer_embedding_dim": Key("per_layer_embed_dim", 256),
        "layer_embedding_vocab": Key("per_layer_embed_vocab_size", 262144),
    }
    ONLY_ARGS = {"scale_embeddings_by_hidden_size": True}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        is_wide = self.doubles_shared_mlp and layer >= first_shared_layer(arch)
        return arch.block(PostNormAttention).post_norms == "gemma4" and is_wide == (self.WIDTHS > 1)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(BUILDER) in BUILDERS

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        """Yields the norm after attention too, which Bridge creates after the MLP."""
        for module in ATTENTION_POST_NORM, "mlp_norm":
            yield Parameter(module, (arch.hidden,))
        yield from mlp_parameters("mlp", self.WIDTHS * self.ffn, arch)
        yield Parameter(MLP_POST_NORM, (arch.hidden,))
        if width := arch.block(LayerEmbedding).layer_embedding_dim:
            yield from linear("layer_input.gate", width, arch.hidden)
            yield from linear("layer_input.out", arch.hidden, width)
            yield Parameter("layer_input.norm", (arch.hidden,))
        yield LAYER_SCALE

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        if arch.block(LayerEmbedding).layer_embedding_dim and arch.activation != "gelu_tanh":
            yield "activation", "is not the GELU that Megatron-Bridge gates each layer's own embedding with"

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        if len(layout.stage_layers) > 1 and self.WIDTHS == 1:
            yield "Megatron-Bridge builds the dense Gemma 4 on one stage only. Give --pp 1."

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield plain_norm("pre_mlp_layernorm", "mlp_norm")
        yield from mlp_rules("mlp", "mlp.linear_fc#", layout.tp)
        yield plain_norm("post_self_attn_layernorm", ATTENTION_POST_NORM)
        yield plain_norm("post_mlp_layernorm", MLP_POST_NORM)
        yield Rule("per_layer_input_gate", ("layer_input.gate",))
        yield Rule("per_layer_projection", ("layer_input.out",))
        yield plain_norm("post_per_layer_input_norm", "layer_input.norm")
        yield LAYER_SCALE_RULE

    def bridge_fields(self, arch: Architecture) -> Args:
        return _write_windows(arch.windows, arch)  # a list, which the general spelling would shorten


class WideScaledMlp(ScaledMlp, frozen=True):
    WIDTHS = 2
    IS_STACKED = False
