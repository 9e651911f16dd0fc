"""The account of a job while it is planned: every source tensor is taken, checked or left, and problems add up."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from streamconv.containers.damage import MOST_TENSORS
from streamconv.errors import RefusedError, some
from streamconv.plans import Check
from streamconv.tensors import DType, Shape, Tensor, View, zeros

BY_REQUEST = "named by --drop"
MOST_PROBLEMS = 40


class Ledger:
    def __init__(self, drop: Iterable[str] = ()) -> None:
        self.drop = dict.fromkeys(drop, False)  # whether each glob has matched
        self.stock: dict[str, Tensor] = {}
        self.stored_names: dict[str, str] = {}
        self.entered: set[str] = set()
        self.dropped: dict[str, str] = {}
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.is_incomplete = False  # a file could not be read, so an absent tensor is no news
        self._missing: list[str] = []
        self._misshapen: list[str] = []

    def enter(self, tensors: Mapping[str, Tensor], rename: Callable[[str], str] = str) -> None:
        if len(self.stored_names) + len(tensors) > MOST_TENSORS:
            raise RefusedError(f"The source has more than {MOST_TENSORS:,} tensors, which is the limit.")
        for stored_name, tensor in tensors.items():
            name = rename(stored_name)
            globs = [glob for glob in self.drop if fnmatchcase(stored_name, glob) or fnmatchcase(name, glob)]
            if globs:
                self.drop |= dict.fromkeys(globs, True)
                self.dropped[stored_name] = BY_REQUEST
                self.stored_names.setdefault(name, stored_name)
            elif name in self.stock:
                self.refuse(f"{name} is stored twice, as {self.stored_names[name]} and {stored_name}. --drop one.")
            else:
                self.stock[name], self.stored_names[name] = tensor, stored_name
                if tensor.numel:
                    self.entered.add(stored_name)

    def drops_all(self, names: Sequence[str]) -> bool:
        """For tensors that are never entered. If one glob of --drop names them all, they count as dropped."""
        globs = [glob for glob in self.drop if all(fnmatchcase(name, glob) for name in names)]
        self.drop |= dict.fromkeys(globs, True)
        self.dropped |= dict.fromkeys(names if globs else (), BY_REQUEST)
        return bool(globs)

    def was_dropped(self, name: str) -> bool:
        return name not in self.stock and self.dropped.get(self.stored_names.get(name, "")) == BY_REQUEST

    def take(self, name: str, shape: Shape) -> Tensor:
        """One that is absent or of another shape is a problem, and zeros stand in so that planning finds the rest."""
        tensor = self.stock.pop(name, None)
        if tensor is None:
            self._missing.append(f"{name} ({BY_REQUEST})" if self.was_dropped(name) else name)
        elif tensor.shape != shape:
            self._misshapen.append(f"{name} is {list(tensor.shape)} where {list(shape)} is expected")
        else:
            return tensor
        return zeros(shape, DType.F32)

    def leave(self, name: str, reason: str) -> None:
        del self.stock[name]
        self.dropped[self.stored_names[name]] = reason

    def leave_matching(self, globs: Iterable[str], reason: str) -> None:
        for glob in globs:
            ending = glob.rpartition("*")[2]  # spares most names the pattern
            for name in [name for name in self.stock if name.endswith(ending) and fnmatchcase(name, glob)]:
                self.leave(name, reason)

    def leave_part(self, tensor: Tensor, reason: str) -> None:
        self.dropped |= {view.origin: reason for view in tensor.views() if view.origin}

    def require_equal(self, kept: Tensor, copy: Tensor, problem: str) -> None:
        if isinstance(kept, View) and isinstance(copy, View) and copy.is_alias_of(kept):
            self.dropped.setdefault(copy.origin, f"the same bytes as {kept.origin}")
        elif kept.shape != copy.shape:
            self.refuse(problem)
        else:
            self.checks.append(Check(kept, copy, problem))

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Planning goes on after a refusal within, to find what else is wrong."""
        try:
            yield
        except RefusedError as error:
            self.problems += error.problems
            self.is_incomplete = True

    def close_stock(self, described_by: str) -> None:
        """Called once a reader has taken all that it knows."""
        if self._missing and not self.is_incomplete:
            self.refuse(f"The source lacks {some(self._missing)}, which {described_by} calls for. Is it the right one?")
        if self._misshapen:
            self.refuse(f"Shapes disagree with {described_by}: {some(self._misshapen)}. Is it the right one?")
        if self.stock:
            names = [self.stored_names[name] for name in self.stock]
            self.refuse(
                f"{described_by} has no place for {some(names)}. "
                f"If the model does not need {'them' if names[1:] else 'it'}, say so with --drop GLOB."
            )
        if not self.is_incomplete:
            for glob in (glob for glob, matched in self.drop.items() if not matched):
                self.refuse(f"--drop {glob} matches no tensor. `streamconv inspect --tensors` lists their names.")
        self.stock, self._missing, self._misshapen = {}, [], []

    def stop_if_refused(self) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) > MOST_PROBLEMS:
            problems[MOST_PROBLEMS:] = [f"And {len(problems) - MOST_PROBLEMS:,} more."]
        if problems:
            raise RefusedError(*problems)
