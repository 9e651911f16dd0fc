"""A Model, and the changes to it that no format has a say in."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import prod
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import RefusedError
from streamconv.model.architecture import EMBEDDING, HEAD, POSITION_PADDING, Architecture, Role
from streamconv.model.ledger import Ledger
from streamconv.model.settings import Dialect, describe
from streamconv.tensors import DType, Tensor, concat, stored, zeros
from streamconv.tensors.sources import Noise

NEW_ROW_STD = 0.02


class Model(Struct, frozen=True, kw_only=True):
    """The embedding and the head may have rows beyond the vocabulary: padding, which training changes too."""

    format: str
    architecture: Architecture | None
    tensors: dict[Role, Tensor]
    is_opaque: bool = False  # the tensors keep their stored names
    precise: frozenset[Role] = frozenset()  # a cast leaves these as they are
    config: dict[str, Any] | None = None  # as transformers spells it, with the fields that nothing here maps
    files: dict[str, Tensor] = {}  # the tokenizer and the like, which travel with the weights
    layout: dict[str, Any] = {}  # the source's, by the names of the options
    native: Any = None  # what only the source's own kind of format can use
    states: dict[str, dict[Role, Tensor]] = {}  # optimizer state: more tensors of the same shapes

    @property
    def arch(self) -> Architecture:
        assert self.architecture is not None
        return self.architecture

    @property
    def dtype(self) -> DType:
        return main_dtype(self.tensors.values())

    @property
    def vocab_rows(self) -> int:
        return self.tensors[EMBEDDING].shape[0]

    def cast(self, dtype: DType) -> "Model":
        tensors = {
            role: tensor.cast(dtype) if tensor.dtype.is_float and role not in self.precise else tensor
            for role, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors, config=self.config and with_dtype(self.config, dtype))

    def with_vocab_rows(self, rows: int, ledger: Ledger) -> "Model":
        def resize(role: Role, tensor: Tensor) -> Tensor:
            if rows < tensor.shape[0]:
                ledger.leave_part(tensor.narrow(0, rows, tensor.shape[0]), "only its rows that pad the vocabulary")
                return tensor.narrow(0, 0, rows)
            return concat([tensor, zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])

        return self._with_vocabulary(resize)

    def with_extra_tokens(self, count: int, ledger: Ledger) -> "Model":
        """The new rows follow the last token, over the padding if there is any."""
        vocab = self.arch.vocab

        def extend(role: Role, tensor: Tensor) -> Tensor:
            rows, width = tensor.shape
            noise = Noise(int(role == HEAD), width, NEW_ROW_STD)
            new = stored(noise, 4 * vocab * width, (count, width), DType.F32).cast(tensor.dtype)
            end = min(vocab + count, rows)
            ledger.leave_part(tensor.narrow(0, vocab, end), "only its padding rows where the new tokens go")
            return concat([tensor.narrow(0, 0, vocab), new, tensor.narrow(0, end, rows)])

        config = self.config and self.config | {"vocab_size": vocab + count}
        return replace(
            self._with_vocabulary(extend), architecture=replace(self.arch, vocab=vocab + count), config=config
        )

    def with_position_padding(self, rows: int, ledger: Ledger) -> "Model":
        if rows == self.arch.position_padding:
            return self
        tensors = dict(self.tensors)
        if POSITION_PADDING in tensors:
            ledger.leave_part(tensors.pop(POSITION_PADDING), "only its rows before the first position")
        if rows:
            tensors[POSITION_PADDING] = zeros((rows, self.arch.hidden), tensors[Role("positions")].dtype)
            ledger.notes.append(f"The {rows} rows before the first position, which only padding tokens use, are zeros.")
        return replace(self, tensors=tensors, architecture=replace(self.arch, position_padding=rows))

    def _with_vocabulary(self, change: Callable[[Role, Tensor], Tensor]) -> "Model":
        def changed(tensors: dict[Role, Tensor]) -> dict[Role, Tensor]:
            return tensors | {role: change(role, tensors[role]) for role in (EMBEDDING, HEAD) if role in tensors}

        return replace(self, tensors=changed(self.tensors), states={k: changed(v) for k, v in self.states.items()})


def require_expressible(arch: Architecture, dialect: Dialect, target: str, source: Dialect | None = None) -> None:
    """The message uses the source's word for a field where there is one."""
    if lost := dialect.cannot_express(arch):
        raise RefusedError(
            *(
                f"{target} cannot express this model's {(source or dialect).label(field)} ({describe(arch, field)}). "
                "Choose another format."
                for field in lost
            )
        )


def stand_ins(arch: Architecture) -> dict[Role, Tensor]:
    """For a job that converts only the config."""
    return {role: zeros(shape, DType.F32) for role, shape in arch.shapes().items()}


def elements_by_dtype(tensors: Iterable[Tensor]) -> Counter[DType]:
    counts: Counter[DType] = Counter()
    for (dtype, shape), count in Counter(map(attrgetter("dtype", "shape"), tensors)).items():
        counts[dtype] += count * prod(shape)
    return counts


def main_dtype(tensors: Iterable[Tensor]) -> DType:
    """The float type of the most elements."""
    return next((dtype for dtype, _ in elements_by_dtype(tensors).most_common() if dtype.is_float), DType.F32)


def precise_roles(tensors: dict[Role, Tensor], arch: Architecture) -> frozenset[Role]:
    """A router's bias is added to scores that differ in the third digit. Such a model may keep the router wide too."""
    size = main_dtype(tensors.values()).size if arch.router_bias else 8
    return frozenset(
        role
        for role, tensor in tensors.items()
        if role.module == "router_bias" or (role.module == "router" and tensor.dtype.size > size)
    )


def with_dtype(config: dict[str, Any], dtype: DType, nested: bool = False) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if isinstance(config.get(key), str)]
    inner = {k: with_dtype(v, dtype, True) for k, v in config.items() if k.endswith("_config") and isinstance(v, dict)}
    return config | inner | dict.fromkeys(keys or ([] if nested else ["torch_dtype"]), dtype.value)
