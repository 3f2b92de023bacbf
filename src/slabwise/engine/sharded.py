"""Sharded rows: a tall matrix in blocks, each of which stays with the task that writes it.

On a cluster, a task that reads the matrix is sent only the rows that its slabs touch. Threads
share one array, so there nothing is routed or copied.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slabwise.engine.flow import Flow, Handle
from slabwise.engine.passes import Pass
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.state import PerTask, State
from slabwise.kernels.rows import aligned, gram_of, realigned

P = TypeVar("P")


class OutBlock(NamedTuple):
    """The rows of one block that one task needs, and their ascending indices in the matrix."""

    indices: np.ndarray
    rows: np.ndarray


class Routes(NamedTuple):
    """Who needs which rows. For each block, ``asked`` maps a reader to the indices that it needs.

    ``owners`` lists, for each reader, the blocks that it needs rows of.
    """

    asked: State
    owners: list[list[int]]


class LocalRows:
    """What `ShardedRows.rows_for` gave a task, as one aligned matrix ``rows``."""

    def __init__(self, given: np.ndarray | list[OutBlock], like: np.ndarray) -> None:
        """``like`` has the matrix's width and dtype, since a task may have been sent nothing."""
        self._places: np.ndarray | None = None
        if isinstance(given, np.ndarray):
            self.rows = realigned(given)
            return
        indices = np.concatenate([np.empty(0, np.uint32), *(each.indices for each in given)])
        self.rows = aligned((len(indices), like.shape[1]), like.dtype, zero=False)
        np.concatenate([like[:0], *(each.rows for each in given)], out=self.rows)
        self._places = np.empty(int(indices.max(initial=0)) + 1, np.uint32)
        self._places[indices] = np.arange(len(indices), dtype=np.uint32)

    def places(self, indices: Any) -> Any:
        """Where these rows of the whole matrix are in ``rows``. Neighbours stay neighbours."""
        return indices if self._places is None else self._places[indices]


class ShardedRows:
    """``matrix``, given up to the tasks of a run: task t owns ``bounds[t]`` to ``bounds[t + 1]``.

    A pass that uses it counts it in its ``Memory``, and on a cluster the rows that are sent too.
    """

    def __init__(self, session: Session, matrix: np.ndarray, bounds: Sequence[int]) -> None:
        self._session, self._bounds = session, [int(bound) for bound in bounds]
        self._blocks = session.state([matrix[a:b] for a, b in itertools.pairwise(self._bounds)])
        self._whole = None if session.on_cluster else matrix

    def routes(self, run: Run, touched: Callable[..., np.ndarray], *args: Any) -> Routes | None:
        """Find, once, the rows that each task of ``run`` needs. Threads need no routes.

        ``touched(slab, *args)`` gives the indices of a slab's rows, in any order.
        """
        if self._whole is not None:
            return None
        n_blocks = len(self._bounds) - 1
        wanted = self._session.state([{} for _ in run.layout.tasks])
        asked = self._session.state([{} for _ in range(n_blocks)])

        def find(flow: Flow) -> Any:
            found = flow.each(_wanted_rows, tuple(self._bounds), touched, *args)
            flow.keep(wanted, found)
            return flow.map(list, PerTask(found))

        def ask(flow: Flow) -> Any:
            requests = flow.exchange(flow.parts(wanted), readers)
            flow.keep(asked, flow.map(_asked_rows, PerTask(readers), PerTask(requests)))
            flow.keep(wanted, flow.map(dict))

        owners: list[list[int]] = run.compute(find)
        readers: list[list[int]] = [[] for _ in range(n_blocks)]
        for reader, its_owners in enumerate(owners):
            for owner in its_owners:
                readers[owner].append(reader)
        run.compute(ask)
        return Routes(asked, owners)

    def rows_for(self, flow: Flow, routes: Routes | None) -> Any:
        """An argument that brings each task its rows, which it opens as `LocalRows`."""
        if routes is None:
            return flow.input(self._whole)
        firsts, asked = PerTask(self._bounds[:-1]), PerTask(flow.parts(routes.asked))
        outboxes = flow.map(_out_blocks, self.blocks(flow), firsts, asked)
        return PerTask(flow.exchange(outboxes, routes.owners))

    def blocks(self, flow: Flow) -> PerTask:
        """An argument that gives each task its own block, to read."""
        return PerTask(flow.parts(self._blocks))

    def update(
        self, flow: Flow, a_pass: Pass[P], *args: Any, also: Sequence[State] = ()
    ) -> Handle[P]:
        """One read, in which ``fold(slabs, block, *args)`` overwrites its task's block.

        Its parts of the states ``also`` follow ``block``, and it may change those too. Later
        graphs see the changes. To read the matrix in the same graph, update its `spare`.
        """
        states = [self._blocks, *also]
        step: Any = functools.partial(_fold_in_place, a_pass.fold, len(states))
        step.__name__ = a_pass.fold.__name__
        results = flow.each(step, *(PerTask(flow.parts(s), changed=True) for s in states), *args)
        for number, state in enumerate(states):
            flow.keep(state, flow.pick(results, number))
        return flow.tree(a_pass.merge, flow.pick(results, len(states)))

    def spare(self) -> "ShardedRows":
        """Blocks to write while these are read. On a cluster an update writes to copies anyway."""
        if self._whole is None:
            return self
        matrix = aligned(self._whole.shape, self._whole.dtype, zero=False)
        return ShardedRows(self._session, matrix, self._bounds)

    def gram(self, flow: Flow) -> Handle[np.ndarray]:
        """``matrixᵀ matrix`` in float64, as a tree over the blocks."""
        return flow.tree(operator.add, flow.map(gram_of, self.blocks(flow)))

    def gather(self) -> np.ndarray:
        """The matrix, in this process. On threads it is no copy, so later updates change it."""
        return np.concatenate(self._blocks.fetch()) if self._whole is None else self._whole

    def discard(self, flow: Flow) -> None:
        """Give the rows up once this graph has run, so that a cluster does not send them back."""
        flow.keep(self._blocks, flow.map(tuple))
        self._whole = None


def _wanted_rows(
    slabs: Iterator[Any], bounds: tuple[int, ...], touched: Callable[..., np.ndarray], *args: Any
) -> dict[int, np.ndarray]:
    """For each block that the slabs touch, the ascending indices of those rows."""
    needed = np.zeros(bounds[-1], bool)
    for slab in slabs:
        needed[touched(slab, *args)] = True
    indices = np.flatnonzero(needed).astype(np.uint32)
    by_block = np.split(indices, np.searchsorted(indices, bounds[1:-1]))
    return {block: rows for block, rows in enumerate(by_block) if len(rows)}


def _asked_rows(readers: list[int], requests: list[np.ndarray]) -> dict[int, np.ndarray]:
    return dict(zip(readers, requests, strict=True))


def _out_blocks(block: np.ndarray, first: int, asked: dict[int, np.ndarray]) -> dict[int, OutBlock]:
    return {reader: OutBlock(rows, block[rows - first]) for reader, rows in asked.items()}


def _fold_in_place(fold: Callable[..., Any], n_changed: int, slabs: Any, *args: Any) -> tuple:
    return *args[:n_changed], fold(slabs, *args)
