"""Quantised sources. Block-scaled FP8 can be dequantised; any scheme can be copied as it is."""

from typing import Any

from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.tensors import DType, Scaled, Tensor
from streamconv.tensors.dtypes import FP8

SCALE = "_scale_inv"
KEY = "quantization_config"
# Checkpoints of these schemes do not always say so in their config.
TELLTALES = {".qweight": "gptq or awq", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes", "_blocks": "mxfp4"}


def scheme(config: dict[str, Any] | None, ledger: Ledger) -> str | None:
    for holder in config, (config or {}).get("text_config"):
        if isinstance(holder, dict) and isinstance(settings := holder.get(KEY), dict):
            return str(
                settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "an unnamed scheme")
            )
    for name, tensor in ledger.stock.items():
        if tensor.dtype.is_quantised:
            return f"fp8 without a {KEY}"
        if not tensor.dtype.is_float and (
            found := [word for ending, word in TELLTALES.items() if name.endswith(ending)]
        ):
            return found[0]
    return None


def without_scheme(config: dict[str, Any] | None, ledger: Ledger) -> dict[str, Any] | None:
    """For plain weights under the config of a quantised release, as after training from one."""
    if not config or KEY not in config:
        return config
    ledger.notes.append(f"The weights are not quantised, so the config's {KEY} is left out.")
    return {key: value for key, value in config.items() if key != KEY}


def resolve(config: dict[str, Any] | None, job: Job, ledger: Ledger) -> dict[str, Any] | None:
    """With --dtype, makes one tensor of each weight and its scale. Returns the config that then holds."""
    types = {tensor.dtype for tensor in ledger.stock.values()} if job.hf_config else set()
    if types and all(dtype.is_float and not dtype.is_quantised for dtype in types):
        config = without_scheme(config, ledger)
    method = scheme(config, ledger)
    if method is None:
        return config
    block = config[KEY].get("weight_block_size") if config and method == "fp8" and KEY in config else None
    if not block:
        if job.dtype or job.to not in ("hf", ""):
            raise RefusedError(
                f"The source is quantised ({method}), and streamconv dequantises only block-scaled fp8. "
                "Give `--to hf` without --dtype to copy it, or dequantise it with the tool that made it."
            )
        return config
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise RefusedError(f"weight_block_size in config.json is {block!r:.80}. It must be two whole numbers.")
    if not job.dtype and job.to not in ("hf", ""):
        ledger.refuse(f"The source is fp8, which {job.to} cannot hold. Give --dtype bf16 to dequantise it.")
    dtype = DType.named(job.dtype or "bf16")
    pairs = _pairs(ledger, block)
    if not job.dtype and job.to in ("hf", ""):
        return config
    for name, scale in pairs.items():
        codes = ledger.stock[name]
        ledger.stock[name] = Scaled(codes.shape, dtype, (codes, _spread(ledger.stock.pop(scale), codes, block)))
    assert config is not None
    return {key: value for key, value in config.items() if key != KEY}


def _pairs(ledger: Ledger, block: list[int]) -> dict[str, str]:
    stock, pairs, orphans = ledger.stock, {}, []
    for name, codes in stock.items():
        if codes.dtype in FP8 and name + SCALE not in stock:
            orphans.append(name)
        elif codes.dtype in FP8:
            blocks = tuple(-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=False))
            scale = stock[name + SCALE]
            if len(blocks) == 2 and scale.shape == codes.shape[:-2] + blocks and scale.dtype.is_float:
                pairs[name] = name + SCALE
            else:
                ledger.refuse(
                    f"{name + SCALE} is {scale.dtype} {list(scale.shape)}, and blocks of {block} over "
                    f"{list(codes.shape)} need floats of {list(blocks)}. Is weight_block_size in config.json right?"
                )
        elif name.endswith(SCALE) and not ledger.is_incomplete:
            weight = stock.get(name.removesuffix(SCALE))
            if weight is None or weight.dtype not in FP8:
                ledger.refuse(f"{name} has no fp8 weight. If you dropped that, --drop its scale too.")
    if orphans and not ledger.is_incomplete:
        ledger.refuse(f"The fp8 weights {some(orphans)} have no {SCALE} tensor, and mean nothing without it.")
    return pairs


def _spread(scale: Tensor, codes: Tensor, block: list[int]) -> Tensor:
    """A scale for every code. The blocks at the edges may be ragged."""
    for axis, size in enumerate(block, len(codes.shape) - 2):
        scale = scale.repeat(axis, size).narrow(axis, 0, codes.shape[axis])
    return scale
