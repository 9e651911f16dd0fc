"""Two checkpoints as Models, side by side."""

from msgspec import Struct

from streamconv.checkpoints.catalogue import locate
from streamconv.checkpoints.format import SHOWN, Needs
from streamconv.checkpoints.hf import BY_NAME
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import POSITION_PADDING
from streamconv.model.settings import describe
from streamconv.planning.planner import read
from streamconv.plans import Check, Plan
from streamconv.tensors import Tensor
from streamconv.transforms.vocabulary import with_vocab_rows


class Comparison(Struct, frozen=True):
    """The Plan of a diff, and the differences that the headers show already.

    The first `names` checks compare A with B. The rest are those that reading each one calls for.
    """

    plan: Plan
    names: tuple[str, ...]
    mismatches: dict[str, str]
    settings: tuple[str, ...]


def compare(first: Job, second: Job) -> Comparison:
    (a, a_checks), (b, b_checks) = _read(first, SHOWN), _read(second, SHOWN)
    if bool(a.tensors) != bool(b.tensors):  # one has no roles, so both go by their Hugging Face names
        (a, a_checks), (b, b_checks) = _read(first, BY_NAME), _read(second, BY_NAME)
    left, right = _tensors(a), _tensors(b)
    mismatches = {
        name: f"only in {'A' if name in left else 'B'}" for name in left | right if (name in left) != (name in right)
    }
    for name in left.keys() & right.keys():
        if left[name].shape != right[name].shape:
            mismatches[name] = f"shape {list(left[name].shape)} against {list(right[name].shape)}"
    names = tuple(name for name in left if name not in mismatches)
    settings = []
    if a.architecture and b.architecture:
        for field in a.arch.differences(b.arch):
            settings.append(f"{field}: {describe(a.arch, field)} against {describe(b.arch, field)}")
    checks = (*(Check(left[name], right[name], name) for name in names), *a_checks, *b_checks)
    return Comparison(Plan((), checks), names, mismatches, tuple(settings))


def _read(job: Job, needs: Needs) -> tuple[Model, list[Check]]:
    ledger = Ledger()
    model = read(job, locate(job), needs, ledger)
    ledger.stop_if_refused()
    return with_vocab_rows(model, model.arch.vocab, ledger) if model.tensors else model, ledger.inventory.checks


def _tensors(model: Model) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.named_tensors() if name != str(POSITION_PADDING)}
