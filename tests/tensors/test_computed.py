"""An operation that needs whole rows gives the same bytes however it is cut, within a worker's memory."""

import threading
import tracemalloc
import zlib
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from streamconv.containers import safetensors
from streamconv.errors import FailedError
from streamconv.execution.driver import drive, file_records
from streamconv.execution.thread_engine import ThreadEngine
from streamconv.job import Job
from streamconv.plans import OutputFile, Parts, Plan, cut
from streamconv.storage import local
from streamconv.tensors import BadValuesError, BandOperation, DType, Operation, computed, elementwise
from streamconv.tensors.arithmetic import from_float32, to_float32
from streamconv.workers.devices import STAND_IN
from streamconv.workers.worker import Allowance, Worker
from tests.eager import eager, lazy, raw


@dataclass(frozen=True)
class OverLargest(BandOperation):
    """Each three rows over their largest value."""

    rows_together = 3

    def compute(self, arrays, inputs, rows, dtype):
        groups = to_float32(arrays, *inputs[0]).reshape(len(rows) // 3, -1)
        if not (largest := arrays.xp.amax(groups, 1)[:, None]).all():
            raise BadValuesError("has rows of zeros.")
        return from_float32(arrays, (groups / largest).reshape(len(rows), -1), dtype)


def over_largest(weight):
    groups = weight.reshape(len(weight) // 3, -1)
    return (groups / groups.amax(1, keepdim=True)).reshape(weight.shape)


def ranks_of(path, weight, times=1):
    """A plan that cuts the result by columns for two ranks."""
    save_file({"w": weight}, path)
    result = safetensors.index(local.stat(str(path)))["w"]
    for _ in range(times):
        result = computed(OverLargest(), [result], result.shape, DType.F32)
    return Plan(tuple(OutputFile(f"{n}", safetensors.lay_out({"w": result.part(1, n, 2)}), "ranks") for n in (0, 1)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("task_size", [1 << 17, 1 << 20, 1 << 30])
@pytest.mark.parametrize("times", [1, 2])
def test_any_cut_on_either_library_gives_what_torch_gives(device, task_size, times, tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv(STAND_IN, "cpu")
    weight = torch.rand(999, 1002)
    plan = ranks_of(tmp_path / "source", weight, times)
    tasks, done = cut(plan, Parts(), task_size), {}
    list(drive(ThreadEngine(Job(source="", device=device)), tasks, done, {}))
    expected = over_largest(over_largest(weight)) if times == 2 else over_largest(weight)
    sums = [record.tensors[0].crc32 for record in file_records(plan, tasks, done)]
    assert sums == [zlib.crc32(raw(part)) for part in expected.chunk(2, 1)]
    assert {view.origin for view in plan.stored_views()} == {"w"}


def test_a_large_result_is_made_once_and_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("streamconv.storage.mounts.file_system", lambda path: "nfs4")  # so that tracing sees the reads
    weight = torch.rand(9000, 4096)
    (task,) = cut(ranks_of(tmp_path / "source", weight), Parts(largest=1 << 30), 1 << 30)
    worker = Worker(Allowance(32 << 20, 2), None, {}, threading.Event())
    tracemalloc.start()
    try:
        done = worker.run(task)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20 < weight.nbytes / 4 and weight.nbytes <= done.bytes_read < 1.05 * weight.nbytes


def test_a_kernels_error_names_the_source_tensor():
    with pytest.raises(FailedError, match=r"^w has rows of zeros"):
        eager(computed(OverLargest(), [lazy(torch.zeros(3, 2), "w")], (3, 2), DType.F32))


def test_an_operation_without_a_kernel_is_never_taken_for_a_cast():
    class Unknown(Operation):
        pass

    with pytest.raises(TypeError, match="abstract"):
        elementwise(Unknown(), [lazy(torch.ones(2))], DType.F16)
