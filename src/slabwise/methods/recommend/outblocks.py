"""Out-blocks: the rows of a factor's block that each block of the other factor needs.

A block's own ratings say who needs its rows, so each task works out its routes by itself, once.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.flow import Flow
from slabwise.engine.state import PerTask, State
from slabwise.kernels.rows import aligned
from slabwise.store.sources import SparseSlab

Routes = dict[int, np.ndarray]
"""For each receiver, the ascending indices in the whole factor of the rows that it is sent."""


class Piece(NamedTuple):
    indices: np.ndarray
    rows: np.ndarray


def build_routes(flow: Flow, routes: State, other_bounds: np.ndarray) -> Any:
    """Leave each block's routes in ``routes``, and give the receivers of each."""
    found = flow.each(_find_routes, other_bounds)
    flow.keep(routes, found)
    return flow.map(_receivers, PerTask(found))


def senders_of(receivers: list[list[int]], n_receivers: int) -> list[list[int]]:
    senders: list[list[int]] = [[] for _ in range(n_receivers)]
    for sender, its_receivers in enumerate(receivers):
        for receiver in its_receivers:
            senders[receiver].append(sender)
    return senders


def _find_routes(slabs: Iterator[SparseSlab], other_bounds: np.ndarray) -> Routes:
    found = defaultdict(list)
    for slab in slabs:
        rows = np.arange(slab.slices.start, slab.slices.stop, dtype=np.uint32)
        rows = np.repeat(rows, np.diff(slab.offsets))
        receivers = np.searchsorted(other_bounds, slab.coords[:, 0], "right") - 1
        fresh = np.ones(len(rows), bool)  # a row's ratings ascend, so its repeats are neighbours
        fresh[1:] = (rows[1:] != rows[:-1]) | (receivers[1:] != receivers[:-1])
        rows, receivers = rows[fresh], receivers[fresh]
        order = np.argsort(receivers, kind="stable")
        distinct, starts = np.unique(receivers[order], return_index=True)
        for receiver, part in zip(distinct, np.split(rows[order], starts)[1:], strict=True):
            found[int(receiver)].append(part)
    return {receiver: np.concatenate(parts) for receiver, parts in found.items()}


def _receivers(routes: Routes) -> list[int]:
    return list(routes)


def out_blocks(block: np.ndarray, first: int, routes: Routes) -> dict[int, Piece]:
    """``block`` holds the factor's rows from ``first`` on."""
    return {receiver: Piece(rows, block[rows - first]) for receiver, rows in routes.items()}


def gathered(pieces: list[Piece], like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of ``pieces`` as one matrix, and a table from each row's index to its place."""
    indices = np.concatenate([np.empty(0, np.uint32), *(piece.indices for piece in pieces)])
    rows = aligned((len(indices), like.shape[1]), like.dtype, zero=False)
    np.concatenate([like[:0], *(piece.rows for piece in pieces)], out=rows)
    places = np.empty(int(indices.max(initial=0)) + 1, np.uint32)
    places[indices] = np.arange(len(indices), dtype=np.uint32)
    return rows, places
