"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of their biases."""

from streamconv.families.qwen2 import QWEN2
from streamconv.model.settings import Key

QWEN3 = QWEN2.variant(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    since=(0, 1),
    bridge=QWEN2.bridge,
    settings={
        "head_dim": Key("head_dim", 128),
        "qkv_bias": Key("attention_bias", False),
        "out_bias": Key("attention_bias", False),
        "qk_norm": True,
    },
    layer={"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"},
)
