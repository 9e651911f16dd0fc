"""Reading a torch_dist checkpoint."""

from collections.abc import Callable
from typing import Any

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.megatron import layer_keys, names, saved_layout
from streamconv.checkpoints.megatron.dist_keys import COMMON, LANGUAGE_MODEL, DistKey, dist_keys
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.containers import dcp, torch_save
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.roles import EMBEDDING, Role
from streamconv.tensors import Tensor, stack

COMMON_STATE = "common_state/shard_0_1"
NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


class DistFiles:
    format = "megatron-dist"

    def __init__(self, checkpoint: Checkpoint, ledger: Ledger) -> None:
        self.checkpoint, self.ledger = checkpoint, ledger
        self.index = dcp.Index(checkpoint.files, checkpoint.url)
        if "module.embedding.word_embeddings.weight" in self.index.shapes:
            from streamconv.checkpoints.megatron import wrapped_keys

            wrapped_keys.unwrap(self.index, ledger)
        self.has_tower = f"{LANGUAGE_MODEL}embedding.word_embeddings.weight" in self.index.shapes
        if self.has_tower:
            self.index.rename({key: key.replace(LANGUAGE_MODEL, "", 1) for key in self.index.shapes})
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
        state = [key for key in (*self.index.shapes, *self.index.objects) if key.startswith(NOT_WEIGHTS[:2])]
        self.has_optimizer = bool(state) and not ledger.inventory.drops_all(state)
        self.has_rng = any(key.startswith("rng_state") for key in self.index.objects)
        self.vocab_rows = self.rows_of("embedding.word_embeddings.weight")
        self.layer_keys = layer_keys.of_dist_keys(self.index.shapes)

    def rows_of(self, name: str) -> int:
        shape, _ = self.index.shapes.get(name, ((), None))
        return shape[0] if shape else 0

    def as_stored(self) -> dict[str, Tensor]:
        """The weights, by their keys."""
        tensors = {}
        for key in self.index.shapes:
            if not key.startswith(NOT_WEIGHTS) and not key.endswith("_extra_state"):
                with self.ledger.gathering():
                    tensors[key] = self.index.tensor(key)
        return tensors

    def weights(self, arch: Architecture, args: Args) -> tuple[Architecture, Layout, dict[Role, Tensor]]:
        inventory = self.ledger.inventory
        inventory.enter(self.as_stored())
        tensors = self.gather(arch, self._take)
        if arch.tied and names.HEAD in inventory.unclaimed:
            problem = f"{names.HEAD} differs from the embedding that the args tie it to. Give --drop {names.HEAD}."
            inventory.take_copy(names.HEAD, tensors[EMBEDDING], problem)
        return arch, saved_layout.of_args(args, arch, self.layer_keys), tensors

    def gather(self, arch: Architecture, fetch: Callable[[DistKey], Tensor | None]) -> dict[Role, Tensor]:
        """Returns the tensors by role. `fetch` gives all that a key holds, or None to leave it out."""
        whole: dict[str, Tensor | None] = {}
        tensors: dict[Role, Tensor] = {}
        for key in dist_keys(arch.having(vocab=self.vocab_rows), self.layer_keys):
            if key.spellings[0] not in whole:
                whole[key.spellings[0]] = fetch(key)
            if (tensor := whole[key.spellings[0]]) is not None:
                tensor = tensor.select(key.layer) if key.layers else tensor
                if key.stored.experts:  # their chunks are mostly alike, and then are planned as one
                    tensor = stack([tensor.select(expert) for expert in range(key.stored.experts)])
                tensors |= key.stored.unpack(tensor)
        return tensors

    def _take(self, key: DistKey) -> Tensor:
        inventory = self.ledger.inventory
        present = [name for name in key.spellings if name in inventory.unclaimed]
        return inventory.take_any(present or key.spellings[:1], key.shape)
