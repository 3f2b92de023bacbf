"""Small networks, and exact answers for them by enumeration."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax

import slabwise as sw


def changed(graph, **arguments):
    names = ("features", "labels", "edges", "edge_types", "held_back", "edge_weights")
    return sw.Graph(**{name: getattr(graph, name) for name in names} | arguments)


def planted_network(n_nodes=400, n_edges=1200, n_classes=5, seed=0):
    """Noisy features, and edges of which most join two nodes of one class."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(n_classes, size=n_nodes)
    features = np.eye(n_classes)[labels] + rng.standard_normal((n_nodes, n_classes))
    edges = rng.integers(n_nodes, size=(20 * n_edges, 2))
    kept = (labels[edges[:, 0]] == labels[edges[:, 1]]) | (rng.random(len(edges)) < 0.05)
    return sw.Graph(features, labels, edges[kept][:n_edges], held_back=rng.random(n_nodes) < 0.5)


def random_tree(n_nodes, n_classes, seed=0):
    """Two edge types, a known node of each class, and an edge from a node to itself."""
    rng = np.random.default_rng(seed)
    edges = [rng.permutation([node, rng.integers(node)]) for node in range(1, n_nodes)]
    labels = np.full(n_nodes, -1)
    n_known = max(n_classes, n_nodes // 2)
    labels[rng.permutation(n_nodes)[:n_known]] = np.arange(n_known) % n_classes
    features = rng.standard_normal((n_nodes, 3))
    return sw.Graph(features, labels, [*edges, [2, 2]], np.arange(n_nodes) % 2)


def _features(graph, nodes):
    """With a constant, if the weights have a row for an intercept."""
    return np.column_stack([graph.features, np.ones(graph.n_nodes)])[:, : len(nodes)]


def _strengths(graph):
    return np.ones(graph.n_edges) if graph.edge_weights is None else graph.edge_weights


def _states(graph, nodes, edges):
    """Every labelling, its log potential, and whether it agrees with the known labels."""
    states = np.array(list(itertools.product(range(nodes.shape[1]), repeat=graph.n_nodes)))
    logs = (_features(graph, nodes) @ nodes)[np.arange(graph.n_nodes), states].sum(1)
    logs += edges[graph.edge_types, *np.moveaxis(states[:, graph.edges], 2, 0)] @ _strengths(graph)
    return states, logs, ((states == graph.labels) | (graph.labels < 0)).all(1)


def exact_marginals(graph, nodes, edges):
    states, logs, agree = _states(graph, nodes, edges)
    return np.einsum("s,snk->nk", softmax(logs[agree]), np.eye(nodes.shape[1])[states[agree]])


def exact_gradient(graph, nodes, edges, l2):
    """By the node weights, and by each pair of classes' one weight."""
    states, logs, agree = _states(graph, nodes, edges)
    change = softmax(logs) - np.exp(np.where(agree, logs - logsumexp(logs[agree]), -np.inf))
    hot = np.eye(nodes.shape[1])[states]
    pairs = np.zeros(edges.shape)
    for (first, second), kind, s in zip(
        graph.edges, graph.edge_types, _strengths(graph), strict=True
    ):
        pairs[kind] += s * (change[:, None] * hot[:, first]).T @ hot[:, second]
    pairs = pairs + pairs.mT - pairs * np.eye(nodes.shape[1])
    penalty = l2 * nodes * (np.arange(len(nodes)) < graph.features.shape[1])[:, None]
    return _features(graph, nodes).T @ np.tensordot(change, hot, 1) + penalty, pairs + l2 * edges


def weights_of(model):
    k = len(model.classes)
    nodes = np.vstack([model.node_weights, model.intercept])
    return nodes, model.edge_weights.to_numpy().reshape(-1, k, k)
