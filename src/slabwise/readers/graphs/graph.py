"""``Graph``: a network in memory, checked once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from slabwise.checks import check_choice, check_dtype
from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.labels import plain_labels, sorted_labels
from slabwise.views import Summarised

DROP_CURE = 'drop such edges with unknown_nodes="drop" or --unknown-nodes drop'
WEIGHT_CURE = "Give a weight from 0 to 1e100. Edges that push labels apart need a type of their own"
MOST_WEIGHT = 1e100  # its square must not overflow
_MOST_NODES = 2**31 - 1


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Graph(Summarised):
    """A network whose nodes have features, and some a label. The arguments become its attributes.

    Parameters
    ----------
    features : array, DataFrame or sparse matrix
        A row for each node. An array of floats is used where it lies, with no copy.
    labels : array
        For each node a whole number, or -1 if it is unknown. Names will do too, with None or NaN
        for unknown; they become numbers and ``label_names``.
    edges : array
        (n_edges, 2) row numbers, from 0. An edge has no direction, and each listing counts.
    edge_types : array, optional
        For each edge a whole number, or a name. By default all are of one type.
    held_back : array of bool, optional
        The nodes whose labels are only for scoring.
    edge_weights : array, optional
        For each edge a number of 0 or more. An edge of weight 2 counts as two listings of it.
    unknown_nodes : {"error", "drop"}
        What to do with an edge to a row that is not there. ``n_dropped_edges`` counts the dropped.
    node_ids, feature_names, label_names, type_names : array, optional
        What results call each row, column, label and edge type. By default, its number.

    Examples
    --------
    >>> sw.Graph(np.eye(3), [0, -1, 1], [[0, 1], [1, 2]])
    Graph of 3 nodes and 2 edges
      features: 3, dense
      labels: 2 known, 0 held back, 1 unknown
      edge types: 1
    """

    features: Any
    labels: np.ndarray
    edges: np.ndarray
    edge_types: np.ndarray
    edge_weights: np.ndarray | None
    n_dropped_edges: int
    held_back: np.ndarray
    node_ids: np.ndarray | None
    feature_names: np.ndarray | None
    label_names: np.ndarray | None
    type_names: np.ndarray | None

    def __init__(
        self,
        features: Any,
        labels: Any,
        edges: Any,
        edge_types: Any = None,
        held_back: Any = None,
        *,
        edge_weights: Any = None,
        unknown_nodes: str = "error",
        node_ids: Any = None,
        feature_names: Any = None,
        label_names: Any = None,
        type_names: Any = None,
    ) -> None:
        if isinstance(features, pd.DataFrame) and feature_names is None:
            feature_names = features.columns
        features = _check_features(features)
        n_nodes, n_features = features.shape
        edges, kept = _check_edges(edges, n_nodes, drops_edges(unknown_nodes))
        labels, label_names = _numbered("labels", labels, label_names, (n_nodes, "node"), -1)
        edge_types = np.zeros(len(edges), np.uint8) if edge_types is None else edge_types
        edge_types, type_names = _numbered(
            "edge_types", edge_types, type_names, (len(edges), "edge"), 0
        )
        edge_weights = _check_weights(edge_weights, len(edges))
        n_listed, edges = len(edges), edges[kept]
        if n_dropped := n_listed - len(edges):
            note(f"Dropped {n_dropped:,} of {n_listed:,} edges, which lead to an unknown node.")
        vars(self).update(
            features=features,
            labels=labels,
            edges=np.ascontiguousarray(edges, edges.dtype if edges.dtype.kind == "i" else np.int64),
            edge_types=edge_types[kept],
            edge_weights=None if edge_weights is None else edge_weights[kept],
            n_dropped_edges=n_dropped,
            held_back=_check_mask(held_back, n_nodes),
            node_ids=_check_names("node_ids", node_ids, (n_nodes, "node")),
            feature_names=_check_names("feature_names", feature_names, (n_features, "feature")),
            label_names=label_names,
            type_names=type_names,
        )

    @property
    def n_nodes(self) -> int:
        return len(self.labels)

    @property
    def n_edges(self) -> int:
        return len(self.edges)

    def _summary(self) -> tuple[str, dict[str, str]]:
        labelled = self.labels >= 0
        n_held, n_labelled = (labelled & self.held_back).sum(), labelled.sum()
        layout = "dense" if isinstance(self.features, np.ndarray) else "sparse"
        edges = f"{self.n_edges:,}{' weighted' * (self.edge_weights is not None)} edges"
        dropped = f" ({self.n_dropped_edges:,} more were dropped)" * bool(self.n_dropped_edges)
        return f"Graph of {self.n_nodes:,} nodes and {edges}{dropped}", {
            "features": f"{self.features.shape[1]:,}, {layout}",
            "labels": f"{n_labelled - n_held:,} known, {n_held:,} held back, "
            f"{self.n_nodes - n_labelled:,} unknown",
            "edge types": f"{len(pd.unique(self.edge_types)):,}",
        }


def drops_edges(unknown_nodes: Any) -> bool:
    return check_choice("unknown_nodes", unknown_nodes, ("error", "drop")) == "drop"


def _array(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array ({error}). Give its rows one length.") from error


def _check_features(given: Any) -> Any:
    if hasattr(given, "tocsr"):
        check_dtype(given.dtype, "features")
        features = scipy.sparse.csr_array(given.tocsr())
    elif isinstance(given, pd.DataFrame):
        for name, dtype in given.dtypes.items():
            if dtype.kind not in "biuf":
                raise InputError(
                    f"The feature {quoted(name)} is not numeric. Encode it with pandas.get_dummies."
                )
        features = given.to_numpy(np.float64, na_value=np.nan)
    else:
        features = _array("features", given)
        check_dtype(features.dtype, "features")
    if features.ndim != 2 or not 0 < features.shape[0] <= _MOST_NODES:
        raise InputError(
            f"features has shape {features.shape}. Give a matrix with a row for each node, of "
            f"which there may be 1 to {_MOST_NODES:,}."
        )
    values = features if isinstance(features, np.ndarray) else features.data
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        entries = scipy.sparse.coo_array(features)
        at = np.isfinite(entries.data).argmin()
        raise InputError(
            f"features[{entries.row[at]}, {entries.col[at]}] is {entries.data[at]}. "
            "Replace it with a finite number."
        )
    return features


def _check_edges(given: Any, n_nodes: int, drop: bool) -> tuple[np.ndarray, slice | np.ndarray]:
    """The edges, and which of them to keep."""
    edges = _array("edges", given)
    if not edges.size:
        return np.empty((0, 2), np.int64), slice(None)
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iuf":
        raise InputError(
            f"edges has shape {edges.shape} and dtype {edges.dtype}. Give a row of two node "
            "numbers for each edge. For ids of other kinds, pass tables to read_graph."
        )
    if edges.dtype.kind == "f" or edges.min() < 0 or edges.max() >= n_nodes:
        bad = ~((edges >= 0) & (edges < n_nodes) & (edges == np.floor(edges))).all(axis=1)
        if drop:
            return edges, ~bad
        if bad.any():
            raise InputError(
                f"Row {bad.argmax()} of edges is {edges[bad.argmax()].tolist()}, which names a "
                f"node that is not there. Number the nodes from 0 to {n_nodes - 1}, or {DROP_CURE}."
            )
    return edges, slice(None)


def _check_weights(given: Any, n_edges: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = _vector("edge_weights", given, (n_edges, "edge"))
    check_dtype(weights.dtype, "edge_weights")
    weights = weights.astype(np.float64, copy=False)
    if not (good := (weights >= 0) & (weights <= MOST_WEIGHT)).all():
        raise InputError(
            f"edge_weights[{good.argmin()}] is {weights[good.argmin()]}. {WEIGHT_CURE}."
        )
    return weights


def _vector(name: str, given: Any, size: tuple[int, str]) -> np.ndarray:
    values = _array(name, given)
    if values.dtype.kind == "U":  # NumPy would turn a NaN among names into "nan"
        values = np.asarray(given, object)
    if values.shape != size[:1]:
        raise InputError(
            f"{name} has shape {values.shape}, but there are {size[0]:,} {size[1]}s. "
            f"Give one value for each {size[1]}."
        )
    return values


def _numbered(
    name: str, given: Any, names: Any, size: tuple[int, str], least: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Whole numbers from ``least`` up, and perhaps the name of each. A missing value is -1."""
    values = _vector(name, given, size)
    if values.dtype.kind not in "iu":
        codes, distinct = pd.factorize(values)
        found = pd.Index(list(distinct), tupleize_cols=False)
        if found.inferred_type == "boolean" or (
            found.dtype.kind in "iuf" and (found == found.to_numpy().round()).all()
        ):
            numbers = found.to_numpy(np.float64).clip(-(2**53), 2**53)
        elif found.dtype.kind == "f":
            raise InputError(f"{name} holds fractions. Give whole numbers or names.")
        else:
            numbers, named = np.full(len(found), -1), np.array([each != -1 for each in found], bool)
            if named.any():
                names, numbers[named] = sorted_labels(found[named], name)
        values = np.append(numbers, -1).astype(np.int64)[codes]
    if names is not None:
        names = _check_names(f"The names of {name}", names, (np.size(names), "name"))
    most = 2**53 if names is None else len(names) - 1
    if len(values) and (values.min() < least or values.max() > most):
        at = ((values < least) | (values > most)).argmax()
        raise InputError(
            f"{name}[{at}] is {np.asarray(given, object)[at]}. Give a whole number from 0"
            f"{'' if names is None else f' to {most}'}{', or -1 for unknown' * (least < 0)}."
        )
    return values, names


def _check_mask(given: Any, n_nodes: int) -> np.ndarray:
    if given is None:
        return np.zeros(n_nodes, bool)
    mask = _vector("held_back", given, (n_nodes, "node"))
    if mask.dtype != bool and not pd.Series(mask).isin([0, 1]).all():
        raise InputError("held_back must be True or False for each node, not a list of nodes.")
    return mask.astype(bool, copy=False)


def _check_names(name: str, given: Any, size: tuple[int, str]) -> np.ndarray | None:
    if given is None or not size[0]:
        return None
    names = plain_labels(_vector(name, given, size))
    if (repeated := pd.Index(names).duplicated()).any():
        raise InputError(f"{name} has {quoted(names[repeated.argmax()])} twice. Make them differ.")
    return names
