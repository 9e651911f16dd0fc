"""Gemma 3's language model: norms of 1 + w around each attention and MLP, and five sliding layers to a full one."""

import math
from typing import Any

from streamconv.blocks.post_norm_layer import FULL, PROVIDERS, SLIDING
from streamconv.families.gemma_layers import GEMMA, windows
from streamconv.families.spellings import FLASH_ATTENTION, counts, rope
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Config, Derived, Fields

SCALAR, PERIOD = "query_pre_attn_scalar", "sliding_window_pattern"


def _rope(kind: str, theta_key: str, theta: float) -> Derived:
    """The rope of one kind of layer. In the spelling of transformers 4, only the full layers' can be scaled."""
    plain = rope(theta)

    def read(config: Config, fields: Fields) -> object:
        given = (config.get("rope_parameters") or {}).get(kind) or {"rope_type": "default"}
        scaling = (config.get("rope_scaling") or {}) if kind == FULL else {}
        return plain.read({"rope_parameters": {"rope_theta": config.get(theta_key)} | given | scaling}, fields)

    def write(value: Any, arch: Any) -> dict[str, Any]:
        return plain.write(value, arch) if kind == FULL else {theta_key: value.theta}

    return Derived("rope setting", read, write, (theta_key, "rope_parameters", "rope_scaling"))


def _read_scale(config: Config, fields: Fields) -> float:
    if (scalar := config.get(SCALAR, 256)) <= 0:
        raise ValueError(f"{SCALAR} cannot be {scalar}")
    return 1 / math.sqrt(scalar)


IN_BRIDGE = BridgeImport(config_class=PROVIDERS[0], builder="").having(
    attention_backend=FLASH_ATTENTION, autocast_dtype=None, deallocate_pipeline_outputs=True
)
GEMMA3_TEXT = GEMMA.variant(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        **counts(layers=26, vocab=262208),
        "post_norms": "gemma3",
        "norm_plus_one": True,
        "windows": windows(4096, lambda config: config.get(PERIOD, 6), PERIOD),
        "rope": _rope(FULL, "rope_theta", 1_000_000),
        "sliding_rope": _rope(SLIDING, "rope_local_base_freq", 10_000),
        "attention_scale": Derived(SCALAR, _read_scale, lambda scale, a: {SCALAR: round(scale**-2) if scale else 256}),
    },
    only={"final_logit_softcapping": None, "use_bidirectional_attention": False},
    inert=(f"_{PERIOD}",),
    noted={"attn_logit_softcapping": None},
)
