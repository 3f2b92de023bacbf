"""The start for counts: fit twice the components, then merge those that are most alike.

From a random start, EM spends several components on one large pattern and one on several small
ones. With components to spare it finds the small ones too.
"""

import math
from collections.abc import Sequence

import numpy as np

from slabwise.engine.blocks import over_blocks
from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.methods.cp.constraints.base import started
from slabwise.methods.cp.factors import as_factor
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.base import Start, searching
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.sources import Source

_FIRST_SWEEPS, _STAGE_SWEEPS, _STAGES = 25, 5, 4
_SAMPLED_ROWS = 1024


class MergingStart(Start):
    name = "merging"

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        held = 8 * sum(source.extents) * (4 * _grown(max(ranks)) + 2 * sum(ranks))
        return list(loss.sweeps(source, (_grown(max(ranks)),), True, held))

    def widest(self, rank: int) -> int:
        return _grown(rank)

    def states(
        self,
        problem: Problem,
        ranks: Sequence[int],
        count: int,
        session: Session,
        layout: Layout | None,
    ) -> list[Iterate]:
        found = {}
        with (
            searching(problem, session, layout) as wide,
            session.progress("Searching", None) as progress,
        ):
            (state,) = super().states(wide, [_grown(max(ranks))], 1, session, None)
            state = _swept(wide, state, _FIRST_SWEEPS, progress)
            for rank in sorted(ranks, reverse=True):
                found[rank] = state = _narrowed(wide, state, rank, progress)
        states = []
        for rank in ranks:
            axes = zip(problem.constraints, found.pop(rank).matrices, strict=True)
            own = [m if c.is_entrywise else started(c, m) for c, m in axes]
            states.append(Iterate(list(map(as_factor, own)), rank))
            states += super().states(problem, [rank], count - 1, session, None)
        return states


def _grown(rank: int) -> int:
    return max(2 * rank, 8)


def _swept(problem: Problem, state: Iterate, n_sweeps: int, progress: Progress) -> Iterate:
    states, stepper = [state], Momentum(-1, problem.constraints, problem.run.layout.threads)
    del state
    als(problem, states, Stop(n_sweeps, 0), stepper, progress=progress)
    return Iterate(states[0].onward, states[0].rank, penalty=states[0].penalty)


def _narrowed(problem: Problem, state: Iterate, rank: int, progress: Progress) -> Iterate:
    step = math.ceil((state.rank - rank) / _STAGES)
    while state.rank > rank:
        count = max(state.rank - step, rank)
        state = Iterate(list(map(as_factor, merged(state.matrices, count))), count)
        if count > rank:
            state = _swept(problem, state, _STAGE_SWEEPS, progress)
    return state


def merged(matrices: Sequence[np.ndarray], rank: int) -> Matrices:
    """Pool the counts of two components at a time: of the two that lose least likelihood so."""
    totals = np.array([matrix.sum(axis=0) for matrix in matrices])
    masses = totals.prod(axis=0)
    scales = masses / np.where(totals > 0, totals, np.inf)
    shares = np.hstack([_sampled(m, s).T for m, s in zip(matrices, scales, strict=True)])
    pools, ndim = np.eye(len(masses)), len(matrices)

    def likelihood(own: np.ndarray, mass: np.ndarray) -> np.ndarray:
        return _xlogx(own).sum(axis=-1) - (ndim - 1) * _xlogx(mass)

    def costs_with(r: int) -> np.ndarray:
        own = alone[r] + alone - likelihood(shares[r] + shares, masses[r] + masses)
        return np.where(pools.any(axis=0) & (np.arange(len(own)) != r), own, np.inf)

    alone = likelihood(shares, masses)
    costs = np.array([costs_with(r) for r in range(len(masses))])
    for _ in range(len(masses) - rank):
        kept, gone = np.unravel_index(costs.argmin(), costs.shape)
        for each in (shares, masses, pools.T):
            each[kept] += each[gone]
        pools[:, gone], costs[gone], costs[:, gone] = 0, np.inf, np.inf
        alone[kept] = likelihood(shares[kept], masses[kept])
        costs[kept] = costs[:, kept] = costs_with(int(kept))
    left = pools.any(axis=0)
    pools = pools[:, left] * np.maximum(masses[left], np.finfo(float).tiny) ** (1 / ndim - 1)
    return [
        matrix @ (scale[:, None] * pools) for matrix, scale in zip(matrices, scales, strict=True)
    ]


def _sampled(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Rows drawn in proportion to their counts, and scaled so that they stand for all."""
    if len(matrix) <= _SAMPLED_ROWS:
        return matrix[: len(matrix)] * scales
    firsts, totals = zip(*over_blocks(_counted, matrix, range(len(matrix)), scales), strict=True)
    befores = dict(zip(firsts, np.cumsum([0, *totals]), strict=False))
    step = sum(totals) / _SAMPLED_ROWS
    return np.vstack(over_blocks(_drawn_rows, matrix, range(len(matrix)), scales, befores, step))


def _counted(rows: np.ndarray, places: range, scales: np.ndarray) -> list[tuple[int, float]]:
    return [(places.start, (rows @ scales).sum())]


def _drawn_rows(
    rows: np.ndarray, places: range, scales: np.ndarray, befores: dict[int, float], step: float
) -> list[np.ndarray]:
    counts, before = rows @ scales, befores[places.start]
    ends, marks = before + counts.cumsum(), step * np.arange(0.5, _SAMPLED_ROWS)
    marks = marks[(marks > before) & (marks <= ends[-1])]
    drawn, times = np.unique(ends.searchsorted(marks), return_counts=True)
    return [rows[drawn] * scales * (times * step / counts[drawn])[:, None]]


def _xlogx(x: np.ndarray) -> np.ndarray:
    return x * np.log(np.maximum(x, np.finfo(float).tiny))
