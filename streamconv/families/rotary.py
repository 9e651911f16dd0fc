"""How the configs of transformers spell rotary positions and their scaling."""

import math
from typing import Any

from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.settings import Config, Derived, Fields
from streamconv.model.yarn import ORIGINAL_LENGTH

# The keys that transformers reads in each kind of scaling that Megatron has too.
SCALING_KEYS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH},
    "yarn": {"factor", "attention_factor", ORIGINAL_LENGTH, *yarn.DEFAULTS},
}
IDLE_SCALING_KEYS = (ORIGINAL_LENGTH, "finetuned")  # no library reads these for a kind that does not list them
SHARE = "partial_rotary_factor"
# These share the frequencies out among an image's axes. For text, all axes have the same positions.
OF_IMAGES = ("mrope_section", "mrope_interleaved")
DIGITS = 12


def rope(default_theta: float, share: float | None = None, default_scaling: Config | None = None) -> Derived:
    """The rope setting. transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters` too.

    `share` is the default part of each head that is rotated, in a family that honours another.
    """
    outer_keys = ("rope_theta",) if share is None else ("rope_theta", SHARE)

    def read(config: Config, fields: Fields) -> Rope:
        sections = [config.get("rope_parameters"), config.get("rope_scaling")]
        given = _merged(*(sections if any(sections) else [default_scaling]), {k: config.get(k) for k in outer_keys})
        for key in OF_IMAGES:
            given.pop(key, None)
        theta, kind = float(given.pop("rope_theta", default_theta)), str(given.pop("rope_type", "default"))
        if theta <= 0:
            raise ValueError(f"rope_theta cannot be {theta:g}")
        rotated = given.pop(SHARE, share or 1)
        if rotated != 1 and share is None:
            raise ValueError(f"{SHARE} is not 1, which this family does not honour")
        if not 0 < rotated <= 1:
            raise ValueError(f"{SHARE} cannot be {rotated:g}")
        if kind in ("yarn", "llama3") and config.get(ORIGINAL_LENGTH):
            given[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
        if kind in ("yarn", "llama3", "linear") and not all(isinstance(v, int | float) for v in given.values()):
            raise ValueError(f"the rope's scaling must be numbers, and is {given!r:.120}")
        if kind in SCALING_KEYS:
            given = _known_scaling(kind, given)
        if kind == "linear" and given["factor"] == 1:
            kind = "default"
        if kind == "llama3":
            given.setdefault(ORIGINAL_LENGTH, fields.max_positions)
        if kind == "yarn":
            given = _read_yarn(given, fields.max_positions)
        return Rope(theta, kind, {} if kind == "default" else given, float(rotated))

    def write(value: Rope, architecture: Architecture) -> dict[str, Any]:
        numbers = _write_yarn(value.scaling) if value.kind == "yarn" else value.scaling
        is_scaled = value.kind != "default" or default_scaling
        scaling = {"rope_type": value.kind, "type": value.kind} | numbers if is_scaled else None
        return {"rope_theta": value.theta, "rope_scaling": scaling} | ({} if share is None else {SHARE: value.share})

    return Derived("rope setting", read, write, (*outer_keys, "rope_scaling", "rope_parameters", ORIGINAL_LENGTH))


def _merged(*parts: Config | None) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for part in parts:
        for key, value in (part or {}).items():
            key = "rope_type" if key == "type" else key
            if value is not None and key in given and given[key] != value:
                raise ValueError(f"{key} is given twice, as {given[key]!r:.40} and as {value!r:.40}")
            if value is not None:
                given[key] = value
    return given


def _known_scaling(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """The keys of a rope's scaling that have an effect. Raises ValueError for one that transformers does not read."""
    given = {key: value for key, value in given.items() if key in SCALING_KEYS[kind] or key not in IDLE_SCALING_KEYS}
    if not given.get("factor", 0) > 0:
        raise ValueError(f"the {kind} rope has no positive factor. Give --set rope_scaling.factor=N")
    for key in [key for key in given if key not in SCALING_KEYS[kind]]:
        problem = f"the rope's scaling has {key}, which transformers ignores. "
        problem += f"To do so too, give --set rope_scaling.{key}=null"
        if (kind, key) == ("yarn", "attn_factor"):
            factor = round(_growth(given["factor"], 1) * given[key], DIGITS)
            problem += f". vLLM applies it. For that model, also give --set rope_scaling.attention_factor={factor}"
        raise ValueError(problem)
    return given


def _read_yarn(given: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """YaRN's parameters in full. An `attention_factor` becomes the `mscale` that has the same effect."""
    scaling = yarn.DEFAULTS | {ORIGINAL_LENGTH: max_positions} | given
    factor, stated = scaling["factor"], scaling.pop("attention_factor", None)
    if stated is not None and factor > 1:
        growth = stated * _growth(factor, scaling["mscale_all_dim"])
        scaling["mscale"] = round((growth - 1) / (0.1 * math.log(factor)), DIGITS - 3)
    elif stated not in (None, 1):
        raise ValueError(
            "attention_factor scales a YaRN rope of factor 1. Give --set rope_scaling.attention_factor=null"
        )
    elif not given.get("mscale_all_dim"):  # transformers uses the two together or not at all
        scaling["mscale"] = 1
    elif not given.get("mscale"):
        raise ValueError(
            "mscale_all_dim has no mscale, which each library reads in another way. Give --set rope_scaling.mscale=X"
        )
    return scaling


def _write_yarn(scaling: dict[str, Any]) -> dict[str, Any]:
    mscale, all_dim = scaling["mscale"], scaling["mscale_all_dim"]
    if (mscale and all_dim) or (mscale, all_dim) == (1, 0):
        return scaling
    ratio = _growth(scaling["factor"], mscale) / _growth(scaling["factor"], all_dim)
    return scaling | {"attention_factor": round(ratio, DIGITS)}


def _growth(factor: float, mscale: float) -> float:
    """By how much YaRN lengthens queries and keys."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0
