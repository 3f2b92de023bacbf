"""The start for Huber's loss, and the search for its ``delta``.

That should be about the size of the noise, which only a fit can show. So it begins at the size of
the data, and follows the residuals down. Outliers then never have the pull that they have in least
squares, where they would each take a component.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabwise.engine.blocks import over_blocks
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.methods.cp.constraints.penalties import penalty_of
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import balanced, column_lengths, rescaled
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.huber import PER_DEVIATION, Huber, Redescending
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.repairs import Reviving
from slabwise.methods.cp.starts import shrinking
from slabwise.methods.cp.starts.base import WideStart, kernel_dtype
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.pruning import narrowed, nearest_bytes
from slabwise.methods.cp.starts.trials import as_seen, beside, drawn, within
from slabwise.methods.cp.starts.worth import grams_of, pruned
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.matrices import squared_lengths

_ROUNDS, _SWEEPS = 30, 8
_SETTLED = 0.97  # of the last round's delta
_RAISED = (4, 16)  # times delta, for fresh components: the next is tried when one has failed
_CHANCE = 2  # times the square of delta: more than a spare number gains by fitting the noise
_FEW_CELLS, _BLUNT = 4, 1e-3  # a component on fewer cells than that keeps this share of its size
_WILD = 4  # the cells' root mean square, over the first delta
_LEAST = 1e-5  # of the first delta, for data with no noise


class RobustStart(WideStart):
    """Spare components, which go once the residuals have settled."""

    name = "robust"

    def widest(self, rank: int) -> int:
        return rank + max(rank // 2, 2)

    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        rank, wide = max(ranks), self.widest(max(ranks))
        return 8 * sum(extents) * (7 * wide + 2 * sum(ranks)) + nearest_bytes(extents, wide, rank)

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        # A matrix's components can turn, so spare ones would spread their outliers over all.
        width = self.widest(max(ranks))
        first = width if len(wide.extents) > 2 else max(ranks)
        states = [self.drawn(wide, first, kernel_dtype(wide))]
        size = _bring_to_scale(wide, states)
        search = _RobustSearch(wide, max(ranks), width, size, self.rng, progress)
        found = search.model(self._settled(search, states.pop()))
        return (found if rank == max(ranks) else pruned(_blunted(found), rank) for rank in ranks)

    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        return within(problem, matrices)

    def _settled(self, search: "_RobustSearch", state: Iterate) -> Iterate:
        return _annealed(search.problem, state, search.size, search.progress)[1]


class RobustShrinkingStart(RobustStart):
    """For data of which few cells are observed. It begins as `shrinking.ShrinkingStart` does."""

    name = "robust shrinking"

    def widest(self, rank: int) -> int:
        return shrinking.ShrinkingStart(self.rng).widest(rank)

    def _settled(self, search: "_RobustSearch", state: Iterate) -> Iterate:
        problem, loss, delta = search.problem, search.problem.loss, search.size
        assert isinstance(loss, Huber)
        unit = math.sqrt(math.prod(problem.extents)) / (PER_DEVIATION * loss.norm)

        def step(held: Problem, state: Iterate) -> tuple[Iterate, float]:
            nonlocal delta
            state = _redescended(held, state, delta, shrinking.SWEEPS, search.progress)[1]
            delta = min(_next_delta(problem, state, 0, _LEAST * search.size), search.size)
            return state, unit * delta

        size = unit * delta
        state = shrinking.under_falling_ridge(problem, state, search.rank, size, step, self.rng)
        return super()._settled(search, within(problem, state.matrices))


class _RobustSearch(NamedTuple):
    """To a small delta, the cells of a component that the model lacks are outliers, and have next
    to no pull. So fresh components look for them under a larger one."""

    problem: Problem
    rank: int
    width: int
    size: float
    rng: np.random.Generator
    progress: Progress

    def model(self, wide: Iterate) -> Matrices:
        problem, spare, failures = self.problem, self.width - self.rank, 0
        delta, best = self._narrowed(wide)
        for _ in range(self.rank + len(_RAISED)):
            wide = within(problem, beside(best.matrices, drawn(problem, spare, self.rng)))
            wide = self._swept(wide, _RAISED[failures] * delta, 2 * _SWEEPS)[1]
            cost, wide = self._swept(wide, delta, _SWEEPS)
            chance = _CHANCE * spare * sum(problem.extents) * (delta / problem.loss.norm) ** 2
            failures += 1
            if cost + chance < self._swept(best, delta, 1)[0]:
                own, trial = self._narrowed(wide)
                before, after = (self._swept(s, min(own, delta), 1)[0] for s in (best, trial))
                if after + chance / spare < before:
                    delta, best, failures = own, trial, 0
            if failures == len(_RAISED):
                break
        return best.matrices

    def _narrowed(self, wide: Iterate) -> tuple[float, Iterate]:
        """The model that is nearest to it, once settled, and its delta."""
        matrices = _blunted(as_seen(self.problem, wide.matrices))
        state = within(self.problem, narrowed(matrices, self.rank, self.rng))
        loss, state = _annealed(self.problem, state, self.size, self.progress)
        return loss.delta, state

    def _swept(self, state: Iterate, delta: float, n_sweeps: int) -> tuple[float, Iterate]:
        return _redescended(self.problem, state, delta, n_sweeps, self.progress)


def _blunted(matrices: Matrices) -> Matrices:
    """With the components that lie on an outlier made small, so that they are the first to go."""
    squares = grams_of(matrices).prod(axis=0).diagonal()
    fourths = np.prod([over_blocks(_fourth_powers, matrix) for matrix in matrices], axis=0)
    return [matrices[0] * np.where(squares**2 < _FEW_CELLS * fourths, _BLUNT, 1), *matrices[1:]]


def _fourth_powers(rows: np.ndarray) -> np.ndarray:
    return squared_lengths(np.square(rows, dtype=np.float64))


def with_delta(problem: Problem, states: list[Iterate], session: Session) -> Problem:
    """If the loss lacks a delta, the first start of the highest rank finds one, and is replaced."""
    if not isinstance(problem.loss, Huber):
        return problem
    size = _bring_to_scale(problem, states)
    if problem.loss.delta:
        return problem
    n = max(range(len(states)), key=lambda n: states[n].rank)
    with session.progress("Searching", None) as progress:
        loss, states[n] = _annealed(problem, states[n], size, progress)
    return problem._replace(loss=loss.against(problem.run))


def _bring_to_scale(problem: Problem, states: list[Iterate]) -> float:
    """A start has the data's norm, which a few wild cells may make far too large for the rest.

    Gives the delta of a model of zeros.
    """
    loss = problem.loss
    assert isinstance(loss, Huber)
    size = loss.delta_from(problem.run, 0.0)
    if loss.norm > _WILD * size * math.sqrt(problem.n_entries):
        for n, state in enumerate(states):
            excess = loss.excess_of(problem, Kruskal.of_loop(state.matrices, loss.norm))
            lengths = column_lengths(state.factors, state.rank) / excess ** (1 / len(state.factors))
            states[n] = replace(state, factors=rescaled(state.factors, lengths))
    return size


def _annealed(
    problem: Problem, state: Iterate, delta: float, progress: Progress
) -> tuple[Huber, Iterate]:
    loss = problem.loss
    assert isinstance(loss, Huber)
    least, n_fitted = loss.delta or _LEAST * delta, state.rank * sum(problem.extents)
    delta = min(delta, _next_delta(problem, state, n_fitted, least))
    for _ in range(_ROUNDS):
        before = max(delta, least)
        state = _redescended(problem, state, before, _SWEEPS, progress)[1]
        delta = _next_delta(problem, state, n_fitted, least)
        if delta > _SETTLED * before:
            break
    return Huber(loss.norm, loss.gaps, delta), state


def _next_delta(problem: Problem, state: Iterate, n_fitted: int, least: float) -> float:
    """That of the residuals. But the loss shrinks with delta and a penalty does not, so a model
    of zeros would win. Hence residuals of delta in all cells must cost as much as the penalty."""
    loss, n_cells = problem.loss, problem.run.layout.source.n_observed("unlisted")
    assert isinstance(loss, Huber)
    penalty = penalty_of(state.factors, problem.constraints)
    least = max(least, loss.norm * math.sqrt(penalty / n_cells))
    return max(
        loss.delta_from(problem, Kruskal.of_loop(state.matrices, loss.norm), n_fitted), least
    )


def _redescended(
    problem: Problem, state: Iterate, delta: float, n_sweeps: int, progress: Progress
) -> tuple[float, Iterate]:
    """The cost at the last sweep's read, and the model after that sweep."""
    loss, constraints, states = problem.loss, problem.constraints, [state]
    assert isinstance(loss, Huber)
    problem = problem._replace(loss=Redescending(loss.norm, loss.gaps, delta))
    stepper = Reviving(Momentum(-1, constraints), constraints)
    als(problem, states, Stop(n_sweeps, 0), stepper, progress=progress)
    factors = balanced(states[0].onward, state.rank, [c.is_fixed for c in constraints])
    return states[0].cost, Iterate(factors, state.rank, penalty=states[0].penalty)
