"""Rounds of propagation: one on a part, and one over all parts as a graph.

Messages inside a part stay with its task. Those that cross the cut are sharded rows, the
*boundary*, of which a task owns the rows that its parts send and is brought those they receive.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow, Handle
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.planner import Layout
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.sharded import LocalRows, OutBlock, ShardedRows
from slabwise.engine.state import PerTask
from slabwise.kernels.beliefs import edge_tables, kernels
from slabwise.kernels.rows import aligned
from slabwise.methods.factorgraph.partition import (
    default_partition,
    default_parts,
    partition_bytes,
    split_nodes,
)
from slabwise.methods.factorgraph.parts import (
    ROW_MESSAGES,
    Census,
    GraphPart,
    Network,
    cut_into_parts,
    take_census,
)
from slabwise.methods.plan import Plan, make_plan
from slabwise.sizes import count_text
from slabwise.store.parts import PartSource

DAMPING = 0.3
"""The old message's share in the new one."""
CLAMPED, FREE = 0, 1
"""The phases: with the known labels fixed, and with none. Prediction has only the first."""
_NO_LABELS = np.empty(0, np.int32)
_SPARE_BYTES = 16 << 20


class Weights(NamedTuple):
    """``nodes`` is (features, classes). ``edges`` is (types, classes, classes), and symmetric."""

    nodes: np.ndarray
    edges: np.ndarray


class RoundSums(NamedTuple):
    """What a round adds up over nodes and edges. Edges count by their strengths.

    Prediction fills in only ``totals``.
    """

    totals: np.ndarray
    """(phases, types, classes): the new messages."""
    pairs: np.ndarray
    """(phases, types, classes, classes): the edges' beliefs, with their ends in any order."""
    features: np.ndarray
    """(features, classes): the features times the free beliefs less the clamped ones."""
    variances: np.ndarray
    """(1, classes): p (1 - p) of the free beliefs."""


class Outcome(NamedTuple):
    sums: RoundSums
    change: float
    """The farthest that any message was from its update."""


class Messages(NamedTuple):
    """Those of the ends that lead from a part to one part, each (phases, ends, classes) float32.

    Inside a part the three are one array. Across the cut the old ones may be in use elsewhere.
    """

    received: np.ndarray
    old: np.ndarray
    new: np.ndarray


class RoundInput(NamedTuple):
    """What every task is told. Sums are rounded to ``units``, so that they add up exactly.

    The result is then the same to the bit, however the parts are shared among tasks.
    """

    weights: Weights
    fields: np.ndarray
    units: tuple[Any, ...]


@dataclass(frozen=True)
class GraphSizes:
    """The sizes of a model, and the memory that the caller holds for it during a run."""

    n_nodes: int
    n_features: int
    n_types: int
    n_classes: int
    n_phases: int
    caller_bytes: int = 0


class Round:
    """Updates every message of ``part`` once. ``messages`` go by the part that they lead to.

    Each end adds its type's row of ``fields``, (phases, types, classes), times its strength, to its
    node's scores.
    """

    def __init__(
        self,
        part: GraphPart,
        weights: Weights,
        fields: np.ndarray,
        messages: Mapping[int, Messages],
    ) -> None:
        n_phases, n_types, n_classes = fields.shape
        self._part, self._messages, self._kernels = part, messages, kernels(n_classes)
        self._scores = np.ascontiguousarray(part.features @ weights.nodes)
        if len(loops := part["loops"]):
            alike = weights.edges.diagonal(0, 1, 2)[part["types"][loops[:, 1]]]
            np.add.at(self._scores, loops[:, 0], alike * part["strengths"][loops[:, 1], None])
        self._kernels.centre(self._scores)
        self._potentials = np.exp(self._scores)
        self._totals = np.zeros(fields.shape)
        self._pairs = np.zeros((n_phases, n_types if n_phases > 1 else 0, n_classes, n_classes))
        self.change = 0.0
        self.beliefs = [
            self._run(phase, weights.edges + field[:, None]) for phase, field in enumerate(fields)
        ]

    def _run(self, phase: int, edge_weights: np.ndarray) -> np.ndarray:
        part, steps, (n_nodes, n_classes) = self._part, self._kernels, self._scores.shape
        tables = edge_tables(edge_weights, part["types"], part["strengths"])
        totals = np.zeros((len(part["types"]), n_classes))
        pairs = np.zeros((len(totals) if self._pairs.size else 0, n_classes, n_classes))
        products = np.ones((part.n_cells, n_classes))
        beliefs = np.empty(products.shape, np.float32)
        incoming = {
            other: (ends, self._messages[other].received[phase], int(other == part.number), tables)
            for other, ends in part.runs.items()
        }
        for run in incoming.values():
            steps.receive(*run, products)
        labels = part["known"] if phase == CLAMPED else _NO_LABELS
        steps.believe(self._scores, self._potentials, products, part["hubs"], labels, beliefs)
        sums = pairs.reshape(-1, n_classes), totals
        for other, run in incoming.items():
            old, new = self._messages[other].old[phase], self._messages[other].new[phase]
            counted = part.first_ends[other] if len(pairs) else (0, 0)
            change = steps.reply(*run, beliefs, DAMPING, old, new, counted, *sums)
            self.change = max(self.change, change)
        if len(pairs):
            pairs *= tables.reshape(pairs.shape).mT
            if len(loops := part["loops"]):
                np.add.at(np.einsum("taa->ta", pairs), loops[:, 1], beliefs[loops[:, 0]])
        part.sum_by_type(totals, self._totals[phase])
        part.sum_by_type(pairs, self._pairs[phase])
        return beliefs[:n_nodes]

    def sums(self) -> RoundSums:
        variances = np.zeros((1, self._scores.shape[1]))
        if len(self.beliefs) == 1:
            return RoundSums(self._totals, self._pairs, variances[:0], variances)
        contrast = self._scores  # no longer needed
        self._kernels.contrast(self.beliefs[FREE], self.beliefs[CLAMPED], contrast, variances)
        return RoundSums(self._totals, self._pairs, self._part.transposed @ contrast, variances)


def cut_within_budget(
    session: Session,
    network: Network,
    shape: GraphSizes,
    parts: int | None,
    partition: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each node's part. A budget that cannot hold the cutting is refused before it begins."""
    if parts is None:
        parts = default_parts(network, shape.n_classes)
        partition = default_partition(parts, partition)
    if (needed := partition_bytes(network, parts, partition)) > session.memory:
        # Random parts cut the most edges, so a budget that does for them does for any.
        _plan_rounds(
            session, network, split_nodes(network, parts, "random", rng), True, shape, needed
        )
        session.require(needed, "Cutting the graph")
    return split_nodes(network, parts, partition, rng)


@contextmanager
def open_rounds(
    session: Session, network: Network, node_parts: np.ndarray, keep_cut: bool, shape: GraphSizes
) -> Iterator["Rounds"]:
    """Plan the run, write the parts to a temporary store, and start with uniform messages."""
    layout, census = _plan_rounds(session, network, node_parts, keep_cut, shape)
    with session.open(layout) as run:
        yield Rounds(session, run, network, census, shape)


def _plan_rounds(
    session: Session,
    network: Network,
    node_parts: np.ndarray,
    keep_cut: bool,
    shape: GraphSizes,
    least_budget: int = 0,
) -> tuple[Layout, Census]:
    n_parts = int(node_parts.max()) + 1
    census = take_census(network, node_parts, n_parts, keep_cut)
    sizes = census.feature_bytes + 4 * census.nodes + 9 * (census.inner + census.cut) + 256
    sizes += 12 * census.kinds + 64 * np.bincount(census.links[:, 0], minlength=n_parts)
    source = PartSource(
        sizes,
        lambda: cut_into_parts(network, node_parts, census, shape.n_phases, keep_cut),
        GraphPart,
        session.place().child("parts.zarr"),
    )
    sorting = 20 * (network.edges.size + len(node_parts))
    source.least_budget = max(sorting + 6 * int(sizes.max()) + _SPARE_BYTES, least_budget)
    what = f"A factor graph in {count_text(n_parts, 'part')}"
    return session.plan(source, [_round_pass(census, shape, session.on_cluster)], what), census


def _round_pass(census: Census, shape: GraphSizes, on_cluster: bool) -> Pass[Outcome]:
    k = shape.n_classes
    model = 8 * k * (shape.n_features + 4 * k * shape.n_types)
    cells = int((census.nodes + (census.inner + census.cut) // 16).max())
    inner = 4 * k * shape.n_phases * int(census.inner.sum())
    boundary = 4 * k * ROW_MESSAGES * int(census.link_rows(shape.n_phases)[-1])

    def memory(size: SlabSize) -> Memory:
        return Memory(
            shared=shape.caller_bytes + model + (12 * k + 24) * int(census.nodes.sum()),
            partial=model,
            scratch=48 * k * cells + 3 * model + (16 * k * k + 8 * k + 8) * int(census.kinds.max()),
            state=inner + (3 if on_cluster else 2) * boundary,
        )

    return Pass(_propagate, _add, memory, whole_slices=True)


class Rounds:
    """The messages of a graph, which stay with their tasks, and the rounds that update them.

    A row of ``fields`` is what an end of its type's ``typical`` strength adds to its node's scores.
    """

    def __init__(
        self, session: Session, run: Run, network: Network, census: Census, shape: GraphSizes
    ) -> None:
        self._run, self.cut_fraction = run, census.cut_fraction
        self._count = int(census.nodes.sum() + census.inner.sum() + census.cut.sum())
        self._count += 0 if network.strengths is None else 2 * int(network.strengths.sum())
        self.typical = network.typical_strengths(shape.n_types)[:, None]
        tasks, k = run.layout.tasks, shape.n_classes
        first_links = np.searchsorted(census.links[:, 0], [0, *(parts[-1] + 1 for parts in tasks)])
        bounds = census.link_rows(shape.n_phases)[first_links].tolist()
        uniform = aligned((bounds[-1], ROW_MESSAGES * k), np.float32, zero=False)
        uniform[...] = 1 / k
        self._boundary, self._firsts = ShardedRows(session, uniform, bounds), bounds[:-1]
        self._spare = self._boundary.spare()
        self._routes = self._boundary.routes(run, _received_rows)
        self._inner = session.state([{} for _ in tasks])

    def run(self, weights: Weights, fields: np.ndarray, bounds: Any = 1.0) -> Outcome:
        """One round. ``bounds`` limits the size of any sum of each feature."""
        unit, feature_unit = (np.ldexp(1.0, np.frexp(n)[1] - 52) for n in (self._count, bounds))
        given = RoundInput(weights, fields / self.typical, (unit, unit, feature_unit, unit))
        outcome = self._run.compute(self._build, self._run.layout.chosen, given)
        self._boundary, self._spare = self._spare, self._boundary
        return outcome

    def plan(self) -> Plan:
        """A round's graph, to look at."""
        return make_plan(self._run.layout, self._build, self._run.layout.chosen, None)

    def finish(self, weights: Weights, fields: np.ndarray) -> np.ndarray:
        """The beliefs of a last round, part after part. The messages are given up."""

        def build(flow: Flow) -> Handle[list[np.ndarray]]:
            given = RoundInput(weights, fields / self.typical, ())
            beliefs = self._build(flow, Pass(_believe, operator.add), given)
            flow.keep(self._inner, flow.map(dict))
            for rows in {self._boundary, self._spare}:
                rows.discard(flow)
            return beliefs

        return np.concatenate(self._run.compute(build))

    def _build(self, flow: Flow, a_pass: Pass, given: RoundInput) -> Handle:
        old, received = self._boundary.blocks(flow), self._boundary.rows_for(flow, self._routes)
        arguments = old, received, PerTask(self._firsts), flow.input(given)
        return self._spare.update(flow, a_pass, *arguments, also=[self._inner])


def _received_rows(part: GraphPart) -> np.ndarray:
    runs = (np.arange(first, first + count) for *_, first, count in part["links"].tolist())
    return np.concatenate([np.empty(0, int), *runs])


def _rounds(
    parts: Iterable[GraphPart],
    new: np.ndarray,
    inner: dict[int, np.ndarray],
    old: np.ndarray,
    sent_here: np.ndarray | list[OutBlock],
    first: int,
    given: RoundInput,
) -> Iterator[Round]:
    """``new`` and ``old`` are the task's block of the boundary, which begins at row ``first``."""
    (n_phases, _, k), received = given.fields.shape, LocalRows(sent_here, old)
    for part in parts:
        messages = {}
        for other, ours, theirs, _ in part["links"].tolist():
            shape = (n_phases, len(part.runs[other]), k)
            at = ours - first
            tails = received.rows[received.places(theirs) :], old[at:], new[at:]
            messages[other] = Messages(*(np.ndarray(shape, np.float32, tail) for tail in tails))
        if (ends := part.runs.get(part.number)) is not None:
            if part.number not in inner:
                inner[part.number] = np.full((n_phases, len(ends), k), 1 / k, np.float32)
            messages[part.number] = Messages(*[inner[part.number]] * 3)
        yield Round(part, given.weights, given.fields, messages)


def _propagate(parts: Iterable[GraphPart], *arguments: Any) -> Outcome:
    outcome, units = None, arguments[-1].units
    for done in _rounds(parts, *arguments):
        sums = (np.rint(each / unit) * unit for each, unit in zip(done.sums(), units, strict=True))
        added = Outcome(RoundSums(*sums), done.change)
        outcome = added if outcome is None else _add(outcome, added)
        del done
    assert outcome is not None
    return outcome


def _believe(parts: Iterable[GraphPart], *arguments: Any) -> list[np.ndarray]:
    return [done.beliefs[CLAMPED] for done in _rounds(parts, *arguments)]


def _add(left: Outcome, right: Outcome) -> Outcome:
    for ours, theirs in zip(left.sums, right.sums, strict=True):
        ours += theirs
    return Outcome(left.sums, max(left.change, right.change))
