"""The rest of a layer of Gemma 4 with experts: they and a dense MLP side by side, each between norms, and a scale.

The router has a gain for its input, and one for each expert's weight. Megatron-Bridge holds the MLP as a shared expert.
"""

from collections.abc import Iterator, Sequence

from streamconv.blocks import scaled_mlp
from streamconv.blocks.moe import Moe
from streamconv.blocks.post_norm_layer import (
    ARGS_OF_TWO_KINDS,
    MLP_POST_NORM,
    ONLY_OF_TWO_KINDS,
    PostNormAttention,
    base_of,
    write_bases,
)
from streamconv.blocks.two_kind_attention import first_shared_layer, plain_norm
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.block import Args, MegatronLayout
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Key

BUILDERS = (
    "megatron.bridge.models.gemma.gemma4_builder.Gemma4ModelBuilder",
    "megatron.bridge.models.gemma_vl.gemma4_vl_builder.Gemma4VLModelBuilder",
)
SPEC = "megatron.bridge.models.gemma.gemma4_builder.gemma4_moe_layer_spec"
SHARE = "global_rotary_percent"
NORMS = {
    "experts.post_norm": "mlp.post_moe_layernorm",
    "shared.post_norm": "mlp.post_shared_expert_layernorm",
    "mlp_norm": "pre_shared_expert_layernorm",
    MLP_POST_NORM: "post_ffn_layernorm",
}


class ScaledMoe(Moe, frozen=True):
    LETTER = ""

    ARGS = {
        **Moe.ARGS,
        **ARGS_OF_TWO_KINDS,
        **scaled_mlp.ARGS_OF_BOTH,
        "rope": Derived(
            "rope setting",
            lambda args, fields: Rope(base_of(args, 1), "proportional", share=float(args[SHARE])),
            lambda rope, arch: write_bases(rope, arch) | {SHARE: rope.share},
            ("rotary_base", SHARE),
        ),
        "full_head_dim": Key("global_head_dim", 512),
        "full_kv_heads": Key("num_global_key_value_heads", 2, null=lambda fields: fields.kv_heads),
        # Bridge's router normalises the chosen weights, wherever the softmax is.
        "normalise_top_k": Derived(
            "moe_router_pre_softmax", lambda args, fields: True, lambda value, arch: {"moe_router_pre_softmax": True}
        ),
    }
    ONLY_ARGS = {**Moe.ONLY_ARGS, **ONLY_OF_TWO_KINDS, "transformer_layer_spec": SPEC}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return super().is_in(arch, layer) and arch.block(PostNormAttention).post_norms == "gemma4"

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(scaled_mlp.BUILDER) in BUILDERS

    @classmethod
    def args_for_layers(cls, has_block: Sequence[bool]) -> Args:
        return {}  # no hybrid has this block, and the args that it would give are Moe's

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(arch)
        yield Parameter("router_expert_gain", (self.experts,))
        for module in "router_input_gain", *NORMS:
            yield Parameter(module, (arch.hidden,))
        yield scaled_mlp.LAYER_SCALE

    def contradictions(self, arch: Architecture) -> Iterator[tuple[str, str]]:
        yield from super().contradictions(arch)
        cause = "is not 0, and Megatron-Bridge builds that only in a model without experts"
        if first_shared_layer(arch) < arch.layers:
            yield "shared_kv_layers", cause
        if arch.block(scaled_mlp.LayerEmbedding).layer_embedding_dim:
            yield "layer_embedding_dim", cause

    def layout_problems(self, arch: Architecture, layout: MegatronLayout) -> Iterator[str]:
        yield from super().layout_problems(arch, layout)
        if layout.vpp > 1:
            yield "Megatron-Bridge cannot build Gemma 4 in virtual stages. Give --vpp 1."

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        for rule in super().megatron(arch, layout):
            yield rule
            if rule.modules == ("router",):
                yield Rule("mlp.router.per_expert_scale", ("router_expert_gain",), bare=True)
                yield Rule("mlp.router.scale", ("router_input_gain",), bare=True)
        for module, name in NORMS.items():
            yield plain_norm(name, module)
        yield scaled_mlp.LAYER_SCALE_RULE
