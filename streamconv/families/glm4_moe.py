"""GLM-4.5 to 4.7: the experts and prediction layers of DeepSeek-V3, with plain attention that rotates half a head."""

from streamconv.blocks.latent_attention import LatentAttention
from streamconv.families.deepseek_v3 import DEEPSEEK_V3
from streamconv.families.llama import BRIDGE_FUSIONS
from streamconv.families.spellings import counts, first_dense_layers, rope, width_per_head
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Key, also_read_as

BRIDGE_ROUTER = {
    "moe_router_bias_update_rate": 0,
    "moe_router_dtype": "fp32",
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_shared_expert_overlap": True,
}
BRIDGE_GROUPS = {"moe_router_num_groups": "n_group", "moe_router_group_topk": "topk_group"}
BRIDGE_KEYS = BRIDGE_GROUPS | {"mtp_num_layers": "num_nextn_predict_layers"}
IN_BRIDGE = BridgeImport(fields=BRIDGE_FUSIONS | BRIDGE_ROUTER, from_config=BRIDGE_KEYS, layer_keys="separate").having(
    autocast_dtype="bfloat16", moe_aux_loss_coeff=1e-3, mtp_loss_scaling_factor=0.3
)

GLM4_MOE = DEEPSEEK_V3.without(LatentAttention).variant(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    classifiers={},
    settings={
        **counts(layers=46, hidden=4096, heads=96, kv_heads=8, ffn=10944, vocab=151552, max_positions=131072),
        **counts(expert_ffn=1408),
        "head_dim": Key("head_dim", width_per_head),
        "norm_eps": Key("rms_norm_eps", 1e-5),
        "rope": rope(10_000, share=0.5),
        "qkv_bias": Key("attention_bias", False),
        "qk_norm": Key("use_qk_norm", False),
        "experts": also_read_as("num_local_experts", Key("n_routed_experts", 128)),
        "expert_layers": first_dense_layers(1),
        "router_scale": Key("routed_scaling_factor", 1.0),
        "router_groups": Key("n_group", 1),
        "router_top_groups": Key("topk_group", 1),
    },
    layer={"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"},
)
