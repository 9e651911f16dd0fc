"""The process on a Ray node that runs tasks."""

import os
import socket
import threading
from collections.abc import Sequence

import ray

from streamconv.errors import SourceChangedError, StreamconvError
from streamconv.plans import Task
from streamconv.storage import File, local
from streamconv.version import __version__
from streamconv.workers.devices import visible_gpus
from streamconv.workers.worker import Done, Worker


class Actor:
    def introduce(self, home: str | None) -> tuple[str, str, str]:
        """Its node, its host and its version. This signature must stay, so that any two versions can tell."""
        if home:  # a private cluster is started with a home of its own, which has no credentials
            os.environ["HOME"] = home
        self.node = ray.get_runtime_context().get_node_id()
        return self.node, socket.gethostname(), __version__

    def prepare(
        self, sources: Sequence[File], shared: str, copies: dict[File, File], memory: int, on_gpu: bool
    ) -> str | None:
        """What keeps this node from working, if anything."""
        self.memory, self.copies, self.threads = memory, copies, threading.local()
        self.device = None
        for file in sources:
            try:
                if "://" not in file.url:
                    local.require_unchanged(file)
            except (SourceChangedError, OSError):
                return f"does not see the same {file.url}"
        if shared and not os.path.exists(shared):
            return f"does not see {shared}"
        if on_gpu:
            if not ray.get_gpu_ids():  # such a process still sees every GPU of its node
                return "was assigned no GPU"
            try:
                self.device = visible_gpus()[0]
            except StreamconvError as error:
                return f"has no usable GPU ({error})"
        return None

    def run(self, task: Task) -> Done | StreamconvError:
        if not hasattr(self.threads, "worker"):
            name = self.node[:8] + "".join(f"/gpu{gpu}" for gpu in ray.get_gpu_ids())
            self.threads.worker = Worker(self.memory, self.device, self.copies, threading.Event(), name)
        try:
            return self.threads.worker.run(task)  # type: ignore[no-any-return]
        except StreamconvError as error:
            return error
