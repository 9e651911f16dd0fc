"""What engines share. They hand out tasks and nothing more."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Protocol

from streamconv.errors import RefusedError, UnfinishedError
from streamconv.job import Job
from streamconv.plans import Task
from streamconv.storage import File
from streamconv.workers.worker import Done

WORKER_MEMORY, INTERPRETER_MEMORY = 96 << 20, 64 << 20
# Beyond this, threads only wait for the interpreter's lock. Ray has a process for each worker.
MOST_THREADS = 16


class StartOverError(UnfinishedError):
    """The drafts so far cannot be trusted, and the job can start over with new ones."""


class Engine(Protocol):
    name: str

    def prepare(self, sources: Sequence[File], shared: str, rehearsal: bool = False) -> None:
        """Make sure that workers can read `sources` and see the path `shared`."""

    def run(self, tasks: Mapping[int, Task]) -> Generator[tuple[int, Done], None, None]: ...


def inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def ray_address(job: Job) -> str | None:
    address = job.ray or ("auto" if inside_ray_job() else "off")
    if address == "off" and job.ray_resources:
        raise RefusedError("--ray-resources means nothing without Ray. Add --ray ADDRESS, or leave it out.")
    return None if address == "off" else address


def local_workers(job: Job) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return job.workers or min(cores, MOST_THREADS)


def memory_needed(job: Job) -> int:
    """The memory that one process needs, besides its share of the Plan."""
    return INTERPRETER_MEMORY + (job.memory or WORKER_MEMORY * (1 if ray_address(job) else local_workers(job)))


def downloads(sources: Sequence[File]) -> dict[File, File]:
    """Downloads the Hub files among `sources`, and maps each to its copy.

    They go to this machine's cache, where the next job finds them.
    """
    wanted = [file for file in sources if file.url.startswith("hf://")]
    if not wanted:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    from streamconv.storage import hub

    pool = ThreadPoolExecutor(4)
    try:
        return dict(zip(wanted, pool.map(hub.download, wanted), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # stopping must not wait for gigabytes
