"""Tasks on threads of this process, which cost nothing to start."""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from itertools import islice

from streamconv.execution.engines import MOST_THREADS, WORKER_MEMORY, downloads, local_workers
from streamconv.job import Job
from streamconv.plans import Fill, Task
from streamconv.storage import File, is_remote, local, ulimits
from streamconv.storage.libc import share_one_heap
from streamconv.workers.devices import WORKERS_PER_GPU, visible_gpus
from streamconv.workers.worker import Allowance, Done, Worker

LEAST_WORKER_MEMORY, LEAST_WORKER_DESCRIPTORS = 16 << 20, 8
THREAD_ADDRESS_SPACE = 64 << 20  # beside a worker's memory: its stack, its tiles and the parts of an upload


class _Waiting:
    """A queue of tasks for threads.

    They go in order, except that a thread skips those for a file that another is writing: it would only wait for the
    file's lock.
    """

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
        address_space = ulimits.spare_address_space()
        if is_far or address_space is not None:
            share_one_heap()
        self.devices: Sequence[str | None] = [None] * local_workers(job) * share
        if job.device == "cuda":
            self.devices = visible_gpus()[: job.workers] * WORKERS_PER_GPU
        if job.memory:
            self.devices = self.devices[: job.memory // LEAST_WORKER_MEMORY]
        memory = job.memory // len(self.devices) if job.memory else WORKER_MEMORY // share
        most = ulimits.spare_descriptors() // LEAST_WORKER_DESCRIPTORS
        if address_space is not None:
            memory = max(min(memory, address_space // 2), LEAST_WORKER_MEMORY)
            most = min(most, address_space // (memory + THREAD_ADDRESS_SPACE))
        self.devices = self.devices[: max(most, 1)]
        self.allowance = Allowance.among(len(self.devices), memory)
        self.copies: dict[File, File] = {}

    def prepare(self, sources: Sequence[File], shared: str, rehearsal: bool = False) -> None:
        self.copies = {} if rehearsal else downloads(sources)

    def run(self, tasks: Mapping[int, Task]) -> Generator[tuple[int, Done], None, None]:
        waiting = _Waiting(tasks)
        results: queue.SimpleQueue[tuple[int, Done] | BaseException] = queue.SimpleQueue()
        stop = threading.Event()

        def work(device: str | None) -> None:
            try:
                worker = Worker(self.allowance, device, self.copies, stop)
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
