"""Which part each node goes to.

METIS takes some 300 bytes for each node and edge, which is more than learning does. So the nodes of
a large graph are first merged into clusters. METIS cuts the small graph of those, and then smaller
and smaller clusters move to the parts that most of their edges lead to. That takes far less.
A budget too small even for that is refused, so the budget never changes the result.
Where METIS is not installed, the default parts are runs of clusters in breadth-first order.
"""

import importlib.util
from typing import Any

import numpy as np
import scipy.sparse

from slabwise.errors import InputError, note
from slabwise.kernels.clusters import move_groups
from slabwise.machine import return_freed_memory
from slabwise.methods.factorgraph.parts import Network, edges_between

PARTITIONS = ("metis", "random")
_BY_CLUSTERS = "clusters"
_PART_SIZE = 400_000  # nodes and edges: a part's beliefs then stay in the cache
_MOST_PARTS = 256
_SMALL_GRAPH = 50_000  # nodes and edges that METIS is given as they are
_SHRINKING = 16  # the graph of clusters is this much smaller
_GROWTH = 6  # of the largest cluster, from one level to the next
_CLUSTERS_A_PART = 8
_ROUNDS = 4
_FEW = 0.05  # of the nodes: after a round that moves so few, another gains little
_METIS_BYTES = 300  # for each node and edge that it is given
_IMBALANCE = 1.03  # as METIS allows


def default_parts(network: Network, n_classes: int) -> int:
    """A power of two. Each distinct strength of an edge needs a table of classes by classes."""
    size = len(network.known) + len(network.edges) + network.count_kinds() * n_classes**2 // 8
    return min(1 << ((size - 1) // _PART_SIZE).bit_length(), _MOST_PARTS)


def default_partition(n_parts: int, partition: str) -> str:
    """Parts that nobody asked for must not need METIS, which has no wheel for some systems."""
    if n_parts == 1 or partition != "metis" or importlib.util.find_spec("pymetis"):
        return partition
    note(
        f"METIS is not installed, so the graph is cut into {n_parts:,} parts by its clusters. "
        "Slabwise's graph extra would cut fewer edges."
    )
    return _BY_CLUSTERS


def partition_bytes(network: Network, parts: int, partition: str) -> int:
    """The most that `split_nodes` holds."""
    n_nodes, n_edges = len(network.known), len(network.edges)
    if parts == 1 or partition == "random":
        return 2 * n_nodes
    cut_by_metis = min(n_nodes + n_edges, max((n_nodes + n_edges) // _SHRINKING, _SMALL_GRAPH))
    return 80 * n_nodes + 28 * n_edges + _METIS_BYTES * cut_by_metis


def split_nodes(
    network: Network, parts: int, partition: str, rng: np.random.Generator
) -> np.ndarray:
    """Each node's part. There are at most ``parts``, and none is empty."""
    n_nodes, edges = len(network.known), network.edges
    n_parts = min(parts, n_nodes)
    dtype = np.min_scalar_type(n_parts)
    if n_parts == 1:
        return np.zeros(n_nodes, dtype)
    if partition == "random":
        return rng.permutation(np.resize(np.arange(n_parts, dtype=dtype), n_nodes))
    pymetis = None if partition == _BY_CLUSTERS else _import_metis(n_parts)
    if n_parts > n_nodes // 2 or not len(edges):  # METIS would leave parts empty, and complain
        return (np.arange(n_nodes) * n_parts // n_nodes).astype(dtype)
    if pymetis and n_nodes + len(edges) <= _SMALL_GRAPH:
        found = _metis(pymetis, edges_between(edges, np.arange(n_nodes)), None, n_parts, rng)
    else:
        found = _by_clusters(pymetis, n_nodes, edges, n_parts, rng)
    return_freed_memory()
    return _renumbered(found).astype(dtype)


def _import_metis(n_parts: int) -> Any:
    try:
        import pymetis
    except ImportError as error:
        raise InputError(
            f"Cutting the graph into {n_parts:,} parts needs METIS. Install Slabwise's graph extra "
            '(pip install "slabwise[graph]"), or pass parts=1 or partition="random".'
        ) from error
    return pymetis


def _metis(
    pymetis: Any, matrix: Any, sizes: np.ndarray | None, n_parts: int, rng: np.random.Generator
) -> np.ndarray:
    """METIS crashes on loops and on one-way or repeated edges, of which ``matrix`` has none."""
    dtype = pymetis.zero_copy_dtype()
    starts, neighbours, counts = (
        each.astype(dtype) for each in (matrix.indptr, matrix.indices, matrix.data)
    )
    del matrix
    found = pymetis.part_graph(
        n_parts,
        pymetis.CSRAdjacency(starts, neighbours),
        vweights=None if sizes is None else sizes.astype(dtype),
        eweights=counts if len(counts) else None,
        options=pymetis.Options(seed=int(rng.integers(2**31))),
    )
    return np.asarray(found.vertex_part)


def _by_clusters(
    pymetis: Any, n_nodes: int, edges: np.ndarray, n_parts: int, rng: np.random.Generator
) -> np.ndarray:
    neighbours = _neighbours(n_nodes, edges)
    room = max((n_nodes + len(edges)) // _SHRINKING, _SMALL_GRAPH)
    levels, matrix = [np.arange(n_nodes, dtype=np.int32)], None
    most, largest = 1, n_nodes // (_CLUSTERS_A_PART * n_parts)
    while matrix is None and most < largest:
        most = min(most * _GROWTH, largest)
        levels.append(_merged(neighbours, levels[-1], most, rng))
        matrix = edges_between(edges, levels[-1], room)
    sizes = np.bincount(levels[-1])
    if matrix is None:  # with very many parts, and no structure to find
        parts = _in_runs(np.arange(len(sizes)), sizes, n_parts)[levels[-1]]
    elif pymetis is None:
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
        parts = _in_runs(order, sizes, n_parts)[levels[-1]]
    else:
        parts = _metis(pymetis, matrix, sizes, n_parts, rng)[levels[-1]]
    most = int(_IMBALANCE * n_nodes / n_parts) + 1
    while levels:
        clusters = levels.pop()
        labels = np.empty(clusters.max() + 1, np.int32)
        labels[clusters] = parts
        _propagate(neighbours, clusters, labels, most, rng)
        parts = labels[clusters]
    return parts


def _in_runs(order: np.ndarray, sizes: np.ndarray, n_parts: int) -> np.ndarray:
    """Each cluster's part, when the clusters in that order are cut into runs of equal size."""
    parts = np.empty_like(sizes)
    parts[order] = (sizes[order].cumsum() - sizes[order]) * n_parts // sizes.sum()
    return parts


def _neighbours(n_nodes: int, edges: np.ndarray) -> Any:
    ends = tuple(edges[:, end].astype(np.int32) for end in (0, 1))
    matrix = scipy.sparse.csr_array((np.ones(len(edges), bool), ends), (n_nodes, n_nodes))
    del ends
    return matrix + matrix.T


def _merged(
    neighbours: Any, clusters: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Each node's cluster, after ``clusters`` have merged into ones of about ``most`` nodes."""
    labels = np.arange(clusters.max() + 1, dtype=np.int32)
    wishes = _propagate(neighbours, clusters, labels, most, rng)
    # What is left alone, as a full hub's leaves are, joins others that had the same wish.
    alone = np.flatnonzero((np.bincount(labels) == 1)[labels])
    alone = alone[np.argsort(wishes[alone], kind="stable")]
    batches = np.bincount(clusters)[alone].cumsum() // most
    firsts = (np.diff(batches, prepend=-1) != 0) | (np.diff(wishes[alone], prepend=-2) != 0)
    labels[alone] = labels[alone[firsts]][firsts.cumsum() - 1]
    return _renumbered(labels)[clusters]


def _propagate(
    neighbours: Any, clusters: np.ndarray, labels: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Rounds of `move_groups`, in a random order, since a regular one grows long thin clusters.

    The edges are put in that order once, so that a round reads them in sequence.
    """
    order = rng.permutation(np.arange(len(labels), dtype=np.int32))
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order))
    groups = turns[clusters]
    sizes = np.bincount(groups).astype(np.int32)
    rows = neighbours[np.argsort(groups, kind="stable")]
    starts = rows.indptr[np.append(0, sizes.cumsum())].astype(np.int64)
    others, found = groups[rows.indices], labels[order]
    del rows
    for _ in range(_ROUNDS):
        before = found.copy()
        wishes = move_groups(starts, others, sizes, found, most)
        if sizes[found != before].sum() < _FEW * len(clusters):
            break
    labels[order] = found
    return wishes[turns]


def _renumbered(labels: np.ndarray) -> np.ndarray:
    """From 0, with no gaps."""
    return ((np.bincount(labels) > 0).cumsum(dtype=np.int32) - 1)[labels]
