"""Settings and names that many families of transformers spell alike."""

from collections.abc import Callable
from typing import Any

from streamconv.families.rotary import rope as rope
from streamconv.model.architecture import Architecture
from streamconv.model.family import Names
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key

ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "squared_relu", "gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")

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
