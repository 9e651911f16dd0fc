"""Lazy tensors and their evaluation."""

from streamconv.tensors.arrays import Array, Arrays
from streamconv.tensors.dtypes import DType
from streamconv.tensors.lazy import (
    Elementwise,
    Shape,
    Tensor,
    View,
    computed,
    concat,
    elementwise,
    interned,
    literal,
    stored,
    whole_file,
    zeros,
)
from streamconv.tensors.operation import BadValuesError, BandOperation, Operation, Values
from streamconv.tensors.sources import Literal
from streamconv.tensors.stacks import stack

__all__ = [
    "Array",
    "Arrays",
    "BadValuesError",
    "BandOperation",
    "DType",
    "Elementwise",
    "Literal",
    "Operation",
    "Shape",
    "Tensor",
    "Values",
    "View",
    "computed",
    "concat",
    "elementwise",
    "interned",
    "literal",
    "stack",
    "stored",
    "whole_file",
    "zeros",
]
