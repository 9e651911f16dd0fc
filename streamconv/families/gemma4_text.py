"""Gemma 4's language model, dense or with experts: wider heads where no window slides, and a scale on each layer."""

from streamconv.blocks import scaled_mlp, scaled_moe, two_kind_attention
from streamconv.families.gemma4_heads import HEADS
from streamconv.families.gemma_layers import GEMMA, windows
from streamconv.families.spellings import EVERY_LAYER, counts, swiglu
from streamconv.model.family import BridgeImport
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key

SWITCH, DOUBLE = "enable_moe_block", "use_double_wide_mlp"
CONFIGS = "megatron.bridge.models.gemma.gemma4_config.Gemma4"


def _of_experts(key: str) -> Derived:
    """A size that counts only in a model with experts."""

    def read(config: Config, fields: Fields) -> object:
        return Key(key).read(config, fields) if config.get(SWITCH) else 0

    return Derived(key, read, lambda size, arch: {key: size or None, SWITCH: bool(arch.experts)}, (SWITCH,))


def in_bridge(stem: str, builder: str, **fields: object) -> BridgeImport:
    facts = BridgeImport(
        config_class=f"{stem}ModelConfig", transformer_class=f"{stem}TransformerConfig", builder=builder
    )
    return facts.having(autocast_dtype="bfloat16", make_vocab_size_divisible_by=128, **fields)


OF_DENSE = {"moe_router_topk": None}
OF_EXPERTS = {"transformer_layer_spec": scaled_moe.SPEC, "moe_aux_loss_coeff": 1e-3, "moe_router_dtype": "fp32"}
GEMMA4_TEXT = GEMMA.variant(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    since=(0, 2),
    bridge=in_bridge(f"{CONFIGS}Dense", scaled_mlp.BUILDERS[0], **OF_DENSE).or_with_experts(
        in_bridge(CONFIGS, scaled_moe.BUILDERS[0], **OF_EXPERTS)
    ),
    settings={
        **counts(layers=30, vocab=262144),
        **HEADS,
        "post_norms": "gemma4",
        "attention_scale": 1.0,
        "windows": windows(512, lambda config: 6, ends_full=True),
        "keys_are_values": Key("attention_k_eq_v", False),
        "shared_kv_layers": Key("num_kv_shared_layers", 0),
        "doubles_shared_mlp": Derived(
            DOUBLE, lambda config, f: bool(config.get(DOUBLE) and f.shared_kv_layers), lambda on, arch: {DOUBLE: on}
        ),
        "logit_cap": Key("final_logit_softcapping", 0.0, null=0.0),
        "layer_embedding_dim": Key("hidden_size_per_layer_input", 256),
        "layer_embedding_vocab": Key("vocab_size_per_layer_input", 262144),
        "experts": _of_experts("num_experts"),
        "top_k": _of_experts("top_k_experts"),
        "expert_ffn": _of_experts("moe_intermediate_size"),
        "expert_layers": EVERY_LAYER,
        "shared_ffn": Derived("intermediate_size", lambda config, fields: fields.ffn),
    },
    only={"use_bidirectional_attention": "vision"},  # which holds for an image's tokens alone
    other_bases=("model.language_model.",),
    modules={
        "layer_embedding": "embed_tokens_per_layer",
        "layer_embedding.projection": "per_layer_model_projection",
        "layer_embedding.norm": "per_layer_projection_norm",
    },
    layer={
        "layer_input.gate": "per_layer_input_gate",
        "layer_input.out": "per_layer_projection",
        "layer_input.norm": "post_per_layer_input_norm",
        "layer_scale": Rule("layer_scalar", bare=True),
        "router": "router.proj",
        "router_input_gain": Rule("router.scale", bare=True),
        "router_expert_gain": Rule("router.per_expert_scale", bare=True),
        "moe_norm": "pre_feedforward_layernorm_2",
        ("experts.gate", "experts.up"): Rule("experts.gate_up_proj", bare=True),
        "experts.down": Rule("experts.down_proj", bare=True),
        "experts.post_norm": "post_feedforward_layernorm_2",
        **swiglu("shared", "mlp"),
        "shared.post_norm": "post_feedforward_layernorm_1",
    },
    unstored=two_kind_attention.unused_roles,
)
