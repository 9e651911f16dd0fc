"""What `torch.save` writes: a pickle whose tensors point into storages, in a zip or in the older flat form."""

import functools
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from streamconv.containers import pickles, unpickling, zips
from streamconv.containers.damage import (
    DEEPEST_NESTING,
    LARGEST_PICKLE,
    counts,
    parsing,
    require_at_most,
)
from streamconv.containers.extents import Extent
from streamconv.containers.pickles import Global, Persistent, Record, Spelt
from streamconv.storage import File
from streamconv.tensors import DType, Shape, Tensor, View
from streamconv.tensors.lazy import row_major

FLAT_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {dtype.storage: dtype for dtype in DType if dtype.storage} | {"UntypedStorage": DType.U8}
PARAMETERS = {"_rebuild_parameter", "_rebuild_parameter_with_state"}
Storages = dict[str, tuple[int, int]]


def load(file: File, prefix: str = "", start: int = 0, stop: int | None = None) -> Any:
    """The saved object, with views for its tensors and records for its classes.

    A view's origin is `prefix` and its keys, joined by slashes.
    """
    with parsing(file, "PyTorch file"):
        if file.read(start, start + 2) == b"PK":
            tree, size, storages = _read_zip(file, start, file.size if stop is None else stop)
        else:
            tree, size, storages = _read_flat(file, start)
        return _Resolver(file, size, storages, prefix).resolve(tree, ())


def tensors_in(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif type(tree) in (dict, list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(value, Tensor):
                yield (*path, str(key)), value
            elif value is not None:
                yield from tensors_in(value, (*path, str(key)))


def lay_out(tree: Any) -> tuple[Extent, ...]:
    """Lays out `tree` as a `torch.save` zip. Each tensor has a storage of its own, which holds nothing else."""
    placed: list[tuple[str, bytes | Tensor, str]] = []
    names = ("/".join(path) for path, _ in tensors_in(tree))

    def spell(tensor: Tensor) -> Spelt:
        key = str(len(placed))
        placed.append((f"archive/data/{key}", tensor, next(names)))
        before, after = _around_storage_key(tensor.shape, tensor.dtype)
        return Spelt(before + pickles.spell(key).data + after)

    pickle = pickles.dumps(tree, spell)
    # Without a .format_version member, torch reads offsets from the zip and does not assume its own writer's.
    head = [("archive/data.pkl", pickle, ""), ("archive/byteorder", b"little", ""), ("archive/version", b"3\n", "")]
    return zips.lay_out([*head, *placed])


def lay_out_like(other: tuple[Extent, ...], tensors: Mapping[str, Tensor]) -> tuple[Extent, ...]:
    """The layout `other`, with these tensors in place of its own of the same names, shapes and dtypes."""
    return tuple(Extent(e.offset, tensors[e.name], e.name) if e.name in tensors else e for e in other)


@functools.lru_cache(1024)
def _around_storage_key(shape: Shape, dtype: DType) -> list[bytes]:
    """A tensor's pickle opcodes before and after its storage key. Cached, as many tensors share few shapes."""
    placeholder, count = Spelt(b"<storage key>"), prod(shape)
    layout = 0, shape, row_major(shape), False, Record(Global("collections", "OrderedDict"))
    if dtype.storage:
        storage = Persistent(("storage", Global("torch", dtype.storage), placeholder, "cpu", count))
        tensor = Record(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *layout))
    else:
        storage = Persistent(
            ("storage", Global("torch.storage", "UntypedStorage"), placeholder, "cpu", count * dtype.size)
        )
        tensor = Record(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *layout, Global("torch", dtype.value)))
    return pickles.spell(tensor).data.split(placeholder.data)


def _read_zip(file: File, start: int, stop: int) -> tuple[Any, int, Storages]:
    """The pickled object, the size of its pickle, and where the storages lie."""
    members = {name.partition("/")[2]: span for name, span in zips.members(file, start, stop).items()}
    if "data.pkl" not in members:
        raise ValueError("it is a zip that torch.save did not write")
    if "byteorder" in members and file.read(*members["byteorder"]) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    first, last = members["data.pkl"]
    require_at_most(last - first, LARGEST_PICKLE, "bytes of pickle")
    tree, _ = unpickling.loads(file.read(first, last))
    return tree, last - first, {name.removeprefix("data/"): span for name, span in members.items()}


def _read_flat(file: File, start: int) -> tuple[Any, int, Storages]:
    """Reads the older flat form, and returns the same as `_read_zip`.

    It has five pickles, of which the last lists the storages; then each storage after its count of elements.
    """
    if unpickling.loads(file.read(start, start + 64))[0] != FLAT_MAGIC:
        raise ValueError("torch.save did not write it")
    length = 1 << 20
    while True:
        data, at, parts = file.read(start, start + length), 0, []
        try:
            for _ in range(5):
                part, at = unpickling.loads(data, at)
                parts.append(part)
            break
        except unpickling.Truncated:
            if len(data) < length:
                raise
            length *= 8
    *_, system, tree, keys = parts
    if not system["little_endian"]:
        raise ValueError("it was saved on a big-endian machine")
    sizer = _Resolver(file, at, None, "")
    sizer.resolve(tree, ())
    storages, position = {}, start + at
    for key in keys:
        storages[key] = position + 8, position + 8 + sizer.sizes[key]
        position = storages[key][1]
    if position > file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its header describes {position:,}")
    return tree, at, storages


class _Resolver:
    """Copies a pickle's graph into a tree. With no storages yet, it only learns their sizes."""

    def __init__(self, file: File, size: int, storages: Storages | None, prefix: str) -> None:
        self.file, self.storages, self.prefix = file, storages, prefix
        self.sizes: dict[str, int] = {}
        self.visits, self.most_visits = 0, 16 * size + 1000  # shared parts can make a small pickle a huge tree
        self.records: set[int] = set()

    def resolve(self, item: Any, path: tuple[Any, ...]) -> Any:
        kind = type(item)
        if kind not in (dict, list, tuple, Record):
            return item
        self.visits += 1 + (0 if kind is Record else len(item))
        require_at_most(self.visits, self.most_visits, "objects")
        require_at_most(len(path), DEEPEST_NESTING, "levels of nesting")
        if kind is dict:
            return {key: self.resolve(value, (*path, key)) for key, value in item.items()}
        if kind is not Record:
            return kind(self.resolve(value, (*path, n)) for n, value in enumerate(item))
        if item.kind.name in PARAMETERS:
            return self.resolve(item.args[0], path)
        if item.kind.name == "_rebuild_from_type_v2":  # a subclass of Tensor, or one with attributes
            return self.resolve(Record(item.args[0], item.args[2]), path)
        if item.kind.name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._view(item, self.prefix + "/".join(map(str, path)))
        if id(item) not in self.records:  # objects may refer to each other, so each is visited once
            self.records.add(id(item))
            item.args, item.state = self.resolve((item.args, item.state), (*path, item.kind.name))
        return item

    def _view(self, record: Record, origin: str) -> View | None:
        reference, offset, shape, strides = record.args[:4]
        _, kind, key, _, count, *part = reference.key
        dtype = STORAGE_TYPES[kind.name]
        if not isinstance(key, str) or any(part):
            raise ValueError(f"the storage of {origin} is damaged")
        self.sizes[key] = counts([count])[0] * dtype.size
        if self.storages is None:
            return None
        if record.kind.name == "_rebuild_tensor_v3":
            dtype = DType(record.args[6].name)
        if isinstance(record.args[-1], dict) and any(record.args[-1].get(bit) for bit in ("neg", "conj")):
            raise ValueError(f"{origin} is a negated or conjugated view")
        start, stop = self.storages[key]
        view = View(counts(shape), dtype, self.file, start + counts([offset])[0] * dtype.size, counts(strides), origin)
        if len(shape) != len(strides) or (view.numel and view.end > stop):
            raise ValueError(f"{origin} reaches past its storage")
        return view
