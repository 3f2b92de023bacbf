"""A graph's parts, laid out as ``kernels.beliefs`` takes them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from slabwise.kernels.beliefs import CELL_ENDS
from slabwise.store.parts import StoredPart

ROW_MESSAGES = 16
"""Messages across the cut lie in the rows of one matrix, so many to a row that routes are short."""
_RUN = 1 << 16


class Network(NamedTuple):
    """A graph in a model's numbering. ``known`` has no held-back label, and is -1 in its place."""

    features: Any
    known: np.ndarray
    edges: np.ndarray
    edge_types: np.ndarray


class GraphPart(StoredPart):
    """Some nodes, numbered from 0, and the ends of edges that lie at them.

    ``ends`` is sorted by the part of the edge's other end, then by the edge's direction, and then
    by edge, so two parts list the edges between them in one order. A row (part, start, stop, count
    of first ends) of ``runs`` marks each such list. A row (node, type) of ``loops`` is an edge from
    a node to itself. A row (part, sent, received, count) of ``links`` says at which rows of the
    boundary's matrix the messages to and from another part begin, and how many rows each takes.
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

    @property
    def n_cells(self) -> int:
        return int(self["hubs"][-1, 2]) if len(self["hubs"]) else len(self["known"])


class Census(NamedTuple):
    """Counts for each part: its nodes, its features' bytes, and its inner and cut ends.

    ``links`` has a row (part, part, count of edges) for each pair that kept edges join, in both
    orders, ascending.
    """

    nodes: np.ndarray
    feature_bytes: np.ndarray
    inner: np.ndarray
    cut: np.ndarray
    links: np.ndarray
    cut_fraction: float

    def link_rows(self, n_phases: int) -> np.ndarray:
        """Link n's messages lie from row ``result[n]`` to ``result[n + 1]`` of the boundary."""
        return np.append(0, np.cumsum(-(-n_phases * self.links[:, 2] // ROW_MESSAGES)))


def take_census(network: Network, node_parts: np.ndarray, n_parts: int, keep_cut: bool) -> Census:
    inner, cut = np.zeros((2, n_parts), np.int64)
    links = scipy.sparse.csr_array((n_parts, n_parts), dtype=np.int64)
    for start in range(0, len(network.edges), _RUN):
        homes = node_parts[network.edges[start : start + _RUN]].astype(np.int64)
        is_cut = homes[:, 0] != homes[:, 1]
        inner += np.bincount(homes[~is_cut].ravel(), minlength=n_parts)
        cut += np.bincount(homes[is_cut].ravel(), minlength=n_parts)
        if keep_cut:
            links += scipy.sparse.csr_array(
                (np.ones(is_cut.sum(), int), homes[is_cut].T), links.shape
            )
    features, nodes = network.features, np.bincount(node_parts, minlength=n_parts)
    if isinstance(features, np.ndarray):
        feature_bytes = 8 * features.shape[1] * nodes
    else:
        entries = np.bincount(node_parts, np.diff(features.indptr), n_parts).astype(np.int64)
        feature_bytes = (8 + features.indices.itemsize) * entries + 8 * nodes
    fraction = float(cut.sum() / max(network.edges.size, 1))
    links = (links + links.T).sorted_indices().tocoo()
    pairs = np.column_stack([links.row, links.col, links.data])
    return Census(nodes, feature_bytes, inner, cut * keep_cut, pairs, fraction)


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
        cells, hubs = _cells(places[end_nodes[ends]], len(nodes))
        neighbours, starts, counts = np.unique(others, return_index=True, return_counts=True)
        n_first = np.bincount(others[ends & 1 == 0], minlength=n_parts)[neighbours]
        yield {
            "known": network.known[nodes],
            "ends": _columns(cells, network.edge_types[ends >> 1]),
            "loops": _columns(places[end_nodes[loops]], network.edge_types[loops >> 1]),
            "hubs": hubs,
            "runs": np.column_stack([neighbours, starts, starts + counts, n_first]),
            "links": links[number],
            **_feature_arrays(network.features[nodes]),
        }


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
        return {"dense": np.ascontiguousarray(features, np.float64)}
    return {
        "values": features.data.astype(np.float64, copy=False),
        "columns": features.indices,
        "offsets": features.indptr,
        "width": np.array(features.shape[1:]),
    }
