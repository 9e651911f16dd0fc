"""Seed-OSS: Llama whose attention has a bias on its input, and another key for the bias on its output."""

from streamconv.families.llama import LLAMA
from streamconv.families.spellings import counts, kv_heads, width_per_head
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key

SEED_OSS = LLAMA.variant(
    model_type="seed_oss",
    architecture="SeedOssForCausalLM",
    since=(0, 2),
    bridge=BridgeImport(has_converter=False),
    settings={
        **counts(layers=64, heads=80, ffn=27648, vocab=155136, max_positions=524288),
        "kv_heads": kv_heads(8),
        "head_dim": Key("head_dim", 128, null=width_per_head),
        "qkv_bias": Key("attention_bias", True),
        "out_bias": Key("attention_out_bias", False),
        "attention_dropout": Key("attention_dropout", 0.1),
        "hidden_dropout": Key("residual_dropout", 0.1),
    },
)
