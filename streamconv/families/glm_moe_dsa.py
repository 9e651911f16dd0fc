"""GLM-5: DeepSeek-V3.2 whose indexers rotate neighbouring pairs, and may be shared by several layers."""

from streamconv.families.deepseek_v32 import DEEPSEEK_V32
from streamconv.families.glm4_moe import BRIDGE_GROUPS, BRIDGE_ROUTER, GLM4_MOE
from streamconv.families.spellings import FLASH_ATTENTION, counts, marked_layers
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Config, Key

PATTERN, FREQ, OFFSET = "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"


def _shares_indexer(config: Config, layer: int) -> bool:
    if config.get(PATTERN) is not None:
        return config[PATTERN][layer] in ("S", "shared")
    return bool(max(layer + 1 - config.get(OFFSET, 2), 0) % max(config.get(FREQ, 1), 1))


IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.glm_moe_dsa.glm5_config.GLM5ModelConfig",
    builder="megatron.bridge.models.glm_moe_dsa.glm5_config.GLM5ModelBuilder",
    transformer_class="megatron.bridge.models.transformer_config.MLATransformerConfig",
    fields=BRIDGE_ROUTER | {"attention_backend": FLASH_ATTENTION, "cp_comm_type": "allgather"},
    from_config=BRIDGE_GROUPS | {"kv_channels": "qk_rope_head_dim"},
    layer_keys="hybrid",
).having(
    **dict.fromkeys(("bias_dropout_fusion", "dsa_indexer_use_sparse_loss", "moe_router_pre_softmax"), True),
    **dict.fromkeys(("dsa_indexer_rotate_activation", "masked_softmax_fusion"), False),
    make_vocab_size_divisible_by=1280,
    moe_token_dispatcher_type="flex",
    moe_flex_dispatcher_backend="hybridep",
    moe_flex_dispatcher_num_sms=16,
)

GLM_MOE_DSA = DEEPSEEK_V32.variant(
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        **counts(layers=78, hidden=6144, heads=64, kv_heads=64, ffn=12288, vocab=154880, max_positions=202752),
        **{field: GLM4_MOE.settings[field] for field in ("norm_eps", "router_groups", "router_top_groups")},
        "head_dim": Key("qk_nope_head_dim", 192),
        "value_dim": Key("v_head_dim", 256),
        "q_rank": Key("q_lora_rank", 2048, null=0),
        "index_heads": Key("index_n_heads", 32),
        "index_rope_interleaved": True,
        "layers_without_indexer": marked_layers(
            "indexer_types", "shared", "full", _shares_indexer, PATTERN, FREQ, OFFSET
        ),
    },
    only={"indexer_rope_interleave": True},
    noted={"index_share_for_mtp_iteration": False},
)
