"""Reading a checkpoint that has a file for each rank."""

import re
from collections import Counter
from typing import Any

from msgspec.structs import replace

from streamconv.blocks.moe import Moe
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.megatron import layer_keys, names, saved_layout
from streamconv.checkpoints.megatron.layout import FILE, MOST_RANKS, SIZE_ARGS, Layout, Rank
from streamconv.checkpoints.megatron.placement import Placement, RankKey
from streamconv.checkpoints.megatron.saved_args import saved_args
from streamconv.containers import torch_save
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.roles import EMBEDDING, HEAD, Role
from streamconv.model.rules import StoredTensor
from streamconv.tensors import Tensor, View

DISTRIBUTED_OPTIMIZER = "distrib_optim.pt"
EMBEDDINGS = ("embedding.word_embeddings.weight", names.LEGACY + "embedding/word_embeddings/weight")
PAI_HEAD = "lm_head/weight"  # Pai's converter also puts the head on the first stage, where it is unused


class RankFiles:
    has_tower = False

    def __init__(self, checkpoint: Checkpoint, ledger: Ledger) -> None:
        self.checkpoint, self.ledger = checkpoint, ledger
        self.saved: dict[str, dict[Any, Any]] = {}
        for path, file in checkpoint.files.items():
            if re.fullmatch(rf"mp_rank_\d+(_\d+){{0,2}}/{FILE}", path):
                with ledger.gathering():
                    self.saved[path.partition("/")[0]] = _state(torch_save.load(file, f"{path}/"), file.url)
        if not self.saved:
            if ledger.problems:  # they say why no file could be read
                raise RefusedError()
            raise RefusedError(f"{checkpoint.url} has no mp_rank_*/{FILE}.")
        self.common = next(iter(self.saved.values()))
        self.is_legacy = "language_model" in self.common.get("model", self.common.get("model0", ()))
        self.format = "megatron-legacy" if self.is_legacy else "megatron"
        self.layout = self._grid()
        self._require_one_save()
        self.models = {
            (rank, key): self._weights(self.state(rank)[key])
            for rank in self.layout.ranks()
            for key in self.state(rank)
            if re.fullmatch(r"model\d*", str(key))
        }
        self.names = {name for model in self.models.values() for name in model}
        self.has_optimizer = any(state.get("optimizer") for state in self.saved.values())
        self.has_rng = "rng_state" in self.common
        first = self.layout.model_key(0)
        shards = {rank.tp: self.models.get((rank, first), {}) for rank in self.layout.ranks() if not rank.pp}
        self.shard_rows = [
            next((shard[name].shape[0] for name in EMBEDDINGS if name in shard and shard[name].shape), 0)
            for _, shard in sorted(shards.items())
        ]
        self.vocab_rows = sum(self.shard_rows)

    def state(self, rank: Rank) -> dict[Any, Any]:
        return self.saved[self.layout.folder(rank)]

    def rows_of(self, name: str) -> int:
        """The rows that the first rank with this tensor holds of it."""
        return next((model[name].shape[0] for model in self.models.values() if name in model and model[name].shape), 0)

    def as_stored(self) -> dict[str, Tensor]:
        """The weights of every rank, replicas too."""
        models = self.models.items()
        return {self._label(RankKey(*place, name, 0)): t for place, model in models for name, t in model.items()}

    def weights(self, arch: Architecture, args: Args) -> tuple[Architecture, Layout, dict[Role, Tensor]]:
        layout = self.layout = self._stored_layout(arch, args)
        if self.is_legacy and arch.positions == "learned":
            table = self.models[Rank(0, 0, 0), layout.model_key(0)].get(EMBEDDINGS[1].replace("word", "position"))
            is_padded = table is not None and table.shape[0] == arch.max_positions + 2
            arch = arch.having(position_padding=2 if is_padded else 0)
        version = self.common.get("checkpoint_version", 0)
        self.placement = Placement(arch.having(vocab=self.vocab_rows), layout, version if self.is_legacy else None)
        inventory = self.ledger.inventory
        for (rank, key), model in self.models.items():
            model |= _ungrouped(model, arch.block(Moe).experts // layout.ep, arch.hidden)
            labels = {name: self._label(RankKey(rank, key, name, 0)) for name in model if not _is_old_grouped(name)}
            inventory.enter({label: model[name].named(label) for name, label in labels.items()})
        inventory.leave_matching(["*_extra_state"], "FP8 scaling history, which Transformer Engine builds anew")
        tensors = self.placement.gather(self._fetch, inventory.stacked)
        if not arch.prediction_layers and any(name.startswith("mtp.") for name in self.names):
            inventory.leave_matching(["*/embedding.*.weight"], "the copy that the dropped prediction layers had")
        return arch, layout, tensors

    def _label(self, key: RankKey) -> str:
        return f"{self.layout.folder(key.rank)}/{FILE}/{key.model}/{key.name}"

    def _fetch(self, stored: StoredTensor, replicas: list[RankKey]) -> Tensor:
        inventory, shape = self.ledger.inventory, self.placement.part_shape(stored)
        if stored.role in (EMBEDDING, HEAD):  # Pai's converter cuts a vocabulary that TP does not divide unevenly
            shape = (self.shard_rows[replicas[0].part], *shape[1:])
        labels = [self._label(key) for key in replicas]
        if stored.role == (EMBEDDING if self.placement.arch.tied else HEAD):
            first = replicas[0]._replace(rank=replicas[0].rank._replace(pp=0), model=self.layout.model_key(0))
            tolerated = [self._label(first._replace(name=n)) for n in (PAI_HEAD, names.HEAD, names.LEGACY_TIED_HEAD)]
            spare = [label for label in tolerated if label in inventory.unclaimed and label not in labels]
            if stored.role == EMBEDDING:
                labels += spare
            if stored.role == HEAD and spare:
                labels = [label for label in labels if label in inventory.unclaimed] + spare[:1]
        if any(body in labels[0] for body in names.PREDICTION_BODIES):  # under either name
            labels = [label for label in labels if label in inventory.unclaimed] or labels
        return inventory.take_any([label for label in labels if not inventory.was_dropped(label)] or labels, shape)

    def _weights(self, model: Any) -> dict[str, View]:
        found = {"/".join(path): tensor for path, tensor in torch_save.tensors_in(model) if isinstance(tensor, View)}
        if not self.is_legacy:
            return {name: tensor for name, tensor in found.items() if tensor.numel}
        new_names = {"_norm.": "_layernorm.", ".attention.": ".self_attention.", "/transformer/": "/encoder/"}
        return {
            re.sub("|".join(map(re.escape, new_names)), lambda m: new_names[m[0]], name): t for name, t in found.items()
        }

    def _grid(self) -> Layout:
        args = saved_args(self.common)
        if SIZE_ARGS["tp"] not in args:
            tp, *others = (1 + max(column) for column in zip(*map(_numbers, self.saved), strict=False))
            # One suffix may be PP or EP. Only with EP does every file have the embedding.
            is_ep = all(EMBEDDINGS[0] in state.get("model", ()) for state in self.saved.values())
            if len(others) == 2:
                pp, ep = others
            elif others:
                pp, ep = (1, others[0]) if is_ep else (others[0], 1)
            else:
                pp, ep = 1, 1
            args = {SIZE_ARGS["tp"]: tp, SIZE_ARGS["pp"]: pp, SIZE_ARGS["ep"]: ep} | args
        layout = replace(Layout.from_args(args), vpp=sum(bool(re.fullmatch(r"model\d*", str(k))) for k in self.common))
        if layout.tp * layout.pp * layout.ep * layout.etp > MOST_RANKS * layout.tp:
            raise RefusedError(f"The args in {self.checkpoint.url} call for more than {MOST_RANKS:,} ranks.")
        expected = {layout.folder(rank) for rank in layout.ranks()}
        sizes = f"TP {layout.tp} x PP {layout.pp} x EP {layout.ep}"
        absent = [name for name in sorted(expected) if f"{name}/{FILE}" not in self.checkpoint.files]
        problems = [
            f"{self.checkpoint.url}/{name}/{FILE} is missing from this {sizes} save. Copy it again." for name in absent
        ]
        problems += [
            f"{name}/{FILE} is no rank of {sizes}. Is it from another save?"
            for name in sorted(self.saved.keys() - expected)
        ]
        if problems or self.ledger.inventory.is_incomplete:
            raise RefusedError(*problems)
        return layout

    def _require_one_save(self) -> None:
        found = {name: n if type(n := state.get("iteration")) is int else None for name, state in self.saved.items()}
        counts = Counter(found.values())
        usual = self.checkpoint.iteration if self.checkpoint.iteration in counts else counts.most_common(1)[0][0]
        if mismatched := [name for name, iteration in found.items() if iteration != usual]:
            raise RefusedError(
                *(
                    f"{name}/{FILE} is from iteration {found[name]}, and the others from {usual}. Copy it again."
                    for name in mismatched
                )
            )

    def _stored_layout(self, arch: Architecture, args: Args) -> Layout:
        """The layout with the implementation and each stage's layers, as the names tell them, whatever the args say."""
        layout, counts = replace(self.layout, layer_keys=layer_keys.of_rank_files(self.names, args)), []
        for stage in range(layout.pp * layout.vpp):
            model = self.models.get((Rank(0, stage % layout.pp, 0), layout.model_key(stage)), {})
            counts.append(
                len({m[1] for name in model if (m := re.search(r"(?:decoder\.|encoder/)layers\.(\d+)\.", name))})
            )
        layers = arch.blocks_per_layer * arch.layers if layout.is_hybrid else arch.layers
        if sum(counts) != layers:
            raise RefusedError(
                f"The stages in {self.checkpoint.url} hold {sum(counts)} layers, and num_layers is {layers}."
            )
        every = [name for (rank, _), model in self.models.items() if rank.tp == rank.ep == 0 for name in model]
        is_te = self.is_legacy or layout.is_hybrid or any(".layer_norm_" in name for name in every)
        return replace(
            saved_layout.with_stage_layers(layout, tuple(counts), args, arch),
            megatron_impl="te" if is_te else "local",
            experts="sequential" if any(".local_experts." in name for name in every) else "grouped",
        )


def _state(saved: Any, url: str) -> dict[Any, Any]:
    if not isinstance(saved, dict) or not isinstance(saved.get("model", saved.get("model0")), dict):
        raise RefusedError(f"{url} has no `model`. It is not a file that Megatron saved.")
    if type(saved.get("checkpoint_version", 0)) not in (int, float):
        raise RefusedError(f"The checkpoint_version in {url} is not a number. The file is damaged.")
    return saved


def _numbers(folder: str) -> list[int]:
    return [int(number) for number in folder.split("_")[2:]]


def _is_old_grouped(name: str) -> bool:
    return name.endswith((".experts.weight1", ".experts.weight2"))


def _ungrouped(model: dict[str, View], experts: int, hidden: int) -> dict[str, View]:
    """Splits GroupedMLP's weights into a tensor for each expert.

    GroupedMLP, last in megatron-core 0.16, keeps a rank's experts end to end, each as (inputs, outputs).
    """
    found = {}
    for name, tensor in model.items():
        if _is_old_grouped(name) and experts and tensor.is_contiguous and tensor.numel % (experts * hidden) == 0:
            width = tensor.numel // experts // hidden
            stack = tensor.reshape((experts, hidden, width) if name.endswith("1") else (experts, width, hidden))
            for expert in range(experts):
                view = stack.select(expert).permute((1, 0))
                assert isinstance(view, View)
                found[f"{name[:-7]}linear_fc{name[-1]}.weight{expert}"] = view
    return found
