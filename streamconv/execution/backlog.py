"""The tasks that wait for a Ray node. Where a file must have one writing node, this decides which."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from math import ceil

from msgspec import Struct

from streamconv.plans import Fill, Task
from streamconv.storage.volumes import Receipt
from streamconv.workers.worker import Done

Bundle = tuple[str, ...]  # drafts that one node writes together
ANY_NODE: Bundle = ()


class Share(Struct, eq=False):
    """Task `number`, or those of its windows, at `positions`, that belong to one bundle."""

    number: int
    task: Task
    bundle: Bundle = ANY_NODE
    positions: Sequence[int] = ()


class Owners:
    """Which node writes which drafts. A node claims a bundle when it runs short of work, and keeps it for good."""

    def __init__(self) -> None:
        self.bundle_of: dict[str, Bundle] = {}
        self.sizes: Counter[Bundle] = Counter()
        self.nodes: dict[Bundle, str] = {}

    def bundle_up(self, fills: Sequence[Fill], nodes: int) -> None:
        """Groups drafts into bundles.

        Siblings share their source rows, so they stay together unless that would leave a node without work.
        """
        sizes: Counter[str] = Counter()
        for fill in fills:
            sizes.update({window.draft: window.stop - window.start for window in fill.windows})
        total = sizes.total() or 1
        for fill in fills:
            siblings = [window.draft for window in fill.windows if window.draft not in self.bundle_of]
            count = min(max(ceil(nodes * sum(sizes[draft] for draft in siblings) / total - 0.01), 1), len(siblings))
            for n in range(count):
                bundle = tuple(siblings[n * len(siblings) // count : (n + 1) * len(siblings) // count])
                self.bundle_of |= dict.fromkeys(bundle, bundle)
                self.sizes[bundle] = sum(sizes[draft] for draft in bundle)

    def choose(self, node: str, waiting: Sequence[Bundle], workers: Counter[str]) -> Bundle | None:
        """The first of the node's own bundles, or the largest that is free.

        Writers of one file wait for each other, so a node has a bundle for each worker, within its share of the bytes.
        """
        own = [bundle for bundle in waiting if self.nodes.get(bundle) == node]
        free = max((bundle for bundle in waiting if bundle not in self.nodes), key=self.sizes.__getitem__, default=None)
        if free and len(own) < workers[node]:
            claimed = sum(self.sizes[bundle] for bundle, owner in self.nodes.items() if owner == node)
            if not own or claimed + self.sizes[free] <= self.sizes.total() * workers[node] / workers.total():
                self.nodes[free] = node
                return free
        return own[0] if own else None


class Backlog:
    """The queue of tasks that wait for a node, and the answers to their shares.

    Without `owners`, any node takes any task. `workers` counts those of each node.
    """

    def __init__(self, tasks: Mapping[int, Task], owners: Owners | None, workers: Counter[str]) -> None:
        self.owners = owners
        self.waiting: dict[Bundle, deque[Share]] = defaultdict(deque)
        self.unanswered: Counter[int] = Counter()
        self.answers: dict[int, list[tuple[Share, Done]]] = defaultdict(list)
        writes = {number: task for number, task in tasks.items() if isinstance(task, Fill) and task.windows[0].draft}
        self.is_writing_shared_files = bool(writes) and not owners
        if owners:
            owners.bundle_up(list(writes.values()), len(workers))
        for number, task in tasks.items():
            for share in (
                _split(number, writes[number], owners) if owners and number in writes else [Share(number, task)]
            ):
                self.waiting[share.bundle].append(share)
                self.unanswered[number] += 1

    def take(self, node: str, workers: Counter[str]) -> Share | None:
        bundle = ANY_NODE if ANY_NODE in self.waiting else None
        if bundle is None and self.owners:
            bundle = self.owners.choose(node, list(self.waiting), workers)
        if bundle is None:
            return None
        shares = self.waiting.pop(bundle)
        share = shares.popleft()
        if shares:
            self.waiting[bundle] = shares  # now last, so that a node's bundles take turns
        return share

    def give_back(self, shares: Iterable[Share]) -> None:
        for share in shares:
            self.waiting[share.bundle].appendleft(share)

    def awaited_nodes(self) -> set[str]:
        """The nodes that have waiting work which no other node may take."""
        owners = self.owners.nodes if self.owners else {}
        return {owners[bundle] for bundle in self.waiting if bundle in owners}

    def finish(self, share: Share, done: Done) -> tuple[int, Done] | None:
        """The task's number and result, once all its shares are in."""
        if share.bundle == ANY_NODE:
            return share.number, done
        self.answers[share.number].append((share, done))
        self.unanswered[share.number] -= 1
        return None if self.unanswered[share.number] else (share.number, _joined(self.answers.pop(share.number)))


def _split(number: int, fill: Fill, owners: Owners) -> list[Share]:
    positions = defaultdict(list)
    for position, window in enumerate(fill.windows):
        positions[owners.bundle_of[window.draft]].append(position)
    return [
        Share(number, Fill(tuple(fill.windows[n] for n in own_positions)), bundle, own_positions)
        for bundle, own_positions in positions.items()
    ]


def _joined(answers: list[tuple[Share, Done]]) -> Done:
    windows: dict[int, tuple[list[int], list[Receipt]]] = {}
    by_node: Counter[str] = Counter()
    for share, done in answers:
        windows |= dict(zip(share.positions, zip(done.crcs, done.receipts, strict=True), strict=True))
        by_node.update(done.by_node)
    in_order = [windows[position] for position in sorted(windows)]
    return Done(
        crcs=[crcs for crcs, _ in in_order],
        receipts=[receipts for _, receipts in in_order],
        bytes_read=sum(done.bytes_read for _, done in answers),
        by_node=dict(by_node),
    )
