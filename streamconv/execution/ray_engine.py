"""Tasks on Ray actors: one for each GPU or core, fed as it finishes, and replaced when it dies or times out."""

import logging
import os
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from streamconv.errors import RefusedError, StreamconvError, UnfinishedError
from streamconv.execution.backlog import Backlog, Owners, Share
from streamconv.execution.engines import WORKER_MEMORY, StartOverError, downloads
from streamconv.execution.ray_actor import Actor
from streamconv.job import Job
from streamconv.plans import Task
from streamconv.storage import File
from streamconv.version import __version__
from streamconv.workers.devices import WORKERS_PER_GPU
from streamconv.workers.worker import Done

log = logging.getLogger("streamconv")

TASKS_IN_FLIGHT = 2  # for each actor, so that it never waits for the driver
MOST_ATTEMPTS = 5
START_TOGETHER_SECONDS = 30
AUTOSCALER_SECONDS = 600
OWNER_SECONDS = 15  # for a new actor to start on a node that has files of its own
POLL_SECONDS = 0.25


class Member:
    """The driver's record of an actor, which is introduced, then prepared, then ready. `calls` are unanswered."""

    def __init__(self, actor: Any, introduction: Any) -> None:
        self.actor = actor
        self.calls: dict[Any, Share | None] = {introduction: None}
        self.node = self.host = ""
        self.ready = self.can_share_files = False
        self.heard = time.monotonic()


class RayEngine:
    name = "ray"

    def __init__(self, job: Job, is_private: bool) -> None:
        self.job, self.is_private = job, is_private
        self.on_gpu = job.device == "cuda"
        self.needs = {"GPU" if self.on_gpu else "CPU": 1.0} | (job.ray_resources or {})
        self.members: list[Member] = []
        self.unfit: dict[str, str] = {}
        self.owners: Owners | None = None
        self.backlog = Backlog({}, None, Counter())
        self.attempts: Counter[Share | None] = Counter()
        self.failed_starts = 0
        self.counted = 0.0

    def prepare(self, sources: Sequence[File], shared: str, rehearsal: bool = False) -> None:
        """Starts the actors, and waits until they are ready to work.

        On a cluster, workers read hub files by range: a download would land on the driver's node alone.
        """
        copies = downloads(sources) if self.is_private and not rehearsal else {}
        memory = self.job.memory // (WORKERS_PER_GPU if self.on_gpu else 1) if self.job.memory else WORKER_MEMORY
        self.briefing = ray.put(list(sources)), shared, copies, memory, self.on_gpu
        self.owners, self.backlog = None, Backlog({}, None, Counter())
        for member in self.members:
            if member.node:
                self._send_prepare(member)
        began = time.monotonic()
        while True:
            self._poll(may_refuse=True)
            ready, waited = sum(member.ready for member in self.members), time.monotonic() - began
            if ready and (ready >= min(len(self.members), self._capacity()) or waited > START_TOGETHER_SECONDS):
                if not self.is_private and not all(member.can_share_files for member in self.members if member.ready):
                    self.owners = Owners()
                return
            if waited > AUTOSCALER_SECONDS:
                raise RefusedError(
                    f"No Ray worker with {self.needs} started in {AUTOSCALER_SECONDS} s. Check `ray status`."
                )

    def run(self, tasks: Mapping[int, Task]) -> Generator[tuple[int, Done], None, None]:
        self.backlog, remaining = Backlog(tasks, self.owners, self._workers()), len(tasks)
        alive, last_seen = time.monotonic(), dict[str, float]()
        while remaining:
            now = time.monotonic()
            self._feed()
            if any(member.ready for member in self.members):
                alive = now
            elif now - alive > AUTOSCALER_SECONDS:
                raise UnfinishedError("Every Ray worker is gone. Run the job again on a live cluster: it resumes.")
            last_seen |= {member.node: now for member in self.members}
            for node in self.backlog.awaited_nodes():
                if now - last_seen.setdefault(node, now) > OWNER_SECONDS:  # it may still wake up and write to its files
                    raise StartOverError(f"Node {node[:8]} is lost, and no other may write to the files that it began.")
            for result in self._poll(may_refuse=False):
                remaining -= 1
                yield result

    def close(self) -> None:
        for member in self.members:
            ray.kill(member.actor)

    def _workers(self) -> Counter[str]:
        return Counter(member.node for member in self.members if member.ready)

    def _feed(self) -> None:
        workers = self._workers()
        for depth in range(TASKS_IN_FLIGHT):
            for member in self.members:
                if member.ready and len(member.calls) == depth and (share := self.backlog.take(member.node, workers)):
                    if depth == 0:  # it was idle, so its timeout starts now
                        member.heard = time.monotonic()
                    member.calls[member.actor.run.remote(share.task)] = share

    def _capacity(self) -> int:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self.unfit]
        return sum(int(min(has.get(name, 0) / need for name, need in self.needs.items())) for has in nodes)

    def _grow(self, may_refuse: bool) -> None:
        """Starts actors until there are as many as --workers asks for, or as the cluster has room for.

        An actor that has no room stays pending, which is how the autoscaler is asked for a node.
        """
        capacity = self._capacity()
        if not capacity and may_refuse and (self.is_private or not self.job.workers):
            no_node = (
                f"No Ray node has {self.needs}. Give --workers N to ask the autoscaler, or change --ray-resources."
            )
            fix = "Mount the same storage at the same path, and install the same streamconv, on the nodes that work."
            raise RefusedError(*([*self.unfit.values(), fix] if self.unfit else [no_node]))
        custom = {name: need for name, need in self.needs.items() if name not in ("CPU", "GPU")}
        given_up = max(self.failed_starts - MOST_ATTEMPTS, 0)  # places on a node where actors do not start
        for _ in range((self.job.workers or capacity) - given_up - len(self.members)):
            actor = _REMOTE.options(
                num_cpus=self.needs.get("CPU", 0),
                num_gpus=self.needs.get("GPU", 0),
                resources=custom,
                max_concurrency=WORKERS_PER_GPU if self.on_gpu else 1,
                scheduling_strategy="SPREAD",
                label_selector={"ray.io/node-id": f"!in({','.join(self.unfit)})"} if self.unfit else None,
            ).remote()
            self.members.append(
                Member(actor, actor.introduce.remote(os.environ.get("HOME") if self.is_private else None))
            )

    def _poll(self, may_refuse: bool) -> list[tuple[int, Done]]:
        now = time.monotonic()
        if now - self.counted > POLL_SECONDS:
            self.counted = now
            for member in list(self.members):
                attempts = max((self.attempts[share] for share in member.calls.values()), default=0)
                allowed_silence = self.job.task_timeout * 2 ** min(attempts, MOST_ATTEMPTS)
                if member.node and member.calls and now - member.heard > allowed_silence:
                    self._drop_failed(member, f"was silent for {allowed_silence:g} s")
            self._grow(may_refuse)
        callers = {call: member for member in self.members for call in member.calls}
        if not callers:
            time.sleep(POLL_SECONDS)
            return []
        ray.wait(list(callers), timeout=POLL_SECONDS)
        answered, _ = ray.wait(list(callers), num_returns=len(callers), timeout=0)
        results = [self._handle_answer(callers[call], call) for call in answered if callers[call] in self.members]
        return [result for result in results if result]

    def _handle_answer(self, member: Member, call: Any) -> tuple[int, Done] | None:
        try:
            answer = ray.get(call)
        except RayError as error:
            self._drop_failed(member, f"failed ({str(error).strip().splitlines()[-1]})")
            return None
        share = member.calls.pop(call)
        member.heard = time.monotonic()
        if isinstance(answer, StreamconvError):
            raise answer
        if share is not None:
            return self.backlog.finish(share, answer)
        if not member.node:
            member.node, member.host, version = answer
            if version == __version__:
                self._send_prepare(member)
            else:
                self._exclude(member, f"runs streamconv {version}, and the driver {__version__}")
        elif answer.problem:
            self._exclude(member, answer.problem)
        elif self.backlog.is_writing_shared_files and not answer.can_share_files and not self.is_private:
            self._exclude(member, "sees DST on a file system that may not take writers on several nodes")
        else:
            member.ready, member.can_share_files = True, answer.can_share_files
        return None

    def _send_prepare(self, member: Member) -> None:
        member.ready, member.heard = False, time.monotonic()
        member.calls = {member.actor.prepare.remote(*self.briefing): None}

    def _exclude(self, member: Member, problem: str) -> None:
        if member.node not in self.unfit:
            self.unfit[member.node] = f"Node {member.host} ({member.node[:8]}) {problem}."
            log.warning("%s It gets no work.", self.unfit[member.node])
        for other in [other for other in self.members if other is member or not other.node]:
            self._kill(other)  # those still pending might be placed on that node

    def _drop_failed(self, member: Member, cause: str) -> None:
        """Drops a failed actor and requeues its tasks.

        If it wakes up, it writes the same bytes or finds its drafts gone.
        """
        self._kill(member)
        shares = [share for share in member.calls.values() if share is not None]
        self.backlog.give_back(shares)
        if not member.node:
            self.failed_starts += 1
        self.attempts.update(list(member.calls.values()) or [None])
        log.warning("A Ray worker on %s %s. Its work goes to another.", member.host or "an unknown node", cause)
        if any(self.attempts[share] >= MOST_ATTEMPTS for share in shares):
            raise UnfinishedError(f"A task was lost {MOST_ATTEMPTS} times; its last worker {cause}. Run the job again.")
        if self.attempts[None] >= MOST_ATTEMPTS and not self.members:
            raise UnfinishedError(f"Ray workers do not start: the last {cause}. Is streamconv installed on every node?")

    def _kill(self, member: Member) -> None:
        self.members.remove(member)
        ray.kill(member.actor)


_REMOTE = ray.remote(Actor)
