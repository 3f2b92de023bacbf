"""Labelling a graph at given weights, with the classes' shares held still as the messages move.

Where neighbours mostly agree, the least surplus of one class grows several times over in each
round, and soon that class has every node. So each end adds a field to its node's scores, which
cancels the pull of any change in the mean message from a target. The target follows the mean
slowly. Once the messages have settled the field is zero, and the answer is the plain model's.
"""

from typing import Any

import numpy as np
from scipy.special import softmax

from slabwise.checks import check_choice, check_count
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.errors import note, warn
from slabwise.methods.factorgraph.numbering import network_of, weights_for
from slabwise.methods.factorgraph.partition import PARTITIONS
from slabwise.methods.factorgraph.rounds import (
    GraphSizes,
    Rounds,
    Weights,
    cut_within_budget,
    open_rounds,
)
from slabwise.readers.graphs.reading import open_graph

_MOST_ROUNDS = 1000
_SETTLED = 2e-6  # a few times the rounding of a message
_SETTLING_PACE = 0.5
_HELD_ROUNDS = 30  # from a cold start, time for the known labels and the features to spread


class Steering:
    """``target`` and ``shares`` are mean messages, (phases, types, classes)."""

    def __init__(self, target: np.ndarray, typical_strengths: np.ndarray) -> None:
        self._strengths = typical_strengths[..., None]
        self.target = self.shares = target

    def follow(self, totals: np.ndarray, pace: float) -> None:
        counts = totals.sum(axis=2, keepdims=True)
        self.shares = np.divide(totals, counts, out=self.target.copy(), where=counts > 0)
        self.target = self.target + pace * (self.shares - self.target)

    def fields(self, weights: Weights) -> np.ndarray:
        tables = softmax(weights.edges * self._strengths, axis=2)
        wanted, found = (tables @ mean[..., None] + 1e-300 for mean in (self.target, self.shares))
        return np.log(wanted / found)[..., 0]


def settle(
    rounds: Rounds, weights: Weights, shares: np.ndarray, n_held: int, progress: Progress
) -> tuple[np.ndarray, bool]:
    """The nodes' beliefs with known labels clamped, and whether the messages came to rest.

    For the first ``n_held`` rounds the mean messages are held at ``shares``, and the edges' weights
    grow from zero, so that the features decide which group of nodes takes which class.
    """
    steering, settled = Steering(shares[None], rounds.typical), False
    for count in range(_MOST_ROUNDS):
        now = weights._replace(edges=weights.edges * min((count + 1) / (n_held + 1), 1))
        fields = steering.fields(now)
        sums, change = rounds.run(now, fields)
        steering.follow(sums.totals, 0 if count < n_held else _SETTLING_PACE)
        progress.show(f"labelling, messages move by {change:.1e}")
        progress.advance(1)
        if settled := count >= n_held and max(change, np.abs(fields).max(initial=0)) < _SETTLED:
            break
    return rounds.finish(weights, np.zeros_like(fields)), bool(settled)


def label_graph(
    model: Any, graph: Any, parts: int | None, partition: str, session: Session
) -> np.ndarray:
    """The marginals of ``graph`` under a `FactorGraphModel`."""
    parts = None if parts is None else check_count("parts", parts)
    check_choice("partition", partition, PARTITIONS)
    graph, edges, k = open_graph(graph, session), model.edge_weights, len(model.classes)
    if graph.n_edges and model._weighted != (graph.edge_weights is not None):
        has, lacks = ("training", "new")[:: 1 if model._weighted else -1]
        note(f"The edges of the {has} graph have weights. Those of the {lacks} graph count as 1.")
    types, intercept = edges.index.get_level_values(0)[::k], bool(model.intercept.any())
    network = network_of(graph, model.node_weights.columns, types, intercept)
    nodes = np.vstack([weights_for(graph, model.node_weights), *[model.intercept] * intercept])
    arrays, rng = Weights(nodes, edges.to_numpy().reshape(-1, k, k)), np.random.default_rng(0)
    shape = GraphSizes(graph.n_nodes, len(nodes), len(types), k, 1)
    node_parts = cut_within_budget(session, network, shape, parts, partition, rng)
    with (
        open_rounds(session, network, node_parts, True, shape) as rounds,
        session.progress("Factor graph", None) as progress,
    ):
        beliefs, settled = settle(rounds, arrays, model._shares, _HELD_ROUNDS, progress)
    if not settled:
        warn_unsettled()
    return in_node_order(beliefs, node_parts)


def in_node_order(beliefs: np.ndarray, node_parts: np.ndarray) -> np.ndarray:
    """Beliefs that come part after part, in float64."""
    marginals = np.empty(beliefs.shape)
    marginals[np.argsort(node_parts, kind="stable")] = beliefs
    marginals /= marginals.sum(axis=1, keepdims=True)
    return marginals


def warn_unsettled() -> None:
    warn(
        f"The messages did not settle in {_MOST_ROUNDS:,} rounds, so some marginals are rough. "
        "A fit with a larger l2 gives weaker edges, which settle sooner."
    )
