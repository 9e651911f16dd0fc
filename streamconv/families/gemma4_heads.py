"""How Gemma 4's config spells the heads and the rope of each kind of layer."""

from typing import Any

from streamconv.blocks.post_norm_layer import FULL, SLIDING
from streamconv.families.rotary import SHARE
from streamconv.model.architecture import Rope
from streamconv.model.settings import Config, Derived, Fields, Settings

BY_LAYER, ROPES = "per_layer_config", "rope_parameters"
WIDTH, KV_HEADS = "global_head_dim", "num_global_key_value_heads"
USUAL_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, SHARE: 0.25},
}


def _full_heads(config: Config, fields: Fields) -> dict[str, Any]:
    """The keys that have other values in the layers without a window. transformers saves them for each layer."""
    if BY_LAYER not in config:
        kv_heads = config.get(KV_HEADS) if fields.keys_are_values else None
        return {"head_dim": config.get(WIDTH, 512), "num_key_value_heads": kv_heads or fields.kv_heads}
    usual = {"head_dim": fields.head_dim, "num_key_value_heads": fields.kv_heads}
    given = {int(layer): keys for layer, keys in (config[BY_LAYER] or {}).items()}
    each = [usual | given.get(layer, {}) for layer in range(fields.layers)]
    if each[-1].keys() != usual.keys() or each != [usual if window else each[-1] for window in fields.windows]:
        raise ValueError(f"{BY_LAYER} may change only the heads, and alike in all that layer_types calls {FULL}")
    return dict(each[-1])


def _write_kv_heads(count: int, arch: Any) -> dict[str, Any]:
    if arch.keys_are_values or count == arch.kv_heads:
        return {KV_HEADS: count}
    heads = {"head_dim": arch.full_head_dim, "num_key_value_heads": count}
    return {BY_LAYER: {str(layer): heads for layer, window in enumerate(arch.windows) if not window}}


def _rope(kind: str, config: Config) -> Rope:
    """A proportional rope rotates a share of the frequencies of a whole head. The default one rotates them all."""
    given = (config.get(ROPES) or USUAL_ROPES)[kind]
    name = given.get("rope_type", given.get("type", "default"))
    share = given.get(SHARE, 1.0) if name == "proportional" else 1.0
    is_known = name == "default" or (name == "proportional" and given.get("factor", 1) == 1)
    if not (is_known and given["rope_theta"] > 0 and 0 < share <= 1) or (kind == SLIDING and share != 1):
        raise ValueError(f"{ROPES} has {given!r:.120} for {kind}, which streamconv cannot carry")
    return Rope(float(given["rope_theta"]), USUAL_ROPES[kind]["rope_type"], share=float(share))


def _write_ropes(full: Rope, arch: Any) -> dict[str, Any]:
    sliding = USUAL_ROPES[SLIDING] | {"rope_theta": arch.sliding_rope.theta}
    return {ROPES: {SLIDING: sliding, FULL: USUAL_ROPES[FULL] | {"rope_theta": full.theta, SHARE: full.share}}}


HEADS: Settings = {
    "full_head_dim": Derived(
        WIDTH, lambda config, f: _full_heads(config, f)["head_dim"], lambda width, arch: {WIDTH: width}, (BY_LAYER,)
    ),
    "full_kv_heads": Derived(
        KV_HEADS, lambda config, f: _full_heads(config, f)["num_key_value_heads"], _write_kv_heads, (BY_LAYER,)
    ),
    "rope": Derived(ROPES, lambda config, fields: _rope(FULL, config), _write_ropes),
    "sliding_rope": Derived(ROPES, lambda config, fields: _rope(SLIDING, config)),
}
