"""The model settings that ms-swift, slime, miles and Pai-Megatron-Patch spell their own way, read as Megatron's."""

from streamconv.blocks.latent_attention import LatentAttention
from streamconv.errors import RefusedError
from streamconv.families import spellings
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.block import Args
from streamconv.model.settings import Config, Derived, Dialect, Fields, describe

# ms-swift keeps transformers' own dict here, and replaces Megatron's frequencies with those that it gives.
SWIFT_ROPE = "rope_scaling"
SWIFT_ROPE_KINDS = ("default", "linear", "dynamic", "yarn", "llama3")
# No model of Pai's that streamconv takes reads these. In another fork they may act, so they are not inert.
IDLE_IN_PAI = ("sliding_window", "moe_topk", "router_type")
# This is in no class, so only a config can vouch for a model that has it.
PAI_GUESS = "guessed_llama31_rope"


def in_megatrons_words(args: Args) -> Args:
    return _of_pai(_of_slime(_of_swift(args)))


def knows_context_length(args: Args) -> bool:
    """Whether max_position_embeddings is the model's. slime and miles fill it with seq_length, a placeholder."""
    length = args.get("max_position_embeddings")
    return bool(length) and not (_is_of_slime(args) and length == args.get("seq_length"))


def with_swift_scaling(own: Derived) -> Derived:
    """Megatron's rope setting, or the one of ms-swift where the args have it."""

    def read(args: Config, fields: Fields) -> object:
        rope, scaling = own.read(args, fields), args.get(SWIFT_ROPE)
        if not scaling or not isinstance(rope, Rope):
            return rope
        if not isinstance(scaling, dict):
            raise ValueError(f"{SWIFT_ROPE} cannot be {scaling!r:.80}")
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind not in SWIFT_ROPE_KINDS or "alpha" in scaling:
            raise ValueError(f"{SWIFT_ROPE} is {scaling!r:.120}, which streamconv cannot carry")
        # ms-swift 4 saves no rope of Megatron's, so any that is here came from the config, which its own overrides.
        if rope.kind != "default" and not _is_of_swift_4(args):
            raise ValueError(f"{SWIFT_ROPE} is set, and so is Megatron's own {rope.kind} scaling")
        try:
            return spellings.rope(rope.theta).read({SWIFT_ROPE: scaling}, fields)
        except ValueError as error:
            raise ValueError(f"{SWIFT_ROPE} cannot be read: {error}") from None

    return Derived(own.name, read, own.write, (*own.keys, SWIFT_ROPE))


def require_flags_for_rope(args: Args, arch: Architecture, megatron: Dialect) -> None:
    """Refuses to reshard a run whose rope only ms-swift's dict can express."""
    if args.get(SWIFT_ROPE) and "rope" in megatron.cannot_express(arch):
        raise RefusedError(
            f"Megatron has no flags for the run's {SWIFT_ROPE} ({describe(arch, 'rope')}). --to hf keeps it. "
            f"To do without it, which changes the model, give --set {SWIFT_ROPE}=null."
        )


def _is_of_swift_4(args: Config) -> bool:
    return "swift_version" in args


def _is_of_slime(args: Config) -> bool:
    return "hf_checkpoint" in args


def _of_swift(args: Args) -> Args:
    args = dict(args)
    if isinstance(args.get("megatron_extra_kwargs"), dict):  # ms-swift 4 lays them over the model's config
        args |= {str(key): value for key, value in args.pop("megatron_extra_kwargs").items()}
    if _is_of_swift_4(args) and args.get("mtp_num_layers") is None:  # whatever the model's config announces
        args["mtp_num_layers"] = 0
    if args.pop("use_shared_expert_gate", None):
        args["moe_shared_expert_gate"] = True
    # With merge_lora the adapters are in the weights. Releases that have no LoRA for Megatron say "lora" all the same.
    if args.get("merge_lora") or "lora_rank" not in args:
        args |= {key: "full" for key in ("train_type", "tuner_type") if args.get(key) == "lora"}
    if args.get("partial_rotary_factor") and not (args.get(SWIFT_ROPE) or LatentAttention.is_in_args(args)):
        args["rotary_percent"] = args.pop("partial_rotary_factor")
    return args


def _of_slime(args: Args) -> Args:
    if not _is_of_slime(args):
        return args
    # Here `router_` is SGLang's router of requests. In another fork it may be a mixture's, so it is no inert prefix.
    args = {key: value for key, value in args.items() if not key.startswith("router_")}
    # In the other mode a Hugging Face config builds the model, and not the args. So that one stays unknown.
    if args.get("megatron_to_hf_mode") == "raw":
        del args["megatron_to_hf_mode"]
    return args


def _of_pai(args: Args) -> Args:
    if "patch_tokenizer_type" not in args:
        return args
    args = {key: value for key, value in args.items() if key not in IDLE_IN_PAI}
    if args.get("vocab_size") == -1:  # Megatron's tokenizer is a placeholder, beside Pai's own
        args |= {"vocab_size": None, "tokenizer_type": None}
    if LatentAttention.is_in_args(args) and "mscale" not in args and "rope_type" not in args:
        args |= {"mscale": 0.707, "mscale_all_dim": 0.707}  # its DeepSeek-V2 has these, and no flag for them
    # Its Llama 3.1 scales the rope in code. Only the length in their scripts tells that model from its Llama 3.
    is_llama3 = args["patch_tokenizer_type"] == "LLama3Tokenizer" and "use_rope_scaling" not in args
    if is_llama3 and args.get("max_position_embeddings") != 8192:
        args |= {"use_rope_scaling": True, "rope_scaling_factor": 8.0, PAI_GUESS: True}
    return args
