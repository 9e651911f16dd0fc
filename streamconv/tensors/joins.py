"""The pieces that a tensor is joined from."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from streamconv.tensors.lazy import Concat, Merged, Tensor


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the outermost parts of the recipe that are no joins."""
    if isinstance(tensor, Concat):
        for part in tensor.parts:
            yield from pieces(part)
    elif isinstance(tensor, Merged):
        yield from pieces(tensor.inner)
    else:
        yield tensor


def with_pieces(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The same joins of changed pieces. `change` keeps each one's shape, and gives all the same dtype."""
    if isinstance(tensor, Concat):
        parts = tuple(with_pieces(part, change) for part in tensor.parts)
        return replace(tensor, parts=parts, dtype=parts[0].dtype)
    if isinstance(tensor, Merged):
        inner = with_pieces(tensor.inner, change)
        return replace(tensor, inner=inner, dtype=inner.dtype)
    return change(tensor)
