"""Engines hand out tasks and nothing more."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Protocol

from streamconv.errors import RefusedError
from streamconv.execution.devices import WORKERS_PER_GPU, visible_gpus
from streamconv.execution.worker import Done, Worker
from streamconv.job import Job
from streamconv.plans import Fill, Task
from streamconv.storage import File, is_remote, local
from streamconv.storage.libc import share_one_heap

WORKER_MEMORY, LEAST_WORKER_MEMORY = 96 << 20, 16 << 20
INTERPRETER_MEMORY = 64 << 20
# Beyond this, threads only wait for the interpreter's lock. Ray has a process for each worker.
MOST_THREADS = 16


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
    """For one process, besides its share of the Plan."""
    return INTERPRETER_MEMORY + (job.memory or WORKER_MEMORY * (1 if ray_address(job) else local_workers(job)))


@contextmanager
def open_engine(job: Job) -> Iterator[Engine]:
    if address := ray_address(job):
        from streamconv.execution.ray_session import connected

        with connected(address, job):
            from streamconv.execution.ray_engine import RayEngine

            engine = RayEngine(job, is_private=address == "local")
            try:
                yield engine
            finally:
                engine.close()
    else:
        yield ThreadEngine(job)


def downloads(sources: Sequence[File]) -> dict[File, File]:
    """Hub files go to this machine's cache, where the next job finds them."""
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


class _Waiting:
    """Tasks in order, except that a thread passes over those for a file that another is writing: it would only wait
    for the file's lock."""

    def __init__(self, tasks: Mapping[int, Task]) -> None:
        self.queue = deque(tasks.items())
        self.writing: dict[int, str] = {}
        self.lock = threading.Lock()

    def take(self) -> tuple[int, Task] | None:
        with self.lock:
            self.writing.pop(threading.get_ident(), None)
            if not self.queue:
                return None
            near = enumerate(islice(self.queue, 2 * MOST_THREADS))
            position = next((n for n, (_, task) in near if _file_of(task) not in self.writing.values()), 0)
            number, task = self.queue[position]
            del self.queue[position]
            if file := _file_of(task):
                self.writing[threading.get_ident()] = file
            return number, task


def _file_of(task: Task) -> str:
    return task.windows[0].draft if isinstance(task, Fill) else ""


class ThreadEngine:
    name = "threads"

    def __init__(self, job: Job) -> None:
        # While one thread waits for a server, another has the core. The two share one worker's memory.
        places = [place for place in (job.source, job.destination) if not place.startswith("hf://")]
        is_far = any(is_remote(place if "://" in place else f"{local.absolute(place)}/") for place in places if place)
        share = 2 if is_far and not job.workers and job.device != "cuda" else 1
        if is_far:
            share_one_heap()
        self.devices: Sequence[str | None] = [None] * local_workers(job) * share
        if job.device == "cuda":
            self.devices = visible_gpus()[: job.workers] * WORKERS_PER_GPU
        if job.memory:
            self.devices = self.devices[: job.memory // LEAST_WORKER_MEMORY]
        self.memory = job.memory // len(self.devices) if job.memory else WORKER_MEMORY // share
        self.copies: dict[File, File] = {}

    def prepare(self, sources: Sequence[File], shared: str, rehearsal: bool = False) -> None:
        self.copies = {} if rehearsal else downloads(sources)

    def run(self, tasks: Mapping[int, Task]) -> Generator[tuple[int, Done], None, None]:
        waiting = _Waiting(tasks)
        results: queue.SimpleQueue[tuple[int, Done] | BaseException] = queue.SimpleQueue()
        stop = threading.Event()

        def work(device: str | None) -> None:
            try:
                worker = Worker(self.memory, device, self.copies, stop)
                for number, task in iter(waiting.take, None):
                    results.put((number, worker.run(task)))
            except BaseException as error:
                results.put(error)

        threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in self.devices[: len(tasks)]]
        try:
            for thread in threads:
                thread.start()
            for _ in tasks:
                if isinstance(result := results.get(), BaseException):
                    raise result
                yield result
        finally:
            stop.set()
            deadline = time.monotonic() + 1  # a thread may be held up in fsync, and stopping must not wait for that
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))
