"""How Megatron's `args` spell an architecture."""

from typing import Any

from streamconv.families.spellings import YARN_DEFAULTS, width_per_head
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.settings import Config, Derived, Dialect, Key

Args = dict[str, Any]

# Megatron has no flag for these. The launcher adds them, and so they are saved with the rest.
ACTIVATION, PLAIN_QUERIES, LATENT_BETAS = (
    "streamconv_activation",
    "streamconv_plain_queries",
    ("beta_fast", "beta_slow"),
)
# Megatron's llama3 scaling takes the factor alone.
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
YARN = {"factor": "rotary_scaling_factor", "mscale": "mscale", "mscale_all_dim": "mscale_all_dim"}
LATENT_YARN = YARN | {name: name for name in ("original_max_position_embeddings", *LATENT_BETAS)}
PLAIN_YARN = YARN | {name: f"yarn_{name}" for name in ("original_max_position_embeddings", *LATENT_BETAS)}
PLAIN_YARN |= {"truncate": "yarn_correction_range_round_to_int"}
# These change the arithmetic and no tensor, and no family has them: another Megatron checkpoint can keep them.
EXTRAS = {
    "rotary_percent": 1,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "apply_layernorm_1p": False,
    "apply_residual_connection_post_layernorm": False,
    "softmax_scale": None,
    "qk_l2_norm": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "glu_linear_offset": 0,
    "moe_apply_probs_on_input": False,
    "spec": None,
}


def _is_latent(args: Config) -> bool:
    return bool(args.get("multi_latent_attention"))


def _read_activation(args: Config, fields: Any) -> str:
    """The fused bias-GELU kernel, which is on by default, computes the tanh approximation."""
    flagged = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu"}
    gelu = (
        "gelu_tanh" if args.get("openai_gelu") or (args.get("bias_gelu_fusion", True) and fields.mlp_bias) else "gelu"
    )
    return str(args.get(ACTIVATION) or next((name for flag, name in flagged.items() if args.get(flag)), gelu))


def _write_activation(name: str, arch: Architecture) -> Args:
    args: Args = {"swiglu": False, "squared_relu": False, "bias_gelu_fusion": False}
    if arch.gated:
        flag = "quick_geglu" if name == "quick_gelu" else "swiglu"
        has_flag = name in ("silu", "quick_gelu")
    else:
        flag = {"squared_relu": "squared_relu", "gelu_tanh": "bias_gelu_fusion"}.get(name, "")
        has_flag = name in ("squared_relu", "gelu") or (name == "gelu_tanh" and arch.mlp_bias)
    if flag and (has_flag or arch.gated):
        args[flag] = True
    return args if has_flag else args | {ACTIVATION: name}


def _write_qk_norm(on: bool, arch: Architecture) -> Args:
    """Latent attention needs the flag for its KV norm. Without a query LoRA, 0.21 then adds a norm for queries."""
    is_latent = bool(arch.kv_rank)
    args = {"qk_layernorm": on or is_latent, "multi_latent_attention": is_latent}
    return args | ({PLAIN_QUERIES: True} if is_latent and not arch.q_rank else {})


def _read_positions(args: Config, fields: Any) -> str:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    known = {None: "learned", "learned_absolute": "learned", "rope": "rope", "yarn": "rope"}
    if kind not in list(known):
        raise ValueError(f"position_embedding_type is {kind!r:.40}, which streamconv does not know")
    return "rope" if _is_latent(args) else known[kind]


def _write_positions(kind: str, arch: Architecture) -> Args:
    rotary = "yarn" if arch.rope.kind == "yarn" and not arch.kv_rank else "rope"
    return {"position_embedding_type": rotary if kind == "rope" else "learned_absolute"}


def _read_rope(args: Config, fields: Any) -> Rope:
    theta, latent = float(args.get("rotary_base") or 10_000), _is_latent(args)
    is_yarn = args.get("rope_type") in (None, "yarn") if latent else args.get("position_embedding_type") == "yarn"
    if (args.get("rotary_scaling_factor") or 1) > 1:
        if is_yarn:
            given = {name: args.get(key) for name, key in (LATENT_YARN if latent else PLAIN_YARN).items()}
            defaults = YARN_DEFAULTS | {"original_max_position_embeddings": 4096}
            return Rope(theta, "yarn", defaults | {name: value for name, value in given.items() if value is not None})
        if latent and args.get("mscale_all_dim"):
            raise ValueError("mscale_all_dim scales the attention without YaRN, which streamconv cannot carry")
    linear, llama3 = args.get("rotary_seq_len_interpolation_factor"), args.get("use_rope_scaling")
    if latent or not (linear or llama3):
        return Rope(theta)
    if linear and llama3:
        raise ValueError("use_rope_scaling and rotary_seq_len_interpolation_factor are both set")
    if linear:
        return Rope(theta, "linear", {"factor": linear})
    return Rope(theta, "llama3", LLAMA3 | {"factor": args.get("rope_scaling_factor", 8.0)})


def _write_rope(rope: Rope, arch: Architecture) -> Args:
    if arch.positions != "rope":
        return {}
    args: Args = {"rotary_base": int(rope.theta), "use_rope_scaling": rope.kind == "llama3"}
    if arch.kv_rank:
        args |= {
            "rope_type": "yarn" if rope.kind == "yarn" else "rope",
            "rotary_scaling_factor": 1.0,
            "mscale_all_dim": 0.0,
        }
    if rope.kind == "yarn":
        keys = LATENT_YARN if arch.kv_rank else PLAIN_YARN
        usual = {name: YARN_DEFAULTS[name] for name in ("truncate", *LATENT_BETAS)}
        usual |= {"original_max_position_embeddings": 4096}  # older releases have no flags for these
        return args | {key: value for name, key in keys.items() if (value := rope.scaling.get(name)) != usual.get(name)}
    factor = rope.scaling.get("factor", 1)
    by_kind = {
        "llama3": {"rope_scaling_factor": factor},
        "linear": {"rotary_seq_len_interpolation_factor": int(factor)},
    }
    return args | by_kind.get(rope.kind, {})


def _read_windows(args: Config, fields: Any) -> tuple[int, ...]:
    """Megatron counts the tokens before the current one."""
    if not (window := args.get("window_size")) or window[0] < 0:
        return ()
    skip, layers = args.get("window_attn_skip_freq"), range(fields.layers)
    slides = [(n + 1) % skip for n in layers] if isinstance(skip, int) else skip or [1] * fields.layers
    return tuple((window[0] + 1) * bool(slides[n]) for n in layers)


def _write_windows(windows: tuple[int, ...], arch: Architecture) -> Args:
    if not any(windows):
        return {}
    return {
        "window_size": (max(windows) - 1, 0),
        "window_attn_skip_freq": None if all(windows) else [min(w, 1) for w in windows],
    }


def expert_layers(args: Config, layers: int) -> tuple[int, ...]:
    every = args.get("moe_layer_freq") or 1
    pattern = [n % every == 0 for n in range(layers)] if isinstance(every, int) else every
    return tuple(n for n in range(layers) if pattern[n] and args.get("num_experts"))


def _write_expert_layers(sparse: tuple[int, ...], arch: Architecture) -> Args:
    return {"moe_layer_freq": 1 if len(sparse) == arch.layers else [int(n in sparse) for n in range(arch.layers)]}


def _read_extras(args: Config, fields: Any) -> dict[str, Any]:
    usual = EXTRAS | {"attention_latent_norm_epsilon": fields.norm_eps}
    extras = {key: args[key] for key in usual if args.get(key) not in (None, usual[key], ["local"])}
    is_sinkhorn = fields.experts and args.get("moe_router_load_balancing_type") == "sinkhorn"
    return extras | ({"moe_router_load_balancing_type": "sinkhorn"} if is_sinkhorn else {})


def _when(field: str, setting: Key | Derived) -> Derived:
    """A setting that is written only if the architecture has `field`."""
    return Derived(
        setting.name, setting.read, lambda value, arch: setting.write(value, arch) if getattr(arch, field) else {}
    )


def _latent(name: str, default: int) -> Derived:
    key = Key(name, default, null=0)
    return _when("kv_rank", Derived(name, lambda args, fields: key.read(args, fields) * _is_latent(args), key.write))


_MOE: dict[str, Key | Derived] = {
    "experts": Key("num_experts", 0),
    "expert_layers": Derived("moe_layer_freq", lambda args, f: expert_layers(args, f.layers), _write_expert_layers),
    "expert_ffn": Key("moe_ffn_hidden_size", lambda fields: fields.ffn),
    "top_k": Key("moe_router_topk", 2),
    "router_score": Key("moe_router_score_function", "softmax"),
    "normalise_top_k": Derived(
        "moe_router_pre_softmax",
        lambda args, f: not args.get("moe_router_pre_softmax") if f.router_score == "softmax" else f.top_k > 1,
        lambda normalise, arch: {"moe_router_pre_softmax": not normalise},
    ),
    "router_bias": Key("moe_router_enable_expert_bias", False),
    "router_scale": Key("moe_router_topk_scaling_factor", 1.0, null=1.0),
    "router_groups": Key("moe_router_num_groups", 1, null=1),
    "router_top_groups": Derived(
        "moe_router_group_topk",
        lambda args, fields: args.get("moe_router_group_topk") or fields.router_groups,
        lambda count, arch: {"moe_router_group_topk": count if count < arch.router_groups else None},
    ),
    "router_group_best": Derived("moe_router_topk", lambda args, fields: fields.top_k // fields.router_top_groups),
    "shared_ffn": Key("moe_shared_expert_intermediate_size", 0, null=0),
    "shared_gate": Key("moe_shared_expert_gate", False),
    "balance_loss": Derived(
        "moe_aux_loss_coeff",
        lambda args, fields: weight if isinstance(weight := args.get("moe_aux_loss_coeff"), float) else 0.0,
        lambda weight, arch: {"moe_aux_loss_coeff": weight},
    ),
}

MEGATRON = Dialect(
    settings={
        "layers": Key("num_layers"),
        "hidden": Key("hidden_size"),
        "heads": Key("num_attention_heads"),
        "kv_heads": Derived(
            "num_query_groups",
            lambda args, f: (
                args["num_query_groups"] if args.get("group_query_attention") and not f.kv_rank else f.heads
            ),
            lambda count, arch: {"group_query_attention": count != arch.heads, "num_query_groups": count},
        ),
        "head_dim": Derived(
            "kv_channels",
            lambda args, f: args.get("qk_head_dim", 128) if f.kv_rank else args.get("kv_channels") or width_per_head(f),
            lambda size, arch: {"qk_head_dim" if arch.kv_rank else "kv_channels": size},
        ),
        "ffn": Key("ffn_hidden_size"),
        "vocab": Key("vocab_size"),
        "max_positions": Key("max_position_embeddings"),
        "tied": Key("untie_embeddings_and_output_weights", False, choices={False: True, True: False}),
        "norm": Key("normalization", "LayerNorm", choices={"LayerNorm": "layer", "RMSNorm": "rms"}),
        "norm_eps": Key("norm_epsilon", 1e-5, aliases=("layernorm_epsilon",)),
        "qk_norm": Derived(
            "qk_layernorm",
            lambda args, fields: bool(args.get("qk_layernorm")) and not fields.kv_rank,
            _write_qk_norm,
        ),
        "activation": Derived("activation", _read_activation, _write_activation),
        "gated": Derived("swiglu", lambda args, fields: bool(args.get("swiglu") or args.get("quick_geglu"))),
        "out_bias": Key("add_bias_linear", True),
        "mlp_bias": Key("add_bias_linear", True),
        "qkv_bias": Derived(
            "add_qkv_bias",
            lambda args, fields: bool(args.get("add_qkv_bias")) or fields.mlp_bias,
            lambda on, arch: {"add_qkv_bias": on and not arch.mlp_bias},
        ),
        "positions": Derived("position_embedding_type", _read_positions, _write_positions),
        "rope": Derived("rope setting", _read_rope, _write_rope),
        "windows": Derived("window_size", _read_windows, _write_windows),
        "kv_rank": _latent("kv_lora_rank", 32),
        "q_rank": _latent("q_lora_rank", 0),
        "rope_dim": _latent("qk_pos_emb_head_dim", 64),
        "value_dim": _latent("v_head_dim", 128),
        **{field: _when("expert_layers", setting) for field, setting in _MOE.items()},
        "prediction_layers": _when("prediction_layers", Key("mtp_num_layers", 0)),
        "extras": Derived("settings", _read_extras, lambda extras, arch: extras),
        "attention_dropout": Key("attention_dropout", 0.0),
        "hidden_dropout": Key("hidden_dropout", 0.0),
    },
    only={
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "heterogeneous_layers_config_path")),
        **dict.fromkeys(("experimental_attention_variant", "wide_residual_num_streams", "moe_latent_size")),
        **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")),
        **dict.fromkeys(("attention_output_gate", "enable_mhc_connections", "moe_shortcut_connection"), False),
        **dict.fromkeys(("use_mup", "mtp_use_repeated_layer", "moe_num_hash_layers"), False),
        "softmax_type": "vanilla",
    },
)
