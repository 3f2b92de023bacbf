"""``FactorGraphModel``: the result of `fit_factor_graph`."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.settings import Engine, open_session
from slabwise.lookup import label_index
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import (
    read_history,
    read_member,
    write_history,
    write_members,
)
from slabwise.store.writing import new_store
from slabwise.views import Summarised, label_text

KIND = "factor-graph"
_MODES = ("node", "feature", "edge_type", "label")
_SMALL_FIELDS = ("accuracy", "f1", "cut_fraction", "cut_edges", "converged")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FactorGraphModel(Summarised):
    """The weights of a pairwise factor graph, and the labels that they give to its nodes.

    Attributes
    ----------
    predictions : numpy.ndarray
        Each node's likeliest label. A known label stays as it is.
    marginals : numpy.ndarray
        A row of probabilities for each node, in the order of ``classes``.
    classes : numpy.ndarray
        The known labels' distinct values, sorted.
    node_ids : numpy.ndarray or None
    accuracy, f1 : float or None
        On the held-back labels, if there are any. With two classes F1 is that of label 1, or
        else of the second. With more, it is the mean over the classes.
    node_weights : pandas.DataFrame
        A row for each feature, and a column for each class.
    intercept : pandas.Series
        For each class, what is added to every node's score. Zeros if none was fitted.
    edge_weights : pandas.DataFrame
        For each edge type, a symmetric table of classes: ``edge_weights.loc[type]``.
    parts, node_parts : int, numpy.ndarray
        The count of parts, and each node's.
    cut_fraction : float
        The share of the edges that join two parts.
    cut_edges : str
    history : list of float
        The gradient's size at each of the ``n_iter`` steps.
    converged : bool
        Whether the gradient fell under ``tol``, and the messages then settled.

    Examples
    --------
    >>> graph = sw.Graph([[1.0], [-1.0], [2.0]], ["cat", "dog", None], [])
    >>> sw.fit_factor_graph(graph).to_frame().round(2)  # doctest: +NORMALIZE_WHITESPACE
         label  p_cat  p_dog
    node
    0      cat   1.00   0.00
    1      dog   0.00   1.00
    2      cat   0.89   0.11
    """

    node_weights: pd.DataFrame
    intercept: pd.Series
    edge_weights: pd.DataFrame
    marginals: np.ndarray
    node_ids: np.ndarray | None
    accuracy: float | None
    f1: float | None
    node_parts: np.ndarray
    cut_fraction: float
    cut_edges: str
    history: list[float]
    converged: bool
    _shares: np.ndarray
    _weighted: bool

    @property
    def classes(self) -> np.ndarray:
        return self.node_weights.columns.to_numpy()

    @property
    def predictions(self) -> np.ndarray:
        return self.classes[self.marginals.argmax(axis=1)]

    @property
    def parts(self) -> int:
        return int(self.node_parts.max()) + 1

    @property
    def n_iter(self) -> int:
        return len(self.history)

    def predict(self, graph: Any, **options: Any) -> np.ndarray:
        """The likeliest label of each node of a graph. The arguments are `predict_marginals`'s."""
        return self.classes[self.predict_marginals(graph, **options).argmax(axis=1)]

    def predict_marginals(
        self,
        graph: Any,
        *,
        parts: int | None = None,
        partition: str = "metis",
        engine: Engine | None = None,
    ) -> np.ndarray:
        """The marginals of a `Graph` or an OpenCRF file, from its known labels and all its edges.

        Features, labels and edge types are matched by name, where they have names.
        """
        from slabwise.methods.factorgraph.labelling import label_graph

        with open_session(engine) as session:
            return label_graph(self, graph, parts, partition, session)

    def to_frame(self) -> pd.DataFrame:
        """A row for each node: its predicted ``label``, and ``p_<class>`` for each class."""
        index = label_index(self.node_ids, len(self.marginals), "node")
        frame = pd.DataFrame(
            self.marginals, index, [f"p_{name}" for name in self.classes], copy=True
        )
        frame.insert(0, "label", self.predictions)
        return frame

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        k, features = len(self.classes), self.node_weights.index
        types = self.edge_weights.index.get_level_values(0)[::k].to_numpy()
        names = None if isinstance(features, pd.RangeIndex) else features.to_numpy()
        arrays = {
            "node_weights": self.node_weights.to_numpy(),
            "edge_weights": self.edge_weights.to_numpy().reshape(-1, k, k),
            "marginals": self.marginals,
            "node_parts": self.node_parts,
            "shares": self._shares,
        }
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_members(location, **arrays)
            if self.intercept.any():  # a reader of version 1 would predict without it
                write_members(location, intercept=self.intercept.to_numpy())
                attributes |= {"format_version": 2, "has_intercept": True}
            write_history(location, self.history)
            labels = (self.node_ids, names, types if len(types) else None, self.classes)
            attributes |= write_labels(location, _MODES, labels)
            attributes["shape"] = [len(self.marginals), len(features), len(types), k]
            attributes |= {name: getattr(self, name) for name in _SMALL_FIELDS}
            attributes["weighted"] = self._weighted

    def _summary(self) -> tuple[str, dict[str, str]]:
        shown = ", ".join(map(label_text, self.classes[:10])) + ", ..." * (len(self.classes) > 10)
        fate = "dropped" if self.cut_edges == "drop" else "exchange messages"
        facts = {
            "classes": shown,
            "parts": f"{self.parts:,}"
            + f", with {self.cut_fraction:.1%} of the edges cut ({fate})" * (self.parts > 1),
            "gradient": f"{self.history[-1]:.2g} after {self.n_iter:,} steps "
            f"({'converged' if self.converged else 'not converged'})",
        }
        if self.accuracy is not None:
            facts["held-back labels"] = f"accuracy {self.accuracy:.4f}, F1 {self.f1:.4f}"
        return f"Factor graph model of {len(self.marginals):,} nodes", facts


def weight_frames(
    nodes: np.ndarray,
    intercept: np.ndarray,
    edges: np.ndarray,
    features: np.ndarray | None,
    types: Any,
    classes: Any,
) -> dict[str, Any]:
    columns = pd.Index(classes, name="label")
    pairs = pd.MultiIndex.from_product([types, classes], names=["edge_type", "neighbour"])
    return {
        "node_weights": pd.DataFrame(nodes, label_index(features, len(nodes), "feature"), columns),
        "intercept": pd.Series(intercept, columns, name="intercept"),
        "edge_weights": pd.DataFrame(edges.reshape(-1, len(classes)), pairs, columns),
    }


def read_factor_graph(header: Attributes) -> FactorGraphModel:
    read = functools.partial(read_member, header)
    n_nodes, n_features, n_types, k = header["shape"]
    node_ids, features, types, classes = read_labels(header)
    intercept = read("intercept", k) if header.get("has_intercept") else np.zeros(k)
    weights = read("node_weights", n_features, k), intercept, read("edge_weights", n_types, k, k)
    return FactorGraphModel(
        **weight_frames(*weights, features, () if types is None else types, classes),
        marginals=read("marginals", n_nodes, k),
        node_ids=node_ids,
        node_parts=read("node_parts", n_nodes),
        history=read_history(header),
        _shares=read("shares", n_types, k),
        _weighted=bool(header.get("weighted")),
        **{name: header[name] for name in _SMALL_FIELDS},
    )
