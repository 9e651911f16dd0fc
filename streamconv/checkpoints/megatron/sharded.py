"""torch_dist: where each tensor lies among the keys, and reading them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.checkpoints.locating import Checkpoint
from streamconv.checkpoints.megatron import names
from streamconv.checkpoints.megatron.layout import Layout, layer_blocks
from streamconv.containers import dcp, torch_save
from streamconv.errors import RefusedError
from streamconv.model.architecture import EMBEDDING, Architecture, Role
from streamconv.model.ledger import Ledger
from streamconv.model.rules import Slot, bind
from streamconv.tensors import Shape, Tensor

COMMON, COMMON_STATE = "common.pt", "common_state/shard_0_1"
NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


class Cell(NamedTuple):
    """A slot's tensor is at `position` along the leading axes `stack` of each of `keys`."""

    slot: Slot
    keys: tuple[str, ...]
    stack: Shape
    position: Shape


def cells(arch: Architecture, vocab_rows: int, stacks_layers: bool) -> Iterator[Cell]:
    """The first key is the one that Transformer Engine asks for. For a few norms, the local layers ask for another."""
    te = Layout(experts="stacked")
    local_names = {rule.modules: rule for rule in names.core_rules(arch, replace(te, megatron_impl="local"))}
    for slot in bind(names.core_rules(arch, te), arch.shapes(vocab_rows), "Megatron"):
        role, prefix, stack, index = slot.role, "", list[int](), list[int]()
        spellings = [slot.name(expert="")]
        if arch.kv_rank:
            spellings.append(replace(slot, rule=local_names[slot.rule.modules]).name(expert=""))
        elif role.module == "moe_norm":
            spellings.append(f"mlp.linear_fc1.layer_norm_{role.param}")
        if prefixes := names.prediction_prefixes(role, arch):
            prefix = prefixes[0]
        elif role.layer is not None and stacks_layers:
            prefix, stack, index = "decoder.layers.", [arch.layers], [role.layer]
        elif role.layer is not None:
            prefix = f"decoder.layers.{role.layer}."
        if role.expert is not None:
            stack, index = [*stack, arch.experts], [*index, role.expert]
        yield Cell(slot, tuple(prefix + name for name in dict.fromkeys(spellings)), tuple(stack), tuple(index))


class Sharded:
    format = "megatron-dist"

    def __init__(self, checkpoint: Checkpoint, ledger: Ledger) -> None:
        self.checkpoint, self.ledger = checkpoint, ledger
        self.index = dcp.Index(checkpoint.files, checkpoint.url)
        common: Any = {}
        if COMMON in checkpoint.files:
            common = torch_save.load(checkpoint.files[COMMON])
        elif COMMON_STATE in self.index.objects:
            common = self.index.load(COMMON_STATE)
        self.common = common[0] if isinstance(common, list) and common else common
        if not isinstance(self.common, dict):
            raise RefusedError(f"The common state in {checkpoint.url} is damaged. Copy it again.")
        if any(key.endswith(".linear_fc1.weight_w") for key in self.index.shapes):
            raise RefusedError(f"{checkpoint.url} was saved with singleton_local_shards. Save it again without.")
        self.names = self.index.shapes.keys()
        state = [key for key in self.index.shapes if key.startswith(NOT_WEIGHTS[:2])]
        self.has_optimizer = bool(state) and not ledger.drops_all(state)
        self.has_rng = any(key.startswith("rng_state") for key in self.index.objects)
        shape, _ = self.index.shapes.get("embedding.word_embeddings.weight", ((), None))
        self.vocab_rows = shape[0] if shape else 0
        self.stacks_layers = not any(key.startswith("decoder.layers.0.") for key in self.index.shapes)

    def weights(self, arch: Architecture, args: dict[str, Any]) -> tuple[Architecture, Layout, dict[Role, Tensor]]:
        ledger = self.ledger
        for key in self.index.shapes:
            if not key.startswith(NOT_WEIGHTS) and not key.endswith("_extra_state"):
                with ledger.gathering():
                    ledger.enter({key: self.index.tensor(key)})
        tensors = self.gather(arch, self._take)
        if arch.tied and names.HEAD in ledger.stock:
            problem = f"{names.HEAD} differs from the embedding that the args tie it to. Give --drop {names.HEAD}."
            ledger.require_equal(tensors[EMBEDDING], ledger.take(names.HEAD, tensors[EMBEDDING].shape), problem)
        layout = Layout.from_args(args)
        # Each of these takes the place of a layer on its stage.
        first, last = (bool(args.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss"))
        with suppress(ValueError):
            if not args.get("pipeline_model_parallel_layout"):
                blocks = list(layer_blocks(layout, arch.layers + first + last))
                blocks[0] -= first
                blocks[-1] -= last
                layout = layout.with_blocks(tuple(blocks))
        return arch, layout, tensors

    def gather(self, arch: Architecture, fetch: Callable[[Cell], Tensor | None]) -> dict[Role, Tensor]:
        """`fetch` gives the whole tensor of a cell's keys, or None to leave it out."""
        whole: dict[str, Tensor | None] = {}
        layers: dict[tuple[str, int], Tensor] = {}  # taking one out of its stack goes through all its experts
        tensors: dict[Role, Tensor] = {}
        for cell in cells(arch, self.vocab_rows, self.stacks_layers):
            key, position = cell.keys[0], cell.position
            if key not in whole:
                whole[key] = fetch(cell)
            if (tensor := whole[key]) is None:
                continue
            if len(position) > 1:
                tensor = layers[key, position[0]] = layers.get((key, position[0])) or tensor.select(position[0])
            tensors |= cell.slot.unpack(tensor.select(position[-1]) if position else tensor)
        return tensors

    def _take(self, cell: Cell) -> Tensor:
        shape = cell.stack + cell.slot.shape
        kept, *copies = [key for key in cell.keys if key in self.ledger.stock] or cell.keys[:1]
        tensor = self.ledger.take(kept, shape)
        for copy in copies:
            problem = f"{copy} differs from {kept}, which is another name for it. Give --drop with the wrong one."
            self.ledger.require_equal(tensor, self.ledger.take(copy, shape), problem)
        return tensor
