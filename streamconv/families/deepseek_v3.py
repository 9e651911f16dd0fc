"""DeepSeek-V3 and Kimi K2: latent attention, dense first layers, shared experts, and a biased sigmoid router."""

from streamconv.families.llama import BRIDGE_FUSIONS, LLAMA
from streamconv.families.spellings import FUSED_EXPERTS, first_dense_layers, kv_heads, shared_experts, swiglu
from streamconv.model.family import BridgeImport
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as

ROPE_DIM = Key("qk_rope_head_dim", 64)


def _read_rope_dim(config: Config, fields: Fields) -> object:
    """The rotated part of a head. transformers takes its frequencies from `head_dim`, if the config has that."""
    size = ROPE_DIM.read(config, fields)
    if config.get("head_dim") not in (None, size):
        raise ValueError(f"head_dim is not the {size} of qk_rope_head_dim. Give --set head_dim={size}")
    return size


BRIDGE_SPECS = "megatron.bridge.models.deepseek.attention"
IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.mla_provider.MLAModelProvider",
    builder="",
    fields={
        **BRIDGE_FUSIONS,
        "transformer_layer_spec": {
            "_target_": f"{BRIDGE_SPECS}.get_deepseek_decoder_block_spec",
            "_partial_": True,
            "use_transformer_engine": True,
        },
        "mtp_layer_spec_transform": {"_target_": f"{BRIDGE_SPECS}.replace_mla_self_attention", "_call_": False},
        "cross_entropy_fusion_impl": "te",
        "make_vocab_size_divisible_by": 1280,
        "moe_aux_loss_coeff": 1e-4,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_router_pre_softmax": True,  # a sigmoid router does not read it
        "moe_shared_expert_overlap": True,
    },
    from_config={
        "kv_channels": "head_dim",
        "moe_aux_loss_coeff": "aux_loss_alpha",
        "moe_router_num_groups": "n_group",
        "moe_router_group_topk": "topk_group",
    },
    layer_keys="separate",
)

DEEPSEEK_V3 = LLAMA.variant(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    since=(0, 1),
    bridge=IN_BRIDGE,
    settings={
        "layers": Key("num_hidden_layers", 61),
        "hidden": Key("hidden_size", 7168),
        "heads": Key("num_attention_heads", 128),
        "kv_heads": kv_heads(128),
        "head_dim": Key("qk_nope_head_dim", 128),
        "rope_dim": Derived("qk_rope_head_dim", _read_rope_dim, ROPE_DIM.write, ("head_dim",)),
        "value_dim": Key("v_head_dim", 128),
        "q_rank": Key("q_lora_rank", 1536, null=0),
        "kv_rank": Key("kv_lora_rank", 512),
        "ffn": Key("intermediate_size", 18432),
        "vocab": Key("vocab_size", 129280),
        "max_positions": Key("max_position_embeddings", 4096),
        "qkv_bias": False,
        "out_bias": False,
        "mlp_bias": False,
        "experts": also_read_as("num_local_experts", Key("n_routed_experts", 256)),
        "expert_layers": first_dense_layers(3),
        "expert_ffn": Key("moe_intermediate_size", 2048),
        "shared_ffn": shared_experts(1),
        "top_k": Key("num_experts_per_tok", 8),
        "normalise_top_k": Key("norm_topk_prob", True),
        "router_score": "sigmoid",
        "router_bias": True,
        "router_scale": Key("routed_scaling_factor", 2.5),
        "router_groups": Key("n_group", 8),
        "router_top_groups": Key("topk_group", 4),
        "router_group_best": Derived("count of experts that score each of the n_group groups", lambda config, f: 2),
        "prediction_layers": Derived(
            "num_nextn_predict_layers",
            Key("num_nextn_predict_layers", 1, null=0, aliases=("num_mtp_layers",)).read,
            lambda count, arch: {"num_nextn_predict_layers": count},
            keys=("num_mtp_layers",),
        ),
    },
    only={
        "attention_bias": False,
        "rope_interleave": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    },
    inert=("ep_size", "qk_head_dim"),  # transformers derives the last
    noted={"aux_loss_alpha": 0, "seq_aux": True},
    layer={
        "latent.q": "self_attn.q_proj",
        "latent.q_down": "self_attn.q_a_proj",
        "latent.q_norm": "self_attn.q_a_layernorm",
        "latent.q_up": "self_attn.q_b_proj",
        "latent.kv_down": "self_attn.kv_a_proj_with_mqa",
        "latent.kv_norm": "self_attn.kv_a_layernorm",
        "latent.kv_up": "self_attn.kv_b_proj",
        "router": "mlp.gate",
        "router_bias": Rule("mlp.gate.e_score_correction_bias", bare=True),
        **swiglu("experts", "mlp.experts.{expert}"),
        **swiglu("shared", "mlp.shared_experts"),
        "prediction.embedding_norm": "enorm",
        "prediction.hidden_norm": "hnorm",
        "prediction.join": "eh_proj",
        "prediction.final_norm": "shared_head.norm",
    },
    other_layer=(FUSED_EXPERTS,),
    copies={"embedding": "embed_tokens", "head": "shared_head.head"},
)

KIMI_K2 = DEEPSEEK_V3.variant(model_type="kimi_k2", since=(0, 1), bridge=IN_BRIDGE)
