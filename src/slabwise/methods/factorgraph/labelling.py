"""Labelling a graph with weights that were learnt before."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_choice, check_count
from slabwise.engine.session import Session
from slabwise.errors import warn
from slabwise.methods.factorgraph.numbering import network_of, weights_for
from slabwise.methods.factorgraph.partition import PARTITIONS, split_nodes
from slabwise.methods.factorgraph.passes import Shape, open_rounds
from slabwise.methods.factorgraph.rounds import Weights
from slabwise.methods.factorgraph.steering import MOST_ROUNDS, settle
from slabwise.readers.graphs.reading import open_graph

_HELD_ROUNDS = 30  # from a cold start, time for the known labels and the features to spread


def label_graph(
    graph: Any,
    weights: tuple[pd.DataFrame, pd.DataFrame],
    shares: np.ndarray,
    parts: int | None,
    partition: str,
    session: Session,
) -> np.ndarray:
    """The marginals. ``weights`` are a model's tables for nodes and for edges."""
    parts = None if parts is None else check_count("parts", parts)
    check_choice("partition", partition, PARTITIONS)
    graph, (nodes, edges) = open_graph(graph, session), weights
    k = len(nodes.columns)
    network = network_of(graph, nodes.columns, edges.index.get_level_values(0)[::k])
    arrays = Weights(weights_for(graph, nodes), edges.to_numpy().reshape(-1, k, k))
    node_parts = split_nodes(graph, parts, partition, np.random.default_rng(0), session)
    shape = Shape(graph.n_nodes, len(arrays.nodes), len(arrays.edges), k, 1)
    with (
        open_rounds(session, network, node_parts, True, shape) as rounds,
        session.progress("Factor graph", None) as progress,
    ):
        beliefs, settled = settle(rounds, arrays, shares, _HELD_ROUNDS, progress)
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
        f"The messages did not settle in {MOST_ROUNDS:,} rounds, so some marginals are rough. "
        "A fit with a larger l2 gives weaker edges, which settle sooner."
    )
