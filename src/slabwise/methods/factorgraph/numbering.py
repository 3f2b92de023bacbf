"""From a graph's own labels, edge types and features to a model's, and back to a score."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError, note
from slabwise.methods.factorgraph.parts import Network
from slabwise.readers.files.text import quoted
from slabwise.readers.graphs.graph import Graph


def known_labels(graph: Graph) -> np.ndarray:
    """The labels that a model may see. Nothing else reads ``graph.labels``, but for scoring."""
    return np.where(graph.held_back, -1, graph.labels.astype(np.int64, copy=False))


def names_in_use(numbers: np.ndarray, names: np.ndarray | None) -> np.ndarray:
    used = np.sort(pd.unique(numbers)).astype(np.int64)
    return used[used >= 0] if names is None else names[used[used >= 0]]


def positions(
    numbers: np.ndarray, names: np.ndarray | None, wanted: Any
) -> tuple[np.ndarray, list]:
    """Where each of ``numbers`` is among the names ``wanted``, or -1; and the names not there."""
    used = np.sort(pd.unique(numbers))
    own = names_in_use(used, names)
    found = _texts(wanted).get_indexer(_texts(own))
    table = np.append([-1] * (len(used) - len(own)), found).astype(np.int32)
    result = np.empty(len(numbers), np.int32)
    for start in range(0, len(numbers), 1 << 16):
        run = slice(start, start + (1 << 16))
        result[run] = table[np.searchsorted(used, numbers[run])]
    return result, own[found < 0].tolist()


def network_of(graph: Graph, classes: Any, edge_types: Any, intercept: bool) -> Network:
    known, new_classes = positions(known_labels(graph), graph.label_names, classes)
    types, new_types = positions(graph.edge_types, graph.type_names, edge_types)
    for what, new, ours in (("label", new_classes, classes), ("edge type", new_types, edge_types)):
        if new:
            raise InputError(
                f"The graph has the {what} {quoted(new[0])}, which the model has not learnt. It "
                f"knows {', '.join(map(quoted, ours[:20])) or 'none'}. Rename it, or fit again."
            )
    return Network(graph.features, known, graph.edges, types, graph.edge_weights, intercept)


def weights_for(graph: Graph, weights: pd.DataFrame) -> np.ndarray:
    """A row of ``weights`` for each of the graph's features, by name where both have names."""
    n_features = graph.features.shape[1]
    if graph.feature_names is None or isinstance(weights.index, pd.RangeIndex):
        if n_features != len(weights):
            raise InputError(
                f"The graph has {n_features:,} features, and the model has {len(weights):,}. "
                "Give it the same ones, in the same order."
            )
        return np.ascontiguousarray(weights)
    ours, theirs = _texts(weights.index), _texts(graph.feature_names)
    rows, absent = ours.get_indexer(theirs), ours.difference(theirs, sort=False)
    # A sparse graph does not name a feature that is zero everywhere.
    if len(absent) and (isinstance(graph.features, np.ndarray) or len(absent) == len(ours)):
        raise InputError(f"The graph lacks the model's feature {quoted(absent[0])}. Add it.")
    if (rows < 0).any():
        note(
            f"{(rows < 0).sum():,} feature(s), such as {quoted(theirs[rows.argmin()])}, are new to "
            "the model and count for nothing."
        )
    return np.vstack([weights.to_numpy(), np.zeros(weights.shape[1])])[rows]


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


def _texts(names: Any) -> pd.Index:
    """A number and its text are one name."""
    return pd.Index([str(name) for name in names], dtype=object)
