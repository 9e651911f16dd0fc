"""Rows of normally distributed fp32. Each has its own seed, so it is the same however many come before it."""

from collections.abc import Sequence

from streamconv.tensors import Array, Arrays, BandOperation, DType, Tensor, Values, computed


def noise(rows: range, width: int, seed: int, std: float) -> Tensor:
    return computed(Noise(rows.start, width, seed, std), [], (len(rows), width), DType.F32)


class Noise(BandOperation):
    def __init__(self, first_row: int, width: int, seed: int, std: float) -> None:
        self.first_row, self.width, self.seed, self.std = first_row, width, seed, std

    def compute(self, arrays: Arrays, inputs: Sequence[Values], rows: range, dtype: DType) -> Array:
        from numpy.random import RandomState  # unlike Generator, its stream is frozen across numpy releases

        states = (RandomState([self.seed, self.first_row + row]) for row in rows)
        data = b"".join(state.normal(0, self.std, self.width).astype("<f4").data for state in states)
        return arrays.upload(data).view(arrays.xp.int32).reshape(len(rows), self.width)
