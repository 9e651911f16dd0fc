"""`run_config.yaml`, which Megatron-LM and Megatron-Bridge save, read as Megatron's args."""

import re
from typing import Any

from streamconv.blocks.latent_attention import SWITCH
from streamconv.blocks.moe import BALANCING
from streamconv.blocks.sparse_attention import SparseAttention
from streamconv.checkpoints.megatron.hybrid import STACK_SPEC
from streamconv.checkpoints.megatron.saved_args import OBJECT, is_plain, with_new_names
from streamconv.checkpoints.megatron.settings import ACTIVATION, LLAMA3
from streamconv.containers.damage import parsing
from streamconv.containers.documents import read_yaml
from streamconv.errors import RefusedError
from streamconv.model.block import Args
from streamconv.storage import File

RUN_CONFIG = "run_config.yaml"
IN_RUN_CONFIG = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
}
TOKENIZER_KEYS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern")
YARN_FACTOR = "yarn_rotary_scaling_factor"
TANH_GELUS = ("openai_gelu", "fast_gelu", "gelu_pytorch_tanh")

# The classes that build Megatron's plain GPT model from their settings, or a model that a block knows by its class.
# Others add code that no setting shows, as Megatron-Bridge's Gemma 2 scales its embedding.
PLAIN_MODELS = (
    r"megatron\.[\w.]+\.((Bridge)?GPT(MLA)?ModelConfig|(GPT|MLA|(Code)?Llama(2|3|31|32)?|Mistral(Small3)?"
    r"|Qwen(2|25|3|3MoE)|DeepSeek(V2|V2Lite|V3)?|Moonlight|KimiK2)(Model)?Provider\w*)"
    r"|megatron\.training\.models\.hybrid\.HybridModelConfig"
    r"|megatron\.bridge\.[\w.]+\.(BridgeHybrid(MLA)?|Qwen35Hybrid|Qwen35VL|GLM5|DeepSeekV4)ModelConfig"
    r"|megatron\.bridge\.[\w.]+\.(Qwen3VL(MoE)?|DeepSeekV4Hybrid)ModelProvider"
    r"|megatron\.bridge\.models\.gemma\.gemma3_provider\.Gemma3ModelProvider"
    r"|megatron\.bridge\.models\.gemma\.gemma4_config\.Gemma4(Dense)?ModelConfig"
    r"|megatron\.bridge\.models\.gemma_vl\.gemma3_vl_provider\.Gemma3VLModelProvider"
    r"|megatron\.bridge\.models\.gemma_vl\.gemma4_vl_config\.Gemma4(Dense)?VLModelConfig"
)
PLAIN_BUILDERS = (
    r"megatron\.(training\.models\.gpt|bridge\.models\.gpt\.gpt_builder)\.GPTModelBuilder"
    r"|megatron\.training\.models\.hybrid\.HybridModelBuilder"
    r"|megatron\.bridge\.[\w.]+\.(BridgeHybrid|Qwen35Hybrid|Qwen35VL|GLM5|DeepSeekV4)ModelBuilder"
)
# The functions that give Megatron's plain layers. DeepSeek's only leave out the query norm of a model that has none.
PLAIN_SPECS = (
    r"megatron\.core\.models\.gpt\.gpt_layer_specs\.get_gpt_decoder_block_spec"
    r"|megatron\.(bridge\.models\.(gpt_provider|gpt\.gpt_builder)|training\.models\.gpt)"
    r"\.(default|local|transformer_engine)_layer_spec"
    r"|megatron\.bridge\.models\.deepseek\.attention\.(get_deepseek_decoder_block_spec|replace_mla_self_attention)"
    r"|megatron\.core\.[\w.]+\.get_transformer_block_with_experimental_attention_variant_spec"
    r"|megatron\.bridge\.[\w.]+\.(transformer_engine|qwen35|qwen35_vl)_hybrid_stack_spec"
)
SPEC_KEYS = ("transformer_layer_spec", "mtp_layer_spec", "mtp_layer_spec_transform", STACK_SPEC)
HARMLESS_IN_A_SPEC = ("_target_", "_call_", "_partial_", "use_transformer_engine")


def read(file: File, has_hf_config: bool) -> Args:
    """Reads run_config.yaml as Megatron args."""
    document = read_yaml(file)
    with parsing(file, "Megatron run config"):
        if not (outer := _section(document, "model")):
            raise ValueError("it has no model section")
        if not has_hf_config:
            _require_described(file, outer.get("_target_"), model_fields(document))
        return as_args(document)


def of_bridge(file: File | None) -> dict[str, Any] | None:
    """The run config, if Megatron-Bridge wrote it."""
    if file is None or not str((document := read_yaml(file)).get("_target_")).startswith("megatron.bridge."):
        return None
    with parsing(file, "Megatron run config"):
        return document | {"checkpoint": _section(document, "checkpoint")}


def model_fields(document: dict[str, Any]) -> Args:
    """The model's settings. The builder form nests the transformer's within them; the provider form is flat."""
    outer = _section(document, "model")
    model = _laid_over(outer, _section(outer, "transformer"))
    model.pop("transformer", None)
    return model


def as_args(document: dict[str, Any]) -> Args:
    model = model_fields(document)
    args = _without_plain_code(model | {"peft": document.get("peft")})
    args = {key: value if is_plain(value) else OBJECT for key, value in args.items()}
    renamed = {new: args.pop(old) for old, new in IN_RUN_CONFIG.items() if old in args}
    args = _with_llama31_scaling(_with_yarn(_with_activation(_laid_over(args, renamed))))
    is_provider = "transformer" not in document["model"]
    is_tied = args.pop("share_embeddings_and_output_weights", is_provider)  # each form's default
    args |= {
        "untie_embeddings_and_output_weights": not is_tied,
        "group_query_attention": args.get("num_query_groups") is not None,
    }
    if args.get(BALANCING) == "noaux_tc":  # Megatron has no such kind, and so does nothing for it
        args[BALANCING] = "none"
    if str(model.get("_builder_")).endswith(".GLM5ModelBuilder"):  # it counts GPTModel's layers, in a hybrid
        args |= SparseAttention.recounted(args, is_for_hybrid=True)
    return with_new_names(args | _vocabulary(document, model))


def _section(document: dict[str, Any], name: str) -> Args:
    section = document.get(name) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{name} holds no keys and values")
    return {str(key): value for key, value in section.items()}


def _laid_over(under: Args, over: Args) -> Args:
    """Both sets of keys. The second wins, but a null never hides a value."""
    return under | {key: value for key, value in over.items() if value is not None or key not in under}


def _require_described(file: File, target: object, model: Args) -> None:
    """Refuses a model whose settings do not tell what it computes."""
    way_on = "If it is a model of a family that streamconv knows, give --hf-config with that model's folder."
    if target and not re.fullmatch(PLAIN_MODELS, str(target)):
        raise RefusedError(
            f"{file.url} builds its model with {str(target).rpartition('.')[2]:.80}, which may compute more than its "
            f"settings say. {way_on}"
        )
    # Before release 0.4, Megatron-Bridge sets YaRN's numbers as attributes, which it does not save.
    is_yarn = model.get("position_embedding_type") == "yarn" and not model.get(SWITCH)
    if is_yarn and model.get(YARN_FACTOR) is None and str(target).startswith("megatron.bridge."):
        raise RefusedError(f"{file.url} says that the model has YaRN, and lacks its {YARN_FACTOR}. {way_on}")


def _without_plain_code(model: Args) -> Args:
    """The settings without those that name Megatron's plain code. Other code is left by its name, and is pinned."""
    args = dict(model)
    if (builder := args.pop("_builder_", None)) and not re.fullmatch(PLAIN_BUILDERS, str(builder)):
        args["model_builder"] = builder
    for key in (*SPEC_KEYS, "transformations", "peft"):
        code = args.pop(key, None)
        if not isinstance(code, dict):
            args |= {key: code} if code else {}
            continue
        name = str(code.get("_target_"))
        given = [str(part) for part, value in code.items() if part not in HARMLESS_IN_A_SPEC and value != []]
        if key not in SPEC_KEYS or not re.fullmatch(PLAIN_SPECS, name):
            args[key] = name
        elif given:
            args[key] = f"{name.rpartition('.')[2]} with {', '.join(given)}"
    return args


def _with_activation(args: Args) -> Args:
    """The args with Megatron's flags for `activation_func`, which is a word in Bridge's builder form."""
    args = dict(args)
    function = args.pop("activation_func", None) or "gelu"
    if isinstance(function, dict):
        name = "gelu_tanh" if function.get("approximate") == "tanh" else str(function["_target_"])
    elif isinstance(function, str):
        name = function
    else:
        raise ValueError(f"activation_func cannot be {function!r:.40}")
    if name.startswith(("torch.", "megatron.")):  # another module's function may be anything, whatever its name
        name = name.rpartition(".")[2]
    name = "gelu_tanh" if name in TANH_GELUS else "squared_relu" if name == "relu2" else name
    gated = bool(args.pop("gated_linear_unit", False))
    return args | {
        "swiglu": gated and name != "quick_gelu",
        "quick_geglu": name == "quick_gelu",
        "squared_relu": name == "squared_relu",
        "bias_gelu_fusion": bool(args.get("bias_gelu_fusion")),
        ACTIVATION: None if name in (("silu", "quick_gelu") if gated else ("gelu", "squared_relu")) else name,
    }


def _with_yarn(args: Args) -> Args:
    """The args with one set of YaRN's numbers: LatentAttention reads the plain names, and Attention `yarn_*`."""
    if args.get(SWITCH):
        return {key: value for key, value in args.items() if not key.startswith("yarn_")}
    args = {
        key: value for key, value in args.items() if key not in ("rotary_scaling_factor", "mscale", "mscale_all_dim")
    }
    if args.get("position_embedding_type") != "yarn" or args.get(YARN_FACTOR) is None:
        # The factor scales queries and keys even without YaRN, so it stays, and is pinned.
        return {key: value for key, value in args.items() if not key.startswith("yarn_") or key == YARN_FACTOR}
    args["rotary_scaling_factor"] = args.pop(YARN_FACTOR)
    mscales = {key: args.pop(f"yarn_{key}", None) for key in ("mscale", "mscale_all_dim")}
    if None not in mscales.values():  # Megatron uses the two together or not at all
        args |= mscales
    if args.get("yarn_correction_range_round_to_int", True) is None:  # it takes this null for a no
        args["yarn_correction_range_round_to_int"] = False
    return args


def _with_llama31_scaling(args: Args) -> Args:
    """The args with the scaling that Megatron-Bridge 0.1 and 0.2 give to the rope of a built Llama 3.1."""
    if "old_context_len" not in args:
        return args
    args = dict(args)
    factor = args.pop("scale_factor")
    scaling = dict(zip(LLAMA3, map(args.pop, ("low_freq_factor", "high_freq_factor", "old_context_len")), strict=True))
    if scaling == LLAMA3 and not args.get("use_rope_scaling"):
        return args | {"use_rope_scaling": True, "rope_scaling_factor": factor}
    return args | {"rope_scaling": {"rope_type": "llama3", "factor": factor} | scaling}


def _vocabulary(document: dict[str, Any], model: Args) -> Args:
    """The args for the number of tokens and for the tokenizer.

    In Megatron-Bridge the model has that number, and the tokenizer's is a dummy that only a NullTokenizer reads. In
    Megatron-LM the model has the padded number, and the tokenizer has what --vocab-size said.
    """
    tokenizer = _section(document, "tokenizer")
    args = {key: tokenizer[key] for key in TOKENIZER_KEYS if isinstance(tokenizer.get(key), str)}
    size = model.get("vocab_size")
    if str(document.get("_target_")).startswith("megatron.training.") and not model.get("should_pad_vocab"):
        args["padded_vocab_size"], size = size, tokenizer.get("vocab_size")
    elif size is None and args.get("tokenizer_type") == "NullTokenizer":
        size = tokenizer.get("vocab_size")
    if size is not None and not (type(size) is int and size > 0):
        raise ValueError(f"vocab_size cannot be {size!r:.40}")
    return args | {"vocab_size": size}
