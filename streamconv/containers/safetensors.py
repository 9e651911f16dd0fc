"""safetensors: a length, a JSON header, then the tensors with no gap. The library does not tell byte offsets."""

import functools
import json
from collections.abc import Mapping
from math import prod

from streamconv.containers.damage import LARGEST_HEADER, MOST_TENSORS, counts, parsing, require_at_most
from streamconv.containers.documents import parse_json
from streamconv.containers.extents import Extent, Extents
from streamconv.errors import RefusedError
from streamconv.storage import File
from streamconv.tensors import DType, Shape, Tensor, View
from streamconv.tensors.lazy import row_major

DTYPES = dict(DType.__members__)


def index(file: File) -> dict[str, Tensor]:
    """The tensors in the order of their bytes."""
    return read(file)[0]


def read(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in the order of their bytes, and the file's `__metadata__`."""
    with parsing(file, "safetensors file"):
        length = int.from_bytes(file.read(0, 8), "little")
        require_at_most(length, LARGEST_HEADER, "bytes of header")
        if 8 + length > file.size:
            raise ValueError("it is cut short within its header")
        text = file.read(8, 8 + length)
        require_at_most(text.count(b"data_offsets"), MOST_TENSORS, "tensors")
        header = parse_json(text)
        stated = header.pop("__metadata__", None)
        metadata = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in (stated.items() if isinstance(stated, dict) else ())
        }
        tensors: dict[str, Tensor] = {}
        position = start = 8 + length
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise RefusedError(f"{name} in {file.url} has the dtype {entry['dtype']}, which torch cannot hold.")
            if type(entry["shape"]) is not list:
                raise ValueError(f"the shape of {name} is no list")
            shape, dtype, strides, size = _entry_layout(entry["dtype"], *entry["shape"])
            tensors[name] = View(shape, dtype, file, position, strides, name)
            if entry["data_offsets"] != [position - start, position - start + size]:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            position += size
        if position != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header describes {position:,}")
    return tensors, metadata


@functools.lru_cache(4096, typed=True)
def _entry_layout(dtype_name: str, *sizes: object) -> tuple[Shape, DType, Shape, int]:
    """The shape, dtype, strides and size that a header entry states. Cached, as many tensors share few of these."""
    dtype, shape = DTYPES[dtype_name], counts(sizes)
    if dtype is DType.F4:
        shape = (*shape[:-1], shape[-1] // 2)
    return shape, dtype, row_major(shape), prod(shape) * dtype.size


def lay_out(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> tuple[Extent, ...]:
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].dtype.size)  # this order keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    position = 0
    for name, tensor in widest_first:
        shape = (*tensor.shape[:-1], tensor.shape[-1] * 2) if tensor.dtype is DType.F4 else tensor.shape
        header[name] = {
            "dtype": tensor.dtype.name,
            "shape": shape,
            "data_offsets": [position, position + tensor.nbytes],
        }
        position += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    extents = Extents()
    extents.write(len(text).to_bytes(8, "little") + text)
    for name, tensor in widest_first:
        extents.place(tensor, name)
    return extents.finish()
