"""MPT: ALiBi or learned positions, one Wqkv, and biases everywhere or nowhere."""

from collections.abc import Collection
from typing import Any

from streamconv.blocks.attention import QKV
from streamconv.blocks.mlp import Mlp
from streamconv.families.spellings import width_per_head
from streamconv.model.architecture import Architecture
from streamconv.model.family import Family
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as, unless_usual

BIASED = Key("no_bias", False, choices={False: True, True: False})
PLAIN = {"qk_ln": False, "clip_qkv": None, "prefix_lm": False, "attn_uses_sequence_id": False, "alibi_bias_max": 8}


def _complete_config(config: Config, names: Collection[str]) -> Config:
    """Fills in no_bias and alibi from the tensors: llm-foundry and transformers have opposite defaults for them."""
    if not names or not isinstance(attention := config.get("attn_config") or {}, dict):
        return config
    found = {"no_bias": not any(name.endswith(".bias") for name in names)}
    return {**found, **config, "attn_config": {"alibi": not any("wpe." in name for name in names)} | attention}


def _read_kv_heads(config: Config, fields: Fields) -> Any:
    counts = {"multihead": fields.heads, "multiquery": 1, "grouped_query": config.get("attn_config.kv_n_heads")}
    return counts[config.get("attn_config.attn_type", "multihead").removesuffix("_attention")]


def _write_kv_heads(count: int, arch: Architecture) -> dict[str, Any]:
    kind = {1: "multiquery", arch.heads: "multihead"}.get(count, "grouped_query")
    attention = PLAIN | {"attn_impl": "torch", "attn_type": f"{kind}_attention"}
    if kind == "grouped_query":
        attention |= {"kv_n_heads": count}
    return {f"attn_config.{key}": value for key, value in attention.items()}


def _read_positions(config: Config, fields: Fields) -> str:
    if not (config.get("attn_config.alibi") or config.get("learned_pos_emb", True)):
        raise ValueError("learned_pos_emb and alibi are both off, which streamconv cannot carry")
    return "alibi" if config.get("attn_config.alibi") else "learned"


def _read_norm(config: Config, fields: Fields) -> str:
    kinds = {"layernorm": "layer" if fields.mlp_bias else "layer_without_bias", "rmsnorm": "rms"}
    return kinds[config.get("norm_type", "layernorm").removeprefix("low_precision_")]


def _caveat(arch: Architecture) -> str:
    fits = arch.positions, arch.norm, arch.kv_heads, arch.block(Mlp).ffn
    if fits != ("alibi", "layer_without_bias", arch.heads, 4 * arch.hidden):
        return "Load it with llm-foundry. transformers' MPT always has ALiBi, no biases, equal heads and a 4x MLP."
    if arch.attention_dropout % 1:
        return (
            "transformers 5 loads no MPT with attention dropout. For that release, give --set attn_config.attn_pdrop=0."
        )
    return ""


MPT = Family(
    model_type="mpt",
    architecture="MptForCausalLM",
    since=(0, 1),
    formats=("cerebras-2.0", "cerebras-2.1", "cerebras-2.2"),
    headless="MptModel",
    classifiers={"sequence": "score", "token": "classifier"},
    settings={
        "layers": also_read_as("num_hidden_layers", Key("n_layers", 24)),
        "hidden": also_read_as("hidden_size", Key("d_model", 2048)),
        "heads": also_read_as("num_attention_heads", Key("n_heads", 16)),
        "kv_heads": Derived("attn_type", _read_kv_heads, _write_kv_heads, ("attn_config.kv_n_heads",)),
        "head_dim": Derived("head_dim", lambda config, fields: width_per_head(fields)),
        "ffn": Derived(
            "expansion_ratio",
            lambda config, fields: int(float(config.get("expansion_ratio", 4)) * fields.hidden),
            lambda width, arch: {"expansion_ratio": max(width // arch.hidden, 1)},
        ),
        "vocab": Key("vocab_size", 50368),
        "max_positions": Key("max_seq_len", 2048),
        "tied": Key("tie_word_embeddings", True),
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), BIASED),
        "norm": Derived(
            "norm_type", _read_norm, lambda norm, _: {"norm_type": "rmsnorm" if norm == "rms" else "layernorm"}
        ),
        "norm_eps": unless_usual(Key("layer_norm_epsilon", 1e-5, aliases=("norm_eps",))),
        "attention_scale": Key("attn_config.softmax_scale", 0.0, null=0.0),
        "activation": "gelu",
        "gated": False,
        "positions": Derived(
            "alibi", _read_positions, lambda kind, _: {"attn_config.alibi": kind == "alibi"}, ("learned_pos_emb",)
        ),
        "attention_dropout": Derived(
            "attn_pdrop",
            Key("attn_config.attn_pdrop", 0.0).read,
            lambda rate, _: {
                "attn_config.attn_pdrop": rate if rate % 1 else int(rate)
            },  # transformers 5 wants an integer
        ),
        "hidden_dropout": Key("resid_pdrop", 0.0),
        "embedding_dropout": Key("emb_pdrop", 0.0),
    },
    only={
        **{f"attn_config.{key}": value for key, value in PLAIN.items() if key != "attn_uses_sequence_id"},
        "attn_config.rope": False,
        "attn_config.qk_gn": False,
        "attn_config.sliding_window_size": -1,
        "ffn_config.ffn_type": "mptmlp",
        "ffn_config.ffn_act_fn": {"name": "gelu", "approximate": "none"},
        **dict.fromkeys(("ffn_config.ffn_hidden_size", "attn_config.attn_logit_softcapping", "block_overrides")),
        "logit_scale": None,
        "final_logit_softcapping": None,
        "embedding_fraction": 1.0,
    },
    inert=(
        *(
            "init_config",
            "init_device",
            "tokenizer_name",
            "verbose",
            "fc_type",
            "use_pad_tok_in_ffn",
            "ffn_config.fc_type",
        ),
        *(f"attn_config.{name}" for name in ("attn_impl", "attn_uses_sequence_id", "model_type", "fused_qkv")),
        *(f"attn_config.rope_{name}" for name in ("theta", "impl", "dail_config", "hf_config")),
    ),
    base="transformer.",
    modules={"embedding": "wte", "positions": "wpe", "final_norm": "norm_f"},
    layers="blocks",
    layer={
        "attention_norm": "norm_1",
        QKV: "attn.Wqkv",
        "attention.out": "attn.out_proj",
        "mlp_norm": "norm_2",
        "mlp.up": "ffn.up_proj",
        "mlp.down": "ffn.down_proj",
    },
    complete_config=_complete_config,
    caveat=_caveat,
)
