"""What a Megatron checkpoint says of its model: `args`, `run_config.yaml` and a Hugging Face config must agree."""

from typing import Any

from msgspec import Struct

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import configs, family_choice, quantised
from streamconv.checkpoints.megatron import hybrid, run_config, score_heads, trainer_spellings, vocabulary
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.run_config import RUN_CONFIG
from streamconv.checkpoints.megatron.settings import (
    ACTIVATION,
    OWN_BLOCKS,
    dialect_for,
    without_unread_scaling,
)
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger
from streamconv.model.settings import Dialect, describe
from streamconv.model.ways_on import keys_between

# Training always saves these. Converters often save a handful of sizes and no more.
ESSENTIAL = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "max_position_embeddings", "swiglu")
LENGTH = "max_position_embeddings"
GUESSED_LENGTH = "streamconv_guessed_length"  # a reshard leaves this in the args of a run that did not know its context


class Description(Struct, frozen=True, kw_only=True):
    """A run's model. `args` are completed by its run config, and `config` agrees with them."""

    architecture: Architecture
    args: Args
    config: dict[str, Any] | None
    dialect: Dialect
    unknown: dict[str, Any]
    vouched: Args
    knows_vocab: bool


def described(
    args: Args,
    opaque: Args,
    vocab_rows: int,
    output_layer: score_heads.OutputLayer,
    checkpoint: Checkpoint,
    job: Job,
    needs: Needs,
    ledger: Ledger,
) -> Description:
    """Reads all that describes the model. `opaque` are the args that hold objects."""
    _require_own_blocks(args, checkpoint, job)
    config = configs.with_set(quantised.without_scheme(companions.read_config(checkpoint), ledger), job, ledger)
    family = family_choice.of_config(config, job)
    if config is not None and (job.set or needs.tensors == "by name"):
        family = family_choice.required(config, job)
    by_config, unknown = None, {}
    if family and config:
        reading = configs.accounted(config, family, ledger, is_translated=needs.translates_args)
        by_config, unknown = reading.architecture, reading.unknown
    is_vouched_for = by_config is not None

    knows_length = LENGTH in job.set or (trainer_spellings.knows_context_length(args) and not args.get(GUESSED_LENGTH))
    args = {key: value for key, value in args.items() if key != GUESSED_LENGTH}
    args, spelt = _with_run_config(args, checkpoint, is_vouched_for)
    args = without_unread_scaling(args)
    stated = job.set.get("vocab_size") or (by_config.vocab if by_config else (config or {}).get("vocab_size"))
    tokens = vocabulary.of_run(
        args, stated if type(stated) is int else None, vocab_rows, checkpoint, job, needs, ledger
    )
    scores = score_heads.args_for(output_layer, args, by_config, job, ledger)
    readings: dict[str, Architecture] = {}
    unknown_args: Args = {}
    for where, given in spelt.items():
        given = opaque | _completed(given, by_config, where) | {"vocab_size": tokens.size} | scores
        reading = dialect_of(given, family_choice.own_kinds(job)).account_for(given, where, ledger.ignored)
        readings[where] = reading.architecture
        unknown_args |= reading.unknown
    fate = "A reshard keeps them in the checkpoint, and in no flags file." if needs.keeps_args else ""
    unknown |= configs.account_for_run(unknown_args, is_vouched_for, needs.translates_args, fate, ledger)

    first = next(iter(readings))
    source = dialect_for(readings[first])
    if job.set and config is None:
        family = configs.family_for_set(readings[first], source, job, ledger, must_fit=needs.translates_args)
        made = configs.with_set(family.config(readings[first]), job, ledger) or {}
        as_set = configs.accounted(made, family, ledger, needs.translates_args).architecture
        if needs.translates_args:  # in a Megatron output, this config would vouch for the args that it was made from
            config, by_config = made, as_set
        elif lost := [key for key in job.set if key.partition(".")[0] not in family.dialect.mapped_keys]:
            ledger.notes.append(f"The run has no {CONFIG} to hold {some(lost)}. Set that when you export it.")
    if family and job.set:
        as_saved = readings[first]
        readings = {where: configs.settled(reading, family, job) for where, reading in readings.items()}
        args = args | keys_between(source, as_saved, readings[first])
    arch = readings[first].having(vocab=tokens.size)
    if needs.keeps_args:
        trainer_spellings.require_flags_for_rope(args, arch, source)
    ledger.problems += [
        f"{source.label(field)} is {describe(arch, field)} in {first}, and {describe(other, field)} in {where}. "
        f"Are they of one save? If {where} is stale, move it away."
        for where, other in readings.items()
        for field in arch.differences(other.having(vocab=tokens.size))
    ]
    if by_config and family and config:
        config, by_config = _brought_up_to_date(config, family, by_config, arch, job, ledger)
        ledger.problems += configs.disagreements(arch, source, first, by_config, family)
    if not (knows_length or is_vouched_for) and arch.positions == "rope" and needs.translates_args:
        ledger.notes.append(
            f"The run does not say its context length, so {LENGTH} is the length that it trained at, "
            f"{arch.max_positions:,}. For the model's own, give --hf-config or --set {LENGTH}=N."
        )
    return Description(
        architecture=arch,
        args=unknown_args | args | ({} if knows_length or is_vouched_for else {GUESSED_LENGTH: True}),
        config=config,
        dialect=family.dialect if family and config else source,
        unknown=unknown,
        vouched={key: value for key, value in unknown_args.items() if value and is_vouched_for},
        knows_vocab=tokens.is_known,
    )


def _with_run_config(args: Args, checkpoint: Checkpoint, is_vouched_for: bool) -> tuple[Args, dict[str, Args]]:
    """The run's args, and each description that the checkpoint has, under its name for messages."""
    in_args = f"the args in {checkpoint.url}"
    if RUN_CONFIG not in checkpoint.files:
        return args, {in_args: args}
    from_file = run_config.read(checkpoint.files[RUN_CONFIG], is_vouched_for)
    if not args:
        return from_file, {RUN_CONFIG: from_file}
    completed = args | ({ACTIVATION: from_file[ACTIVATION]} if from_file.get(ACTIVATION) else {})
    if args.get("spec") not in (None, ["local"]):  # the file names the same function, and the args account for it
        from_file.pop("transformer_layer_spec", None)
    # A key that the file lacks, as it does YaRN's, is no disagreement.
    return completed, {in_args: completed, RUN_CONFIG: args | hybrid.without_plain_spec(from_file, args)}


def _require_own_blocks(args: Args, checkpoint: Checkpoint, job: Job) -> None:
    known = [kind.__name__ for kind in family_choice.own_kinds(job)]
    if unknown := [str(name) for name in args.get(OWN_BLOCKS) or () if name not in known]:
        raise RefusedError(
            f"{checkpoint.url} has blocks of a user's own family ({some(unknown)}). Give it with --family."
        )


def _completed(args: Args, by_config: Architecture | None, where: str) -> Args:
    """The args, completed by the config if they are too few to describe a model."""
    absent = [key for key in ESSENTIAL if args.get(key) is None]
    if not absent:
        return args
    if by_config is None:
        raise RefusedError(f"{where} lack {', '.join(absent)}. Give --hf-config with the model's folder.")
    return dialect_for(by_config).write(by_config) | {key: value for key, value in args.items() if value is not None}


def _brought_up_to_date(
    config: dict[str, Any], family: Family, by_config: Architecture, arch: Architecture, job: Job, ledger: Ledger
) -> tuple[dict[str, Any], Architecture]:
    """The config and its architecture, with what a run may rightly have changed since its base model."""
    changes = score_heads.config_changes(arch, by_config, family, job, ledger)
    if arch.vocab != by_config.vocab:
        changes["vocab"] = arch.vocab
    if arch.positions == "rope" and arch.max_positions > by_config.max_positions:
        changes["max_positions"] = arch.max_positions
        ledger.notes.append(
            f"The run's context is longer, so {family.dialect.label('max_positions')} in {CONFIG} becomes "
            f"{arch.max_positions:,}, from {by_config.max_positions:,}."
        )
    if by_config.prediction_layers and not arch.prediction_layers:
        by_config = by_config.having(prediction_layers=0)
        if keys := [key for key in family.dialect.keys_of("prediction_layers") if key in config]:
            config = config | dict.fromkeys(keys, 0)
            ledger.notes.append(
                "The config announces multi-token prediction layers. This run has none, so it now says 0."
            )
    if not changes:
        return config, by_config
    return configs.describing(config, family, by_config, **changes), by_config.having(**changes)
