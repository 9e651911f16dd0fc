"""Two checkpoints as Models, side by side."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints.catalogue import FORMATS, locate
from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.format import SHOWN, Needs
from streamconv.checkpoints.hf import BY_NAME
from streamconv.errors import RefusedError, some
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import POSITION_PADDING
from streamconv.planning.planner import read
from streamconv.planning.setting_differences import differing_configs, differing_keys, setting_differences
from streamconv.plans import Check, Plan
from streamconv.tensors import Tensor
from streamconv.transforms.vocabulary import with_vocab_rows

COMPARED = replace(SHOWN, pinned_args="compared")


class Comparison(Struct, frozen=True):
    """The Plan of a diff, and the differences that the headers show already.

    The first `names` checks compare A with B. The rest are those that reading each one calls for.
    """

    plan: Plan
    names: tuple[str, ...]
    mismatches: dict[str, str]
    settings: tuple[str, ...]
    notes: tuple[str, ...]


class _Side(Struct, frozen=True):
    job: Job
    model: Model
    checks: list[Check]


def compare(first: Job, second: Job) -> Comparison:
    first, second = _for_side(first), _for_side(second)
    a, b = _read_unless_pinned(first), _read_unless_pinned(second)
    if a is None or b is None:
        return _compare_as_stored(first, second)
    needs, notes = COMPARED, _uncompared_state(a.model, b.model, first)
    if a.model.has_training_state and not notes:
        needs = replace(COMPARED, training_state="compared")
        a, b = _read(first, needs), _read(second, needs)
    if bool(a.model.tensors) != bool(b.model.tensors):  # one has no roles, so both go by their Hugging Face names
        a, b = _by_name(a, needs), _by_name(b, needs)
    settings, remarks = setting_differences(a.model, b.model, first)
    ours, theirs = _numbers(a.model), _numbers(b.model)
    settings += [
        f"{key}: {ours.get(key)!r:.120} against {theirs.get(key)!r:.120}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]
    return _comparison(a, b, settings, [*notes, *remarks, *_caveats(a.model, b.model)])


def _comparison(a: _Side, b: _Side, settings: list[str], notes: list[str]) -> Comparison:
    left, right = _tensors(a.model), _tensors(b.model)
    mismatches = {
        name: f"only in {'A' if name in left else 'B'}" for name in left | right if (name in left) != (name in right)
    }
    for name in left.keys() & right.keys():
        if left[name].shape != right[name].shape:
            mismatches[name] = f"shape {list(left[name].shape)} against {list(right[name].shape)}"
    names = tuple(name for name in left if name not in mismatches)
    checks = (*(Check(left[name], right[name], name) for name in names), *a.checks, *b.checks)
    return Comparison(Plan((), checks), names, mismatches, tuple(settings), tuple(notes))


def _read_unless_pinned(job: Job) -> _Side | None:
    """Reads one side. None for a run whose model is not understood, where a pinned arg may be the cause."""
    try:
        return _read(job, COMPARED)
    except RefusedError:
        if not _as_stored(job)[1]:
            raise
    return None


def _as_stored(job: Job) -> tuple[Model | None, dict[str, Any]]:
    """A run as it is stored, and its pinned args. Any other source has neither."""
    checkpoint, ledger = locate(job), Ledger(ignore_setting=job.ignore_setting)
    if not checkpoint.is_run:
        return None, {}
    from streamconv.checkpoints.megatron import comparing

    with ledger.gathering():
        found = comparing.as_stored(checkpoint, job, ledger)
    ledger.stop_if_refused()
    return found


def _compare_as_stored(first: Job, second: Job) -> Comparison:
    """Compares what needs no model: two runs' stored tensors and args, or else just the pinned args of the one run."""
    (a, a_pinned), (b, b_pinned) = _as_stored(first), _as_stored(second)
    why = f"The model of a run with {some(list(a_pinned | b_pinned))} is not understood."
    if a is None or b is None:
        note = f"{why} No tensors were compared, and no other settings."
        return Comparison(Plan((), ()), (), {}, tuple(differing_keys(a_pinned, b_pinned)), (note,))
    notes = [f"{why} Tensors and args were compared as they are stored, so another format or layout differs too."]
    if a.has_training_state or b.has_training_state:
        notes.append("The training state was not compared.")
    settings = differing_keys(a.unknown, b.unknown)
    if a.config and b.config:  # it completes args that are too few to describe a model
        settings += differing_configs(a.config, b.config, first)
    elif a.config or b.config:
        notes.append(f"Only {'A' if a.config else 'B'} has a {CONFIG}, so that was not compared.")
    return _comparison(_Side(first, a, []), _Side(second, b, []), settings, notes)


def _for_side(job: Job) -> Job:
    """The job without the options that would hide this side's own config."""
    if not (job.hf_config or job.set):
        return job
    own = locate(replace(job, hf_config=None))
    if CONFIG not in own.beside:
        return job
    return replace(job, hf_config=None, set={} if own.format == "hf" else job.set)


def _caveats(a: Model, b: Model) -> list[str]:
    """Notes on what one side computes in its own trainer, and the other does not."""
    sides = ("A", a, b), ("B", b, a)
    return [f"{side}: {note}" for side, own, other in sides for note in own.caveats if note not in other.caveats]


def _uncompared_state(a: Model, b: Model, job: Job) -> list[str]:
    """A note, if there is training state that is not compared."""
    if a.has_training_state != b.has_training_state:
        return [f"Only {'A' if a.has_training_state else 'B'} has training state, so that was not compared."]
    if a.has_training_state and job.weights_only:
        return ["The training state was not compared, as --weights-only says."]
    if a.has_training_state and FORMATS[a.format].reader != FORMATS[b.format].reader:
        return ["A and B have the training state of different trainers, so that was not compared."]
    return []


def _read(job: Job, needs: Needs) -> _Side:
    ledger = Ledger(ignore_setting=job.ignore_setting)
    model = read(job, locate(job), needs, ledger)
    ledger.stop_if_refused()
    if model.tensors:
        model = with_vocab_rows(model, model.arch.vocab, ledger)
    return _Side(job, model, ledger.inventory.checks)


def _by_name(side: _Side, needs: Needs) -> _Side:
    if not side.model.tensors:
        return side
    if side.model.native is None:
        return _read(side.job, replace(BY_NAME, training_state=needs.training_state))
    from streamconv.checkpoints.hf.writing import named

    tensors, config = named(side.model, side.job, Ledger())
    return replace(side, model=replace(side.model, tensors={}, carried=tensors, config=config))


def _tensors(model: Model) -> dict[str, Tensor]:
    tensors = dict(model.named_tensors())
    for kind, state in model.states.items():
        tensors |= {f"{kind} of {name}": t for name, t in replace(model, tensors=state, carried={}).named_tensors()}
    tensors |= {name: value for name, value in model.progress.items() if isinstance(value, Tensor)}
    return {name: tensor for name, tensor in tensors.items() if name != str(POSITION_PADDING)}


def _numbers(model: Model) -> dict[str, Any]:
    return {name: value for name, value in model.progress.items() if not isinstance(value, Tensor)}
