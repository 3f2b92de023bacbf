"""The search for a model of counts, on a small table that stands for a model of higher rank.

A sum of Poisson counts is a Poisson count. So rows that load alike can be pooled, and a trial on
the pooled table takes a small share of the time of a read.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.engine.blocks import by_blocks, drawn_beside, over_blocks
from slabwise.engine.threads import row_blocks
from slabwise.kernels.losses import LEAST_MEAN, add_shares, weigh_counts
from slabwise.kernels.rows import aligned, padded, padded_width
from slabwise.methods.cp.mttkrp.halves import all_mttkrps, model_cells
from slabwise.methods.cp.starts.newton import Matrices

_MOST_CELLS = 1 << 16
_SAMPLED_ROWS, _SAMPLED_CELLS = 1024, 4096
_DENSE = 0.3  # of the cells: with more, products of whole matrices beat a visit to each
_TINY = 1e-100
_TIE = 1e-6
_DROPPED = 1e-4  # of the counts: the cells that hold least are taken as zeros
LEAST = 1e-4  # of a row's counts, for each component, so that it can soon win the row back
_MOMENTUM = 0.7
_STAGES = 3
_NOISE = 0.3  # in the logarithm of a merger's cost
_CLOSE = 1.15  # times the least deviance: a trial under this gets more sweeps
_LEAST_WORK = 12_000_000  # trials times cells times columns


def shares_of(matrices: Sequence[np.ndarray]) -> Matrices:
    """For each axis, the share of all counts that each row has from each component."""
    totals = np.array([matrix.sum(axis=0) for matrix in matrices]) + _TINY
    masses = totals.prod(axis=0)
    return [m * (masses / masses.sum() / own) for m, own in zip(matrices, totals, strict=True)]


def matrices_from(shares: Sequence[np.ndarray], total: float = 1.0) -> Matrices:
    """The model that has these shares of a ``total``."""
    lengths = (total * (shares[0].sum(axis=0) + _TINY)) ** (1 / len(shares))
    return [own * (lengths / (own.sum(axis=0) + _TINY)) for own in shares]


def split(
    matrices: Sequence[np.ndarray], count: int, rng: np.random.Generator, odds: Any = None
) -> Matrices:
    """With ``count`` more components: random variants of others, by default of the large ones."""
    odds = (np.sqrt(shares_of(matrices)[0].sum(axis=0)) if odds is None else odds) + _TINY
    parents = np.append(np.arange(len(odds)), rng.choice(len(odds), count, p=odds / odds.sum()))
    sizes = np.bincount(parents)[parents]
    draws = (drawn_beside(matrix, rng.random, len(sizes)) for matrix in matrices)
    pairs = zip(matrices, draws, strict=True)
    grown = [by_blocks(_varied, m[:, parents], own, sizes > 1) for m, own in pairs]
    return [grown[0] / sizes, *grown[1:]]


def _varied(rows: np.ndarray, draws: np.ndarray, which: np.ndarray) -> np.ndarray:
    return rows * np.where(which, 0.2 + 1.6 * draws, 1)


def held_bytes(extents: Sequence[int], width: int) -> int:
    cells = min(math.prod(min(length, width + 8) for length in extents), _MOST_CELLS)
    rows = sum(min(length, _SAMPLED_ROWS) for length in extents)
    return 8 * (cells * (6 + 2 * len(extents)) + 6 * rows * width)


def _sampled(shares: np.ndarray) -> np.ndarray:
    """Rows at even steps through the counts, scaled so that they stand for all."""
    if len(shares) <= _SAMPLED_ROWS:
        return shares[: len(shares)]
    firsts, totals = zip(*over_blocks(_counted, shares, range(len(shares))), strict=True)
    befores = dict(zip(firsts, np.cumsum([0, *totals]), strict=False))
    return np.vstack(over_blocks(_drawn_rows, shares, range(len(shares)), befores))


def _counted(rows: np.ndarray, places: range) -> list[tuple[int, float]]:
    return [(places.start, rows.sum())]


def _drawn_rows(rows: np.ndarray, places: range, befores: dict[int, float]) -> list[np.ndarray]:
    counts, before = rows.sum(axis=1), befores[places.start]
    ends, marks = before + counts.cumsum(), np.arange(0.5, _SAMPLED_ROWS) / _SAMPLED_ROWS
    marks = marks[(marks > before) & (marks <= ends[-1])]
    drawn, times = np.unique(ends.searchsorted(marks), return_counts=True)
    return [rows[drawn] * (times / _SAMPLED_ROWS / counts[drawn])[:, None]]


def _sampled_cells(cells: Sequence[np.ndarray], counts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Cells and counts that stand for all. They go by the root, so as to meet small components."""
    if len(counts) <= 2 * _SAMPLED_CELLS:
        return cells, counts
    ends = np.sqrt(counts).cumsum()
    marks = np.arange(0.5, _SAMPLED_CELLS) * (step := ends[-1] / _SAMPLED_CELLS)
    drawn, times = np.unique(ends.searchsorted(marks), return_counts=True)
    return [own[drawn] for own in cells], np.sqrt(counts[drawn]) * times * step


def mergers(
    shares: Sequence[np.ndarray], rank: int, rng: np.random.Generator | None = None
) -> np.ndarray:
    """A 0/1 matrix that adds up the components to ``rank``, two at a time.

    Two that differ along one axis only are one component. So the cost of a merger is what the axes
    tell of which a count came from, each by itself, less about what they tell together.
    """
    own = [_sampled(each).T for each in shares]
    starts, rows = np.cumsum([0, *(each.shape[1] for each in own[:-1])]), np.hstack(own)
    masses, pools = own[0].sum(axis=1) + _TINY, np.eye(len(rows))
    alone = np.add.reduceat(_xlogx(rows), starts, axis=1)

    def costs_with(r: int, others: slice) -> np.ndarray:
        both, a, b = rows[r] + rows[others], masses[r], masses[others]
        entropy = (a * np.log1p(b / a) + b * np.log1p(a / b))[:, None]
        untold = np.add.reduceat(_xlogx(both), starts, axis=1) - alone[r] - alone[others]
        untold = (untold / entropy).clip(0, 1)
        costs = entropy[:, 0] * (len(own) - 1 - untold.sum(axis=1) + untold.prod(axis=1))
        return costs * rng.lognormal(0, _NOISE, len(costs)) if rng else costs

    costs, left = np.full(pools.shape, np.inf), np.ones(len(rows), bool)
    for r in range(1, len(rows)):
        costs[r, :r] = costs_with(r, slice(r))
    for _ in range(len(rows) - rank):
        kept, gone = divmod(int(costs.argmin()), len(rows))
        for each in (rows, masses, pools):
            each[kept] += each[gone]
        alone[kept], left[gone] = np.add.reduceat(_xlogx(rows[kept]), starts), False
        costs[kept] = np.where(left, costs_with(kept, slice(None)), np.inf)
        costs[gone] = costs[:, gone] = costs[:, kept] = np.inf
    return pools[left].T


def _xlogx(x: np.ndarray) -> np.ndarray:
    return x * np.log(x + _TINY)


def _centres(shares: np.ndarray, count: int) -> np.ndarray:
    """Of groups of rows, by k-means in Hellinger's distance, from rows that lie far apart."""
    roots = np.sqrt(_sampled(shares))
    lengths = np.linalg.norm(roots, axis=1)
    units, gaps, centres = roots / (lengths[:, None] + _TINY), np.ones(len(roots)), []
    # Sampled rows have equal lengths, and without a tilt rounding would choose among them.
    tilted = lengths * np.linspace(1 + _TIE, 1, len(roots))
    for _ in range(count):
        centres.append(units[(gaps * tilted).argmax()])
        gaps = np.minimum(gaps, 1 + _TIE - units @ centres[-1])
    means = np.array(centres)
    for _ in range(5):
        means = np.eye(count)[(units @ means.T).argmax(axis=1)].T @ (roots * lengths[:, None])
        means /= np.linalg.norm(means, axis=1, keepdims=True) + _TINY
    return means


def _groups(rows: np.ndarray, places: range, centres: np.ndarray | None) -> np.ndarray:
    """With no ``centres``, each row stays by itself."""
    if centres is None:
        return np.array(places)
    nearest = ((np.sqrt(rows[own]) @ centres.T).argmax(axis=1) for own in row_blocks(len(rows)))
    return np.concatenate(list(nearest))


def _pool(rows: np.ndarray, places: range, centres: Any, other: Any, count: int) -> np.ndarray:
    groups = _groups(rows, places, centres)
    return np.column_stack([np.bincount(groups, column, count) for column in other.T])


def _spread(rows: np.ndarray, places: range, centres: Any, fractions: np.ndarray) -> np.ndarray:
    return fractions[_groups(rows, places, centres)] * rows.sum(axis=1, keepdims=True)


class PooledTable:
    """Its models are shares too, with the rows of all axes in one matrix."""

    def __init__(self, shares: Sequence[np.ndarray]) -> None:
        most = shares[0].shape[1] + 8
        while math.prod(min(len(own), most) for own in shares) > _MOST_CELLS:
            most -= 1
        self._shares, self._most = shares, most
        self._centres = [_centres(own, most) if len(own) > most else None for own in shares]
        pooled = self._pooled(shares)
        self.wide, self._ends = np.vstack(pooled), np.cumsum(list(map(len, pooled)))
        self._floors = LEAST * self.wide.sum(axis=1, keepdims=True) + _TINY
        cells = model_cells(matrices_from(pooled))
        ordered = np.sort(cells, axis=None)
        cells[cells < ordered[ordered.cumsum().searchsorted(_DROPPED)]] = 0
        self._cells = kept = np.nonzero(cells)
        offsets = kept[0].searchsorted(np.arange(len(cells) + 1)).astype(np.int64)
        self._run = offsets, np.column_stack(kept[1:]).astype(np.uint32), cells[kept]
        self._dense = cells if len(kept[0]) > _DENSE * cells.size else None
        self._sample = _sampled_cells(kept, cells[kept])

    def _pooled(self, shares: Sequence[np.ndarray]) -> Matrices:
        return [
            over_blocks(_pool, own, range(len(own)), centres, other, min(len(own), self._most))
            for own, centres, other in zip(self._shares, self._centres, shares, strict=True)
        ]

    def _axes(self, model: np.ndarray) -> Matrices:
        return [model[a:b] for a, b in itertools.pairwise([0, *self._ends])]

    def _swept(self, model: np.ndarray, n_sweeps: int) -> tuple[float, np.ndarray]:
        """EM. Gives the deviance before the last update, and the model after it."""
        rank, factors = model.shape[1], padded(model, np.float64)
        sums, previous = aligned(factors.shape), None
        views, own = (self._axes(factors), self._axes(sums)), factors[:, :rank]
        for sweep in range(n_sweeps):
            own[...] = model = np.maximum(model, self._floors)
            if previous is not None and sweep < n_sweeps - 2:
                own *= (model / previous) ** _MOMENTUM
            previous, sums[...] = model if sweep else None, 0
            totals = np.add.reduceat(own, [0, *self._ends[:-1]])
            own[: self._ends[0]] /= totals[1:].prod(axis=0)
            if self._dense is None:
                counts, means = self._run[2], add_shares(self._run, *views, 1.0)
                model = sums[:, :rank].copy()
            else:
                counts, means = self._dense, model_cells(axes := self._axes(own))
                model = own * np.vstack(all_mttkrps(counts / (means + LEAST_MEAN), axes))
        deviance, listed = weigh_counts(counts, means, 1.0, binary=False)
        return deviance + 2 * (totals[0].sum() - listed), model

    def _narrowed(
        self, model: np.ndarray, rank: int, rng: np.random.Generator | None
    ) -> tuple[float, np.ndarray]:
        step = max(math.ceil((model.shape[1] - rank) / _STAGES), 4)
        while model.shape[1] > rank + step:
            model = model @ mergers(self._axes(model), model.shape[1] - step, rng)
            model = self._swept(model, 4)[1]
        if model.shape[1] > rank:
            model = model @ mergers(self._axes(model), rank, rng)
        return self._swept(model, 8)

    def searched(
        self, rank: int, work: int, rng: np.random.Generator, rival: Matrices | None
    ) -> Matrices:
        """Shares for the rows that were pooled. ``work`` is a read's, in cells times columns.

        A trial adds components, from the wide model where the best one lacks counts or by
        splitting, and then merges or drops as many.
        """
        starts = [self._narrowed(self.wide, rank, None)[1]]
        starts += [np.vstack(self._pooled(shares_of(rival)))] if rival else []
        least, best = min((self._swept(start, 20) for start in starts), key=lambda own: own[0])
        wide_terms, spare = self._terms(self.wide, self._cells), self.wide.shape[1] - rank
        affordable = max(work // 4, _LEAST_WORK) // (len(self._run[2]) * padded_width(rank))
        for trial in range(min((rank - 1) * (2 if rival else 3), affordable)):
            count = min(1 + trial % 5, spare)
            if trial % 3 == 2:
                grown = np.vstack(shares_of(split(matrices_from(self._axes(best)), count, rng)))
            else:
                means = model_cells(self._matrices(best))[self._cells]
                lacking = np.log(self._run[2] / means) @ wide_terms
                odds = np.maximum(lacking, 1e-3 * np.abs(lacking).max()) + _TINY
                extra = rng.choice(len(odds), count, replace=False, p=odds / odds.sum())
                grown = np.hstack([best, self.wide[:, extra]])
            grown = self._swept(grown, 12)[1]
            for _ in range((count + 1) // 2 * (trial % 2)):
                grown = self._swept(self._without_one(grown, rng), 4)[1]
            cost, model = self._narrowed(grown, rank, rng)
            if cost < _CLOSE * least:
                cost, model = self._swept(model, 12)
            least, best = (cost, model) if cost < least else (least, best)
        return self._unpooled(np.maximum(best, self._floors))

    def _matrices(self, model: np.ndarray) -> Matrices:
        return matrices_from(self._axes(np.maximum(model, self._floors)))

    def _terms(self, model: np.ndarray, cells: Sequence[np.ndarray]) -> np.ndarray:
        """Each component's counts in each of these cells."""
        axes = zip(self._matrices(model), cells, strict=True)
        return functools.reduce(np.multiply, (matrix.take(rows, axis=0) for matrix, rows in axes))

    def _without_one(self, model: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A component that corrects several others merges with none, yet may be cheap to drop."""
        cells, counts = self._sample
        terms = self._terms(model, cells)
        parts = terms / (1.001 * terms.sum(axis=1, keepdims=True))
        costs = counts @ (-np.log(1 - parts) - parts)
        return np.delete(model, (costs * rng.lognormal(0, 2 * _NOISE, len(costs))).argmin(), axis=1)

    def _unpooled(self, model: np.ndarray) -> Matrices:
        rank, fractions = model.shape[1], np.zeros(self.wide.shape)
        fractions[:, :rank] = model / model.sum(axis=1, keepdims=True)
        return [
            by_blocks(_spread, own, range(len(own)), centres, rows)[:, :rank]
            for own, centres, rows in zip(
                self._shares, self._centres, self._axes(fractions), strict=True
            )
        ]
