"""gpt-oss: Mixtral with attention sinks, a window in every other layer, biases everywhere, and a clamped GLU."""

from streamconv.families.mixtral import MIXTRAL
from streamconv.families.spellings import counts, kv_heads, rope, width_per_head, windows
from streamconv.model.family import BridgeImport
from streamconv.model.rules import Rule
from streamconv.model.settings import Key, also_read_as

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
IN_BRIDGE = BridgeImport().having(
    autocast_dtype="bfloat16",
    add_qkv_bias=True,
    bias_activation_fusion=True,
    cp_comm_type=None,
    moe_router_load_balancing_type="none",
)

GPT_OSS = MIXTRAL.variant(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        **counts(layers=36, hidden=2880, heads=64, ffn=2880, vocab=201088, top_k=4),
        **dict.fromkeys(("qkv_bias", "out_bias"), Key("attention_bias", True)),
        "kv_heads": kv_heads(8),
        "head_dim": Key("head_dim", 64, null=width_per_head),
        "sinks": True,
        "rope": rope(150_000, default_scaling=YARN),
        "windows": windows(128, slides=lambda config, n: n % 2 == 0),
        "mlp_bias": True,
        "activation": "quick_gelu",
        "activation_limit": Key("swiglu_limit", 7.0),
        "up_offset": 1.0,
        "experts": also_read_as("num_experts", Key("num_local_experts", 128)),
        "expert_ffn": Key("intermediate_size", 2880),
    },
    only={"swiglu_alpha": 1.702},
    inert=("hidden_act", "experts_per_token", "initial_context_length"),
    layer={
        "attention.sinks": Rule("self_attn.sinks", bare=True),
        "router": "mlp.router",
        # A row of the gate and one of the up projection take turns.
        ("experts.gate", "experts.up"): Rule(
            "mlp.experts.gate_up_proj", groups="expert_ffn", transposed=True, bare=True
        ),
        "experts.down": Rule("mlp.experts.down_proj", transposed=True, bare=True),
    },
    other_layer=(),
)
