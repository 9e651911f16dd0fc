"""Mistral: Llama without biases, and with one sliding window for all layers."""

from streamconv.families.llama import LLAMA
from streamconv.families.spellings import kv_heads, windows
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key

MISTRAL = LLAMA.variant(
    model_type="mistral",
    architecture="MistralForCausalLM",
    since=(0, 1),
    bridge=BridgeImport(),
    settings={
        "kv_heads": kv_heads(8),
        "ffn": Key("intermediate_size", 14336),
        "max_positions": Key("max_position_embeddings", 131072),
        "qkv_bias": False,
        "out_bias": False,
        "mlp_bias": False,
        "windows": windows(4096),
    },
    only={"layer_types": None},  # with these, transformers builds a Ministral
)
