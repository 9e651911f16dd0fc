"""Settings and names that many families of transformers spell alike."""

from collections.abc import Callable
from typing import Any

from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.family import Names
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key
from streamconv.model.yarn import ORIGINAL_LENGTH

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


def rope(default_theta: float) -> Derived:
    """The rope setting. transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters` too."""

    def read(config: Config, fields: Fields) -> Rope:
        given: dict[str, Any] = {}
        for part in config.get("rope_parameters"), config.get("rope_scaling"), {"rope_theta": config.get("rope_theta")}:
            for key, value in (part or {}).items():
                key = "rope_type" if key == "type" else key
                if value is not None and given.setdefault(key, value) != value:
                    raise ValueError(f"{key} is given twice, as {given[key]!r:.40} and as {value!r:.40}")
        theta, kind = float(given.pop("rope_theta", default_theta)), str(given.pop("rope_type", "default"))
        if given.pop("partial_rotary_factor", 1) != 1:
            raise ValueError("partial_rotary_factor is not 1, which this family does not honour")
        if kind in ("yarn", "llama3") and config.get(ORIGINAL_LENGTH):
            given[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
        if kind in ("yarn", "llama3", "linear") and not all(isinstance(v, int | float) for v in given.values()):
            raise ValueError(f"the rope's scaling must be numbers, and is {given!r:.120}")
        if kind == "llama3":
            given.setdefault(ORIGINAL_LENGTH, fields.max_positions)
        if kind == "yarn":
            if not given.get("mscale_all_dim"):  # transformers uses the two together or not at all
                given["mscale"] = 1
            elif not given.get("mscale"):
                raise ValueError("mscale_all_dim has no mscale, which each library reads in another way")
            given = yarn.DEFAULTS | {ORIGINAL_LENGTH: fields.max_positions} | given
        return Rope(theta, kind, {} if kind == "default" else given)

    def write(value: Rope, architecture: Architecture) -> dict[str, Any]:
        scaling = None if value.kind == "default" else {"rope_type": value.kind, "type": value.kind} | value.scaling
        return {"rope_theta": value.theta, "rope_scaling": scaling}

    return Derived("rope setting", read, write, ("rope_theta", "rope_scaling", "rope_parameters", ORIGINAL_LENGTH))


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
