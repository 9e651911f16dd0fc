"""Random chains of lazy operations give what eager torch gives, on both array libraries."""

import math
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconv.errors import FailedError
from streamconv.operations.cast import cast
from streamconv.tensors import BandOperation, DType, Literal, computed, concat, cutting, stack, stored, zeros
from streamconv.tensors.arrays import Arrays, TorchArrays
from streamconv.tensors.evaluation import Evaluator
from tests.eager import lazy, raw

FLOATS = [DType.F16, DType.BF16, DType.F32]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = ["narrow", "reshape", "permute", "concat", "cast", "select", "computed"]
libraries = pytest.mark.parametrize("arrays", [Arrays(), TorchArrays(DEVICE)], ids=["numpy", "torch"])


def evaluate(tensor, arrays, tile=1 << 20, budget=1 << 20):
    evaluator = Evaluator.within(arrays, budget)
    with mock.patch.object(cutting, "LONG_RUN", tile // 2):
        return b"".join(data for segment in cutting.segments(tensor) for data in evaluator.stream(segment, tile))


@dataclass(frozen=True)
class UpsideDown(BandOperation):
    height: int

    def inputs_of(self, inputs, rows):
        return [inputs[0].narrow(0, self.height - rows.stop, self.height - rows.start)]

    def compute(self, arrays, inputs, rows, dtype):
        return arrays.xp.flip(inputs[0].bits, (0,))


@st.composite
def shapes_of(draw, numel):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, numel + 1) if numel % n == 0])))
        numel //= shape[-1]
    return (*shape, numel)


@st.composite
def recipes(draw, shape=None, dtype=None, depth=4):
    """A lazy tensor and its eager twin."""
    shape = shape or tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    dtype = dtype or draw(st.sampled_from(FLOATS))
    step = draw(st.sampled_from(STEPS if depth else ["stored"] * 5 + ["0", "stack", "stack", "stack"]))
    axis = draw(st.integers(0, len(shape) - 1))

    def inner(shape, dtype=dtype):
        return draw(recipes(tuple(shape), dtype, depth - 1))

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    if step == "0":
        return zeros(shape, dtype), torch.zeros(shape, dtype=getattr(torch, dtype.value))
    if step == "narrow":
        before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
        tensor, eager = inner(resized(before + shape[axis] + after))
        return tensor.narrow(axis, before, before + shape[axis]), eager.narrow(axis, before, shape[axis])
    if step == "reshape":
        tensor, eager = inner(draw(shapes_of(math.prod(shape))))
        return tensor.reshape(shape), eager.reshape(shape)
    if step == "permute":
        order = tuple(draw(st.permutations(range(len(shape)))))
        tensor, eager = inner([shape[order.index(a)] for a in range(len(shape))])
        return tensor.permute(order), eager.permute(order)
    if step == "concat" and shape[axis] > 1:
        first = draw(st.integers(1, shape[axis] - 1))
        tensors, eagers = zip(inner(resized(first)), inner(resized(shape[axis] - first)), strict=True)
        return concat(tensors, axis), torch.cat(eagers, axis)
    if step == "select":
        index = draw(st.integers(0, 2))
        tensor, eager = inner((3, *shape))
        return tensor.select(index), eager[index]
    if step == "computed":
        tensor, eager = inner(shape)
        with mock.patch("streamconv.tensors.lazy.BAND_ELEMENTS", draw(st.sampled_from([1, 7, 100]))):
            return computed(UpsideDown(shape[0]), [tensor], shape, dtype), eager.flip(0)
    if step == "stack" and len(shape) > 1:
        tensors, eagers = zip(*(stored_twins(draw, shape[1:], dtype) for _ in range(shape[0])), strict=True)
        return stack(tensors), torch.stack(eagers)
    if step == "cast":
        tensor, eager = inner(shape, draw(st.sampled_from(FLOATS)))
        return cast(tensor, dtype), eager.to(getattr(torch, dtype.value))
    return stored_twins(draw, shape, dtype)


def stored_twins(draw, shape, dtype):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    eager = torch.randn(shape, generator=generator).to(getattr(torch, dtype.value))
    misalignment = draw(st.integers(0, 3))
    return stored(Literal(bytes(misalignment) + raw(eager)), misalignment, shape, dtype), eager


@libraries
@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(data=st.data())
@pytest.mark.slow
def test_any_range_of_any_recipe_equals_eager_torch(arrays, data):
    tensor, eager = data.draw(recipes(depth=data.draw(st.integers(1, 6))))
    assert tensor.shape == eager.shape
    tile, budget = data.draw(st.sampled_from([8, 40, 4096])), data.draw(st.sampled_from([16, 4096]))
    assert evaluate(tensor, arrays, tile, budget) == raw(eager)
    start = data.draw(st.integers(0, tensor.numel))
    stop = data.draw(st.integers(start, tensor.numel))
    part = tensor.reshape((tensor.numel,)).narrow(0, start, stop)
    assert evaluate(part, arrays, tile, budget) == raw(eager.flatten()[start:stop])


def awkward_values(dtype):
    if dtype.size == 2:
        return torch.arange(1 << 16).to(torch.int16).view(getattr(torch, dtype.value))
    high = torch.arange(1 << 16)[:, None] << 16
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])  # around both ties
    return (high | low).to(torch.int32).view(torch.float32).flatten().to(getattr(torch, dtype.value))


@libraries
@pytest.mark.parametrize(("old", "new"), [(a, b) for a in [*FLOATS, DType.F64] for b in FLOATS if a is not b], ids=str)
def test_casts_round_as_torch_does_and_give_one_nan(arrays, old, new):
    values = awkward_values(old)
    expected = values.to(getattr(torch, new.value))
    fits = ~(values.isfinite() & expected.isinf())
    nan = {DType.F16: 0x7E00, DType.BF16: 0x7FC0, DType.F32: 0x7FC00000}[new]
    bits = expected.view(torch.int16 if new.size == 2 else torch.int32).masked_fill(values.isnan(), nan)
    assert evaluate(cast(lazy(values[fits]), new), arrays) == raw(bits[fits])


@libraries
@pytest.mark.parametrize(
    ("value", "old", "new"),
    [(65520.0, torch.float32, DType.F16), (-1e5, torch.bfloat16, DType.F16), (3.4e38, torch.float32, DType.BF16),
     (1e39, torch.float64, DType.F32)],
)  # fmt: skip
def test_a_finite_value_that_would_overflow_is_an_error(arrays, value, old, new):
    with pytest.raises(FailedError, match="w holds a value too large"):
        evaluate(cast(lazy(torch.tensor([1.0, value], dtype=old), "w"), new), arrays)


@libraries
def test_scalars_and_empty_tensors_survive_every_operation(arrays):
    scalar = cast(lazy(torch.tensor(1.5)), DType.BF16)
    assert evaluate(scalar.reshape((1, 1)).reshape(()), arrays) == raw(torch.tensor(1.5, dtype=torch.bfloat16))
    empty = cast(lazy(torch.zeros(0, 3)), DType.F16)
    assert evaluate(concat([empty, empty], 1).reshape((0,)), arrays) == b""


def test_a_recipe_does_not_grow_with_the_number_of_heads():
    def views(heads):
        ranks = [stored(Literal(b""), 0, (heads * 3, 8), DType.F16) for _ in range(4)]
        queries = concat(ranks).reshape((heads, 12, 8)).narrow(1, 0, 4).reshape((heads * 4, 8))
        return len(list(queries.views()))

    assert views(8) == views(8000) == 4
