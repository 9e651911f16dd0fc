"""How the Model Zoo spells the architecture and the roles."""

import struct
from typing import Any

from streamconv.families.spellings import width_per_head
from streamconv.model.architecture import Architecture
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.rules import Rule, StoredTensor, bind
from streamconv.model.settings import Config, Derived, Dialect, Fields, Key, unless_usual
from streamconv.tensors import DType, Tensor, literal, zeros

WEIGHTS, PARAMS, SECTION = "model.mdl", "params.yaml", "model"
FIRST_RELEASE = "cerebras-2.0"
GROUPS = "extra_attention_params.num_kv_groups"
CARRIED = ("initializer_range",)  # spelt alike on both sides, and no part of the architecture
STATED = {"embedding_layer_norm": False, "use_bias_in_output": False, "use_ff_layer1_dropout": False}


def _read_kv_heads(params: Config, fields: Fields) -> Any:
    counts = {"aiayn_attention": fields.heads, "multiquery_attention": params.get(GROUPS, 1)}
    return counts[params.get("attention_module", "aiayn_attention")]


def _write_kv_heads(count: int, arch: Architecture) -> dict[str, Any]:
    if count == arch.heads:
        return {"attention_module": "aiayn_attention"}
    return {"attention_module": "multiquery_attention"} | ({GROUPS: count} if count > 1 else {})


CEREBRAS = Dialect(
    settings={
        "layers": Key("num_hidden_layers"),
        "hidden": Key("hidden_size"),
        "heads": Key("num_heads"),
        "kv_heads": Derived("attention_module", _read_kv_heads, _write_kv_heads, (GROUPS,)),
        "head_dim": Derived("head size", lambda params, fields: width_per_head(fields)),
        "ffn": Key("filter_size"),
        "vocab": Key("vocab_size"),
        "max_positions": Key("max_position_embeddings", 1024),
        "tied": Key("share_embedding_weights", True),
        "norm": Key(
            "norm_type",
            "layernorm",
            choices={"layernorm": "layer", "biasless-layernorm": "layer_without_bias", "rmsnorm": "rms"},
        ),
        # YAML reads 1e-5, without a point, as text.
        "norm_eps": Derived(
            "layer_norm_epsilon",
            lambda params, fields: float(params.get("layer_norm_epsilon", 1e-5)),
            unless_usual(Key("layer_norm_epsilon", 1e-5)).write,
        ),
        "norm_first": Key("norm_first", True),
        "attention_scale": Key(
            "attention_type", "scaled_dot_product", choices={"scaled_dot_product": 0.0, "dot_product": 1.0}
        ),
        "activation": Key("nonlinearity", "gelu", choices={"gelu": "gelu"}),
        "gated": False,
        "qkv_bias": Key("use_projection_bias_in_attention", True),
        "out_bias": Key("use_ffn_bias_in_attention", True),
        "mlp_bias": Key("use_ffn_bias", True),
        "positions": Key("position_embedding_type", "learned", choices={"learned": "learned", "alibi": "alibi"}),
        "attention_dropout": Key("attention_dropout_rate", lambda fields: fields.hidden_dropout),
        "hidden_dropout": Key("dropout_rate", 0.0),
        "embedding_dropout": Key("embedding_dropout_rate", lambda fields: fields.hidden_dropout),
    },
    only={
        **STATED,
        **dict.fromkeys(("alibi_trainable_slopes", "scale_qk_dot_by_layer_idx", "scale_qk_dot_by_d"), False),
        **dict.fromkeys(("fixed_sparse_attention", "attention_sliding_window_length", "mup_base_hidden_size")),
        **dict.fromkeys(("pos_scaling_factor", "embeddings_scale", "output_logits_scale"), 1),
        "use_position_embedding": True,
        "position_embedding_offset": 0,
        **dict.fromkeys(("attention_logits_alpha", "output_logits_alpha"), 1),
        **dict.fromkeys(("attention_logit_softcapping", "final_logit_softcapping")),
    },
    inert=(
        *("initializer", "embedding_initializer", "output_layer_initializer", "initializer_range"),
        *("mixed_precision", "fp16_type", "use_bfloat16", "precision_opt_level", "attention_softmax_fp32"),
        *("attention_kernel", "boundary_casting", "loss_weight", "loss_scaling", "compute_eval_metrics"),
        *("start_token", "stop_sequences", "max_tokens", "loop_dim"),
        *("num_relative_attention_buckets", "rotary_dim", "rope_theta", "pad_rope"),  # of other kinds of positions
    ),
)


def stored_tensors(arch: Architecture, release: str) -> list[StoredTensor]:
    layer = {
        "attention_norm": "norm1",
        **{f"attention.{part}": f"self_attn.proj_{part}_dense_layer" for part in "qkv"},
        "attention.out": "self_attn.proj_output_dense_layer",
        "mlp_norm": "norm3",
        "mlp.up": "ffn.ffn.0.linear_layer",
        "mlp.down": "ffn.ffn.1.linear_layer",
    }
    names = {module: f"transformer_decoder.layers.{{layer}}.{name}" for module, name in layer.items()} | {
        "embedding": "embedding_layer.word_embeddings",
        "positions": "embedding_layer.position_embeddings" + ("" if release == FIRST_RELEASE else ".embed"),
        "final_norm": "transformer_decoder.norm",
        "head": "lm_head",
    }
    return bind([Rule(name, (module,)) for module, name in names.items()], arch, "Cerebras")


def implied(arch: Architecture, tensors: dict[Role, Tensor], release: str) -> dict[str, tuple[Tensor, str]]:
    """The tensors that the file holds besides the roles, each with what it must be."""
    found = {f"ln_f.{role.param}": (t, "the final norm") for role, t in tensors.items() if role.module == "final_norm"}
    if arch.tied:
        found["lm_head.weight"] = tensors[EMBEDDING], "the embedding, as share_embedding_weights says"
    if arch.positions == "alibi":
        holder = "relative_pe_helper" if release == FIRST_RELEASE else "embedding_layer.position_embed_helper"
        found[f"{holder}.slopes"] = alibi_slopes(arch.heads), "ALiBi's fixed slopes"
    if release == FIRST_RELEASE and arch.norm == "layer_without_bias":  # that release keeps a frozen bias
        norms = [
            stored.name(param="bias") for stored in stored_tensors(arch, release) if stored.role.module.endswith("norm")
        ]
        nothing = zeros((arch.hidden,), tensors[Role("final_norm")].dtype)
        found |= dict.fromkeys([*norms, "ln_f.bias"], (nothing, "zero, as biasless-layernorm says"))
    return found


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series for the largest power of two; the other heads fall between its first terms."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return literal(struct.pack(f"<{heads}f", *(2 ** (-4 * step / power) for step in steps)), DType.F32).reshape(
        (heads, 1)
    )
