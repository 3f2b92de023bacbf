"""A graph's parts, laid out as ``kernels.beliefs`` takes them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from slabwise.kernels.beliefs import CELL_ENDS
from slabwise.store.parts import StoredPart

ROW_MESSAGES = 16
"""Messages across the cut lie in the rows of one matrix, so many to a row that routes are short."""
_RUN = 1 << 16


class Network(NamedTuple):
    """A graph in a model's numbering. ``known`` has no held-back label, and is -1 in its place.

    ``strengths`` are the graph's ``edge_weights``, a name that here is the model's. With
    ``intercept`` there is a last feature that is 1 everywhere.
    """

    features: Any
    known: np.ndarray
    edges: np.ndarray
    edge_types: np.ndarray
    strengths: np.ndarray | None = None
    intercept: bool = False

    @property
    def n_features(self) -> int:
        return self.features.shape[1] + self.intercept

    def feature_rows(self, nodes: slice | np.ndarray) -> Any:
        """In float64, dense or sparse as the features are."""
        rows = self.features[nodes].astype(np.float64, copy=False)
        if not self.intercept:
            return rows
        ones = np.ones((rows.shape[0], 1))
        if isinstance(rows, np.ndarray):
            return np.hstack([rows, ones])
        return scipy.sparse.hstack([rows, scipy.sparse.csr_array(ones)], "csr")

    def edge_runs(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The edges, their types and their strengths, a few at a time."""
        for start in range(0, len(self.edges), _RUN):
            run = slice(start, start + _RUN)
            edges = self.edges[run]
            strengths = np.ones(len(edges)) if self.strengths is None else self.strengths[run]
            yield edges, self.edge_types[run], strengths

    def typical_strengths(self, n_types: int) -> np.ndarray:
        """For each type, the mean strength, with each edge counted by its own. With none, 1."""
        sums, squares = np.zeros((2, n_types))
        for _, types, strengths in self.edge_runs():
            sums += np.bincount(types, strengths, n_types)
            squares += np.bincount(types, strengths**2, n_types)
        return np.divide(squares, sums, np.ones(n_types), where=squares > 0)

    def count_kinds(self) -> int:
        """A bound on the distinct pairs of a type and a strength, or 0 with no strengths."""
        if self.strengths is None or not len(self.edges):
            return 0
        n_strengths = 1 + np.count_nonzero(np.diff(np.sort(self.strengths)))
        return min(int(n_strengths) * (int(self.edge_types.max()) + 1), len(self.edges))


class GraphPart(StoredPart):
    """Some nodes, numbered from 0, and the ends of edges that lie at them.

    ``ends`` is sorted by the part of the edge's other end, then by the edge's direction, and then
    by edge, so two parts list the edges between them in one order. A row (part, start, stop, count
    of first ends) of ``runs`` marks each such list. A row (node, kind) of ``loops`` is an edge from
    a node to itself. A row (part, sent, received, count) of ``links`` says at which rows of the
    boundary's matrix the messages to and from another part begin, and how many rows each takes.
    Each kind of edge in the part has an entry in ``types`` and in ``strengths``.
    """

    @functools.cached_property
    def features(self) -> Any:
        if "dense" in self.arrays:
            return self["dense"]
        content = (self["values"], self["columns"], self["offsets"])
        return scipy.sparse.csr_array(content, (len(self["known"]), int(self["width"][0])))

    @functools.cached_property
    def transposed(self) -> Any:
        return self.features.T

    @functools.cached_property
    def runs(self) -> dict[int, np.ndarray]:
        """The ends, by the part that they lead to."""
        return {other: self["ends"][start:stop] for other, start, stop, _ in self["runs"].tolist()}

    @functools.cached_property
    def first_ends(self) -> dict[int, tuple[int, int]]:
        """Where in each run they lie. An edge is counted at its first end, however it is cut."""
        return {
            other: (stop - start - n, stop - start)
            if other < self.number
            else (0, stop - start if other == self.number else n)
            for other, start, stop, n in self["runs"].tolist()
        }

    def sum_by_type(self, by_kind: np.ndarray, out: np.ndarray) -> None:
        """Add each kind's array, times its strength, to its type's."""
        if len(by_kind):
            sums = self._by_type @ by_kind.reshape(len(by_kind), -1)  # up to the part's last type
            out[: len(sums)] += sums.reshape(-1, *out.shape[1:])

    @functools.cached_property
    def _by_type(self) -> Any:
        starts = np.arange(len(self["types"]) + 1, dtype=np.int32)
        return scipy.sparse.csc_array((self["strengths"], self["types"], starts))

    @property
    def n_cells(self) -> int:
        return int(self["hubs"][-1, 2]) if len(self["hubs"]) else len(self["known"])


class Census(NamedTuple):
    """Counts for each part: its nodes, its features' bytes, its inner and cut ends, and its kinds.

    ``links`` has a row (part, part, count of edges) for each pair that kept edges join, in both
    orders, ascending.
    """

    nodes: np.ndarray
    feature_bytes: np.ndarray
    inner: np.ndarray
    cut: np.ndarray
    kinds: np.ndarray
    links: np.ndarray
    cut_fraction: float

    def link_rows(self, n_phases: int) -> np.ndarray:
        """Link n's messages lie from row ``result[n]`` to ``result[n + 1]`` of the boundary."""
        return np.append(0, np.cumsum(-(-n_phases * self.links[:, 2] // ROW_MESSAGES)))


def take_census(network: Network, node_parts: np.ndarray, n_parts: int, keep_cut: bool) -> Census:
    inner, cut = np.zeros((2, n_parts), np.int64)
    for start in range(0, len(network.edges), _RUN):
        homes = node_parts[network.edges[start : start + _RUN]].astype(np.int64)
        is_cut = homes[:, 0] != homes[:, 1]
        inner += np.bincount(homes[~is_cut].ravel(), minlength=n_parts)
        cut += np.bincount(homes[is_cut].ravel(), minlength=n_parts)
    features, nodes = network.features, np.bincount(node_parts, minlength=n_parts)
    if isinstance(features, np.ndarray):
        feature_bytes = 8 * network.n_features * nodes
    else:
        entries = np.bincount(node_parts, np.diff(features.indptr), n_parts).astype(np.int64)
        entries += nodes * network.intercept
        feature_bytes = (8 + features.indices.itemsize) * entries + 8 * nodes
    fraction = float(cut.sum() / max(network.edges.size, 1))
    cut *= keep_cut
    n_kinds = network.count_kinds() or int(network.edge_types.max(initial=0)) + 1
    links = edges_between(network.edges if keep_cut else network.edges[:0], node_parts).tocoo()
    pairs = np.column_stack([links.row, links.col, links.data])
    return Census(
        nodes, feature_bytes, inner, cut, (inner // 2 + cut).clip(0, n_kinds), pairs, fraction
    )


def edges_between(edges: np.ndarray, groups: np.ndarray, most: float = np.inf) -> Any:
    """The symmetric, sorted sparse matrix that counts the edges between two groups of nodes.

    It is None if the groups and the joined pairs of them are over ``most``.
    """
    shape = (int(groups.max()) + 1,) * 2
    matrix, step = scipy.sparse.csr_array(shape, dtype=np.int64), max(shape[0], 4 * _RUN)
    for start in range(0, len(edges), step):
        pairs = np.sort(groups[edges[start : start + step]].astype(np.int32))
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        matrix += scipy.sparse.csr_array((np.ones(len(pairs), np.int64), pairs.T), shape)
        if shape[0] + matrix.nnz > most:
            return None
    return (matrix + matrix.T).sorted_indices()


def cut_into_parts(
    network: Network, node_parts: np.ndarray, census: Census, n_phases: int, keep_cut: bool
) -> Iterator[dict[str, np.ndarray]]:
    """The arrays of each part. Edge e has the ends 2e and 2e + 1."""
    n_parts, links = len(census.nodes), _links_by_part(census, n_phases)
    end_nodes, places = network.edges.reshape(-1), np.empty(len(node_parts), np.uint32)
    groups = zip(
        _grouped(node_parts, n_parts), _grouped(node_parts[end_nodes], n_parts), strict=True
    )
    for number, (nodes, ends) in enumerate(groups):
        places[nodes] = np.arange(len(nodes))
        is_loop = end_nodes[ends] == end_nodes[ends ^ 1]
        loops, ends = ends[is_loop][::2], ends[~is_loop]
        others = node_parts[end_nodes[ends ^ 1]]
        downward = np.where(ends & 1, others > number, others < number)
        order = np.lexsort((downward, others)) if keep_cut else others == number
        ends, others = ends[order], others[order]
        kinds, types, strengths = _kinds(network, np.concatenate([ends, loops]) >> 1)
        cells, hubs = _cells(places[end_nodes[ends]], len(nodes))
        neighbours, starts, counts = np.unique(others, return_index=True, return_counts=True)
        n_first = np.bincount(others[ends & 1 == 0], minlength=n_parts)[neighbours]
        yield {
            "known": network.known[nodes],
            "ends": _columns(cells, kinds[: len(ends)]),
            "loops": _columns(places[end_nodes[loops]], kinds[len(ends) :]),
            "types": types.astype(np.int32),
            "strengths": strengths,
            "hubs": hubs,
            "runs": np.column_stack([neighbours, starts, starts + counts, n_first]),
            "links": links[number],
            **_feature_arrays(network.feature_rows(nodes)),
        }


def _kinds(network: Network, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each edge's kind, and each kind's type and strength, in the order that rounds meet them."""
    types = network.edge_types[edges]
    if network.strengths is None:
        kinds, distinct = pd.factorize(types)
        return kinds, distinct, np.ones(len(distinct))
    codes, strengths = pd.factorize(network.strengths[edges])
    kinds, distinct = pd.factorize((codes << 32) + types)
    return kinds, distinct & 0xFFFFFFFF, strengths[distinct >> 32]


def _links_by_part(census: Census, n_phases: int) -> list[np.ndarray]:
    (senders, receivers, _), rows = census.links.T, census.link_rows(n_phases)
    opposite = np.lexsort((senders, receivers))  # every link has one, so this lists them in turn
    links = np.column_stack([receivers, rows[:-1], rows[opposite], np.diff(rows)])
    return np.split(links, np.searchsorted(senders, np.arange(1, len(census.nodes))))


def _grouped(keys: np.ndarray, n_groups: int) -> Iterator[np.ndarray]:
    """The positions that hold each key, ascending."""
    bounds = [0, *np.bincount(keys, minlength=n_groups).cumsum()]
    order = np.argsort(keys, kind="stable")
    return (order[start:stop] for start, stop in itertools.pairwise(bounds))


def _columns(*columns: np.ndarray) -> np.ndarray:
    return np.stack(columns, axis=1, dtype=np.uint32, casting="unsafe")


def _cells(nodes: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """A cell for each end, given its node, and the table of hubs."""
    degrees = np.bincount(nodes, minlength=n_nodes)
    hubs = np.flatnonzero(degrees > CELL_ENDS)
    degrees, at_hubs = degrees[hubs], np.flatnonzero((degrees > CELL_ENDS)[nodes])
    at_hubs = at_hubs[np.argsort(nodes[at_hubs], kind="stable")]
    further = (degrees - 1) // CELL_ENDS
    stops = n_nodes + further.cumsum()
    turn = (np.arange(len(at_hubs)) - np.repeat(degrees.cumsum() - degrees, degrees)) // CELL_ENDS
    cells = nodes.copy()
    cells[at_hubs] = np.where(turn, np.repeat(stops, degrees) - turn, nodes[at_hubs])
    return cells, _columns(hubs, stops - further, stops)


def _feature_arrays(features: Any) -> dict[str, np.ndarray]:
    if isinstance(features, np.ndarray):
        return {"dense": np.ascontiguousarray(features)}
    return {
        "values": features.data,
        "columns": features.indices,
        "offsets": features.indptr,
        "width": np.array(features.shape[1:]),
    }
