"""Which part each node goes to."""

from typing import Any

import numpy as np
import scipy.sparse

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.machine import return_freed_memory
from slabwise.readers.graphs.graph import Graph
from slabwise.sizes import bytes_text

PARTITIONS = ("metis", "random")
_PART_SIZE = 400_000  # nodes and edges: a part's beliefs then stay in the cache
_MOST_PARTS = 256
_METIS_BYTES = 300  # for each node and edge, on a graph with no good cut


def default_parts(n_nodes: int, n_edges: int) -> int:
    """A power of two."""
    return min(1 << ((n_nodes + n_edges - 1) // _PART_SIZE).bit_length(), _MOST_PARTS)


def split_nodes(
    graph: Graph, parts: int | None, partition: str, rng: np.random.Generator, session: Session
) -> np.ndarray:
    """Each node's part. There are at most ``parts``, and none is empty."""
    n_nodes, edges = graph.n_nodes, graph.edges
    n_parts = min(parts or default_parts(n_nodes, len(edges)), n_nodes)
    dtype = np.min_scalar_type(n_parts)
    if n_parts == 1:
        return np.zeros(n_nodes, dtype)
    if partition == "random":
        return rng.permutation(np.resize(np.arange(n_parts, dtype=dtype), n_nodes))
    pymetis = _import_metis(n_parts)
    if n_parts > n_nodes // 2 or not len(edges):  # METIS would leave parts empty, and complain
        return (np.arange(n_nodes) * n_parts // n_nodes).astype(dtype)
    if (needed := _METIS_BYTES * (n_nodes + len(edges))) > session.memory:
        note(
            f"METIS may take about {bytes_text(needed)} in this process while it cuts the graph, "
            'and the budget cannot bound that. partition="random" (--partition random) takes '
            "next to none."
        )
    found = _metis(pymetis, n_nodes, edges, n_parts, int(rng.integers(2**31)))
    return_freed_memory()
    return np.unique(found, return_inverse=True)[1].astype(dtype)


def _import_metis(n_parts: int) -> Any:
    try:
        import pymetis
    except ImportError as error:
        raise InputError(
            f"Cutting the graph into {n_parts:,} parts needs METIS. Install Slabwise's graph extra "
            '(pip install "slabwise[graph]"), or pass parts=1 or partition="random".'
        ) from error
    return pymetis


def _metis(pymetis: Any, n_nodes: int, edges: np.ndarray, n_parts: int, seed: int) -> np.ndarray:
    """METIS crashes on loops and on one-way or repeated edges. A repeat becomes a weight."""
    first, second = edges[edges[:, 0] != edges[:, 1]].T
    matrix = scipy.sparse.csr_array((np.ones(len(first), np.int32), (first, second)), [n_nodes] * 2)
    matrix = matrix + matrix.T
    starts, neighbours, weights = (
        each.astype(pymetis.zero_copy_dtype())
        for each in (matrix.indptr, matrix.indices, matrix.data)
    )
    del matrix, first, second
    adjacency, options = pymetis.CSRAdjacency(starts, neighbours), pymetis.Options(seed=seed)
    found = pymetis.part_graph(n_parts, adjacency, eweights=weights, options=options)
    return np.asarray(found.vertex_part)
