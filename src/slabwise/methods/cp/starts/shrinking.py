"""The route of ``init="auto"`` for data of which few cells are observed.

There, singular vectors show little, and a free fit puts its components into the gaps. A ridge
holds them to what the cells support, and is let go step by step, as the residual falls.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.penalties import Ridge
from slabwise.methods.cp.factors import FLOAT64, column_lengths
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.repairs import redrawn
from slabwise.methods.cp.starts.base import first_state
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.pruning import PruningStart, narrowed
from slabwise.methods.cp.starts.trials import swept
from slabwise.methods.cp.starts.worth import pruned
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.sources import Source

# Ridges are shares of a row's Gram matrix, for a component of the residual's size over the rank.
_FIRST_RIDGE, _LAST_RIDGE = 0.1, 0.015
_STEPS, SWEEPS = 10, 15
_DEAD = 0.02  # of the residual's size


def observed_share(source: Source) -> float:
    return source.n_observed("unlisted") / math.prod(source.shape)


class ShrinkingStart(PruningStart):
    """Too many components, of which the nearest model of the rank stays."""

    name = "shrinking"

    def widest(self, rank: int) -> int:
        return rank + max(rank // 2, 8)

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        rank, layout = max(ranks), wide.run.layout
        share = observed_share(layout.source)

        def step(held: Problem, state: Iterate) -> tuple[Iterate, float]:
            start = first_state(state.matrices, wide.constraints, FLOAT64)
            (state,) = swept(held, [start], Stop(SWEEPS, 0), progress, layout.threads)
            return state, math.sqrt(state.deviance / share)

        state = self.drawn(wide, self.widest(rank), FLOAT64)
        state = under_falling_ridge(wide, state, rank, share**-0.5, step, self.rng)
        found = narrowed(state.matrices, rank, self.rng)
        return (pruned(found, own) for own in ranks)


def under_falling_ridge(
    problem: Problem,
    state: Iterate,
    rank: int,
    size: float,
    step: Callable[[Problem, Iterate], tuple[Iterate, float]],
    rng: np.random.Generator,
) -> Iterate:
    """``size`` is the residual's, over all cells. A ``step`` sweeps, and gives the new size."""
    share, ridge = observed_share(problem.run.layout.source), math.inf
    for _ in range(_STEPS):
        diagonal = share * (size**2 / rank) ** (1 - 1 / len(problem.extents))
        if ridge < _LAST_RIDGE * diagonal or not size:
            break
        ridge = min(ridge / 3, _FIRST_RIDGE * diagonal)
        held = problem._replace(constraints=[_held(c, ridge) for c in problem.constraints])
        state = _revived(problem, state, _DEAD * size, rng)
        state, size = step(held, state)
    return state


def _revived(problem: Problem, state: Iterate, least: float, rng: np.random.Generator) -> Iterate:
    """With fresh directions for what the ridge has killed."""
    weights = column_lengths(state.factors, state.rank).prod(axis=0)
    dead = np.flatnonzero(weights <= min(least, _DEAD * weights.max()))
    seed = int(rng.integers(1 << 32))
    return Iterate(redrawn(state.factors, dead, problem.constraints, seed), state.rank)


def _held(constraint: Constraint, strength: float) -> Constraint:
    if isinstance(constraint, Ridge):
        return Ridge(constraint.inner, constraint.strength + strength)
    return Ridge(constraint, strength)
