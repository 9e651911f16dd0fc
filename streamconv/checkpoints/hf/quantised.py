"""Quantised sources. Block-scaled FP8 can be dequantised; any scheme can be copied as it is."""

import functools
from fnmatch import fnmatchcase
from typing import Any

from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf.overrides import TEXT
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.inventory import Encoded, decoded
from streamconv.model.ledger import Ledger
from streamconv.operations.fp8_block import dequantised
from streamconv.tensors import DType, Shape
from streamconv.tensors.dtypes import FP8

SCALE = "_scale_inv"
KEY = "quantization_config"
EXPERTS_DTYPE = "expert_dtype"  # DeepSeek-V4 has this part of its scheme beside that key
# Checkpoints of these schemes do not always say so in their config.
TELLTALES = {".qweight": "gptq or awq", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes", "_blocks": "mxfp4"}


def _settings(config: dict[str, Any] | None) -> dict[str, Any] | None:
    """The quantization_config of the model, or else of the language model within it."""
    for holder in config, (config or {}).get(TEXT):
        if isinstance(holder, dict) and isinstance(settings := holder.get(KEY), dict):
            return settings
    return None


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in (KEY, EXPERTS_DTYPE)}
    return plain | {TEXT: _plain(config[TEXT])} if isinstance(config.get(TEXT), dict) else plain


def scheme(config: dict[str, Any] | None, ledger: Ledger) -> str | None:
    if (settings := _settings(config)) is not None:
        return str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "an unnamed scheme"))
    for name, tensor in ledger.inventory.unclaimed.items():
        if tensor.dtype.is_quantised:
            return f"fp8 without a {KEY}"
        if not tensor.dtype.is_float and (
            found := [word for ending, word in TELLTALES.items() if name.endswith(ending)]
        ):
            return found[0]
    return None


def without_scheme(config: dict[str, Any] | None, ledger: Ledger) -> dict[str, Any] | None:
    """Returns the config without its quantization_config.

    This is for plain weights under the config of a quantised release, as after training from one.
    """
    if not config or _settings(config) is None:
        return config
    ledger.notes.append(f"The weights are not quantised, so the config's {KEY} is left out.")
    return _plain(config)


def resolve(config: dict[str, Any] | None, job: Job, needs: Needs, ledger: Ledger) -> dict[str, Any] | None:
    """With --dtype, makes one tensor of each weight and its scale. Returns the config that then holds."""
    unclaimed, is_plain_needed = ledger.inventory.unclaimed, needs.tensors == "by role"
    if config and _settings(config) is not None and _are_plain_weights(config, job, ledger):
        config = without_scheme(config, ledger)
    method = scheme(config, ledger)
    if method is None:
        return config
    block = (_settings(config) or {}).get("weight_block_size") if method == "fp8" else None
    if block and any(
        name.endswith(".weight") and name.removesuffix("weight") + "scale" in unclaimed for name in unclaimed
    ):
        method, block = "fp8 with a `.scale` for each weight, and perhaps fp4 experts, as DeepSeek-V4 has it", None
    if not block:
        if job.dtype or is_plain_needed:
            raise RefusedError(
                f"The source is quantised ({method}), and streamconv dequantises only block-scaled fp8 "
                f"with {SCALE} tensors. "
                "Give `--to hf` without --dtype to copy it, or dequantise it with the tool that made it."
            )
        return config
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise RefusedError(f"weight_block_size in config.json is {block!r:.80}. It must be two whole numbers.")
    if not job.dtype and is_plain_needed:
        ledger.refuse(f"The source is fp8, which {needs.target} cannot hold. Give --dtype bf16 to dequantise it.")
    dtype = DType.named(job.dtype or "bf16")
    pairs = _pairs(ledger, block)
    if not job.dtype and not is_plain_needed:
        return config
    if kept := [name for glob in job.keep_dtype for name in pairs if fnmatchcase(name, glob)]:
        ledger.refuse(
            f"--keep-dtype names {some(kept)}, and fp8 weights cannot stay so under --dtype. Narrow the glob."
        )
    decode = functools.partial(dequantised, box=block, dtype=dtype)
    for name, scale in pairs.items():
        codes, scales = decoded(unclaimed[name]), decoded(unclaimed.pop(scale))
        unclaimed[name] = Encoded(codes.shape, dtype, (codes, scales), decode)
    assert config is not None
    return _plain(config)


def _are_plain_weights(config: dict[str, Any], job: Job, ledger: Ledger) -> bool:
    """Whether the tensors show that the config's scheme is not theirs.

    Some schemes quantise plain weights as they load them. A borrowed config, or FP8 without a scale, is no such case.
    """
    inventory = ledger.inventory
    # DeepSeek-V4's table of experts is of integers, and no weight.
    types = {tensor.dtype for name, tensor in inventory.unclaimed.items() if not name.endswith(".tid2eid")}
    if inventory.is_incomplete or not types or not all(dtype.is_float and not dtype.is_quantised for dtype in types):
        return False
    has_scales = any(name.endswith(("_scale", SCALE)) for name in inventory.unclaimed)
    return bool(job.hf_config) or (scheme(config, ledger) == "fp8" and not has_scales)


def _pairs(ledger: Ledger, block: list[int]) -> dict[str, str]:
    """The name of each FP8 weight, and of its scales."""
    unclaimed, pairs, orphans = ledger.inventory.unclaimed, {}, []
    for name, codes in unclaimed.items():
        if codes.dtype in FP8 and name + SCALE not in unclaimed:
            orphans.append(name)
        elif codes.dtype in FP8:
            blocks = _scales_shape(codes.shape, *block)
            scale = unclaimed[name + SCALE]
            if scale.shape == blocks and scale.dtype.is_float:
                pairs[name] = name + SCALE
            else:
                ledger.refuse(
                    f"{name + SCALE} is {scale.dtype} {list(scale.shape)}, and blocks of {block} over "
                    f"{list(codes.shape)} need floats of {list(blocks or ())}. "
                    "Is weight_block_size in config.json right?"
                )
        elif name.endswith(SCALE) and not ledger.inventory.is_incomplete:
            weight = unclaimed.get(name.removesuffix(SCALE))
            if weight is None or weight.dtype not in FP8:
                ledger.refuse(f"{name} has no fp8 weight. If you dropped that, --drop its scale too.")
    if orphans and not ledger.inventory.is_incomplete:
        ledger.refuse(f"The fp8 weights {some(orphans)} have no {SCALE} tensor, and mean nothing without it.")
    return pairs


@functools.lru_cache(256)
def _scales_shape(shape: Shape, rows: int, columns: int) -> Shape | None:
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)) if len(shape) > 1 else None
