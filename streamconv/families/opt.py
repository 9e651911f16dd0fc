"""OPT and Galactica: layer norms, biases, and learned positions that start at row 2.

OPT-350m puts its norms after each block, and projects a narrower embedding.
"""

from streamconv.families.spellings import ACTIVATIONS, head_count, width_per_head
from streamconv.model.family import Family
from streamconv.model.settings import Derived, Key

OPT = Family(
    model_type="opt",
    architecture="OPTForCausalLM",
    since=(0, 1),
    formats=("megatron", "megatron-dist", "megatron-legacy", "flash-attn"),
    settings={
        "layers": Key("num_hidden_layers", 12),
        "hidden": Key("hidden_size", 768),
        "heads": Key("num_attention_heads", 12),
        "kv_heads": Derived("kv_heads", lambda config, fields: head_count(fields)),
        "head_dim": Derived("head_dim", lambda config, fields: width_per_head(fields)),
        "ffn": Key("ffn_dim", 3072),
        "vocab": Key("vocab_size", 50272),
        "max_positions": Key("max_position_embeddings", 2048),
        "tied": Key("tie_word_embeddings", True),
        "norm": Key("layer_norm_elementwise_affine", True, choices={True: "layer", False: "layer_without_parameters"}),
        "norm_first": Key("do_layer_norm_before", True),
        "final_norm": Derived(
            "_remove_final_layer_norm",
            lambda config, fields: fields.norm_first and not config.get("_remove_final_layer_norm"),
            lambda present, arch: {"_remove_final_layer_norm": arch.norm_first and not present},
        ),
        "activation": Key("activation_function", "relu", choices=ACTIVATIONS),
        "gated": False,
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), Key("enable_bias", True)),
        "positions": "learned",
        "position_padding": 2,
        "embedding_dim": Derived(
            "word_embed_proj_dim",
            lambda config, fields: (
                0 if (width := config.get("word_embed_proj_dim")) in (None, fields.hidden) else width
            ),
            lambda width, arch: {"word_embed_proj_dim": width or arch.hidden},
        ),
        "attention_dropout": Key("attention_dropout", 0.0),
        "hidden_dropout": Key("dropout", 0.1),
    },
    noted={"layerdrop": 0, "activation_dropout": 0},
    classifiers={"sequence": "score"},
    base="model.",
    modules={
        "embedding": "decoder.embed_tokens",
        ("position_padding", "positions"): "decoder.embed_positions",
        "project_in": "decoder.project_in",
        "project_out": "decoder.project_out",
        "final_norm": "decoder.final_layer_norm",
    },
    other_modules=({"final_norm": "decoder.layer_norm"},),  # OPT-175B
    layers="decoder.layers",
    layer={
        "attention_norm": "self_attn_layer_norm",
        "attention.q": "self_attn.q_proj",
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.out": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
    },
    stale=("*decoder.version",),
)
