"""Megatron's defaults for the args that Megatron-Bridge reads from a checkpoint that has no run config."""

from streamconv.blocks.latent_attention import PLAIN_QUERIES
from streamconv.blocks.score import TASK
from streamconv.checkpoints.megatron.settings import ACTIVATION, OWN_BLOCKS
from streamconv.model.block import VARIANT, Args

NO_PERSISTENT_NORM = "no_persist_layer_norm"
DEFAULTS: Args = {
    **dict.fromkeys((NO_PERSISTENT_NORM, "overlap_p2p_comm", "init_method_xavier_uniform", "qk_l2_norm"), False),
    **dict.fromkeys(("fp16_lm_cross_entropy", "init_model_with_meta_device", "use_rope_scaling"), False),
    **dict.fromkeys(("num_experts", "mtp_num_layers", "heterogeneous_layers_config_path")),
    "bias_swiglu_fusion": True,
    "rotary_base": 10_000,
    "rotary_percent": 1.0,
}
UNREAD: tuple[str, ...] = (
    ACTIVATION,
    OWN_BLOCKS,
    PLAIN_QUERIES,
    TASK,
    "quick_geglu",
    "rotary_seq_len_interpolation_factor",
    "spec",
)
UNREAD += ("hybrid_layer_pattern", VARIANT)


def completed(args: Args) -> Args:
    """The args, with the defaults that they lack.

    Bridge passes over some args without a word. A model that needs one gets no defaults, and loses the first that
    Bridge asks for, so that Bridge fails to open it rather than build another model.
    """
    has_other_factor = args.get("use_rope_scaling") and args.get("rope_scaling_factor", 8) != 8
    if has_other_factor or args.get("position_embedding_type") == "yarn" or any(map(args.get, UNREAD)):
        return {key: value for key, value in args.items() if key != NO_PERSISTENT_NORM}
    args = {key: value for key, value in DEFAULTS.items() if key not in args} | args
    return args | {NO_PERSISTENT_NORM: True} if args.get("transformer_impl") == "local" else args
