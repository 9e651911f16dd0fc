"""A check that passes an optimizer's fp32 copy of a weight through, and fails unless it rounds to that weight."""

from collections.abc import Sequence

from streamconv.errors import FailedError
from streamconv.tensors import Array, Arrays, DType, Operation, Tensor, Values, arithmetic, elementwise


def proved_master(master: Tensor, weight: Tensor, problem: str) -> Tensor:
    return elementwise(Master(problem), [weight, master], master.dtype)


class Master(Operation):
    def __init__(self, problem: str) -> None:
        self.problem = problem

    def compute(self, arrays: Arrays, inputs: Sequence[Values], dtype: DType) -> Array:
        weight, master = inputs
        if not arithmetic.rounds_to(arrays, *master, *weight):
            raise FailedError(self.problem)
        return master.bits
