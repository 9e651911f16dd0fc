"""Llama: RMS norms, rotary positions, grouped queries and a gated MLP."""

from streamconv.families.spellings import ACTIVATIONS, head_count, rope, swiglu, width_per_head
from streamconv.model.family import BridgeImport, Family
from streamconv.model.settings import Key

BRIDGE_FUSIONS = {"bias_activation_fusion": True, "bias_dropout_fusion": True, "persist_layer_norm": True}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    since=(0, 1),
    bridge=BridgeImport(fields={**BRIDGE_FUSIONS, "apply_rope_fusion": True}),
    settings={
        "layers": Key("num_hidden_layers", 32),
        "hidden": Key("hidden_size", 4096),
        "heads": Key("num_attention_heads", 32),
        "kv_heads": Key("num_key_value_heads", head_count),
        "head_dim": Key("head_dim", width_per_head),
        "ffn": Key("intermediate_size", 11008),
        "vocab": Key("vocab_size", 32000),
        "max_positions": Key("max_position_embeddings", 2048),
        "tied": Key("tie_word_embeddings", False),
        "norm_eps": Key("rms_norm_eps", 1e-6),
        "activation": Key("hidden_act", "silu", choices=ACTIVATIONS),
        "qkv_bias": Key("attention_bias", False),
        "out_bias": Key("attention_bias", False),
        "mlp_bias": Key("mlp_bias", False),
        "rope": rope(10_000),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    only={"partial_rotary_factor": 1, "rope_interleaved": False},
    classifiers={"sequence": "score", "token": "score"},
    has_score_bias_key=True,
    base="model.",
    modules={"embedding": "embed_tokens", "final_norm": "norm"},
    layers="layers",
    layer={
        "attention_norm": "input_layernorm",
        "attention.q": "self_attn.q_proj",
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        ("mlp_norm", "moe_norm"): "post_attention_layernorm",
        **swiglu("mlp", "mlp"),
    },
)
