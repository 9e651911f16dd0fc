"""Dealing tasks to nodes that may not share a file."""

import random
from collections import Counter, defaultdict

import pytest

from streamconv.execution.backlog import Backlog, Owners
from streamconv.plans import Fill, Window
from streamconv.workers.worker import Done


def fills(groups, siblings, rounds):
    def window(group, sibling, n):
        return Window(f"{group}.{sibling}", 100 * n, 100 * n + 100, (), draft=f"{group}.{sibling}")

    turns = [(group, n) for n in range(rounds) for group in range(groups)]
    return dict(enumerate(Fill(tuple(window(group, s, n) for s in range(siblings))) for group, n in turns))


@pytest.mark.parametrize("seed", range(40))
def test_each_file_has_one_node_and_every_node_that_can_has_files(seed):
    rng = random.Random(seed)
    groups, siblings = rng.randint(1, 6), rng.randint(1, 8)
    workers = Counter({f"node{n}": rng.randint(1, 4) for n in range(rng.randint(1, 5))})
    tasks, owners, writers = fills(groups, siblings, rng.randint(2, 9)), Owners(), defaultdict(set)
    late = {number: tasks.pop(number) for number in list(tasks)[-groups:]}
    for batch in tasks, late:
        backlog, results = Backlog(batch, owners, workers), {}
        while len(results) < len(batch):
            taken = [(node, share) for node in workers if (share := backlog.take(node, workers))]
            assert taken
            for node, share in rng.sample(taken, len(taken)):
                windows = share.task.windows
                for window in windows:
                    writers[window.path].add(node)
                done = Done([[w.path, w.start] for w in windows], [[] for _ in windows], by_node={node: 1})
                if rng.random() < 0.1:
                    backlog.give_back([share])
                elif finished := backlog.finish(share, done):
                    results[finished[0]] = finished[1].crcs
        assert results == {number: [[w.path, w.start] for w in task.windows] for number, task in batch.items()}
    assert all(len(nodes) == 1 for nodes in writers.values())
    assert len(set().union(*writers.values())) == min(len(workers), groups * siblings)
