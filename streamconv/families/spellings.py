"""Settings and names that many families of transformers spell alike."""

from collections.abc import Callable
from typing import Any

from streamconv.families.rotary import rope as rope
from streamconv.model.architecture import Architecture
from streamconv.model.family import Names
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, Settings

ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "squared_relu", "gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")

USUAL_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "max_positions": "max_position_embeddings",
    "expert_ffn": "moe_intermediate_size",
    "top_k": "num_experts_per_tok",
}
NO_BIASES: Settings = {"qkv_bias": False, "out_bias": False, "mlp_bias": False}
FLASH_ATTENTION = {"_target_": "megatron.core.transformer.enums.AttnBackend", "_call_": True, "_args_": [1]}
EVERY_LAYER = Derived("layers with experts", lambda config, fields: tuple(range(fields.layers)))

# The other form that transformers saves experts in: all of them in one tensor, each one's gate before its up.
FUSED_EXPERTS: Names = {
    "router": "mlp.gate",
    ("experts.gate", "experts.up"): Rule("mlp.experts.gate_up_proj", bare=True),
    "experts.down": Rule("mlp.experts.down_proj", bare=True),
}


def width_per_head(fields: Fields) -> int:
    return int(fields.hidden // fields.heads)


def head_count(fields: Fields) -> int:
    return int(fields.heads)


def kv_heads(default: int) -> Key:
    return Key("num_key_value_heads", default, null=head_count)


def swiglu(prefix: str, name: str) -> Names:
    return {f"{prefix}.{part}": f"{name}.{part}_proj" for part in ("gate", "up", "down")}


def counts(**defaults: int) -> Settings:
    """The settings of these sizes under their usual keys, with a family's defaults."""
    return {field: Key(USUAL_KEYS[field], default) for field, default in defaults.items()}


def vocab_without_padding_token(default: int) -> Derived:
    """The vocabulary of a family whose default padding token lies beyond a smaller one, which then would not load."""
    key = Key("vocab_size", default)
    return Derived(key.name, key.read, lambda size, arch: {key.name: size, "pad_token_id": None})


def first_dense_layers(default: int) -> Derived:
    """The layers with experts: all after the first few."""
    return Derived(
        "first_k_dense_replace",
        lambda config, fields: tuple(range(config.get("first_k_dense_replace", default), fields.layers)),
        lambda sparse, arch: {"first_k_dense_replace": arch.layers - len(sparse)},
    )


def shared_experts(default: int) -> Derived:
    """The width of the shared expert, as a number of routed ones."""
    return Derived(
        "n_shared_experts",
        lambda config, fields: (config.get("n_shared_experts", default) or 0) * fields.expert_ffn,
        lambda width, arch: {"n_shared_experts": width // (arch.expert_ffn or 1)},
    )


def listed_expert_layers(dense: Callable[[Config], int]) -> Derived:
    """The layers with experts in `mlp_layer_types`, or else all after the first `dense(config)`.

    Serving engines read only first_k_dense_replace, so that is written too.
    """
    listed = marked_layers("mlp_layer_types", "sparse", "dense", lambda config, n: n >= dense(config))

    def write(sparse: tuple[int, ...], arch: Architecture) -> dict[str, Any]:
        return listed.write(sparse, arch) | {"first_k_dense_replace": min(sparse, default=arch.layers)}

    return Derived(listed.name, listed.read, write, ("first_k_dense_replace",))


def marked_layers(key: str, marked: str, other: str, default: Callable[[Config, int], bool], *keys: str) -> Derived:
    """The layers that have the word `marked` in the list under `key`. Without it, `default` decides from `keys`."""

    def read(config: Config, fields: Fields) -> tuple[int, ...]:
        words = config.get(key) or [marked if default(config, n) else other for n in range(fields.layers)]
        if len(words) < fields.layers or not set(words) <= {marked, other}:
            raise ValueError(f"{key} must have {marked} or {other} for each of the {fields.layers} layers")
        return tuple(n for n in range(fields.layers) if words[n] == marked)

    def write(layers: tuple[int, ...], arch: Architecture) -> dict[str, Any]:
        return {key: [marked if n in layers else other for n in range(arch.layers)]}

    return Derived(key, read, write, keys)


def windows(default: int | None, switch: str = "", slides: Callable[[Config, int], bool] | None = None) -> Derived:
    """The sliding window setting. The key `switch` turns it on. With `slides`, it or `layer_types` picks the layers."""

    def read(config: Config, fields: Fields) -> tuple[int, ...]:
        size = (config.get("sliding_window", default) or 0) if not switch or config.get(switch) else 0
        layers = range(fields.layers)
        if slides and config.get("layer_types"):
            return tuple(size if config["layer_types"][layer] == "sliding_attention" else 0 for layer in layers)
        return tuple(size if not slides or slides(config, layer) else 0 for layer in layers)

    def write(value: tuple[int, ...], architecture: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {"sliding_window": max(value, default=0) or None} | (
            {switch: any(value)} if switch else {}
        )
        if slides and any(value):
            config["layer_types"] = ["sliding_attention" if size else "full_attention" for size in value]
        return config

    keys = (*([switch] if switch else []), *(["layer_types", "max_window_layers"] if slides else []))
    return Derived("sliding_window", read, write, keys)
