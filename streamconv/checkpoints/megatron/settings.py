"""How Megatron's `args` spell the settings that all models have. Each block adds its own, and may override these."""

from collections.abc import Iterable

from streamconv.checkpoints.megatron import hybrid
from streamconv.checkpoints.megatron.pinned_args import EXTRAS
from streamconv.families.spellings import width_per_head
from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.block import Args, Block, Kinds, shipped_kinds
from streamconv.model.settings import Config, Derived, Dialect, Fields, Key, Setting, Settings, unless_usual

# Megatron has no flag for this. The launcher adds one, and so it is saved with the rest.
ACTIVATION = "streamconv_activation"
# The user's own blocks in a model that streamconv wrote. Without their family, their settings would mean nothing.
OWN_BLOCKS = "streamconv_blocks"
OURS = (OWN_BLOCKS, hybrid.SAVED_PATTERN)  # these are checked apart from the settings
# Megatron's llama3 scaling takes the factor alone.
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
YARN_ARGS = yarn.MEGATRON_ARGS | {name: f"yarn_{name}" for name in (yarn.ORIGINAL_LENGTH, *yarn.BETAS)}
YARN_ARGS |= {"truncate": "yarn_correction_range_round_to_int"}


def dialect_for(arch: Architecture) -> Dialect:
    return dialect_with(arch.KINDS, [type(block) for block in arch.used])


def dialect_with(kinds: Kinds, used: Iterable[type[Block]]) -> Dialect:
    """The settings of a model that has the `used` kinds of block. `args_account` adds what reading a run needs."""

    def read_extras(args: Config, fields: Fields) -> Args:
        extras = {key: args[key] for key, usual in EXTRAS.items() if args.get(key) not in (None, usual, ["local"])}
        return extras | {key: value for kind in kinds for key, value in kind.extras(args, fields).items()}

    settings: dict[str, Setting] = dict(SHARED)
    for spelt in *(kind.ARGS_OF_ANY_MODEL for kind in kinds), *(kind.ARGS for kind in used):
        settings |= spelt
    settings |= {"extras": Derived("settings", read_extras, lambda extras, arch: extras), **DROPOUTS}
    return Dialect(settings, own_kinds=kinds[len(shipped_kinds()) :])


def _is_of_legacy_model(args: Config) -> bool:
    """Whether the run built the legacy model. Megatron Core's was a choice from 0.4, and the default from 0.8."""
    if "deprecated_use_mcore_models" in args:
        return bool(args.get("use_legacy_models"))
    return not args.get("use_mcore_models")


def _read_activation(args: Config, fields: Fields) -> str:
    """The name of the activation that the args select.

    GELU is the tanh approximation where the fused bias-GELU kernel runs, which is on by default. Only the legacy
    model reads openai_gelu and onnx_safe.
    """
    flagged = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu"}
    if _is_of_legacy_model(args):
        flagged = {"openai_gelu": "gelu_tanh", "onnx_safe": "gelu"} | flagged
    gelu = "gelu_tanh" if args.get("bias_gelu_fusion", True) and fields.mlp_bias else "gelu"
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
    if flag == "swiglu" and arch.up_offset:
        args["bias_swiglu_fusion"] = False  # Megatron refuses that kernel with an offset
    return args if has_flag else args | {ACTIVATION: name}


def _read_positions(args: Config, fields: Fields) -> str:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    known = {None: "learned", "learned_absolute": "learned", "rope": "rope", "yarn": "rope", "none": "none"}
    if kind not in list(known):
        raise ValueError(f"position_embedding_type is {kind!r:.40}, which streamconv does not know")
    return known[kind]


def _write_positions(kind: str, arch: Architecture) -> Args:
    rotary = "yarn" if arch.rope.kind == "yarn" else "rope"
    return {"position_embedding_type": {"rope": rotary, "none": "none"}.get(kind, "learned_absolute")}


def _read_rope(args: Config, fields: Fields) -> Rope:
    theta = float(args.get("rotary_base") or 10_000)
    if args.get("position_embedding_type") == "yarn":  # even at factor 1, it reads none of the args below
        return yarn.from_args(args, YARN_ARGS, theta)
    linear, llama3 = args.get("rotary_seq_len_interpolation_factor") or 1, args.get("use_rope_scaling")
    if linear != 1 and llama3:
        raise ValueError("use_rope_scaling and rotary_seq_len_interpolation_factor are both set")
    share = float(args.get("rotary_percent") or 1)
    if linear != 1:
        return Rope(theta, "linear", {"factor": linear}, share)
    if llama3:
        return Rope(theta, "llama3", LLAMA3 | {"factor": args.get("rope_scaling_factor", 8.0)}, share)
    return Rope(theta, share=share)


def without_unread_scaling(args: Args) -> Args:
    """The args without what YaRN hides. A reshard writes YaRN at factor 1 as the plain rope."""
    if args.get("position_embedding_type") != "yarn":
        return args
    plain = {"rotary_seq_len_interpolation_factor": None, "rotary_percent": 1.0}
    return args | {key: value for key, value in plain.items() if args.get(key)}


def _write_rope(rope: Rope, arch: Architecture) -> Args:
    if arch.positions != "rope":
        return {}
    args: Args = {"rotary_base": int(rope.theta), "use_rope_scaling": rope.kind == "llama3"}
    if rope.kind == "yarn":
        return args | yarn.to_args(rope, YARN_ARGS)
    if rope.share != 1:
        args["rotary_percent"] = rope.share
    factor = rope.scaling.get("factor", 1)
    by_kind = {
        "llama3": {"rope_scaling_factor": factor},
        "linear": {"rotary_seq_len_interpolation_factor": int(factor)},
    }
    return args | by_kind.get(rope.kind, {})


def _read_layers_without_rope(args: Config, fields: Fields) -> tuple[int, ...]:
    marks = hybrid.for_each_layer(args.get("no_rope_freq") or [0] * fields.layers, 1, fields.layers)
    return tuple(n for n in range(fields.layers) if marks[n])


def _write_layers_without_rope(layers: tuple[int, ...], arch: Architecture) -> Args:
    return {"no_rope_freq": [int(n in layers) for n in range(arch.layers)]} if layers else {}


def _read_windows(args: Config, fields: Fields) -> tuple[int, ...]:
    window = args.get("window_size")
    if window and window[1] > 0:
        raise ValueError(f"window_size is {window!r:.40}, which lets a token attend to later ones")
    if not window or window[0] < 0:
        return ()
    # Megatron counts the tokens before the current one.
    slides = hybrid.for_each_layer(args.get("window_attn_skip_freq") or [1] * fields.layers, 0, fields.layers)
    return tuple(window[0] + 1 if slides[n] else 0 for n in range(fields.layers))


def _write_windows(windows: tuple[int, ...], arch: Architecture) -> Args:
    if not any(windows):
        return {}
    return {
        "window_size": (max(windows) - 1, 0),
        "window_attn_skip_freq": None if all(windows) else [1 if size else 0 for size in windows],
    }


ACTIVATION_ARGS = (ACTIVATION, "squared_relu", "quick_geglu", "bias_gelu_fusion", "openai_gelu", "onnx_safe")
ROPE_ARGS: tuple[str, ...] = (
    "rotary_base",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    "rope_scaling_factor",
)
ROPE_ARGS += ("rotary_percent",)
SHARED: Settings = {
    "layers": Key("num_layers"),
    **hybrid.SETTINGS,
    "hidden": Key("hidden_size"),
    "heads": Key("num_attention_heads"),
    "kv_heads": Derived(
        "num_query_groups",
        lambda args, fields: args["num_query_groups"] if args.get("group_query_attention") else fields.heads,
        lambda count, arch: {"group_query_attention": count != arch.heads, "num_query_groups": count},
        keys=("group_query_attention",),
    ),
    "head_dim": Derived(
        "kv_channels",
        lambda args, fields: args.get("kv_channels") or width_per_head(fields),
        lambda size, arch: {"kv_channels": size},
    ),
    "ffn": Key("ffn_hidden_size"),
    "vocab": Key("vocab_size"),
    "max_positions": Key("max_position_embeddings"),
    "tied": Key("untie_embeddings_and_output_weights", False, choices={False: True, True: False}),
    "norm": Key("normalization", "LayerNorm", choices={"LayerNorm": "layer", "RMSNorm": "rms"}),
    "norm_eps": Key("norm_epsilon", 1e-5, aliases=("layernorm_epsilon",)),
    "norm_plus_one": unless_usual(Key("apply_layernorm_1p", False)),
    "qk_norm": Key("qk_layernorm", False),
    "activation": Derived("activation setting", _read_activation, _write_activation, ACTIVATION_ARGS),
    "gated": Derived("swiglu", lambda args, fields: bool(args.get("swiglu") or args.get("quick_geglu"))),
    "activation_limit": unless_usual(Key("activation_func_clamp_value", 0.0)),
    "up_offset": unless_usual(Key("glu_linear_offset", 0.0)),
    "out_bias": Key("add_bias_linear", True),
    "mlp_bias": Key("add_bias_linear", True),
    "qkv_bias": Derived(
        "add_qkv_bias",
        lambda args, fields: bool(args.get("add_qkv_bias")) or fields.mlp_bias,
        lambda is_on, arch: {"add_qkv_bias": is_on and not arch.mlp_bias},
    ),
    "positions": Derived(
        "position_embedding_type", _read_positions, _write_positions, ("use_rotary_position_embeddings",)
    ),
    "rope": Derived("rope setting", _read_rope, _write_rope, (*ROPE_ARGS, *YARN_ARGS.values())),
    "layers_without_rope": Derived("no_rope_freq", _read_layers_without_rope, _write_layers_without_rope),
    "windows": Derived("window_size", _read_windows, _write_windows, ("window_attn_skip_freq",)),
}
DROPOUTS: Settings = {"attention_dropout": Key("attention_dropout", 0.0), "hidden_dropout": Key("hidden_dropout", 0.0)}
