"""--set: a config with some keys changed."""

from collections.abc import Mapping
from typing import Any

from streamconv.errors import RefusedError

THETA, SCALING, PARAMETERS = "rope_theta", "rope_scaling", "rope_parameters"
LOCAL_THETA = "rope_local_base_freq"  # of Gemma 3's sliding layers, in transformers 4
KINDS = ("rope_type", "type")
SHARE, TEXT = "partial_rotary_factor", "text_config"
NO_SCALING = (THETA, SHARE, "mrope_section", "mrope_interleaved")  # transformers 5 keeps these in the same section
BY_LAYER: tuple[str, ...] = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern", "no_rope_layers")
BY_LAYER += ("layers_block_type", "hybrid_override_pattern")


def overridden(config: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The config with these keys. `section.key` is a key within a section, and there a null removes it."""
    changed = dict(config)
    for key, value in sorted(keys.items(), key=lambda item: (item[0].count("."), item[0] == THETA)):
        section, _, name = (key := in_its_section(changed, key)).partition(".")
        parameters = changed[PARAMETERS] if isinstance(changed.get(PARAMETERS), dict) else {}
        kinds_of_layer = [kind for kind, rope in parameters.items() if isinstance(rope, dict)]
        if kinds_of_layer and section in (THETA, LOCAL_THETA, SCALING, PARAMETERS):
            if section != PARAMETERS or (name and name.partition(".")[0] not in kinds_of_layer):
                kind = "sliding_attention" if section == LOCAL_THETA else kinds_of_layer[0]
                raise RefusedError(
                    f"--set {key} means nothing: this config has a rope for each kind of layer. "
                    f"Give the whole path, as in --set {PARAMETERS}.{kind}.{THETA}=N."
                )
            changed = _with_key(changed, key, value)
        elif name and isinstance(inner := changed.get(section), dict) and section == TEXT:
            changed[section] = overridden(inner, {name: value})
        elif key == SHARE and SHARE in parameters:
            changed |= _with_rope(changed, PARAMETERS, SHARE, value) | ({SHARE: value} if SHARE in changed else {})
        elif section in (THETA, SCALING, PARAMETERS):
            changed |= _with_rope(changed, section, name, value)
        else:
            changed = _with_key(changed, key, value)
    return changed


def in_its_section(config: Mapping[str, Any], key: str) -> str:
    """The key, with `text_config.` before it if the config has its language model there, and else without."""
    text, first = config.get(TEXT), key.partition(".")[0]
    if not isinstance(text, dict):
        return key.removeprefix(f"{TEXT}.")
    is_of_text = first in text or first in (THETA, LOCAL_THETA, SCALING, PARAMETERS, SHARE)
    return f"{TEXT}.{key}" if is_of_text and first not in config else key


def with_lists_cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """The config with each list of its layers cut to the first so many. transformers rejects a longer one."""
    if isinstance(config.get(TEXT), dict):
        return config | {TEXT: with_lists_cut(config[TEXT], layers)}
    lists = [key for key in BY_LAYER if isinstance(config.get(key), list | str)]
    return config | {key: config[key][:layers] for key in lists}


def _with_key(holder: dict[str, Any], key: str, value: Any, is_section: bool = False) -> dict[str, Any]:
    section, dot, rest = key.partition(".")
    if dot and key not in holder:
        if not isinstance(inner := holder.get(section) or {}, dict):
            raise RefusedError(f"--set {key} means nothing: {section} is no section of the config. Set it whole.")
        return holder | {section: _with_key(inner, rest, value, is_section=True)}
    if value is None and is_section:
        return {name: item for name, item in holder.items() if name != key}
    return holder | {key: value}


def _with_rope(config: dict[str, Any], section: str, name: str, value: Any) -> dict[str, Any]:
    """The rope's keys after one change, which may be given in the spelling of transformers 4 or 5."""
    parts = [config.get(PARAMETERS), config.get(SCALING)]
    rope = {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}
    if config.get(THETA) is not None:
        rope[THETA] = config[THETA]
    if section == THETA or name:
        names = KINDS if name in KINDS else (name or THETA,)
        for key in names:
            rope = _with_key(rope, key, value, is_section=True)
    elif isinstance(value, dict | None):
        rope = {key: rope[key] for key in NO_SCALING if key in rope} | (value or {})
    else:
        raise RefusedError(f'--set {section} must be null or a mapping, such as {{"rope_type":"linear","factor":2.0}}.')
    scaling = {key: item for key, item in rope.items() if key != THETA}
    spelt = {
        THETA: rope.get(THETA),
        SCALING: scaling or None,
        PARAMETERS: rope if rope.keys() & KINDS else rope | {KINDS[0]: "default"},
    }
    if config.get(PARAMETERS):
        return {key: item for key, item in spelt.items() if config.get(key) is not None}
    return {key: spelt[key] for key in (THETA, SCALING) if key in config or spelt[key] is not None}
