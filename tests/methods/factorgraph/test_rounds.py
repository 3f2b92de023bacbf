"""Propagation at given weights, against enumeration and against the readable twin."""

import numpy as np
import pytest
from networks import changed, exact_gradient, exact_marginals, planted_network, random_tree

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.kernels.plain_beliefs import propagate
from slabwise.methods.factorgraph.labelling import in_node_order
from slabwise.methods.factorgraph.learning import gradient_of
from slabwise.methods.factorgraph.parts import Network
from slabwise.methods.factorgraph.rounds import CLAMPED, DAMPING, GraphSizes, Weights, open_rounds


def random_weights(graph, k, scale=1.0):
    rng = np.random.default_rng(1)
    edges = rng.standard_normal((graph.edge_types.max() + 1, k, k))
    nodes = rng.standard_normal((graph.features.shape[1], k))
    return Weights(scale * nodes, scale * (edges + edges.mT) / 2)


def run(graph, weights, n_rounds, n_parts=1, keep_cut=True):
    """The sums of round ``n_rounds``, and the clamped beliefs of the round after it."""
    known = np.where(graph.held_back, -1, graph.labels).astype(np.int32)
    network = Network(graph.features, known, graph.edges, graph.edge_types, graph.edge_weights)
    shape = GraphSizes(graph.n_nodes, len(weights.nodes), *weights.edges.shape[:2], 2)
    node_parts, fields = np.arange(graph.n_nodes) % n_parts, np.zeros((2, *weights.edges.shape[:2]))
    with (
        open_session(None) as session,
        open_rounds(session, network, node_parts, keep_cut, shape) as rounds,
    ):
        for _ in range(n_rounds):
            sums, _ = rounds.run(weights, fields, 1e3)
        return sums, in_node_order(rounds.finish(weights, fields[:1]), node_parts)


@pytest.mark.parametrize("n_parts", [1, 3])
@pytest.mark.parametrize(("n_nodes", "k", "seed"), [(12, 2, 0), (9, 2, 1), (7, 5, 2)])
def test_a_tree_s_marginals_and_gradient_are_those_of_enumeration(n_nodes, k, seed, n_parts):
    graph = random_tree(n_nodes, k, seed)
    if seed:
        graph = changed(graph, edge_weights=np.linspace(2, 0, graph.n_edges))
    weights = random_weights(graph, k)
    sums, marginals = run(graph, weights, 50, n_parts)
    np.testing.assert_allclose(marginals, exact_marginals(graph, *weights), atol=2e-6)
    expected = exact_gradient(graph, *weights, 0.5)
    for ours, theirs in zip(gradient_of(sums, weights, 0.5, 0.5), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-6)


@pytest.mark.parametrize(("k", "n_parts"), [(2, 1), (5, 1), (5, 4)])
def test_rounds_on_loops_and_hubs_are_those_of_the_twin(k, n_parts):
    graph = planted_network(150, 300, k)
    edges = np.vstack([graph.edges, [[0, node] for node in range(1, 150)]])
    edges = edges[edges[:, 0] != edges[:, 1]]
    held_back = graph.held_back | (np.arange(150) == 0)
    graph = changed(graph, edges=edges, edge_types=np.arange(len(edges)) % 3, held_back=held_back)
    weights = random_weights(graph, k, 0.3)
    scores = graph.features @ weights.nodes
    scores[~held_back[:, None] & (np.arange(k) != graph.labels[:, None])] = -np.inf
    sums, marginals = run(graph, weights, 4, n_parts)
    twin = (scores, weights.edges, graph.edges, graph.edge_types)
    np.testing.assert_allclose(marginals, propagate(*twin, 5, DAMPING)[0], atol=1e-5)
    joint = propagate(*twin, 4, DAMPING)[1]
    for kind, ours in enumerate(sums.pairs[CLAMPED]):
        theirs = joint[graph.edge_types == kind].sum(0)
        np.testing.assert_allclose(ours + ours.T, theirs + theirs.T, atol=1e-4)


def test_dropping_the_cut_is_deleting_its_edges():
    graph = planted_network(100, 400)
    weights, inner = random_weights(graph, 5), graph.edges[:, 0] % 3 == graph.edges[:, 1] % 3
    dropped = run(graph, weights, 5, 3, keep_cut=False)
    deleted = run(changed(graph, edges=graph.edges[inner], edge_types=None), weights, 5)
    np.testing.assert_allclose(dropped[1], deleted[1], atol=1e-6)
    np.testing.assert_allclose(dropped[0].features, deleted[0].features, atol=1e-5)


@pytest.mark.parametrize("weight", [700, -700, 1e-3])
def test_large_weights_and_a_hub_of_10_000_edges_stay_finite(weight):
    """The leaves are known, and 100 more are of class 1, so the hub's odds can be worked out."""
    labels = np.append(-1, np.arange(10_000) < 5050)
    graph = sw.Graph(np.ones((10_001, 1)), labels, [[0, leaf] for leaf in range(1, 10_001)])
    weights = Weights(np.array([[weight, 0.0]]), weight * np.eye(2)[None])
    sums, marginals = run(graph, weights, 120)
    assert all(np.isfinite(each).all() for each in (*sums, marginals))
    expected = (1 + np.tanh(99 * weight / 2)) / 2
    assert marginals[0, 1] == pytest.approx(expected, abs=1e-3)
