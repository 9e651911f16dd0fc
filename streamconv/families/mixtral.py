"""Mixtral: Mistral with experts in every layer."""

from streamconv.families.mistral import MISTRAL
from streamconv.families.spellings import EVERY_LAYER, FUSED_EXPERTS, rope, windows
from streamconv.model.settings import Key, also_read_as

MIXTRAL = MISTRAL.variant(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    since=(0, 1),
    settings={
        "norm_eps": Key("rms_norm_eps", 1e-5),
        "rope": rope(1_000_000),
        "windows": windows(None),
        "experts": also_read_as("num_experts", Key("num_local_experts", 8)),
        "expert_layers": EVERY_LAYER,
        "expert_ffn": Key("intermediate_size", 14336),
        "top_k": Key("num_experts_per_tok", 2),
        "balance_loss": Key("router_aux_loss_coef", 0.001),
    },
    noted={"router_jitter_noise": 0},
    layer={
        "router": "block_sparse_moe.gate",
        "experts.gate": "block_sparse_moe.experts.{expert}.w1",
        "experts.up": "block_sparse_moe.experts.{expert}.w3",
        "experts.down": "block_sparse_moe.experts.{expert}.w2",
    },
    other_layer=(FUSED_EXPERTS,),
)
