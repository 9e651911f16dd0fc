"""From a Model to torch_dist."""

from collections.abc import Iterator, Mapping

from streamconv.checkpoints.format import Written
from streamconv.checkpoints.megatron import output
from streamconv.checkpoints.megatron.dist_keys import COMMON, LANGUAGE_MODEL, DistKey, dist_keys
from streamconv.containers import dcp, dcp_writing, torch_save
from streamconv.containers.dcp_writing import Chunk
from streamconv.containers.documents import json_bytes
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import Role
from streamconv.model.rules import in_stored_order
from streamconv.plans import OutputFile
from streamconv.tensors import Shape, Tensor, interned
from streamconv.transforms.positions import with_position_padding

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    """Lays out the model, with any optimizer state, as a torch_dist checkpoint."""
    layout = output.layout_for(model, job, ledger)
    model = with_position_padding(model, 0, ledger)
    out = output.Output(model, layout, job, ledger, ckpt_format="torch_dist")
    return out.written(iteration_files(out))


def iteration_files(out: output.Output) -> list[OutputFile]:
    """The files of torch_dist, in the output's iteration.

    The vocabulary is not padded: this format loads at any number of rows, with zeros for those that it lacks.
    """
    model, layout = out.model, out.layout
    language = LANGUAGE_MODEL if model.arch.has_tower else ""
    keys = list(dist_keys(model.arch.having(vocab=model.vocab_rows), layout.layer_keys, language))
    by_prefix = {"": model.tensors} | {f"optimizer.state.{kind}.": state for kind, state in model.states.items()}
    chunks: list[Chunk] = []
    objects: dict[str, None] = {}
    prepared = ((key.stored, _Prepared(key, by_prefix)) for key in keys)
    for _, one, expert in in_stored_order(prepared):
        chunks += one.chunks(expert)
        objects |= one.objects(expert)
    if layout.is_hybrid:  # GPTModel leaves this one out
        objects[f"{language}output_layer._extra_state/shard_0_1"] = None
    layouts, metadata = dcp_writing.lay_out(chunks, objects)
    return [
        *(OutputFile(f"{out.folder}/{path}", extents, cuts=cuts) for path, (extents, cuts) in layouts.items()),
        OutputFile.of(f"{out.folder}/{dcp.METADATA}", metadata),
        OutputFile(f"{out.folder}/{COMMON}", torch_save.lay_out(out.common_state())),
        OutputFile.of(f"{out.folder}/metadata.json", json_bytes(BACKENDS)),
    ]


def _cut(tensor: Tensor, axis: int) -> Iterator[tuple[Shape, Tensor]]:
    """Yields each part that is a chunk, after its offsets from `axis` on. A scalar has none."""
    if not tensor.shape:
        yield (), tensor
        return
    rest = (0,) * (len(tensor.shape) - axis - 1)
    for start, part in dcp_writing.cut_rows(tensor, axis):
        yield (start, *rest), part


class _Prepared:
    """The weight and the optimizer's tensors under one DistKey, packed and cut into chunks once for all experts."""

    def __init__(self, key: DistKey, by_prefix: Mapping[str, Mapping[Role, Tensor]]) -> None:
        stored, axis = key.stored, 1 if key.stored.experts else 0
        self.shape = interned(key.shape)
        self.layer: Shape = (key.layer,) if key.layers else ()
        self.parts = [
            (prefix + spelling, start, part)
            for prefix, tensors in by_prefix.items()
            if stored.role in tensors
            for spelling in key.spellings
            for start, part in _cut(stored.pack(tensors), axis)
        ]
        self.counts = ".".join(map(str, key.leading_axes or (1,)))
        self.extra_states = key.extra_states

    def chunks(self, expert: int | None) -> Iterator[Chunk]:
        index = self.layer if expert is None else (*self.layer, expert)
        for key, start, part in self.parts:
            yield Chunk(key, self.shape, (*index, *start), part if expert is None else part.select(expert))

    def objects(self, expert: int | None) -> dict[str, None]:
        index = ".".join(map(str, self.layer if expert is None else (*self.layer, expert))) or "0"
        return {f"{name}/shard_{index}_{self.counts}": None for name in self.extra_states}
