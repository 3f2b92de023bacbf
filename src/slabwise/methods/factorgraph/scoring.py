"""Accuracy and F1 on the held-back labels."""

import numpy as np

from slabwise.methods.factorgraph.numbering import names_in_use, positions
from slabwise.readers.graphs.graph import Graph


def score(
    graph: Graph, classes: np.ndarray, chosen: np.ndarray
) -> tuple[float | None, float | None]:
    """``chosen`` is each node's predicted position in ``classes``."""
    scored = graph.held_back & (graph.labels >= 0)
    if not scored.any():
        return None, None
    labels, chosen = graph.labels[scored], chosen[scored]
    # A class that no known node has is never predicted, and counts all the same.
    names = list(dict.fromkeys(map(str, [*classes, *names_in_use(labels, graph.label_names)])))
    truth, _ = positions(labels, graph.label_names, names)
    hits, true, predicted = (
        np.bincount(each, minlength=len(names)) for each in (truth[truth == chosen], truth, chosen)
    )
    f1 = 2 * hits / (true + predicted).clip(1)
    if len(names) == 2:
        return float(hits.sum() / len(truth)), float(f1[names.index("1") if "1" in names else 1])
    return float(hits.sum() / len(truth)), float(f1[true + predicted > 0].mean())
