"""The process on a Ray node that runs tasks."""

import os
import socket
import threading
from collections.abc import Sequence

import ray
from msgspec import Struct
from msgspec.structs import replace

from streamconv.errors import SourceChangedError, StreamconvError, UnfinishedError, system_errors
from streamconv.plans import Fill, Task
from streamconv.storage import File, local, mounts
from streamconv.version import __version__
from streamconv.workers.devices import WORKERS_PER_GPU, visible_gpus
from streamconv.workers.worker import Allowance, Done, Worker


class Fitness(Struct, frozen=True):
    """An actor's report on whether its node can do the job.

    `problem` keeps the node from working. `can_share_files`: its view of DST takes writers on several nodes.
    """

    problem: str
    can_share_files: bool


class Actor:
    def introduce(self, home: str | None) -> tuple[str, str, str]:
        """Returns the actor's node, host and version. The signature must not change: any two versions rely on it."""
        if home:  # a private cluster is started with a home of its own, which has no credentials
            os.environ["HOME"] = home
        self.node = ray.get_runtime_context().get_node_id()
        return self.node, socket.gethostname(), __version__

    def prepare(
        self, sources: Sequence[File], shared: str, copies: dict[File, File], memory: int, on_gpu: bool
    ) -> Fitness:
        self.allowance = Allowance.among(WORKERS_PER_GPU if on_gpu else 1, memory)
        self.copies, self.threads = copies, threading.local()
        self.device: str | None = None
        problem = self._visibility_problem(sources, shared) or (self._take_gpu() if on_gpu else "")
        return Fitness(problem, can_share_files=not shared or mounts.takes_writers_on_several_nodes(shared))

    def run(self, task: Task) -> Done | StreamconvError:
        try:
            with system_errors(UnfinishedError):
                if not hasattr(self.threads, "worker"):
                    self.threads.worker = Worker(self.allowance, self.device, self.copies, threading.Event())
                done: Done = self.threads.worker.run(task)
        except StreamconvError as error:
            return error
        name = self.node[:8] + "".join(f"/gpu{gpu}" for gpu in ray.get_gpu_ids())
        return replace(done, by_node={name: task.size if isinstance(task, Fill) else 0})

    def _visibility_problem(self, sources: Sequence[File], shared: str) -> str:
        for file in sources:
            try:
                if "://" not in file.url:
                    local.require_unchanged(file)
            except (SourceChangedError, OSError):
                return f"does not see the same {file.url}"
        return f"does not see {shared}" if shared and not os.path.exists(shared) else ""

    def _take_gpu(self) -> str:
        if not ray.get_gpu_ids():  # such a process still sees every GPU of its node
            return "was assigned no GPU"
        try:
            self.device = visible_gpus()[0]
        except StreamconvError as error:
            return f"has no usable GPU ({error})"
        return ""
