"""How Megatron-Bridge's model config spells a model and a layout. `run_config.as_args` reads it back."""

from typing import Any

from streamconv.blocks import compressed_attention, delta_net, vision_tower
from streamconv.blocks.latent_attention import PLAIN_QUERIES
from streamconv.blocks.moe import LAYER_FREQ, Moe
from streamconv.checkpoints.megatron import hybrid
from streamconv.checkpoints.megatron.layout import SIZE_ARGS, Layout
from streamconv.checkpoints.megatron.run_config import IN_RUN_CONFIG, YARN_FACTOR
from streamconv.checkpoints.megatron.settings import ACTIVATION, YARN_ARGS, dialect_for
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.tensors import DType

FIELD_OF_ARG = {arg: field for field, arg in IN_RUN_CONFIG.items()}
FIELD_OF_ARG |= {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}
# Other fields say what these args say, and a family's layer spec keeps the queries plain.
WITHOUT_FIELD = (
    *("group_query_attention", "untie_embeddings_and_output_weights", PLAIN_QUERIES, "spec"),
    *("swiglu", "quick_geglu", "squared_relu", "bias_gelu_fusion", "bias_swiglu_fusion", ACTIVATION),
    *(SIZE_ARGS["dp"], SIZE_ARGS["vocab_multiple"], "transformer_impl"),
)
# In the builder form these are the model's own, and the rest are its transformer's.
OUTER = (
    *("vocab_size", "make_vocab_size_divisible_by", "should_pad_vocab", "seq_length"),
    *("share_embeddings_and_output_weights", "position_embedding_type", "rotary_percent", "rotary_base"),
    *("rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
    *("transformer_layer_spec", "mtp_layer_spec", "extra_checkpoint_metadata"),
    *(hybrid.PATTERN, hybrid.STACK_SPEC, "mamba_chunk_size"),
    *(vision_tower.SECTION, *vision_tower.TOKENS, "bos_token_id", "eos_token_id"),
    *("vision_soft_tokens_per_image", "scatter_embedding_sequence_parallel"),
)
SECTIONS = (vision_tower.SECTION, "audio_config", "text_config", "vision_projector_config")
SPEC_FIELDS = ("transformer_layer_spec", hybrid.STACK_SPEC)
NOT_IN_A_HYBRID = ("rope_scaling", "rope_scaling_factor")
MODULE_OF_ACTIVATION = dict.fromkeys(("fast_gelu", "squared_relu"), "megatron.core.activations")
MODULE_OF_ACTIVATION |= {"quick_gelu": "megatron.core.fusions.fused_bias_geglu"}
DTYPE_FIELDS = ("params_dtype", "pipeline_dtype", "autocast_dtype")


def of_model(arch: Architecture) -> Args:
    fields: Args = _renamed(dialect_for(arch).write(arch)) | {
        "share_embeddings_and_output_weights": arch.tied,
        "activation_func": "fast_gelu" if arch.activation == "gelu_tanh" else arch.activation,
        "gated_linear_unit": arch.gated,
    }
    if any(arch.windows):
        fields["cp_comm_type"] = "a2a"  # the other kinds of context parallelism take no window
        fields["window_attn_skip_freq"] = _as_period(fields["window_attn_skip_freq"])
    for block in arch.used:
        fields |= block.bridge_fields(arch)
    return _with_yarn(fields, arch) if fields["position_embedding_type"] == "yarn" else fields


def of_layout(layout: Layout, arch: Architecture) -> Args:
    fields = _renamed(layout.args())
    if not arch.has_experts:
        del fields["moe_grouped_gemm"]
    elif layout.tp > 1:
        fields["sequence_parallel"] = True  # Megatron trains experts under TP only with it
    return fields | _of_hybrid(layout, arch) if layout.is_hybrid else fields


def _of_hybrid(layout: Layout, arch: Architecture) -> Args:
    """The fields that count HybridModel's layers. Its pattern alone says where the stages end."""
    pattern = hybrid.pattern_of(arch, layout.stage_layers)
    letters = pattern.partition("/")[0].replace("|", "")
    fields: Args = {hybrid.PATTERN: pattern, "num_layers": len(letters), "is_hybrid_model": True}
    fields |= dict.fromkeys(FIELD_OF_ARG[SIZE_ARGS[end]] for end in ("first_stage_layers", "last_stage_layers"))
    if arch.layer_letters:
        return fields | {LAYER_FREQ: 1}
    counted = hybrid.as_hybrid_args(dialect_for(arch).write(arch), arch, layout.stage_layers)
    by_layer = *hybrid.BY_LAYER, delta_net.FREQ, compressed_attention.RATIOS
    fields |= {key: counted[key] for key in by_layer if counted.get(key)}
    if arch.streams:  # Bridge's import has no stages. With some, a plain config would need a second layout
        return fields | {LAYER_FREQ: 1, "is_hybrid_model": layout.pp > 1}
    return fields | {LAYER_FREQ: [int(letter == Moe.LETTER) for letter in letters]}


def _as_period(slides: list[int] | None) -> int | list[int] | None:
    """N for a list in which every Nth layer has no window."""
    period = slides.index(0) + 1 if slides else 0
    return period if slides and slides == hybrid.for_each_layer(period, 0, len(slides)) else slides


def of_dtype(dtype: DType) -> Args:
    return {"params_dtype": dtype.value, "bf16": dtype is DType.BF16, "fp16": dtype is DType.F16}


def with_fields(model: dict[str, Any], fields: Args) -> dict[str, Any]:
    """The model section of a run config, with each of these fields in its place and its spelling."""
    outer = dict(model)
    inner = outer
    if "transformer" in model:
        inner = outer["transformer"] = dict(model["transformer"] or {})
    for name, value in fields.items():
        if name in DTYPE_FIELDS and value:
            value = _named(f"torch.{value}")
        elif name in SPEC_FIELDS and isinstance(value, str):
            value = _named(value)
        elif name == "activation_func" and inner is outer:
            value = _named(f"{MODULE_OF_ACTIVATION.get(value, 'torch.nn.functional')}.{value}")
        homes = [home for home in (outer, inner) if name in home] or [outer if name in OUTER else inner]
        for home in homes:
            if name in SECTIONS and value:  # its class, and the keys that no setting holds, stay
                value = {**(home.get(name) or {}), **value}
            home[name] = value
    return outer


def _named(target: str) -> Args:
    return {"_target_": target, "_call_": False}


def _renamed(args: Args) -> Args:
    return {FIELD_OF_ARG.get(key, key): value for key, value in args.items() if key not in WITHOUT_FIELD}


def _with_yarn(fields: Args, arch: Architecture) -> Args:
    """The fields with YaRN's numbers. Bridge has no defaults for them, and names all of them `yarn_*`."""
    numbers = {key: arch.rope.scaling.get(name) for name, key in YARN_ARGS.items()}
    fields = {key: value for key, value in fields.items() if key not in numbers}
    numbers[YARN_FACTOR] = numbers.pop("rotary_scaling_factor")
    mscales = numbers.pop("mscale"), numbers.pop("mscale_all_dim")
    if mscales != (1, 0):
        numbers["yarn_mscale"], numbers["yarn_mscale_all_dim"] = mscales
    return fields | numbers
