"""A model between two formats."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.model.architecture import Architecture
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.settings import Dialect
from streamconv.operations.cast import uncast
from streamconv.tensors import DType, Tensor, zeros


class Model(Struct, frozen=True, kw_only=True):
    """A model in no format's terms: an architecture, lazy tensors, and the files that go with them.

    `tensors` go by role. `carried` ones keep their Hugging Face names: all of a model that is only copied.

    The embedding and the head may have rows beyond the vocabulary: padding, which training changes too.
    """

    format: str
    architecture: Architecture | None = None
    tensors: dict[Role, Tensor] = {}
    carried: dict[str, Tensor] = {}
    precise: frozenset[Role | str] = frozenset()  # a cast leaves these as they are
    config: dict[str, Any] | None = None  # as transformers spells it, with the fields that nothing here maps
    dialect: Dialect | None = None  # how the source spells its settings, for messages
    unknown: dict[str, Any] = {}  # the source's settings that may change the logits, and that no field holds
    vouched: dict[str, Any] = {}  # more such settings of a run, for which a config vouches
    caveats: tuple[str, ...] = ()  # how it computes in its trainer, and nowhere else
    files: dict[str, Tensor] = {}  # the tokenizer and the like, which are copied with the weights
    metadata: dict[str, str] = {}  # safetensors' `__metadata__`
    token_ids: dict[str, int] = {}  # the tokenizer's, for a config that is yet to be made
    bridge_class: str = ""  # of the config that Megatron-Bridge built it from, which may tell its family
    layout: dict[str, Any] = {}  # the source's, by the names of the options
    iteration: int | None = None
    native: object = None  # what only the source's own kind of format can use
    states: dict[str, dict[Role, Tensor]] = {}  # optimizer state: more tensors of the same shapes
    has_training_state: bool = False  # whether or not it was read
    progress: dict[str, Any] = {}  # for `diff`: the rest of the training state, as tensors and plain values by name

    @property
    def arch(self) -> Architecture:
        assert self.architecture is not None
        return self.architecture

    @property
    def weights(self) -> list[Tensor]:
        return [*self.tensors.values(), *self.carried.values()]

    @property
    def dtype(self) -> DType:
        return main_dtype(self.weights)

    @property
    def vocab_rows(self) -> int:
        return self.tensors[EMBEDDING].shape[0]

    @property
    def tensor_count(self) -> int:
        """The number of tensors that `named_tensors` yields."""
        return len(self.carried) + sum(self._experts(role) or 1 for role in self.tensors)

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors as users see them, with a name for each expert, and its own dtype."""
        for role, tensor in self.tensors.items():
            if experts := self._experts(role):
                yield from ((role.of_expert(expert), uncast(tensor.select(expert))) for expert in range(experts))
            else:
                yield str(role), tensor
        yield from self.carried.items()

    def with_each_weight(self, change: Callable[[Role | str, Tensor], Tensor]) -> "Model":
        return replace(
            self,
            tensors={role: change(role, tensor) for role, tensor in self.tensors.items()},
            carried={name: change(name, tensor) for name, tensor in self.carried.items()},
        )

    def _experts(self, role: Role) -> int:
        return self.arch.parameters[role].experts


def stand_ins(arch: Architecture) -> dict[Role, Tensor]:
    """Tensors of zeros for every role, for a job that converts only the config."""
    return {role: zeros(parameter.whole_shape, DType.F32) for role, parameter in arch.parameters.items()}


def elements_by_dtype(tensors: Iterable[Tensor]) -> Counter[DType]:
    counts: Counter[DType] = Counter()
    for (dtype, shape), count in Counter(map(attrgetter("dtype", "shape"), tensors)).items():
        counts[dtype] += count * prod(shape)
    return counts


def main_dtype(tensors: Iterable[Tensor]) -> DType:
    """The float type of the most elements."""
    return next((dtype for dtype, _ in elements_by_dtype(tensors).most_common() if dtype.is_float), DType.F32)


def precise_roles(tensors: Mapping[Role, Tensor], arch: Architecture, main: DType | None = None) -> frozenset[Role]:
    """The roles that a cast must leave as they are. `main` is the model's dtype, if `tensors` are not all of it."""
    size = (main or main_dtype(tensors.values())).size
    precisions = {role: arch.parameters[role].precision for role in tensors}
    return frozenset(
        role
        for role, precision in precisions.items()
        if precision == "kept" or (precision == "kept_if_wider" and tensors[role].dtype.size > size)
    )


def with_dtype(config: dict[str, Any], dtype: DType, nested: bool = False) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if isinstance(config.get(key), str)]
    inner = {k: with_dtype(v, dtype, True) for k, v in config.items() if k.endswith("_config") and isinstance(v, dict)}
    return config | inner | dict.fromkeys(keys or ([] if nested else ["torch_dtype"]), dtype.value)
