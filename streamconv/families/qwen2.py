"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a window in the later layers."""

from streamconv.families.llama import LLAMA
from streamconv.families.spellings import kv_heads, windows
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key

QWEN2 = LLAMA.variant(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    since=(0, 1),
    bridge=BridgeImport(fields={"autocast_dtype": "bfloat16"}),
    settings={
        "kv_heads": kv_heads(32),
        "ffn": Key("intermediate_size", 22016),
        "vocab": Key("vocab_size", 151936),
        "max_positions": Key("max_position_embeddings", 32768),
        "qkv_bias": True,
        "out_bias": False,
        "mlp_bias": False,
        "windows": windows(4096, "use_sliding_window", lambda config, n: n >= config.get("max_window_layers", 28)),
    },
    inert=("use_mrope",),
    noted={"dual_chunk_attention_config": None},  # vLLM applies it, to very long prompts
)
