"""What the verbs return. `--json` prints the same."""

from typing import Any, Literal

from msgspec import Struct

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.execution.driver import source_files
from streamconv.execution.engines import memory_needed
from streamconv.job import Job
from streamconv.model.architecture import Architecture
from streamconv.model.model import Model, elements_by_dtype
from streamconv.operations.cast import uncast
from streamconv.planning.planner import Planned
from streamconv.tensors import Tensor
from streamconv.tensors.joins import pieces

ENTRY_MEMORY = 1500  # what the driver holds for each tensor and each extent of a Plan


class TensorInfo(Struct, frozen=True):
    """A tensor in a report. `sources` are the stored tensors that it is made of."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    sources: tuple[str, ...]

    @staticmethod
    def of(name: str, tensor: Tensor) -> "TensorInfo":
        return TensorInfo(name, str(tensor.dtype), tensor.shape, tuple(tensor.origins()))


class Inspection(Struct, frozen=True, kw_only=True):
    source: str
    format: str
    model_type: str | None
    architecture: Architecture | None
    layout: dict[str, Any]
    iteration: int | None
    parameters: int
    bytes_by_dtype: dict[str, int]
    tensor_count: int
    notes: tuple[str, ...] = ()
    tensors: tuple[TensorInfo, ...] = ()

    @staticmethod
    def of(checkpoint: Checkpoint, model: Model, notes: tuple[str, ...] = (), tensors: bool = False) -> "Inspection":
        counts = elements_by_dtype(uncast(piece) for tensor in model.weights for piece in pieces(tensor))
        model_type = (model.config or {}).get("model_type")
        return Inspection(
            source=checkpoint.url,
            format=model.format,
            model_type=model_type if isinstance(model_type, str) else None,
            architecture=model.architecture,
            layout=model.layout,
            iteration=checkpoint.iteration if model.iteration is None else model.iteration,
            parameters=counts.total(),
            bytes_by_dtype={str(dtype): count * dtype.size for dtype, count in counts.items()},
            tensor_count=model.tensor_count,
            notes=notes,
            tensors=tuple(TensorInfo.of(*named) for named in model.named_tensors()) if tensors else (),
        )


class FileInfo(Struct, frozen=True):
    path: str
    size: int
    tensor_count: int
    tensors: tuple[TensorInfo, ...] = ()


class Summary(Struct, frozen=True, kw_only=True):
    """What a job would write, and what it needs.

    `size` is also the disk space needed. `memory` estimates the driver's peak; `download` is for a hub source.
    """

    source: Inspection
    format: str
    layout: dict[str, Any]
    files: tuple[FileInfo, ...]
    size: int
    memory: int
    download: int
    checks: int
    dropped: dict[str, str]
    left_files: dict[str, str]
    notes: tuple[str, ...]

    @staticmethod
    def of(job: Job, checkpoint: Checkpoint, planned: Planned, tensors: bool = False) -> "Summary":
        plan, files = planned.plan, []
        for file in plan.files:
            named = [extent for extent in file.extents if extent.name]
            infos = tuple(TensorInfo.of(extent.name, extent.tensor) for extent in named) if tensors else ()
            files.append(FileInfo(file.path, file.size, len(named), infos))
        entries = planned.source.tensor_count + sum(len(file.extents) for file in plan.files)
        remote = source_files(plan) if checkpoint.url.startswith("hf://") else ()
        return Summary(
            source=Inspection.of(checkpoint, planned.source),
            format=job.to,
            layout=planned.written.layout,
            files=tuple(files),
            size=plan.size,
            memory=memory_needed(job) + ENTRY_MEMORY * entries,
            download=sum(file.size for file in remote),
            checks=len(plan.checks),
            dropped=planned.dropped,
            left_files=planned.left.reasons,
            notes=planned.notes,
        )


class Result(Struct, frozen=True, kw_only=True):
    """What `convert` and `run` return.

    `output` is DST, or the version's folder within it. `by_node` has the bytes that each Ray node wrote.

    `pruned` has the versions that were deleted. A job that was done already has no `summary`, and `source_changed`
    is false.
    """

    status: Literal["converted", "up-to-date", "rehearsed"]
    output: str
    source_changed: bool
    iteration: int | None
    summary: Summary | None = None
    pruned: tuple[str, ...] = ()
    is_backfill: bool = False
    advice: str = ""
    engine: str = ""
    bytes_written: int = 0
    bytes_resumed: int = 0
    bytes_read: int = 0
    by_node: dict[str, int] = {}
    seconds: float = 0.0
    last_success: float = 0.0


class Verification(Struct, frozen=True, kw_only=True):
    output: str
    ok: bool
    problems: tuple[str, ...]
    files: int
    size: int
    against_source: bool
    largest_logit_difference: float | None = None
    notes: tuple[str, ...] = ()


class Difference(Struct, frozen=True):
    """A tensor that differs between two checkpoints.

    `largest` is None where there are no values to compare, and `detail` says why.
    """

    name: str
    largest: float | None
    detail: str = ""


class Diff(Struct, frozen=True, kw_only=True):
    same: bool
    compared: int
    tensors: tuple[Difference, ...]
    settings: tuple[str, ...]
    notes: tuple[str, ...] = ()
