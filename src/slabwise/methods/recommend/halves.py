"""A half-step of ALS as one graph: out-blocks, local solves, Gram partials and their sum.

The Gram matrix is that of the rows just solved, so it serves both the objective and the next
half-step. Threads share one copy of the fixed factor, and need no out-blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize, Tasks
from slabwise.engine.flow import Flow
from slabwise.engine.passes import Memory
from slabwise.engine.state import PerTask, State
from slabwise.kernels.implicit import SOLVERS, gram_of, rated_loss
from slabwise.kernels.rows import realigned
from slabwise.methods.recommend.outblocks import Piece, gathered, out_blocks
from slabwise.store.sources import SparseSlab


class Rule(NamedTuple):
    """How a side's rows are solved. One side of the two ``measures`` the loss on the ratings."""

    solver: str
    alpha: float
    l2: float
    measures: bool


class Sums(NamedTuple):
    """A factor's Gram matrix, and its side's terms of the objective."""

    gram: np.ndarray
    loss: float


@dataclass
class Side:
    """The users or the items. Task t has the rows from ``bounds[t]`` to ``bounds[t + 1]``.

    On threads the ``blocks`` are views of ``whole``. On a cluster there are ``routes`` instead,
    and ``senders`` lists, for each block of the other side, the blocks here that it needs.
    """

    rule: Rule
    bounds: np.ndarray
    blocks: State
    whole: np.ndarray | None = None
    routes: State | None = None
    senders: list[list[int]] = field(default_factory=list)

    def factor(self) -> np.ndarray:
        return np.concatenate(self.blocks.fetch()) if self.whole is None else self.whole


def bounds_of(tasks: Tasks) -> np.ndarray:
    return np.array([0, *(spans[-1].slices.stop for spans in tasks)])


@dataclass(frozen=True)
class HalfStep:
    """A half-step's memory. ``held`` is both factors and all else that lasts through the fit."""

    held: int
    fixed_rows: int
    width: int
    itemsize: int
    on_cluster: bool
    whole_slices, min_slices = True, 1

    @property
    def seconds_per_cell(self) -> float:
        return 2e-9 * self.width

    def memory(self, size: SlabSize) -> Memory:
        gram = 8 * self.width**2
        scratch = 4 * gram + 8 * 600 * self.width + 48 * size.extents[0]
        if not self.on_cluster:
            return Memory(self.held, gram, scratch)
        # At worst a task is sent every row. The planner counts a partial at least twice a lane.
        sent = self.fixed_rows * (self.width * self.itemsize + 16)
        return Memory(3 * self.held // 2, gram + sent // 2, scratch + sent + 40 * size.cells)


def build_half_step(flow: Flow, solved: Side, fixed: Side, gram: Any) -> Any:
    """Solve every row of one side, given the other's Gram matrix. The result is `Sums`."""
    if fixed.routes is None:
        rows = flow.input(fixed.whole)
    else:
        blocks, routes = PerTask(flow.parts(fixed.blocks)), PerTask(flow.parts(fixed.routes))
        outboxes = flow.map(out_blocks, blocks, PerTask(fixed.bounds[:-1].tolist()), routes)
        rows = PerTask(flow.exchange(outboxes, fixed.senders))
    own = PerTask(flow.parts(solved.blocks), changed=True)
    results = flow.each(_solve_rows, own, rows, gram, solved.rule)
    flow.keep(solved.blocks, flow.pick(results, 0))
    return flow.tree(_add, flow.map(_gram_partial, PerTask(results)))


def build_gram(flow: Flow, side: Side) -> Any:
    """A side's `Sums` before any half-step, added up as a half-step would."""
    return flow.tree(_add, flow.map(_first_gram, PerTask(flow.parts(side.blocks))))


def _solve_rows(
    slabs: Iterator[SparseSlab],
    block: np.ndarray,
    fixed: np.ndarray | list[Piece],
    gram: np.ndarray,
    rule: Rule,
) -> tuple[np.ndarray, float]:
    fixed, places = gathered(fixed, block) if isinstance(fixed, list) else (realigned(fixed), None)
    loss, done = 0.0, 0
    for slab in slabs:
        run = (slab.offsets, slab.coords if places is None else places[slab.coords], slab.values)
        rows = block[done : done + len(slab.offsets) - 1]
        SOLVERS[rule.solver](run, fixed, gram, rule.alpha, rule.l2, rows)
        squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
        loss += rule.l2 * float(np.diff(slab.offsets) @ squares)
        if rule.measures:
            loss += rated_loss(run, fixed, rule.alpha, rows)
        done += len(rows)
    return block, loss


def _gram_partial(solved: tuple[np.ndarray, float]) -> Sums:
    return Sums(gram_of(solved[0]), solved[1])


def _first_gram(block: np.ndarray) -> Sums:
    return Sums(gram_of(block), 0.0)


def _add(left: Sums, right: Sums) -> Sums:
    return Sums(left.gram + right.gram, left.loss + right.loss)
