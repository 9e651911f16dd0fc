"""The exact Megatron flags for an output.

Megatron restores only some settings from `args`, and it reports success with weights left unloaded.
"""

import shlex
from pathlib import Path
from typing import Any

from streamconv.checkpoints.megatron.layout import SIZE_ARGS
from streamconv.checkpoints.megatron.settings import ACTIVATION
from streamconv.model.block import Args
from streamconv.model.model import Model
from streamconv.plans import OutputFile

FLAGS, LAUNCHER = "megatron_flags.sh", "megatron_launcher.py"
NO_FLAG = {
    "params_dtype",
    "layernorm_epsilon",
    "data_parallel_size",
    "add_position_embedding",
    "tokenizer_type",
    "vocab_size",
}
SPELT = {
    SIZE_ARGS["vpp"]: "num_virtual_stages_per_pipeline_rank",
    "no_save_optim": "no_load_optim",
    "no_save_rng": "no_load_rng",
}
# Each of these is on by default.
SWITCHED_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
PATTERNS = ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq")  # one word; other lists are several
TOKENIZER_ARGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern")
# These are carried over from a Megatron source's run, though no other format has them.
OF_THE_RUN: tuple[str, ...] = ("fp32_residual_connection", "moe_router_load_balancing_type", "moe_z_loss_coeff")
OF_THE_RUN += ("moe_router_bias_update_rate", "moe_expert_capacity_factor", "moe_pad_expert_input_to_capacity")
OF_THE_RUN += ("moe_token_drop_policy", "moe_input_jitter_eps")
HEADER = """\
# The Megatron flags for this checkpoint. Flags that you add after them win.
#
#   source {flags}
#   torchrun ... {launcher}pretrain_gpt.py "${{MEGATRON_FLAGS[@]}}" <data and training flags>
{remark}
CHECKPOINT="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd -P)"
MEGATRON_FLAGS=(
  --load "$CHECKPOINT"
  --exit-on-missing-checkpoint
"""
NEEDS_LAUNCHER = (
    "#\n# Megatron has no flag for {what}. The launcher adds one, and without it these flags are refused.\n"
)


def files(model: Model, args: Args, own: Args) -> tuple[list[OutputFile], str]:
    """The flags file, the launcher if it is needed, and the advice for the summary.

    `own` are the args that describe the output, and `args` has the source run's too.
    """
    settings = {key: value for key, value in own.items() if key not in NO_FLAG}
    lines = [line for key, value in (settings | _run_settings(model, args)).items() if (line := _flag(key, value))]
    if not model.arch.has_experts:
        lines = [line for line in lines if not line.startswith(("--moe", "--expert"))]
    elif not own["moe_grouped_gemm"] and own["transformer_impl"] != "local":
        lines.append("--no-moe-grouped-gemm  # before megatron-core 0.21 this is the default, and no flag")
    lines += _tokenizer(model, args)
    by_launcher = {ACTIVATION: "the activation {!r}"}
    for block in model.arch.used:
        by_launcher |= block.BY_LAUNCHER
    lacking = [text.format(own[key]) for key, text in by_launcher.items() if key in own]
    what = " or ".join(lacking)
    header = HEADER.format(
        flags=FLAGS,
        launcher=f'"$CHECKPOINT/{LAUNCHER}" ' if lacking else "",
        remark=NEEDS_LAUNCHER.format(what=what) if lacking else "",
    )
    text = header + "".join(f"  {line}\n" for line in lines) + ")\n"
    written = [OutputFile.of(FLAGS, text.encode(errors="backslashreplace"))]
    advice = f"Launch Megatron with the flags in {{DST}}/{FLAGS}"
    if lacking:
        written.append(OutputFile.of(LAUNCHER, Path(__file__).with_name("launcher.py").read_bytes()))
        advice += f", through {LAUNCHER} beside it: Megatron has no flag for {what}"
    return written, advice + "."


def _run_settings(model: Model, args: Args) -> Args:
    """The settings that Megatron needs in order to start, and to train this model."""
    arch = model.arch
    settings: Args = {key: args[key] for key in OF_THE_RUN if key in args} | {
        "seq_length": args.get("seq_length") or min(arch.max_positions, 4096),
        "micro_batch_size": args.get("micro_batch_size") or 1,
        "use_distributed_optimizer": bool(model.states and args.get("use_distributed_optimizer")),
    }
    for block in arch.used:
        settings |= block.launch_args(arch, args)
    return settings


def _tokenizer(model: Model, args: Args) -> list[str]:
    size = f"--vocab-size {model.arch.vocab}"
    if model.files.keys() & {"tokenizer.json", "tokenizer_config.json"}:
        return ["--tokenizer-type HuggingFaceTokenizer", '--tokenizer-model "$CHECKPOINT"', size]
    if args.get("tokenizer_model") or args.get("vocab_file"):
        return [*(line for key in TOKENIZER_ARGS if (line := _flag(key, args.get(key)))), size]
    return ["--tokenizer-type NullTokenizer  # the source had no tokenizer: give yours", size]


def _flag(key: str, value: Any) -> str:
    flag = "--" + SPELT.get(key, key).replace("_", "-")
    if value is None or isinstance(value, bool):
        if key in SWITCHED_OFF:
            return SWITCHED_OFF[key] if value is False else ""
        return flag if value else ""
    if isinstance(value, list) and key not in PATTERNS:
        return shlex.join([flag, *map(str, value)])
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return shlex.join([flag, f"[{text}]" if isinstance(value, list) else text])
