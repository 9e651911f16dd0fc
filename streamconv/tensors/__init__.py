"""Lazy tensors and their evaluation. Only evaluation imports an array library."""

from streamconv.tensors.dtypes import DType
from streamconv.tensors.lazy import (
    Cast,
    Concat,
    Elementwise,
    Finite,
    Master,
    Merged,
    Scaled,
    Shape,
    Tensor,
    View,
    concat,
    interned,
    literal,
    stored,
    whole_file,
    zeros,
)
from streamconv.tensors.sources import Literal, Source

__all__ = [
    "Cast",
    "Concat",
    "DType",
    "Elementwise",
    "Finite",
    "Literal",
    "Master",
    "Merged",
    "Scaled",
    "Shape",
    "Source",
    "Tensor",
    "View",
    "concat",
    "interned",
    "literal",
    "stored",
    "whole_file",
    "zeros",
]
