"""YaRN's parameters, by the names of transformers, and Megatron's args for them."""

from collections.abc import Mapping
from typing import Any

from streamconv.model.architecture import Rope

ORIGINAL_LENGTH, BETAS = "original_max_position_embeddings", ("beta_fast", "beta_slow")
DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": 1, "mscale_all_dim": 0}
# Each kind of attention has args of its own for the others.
MEGATRON_ARGS = {"factor": "rotary_scaling_factor", "mscale": "mscale", "mscale_all_dim": "mscale_all_dim"}
MEGATRON_LENGTH = {ORIGINAL_LENGTH: 4096}


def from_args(args: Mapping[str, Any], keys: Mapping[str, str], theta: float) -> Rope:
    """The rope of a model that Megatron builds with YaRN. At factor 1 that is the plain one."""
    given = {name: args[key] for name, key in keys.items() if args.get(key) is not None}
    if "factor" not in given:
        raise ValueError(f"{keys['factor']} is missing, and the rope is YaRN")
    if given["factor"] == 1:
        return Rope(theta)
    return Rope(theta, "yarn", DEFAULTS | MEGATRON_LENGTH | given)


def to_args(rope: Rope, keys: Mapping[str, str]) -> dict[str, Any]:
    """Megatron's args for a YaRN rope. Usual values are left out where older releases have no flag for them."""
    usual = {name: DEFAULTS[name] for name in ("truncate", *BETAS)} | MEGATRON_LENGTH
    return {key: rope.scaling.get(name) for name, key in keys.items() if rope.scaling.get(name) != usual.get(name)}
