"""A run as `diff` sees it. A pinned arg is one more setting to compare, since no output has to carry it."""

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.megatron import hybrid, inert_args, run_config, trainer_args
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.rank_reading import RankFiles
from streamconv.checkpoints.megatron.run_config import RUN_CONFIG
from streamconv.checkpoints.megatron.saved_args import OBJECT, opaque_args, saved_args
from streamconv.containers.documents import read_yaml
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model


class _Unread:
    """Stands for an object in the args. Nothing shows that two of them are equal, so none equals another."""

    def __repr__(self) -> str:
        return "an object that is not read"


def pinned(spelt: dict[str, Args], checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Args:
    """The pinned args that are set in any of a run's descriptions, and that the job does not ignore."""
    found: Args = {}
    for where, args in spelt.items():
        whole = _whole_values(checkpoint) if where == RUN_CONFIG else {}
        for key, harmless in dialect_of(args, family_choice.own_kinds(job)).only.items():
            if args.get(key) in (None, harmless) or ledger.ignored.covers(key, args[key]):
                continue
            value = whole.get(key) or args[key]
            found[key if found.get(key, value) == value else f"{key} in {where}"] = value
    return {key: _Unread() if value == OBJECT else value for key, value in found.items()}


def as_stored(checkpoint: Checkpoint, job: Job, ledger: Ledger) -> tuple[Model, Args]:
    """The run's tensors by their stored names, with every arg that may matter as `unknown`, and its pinned args."""
    saved = DistFiles(checkpoint, ledger) if checkpoint.format == "megatron-dist" else RankFiles(checkpoint, ledger)
    args = opaque_args(saved.common) | saved_args(saved.common)
    spelt = {"the args": args}
    settings = dict(args)
    if RUN_CONFIG in checkpoint.files:
        from_file = hybrid.without_plain_spec(run_config.read(checkpoint.files[RUN_CONFIG], has_hf_config=True), args)
        spelt[RUN_CONFIG] = from_file
        settings = from_file | args
    inert, prefixes = inert_args.INERT | trainer_args.INERT, (*inert_args.INERT_PREFIXES, *trainer_args.INERT_PREFIXES)
    dialect = dialect_of(settings, family_choice.own_kinds(job))
    mapped = set(dialect.mapped_keys)
    telling = {
        key: value
        for key, value in settings.items()
        if key in mapped
        or not (key in dialect.only or key in inert or key.startswith(prefixes) or ledger.ignored.covers(key, value))
    }
    found = pinned(spelt, checkpoint, job, ledger)
    model = Model(
        format=saved.format, carried=saved.as_stored(), unknown=telling | found, has_training_state=saved.has_optimizer
    )
    return model, found


def _whole_values(checkpoint: Checkpoint) -> Args:
    """The run config's own values. As args, code is only its name, without what it is called with."""
    document = read_yaml(checkpoint.files[RUN_CONFIG])
    return run_config.model_fields(document) | {"peft": document.get("peft")}
