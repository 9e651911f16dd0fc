"""The account of the source's tensors: each is taken, checked against another, or left behind for a reason."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from streamconv.containers.damage import MOST_TENSORS
from streamconv.errors import RefusedError, some
from streamconv.operations.cast import cast
from streamconv.plans import Check
from streamconv.tensors import DType, Shape, Tensor, View, stack, zeros

BY_REQUEST = "named by --drop"
IS_IT_RIGHT = "Is it the right one? --hf-config gives another config, and --set changes a key."


class Encoded(Struct, frozen=True, gc=False):
    """A tensor that is stored in several, such as codes and scales. `decode` takes them with any leading axes too."""

    shape: Shape
    dtype: DType
    parts: tuple[Tensor, ...]
    decode: Callable[..., Tensor]


class Inventory:
    """Tracks what becomes of each tensor of the source.

    `unclaimed` has the tensors that are entered and not yet taken or left, by the names that readers know.
    """

    def __init__(self, drop: Iterable[str], refuse: Callable[[str], None]) -> None:
        self.drop, self.refuse = dict.fromkeys(drop, False), refuse  # whether each glob has matched
        self.file_globs: set[str] = set()  # those that may name side files, and are checked with those
        self.unclaimed: dict[str, Tensor | Encoded] = {}
        self.stored_names: dict[str, str] = {}
        self.entered: set[str] = set()  # the stored names of those that have elements
        self.dropped: dict[str, str] = {}
        self.checks: list[Check] = []
        self.is_incomplete = False  # a file could not be read, so missing tensors are not reported as well
        self.common_dtype: DType | None = None  # what experts of different dtypes are cast to, if they may be
        self._missing: list[str] = []
        self._misshapen: list[str] = []

    def enter(self, tensors: Mapping[str, Tensor], rename: Callable[[str], str] | None = None) -> None:
        if len(self.stored_names) + len(tensors) > MOST_TENSORS:
            raise RefusedError(f"The source has more than {MOST_TENSORS:,} tensors, which is the limit.")
        for stored_name, tensor in tensors.items():
            name = rename(stored_name) if rename else stored_name
            if self.drop and (globs := [g for g in self.drop if fnmatchcase(stored_name, g) or fnmatchcase(name, g)]):
                self.drop |= dict.fromkeys(globs, True)
                self.dropped[stored_name] = BY_REQUEST
                self.stored_names.setdefault(name, stored_name)
            elif name in self.unclaimed:
                self.refuse(f"{name} is stored twice, as {self.stored_names[name]} and {stored_name}. --drop one.")
            else:
                self.unclaimed[name], self.stored_names[name] = tensor, stored_name
                if 0 not in tensor.shape:
                    self.entered.add(stored_name)

    def rename(self, name: str, new_name: str) -> None:
        self.unclaimed[new_name], self.stored_names[new_name] = self.unclaimed.pop(name), self.stored_names[name]

    def drops_all(self, names: Sequence[str]) -> bool:
        """Whether one glob of --drop matches all these names, which then count as dropped.

        This is for tensors that are never entered.
        """
        globs = [glob for glob in self.drop if all(fnmatchcase(name, glob) for name in names)]
        self.drop |= dict.fromkeys(globs, True)
        if globs:
            self.dropped |= dict.fromkeys(names, BY_REQUEST)
        return bool(globs)

    def was_dropped(self, name: str) -> bool:
        return name not in self.unclaimed and self.dropped.get(self.stored_names.get(name, "")) == BY_REQUEST

    def take(self, name: str, shape: Shape) -> Tensor:
        """Claims the tensor `name`, which must have this shape.

        One that is absent or of another shape is a problem, and zeros stand in so that planning finds the rest.
        """
        found = self._claim(name, shape)
        return zeros(shape, DType.F32) if found is None else decoded(found)

    def take_stack(self, names: Sequence[str], shape: Shape) -> Tensor:
        """Claims tensors of one shape, and stacks them on a new first axis."""
        found = [entry for name in names if (entry := self._claim(name, shape)) is not None]
        if len(found) < len(names):
            return zeros((len(names), *shape), DType.F32)
        encoded = [entry for entry in found if type(entry) is Encoded]
        if len(encoded) == len(found) and len({entry.decode for entry in encoded}) == 1:
            columns = list(zip(*[entry.parts for entry in encoded], strict=True))
            if all(len({part.dtype for part in column}) == 1 for column in columns):
                return encoded[0].decode(*map(stack, columns))
        return self.stacked(list(map(decoded, found)))

    def stacked(self, experts: Sequence[Tensor]) -> Tensor:
        """One tensor of all the experts, which must then share a dtype."""
        first = experts[0]
        if odd := next((tensor for tensor in experts if tensor.dtype is not first.dtype), None):
            are_floats = all(tensor.dtype.is_float for tensor in experts)
            if not (are_floats and self.common_dtype):
                both = ", and ".join(f"{some(tensor.origins())} is {tensor.dtype}" for tensor in (first, odd))
                self.refuse(f"{both}. {'Give --dtype.' if are_floats else 'Is a scale missing?'}")
                return zeros((len(experts), *first.shape), DType.F32)
            experts = [cast(tensor, self.common_dtype) for tensor in experts]
        return stack(experts)

    def take_copy(self, name: str, original: Tensor, problem: str) -> None:
        """Takes a tensor that must repeat `original`. Workers compare the two, and report `problem` if it does not."""
        copy = self.take(name, original.shape)
        if isinstance(original, View) and isinstance(copy, View) and copy.is_alias_of(original):
            self.dropped.setdefault(copy.origin, f"the same bytes as {original.origin}")
        else:
            self.checks.append(Check(original, copy, problem))

    def take_any(self, names: Sequence[str], shape: Shape) -> Tensor:
        """Takes the first of several names for one tensor, and the others as its copies."""
        kept, *copies = names
        tensor = self.take(kept, shape)
        for copy in copies:
            problem = f"{copy} differs from {kept}, which it should repeat. Use a sound save, or --drop the wrong one."
            self.take_copy(copy, tensor, problem)
        return tensor

    def take_rest(self) -> dict[str, Tensor]:
        rest, self.unclaimed = self.unclaimed, {}
        return {name: decoded(entry) for name, entry in rest.items()}

    def leave(self, name: str, reason: str) -> None:
        del self.unclaimed[name]
        self.dropped[self.stored_names[name]] = reason

    def leave_matching(self, globs: Iterable[str], reason: str) -> None:
        for glob in globs:
            ending = glob.rpartition("*")[2]  # a cheap test that spares most names the glob match
            for name in [name for name in self.unclaimed if name.endswith(ending) and fnmatchcase(name, glob)]:
                self.leave(name, reason)

    def leave_part(self, tensor: Tensor, reason: str) -> None:
        self.dropped |= dict.fromkeys(tensor.origins(), reason)

    def close(self, described_by: str) -> None:
        """Reports what is missing, misshapen or unclaimed, once a reader has taken all that it knows."""
        if self._missing and not self.is_incomplete:
            self.refuse(f"The source lacks {some(self._missing)}, which {described_by} calls for. {IS_IT_RIGHT}")
        if self._misshapen:
            self.refuse(f"Shapes disagree with {described_by}: {some(self._misshapen)}. {IS_IT_RIGHT}")
        if self.unclaimed:
            names = [self.stored_names[name] for name in self.unclaimed]
            self.refuse(
                f"{described_by} has no place for {some(names)}. "
                f"If the model does not need {'them' if len(names) > 1 else 'it'}, say so with --drop GLOB."
            )
        if not self.is_incomplete:
            for glob in (glob for glob, matched in self.drop.items() if not matched and glob not in self.file_globs):
                self.refuse(f"--drop {glob} matches no tensor. `streamconv inspect --tensors` lists their names.")
        self.unclaimed, self._missing, self._misshapen = {}, [], []

    def _claim(self, name: str, shape: Shape) -> Tensor | Encoded | None:
        found = self.unclaimed.pop(name, None)
        if found is None:
            self._missing.append(f"{name} ({BY_REQUEST})" if self.was_dropped(name) else name)
        elif found.shape != shape:
            self._misshapen.append(f"{name} is {list(found.shape)} where {list(shape)} is expected")
            return None
        return found


def decoded(entry: Tensor | Encoded) -> Tensor:
    return entry.decode(*entry.parts) if isinstance(entry, Encoded) else entry
