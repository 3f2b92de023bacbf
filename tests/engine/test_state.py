"""State that stays with its task, tried on a ring: each task passes its value to the next."""

import os
import threading

import numpy as np
import pytest
from support import KILL

import slabwise as sw
from slabwise.engine import cluster
from slabwise.engine.passes import Pass
from slabwise.engine.settings import open_session
from slabwise.engine.state import PerTask
from slabwise.readers.opening import open_input

X = np.arange(24.0).reshape(4, 6)
N_STEPS = 9
ANY = Pass(list, list.__add__, whole_slices=True)


def ring(engine, after_step=lambda step: None):
    def send(part, receiver):
        return {receiver: part.copy()}

    def absorb(slabs, part, pieces, weight):
        part *= weight
        part += sum(slab.cells.sum(0) for slab in slabs) + pieces[0]
        return part, part.sum()

    def build(flow, state, weight):
        parts, n = flow.parts(state), len(state.values)
        outboxes = flow.map(send, PerTask(parts), PerTask([(task + 1) % n for task in range(n)]))
        inboxes = flow.exchange(outboxes, [[(task - 1) % n] for task in range(n)])
        results = flow.each(
            absorb, PerTask(parts, changed=True), PerTask(inboxes), flow.input(weight)
        )
        flow.keep(state, flow.pick(results, 0))
        return flow.tree(lambda left, right: left + right, flow.pick(results, 1))

    with open_session(engine) as session:
        source = open_input(X, session).source
        layout = session.plan(source, [ANY], "A ring")
        state, weight = session.state([np.zeros(6) for _ in layout.tasks]), np.zeros(1)
        with session.open(layout) as job:
            for step in range(N_STEPS):
                weight += 1  # in place, which must not reach the record of earlier steps
                total = job.compute(build, state, weight)
                after_step(step)
            return total, np.array(state.fetch())


def assert_right(total, parts):
    sums = X.reshape(len(parts), -1, 6).sum(1)
    expected = np.zeros_like(sums)
    for step in range(N_STEPS):
        expected = (step + 1) * expected + sums + np.roll(expected, 1, 0)
    np.testing.assert_array_equal(parts, expected)
    assert total == expected.sum()


@pytest.mark.parametrize("slices_per_task", [None, 1, 2])
def test_state_lasts_from_graph_to_graph(slices_per_task):
    assert_right(*ring(sw.Engine(threads=2, slices_per_task=slices_per_task)))


def test_state_stays_on_the_workers_until_it_is_fetched(client, monkeypatch):
    gathered, gather = [], cluster.RemoteState._gather
    monkeypatch.setattr(cluster.RemoteState, "_gather", lambda s: gathered.append(1) or gather(s))
    assert_right(*ring(sw.Engine(client, slices_per_task=1)))
    assert len(gathered) == 1


@pytest.mark.parametrize(("at", "delay"), [(5, 0.02), (N_STEPS - 1, 0)])
def test_state_is_rebuilt_after_a_lost_worker(expendable, monkeypatch, at, delay):
    monkeypatch.setattr(cluster, "_MOST_GRAPHS", 4)
    expendable.wait_for_workers(2, timeout=60)
    victim = min(expendable.run(os.getpid).values())

    def kill(step):
        if step == at:
            timer = threading.Timer(delay, os.kill, (victim, KILL))
            timer.start()
            timer.join(0.01)

    assert_right(*ring(sw.Engine(expendable, slices_per_task=1), kill))
    assert victim not in expendable.run(os.getpid).values()
