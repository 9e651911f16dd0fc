"""Cutting a tensor into parts whose bytes, one after another, are the tensor's."""

from math import prod

from streamconv.tensors.lazy import Concat, Elementwise, Merged, Tensor, View

# Stored bytes of this length are worth a read and a write of their own.
LONG_RUN = 128 << 10


def segments(tensor: Tensor) -> list[Tensor]:
    """Cuts a tensor into segments, where its recipe joins parts.

    So the queries of a fused QKV are read without the keys between them.
    """
    if isinstance(tensor, View):
        if tensor.is_contiguous:
            return [tensor]
    elif isinstance(tensor, Elementwise):
        tensor = tensor.within_layout()
    else:
        tensor = tensor.unstacked()
    if isinstance(tensor, Merged):
        return segments(tensor.inner)
    if isinstance(tensor, Concat) and prod(tensor.shape[: tensor.axis]) == 1:
        return [segment for part in tensor.parts for segment in segments(part)]
    if all(map(_has_long_rows, tensor.views())):
        return [segment for row in range(tensor.shape[0]) for segment in segments(tensor.select(row))]
    return [tensor]


def tiles(tensor: Tensor, limit: int) -> list[Tensor]:
    """Cuts a segment into parts of at most `limit` bytes."""
    size = tensor.nbytes
    if size <= limit:
        return [tensor] if size else []
    count = tensor.shape[0]
    if rows := limit // (size // count):
        return [tensor.narrow(0, start, min(start + rows, count)) for start in range(0, count, rows)]
    return [tile for row in range(count) for segment in segments(tensor.select(row)) for tile in tiles(segment, limit)]


def _has_long_rows(view: View) -> bool:
    if len(view.shape) < 2 or view.shape[0] == 0 or view.nbytes < LONG_RUN * view.shape[0]:
        return False
    row = view.select(0)
    return isinstance(row, View) and row.is_contiguous
