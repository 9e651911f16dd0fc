"""The exact Megatron flags for an output.

Megatron restores only some settings from `args`, and it reports success with weights left unloaded.
"""

from pathlib import Path

from streamconv.blocks.moe import LAYER_FREQ
from streamconv.checkpoints.megatron import hybrid, pp_layout
from streamconv.checkpoints.megatron.flag_spelling import as_flag
from streamconv.checkpoints.megatron.iterations import folder_of
from streamconv.checkpoints.megatron.layout import SIZE_ARGS
from streamconv.checkpoints.megatron.settings import ACTIVATION
from streamconv.checkpoints.megatron.tokenizer_flags import tokenizer_flags
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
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
    "hash_moe_vocab_size",
    "no_save_optim",
    "no_save_rng",
    "spec",
}
# These are carried over from a Megatron source's run, though no other format has them.
OF_THE_RUN: tuple[str, ...] = ("fp32_residual_connection", "moe_router_load_balancing_type", "moe_z_loss_coeff")
OF_THE_RUN += ("moe_router_bias_update_rate", "moe_expert_capacity_factor", "moe_pad_expert_input_to_capacity")
OF_THE_RUN += ("moe_token_drop_policy", "moe_input_jitter_eps")
HEADER = """\
# The Megatron flags for this checkpoint. Flags that you add after them win.
#
#   source {flags}
#   torchrun ... {launcher}{script} "${{MEGATRON_FLAGS[@]}}" <data and training flags>
#
# To resume from a later save of your own, add --load SAVE.
{remark}
CHECKPOINT="$(CDPATH= cd -- "$(dirname -- "${{BASH_SOURCE[0]}}")" >/dev/null && pwd -P)"
MEGATRON_FLAGS=(
"""
NEEDS_LAUNCHER = (
    "#\n# Megatron has no flag for {what}. The launcher adds one, and without it these flags are refused.\n"
)


def files(model: Model, args: Args, own: Args, iteration: int | None, ledger: Ledger) -> tuple[list[OutputFile], str]:
    """The flags file, the launcher if it is needed, and the advice for the summary.

    `own` are the args that describe the output, and `args` has the source run's too.
    """
    settings = {key: value for key, value in own.items() if key not in NO_FLAG}
    if pp_layout.ARG in own or hybrid.PATTERN in own:  # Megatron counts their stages, and rejects being told too
        del settings[SIZE_ARGS["vpp"]]
    lines = [line for key, value in (settings | _run_settings(model, args)).items() if (line := as_flag(key, value))]
    if not model.arch.has_experts:
        lines = [line for line in lines if not line.startswith(("--moe", "--expert"))]
        if isinstance(own.get(LAYER_FREQ), list):
            lines.append(f"{as_flag(LAYER_FREQ, own[LAYER_FREQ])}  # with a list, each layer has keys of its own")
    elif not own["moe_grouped_gemm"] and own["transformer_impl"] != "local":
        lines.append("--no-moe-grouped-gemm  # before megatron-core 0.21 this is the default, and no flag")
    lines = [*_loading(model, own, iteration, ledger), "--exit-on-missing-checkpoint", *lines, *_spec(own, ledger)]
    lines += tokenizer_flags(model, args)
    by_launcher = {ACTIVATION: "the activation {!r}"}
    for block in model.arch.used:
        by_launcher |= block.BY_LAUNCHER
    lacking = [text.format(own[key]) for key, text in by_launcher.items() if key in own]
    what = " or ".join(lacking)
    header = HEADER.format(
        flags=FLAGS,
        script="pretrain_hybrid.py" if hybrid.PATTERN in own else "pretrain_gpt.py",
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


def _loading(model: Model, own: Args, iteration: int | None, ledger: Ledger) -> list[str]:
    """The flags that load the output. No later flag undoes --no-load-optim or --no-load-rng, so they are avoided.

    Megatron looks for no state in a release, and in torch_dist for no RNG state that the args say is not there.
    """
    if iteration is None or model.states:
        return ['--load "$CHECKPOINT"']
    if own.get("use_legacy_models"):
        ledger.notes.append(
            f"Before you resume from a save of your own, take --no-load-optim and --no-load-rng out of {FLAGS}."
        )
        return ['--load "$CHECKPOINT"', "--no-load-optim", "--no-load-rng"]
    if iteration:
        ledger.notes.append(
            f"Without training state, Megatron starts from these weights at iteration 0. To go on at {iteration:,} "
            'with a new optimizer, add --load "$CHECKPOINT" --no-load-optim --no-load-rng to the first launch only.'
        )
    return [
        "# This --load has no tracker, so the pretrained weights are taken. Some scripts load nothing without one.",
        f'--load "$CHECKPOINT/{folder_of(iteration)}"',
        '--pretrained-checkpoint "$CHECKPOINT"',
    ]


def _spec(own: Args, ledger: Ledger) -> list[str]:
    """The lines for a run's --spec. Megatron imports the module that it names, so only the user may name it."""
    if not own.get("spec"):
        return []
    ledger.notes.append(
        f"The run was built with --spec {own['spec']!r:.200}, which Megatron would import. "
        f"To launch, set MEGATRON_SPEC to that module and function before you source {FLAGS}."
    )
    return [
        f"# The run had --spec {own['spec']!a:.200}",
        "--spec ${MEGATRON_SPEC:?set it to the module and the function that build the layers}",
    ]


def _run_settings(model: Model, args: Args) -> Args:
    """The settings that Megatron needs in order to start, and to train this model."""
    arch = model.arch
    settings: Args = {key: args[key] for key in OF_THE_RUN if key in args} | {
        "seq_length": args.get("seq_length") or min(arch.max_positions, 4096),
        "micro_batch_size": args.get("micro_batch_size") or 1,
        "use_distributed_optimizer": bool(model.states and args.get("use_distributed_optimizer")),
    }
    if args["transformer_impl"] == "local":  # its layers use torch's norms, which reject this default
        settings["no_persist_layer_norm"] = True
    for block in arch.used:
        settings |= block.launch_args(arch, args)
    return settings
