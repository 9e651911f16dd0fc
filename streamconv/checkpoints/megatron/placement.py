"""Which rank holds which part of each tensor, under which name. Reading and writing both follow this."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from streamconv.checkpoints.megatron import names
from streamconv.checkpoints.megatron.layout import Layout, Rank
from streamconv.errors import RefusedError
from streamconv.model.architecture import EMBEDDING, Architecture, Role
from streamconv.model.rules import Slot, bind
from streamconv.tensors import Shape, Tensor, concat


class Place(NamedTuple):
    """`chunk` is `model`, or `model0` and so on with virtual stages. Places with the same `part` are replicas."""

    rank: Rank
    chunk: str
    name: str
    part: int


class Placement:
    def __init__(
        self, arch: Architecture, layout: Layout, vocab_rows: int, legacy_version: float | None = None
    ) -> None:
        if layout.tp % layout.etp and arch.expert_layers:
            raise RefusedError(
                f"A rank's folder is named by TP and EP, which does not tell ETP {layout.etp} apart at TP {layout.tp}. "
                "Use megatron-dist, or an --etp that divides --tp."
            )
        self.arch, self.layout, self.is_legacy = arch, layout, legacy_version is not None
        if legacy_version is None:
            self.slots = bind(names.core_rules(arch, layout), arch.shapes(vocab_rows), "Megatron")
        else:
            self.slots = bind(
                names.legacy_rules(arch, layout, legacy_version), arch.shapes(vocab_rows), "megatron-legacy"
            )
        self.homes = layout.homes()
        self.ranks: dict[tuple[int, int | None], list[Rank]] = defaultdict(list)  # of a stage, and of its EP ranks
        for rank in layout.ranks():
            self.ranks[rank.pp, None].append(rank)
            self.ranks[rank.pp, rank.ep].append(rank)

    def parts(self, slot: Slot) -> int:
        return 1 if slot.axis is None else self.layout.tp if slot.role.expert is None else self.layout.etp

    def part_shape(self, slot: Slot) -> Shape:
        return tuple(size // self.parts(slot) if axis == slot.axis else size for axis, size in enumerate(slot.shape))

    def places(self, slot: Slot) -> Iterator[Place]:
        layout, parts = self.layout, self.parts(slot)
        holder = local = None
        if slot.role.expert is not None:
            holder, local = divmod(slot.role.expert, self.arch.experts // layout.ep)
        for block, name in self._names(slot, slot.name(expert=local)):
            for rank in self.ranks[block % layout.pp, holder]:
                yield Place(rank, layout.chunk_key(block), name, rank.tp % parts)

    def scatter(self, tensors: Mapping[Role, Tensor]) -> Iterator[tuple[Slot, Place, Tensor]]:
        for slot in self.slots:
            whole, count = slot.pack(tensors), self.parts(slot)
            parts = [whole.chunk(slot.axis or 0, part, count) for part in range(count)]
            for place in self.places(slot):
                yield slot, place, parts[place.part]

    def gather(self, fetch: Callable[[Slot, list[Place]], Tensor | None]) -> dict[Role, Tensor]:
        """`fetch` is given the replicas of one part. If it has none of them, the slot is left out."""
        tensors: dict[Role, Tensor] = {}
        for slot in self.slots:
            replicas = defaultdict(list)
            for place in self.places(slot):
                replicas[place.part].append(place)
            parts = [fetch(slot, replicas[part]) for part in sorted(replicas)]
            found = [part for part in parts if part is not None]
            if len(found) == len(parts):
                if len({part.dtype for part in found}) > 1:
                    raise RefusedError(
                        f"The ranks hold {replicas[0][0].name} in different dtypes. Are they of one save?"
                    )
                tensors |= slot.unpack(concat(found, slot.axis or 0))
        return tensors

    def _names(self, slot: Slot, name: str) -> list[tuple[int, str]]:
        role, last = slot.role, len(self.layout.blocks) - 1
        if prefixes := names.prediction_prefixes(role, self.arch):
            return [(last, prefix + name) for prefix in prefixes]
        if role.layer is not None:
            block, number = self.homes[role.layer]
            return [(block, f"{names.LEGACY + 'encoder/' if self.is_legacy else 'decoder.'}layers.{number}.{name}")]
        if role.module in ("final_norm", "head"):
            return [(last, name)]
        found = [(0, name)]
        if last and self.arch.prediction_layers:
            found.append((last, name))
        if last and role == EMBEDDING and self.arch.tied:
            found.append((last, names.LEGACY_TIED_HEAD if self.is_legacy else names.HEAD))
        return found
