"""Between torch's tensors and lazy ones."""

import torch

from streamconv.tensors import DType, Literal, stored
from streamconv.tensors.arrays import Arrays
from streamconv.tensors.evaluation import Evaluator


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8).numpy().tobytes()


def lazy(tensor, origin=""):
    return stored(Literal(raw(tensor)), 0, tuple(tensor.shape), DType(str(tensor.dtype).removeprefix("torch.")), origin)


def eager(tensor):
    bits = Evaluator.within(Arrays(), 1 << 30).array(tensor)
    return torch.from_numpy(bits.copy()).view(getattr(torch, tensor.dtype.value))


def same_bits(left, right):
    """For two state dicts."""
    return left.keys() == right.keys() and all(
        (t.dtype, t.shape, raw(t)) == (right[name].dtype, right[name].shape, raw(right[name]))
        for name, t in left.items()
    )
