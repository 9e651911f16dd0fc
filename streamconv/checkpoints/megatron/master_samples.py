"""Detects a torch_dist file that is from another save, by comparing weights with Adam's fp32 masters.

Each master, rounded, is its weight. Where the two lie in different files, a sample shows whether those are of one save.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from streamconv.errors import some
from streamconv.model.roles import Role
from streamconv.plans import flat_range
from streamconv.storage import File, read_many
from streamconv.tensors import DType, Tensor, View, arithmetic
from streamconv.tensors.arrays import Arrays

MATRICES_OF_A_FILE, SAMPLES_OF_A_FILE = 12, 6
LONGEST, SHORTEST = 2048, 8  # elements in a sample
GOLDEN = 0.6180339887  # the golden ratio: any number of steps of this fraction spread evenly over a range


class Sample(NamedTuple):
    weight: View
    master: View

    @property
    def files(self) -> set[File]:
        return {view.file for view in self if view.file}


class Finding(NamedTuple):
    """The result of comparing samples. `agreeing` are the files whose samples match those in other files."""

    agreeing: set[File]
    problems: list[str]


def compare(weights: Mapping[Role, Tensor], masters: Mapping[Role, Tensor]) -> Finding | None:
    """Compares samples of the weights with their masters, to find files from another save.

    Returns None if these masters prove nothing: they differ from weights of their own file, or from all weights.
    """
    samples = _chosen(weights, masters)
    data = read_many([(view.file, view.offset, view.end) for sample in samples for view in sample if view.file])
    arrays, agree, differ = Arrays(), Counter[File](), Counter[File]()
    any_agrees = False
    for sample, weight, master in zip(samples, data[::2], data[1::2], strict=True):
        dtype = sample.weight.dtype
        bits = np.frombuffer(master, np.int32), np.frombuffer(weight, arrays.bits[dtype.size])
        is_equal = arithmetic.rounds_to(arrays, bits[0], DType.F32, bits[1], dtype)
        any_agrees |= is_equal
        if len(sample.files) > 1:
            (agree if is_equal else differ).update(sample.files)
        elif not is_equal:
            return None
    if not any_agrees:
        return None
    suspects = [file.url for file, count in differ.most_common() if count >= agree[file]]
    problem = (
        f"Weights in {some(suspects)} do not match their fp32 masters in other files, so they are not of one save: a "
        "file is from another iteration. Copy them again. "
        "To convert the weights as they are, give --drop '*optimizer.*'."
    )
    return Finding(agree.keys() - differ.keys(), [problem] if suspects else [])


def _chosen(weights: Mapping[Role, Tensor], masters: Mapping[Role, Tensor]) -> list[Sample]:
    """Chooses a few samples for each file, from different matrices.

    Samples within one file only show that the mapping is right.
    """
    roles_of: dict[File | None, dict[Role, None]] = defaultdict(dict)
    for role, weight in weights.items():
        master = masters.get(role)
        is_float_matrix = weight.dtype.is_float and len(weight.shape) > 1
        if is_float_matrix and master and master.dtype is DType.F32 and master.shape == weight.shape:
            for view in (*weight.views(), *master.views()):
                roles_of[view.file][role] = None
    roles: dict[Role, None] = {}
    for held in map(list, roles_of.values()):
        roles |= dict.fromkeys(held[int(n * GOLDEN % 1 * len(held))] for n in range(MATRICES_OF_A_FILE))
    samples, counts = [], Counter[tuple[File, bool]]()
    for role in roles:
        by_files = {frozenset(sample.files): sample for sample in _spread(weights[role], masters[role])}
        for files, sample in by_files.items():
            kinds = [(file, len(files) > 1) for file in files]
            if any(counts[kind] < SAMPLES_OF_A_FILE for kind in kinds):
                samples.append(sample)
                counts.update(kinds)
    return samples


def _elements(tensor: Tensor, start: int, length: int) -> Tensor:
    """Up to `length` elements from the flat position `start` on, all within one matrix."""
    while len(tensor.shape) > 2:
        index, start = divmod(start, tensor.numel // tensor.shape[0])
        tensor = tensor.select(index)
    return flat_range(tensor, start, min(start + length, tensor.numel))


def _spread(weight: Tensor, master: Tensor) -> Iterator[Sample]:
    """Yields about two samples for each stored chunk, spread over the rows and the columns."""
    count = min(2 * max(len(list(side.views())) for side in (weight, master)), 128)
    rows, width = weight.numel // weight.shape[-1], weight.shape[-1]
    for n in range(count):
        start, length = n * rows // count * width + int(n * GOLDEN % 1 * width), LONGEST
        while length >= SHORTEST:
            parts = [list(_elements(side, start, length).views()) for side in (weight, master)]
            if all(len(views) == 1 and views[0].is_contiguous and views[0].file for views in parts):
                yield Sample(parts[0][0], parts[1][0])
                break
            length //= 4
