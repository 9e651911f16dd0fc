"""Qwen3.5 without its vision tower: the same as Qwen3.5-MoE, with a dense MLP."""

from streamconv.blocks.moe import Moe
from streamconv.families.qwen3_5_moe_text import IN_BRIDGE, QWEN3_5_MOE_TEXT
from streamconv.families.spellings import counts

QWEN3_5_TEXT = QWEN3_5_MOE_TEXT.without(Moe).variant(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE.having(mtp_hybrid_override_pattern="*-"),
    settings=counts(layers=32, hidden=4096, kv_heads=4, ffn=12288),
)
