"""Networks whose labels are known by construction."""

import numpy as np

import slabwise as sw


def planted_graph(n_nodes, n_edges, n_classes=5, *, n_features=10, within=0.8, noise=2.5, seed=0):
    """Features are a class's centre plus noise. Half of the labels are held back.

    An edge joins two nodes of one class with the probability ``within``, and otherwise any two.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n_nodes) % n_classes)
    features = rng.standard_normal((n_nodes, n_features))
    features *= noise
    features += rng.standard_normal((n_classes, n_features))[labels]
    members = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    edges = rng.integers(n_nodes, size=(n_edges, 2), dtype=np.int32)
    inside = rng.random(n_edges) < within
    classes = labels[edges[inside, 0]]
    edges[inside, 1] = members[(sizes.cumsum() - sizes)[classes] + rng.integers(sizes[classes])]
    return sw.Graph(features, labels, edges, held_back=rng.random(n_nodes) < 0.5)
