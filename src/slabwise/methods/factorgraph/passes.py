"""Rounds over all parts, each as one graph: the parts' rounds, their exchange, and a tree sum."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow
from slabwise.engine.passes import Memory
from slabwise.engine.planner import Layout
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.state import PerTask
from slabwise.methods.factorgraph.parts import Census, Network, Part, cut_into_parts, take_census
from slabwise.methods.factorgraph.rounds import CLAMPED, Round, Sums, Weights
from slabwise.methods.plan import Plan, make_plan
from slabwise.store.location import Folder
from slabwise.store.parts import PartSource

_OBJECT_BYTES = 300  # of an array's header and its place in a dict
_SPARE_BYTES = 16 << 20

Letters = dict[tuple[int, int], np.ndarray]
"""Messages across the cut, by the sending and the receiving part."""


class Request(NamedTuple):
    """What every task is told. Sums are rounded to ``units``, so that they add up exactly.

    The result is then the same to the bit, however the parts are shared among tasks.
    """

    weights: Weights
    fields: np.ndarray
    units: tuple[Any, ...]
    task_of: np.ndarray


class Outcome(NamedTuple):
    sums: Sums
    change: float
    """The farthest that any message was from its update."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, and the memory that the caller holds for it during a job."""

    n_nodes: int
    n_features: int
    n_types: int
    n_classes: int
    n_phases: int
    caller_bytes: int = 0


class _Way:
    whole_slices, min_slices, seconds_per_cell = True, 1, 1e-9

    def __init__(self, census: Census, shape: Shape) -> None:
        self._census, self._shape = census, shape

    def memory(self, size: SlabSize) -> Memory:
        census, shape, k = self._census, self._shape, self._shape.n_classes
        model = 8 * k * (shape.n_features + 4 * k * shape.n_types)
        cells = int((census.nodes + (census.inner + census.cut) // 16).max())
        messages = 4 * k * shape.n_phases * int(census.inner.sum() + 2 * census.cut.sum())
        return Memory(
            shared=shape.caller_bytes + model + (12 * k + 24) * int(census.nodes.sum()),
            partial=model,
            scratch=48 * k * cells + 3 * model,
            state=messages + 4 * _OBJECT_BYTES * len(census.links),
        )


@contextmanager
def open_rounds(
    session: Session, network: Network, node_parts: np.ndarray, keep_cut: bool, shape: Shape
) -> Iterator["Rounds"]:
    """Plan the job, write the parts to a temporary store, and start with uniform messages."""
    n_parts = int(node_parts.max()) + 1
    census = take_census(network, node_parts, n_parts, keep_cut)
    sizes = census.feature_bytes + 4 * census.nodes + 9 * (census.inner + census.cut) + 256
    sizes += 32 * np.bincount(census.links[:, 0], minlength=n_parts)
    source = PartSource(
        sizes,
        lambda: cut_into_parts(network, node_parts, n_parts, keep_cut),
        Part,
        Folder(session.folder() / "parts.zarr", durable=False),
    )
    sorting = 20 * (network.edges.size + len(node_parts))
    source.least_budget = sorting + 6 * int(sizes.max()) + _SPARE_BYTES
    what = f"A factor graph in {n_parts:,} part{'s' * (n_parts > 1)}"
    layout = session.plan(source, [_Way(census, shape)], what)
    with session.open(layout) as job:
        yield Rounds(session, job, layout, census)


class Rounds:
    """The messages of a graph, which stay with their tasks, and the rounds that update them."""

    def __init__(self, session: Session, job: Run, layout: Layout, census: Census) -> None:
        self._job, self._layout, self.cut_fraction = job, layout, census.cut_fraction
        tasks = layout.tasks
        self._task_of = np.repeat(np.arange(len(tasks)), list(map(len, tasks)))
        links = np.unique(self._task_of[census.links], axis=0)
        self._senders = [links[links[:, 1] == task, 0].tolist() for task in range(len(tasks))]
        self._inner = session.state([{} for _ in tasks])
        self._outboxes = session.state([{task: {} for task in each} for each in self._senders])
        self._count = int(census.nodes.sum() + census.inner.sum() + census.cut.sum())

    def run(self, weights: Weights, fields: np.ndarray, bounds: Any = 1.0) -> Outcome:
        """One round. ``bounds`` limits the size of any sum of each feature."""
        unit, feature_unit = (np.ldexp(1.0, np.frexp(n)[1] - 52) for n in (self._count, bounds))
        units = (unit, unit, feature_unit, unit)
        return self._job.compute(self._build, Request(weights, fields, units, self._task_of))

    def plan(self) -> Plan:
        """A round's graph, to look at."""
        return make_plan(self._layout, self._build, None)

    def _build(self, flow: Flow, request: Request) -> Any:
        results = flow.each(propagate, *self._arguments(flow, request))
        flow.keep(self._inner, flow.pick(results, 0))
        flow.keep(self._outboxes, flow.pick(results, 1))
        return flow.tree(add, flow.pick(results, 2))

    def finish(self, weights: Weights, fields: np.ndarray) -> np.ndarray:
        """The beliefs of a last round, part after part. The messages are given up."""

        def build(flow: Flow) -> Any:
            request = Request(weights, fields, (), self._task_of)
            beliefs = flow.each(believe, *self._arguments(flow, request))
            for state in (self._inner, self._outboxes):
                flow.keep(state, flow.map(dict))
            return beliefs

        return np.concatenate([each for task in self._job.compute(build) for each in task])

    def _arguments(self, flow: Flow, request: Request) -> tuple:
        outboxes = flow.parts(self._outboxes)
        inboxes = flow.exchange(outboxes, self._senders)
        inner = PerTask(flow.parts(self._inner), changed=True)
        return flow.input(request), inner, PerTask(outboxes), PerTask(inboxes)


def _rounds(
    parts: Iterable[Part],
    request: Request,
    inner: Letters,
    outbox: dict[int, Letters],
    inbox: list[Letters],
) -> Iterator[tuple[int, Round]]:
    sent: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    received: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for letters in (inner, *outbox.values()):
        for (sender, receiver), messages in letters.items():
            sent[sender][receiver] = messages
    for letters in inbox:
        for (sender, receiver), messages in letters.items():
            received[receiver][sender] = messages
    for part in parts:
        n = part.number
        yield n, Round(part, request.weights, request.fields, sent[n], received[n])


def propagate(parts: Iterable[Part], request: Request, *mail: Any) -> tuple[Letters, dict, Outcome]:
    """A task's share of a round: its inner messages, those for each task, and its sums."""
    inner: Letters = {}
    outbox: dict[int, Letters] = defaultdict(dict)
    outcome: Any = None
    for number, done in _rounds(parts, request, *mail):
        for other, messages in done.sent.items():
            letters = inner if other == number else outbox[int(request.task_of[other])]
            letters[number, other] = messages
        pairs = zip(done.sums(), request.units, strict=True)
        own = Outcome(Sums(*(np.rint(each / unit) * unit for each, unit in pairs)), done.change)
        outcome = own if outcome is None else add(outcome, own)
        del done
    return inner, dict(outbox), outcome


def believe(parts: Iterable[Part], *arguments: Any) -> list[np.ndarray]:
    return [done.beliefs[CLAMPED] for _, done in _rounds(parts, *arguments)]


def add(left: Outcome, right: Outcome) -> Outcome:
    for ours, theirs in zip(left.sums, right.sums, strict=True):
        ours += theirs
    return Outcome(left.sums, max(left.change, right.change))
