"""OLMoE: Qwen3-MoE with experts in every layer, and norms across all queries and all keys."""

from streamconv.families.qwen3_moe import QWEN3_MOE
from streamconv.families.spellings import EVERY_LAYER, counts, head_count, width_per_head
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Derived, Key, also_read_as

IN_BRIDGE = BridgeImport(from_config={"moe_aux_loss_coeff": "router_aux_loss_coef"}).having(
    autocast_dtype="bfloat16",
    persist_layer_norm=True,
    moe_router_dtype="fp32",
    moe_router_load_balancing_type="seq_aux_loss",
)

OLMOE = QWEN3_MOE.variant(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    since=(0, 2),
    formats=(),
    bridge=IN_BRIDGE,
    classifiers={},
    settings={
        **counts(layers=16, heads=16, ffn=2048, vocab=50304, max_positions=4096),
        "kv_heads": Key("num_key_value_heads", head_count),
        "head_dim": Derived("width of a head", lambda config, fields: width_per_head(fields)),
        "norm_eps": Key("rms_norm_eps", 1e-5),
        "windows": (),
        "wide_norms": "whole",
        "experts": also_read_as("num_local_experts", Key("num_experts", 64)),
        "expert_layers": EVERY_LAYER,
        "expert_ffn": Key("intermediate_size", 2048),
        "balance_loss": Key("router_aux_loss_coef", 0.01),
    },
    only={"clip_qkv": None},
)
