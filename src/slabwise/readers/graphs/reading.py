"""``read_graph``."""

import os
from collections.abc import Sequence
from typing import Any

from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.files.paths import find_files, is_parquet
from slabwise.readers.graphs.columns import GraphColumns
from slabwise.readers.graphs.graph import Graph
from slabwise.readers.graphs.opencrf import read_opencrf
from slabwise.readers.options import Options


def read_graph(
    nodes: Any,
    edges: Any = None,
    *,
    node: str | None = None,
    label: str | bool | None = None,
    held_back: str | None = None,
    features: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    source: str | None = None,
    target: str | None = None,
    edge_type: str | None = None,
    edge_weight: str | None = None,
    unknown: Sequence[Any] | None = None,
    unknown_nodes: str = "error",
    index_base: int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    engine: Engine | None = None,
) -> Graph:
    """Read a network into memory, from OpenCRF text or from a table of nodes and one of edges.

    Parameters
    ----------
    nodes : path, glob or DataFrame
        A row for each node. With no ``edges``, the path of an OpenCRF text file.
    edges : path, glob or DataFrame, optional
        A row for each edge.
    node : str, optional
        The column of ids. By default one named ``node``, ``node_id`` or ``id``, or the first.
    label : str or False, optional
        Their column of labels. By default one named ``label``, ``class``, ``target`` or ``y``.
        False if there is none, as in a graph that is only to be predicted for.
    held_back : str, optional
        A column that is true where the label is only for scoring. By default ``held_back``.
    features : list of str, optional
        The columns to learn from. By default all the others.
    categorical : list of str, optional
        Columns whose values are categories. Each value becomes a feature of 0 or 1.
    source, target : str, optional
        The edges' columns of ids. By default those so named, or the first two.
    edge_type : str, optional
        Their column of types. By default one named ``type``, ``edge_type`` or ``relation``.
    edge_weight : str, optional
        Their column of weights. By default every edge has the weight 1.
    unknown : list, optional
        The labels that stand for none, as an empty cell does. By default ``?``, ``NA`` and the
        like, and -1 unless the only other label is 1.
    unknown_nodes : {"error", "drop"}
        What to do with an edge to a node that is not there. ``n_dropped_edges`` counts the dropped.
    index_base : {0, 1}, optional
        The first node's number in OpenCRF text. By default 1, unless the edges show it to be 0.
    encoding, decimal, sep, header
        As in `ingest`.
    engine : Engine, optional

    Returns
    -------
    Graph
        Its nodes are in the order of their rows.

    Examples
    --------
    >>> import pandas as pd
    >>> papers = pd.DataFrame({"id": ["a", "b"], "pages": [4, 9], "label": ["AI", None]})
    >>> sw.read_graph(papers, pd.DataFrame({"source": ["b"], "target": ["a"]})).edges.tolist()
    [[1, 0]]
    """
    options = Options(
        encoding=encoding, decimal=decimal, sep=sep, header=header, index_base=index_base
    )
    of_nodes = node, label, held_back, features, categorical
    columns = GraphColumns(*of_nodes, source, target, edge_type, edge_weight, unknown)
    with open_session(engine) as workspace:
        if edges is not None:
            from slabwise.readers.graphs.tables import read_tables

            return read_tables(nodes, edges, columns, options, unknown_nodes, workspace)
        for name, value in (
            columns._asdict() | {"decimal": decimal, "sep": sep, "header": header}
        ).items():
            if value is not None:
                raise InputError(
                    f"{name} (--{name.replace('_', '-')}) is for tables. Give the table of edges "
                    "too, or leave it out for OpenCRF text."
                )
        return _read_text(nodes, options, unknown_nodes, workspace)


def open_graph(graph: Any, workspace: Workspace) -> Graph:
    """A ``Graph`` as it is, or that of an OpenCRF file."""
    return graph if isinstance(graph, Graph) else _read_text(graph, Options(), "error", workspace)


def _read_text(name: Any, options: Options, unknown_nodes: str, workspace: Workspace) -> Graph:
    cure = "Tables need read_graph(nodes, edges), or --edges."
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"A graph is a slabwise.Graph or the path of OpenCRF text, not a "
            f"{type(name).__name__}. {cure}"
        )
    path, *others = find_files(name)
    if others or is_parquet(path):
        raise InputError(f"{name} is not one file of OpenCRF text. {cure}")
    return read_opencrf(path, options, unknown_nodes, workspace)
