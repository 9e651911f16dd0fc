"""Which rank holds which part of each tensor, under which name. Reading and writing both follow this."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from streamconv.checkpoints.megatron import names
from streamconv.checkpoints.megatron.layout import Layout, Rank
from streamconv.checkpoints.megatron.names import Named
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture
from streamconv.model.block import Position
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.rules import EXPERT, StoredTensor, in_stored_order
from streamconv.tensors import Shape, Tensor, concat, stack


class RankKey(NamedTuple):
    """Where one part of a tensor is saved. Keys with the same `part` hold replicas.

    `model` is the key of a virtual stage in the rank's file: `model`, or `model0` and so on if there are several.
    """

    rank: Rank
    model: str
    name: str
    part: int


# Given the replicas of one part of a tensor, or of one expert's, gives that part; or None to leave the tensor out.
Fetch = Callable[[StoredTensor, list[RankKey]], Tensor | None]


class Placement:
    """Maps stored tensors to ranks and names. `arch.vocab` counts the stored rows, padding included."""

    def __init__(self, arch: Architecture, layout: Layout, legacy_version: float | None = None) -> None:
        if layout.tp % layout.etp and arch.has_experts:
            raise RefusedError(
                f"A rank's folder is named by TP and EP, which does not tell ETP {layout.etp} apart at TP {layout.tp}. "
                "Use megatron-dist, or an --etp that divides --tp."
            )
        self.arch, self.layout, self.is_legacy = arch, layout, legacy_version is not None
        self.named = names.core(arch, layout) if legacy_version is None else names.legacy(arch, layout, legacy_version)
        self.homes, self.prediction_stage = layout.homes(), layout.prediction_stage
        self.ranks: dict[tuple[int, int | None], list[Rank]] = defaultdict(list)  # of a stage, and of its EP ranks
        for rank in layout.ranks():
            self.ranks[rank.pp, None].append(rank)
            self.ranks[rank.pp, rank.ep].append(rank)

    def parts(self, stored: StoredTensor) -> int:
        if stored.split_axis is None:
            return 1
        return self.layout.etp if stored.experts else self.layout.tp

    def part_shape(self, stored: StoredTensor) -> Shape:
        parts, split = self.parts(stored), stored.split_axis
        return tuple(size // parts if axis == split else size for axis, size in enumerate(stored.shape))

    def keys(self, named: Named) -> list[list[RankKey]]:
        """Where a stored tensor's parts are saved: a list for each expert, or just one list."""
        stored, layout = named.stored, self.layout
        parts, found = self.parts(stored), []
        homes = [(stage % layout.pp, layout.model_key(stage), name) for stage, name in self._stages_and_names(named)]
        for expert in range(stored.experts or 1):
            holder, local = divmod(expert, stored.experts // layout.ep) if stored.experts else (None, 0)
            found.append(
                [
                    RankKey(rank, model, name.replace(EXPERT, str(local)), rank.tp % parts)
                    for pp, model, name in homes
                    for rank in self.ranks[pp, holder]
                ]
            )
        return found

    def scatter(self, tensors: Mapping[Role, Tensor]) -> Iterator[tuple[StoredTensor, RankKey, Tensor]]:
        cut = ((named.stored, (self._cut(named.stored, tensors), self.keys(named))) for named in self.named)
        for stored, (parts, keys), expert in in_stored_order(cut):
            own = parts if expert is None else [part.select(expert) for part in parts]
            for key in keys[expert or 0]:
                yield stored, key, own[key.part]

    def gather(self, fetch: Fetch, stacked: Callable[[Sequence[Tensor]], Tensor] = stack) -> dict[Role, Tensor]:
        tensors: dict[Role, Tensor] = {}
        for named in self.named:
            stored, every = named.stored, self.keys(named)
            by_part = [
                [fetch(stored, [key for key in keys if key.part == part]) for keys in every]
                for part in range(self.parts(stored))
            ]
            found = [[tensor for tensor in experts if tensor is not None] for experts in by_part]
            if all(len(experts) == len(every) for experts in found):
                parts = [stacked(experts) if stored.experts else experts[0] for experts in found]
                if len({part.dtype for part in parts}) > 1:
                    raise RefusedError(f"The ranks hold {every[0][0].name} in different dtypes. Are they of one save?")
                tensors |= stored.unpack(concat(parts, _axis(stored)))
        return tensors

    def _cut(self, stored: StoredTensor, tensors: Mapping[Role, Tensor]) -> list[Tensor]:
        whole, count = stored.pack(tensors), self.parts(stored)
        if whole.shape[_axis(stored)] % count:
            raise RefusedError(
                f"{count} ranks cannot share {stored.role}, of {list(stored.shape)}. Choose another --tp."
            )
        return [whole.part(_axis(stored), part, count) for part in range(count)]

    def _stages_and_names(self, named: Named) -> list[tuple[int, str]]:
        """The virtual stages that hold a tensor, and its name in each."""
        role, name, last = named.stored.role, named.stored.name(), len(self.layout.stage_layers) - 1
        if prefixes := names.prediction_prefixes(named, self.arch, self.layout):
            return [(self.prediction_stage, prefix + name) for prefix in prefixes]
        if role.layer is not None:
            stage, number = self.homes[names.layer_number(role.layer, named.position, self.arch, self.layout)]
            return [(stage, f"{names.LEGACY + 'encoder/' if self.is_legacy else 'decoder.'}layers.{number}.{name}")]
        if named.stored.rule.name == names.FINAL_NORM and self.arch.prediction_layers:
            return [(self.homes[-1][0], name)]  # prediction layers take its result, so it follows the last layer
        if named.position == Position.AFTER_LAYERS:
            return [(last, name)]
        found = [(0, name)]
        if named.position == Position.TOWER:
            return found
        if self.prediction_stage and self.arch.prediction_layers:
            found.append((self.prediction_stage, name))
        if last and role == EMBEDDING and self.arch.tied:
            found.append((last, names.LEGACY_TIED_HEAD if self.is_legacy else names.HEAD))
        return found


def _axis(stored: StoredTensor) -> int:
    """The axis that TP cuts, counting the leading axis of experts."""
    axis = stored.split_axis or 0
    return axis + 1 if stored.experts else axis
