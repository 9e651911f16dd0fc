"""The little that evaluation needs of an array library, beyond what numpy and torch spell alike.

Arrays hold raw bits, as signed integers of the element's size: numpy has no bf16 or FP8, and moving bytes needs none.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from streamconv.storage import Buffer
from streamconv.tensors.dtypes import DType

if TYPE_CHECKING:
    from streamconv.tensors.lazy import Shape, View

Array = Any


class Arrays:
    """The array interface, on numpy."""

    xp: Any = np
    device = "cpu"

    def __init__(self) -> None:
        self.bits = {1: self.xp.int8, 2: self.xp.int16, 4: self.xp.int32, 8: self.xp.int64}
        # Once glibc has freed a buffer this large, it reuses smaller ones. Before, it faults each temporary in anew.
        np.empty(16 << 20, np.uint8)
        self.tables: dict[tuple[DType, DType], Array] = {}

    def own_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def empty(self, shape: "Shape", dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=self.bits[dtype.size], device=self.device)

    def convert(self, array: Array, kind: Any) -> Array:
        return self.xp.asarray(array, dtype=kind)

    def upload(self, data: Buffer) -> Array:
        """Host bytes as a flat array."""
        return np.frombuffer(data, np.uint8)

    def download(self, array: Array) -> Buffer:
        return array.reshape(-1).view(np.uint8).data  # type: ignore[no-any-return]

    def strided(self, span: Array, view: "View") -> Array:
        """`view`, laid over the flat bytes from its first element to its last."""
        size = view.dtype.size
        return np.ndarray(view.shape, self.bits[size], span, 0, [stride * size for stride in view.strides])

    def look_up(self, table: Array, codes: Array) -> Array:
        """`table[codes]`, with the codes read as unsigned."""
        return table.take(codes.view(f"u{codes.itemsize}"), mode="wrap")


class TorchArrays(Arrays):
    """The array interface, on any of torch's devices.

    Transfers go through pinned buffers, which torch's host allocator reuses.
    """

    def __init__(self, device: str) -> None:
        import torch

        self.xp, self.device, self.on_gpu = torch, device, device != "cpu"
        self.stream = torch.cuda.Stream(device) if self.on_gpu else None
        super().__init__()

    def own_stream(self) -> AbstractContextManager[Any]:
        """A context in which work goes to this worker's own CUDA stream.

        Two workers share a GPU, each on its stream: while one transfers, the other reads or writes.
        """
        return self.xp.cuda.stream(self.stream) if self.on_gpu else nullcontext()

    def upload(self, data: Buffer) -> Array:
        host = self._pinned(len(data))
        host.numpy()[:] = super().upload(data)
        return host.to(self.device, non_blocking=True)

    def download(self, array: Array) -> Buffer:
        flat = array.reshape(-1).view(self.xp.uint8)
        host = self._pinned(len(flat)).copy_(flat, non_blocking=True)
        if self.stream is not None:
            self.stream.synchronize()
        return super().download(host.numpy())

    def strided(self, span: Array, view: "View") -> Array:
        size = view.dtype.size
        if span.storage_offset() % size or span.data_ptr() % size:
            span = span.clone()
        return span.view(self.bits[size]).as_strided(view.shape, view.strides)

    def look_up(self, table: Array, codes: Array) -> Array:
        return table[codes.to(self.xp.int32)]  # a negative code counts from the end, which is its unsigned value

    def _pinned(self, size: int) -> Array:
        return self.xp.empty(size, dtype=self.xp.uint8, pin_memory=self.on_gpu)
