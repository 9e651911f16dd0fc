"""GLM-4.7-Flash: DeepSeek-V3 with a list of the layers that have experts."""

from streamconv.families.deepseek_v3 import DEEPSEEK_V3
from streamconv.families.glm4_moe import BRIDGE_KEYS, GLM4_MOE
from streamconv.families.glm4_moe import IN_BRIDGE as GLM4_IN_BRIDGE
from streamconv.families.spellings import counts, listed_expert_layers
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key, also_read_as

SPEC = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.mla_provider.MLAModelProvider",
    builder="",
    fields=GLM4_IN_BRIDGE.fields,
    from_config=BRIDGE_KEYS | {"kv_channels": "qk_rope_head_dim"},
    layer_keys="separate",
).having(
    transformer_layer_spec={"_target_": SPEC, "_partial_": True, "use_transformer_engine": True},
    attention_softmax_in_fp32=True,
    moe_router_pre_softmax=True,
    **dict.fromkeys(("cross_entropy_loss_fusion", "gradient_accumulation_fusion", "masked_softmax_fusion"), False),
)

GLM4_MOE_LITE = DEEPSEEK_V3.variant(
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    classifiers={},
    settings={
        **counts(layers=47, hidden=2048, heads=20, kv_heads=20, ffn=10240, vocab=154880, max_positions=202752),
        **counts(expert_ffn=1536, top_k=4),
        **{field: GLM4_MOE.settings[field] for field in ("norm_eps", "router_groups", "router_top_groups")},
        "head_dim": Key("qk_nope_head_dim", 192),
        "value_dim": Key("v_head_dim", 256),
        "q_rank": Key("q_lora_rank", 768, null=0),
        "experts": also_read_as("num_local_experts", Key("n_routed_experts", 64)),
        "expert_layers": listed_expert_layers(lambda config: 1),
        "router_scale": Key("routed_scaling_factor", 1.8),
    },
)
