"""Nemotron-H and Nemotron 3: each layer is just Mamba-2, attention without positions, an MLP or experts."""

import math

from streamconv.families.glm4_moe import BRIDGE_KEYS, GLM4_MOE
from streamconv.families.spellings import ACTIVATIONS, FLASH_ATTENTION, counts, kv_heads
from streamconv.model.family import BridgeImport, Family
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as

LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E", "mlp": "-"}
LARGEST_FLOAT32 = 3.4e38


def _letters(pattern_key: str, list_keys: tuple[str, ...], default: str) -> Derived:
    """The blocks, which transformers 5 lists in words, and NVIDIA's own code spells as Megatron does."""

    def read(config: Config, fields: Fields) -> str:
        given = ["".join(LETTERS[word] for word in config[key]) for key in list_keys if config.get(key)]
        letters, *others = [*given, *filter(None, [config.get(pattern_key)])] or [default]
        if any(other != letters for other in others):
            raise ValueError(f"{pattern_key} and {list_keys[0]} disagree")
        if not set(letters) <= set(LETTERS.values()):
            raise ValueError(f"{pattern_key} cannot be {letters!r:.80}")
        return letters

    return Derived(pattern_key, read, lambda letters, arch: {pattern_key: letters} if letters else {}, list_keys)


def _read_layers(config: Config, fields: Fields) -> int:
    count = len(fields.layer_letters)
    if config.get("num_hidden_layers") not in (None, count):
        raise ValueError(f"num_hidden_layers is not the {count} of the blocks. Give --set num_hidden_layers={count}")
    return count


def _read_mamba_heads(config: Config, fields: Fields) -> object:
    """The number of heads, in a model whose time steps are not clamped: Megatron's never are."""
    for key in "time_step_limit", "mamba_dt_limit":
        least, most = config.get(key) or (0, math.inf)
        if least != 0 or (most != {"__float__": "Infinity"} and most < LARGEST_FLOAT32):
            raise ValueError(f"{key} clamps the time steps, which streamconv cannot carry")
    return config.get("mamba_num_heads", 128)


def _prefix_of_prediction(depth: int, module: str) -> str:
    """A prediction layer is stored as two, one for each block."""
    is_first = module.startswith(("attention", "mamba", "prediction")) and module != "prediction.final_norm"
    return f"mtp.layers.{2 * depth + (0 if is_first else 1)}."


IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.hybrid.model_config.BridgeHybridModelConfig",
    builder="megatron.bridge.models.hybrid.BridgeHybridModelBuilder",
    from_config=BRIDGE_KEYS
    | {"mamba_chunk_size": "chunk_size", "moe_shared_expert_overlap": "moe_shared_expert_overlap"},
    layer_keys="hybrid",
).having(
    **dict.fromkeys(("apply_rope_fusion", "bias_dropout_fusion", "persist_layer_norm"), True),
    **dict.fromkeys(("first_last_layers_bf16", "moe_shared_expert_overlap"), True),
    attention_backend=FLASH_ATTENTION,
    moe_aux_loss_coeff=1e-4,
    moe_router_dtype="fp32",
    moe_router_load_balancing_type="seq_aux_loss",
)
ROUTER = ("normalise_top_k", "router_score", "router_bias", "router_group_best", "router_scale", "router_groups")

NEMOTRON_H = Family(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        "layer_letters": _letters("hybrid_override_pattern", ("layers_block_type", "layer_types"), "ME*-"),
        "layers": Derived("num_hidden_layers", _read_layers, Key("num_hidden_layers").write),
        "prediction_layers": Key("num_nextn_predict_layers", 0),
        "prediction_letters": _letters("mtp_hybrid_override_pattern", ("mtp_layers_block_type",), "*E"),
        **counts(hidden=4096, heads=32, ffn=21504, vocab=131072, max_positions=4096),
        **counts(expert_ffn=7688, top_k=2),
        **{field: GLM4_MOE.settings[field] for field in (*ROUTER, "router_top_groups", "attention_dropout")},
        "kv_heads": kv_heads(8),
        "head_dim": also_read_as("attention_head_dim", Key("head_dim", 128)),
        "positions": "none",
        "norm_eps": Key("layer_norm_epsilon", 1e-5),
        "activation": Key("mlp_hidden_act", "relu2", choices=ACTIVATIONS),
        "gated": False,
        "mamba_heads": Derived(
            "mamba_num_heads", _read_mamba_heads, Key("mamba_num_heads").write, ("time_step_limit", "mamba_dt_limit")
        ),
        "mamba_head_dim": Key("mamba_head_dim", 64),
        "mamba_state_dim": Key("ssm_state_size", 128),
        "mamba_groups": also_read_as("mamba_n_groups", Key("n_groups", 8)),
        "mamba_taps": also_read_as("mamba_d_conv", Key("conv_kernel", 4)),
        "mamba_norm_eps": Derived("layer_norm_epsilon", lambda config, fields: fields.norm_eps),
        "experts": also_read_as("num_local_experts", Key("n_routed_experts", 8)),
        "expert_layers": Derived(
            "layers with experts", lambda c, f: tuple(n for n, letter in enumerate(f.layer_letters) if letter == "E")
        ),
        "expert_latent": Key("moe_latent_size", 0, null=0),
        "shared_ffn": Key("moe_shared_expert_intermediate_size", 7688),
    },
    only={
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), False),
        "tie_word_embeddings": False,  # transformers does not tie this model's head
        **dict.fromkeys(("use_conv_bias", "mamba_conv_bias"), True),
        "mamba_hidden_act": "silu",
        "sliding_window": None,
        "n_shared_experts": 1,
    },
    inert=(
        *("chunk_size", "mamba_chunk_size", "expand", "mamba_expand", "use_mamba_kernels", "num_logits_to_keep"),
        *("time_step_min", "time_step_max", "time_step_floor", "mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor"),
        *("time_step_rank", "rescale_prenorm_residual", "residual_in_fp32", "moe_shared_expert_overlap", "norm_eps"),
        *("mamba_ssm_cache_dtype", "rms_norm_eps", "rope_theta", "partial_rotary_factor"),
    ),
    base="backbone.",
    other_bases=("model.",),
    modules={"embedding": "embeddings", "final_norm": "norm_f"},
    layers="layers",
    layer={
        ("attention_norm", "mlp_norm", "moe_norm"): "norm",
        **{f"attention.{part}": f"mixer.{part}_proj" for part in "qkv"},
        "attention.out": "mixer.o_proj",
        ("mamba.z", "mamba.x", "mamba.b", "mamba.c", "mamba.dt"): "mixer.in_proj",
        ("mamba.conv_x", "mamba.conv_b", "mamba.conv_c"): "mixer.conv1d",
        "mamba.dt_bias": Rule("mixer.dt_bias", bare=True),
        "mamba.a_log": Rule("mixer.A_log", bare=True),
        "mamba.d": Rule("mixer.D", bare=True),
        "mamba.norm": "mixer.norm",
        "mamba.out": "mixer.out_proj",
        "router": "mixer.gate",
        "router_bias": Rule("mixer.gate.e_score_correction_bias", bare=True),
        "to_experts": "mixer.fc1_latent_proj",
        "from_experts": "mixer.fc2_latent_proj",
        **{
            f"{role}.{part}": f"mixer.{name}{part}_proj"
            for role, name in (("mlp", ""), ("experts", "experts.{expert}."), ("shared", "shared_experts."))
            for part in ("up", "down")
        },
        "prediction.embedding_norm": "enorm",
        "prediction.hidden_norm": "hnorm",
        "prediction.join": "eh_proj",
        "prediction.final_norm": "final_layernorm",
    },
    other_layer=({f"experts.{part}": Rule(f"mixer.experts.{part}_proj", bare=True) for part in ("up", "down")},),
    prediction_prefix=_prefix_of_prediction,
)
