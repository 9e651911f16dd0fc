"""Cutting a tensor into parts whose bytes, one after another, are the tensor's."""

from math import prod

from streamconv.tensors.lazy import Concat, Elementwise, Merged, Tensor, View

# Stored bytes of this length are worth a read and a write of their own.
LONG_RUN = 128 << 10


def stretches(tensor: Tensor) -> list[Tensor]:
    """Cuts at the seams of the recipe. So the queries of a fused QKV are read without the keys between them."""
    if isinstance(tensor, View):
        if tensor.is_contiguous:
            return [tensor]
    elif isinstance(tensor, Elementwise):
        tensor = tensor.within_layout()
    if isinstance(tensor, Merged):
        return stretches(tensor.inner)
    if isinstance(tensor, Concat) and prod(tensor.shape[: tensor.axis]) == 1:
        return [stretch for part in tensor.parts for stretch in stretches(part)]
    if all(map(_has_long_rows, tensor.views())):
        return [stretch for row in range(tensor.shape[0]) for stretch in stretches(tensor.select(row))]
    return [tensor]


def tiles(tensor: Tensor, limit: int) -> list[Tensor]:
    """Cuts a stretch into parts of at most `limit` bytes."""
    size = tensor.nbytes
    if size <= limit:
        return [tensor] if size else []
    count = tensor.shape[0]
    if rows := limit // (size // count):
        return [tensor.narrow(0, start, min(start + rows, count)) for start in range(0, count, rows)]
    return [tile for row in range(count) for stretch in stretches(tensor.select(row)) for tile in tiles(stretch, limit)]


def _has_long_rows(view: View) -> bool:
    if len(view.shape) < 2 or not view.nbytes >= LONG_RUN * view.shape[0] > 0:
        return False
    row = view.select(0)
    return isinstance(row, View) and row.is_contiguous
