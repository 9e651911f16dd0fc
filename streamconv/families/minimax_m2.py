"""MiniMax-M2: Mixtral with a biased sigmoid router, a partial rope, and norms across all queries and all keys."""

from streamconv.families.mixtral import MIXTRAL
from streamconv.families.rotary import SHARE
from streamconv.families.spellings import FUSED_EXPERTS, counts, rope
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.family import BridgeImport
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as

ROPE = rope(5_000_000, share=1.0)


def _read_rope(config: Config, fields: Fields) -> object:
    """MiniMax's own code has the rotated width in rotary_dim."""
    if config.get("rotary_dim") is None:
        return ROPE.read(config, fields)
    share = config["rotary_dim"] / fields.head_dim
    if config.get(SHARE) not in (None, share):
        raise ValueError(f"rotary_dim and {SHARE} disagree")
    return ROPE.read({key: config.get(key) for key in ROPE.keys} | {SHARE: share}, fields)


def _write_rope(value: Rope, arch: Architecture) -> dict[str, object]:
    return ROPE.write(value, arch) | {"rotary_dim": int(arch.head_dim * value.share)}


MINIMAX_M2 = MIXTRAL.variant(
    model_type="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    since=(0, 2),
    formats=(),
    bridge=BridgeImport().having(autocast_dtype="bfloat16", moe_aux_loss_coeff=1e-3),
    classifiers={},
    settings={
        **counts(layers=62, hidden=3072, heads=48, head_dim=128, ffn=1536, vocab=200064, max_positions=196608, top_k=8),
        "norm_eps": Key("rms_norm_eps", 1e-6),
        "rope": Derived(ROPE.name, _read_rope, _write_rope, (*ROPE.keys, "rotary_dim")),
        "windows": (),
        "qk_norm": True,
        "wide_norms": "split",
        "experts": also_read_as("num_experts", Key("num_local_experts", 256)),
        "expert_ffn": Key("intermediate_size", 1536),
        "router_score": "sigmoid",
        "router_bias": True,
    },
    only={"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
    | {"shared_intermediate_size": 0, "sliding_window": None},
    inert=("use_mtp", "mtp_transformer_layers", "num_mtp_modules", "attn_type_list", "mlp_intermediate_size"),
    layer={
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "router_bias": Rule("block_sparse_moe.e_score_correction_bias", bare=True),
    },
    other_layer=({"router_bias": Rule("mlp.e_score_correction_bias", bare=True), **FUSED_EXPERTS},),
)
