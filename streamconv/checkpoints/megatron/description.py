"""What a Megatron checkpoint says of its model: `args`, `run_config.yaml` and a Hugging Face config must agree."""

from typing import Any

from msgspec import Struct

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import CONFIG, Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.hf import configs, family_choice, quantised
from streamconv.checkpoints.megatron import hybrid, run_config, score_heads, trainer_spellings, vocabulary
from streamconv.checkpoints.megatron.run_config import RUN_CONFIG
from streamconv.checkpoints.megatron.settings import (
    ACTIVATION,
    OWN_BLOCKS,
    dialect_for,
    dialect_of,
    without_unread_scaling,
)
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.family import Family
from streamconv.model.ignoring import listed
from streamconv.model.ledger import Ledger
from streamconv.model.settings import Dialect, describe
from streamconv.model.ways_on import keys_between

# Training always saves these. Converters often save a handful of sizes and no more.
ESSENTIAL = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "max_position_embeddings", "swiglu")
LENGTH = "max_position_embeddings"


class Description(Struct, frozen=True, kw_only=True):
    """A run's model. `args` are completed by its run config, and `config` agrees with them."""

    architecture: Architecture
    args: Args
    config: dict[str, Any] | None
    dialect: Dialect
    unknown: dict[str, Any]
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

    knows_length = trainer_spellings.knows_context_length(args)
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
    unknown |= _account_for(unknown_args, is_vouched_for, needs, ledger)

    first = next(iter(readings))
    source = dialect_for(readings[first])
    if job.set and config is None:
        config = configs.with_set(configs.made_for_set(readings[first], source, job, ledger), job, ledger)
        family = family_choice.required(config, job)
        by_config = configs.accounted(config or {}, family, ledger, needs.translates_args).architecture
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
    if not (knows_length or is_vouched_for or LENGTH in job.set) and arch.positions == "rope" and needs.translates_args:
        ledger.notes.append(
            f"The run does not say its context length, so {LENGTH} is the length that it trained at, "
            f"{arch.max_positions:,}. For the model's own, give --hf-config or --set {LENGTH}=N."
        )
    return Description(
        architecture=arch,
        args={key: value for key, value in unknown_args.items() if key not in opaque} | args,
        config=config,
        dialect=family.dialect if family else source,
        unknown=unknown,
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


def _account_for(unknown: Args, is_vouched_for: bool, needs: Needs, ledger: Ledger) -> Args:
    """Refuses or names the args that are in no class. Returns those that are set, and that no config vouches for."""
    doubtful = {} if is_vouched_for else {key: value for key, value in unknown.items() if value}
    if doubtful and needs.translates_args:
        ledger.refuse(
            f"The run has settings that streamconv does not know, and that may change the model: {listed(doubtful)}. "
            "Give --hf-config with the model's folder to vouch for it. If they do not matter, give "
            + " ".join(f"--ignore-setting {key:.80}" for key in list(doubtful)[:30])
            + "."
        )
    elif unknown:
        fate = (
            "They stay in the args, and are not in the flags file."
            if needs.keeps_args
            else "They are taken to be harmless."
        )
        ledger.notes.append(f"The run has settings that streamconv does not know: {listed(unknown)}. {fate}")
    return doubtful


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
