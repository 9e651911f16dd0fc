"""Laying out PyTorch's distributed checkpoint."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from streamconv.containers import pickles, torch_save
from streamconv.containers.dcp import Location
from streamconv.containers.extents import ALIGNMENT, Extent, Extents
from streamconv.containers.pickles import Global, Pairs, Record, Spelt
from streamconv.containers.zips import DATA_ALIGNMENT
from streamconv.errors import RefusedError
from streamconv.tensors import DType, Shape, Tensor, literal, zeros

# A chunk's directory holds the CRC of its data, so a chunk lies within one task. Tasks meet between runs of chunks.
LARGEST_CHUNK, SHORTEST_RUN = 32 << 20, 8 << 20
FEWEST_FILES, FILE_SIZE = 4, 4 << 30
_MODULE = "torch.distributed.checkpoint.metadata"


class Chunk(NamedTuple):
    """The box of the tensor `key`, whose whole shape is `shape`, that starts at `offsets`."""

    key: str
    shape: Shape
    offsets: Shape
    tensor: Tensor

    @property
    def sizes(self) -> Shape:
        return (1,) * (len(self.shape) - len(self.tensor.shape)) + self.tensor.shape


def cut_rows(tensor: Tensor, axis: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Parts along `axis` that are small enough for chunks, each after its first row. Earlier axes count chunks."""
    rows, size = tensor.shape[axis], tensor.nbytes // prod(tensor.shape[:axis])
    step = -(-rows // -(-size // LARGEST_CHUNK))
    for start in range(0, rows, step):
        yield start, tensor.narrow(axis, start, min(start + step, rows))


def lay_out(
    chunks: Sequence[Chunk], objects: Collection[str]
) -> tuple[dict[str, tuple[tuple[Extent, ...], tuple[int, ...]]], bytes]:
    """Each file's extents and the offsets between its runs, and the metadata. All `objects` are one `[None]`."""
    total = sum(chunk.tensor.nbytes for chunk in chunks)
    count = max(FEWEST_FILES, -(-total // FILE_SIZE))
    files: dict[str, tuple[Extents, list[int]]] = {}

    def add(number: int, archive: Sequence[Extent], length: int) -> Location:
        extents, cuts = files.get(path := f"__{number}_0.distcp") or files.setdefault(path, (Extents(), [0]))
        if extents.size - cuts[-1] >= SHORTEST_RUN:
            extents.pad(ALIGNMENT)
            cuts.append(extents.size)
        start = extents.size
        extents.paste(archive)
        return Location(path, start, start + length)

    @functools.cache
    def around(shape: Shape, dtype: DType) -> tuple[Extent, Extent, int]:
        """All chunks of one shape share the bytes of their zips. The padding is for the next one."""
        head, _, tail = torch_save.lay_out(zeros(shape, dtype))
        return head, replace(tail, tensor=literal(tail.literal_bytes + bytes(-tail.end % DATA_ALIGNMENT))), tail.end

    places, position = [], 0
    for chunk in chunks:
        key, _, offsets, tensor = chunk
        head, tail, length = around(chunk.sizes, tensor.dtype)
        data, size = Extent(head.end, tensor, f"{key}{list(offsets)}"), tensor.nbytes
        places.append(add((position + size // 2) * count // total, (head, data, tail), length))
        position += size
    empty = torch_save.lay_out([None])
    shared = dict.fromkeys(objects, add(0, empty, empty[-1].end))
    layouts = {path: (extents.finish(), tuple(cuts)) for path, (extents, cuts) in files.items()}
    return layouts, pickles.dumps(_metadata(chunks, places, shared))


def _metadata(chunks: Sequence[Chunk], places: Sequence[Location], objects: Mapping[str, Location]) -> Record:
    by_key = defaultdict(list)
    for chunk in chunks:
        by_key[chunk.key].append(chunk)

    @functools.lru_cache(4096)
    def size(values: Shape) -> Spelt:
        return pickles.spell(Record(Global("torch", "Size"), (values,)))

    def entries() -> Iterator[tuple[str, Record]]:
        yield from zip(objects, repeat(Record.instance(_MODULE, "BytesStorageMetadata", None)))
        for key, parts in by_key.items():
            dtype, *others = dict.fromkeys(part.tensor.dtype for part in parts)
            if others:
                raise RefusedError(f"{key} holds all layers, and they are {dtype} and {others[0]}. Give --dtype.")
            strided = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
            contiguous = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
            properties = Global("torch", dtype.value), strided, False, contiguous, False
            boxes = ({"offsets": size(part.offsets), "sizes": size(part.sizes)} for part in parts)
            fields = {
                "properties": Record.instance(_MODULE, "TensorProperties", properties),
                "size": size(parts[0].shape),
                "chunks": [Record.instance(_MODULE, "ChunkStorageMetadata", box) for box in boxes],
            }
            yield key, Record.instance(_MODULE, "TensorStorageMetadata", fields)

    def stored_at(key: str, corner: Spelt | None, place: Location) -> tuple[Record, Record]:
        info = {"relative_path": place.path, "offset": place.start, "length": place.stop - place.start}
        return (
            Record.instance(_MODULE, "MetadataIndex", {"fqn": key, "index": None, "offset": corner}),
            Record.instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", info),
        )

    storage = chain(
        (stored_at(chunk.key, size(chunk.offsets), place) for chunk, place in zip(chunks, places, strict=True)),
        (stored_at(key, None, place) for key, place in objects.items()),
    )
    fields = {"state_dict_metadata": Pairs(entries()), "planner_data": None, "storage_data": Pairs(storage)}
    return Record.instance(_MODULE, "Metadata", fields | {"storage_meta": None, "version": "1.0.0"})
