"""The distributed optimizer's flat buffers, which hold parameters in the order of their modules and store no names."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from streamconv.tensors import Shape, Tensor

PARAMETER_ALIGNMENT = 64


class Parameter(NamedTuple):
    """A parameter that a rank trains. `order` sorts those of a virtual stage as `named_parameters()` gives them.

    `is_shared`: an embedding that two stages hold, which has a bucket to itself.
    """

    model: str
    name: str
    shape: Shape
    order: tuple[int, ...]
    is_expert: bool
    is_shared: bool
    is_fp32: bool


def bucket_sizes(parameters: Sequence[Parameter], limit: int | None) -> list[int]:
    """The size of each bucket as Megatron would fill it, for the form that does not record where buckets end."""
    sizes = [0]
    for parameter in reversed(parameters):
        sizes[-1] = _aligned(sizes[-1])
        if parameter.is_shared and sizes[-1]:
            sizes.append(0)
        sizes[-1] += prod(parameter.shape)
        if parameter.is_shared or (limit and sizes[-1] >= limit):
            sizes.append(0)
    return [size for size in sizes if size]


def unpack(parameters: Sequence[Parameter], buckets: Sequence[Tensor]) -> Iterator[tuple[Parameter, Tensor]]:
    """Yields each parameter with its slice of the buckets.

    Raises ValueError unless the parameters, last first, fill the buckets exactly.
    """
    waiting = list(parameters)
    for bucket in buckets:
        end = 0
        while waiting and _aligned(end) < bucket.numel:
            parameter, start = waiting.pop(), _aligned(end)
            end = start + prod(parameter.shape)
            if end > bucket.numel:
                raise ValueError(f"{parameter.name} does not fit in its bucket")
            yield parameter, bucket.reshape((bucket.numel,)).narrow(0, start, end).reshape(parameter.shape)
        if bucket.numel not in (end, _aligned(end)):
            raise ValueError("a bucket's size is not that of its parameters")
    if waiting:
        raise ValueError(f"no bucket holds {waiting[-1].name}")


def _aligned(position: int) -> int:
    return position + -position % PARAMETER_ALIGNMENT
