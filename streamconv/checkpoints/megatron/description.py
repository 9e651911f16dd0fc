"""What a Megatron checkpoint says of its model: `args`, `run_config.yaml` and a Hugging Face config must agree."""

import math
import re
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import family_choice, quantised
from streamconv.checkpoints.megatron.settings import ACTIVATION, LLAMA3, OWN_BLOCKS, dialect_for, dialect_of
from streamconv.containers.damage import parsing
from streamconv.containers.documents import read_yaml
from streamconv.containers.pickles import Global, Record
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.settings import describe
from streamconv.storage import File
from streamconv.tensors import DType

RUN_CONFIG = "run_config.yaml"
# Training always saves these. Converters often save a handful of sizes and no more.
ESSENTIAL = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "max_position_embeddings", "swiglu")
RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "orig_vocab_size": "vocab_size",
    "rope_theta": "rotary_base",
}
IN_RUN_CONFIG = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "bias_activation_fusion": "bias_gelu_fusion",
}

# The classes that build Megatron's plain GPT model from their settings. Others add code that no setting shows, as
# Megatron-Bridge's Gemma scales its embedding.
PLAIN_BUILDERS = (
    r"(Bridge)?GPT(MLA)?ModelConfig|(GPT|KimiK2)Provider\w*|(GPT|MLA|(Code)?Llama(2|3|31|32)?|Mistral(Small3)?"
    r"|Qwen(2|25|3|3MoE)|DeepSeek(V2|V2Lite|V3)?|Moonlight)ModelProvider\w*"
)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is plain data, which any Megatron loads without running code."""
    if isinstance(value, Global):
        return value.module == "torch" and any(value.name == dtype.value for dtype in DType)
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < 3 and len(items) <= 10_000 and all(is_plain(item, depth + 1) for item in items)
    return value is None or (type(value) is int and value.bit_length() < 128) or type(value) in (bool, float, str)


def saved_args(common: dict[str, Any]) -> Args:
    record = common.get("args")
    given = record.state if isinstance(record, Record) else record
    items = given.items() if isinstance(given, dict) else ()
    return _with_new_names({key: value for key, value in items if isinstance(key, str) and is_plain(value)})


def architecture(
    args: Args, vocab_rows: int, checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger
) -> tuple[Architecture, Args, dict[str, Any] | None]:
    """The architecture, the args as run_config.yaml completes them, and the Hugging Face config."""
    known_blocks = [kind.__name__ for kind in family_choice.own_kinds(job)]
    if unknown := [str(name) for name in args.get(OWN_BLOCKS) or () if name not in known_blocks]:
        raise RefusedError(
            f"{checkpoint.url} has blocks of a user's own family ({some(unknown)}). Give it with --family."
        )
    config = quantised.without_scheme(companions.read_config(checkpoint), ledger)
    family = family_choice.of_config(config, job)
    if config is not None and needs.tensors == "by name":
        family = family_choice.required(config, job)
    by_config = family.dialect.read(config, CONFIG) if family and config else None
    beside = {}
    if RUN_CONFIG in checkpoint.files:
        beside[RUN_CONFIG] = from_file = _run_config(checkpoint.files[RUN_CONFIG], has_hf_config=bool(by_config))
        args = (args or from_file) | ({ACTIVATION: from_file[ACTIVATION]} if from_file.get(ACTIVATION) else {})
    args_by_source = {f"the args in {checkpoint.url}": args} | beside
    vocab = args.get("vocab_size") or (config or {}).get("vocab_size")
    readings = {}
    for where, given in args_by_source.items():
        if absent := [key for key in ESSENTIAL if given.get(key) is None]:
            if by_config is None:
                raise RefusedError(f"{where} lack {', '.join(absent)}. Give --hf-config with the model's folder.")
            given = dialect_for(by_config).write(by_config) | {
                key: value for key, value in given.items() if value is not None
            }
        readings[where] = dialect_of(given, family_choice.own_kinds(job)).read(
            given | {"vocab_size": vocab or vocab_rows}, where
        )
    if not vocab:
        ledger.notes.append(
            f"The args have no vocab_size, so all {vocab_rows:,} rows count as tokens. --hf-config trims them."
        )
    (first, arch), *_ = readings.items()
    if by_config and family and config:
        # The args count the tokenizer's tokens, and a config may have more.
        if arch.vocab < by_config.vocab <= vocab_rows:
            readings = {where: replace(reading, vocab=by_config.vocab) for where, reading in readings.items()}
            arch = readings[first]
        if by_config.prediction_layers and not arch.prediction_layers:
            by_config = replace(by_config, prediction_layers=0)
            if (key := family.dialect.label("prediction_layers")) in config:
                config = config | {key: 0}
                ledger.notes.append(
                    "The config announces multi-token prediction layers. This run has none, so it now says 0."
                )
        readings[CONFIG] = by_config
    problems = [
        f"{dialect_for(arch).label(field)} is {describe(arch, field)} in {first}, and {describe(other, field)} "
        f"in {where}. Are they of one model?"
        for where, other in readings.items()
        for field in arch.differences(other)
    ]
    if arch.vocab > vocab_rows:
        problems.append(
            f"vocab_size is {arch.vocab:,}, and the embedding has {vocab_rows:,} rows. Are they of one model?"
        )
    if not args.get("vocab_size") and vocab_rows - arch.vocab >= _padding_step(args):
        problems.append(
            f"The embedding has {vocab_rows:,} rows, too many to be padding for the {arch.vocab:,} tokens of {CONFIG}. "
            "Set its vocab_size to the number of tokens that the run had."
        )
    if problems:
        raise RefusedError(*problems)
    return arch, args, config


def _padding_step(args: Args) -> float:
    sizes = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    return math.prod(size if type(size) is int else math.inf for size in sizes)


def _with_new_names(args: Args) -> Args:
    if devices := args.get("moe_router_topk_limited_devices"):  # a group of experts for each rank
        args = args | {"moe_router_topk_limited_devices": None, "moe_router_group_topk": devices}
        args["moe_router_num_groups"] = args.get("expert_model_parallel_size")
    return args | {
        new: args[old] for old, new in RENAMED.items() if args.get(new) is None and args.get(old) is not None
    }


def _run_config(file: File, has_hf_config: bool) -> Args:
    """Reads run_config.yaml as Megatron args.

    Megatron-LM nests the transformer's settings within the model's; Bridge has them side by side.
    """
    document = read_yaml(file)
    with parsing(file, "Megatron run config"):
        builder = document["model"].get("_target_", "GPTModelConfig").rpartition(".")[2]
        if not has_hf_config and not re.fullmatch(PLAIN_BUILDERS, builder):
            raise RefusedError(
                f"{file.url} builds its model with {builder:.80}, which may compute more than its settings say. "
                "If it is a model of a family that streamconv knows, give --hf-config with that model's folder."
            )
        model = document["model"] | document["model"].get("transformer", {})
        args = {IN_RUN_CONFIG.get(key, key): value for key, value in model.items() if is_plain(value)}
        function = model.get("activation_func") or {}
        name = function.get("_target_", "gelu").rpartition(".")[2]
        name = "gelu_tanh" if name in ("openai_gelu", "fast_gelu") or function.get("approximate") == "tanh" else name
        gated = bool(model.get("gated_linear_unit"))
        args |= {
            "vocab_size": (document.get("tokenizer") or {}).get("vocab_size"),
            "untie_embeddings_and_output_weights": not model["share_embeddings_and_output_weights"],
            "group_query_attention": model.get("num_query_groups") is not None,
            "swiglu": gated and name != "quick_gelu",
            "quick_geglu": name == "quick_gelu",
            "squared_relu": name == "squared_relu",
            ACTIVATION: None if name in (("silu", "quick_gelu") if gated else ("gelu", "squared_relu")) else name,
        }
        if "old_context_len" in model:  # Megatron-Bridge scales Llama 3.1's rope after it has built the model
            scaling = model.get("low_freq_factor"), model.get("high_freq_factor"), model["old_context_len"]
            if scaling != tuple(LLAMA3.values()):
                raise RefusedError(f"{file.url} scales the rope in a way that Megatron's args cannot express.")
            args |= {"use_rope_scaling": True, "rope_scaling_factor": model["scale_factor"]}
    return _with_new_names(args)
