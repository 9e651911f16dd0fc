"""HDF5 as Cerebras uses it: a flat list of datasets, with bf16 as int16. h5py handles the structure and no data."""

import io
import json
from array import array
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any
from urllib.parse import unquote

from streamconv.containers import pickles
from streamconv.containers.damage import MOST_TENSORS, counts, parsing, require_at_most
from streamconv.containers.extents import Extent, Extents
from streamconv.containers.pickles import Global, Record
from streamconv.errors import RefusedError
from streamconv.storage import File
from streamconv.tensors import DType, Literal, Tensor, View, stored
from streamconv.tensors.tiled import Tiled

try:
    import h5py
    import lz4  # noqa: F401
except ModuleNotFoundError:
    raise RefusedError("Cerebras files need h5py and lz4. Install streamconv with its `cerebras` extra.") from None

LZ4, NEWEST_VERSION, WRITTEN_VERSION = 32004, 0.5, 0.4
LARGEST_TILE, MOST_TILES = 64 << 20, 1 << 22
METADATA = ".__metadata__"


def index(file: File, section: str) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under the top-level key `section`, and the other top-level keys."""
    with parsing(file, "Cerebras checkpoint"), h5py.File(file.open(), "r") as root:
        if "__spec__" not in root.attrs or (
            root.attrs["__version__"] > WRITTEN_VERSION and "__SUCCESS__" not in root.attrs
        ):
            raise ValueError("its writer did not finish it")
        if root.attrs["__version__"] > NEWEST_VERSION:
            raise RefusedError(f"{file.url} has a newer file version than {NEWEST_VERSION}. Upgrade streamconv.")
        require_at_most(len(root), MOST_TENSORS, "datasets")
        targets = {name: name for name in root}
        leaves = [name.removesuffix(METADATA) for name in root.attrs if name.endswith(METADATA)]
        for name in leaves:
            if (leaf := json.loads(root.attrs[name + METADATA]).get(name + METADATA, {})).get("__LINKED__"):
                targets[name] = leaf["key"]  # version 0.5 gives a tied tensor no dataset
        prefix = f"{section}."
        tensors: dict[str, Tensor] = {
            (key := unquote(name).removeprefix(prefix)): _view(file, root, target, key)
            for name, target in targets.items()
            if name.startswith(prefix)
        }
    return tensors, sorted({name.partition(".")[0] for name in (*targets, *leaves)} - {section})


def _view(file: File, root: Any, name: str, origin: str, may_follow: bool = True) -> View:
    if not isinstance(root.get(name, getlink=True), h5py.HardLink) or root[name].external or root[name].is_virtual:
        raise RefusedError(f"{origin} in {file.url} lies in another file. Save the checkpoint again as one file.")
    dataset, attributes = root[name], root[name].attrs
    if attributes.get("link_to_self") and may_follow:
        return _view(file, root, attributes["key"], origin, may_follow=False)
    if dataset.shape is None:
        kind = attributes.get("__H5_TYPE__")
        raise RefusedError(f"{origin} in {file.url} is a {kind}, with no values here. Load it and save it again.")
    is_bf16 = attributes.get("is_bfloat16") or "torch.bfloat16" in list(attributes.get("dtypes", ()))
    dtype, shape = DType.BF16 if is_bf16 else DType(dataset.dtype.name), counts(dataset.shape)
    if dataset.dtype.itemsize != dtype.size or dataset.dtype.byteorder == ">":
        raise ValueError(f"{origin} has an unexpected type")
    if dataset.chunks:
        return stored(_tiled(file, dataset, dtype.size), 0, shape, dtype, origin)
    if (offset := dataset.id.get_offset()) is None:  # a few bytes stored within the HDF5 structure
        require_at_most(dataset.nbytes, dataset.id.get_storage_size(), f"bytes in {origin}, unwritten ones included")
        return stored(Literal(dataset[()].tobytes()), 0, shape, dtype, origin)
    view = stored(file, offset, shape, dtype, origin)
    if view.end > file.size:
        raise ValueError(f"it is cut short within {origin}")
    return view


def _tiled(file: File, dataset: Any, size: int) -> Tiled:
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
    if filters not in ([], [LZ4]):
        raise RefusedError(f"{dataset.name} in {file.url} is compressed with something other than LZ4. Use h5repack.")
    axes = [range(0, length, step) for length, step in zip(dataset.shape, dataset.chunks, strict=True)]
    require_at_most(prod(dataset.chunks) * size, LARGEST_TILE, "bytes in one chunk")
    require_at_most(prod(map(len, axes)), MOST_TILES, "chunks in one tensor")
    found: dict[Any, tuple[int, int, bool]] = {}

    def enter(chunk: Any) -> None:
        found[chunk.chunk_offset] = chunk.byte_offset, chunk.size, bool(filters) and not chunk.filter_mask

    dataset.id.chunk_iter(enter)
    if len(found) != prod(map(len, axes)) or any(at + stored_size > file.size for at, stored_size, _ in found.values()):
        raise ValueError(f"chunks of {dataset.name} are missing")
    table = array("q", [number for corner in product(*axes) for number in found[corner]])
    shape, tile = ((*values[:-1], values[-1] * size) for values in (dataset.shape, dataset.chunks))
    return Tiled(file, shape, tile, table.tobytes())


def lay_out(section: str, tensors: Mapping[str, Tensor]) -> tuple[Extent, ...]:
    """Lays out an HDF5 file of contiguous datasets, which h5py places and never fills."""
    sparse, offsets = _SparseFile(), []
    with h5py.File(sparse, "w", alignment_threshold=1, alignment_interval=8) as root:
        root.attrs["__version__"] = WRITTEN_VERSION
        root.attrs["__spec__"] = pickles.dumps(_spec({section: _spec(dict.fromkeys(tensors, _LEAF))})).hex()
        for name, tensor in tensors.items():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            kind = "int16" if tensor.dtype is DType.BF16 else tensor.dtype.value
            dataset = root.create_dataset(f"{section}.{name}", tensor.shape, kind, dcpl=properties, track_times=False)
            dataset.attrs.update({"__H5_TYPE__": "TorchTensorH5Type", "is_bfloat16": tensor.dtype is DType.BF16})
            offsets.append((dataset.id.get_offset(), name))
    extents = Extents()
    for offset, name in sorted(offsets):
        extents.write(sparse.between(extents.size, offset))
        extents.place(tensors[name], name)
    extents.write(sparse.between(extents.size, sparse.size))
    return extents.finish()


# The nesting of the keys. It calls the classes, because their pickled state differs between releases of torch.
_LEAF = Record(Global("torch.utils._pytree", "LeafSpec"))


def _spec(children: Mapping[str, Record]) -> Record:
    return Record(
        Global("torch.utils._pytree", "TreeSpec"), (Global("builtins", "dict"), [*children], [*children.values()])
    )


class _SparseFile(io.RawIOBase):
    """A sparse file in memory."""

    PAGE = 4096

    def __init__(self) -> None:
        self.pages: dict[int, bytearray] = {}
        self.size = self.position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        while data:
            number, at = divmod(self.position, self.PAGE)
            part, data = data[: self.PAGE - at], data[self.PAGE - at :]
            self.pages.setdefault(number, bytearray(self.PAGE))[at : at + len(part)] = part
            self.position += len(part)
        self.size = max(self.size, self.position)
        return len(buffer)

    def readinto(self, buffer: Any) -> int:
        memoryview(buffer).cast("B")[:] = self.between(self.position, self.position + len(buffer))
        self.position += len(buffer)
        return len(buffer)

    def between(self, start: int, stop: int) -> bytes:
        pages = (self.pages.get(n, bytes(self.PAGE)) for n in range(start // self.PAGE, -(-stop // self.PAGE)))
        return b"".join(pages)[start % self.PAGE :][: stop - start]
