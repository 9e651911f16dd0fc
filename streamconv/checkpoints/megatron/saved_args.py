"""The `args` that a checkpoint saved, under the names that Megatron has for them today."""

from typing import Any

from streamconv.checkpoints.megatron.hybrid import as_gpt_args
from streamconv.checkpoints.megatron.trainer_spellings import in_megatrons_words
from streamconv.containers.pickles import Global, Record
from streamconv.model.block import Args
from streamconv.tensors import DType

OBJECT = "an object"
RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "orig_vocab_size": "vocab_size",
    "rope_theta": "rotary_base",
}


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is plain data, which any Megatron loads without running code."""
    if isinstance(value, Global):
        return value.module == "torch" and any(value.name == dtype.value for dtype in DType)
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < 3 and len(items) <= 10_000 and all(is_plain(item, depth + 1) for item in items)
    return value is None or (type(value) is int and value.bit_length() < 128) or type(value) in (bool, float, str)


def saved_args(common: dict[str, Any]) -> Args:
    """The args that are plain data."""
    plain = {key: value for key, value in _all_args(common).items() if is_plain(value)}
    return with_new_names(in_megatrons_words(plain))


def opaque_args(common: dict[str, Any]) -> Args:
    """The args that hold objects, each with a word for its value. They cannot be kept, and are still accounted for."""
    return {key: OBJECT for key, value in _all_args(common).items() if not is_plain(value)}


def _all_args(common: dict[str, Any]) -> Args:
    record = common.get("args")
    given = record.state if isinstance(record, Record) else record
    return {key: value for key, value in given.items() if isinstance(key, str)} if isinstance(given, dict) else {}


def with_new_names(args: Args) -> Args:
    if devices := args.get("moe_router_topk_limited_devices"):  # a group of experts for each rank
        args = args | {"moe_router_topk_limited_devices": None, "moe_router_group_topk": devices}
        args["moe_router_num_groups"] = args.get("expert_model_parallel_size")
    args = args | {
        new: args[old] for old, new in RENAMED.items() if args.get(new) is None and args.get(old) is not None
    }
    if args.get("rope_theta") == args.get("rotary_base"):  # Megatron still reads the other old names
        args.pop("rope_theta", None)
    args = as_gpt_args(args)
    if args.get("mtp_use_repeated_layer") and args.get("mtp_num_layers") in (None, 0, 1):  # nothing is repeated
        args = args | {"mtp_use_repeated_layer": False}
    return args
