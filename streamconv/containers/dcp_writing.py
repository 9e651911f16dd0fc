"""Laying out PyTorch's distributed checkpoint."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamconv.containers import pickles, torch_save
from streamconv.containers.extents import ALIGNMENT, Extent, Extents
from streamconv.containers.pickles import Built, Global, Pairs, Record, Spelt
from streamconv.containers.zips import DATA_ALIGNMENT
from streamconv.errors import RefusedError
from streamconv.tensors import DType, Shape, Tensor, literal, zeros

# A chunk's directory holds the CRC of its data, so a chunk lies within one task. Tasks meet between runs of chunks.
LARGEST_CHUNK, SHORTEST_RUN = 32 << 20, 8 << 20
FEWEST_FILES, FILE_SIZE = 4, 4 << 30
_MODULE = "torch.distributed.checkpoint.metadata"


class Chunk(Struct, frozen=True, gc=False):
    """The box of the tensor `key`, whose whole shape is `shape`, that starts at `offsets`."""

    key: str
    shape: Shape
    offsets: Shape
    tensor: Tensor


class _Archive(NamedTuple):
    """The zip around the data of every chunk of one shape and dtype. `tail` is padded for the next zip."""

    head: Extent
    tail: Extent
    data_size: int
    length: int
    sizes: Spelt


def cut_rows(tensor: Tensor, axis: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Cuts along `axis` into parts small enough for chunks, and yields each part's first row and the part.

    Each index of the earlier axes is a chunk of its own.
    """
    rows, size = tensor.shape[axis], tensor.nbytes // prod(tensor.shape[:axis])
    step = -(-rows // -(-size // LARGEST_CHUNK))
    for start in range(0, rows, step):
        yield start, tensor.narrow(axis, start, min(start + step, rows))


def lay_out(
    chunks: Sequence[Chunk], objects: Collection[str]
) -> tuple[dict[str, tuple[tuple[Extent, ...], tuple[int, ...]]], bytes]:
    """Returns each file's extents and the offsets between its runs, and the metadata.

    All `objects` point to one saved `[None]`.
    """
    archives = [_archive(len(chunk.shape), chunk.tensor.shape, chunk.tensor.dtype) for chunk in chunks]
    total = sum(archive.data_size for archive in archives)
    count = max(FEWEST_FILES, -(-total // FILE_SIZE))
    files: dict[int, tuple[str, Extents, list[int]]] = {}

    def add(number: int, archive: Sequence[Extent], length: int) -> Built:
        if number not in files:
            files[number] = f"__{number}_0.distcp", Extents(), [0]
        path, extents, cuts = files[number]
        if extents.size - cuts[-1] >= SHORTEST_RUN:
            extents.pad(ALIGNMENT)
            cuts.append(extents.size)
        start = extents.size
        extents.paste(archive)
        return Built(_storage_info, (path, start, length))

    locations, position = [], 0
    for chunk, (head, tail, size, length, _) in zip(chunks, archives, strict=True):
        data = Extent(tail.offset - size, chunk.tensor, chunk.key + _as_list(chunk.offsets))
        locations.append(add((position + size // 2) * count // total, (head, data, tail), length))
        position += size
    empty = torch_save.lay_out([None])
    shared = add(0, empty, empty[-1].end)
    layouts = {path: (extents.finish(), tuple(cuts)) for path, extents, cuts in files.values()}
    storage = chain(
        ((Built(_index, (chunk.key, _size(chunk.offsets))), at) for chunk, at in zip(chunks, locations, strict=True)),
        ((Built(_index, (key, None)), shared) for key in objects),
    )
    entries = chain(((key, Built(_bytes_entry, ())) for key in objects), _tensor_entries(chunks, archives))
    fields = {"state_dict_metadata": Pairs(entries), "planner_data": None, "storage_data": Pairs(storage)}
    metadata = Record.instance(_MODULE, "Metadata", fields | {"storage_meta": None, "version": "1.0.0"})
    return layouts, pickles.dumps(metadata)


@functools.lru_cache(1024)
def _archive(axes: int, shape: Shape, dtype: DType) -> _Archive:
    sizes = (1,) * (axes - len(shape)) + shape
    head, data, tail = torch_save.lay_out(zeros(sizes, dtype))
    padded = replace(tail, tensor=literal(tail.literal_bytes + bytes(-tail.end % DATA_ALIGNMENT)))
    return _Archive(head, padded, data.tensor.nbytes, tail.end, _size(sizes))


@functools.lru_cache(4096)
def _as_list(offsets: Shape) -> str:
    return str(list(offsets))


def _tensor_entries(chunks: Sequence[Chunk], archives: Sequence[_Archive]) -> Iterator[tuple[str, Record]]:
    by_key = defaultdict(list)
    for chunk, archive in zip(chunks, archives, strict=True):
        by_key[chunk.key].append((chunk, archive))
    strided = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    for key, parts in by_key.items():
        dtype, *others = dict.fromkeys(chunk.tensor.dtype for chunk, _ in parts)
        if others:
            raise RefusedError(
                f"{key} holds all layers, and they are {dtype} and {others[0]}. "
                "Give --dtype, and --keep-dtype for all or none of them."
            )
        properties = Global("torch", dtype.value), strided, False, contiguous, False
        fields = {
            "properties": Record.instance(_MODULE, "TensorProperties", properties),
            "size": _size(parts[0][0].shape),
            "chunks": [Built(_box, (_size(chunk.offsets), archive.sizes)) for chunk, archive in parts],
        }
        yield key, Record.instance(_MODULE, "TensorStorageMetadata", fields)


@functools.lru_cache(4096)
def _size(values: Shape) -> Spelt:
    return pickles.spell(Built(_torch_size, (values,)))


def _torch_size(values: Shape) -> Record:
    return Record(Global("torch", "Size"), (values,))


def _bytes_entry() -> Record:
    return Record.instance(_MODULE, "BytesStorageMetadata", None)


def _box(offsets: Spelt, sizes: Spelt) -> Record:
    return Record.instance(_MODULE, "ChunkStorageMetadata", {"offsets": offsets, "sizes": sizes})


def _index(key: str, corner: Spelt | None) -> Record:
    return Record.instance(_MODULE, "MetadataIndex", {"fqn": key, "index": None, "offset": corner})


def _storage_info(path: str, offset: int, length: int) -> Record:
    info = {"relative_path": path, "offset": offset, "length": length}
    return Record.instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", info)
