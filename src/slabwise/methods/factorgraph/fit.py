"""``fit_factor_graph``."""

from typing import Any

import numpy as np

from slabwise.checks import (
    check_choice,
    check_count,
    check_flag,
    check_random_state,
    check_tolerance,
)
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, warn
from slabwise.methods.factorgraph.labelling import in_node_order, settle, warn_unsettled
from slabwise.methods.factorgraph.learning import Descent, curvature_bytes, has_converged, learn
from slabwise.methods.factorgraph.model import FactorGraphModel, weight_frames
from slabwise.methods.factorgraph.numbering import known_labels, names_in_use, network_of, score
from slabwise.methods.factorgraph.partition import PARTITIONS, split_nodes
from slabwise.methods.factorgraph.parts import Network
from slabwise.methods.factorgraph.rounds import GraphSizes, cut_within_budget, open_rounds
from slabwise.methods.plan import Plan
from slabwise.readers.files.text import quoted
from slabwise.readers.graphs.graph import Graph
from slabwise.readers.graphs.reading import open_graph


def fit_factor_graph(
    graph: Any,
    *,
    fit_intercept: bool = True,
    parts: int | None = None,
    partition: str = "metis",
    cut_edges: str = "exchange",
    l2: float = 1.0,
    n_iter_max: int = 1000,
    tol: float = 1e-4,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> FactorGraphModel:
    """Learn a pairwise factor graph from a network's known labels, and label the other nodes.

    The model is ``p(y) ∝ exp(Σ_nodes (b[y_i] + w[y_i]·x_i) + Σ_edges s v[type, y_i, y_j])``,
    where s is the edge's weight in the graph, or 1.

    Parameters
    ----------
    graph : Graph or path
        A path names an OpenCRF text file.
    fit_intercept : bool
        Whether to learn b, which has no penalty, and lets the classes differ in size.
    parts : int, optional
        The parts to cut the graph into, which run in parallel. By default a power of two, such
        that a part has at most 400,000 nodes and edges.
    partition : {"metis", "random"}
        METIS cuts few edges, and needs the ``graph`` extra if ``parts`` is given.
    cut_edges : {"exchange", "drop"}
        Parts exchange the messages of cut edges, so the answer is the whole graph's. Or those
        edges are left out of learning and labelling, which costs accuracy.
    l2 : float
        Adds ``l2 ‖θ‖² / 2`` to the summed negative log-likelihood.
    n_iter_max : int
        The most steps. Each is one round of belief propagation.
    tol : float
        Stop when the gradient's size is under this. 0 takes every step.
    random_state : int, numpy.random.Generator or None
        The seed of the partition.
    engine : Engine, optional

    Returns
    -------
    FactorGraphModel

    Examples
    --------
    >>> labels = [0, 0, 0, -1, 1, 1, 1, -1]
    >>> edges = [[0, 1], [1, 2], [2, 3], [4, 5], [5, 6], [6, 7]]
    >>> sw.fit_factor_graph(sw.Graph(np.ones((8, 1)), labels, edges)).predictions
    array([0, 0, 0, 0, 1, 1, 1, 1])
    """
    fit_intercept = check_flag("fit_intercept", fit_intercept)
    parts = None if parts is None else check_count("parts", parts)
    check_choice("partition", partition, PARTITIONS)
    keep_cut = check_choice("cut_edges", cut_edges, ("exchange", "drop")) == "exchange"
    l2, tol = check_tolerance("l2", l2), check_tolerance("tol", tol)
    n_iter_max, rng = check_count("n_iter_max", n_iter_max), check_random_state(random_state)
    with open_session(engine) as session:
        graph = open_graph(graph, session)
        classes, types, network, shape = problem_of(graph, bool(fit_intercept))
        node_parts = cut_within_budget(session, network, shape, parts, partition, rng)
        with (
            open_rounds(session, network, node_parts, keep_cut, shape) as rounds,
            session.progress("Factor graph", None) as progress,
        ):
            learnt = learn(rounds, Descent(network, shape, l2), n_iter_max, tol, progress)
            beliefs, settled = settle(rounds, learnt.weights, learnt.shares, 0, progress)
    marginals = in_node_order(beliefs, node_parts)
    accuracy, f1 = score(graph, classes, marginals.argmax(axis=1))
    nodes, intercept = np.split(learnt.weights.nodes, [graph.features.shape[1]])
    return FactorGraphModel(
        **weight_frames(
            nodes, intercept.sum(axis=0), learnt.weights.edges, graph.feature_names, types, classes
        ),
        marginals=marginals,
        node_ids=graph.node_ids,
        accuracy=accuracy,
        f1=f1,
        node_parts=node_parts.astype(np.int32),
        cut_fraction=rounds.cut_fraction,
        cut_edges=cut_edges,
        history=learnt.history,
        converged=_check_convergence(learnt.history, tol, settled),
        _shares=learnt.shares,
        _weighted=graph.edge_weights is not None,
    )


def plan_step(graph: Graph, parts: int, engine: Engine | None = None) -> Plan:
    """The task graph of one step on METIS's parts, to look at. This cuts the network."""
    *_, network, shape = problem_of(graph)
    with open_session(engine) as session:
        node_parts = split_nodes(network, parts, "metis", np.random.default_rng(0))
        with open_rounds(session, network, node_parts, True, shape) as rounds:
            return rounds.plan()


def problem_of(
    graph: Graph, intercept: bool = True
) -> tuple[np.ndarray, np.ndarray, Network, GraphSizes]:
    """The classes and edge types to learn, the graph in their numbering, and the model's sizes."""
    classes, types = _classes(graph), names_in_use(graph.edge_types, graph.type_names)
    network = network_of(graph, classes, types, intercept)
    return classes, types, network, _shape(network, len(types), len(classes))


def _classes(graph: Graph) -> np.ndarray:
    classes = names_in_use(known_labels(graph), graph.label_names)
    if len(classes) < 2:
        found = f"every known label is {quoted(classes[0])}" if len(classes) else "none is known"
        raise InputError(
            f"Learning needs known labels of two classes or more, but {found}. Label more nodes, "
            "or hold back fewer."
        )
    return classes


def _shape(network: Network, n_types: int, n_classes: int) -> GraphSizes:
    n_nodes, n_features = len(network.known), network.n_features
    descent = 12 * 8 * n_classes * (n_features + n_types * n_classes) + curvature_bytes(n_features)
    return GraphSizes(n_nodes, n_features, n_types, n_classes, 2, descent)


def _check_convergence(history: list[float], tol: float, settled: bool) -> bool:
    converged = has_converged(history, tol)
    if tol and not converged:
        warn(
            f"Learning did not converge in {len(history):,} steps: the gradient's size is "
            f"{max(history[-3:]):.2g}, and tol is {tol:g}. Raise n_iter_max or l2."
        )
    elif not settled:
        warn_unsettled()
    return converged and settled
