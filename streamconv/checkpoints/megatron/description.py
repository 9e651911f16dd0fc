"""What a Megatron checkpoint says of its model: `args`, `run_config.yaml` and a Hugging Face config must agree."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import configs, family_choice, quantised
from streamconv.checkpoints.hf.overrides import overridden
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
from streamconv.model.settings import Dialect, describe, flattened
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


class Stored(Struct, frozen=True):
    """What a run's tensors show of its model."""

    vocab_rows: int
    output_layer: score_heads.OutputLayer
    has_tower: bool
    has_predictions: bool
    drops_predictions: bool


class _Configured(Struct, frozen=True):
    """The Hugging Face config, if there is one. With a family it has an architecture, and vouches for the run."""

    config: dict[str, Any] | None
    family: Family | None
    architecture: Architecture | None = None
    unknown: dict[str, Any] = {}


def described(
    args: Args,
    opaque: Args,
    stored: Stored,
    checkpoint: Checkpoint,
    job: Job,
    needs: Needs,
    ledger: Ledger,
) -> Description:
    """Reads all that describes the model. `opaque` are the args that hold objects."""
    _require_own_blocks(args, checkpoint, job)
    hf = _configured(checkpoint, stored.has_tower, job, needs, ledger)
    is_vouched_for = hf.architecture is not None
    knows_length = is_vouched_for or _knows_length(args, job)
    args = {key: value for key, value in args.items() if key != GUESSED_LENGTH}
    args, spelt = _with_run_config(args, checkpoint, is_vouched_for)
    args = without_unread_scaling(args)

    tokens = vocabulary.of_run(args, _stated_vocab(hf, job), stored.vocab_rows, checkpoint, job, needs, ledger)
    by_tensors = {"vocab_size": tokens.size} | score_heads.args_for(
        stored.output_layer, args, hf.architecture, job, ledger
    )
    spelt = {
        where: opaque | _completed(given, hf.architecture, stored, where) | by_tensors for where, given in spelt.items()
    }
    readings, unknown_args = _read_each(spelt, job, needs, ledger)
    fate = "A reshard keeps them in the checkpoint, and in no flags file." if needs.keeps_args else ""
    doubtful = configs.account_for_run(unknown_args, is_vouched_for, needs.translates_args, fate, ledger)
    vouched = {key: value for key, value in unknown_args.items() if value and is_vouched_for}
    if needs.pinned_args == "compared":
        from streamconv.checkpoints.megatron import comparing

        doubtful = comparing.with_unread_objects(doubtful) | comparing.pinned(spelt, checkpoint, job, ledger)
        vouched = comparing.with_unread_objects(vouched)

    first, as_saved = next(iter(readings.items()))
    source = dialect_for(as_saved)
    if job.set and hf.config is None:
        hf = _configured_by_set(as_saved, source, job, needs, ledger)
    if job.set and hf.family:
        readings = {where: configs.settled(reading, hf.family, job) for where, reading in readings.items()}
    if stored.drops_predictions:
        readings = {where: reading.having(prediction_layers=0) for where, reading in readings.items()}
    if readings[first] is not as_saved:
        args = args | keys_between(source, as_saved, readings[first])
    arch = readings[first].having(vocab=tokens.size)

    if needs.keeps_args:
        trainer_spellings.require_flags_for_rope(args, arch, source)
    _require_one_save(arch, readings, source, ledger)
    config = _agreeing_config(hf, arch, source, first, job, ledger)
    if config and hf.config:
        config = companions.with_label_names(config, hf.config, checkpoint, job, ledger)
    if not knows_length and needs.translates_args:
        _note_guessed_length(arch, ledger)
    return Description(
        architecture=arch,
        args=unknown_args | args | ({} if knows_length else {GUESSED_LENGTH: True}),
        config=config,
        dialect=hf.family.dialect if hf.family and config else source,
        unknown=hf.unknown | doubtful,
        vouched=vouched,
        knows_vocab=tokens.is_known,
    )


def _configured(checkpoint: Checkpoint, has_tower: bool, job: Job, needs: Needs, ledger: Ledger) -> _Configured:
    """Reads the config that came with the run, or that of --hf-config."""
    config = configs.with_set(quantised.without_scheme(companions.read_config(checkpoint), ledger), job, ledger)
    family = family_choice.of_config(config, job)
    if config is not None and (job.set or needs.tensors == "by name"):
        family = family_choice.required(config, job)
    if not (family and config):
        return _Configured(config, family)
    if not has_tower:
        config, family = configs.without_tower(config, family, ledger)
    reading = configs.accounted(config, family, ledger, is_translated=needs.translates_args)
    return _Configured(config, family, reading.architecture, reading.unknown)


def _configured_by_set(arch: Architecture, source: Dialect, job: Job, needs: Needs, ledger: Ledger) -> _Configured:
    """The family that --set is read in, for a run that has no config. An export gets a config too."""
    family = configs.family_for_set(arch, source, job, ledger, must_fit=needs.translates_args)
    made = configs.with_set(family.config(arch), job, ledger) or {}
    as_set = configs.accounted(made, family, ledger, needs.translates_args).architecture
    if needs.translates_args:  # in a Megatron output, this config would vouch for the args that it was made from
        return _Configured(made, family, as_set)
    if lost := [key for key in job.set if key.partition(".")[0] not in family.dialect.mapped_keys]:
        ledger.notes.append(f"The run has no {CONFIG} to hold {some(lost)}. Set that when you export it.")
    return _Configured(None, family)


def _knows_length(args: Args, job: Job) -> bool:
    return LENGTH in job.set or (trainer_spellings.knows_context_length(args) and not args.get(GUESSED_LENGTH))


def _note_guessed_length(arch: Architecture, ledger: Ledger) -> None:
    if arch.positions == "rope":
        ledger.notes.append(
            f"The run does not say its context length, so {LENGTH} is the length that it trained at, "
            f"{arch.max_positions:,}. For the model's own, give --hf-config or --set {LENGTH}=N."
        )


def _stated_vocab(hf: _Configured, job: Job) -> int | None:
    in_config = hf.architecture.vocab if hf.architecture else (hf.config or {}).get("vocab_size")
    stated = job.set.get("vocab_size") or in_config
    return stated if type(stated) is int else None


def _read_each(spelt: dict[str, Args], job: Job, needs: Needs, ledger: Ledger) -> tuple[dict[str, Architecture], Args]:
    """The architecture that each description gives, and their args that are in no class."""
    readings: dict[str, Architecture] = {}
    unknown: Args = {}
    for where, given in spelt.items():
        dialect = dialect_of(given, family_choice.own_kinds(job))
        if needs.pinned_args == "compared":
            dialect = replace(dialect, only={}, inert={*dialect.inert, *dialect.only})
        reading = dialect.account_for(given, where, ledger.ignored)
        readings[where] = reading.architecture
        unknown |= reading.unknown
    return readings, unknown


def _require_one_save(arch: Architecture, readings: dict[str, Architecture], source: Dialect, ledger: Ledger) -> None:
    """Refuses descriptions that differ from the first, which gave `arch`."""
    first = next(iter(readings))
    ledger.problems += [
        f"{source.label(field)} is {describe(arch, field)} in {first}, and {describe(other, field)} in {where}. "
        f"Are they of one save? If {where} is stale, move it away."
        for where, other in readings.items()
        for field in arch.differences(other.having(vocab=arch.vocab))
    ]


def _agreeing_config(
    hf: _Configured, arch: Architecture, source: Dialect, where: str, job: Job, ledger: Ledger
) -> dict[str, Any] | None:
    """The config for the run's model. Each setting in which it cannot follow the run is refused."""
    if not (hf.architecture and hf.family and hf.config):
        return hf.config
    config, by_config = _brought_up_to_date(hf.config, hf.family, hf.architecture, arch, job, ledger)
    ledger.problems += configs.disagreements(arch, source, where, by_config, hf.family)
    return config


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


def _completed(args: Args, by_config: Architecture | None, stored: Stored, where: str) -> Args:
    """The args, completed by the config if they are too few to describe a model."""
    absent = [key for key in ESSENTIAL if args.get(key) is None]
    if not absent:
        return args
    if by_config is None:
        raise RefusedError(f"{where} lack {', '.join(absent)}. Give --hf-config with the model's folder.")
    if not stored.has_predictions:  # trainers leave them out, whatever the config announces
        by_config = by_config.having(prediction_layers=0)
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
        if keys := [key for key in family.dialect.keys_of("prediction_layers") if key in flattened(config)]:
            config = overridden(config, dict.fromkeys(keys, 0))
            ledger.notes.append(
                "The config announces multi-token prediction layers. This run has none, so it now says 0."
            )
    if not changes:
        return config, by_config
    return configs.describing(config, family, by_config, **changes), by_config.having(**changes)
