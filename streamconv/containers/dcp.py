"""PyTorch's distributed checkpoint: `.metadata`, and files of chunks that are each a whole `torch.save` zip."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.containers import torch_save, unpickling
from streamconv.containers.damage import LARGEST_PICKLE, MOST_TENSORS, counts, parsing, require_at_most
from streamconv.containers.extents import ALIGNMENT
from streamconv.containers.zips import DATA_ALIGNMENT
from streamconv.errors import RefusedError
from streamconv.storage import File, read_many
from streamconv.tensors import DType, Shape, Tensor, View, concat, zeros

METADATA = ".metadata"


class Location(NamedTuple):
    path: str
    start: int
    stop: int


class Index:
    """The keys of a distributed checkpoint, and the lazy tensor under each.

    Chunks are opened only for the keys that are asked for: most of a training checkpoint may be left behind.
    """

    def __init__(self, files: Mapping[str, File], folder: str) -> None:
        if METADATA not in files:
            raise RefusedError(f"{folder} has no {METADATA}. It is a hidden file: was it left out of a copy?")
        self.files, self.metadata = files, files[METADATA]
        self.shapes: dict[str, tuple[Shape, DType]] = {}
        self.paths: dict[str, tuple[str, ...]] = {}  # the keys of the nested state dict that each key stands for
        self.objects: dict[str, Location] = {}
        self._boxes: dict[str, list[tuple[Shape, Shape, Location | None]]] = {}
        self._heads: dict[tuple[Shape, DType, int], tuple[bytes, View]] = {}
        with parsing(self.metadata, "DCP metadata file"):
            require_at_most(self.metadata.size, LARGEST_PICKLE, "bytes")
            ends = self._parse(unpickling.loads(self.metadata.read())[0].state)
        problems = []
        for path, end in sorted(ends.items()):
            if path not in files:
                problems.append(f"{folder}/{path} is missing, and {METADATA} lists it. Copy it again.")
            elif files[path].size < end:
                problems.append(f"{files[path].url} has {files[path].size:,} of {end:,} bytes. Copy it again.")
            elif files[path].size > end and not _may_end_at(files[path], end):
                problems.append(
                    f"{files[path].url} has {files[path].size:,} bytes where {METADATA} describes {end:,}, so it is "
                    "from another save. Copy it again."
                )
        if problems:
            raise RefusedError(*problems)
        self.chunk_files = [files[path] for path in sorted(ends)]

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives every tensor's key a new name."""
        self.shapes = {names[key]: shape for key, shape in self.shapes.items()}
        self._boxes = {names[key]: boxes for key, boxes in self._boxes.items()}

    def load(self, key: str) -> Any:
        path, start, stop = self.objects[key]
        return torch_save.load(self.files[path], "", start, stop)

    def tensor(self, key: str, origin: str = "") -> Tensor:
        shape, dtype = self.shapes[key]
        boxes = [
            (offsets, sizes, location) for offsets, sizes, location in self._boxes[key] if location and prod(sizes)
        ]
        views = self._open(origin or key, dtype, [(sizes, location) for _, sizes, location in boxes])
        try:
            return (
                _join_boxes(shape, [(box[0], view) for box, view in zip(boxes, views, strict=True)], ())
                if prod(shape)
                else zeros(shape, dtype)
            )
        except ValueError as error:
            raise RefusedError(f"{self.metadata.url} lists {error} of {key}. Was the save interrupted?") from None

    def _parse(self, metadata: dict[str, Any]) -> dict[str, int]:
        locations, ends = {}, dict[str, int]()
        for index, record in metadata["storage_data"].items():
            info, offsets = record.state, index.state.get("offset")
            if info.get("transform_descriptors"):
                raise RefusedError(f"{self.metadata.url} lists compressed chunks. Save it without stream extensions.")
            start, length = counts([info["offset"], info["length"]])
            path = unpickling.text(info["relative_path"])
            locations[unpickling.text(index.state["fqn"]), offsets and counts(offsets)] = Location(
                path, start, start + length
            )
            ends[path] = max(ends.get(path, 0), start + length)
        if isinstance(nesting := metadata.get("planner_data"), dict):
            plain = {
                k: path
                for k, path in nesting.items()
                if type(path) is tuple and all(type(p) in (str, int) for p in path)
            }
            self.paths = {key: tuple(map(str, path)) for key, path in plain.items() if path}
        chunks = 0
        for name, record in metadata["state_dict_metadata"].items():
            key = unpickling.text(name)
            if record.kind.name == "BytesStorageMetadata":
                self.objects[key] = locations[key, None]
                continue
            properties, shape = record.state["properties"].state, counts(record.state["size"])
            self.shapes[key] = (
                shape,
                DType((properties["dtype"] if isinstance(properties, dict) else properties[0]).name),
            )
            chunks += len(record.state["chunks"])
            require_at_most(chunks, 4 * MOST_TENSORS, "chunks")
            boxes = [(counts(chunk.state["offsets"]), counts(chunk.state["sizes"])) for chunk in record.state["chunks"]]
            if any(o + n > whole for box in boxes for o, n, whole in zip(*box, shape, strict=True) if prod(box[1])):
                raise ValueError(f"a chunk lies outside {key}")
            self._boxes[key] = [(offsets, sizes, locations.get((key, offsets))) for offsets, sizes in boxes]
        return ends

    def _open(self, key: str, dtype: DType, chunks: Sequence[tuple[Shape, Location]]) -> Iterator[Tensor]:
        """Yields a view of each chunk's data.

        Chunks of one shape nearly always begin with the same bytes, and then need not be parsed again.
        """
        kinds = [(sizes, dtype, location.stop - location.start) for sizes, location in chunks]
        for kind, (sizes, location) in zip(kinds, chunks, strict=True):
            if kind not in self._heads:
                view = self._parse_chunk(key, dtype, sizes, location)
                head = self.files[location.path].read(location.start, min(view.offset, location.start + ALIGNMENT))
                self._heads[kind] = head, replace(view, offset=view.offset - location.start)
        heads = [self._heads[kind] for kind in kinds]
        ranges = [(self.files[p.path], p.start, p.start + len(h)) for (_, p), (h, _) in zip(chunks, heads, strict=True)]
        for (sizes, location), (head, view), found in zip(chunks, heads, read_many(ranges), strict=True):
            if found == head and len(head) == view.offset:
                view = replace(view, source=self.files[location.path], offset=location.start + view.offset, origin=key)
            else:
                view = self._parse_chunk(key, dtype, sizes, location)
            yield view.reshape(sizes)

    def _parse_chunk(self, key: str, dtype: DType, sizes: Shape, location: Location) -> View:
        view = torch_save.load(self.files[location.path], "", location.start, location.stop)
        if not isinstance(view, View) or view.dtype is not dtype or view.numel != prod(sizes):
            raise RefusedError(f"{self.files[location.path].url} has another chunk where {METADATA} puts one of {key}.")
        return view.named(key)


def _may_end_at(file: File, end: int) -> bool:
    """Whether the bytes after `end`, where the last listed chunk stops, are harmless.

    They may be streamconv's padding, or chunks whose keys someone took out of the metadata.
    """
    rest = file.read(end, end + DATA_ALIGNMENT)
    return rest.startswith(b"PK\x03\x04") or (len(rest) < DATA_ALIGNMENT and not any(rest))


def _join_boxes(shape: Shape, boxes: list[tuple[Shape, Tensor]], corner: Shape) -> Tensor:
    """Joins boxes into one tensor. Raises ValueError if they overlap or leave a gap.

    It cuts along one axis after another at every edge. Each piece must then lie in exactly one box.
    """
    axis = len(corner)
    if axis == len(shape) and len(boxes) == 1:
        return boxes[0][1]
    if axis == len(shape) or not boxes:
        raise ValueError(f"{'two chunks' if boxes else 'no chunk'} for index {[*corner, *[0] * (len(shape) - axis)]}")
    edges = sorted({0, shape[axis], *(o[axis] + n for o, tensor in boxes for n in (0, tensor.shape[axis]))})
    slabs: list[list[tuple[Shape, Tensor]]] = [[] for _ in pairwise(edges)]
    for offsets, tensor in boxes:
        start = offsets[axis]
        for n in range(bisect_left(edges, start), bisect_left(edges, start + tensor.shape[axis])):
            slabs[n].append((offsets, tensor.narrow(axis, edges[n] - start, edges[n + 1] - start)))
    return concat([_join_boxes(shape, slab, (*corner, edge)) for edge, slab in zip(edges, slabs, strict=False)], axis)
