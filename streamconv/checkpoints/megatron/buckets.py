"""The distributed optimizer's flat buffers, which hold parameters in the order of their modules and store no names."""

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from streamconv.tensors import Shape, Tensor

PARAMETER_ALIGNMENT = 64
# Sibling modules in the order that Megatron creates them. Transformer Engine registers a linear's fused norm first,
# then its weight, then its bias; a grouped linear goes expert by expert.
MODULES = """
    embedding word_embeddings position_embeddings decoder mtp layers enorm hnorm eh_proj transformer_layer
    mtp_model_layer input_layernorm self_attention linear_proj linear_qkv linear_q_proj linear_q_down_proj
    linear_q_up_proj linear_kv_down_proj linear_kv_up_proj q_layernorm k_layernorm kv_layernorm pre_mlp_layernorm mlp
    router experts local_experts shared_experts gate_weight linear_fc1 linear_fc2 final_layernorm output_layer
    layer_norm_weight layer_norm_bias weight bias
""".split()  # noqa: SIM905


class Parameter(NamedTuple):
    """`is_shared`: an embedding that two stages hold, which has a bucket to itself."""

    chunk: str
    name: str
    shape: Shape
    is_expert: bool
    is_shared: bool


def creation_order(parameter: Parameter) -> list[tuple[int, int]]:
    """A sort key that gives the order of `named_parameters()` within a chunk."""
    order = []
    for part in parameter.name.split("."):
        word, number = re.fullmatch(r"(weight|bias|)(\d+)|.*", part).groups()  # type: ignore[union-attr]
        order.append((int(number) + 1, MODULES.index(word or "layers")) if number else (0, MODULES.index(part)))
    return order


def bucket_sizes(parameters: Sequence[Parameter], limit: int | None) -> list[int]:
    """As Megatron would fill them, for the form that does not record where they end."""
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
    """Raises ValueError unless the parameters, last first, fill the buckets exactly."""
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
