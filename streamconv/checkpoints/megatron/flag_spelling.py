"""How Megatron's command line spells an arg."""

import shlex
from typing import Any

from streamconv.checkpoints.megatron.layout import SIZE_ARGS
from streamconv.errors import RefusedError

SPELT = {
    SIZE_ARGS["vpp"]: "num_virtual_stages_per_pipeline_rank",
}
# Each of these is on by default.
SWITCHED_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_swiglu_fusion": "--no-bias-swiglu-fusion",
    "create_attention_mask_in_dataloader": "--no-create-attention-mask-in-dataloader",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
# These lists are one word, and others several.
PATTERNS = ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "linear_attention_freq", "csa_compress_ratios")


def as_flag(key: str, value: Any) -> str:
    """The words that give an arg this value, quoted for bash. "" if it has that value without any."""
    if any(isinstance(word, str) and word.startswith("-") for word in (value if isinstance(value, list) else [value])):
        raise RefusedError(
            f"The run's {key} is {value!r:.80}, which Megatron would take for more flags. "
            "Its args are damaged or forged: use another save."
        )
    flag = "--" + SPELT.get(key, key).replace("_", "-")
    if value is None or isinstance(value, bool):
        if key in SWITCHED_OFF:
            return SWITCHED_OFF[key] if value is False else ""
        return flag if value else ""
    if isinstance(value, list) and key not in PATTERNS:
        return shlex.join([flag, *map(str, value)])
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return shlex.join([flag, f"[{text}]" if isinstance(value, list) else text])
