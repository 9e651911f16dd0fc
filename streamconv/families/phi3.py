"""Phi-3 and Phi-4: Mistral with queries, keys and values in one tensor, and gate and up in another."""

from msgspec.structs import replace

from streamconv.families.mistral import MISTRAL
from streamconv.families.spellings import counts, head_count, rope, vocab_without_padding_token, windows
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Config, Fields, Key

ROPE = rope(10_000, share=1.0)


def _read_rope(config: Config, fields: Fields) -> object:
    """Its only scaling is LongRoPE, which early configs call su."""
    for key in "rope_parameters", "rope_scaling":
        kind = (config.get(key) or {}).get("rope_type") or (config.get(key) or {}).get("type")
        if kind not in (None, "default", "longrope", "su"):
            raise ValueError(f"{key} is of the kind {kind!r:.40}. Phi-3 has only LongRoPE")
    return ROPE.read(config, fields)


PHI3 = MISTRAL.variant(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    since=(0, 2),
    bridge=BridgeImport(has_converter=False),
    settings={
        **counts(hidden=3072, ffn=8192, max_positions=4096),
        "vocab": vocab_without_padding_token(32064),
        "kv_heads": Key("num_key_value_heads", head_count),
        "norm_eps": Key("rms_norm_eps", 1e-5),
        "rope": replace(ROPE, read=_read_rope),
        "windows": windows(None),
    },
    only={"lm_head_bias": False},
    inert=("full_attn_mod", "interpolate_factor"),
    layer={
        ("attention.q", "attention.k", "attention.v"): "self_attn.qkv_proj",
        ("mlp.gate", "mlp.up"): "mlp.gate_up_proj",
    },
)
