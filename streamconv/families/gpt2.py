"""GPT-2: layer norms, biases, learned positions, and linears that are stored as (inputs, outputs)."""

from streamconv.blocks.attention import QKV
from streamconv.families.spellings import ACTIVATIONS, head_count, width_per_head
from streamconv.model.family import Family
from streamconv.model.rules import Rule
from streamconv.model.settings import Derived, Key, also_read_as

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    since=(0, 1),
    formats=("megatron", "megatron-dist", "megatron-legacy", "flash-attn"),
    settings={
        "layers": also_read_as("num_hidden_layers", Key("n_layer", 12)),
        "hidden": also_read_as("hidden_size", Key("n_embd", 768)),
        "heads": also_read_as("num_attention_heads", Key("n_head", 12)),
        "kv_heads": Derived("kv_heads", lambda config, fields: head_count(fields)),
        "head_dim": Derived("head_dim", lambda config, fields: width_per_head(fields)),
        "ffn": Key("n_inner", lambda fields: 4 * fields.hidden),
        "vocab": Key("vocab_size", 50257),
        "max_positions": also_read_as("max_position_embeddings", Key("n_positions", 1024)),
        "tied": Key("tie_word_embeddings", True),
        "norm": "layer",
        "norm_eps": Key("layer_norm_epsilon", 1e-5),
        "activation": Key("activation_function", "gelu_new", choices=ACTIVATIONS),
        "gated": False,
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True),
        "positions": "learned",
        "attention_dropout": Key("attn_pdrop", 0.1),
        "hidden_dropout": Key("resid_pdrop", 0.1),
        "embedding_dropout": Key("embd_pdrop", 0.1),
    },
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    inert=(
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
        *(f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
    ),
    classifiers={"sequence": "score", "token": "classifier"},
    base="transformer.",
    modules={"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"},
    layers="h",
    layer={
        "attention_norm": "ln_1",
        QKV: Rule("attn.c_attn", transposed=True),
        "attention.out": Rule("attn.c_proj", transposed=True),
        "mlp_norm": "ln_2",
        "mlp.up": Rule("mlp.c_fc", transposed=True),
        "mlp.down": Rule("mlp.c_proj", transposed=True),
    },
    stale=("*.attn.bias", "*.attn.masked_bias"),
)
