"""Two checkpoints as Models, side by side."""

from msgspec import Struct
from msgspec.structs import replace

from streamconv.checkpoints.locating import locate
from streamconv.job import Job
from streamconv.model.architecture import POSITION_PADDING
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.settings import describe
from streamconv.planning.planner import read
from streamconv.plans import Check, Plan
from streamconv.tensors import Tensor


class Comparison(Struct, frozen=True):
    """The first `names` checks compare A with B. The rest are those that reading each one calls for."""

    plan: Plan
    names: tuple[str, ...]
    mismatches: dict[str, str]
    settings: tuple[str, ...]


def compare(first: Job, second: Job) -> Comparison:
    (a, a_checks), (b, b_checks) = _read(first), _read(second)
    if a.is_opaque != b.is_opaque:  # one has no roles, so both go by their Hugging Face names
        (a, a_checks), (b, b_checks) = _read(replace(first, to="hf")), _read(replace(second, to="hf"))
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


def _read(job: Job) -> tuple[Model, list[Check]]:
    ledger = Ledger()
    model = read(job, locate(job), ledger)
    ledger.stop_if_refused()
    return model if model.is_opaque else model.with_vocab_rows(model.arch.vocab, ledger), ledger.checks


def _tensors(model: Model) -> dict[str, Tensor]:
    return {str(role): tensor for role, tensor in model.tensors.items() if role != POSITION_PADDING}
