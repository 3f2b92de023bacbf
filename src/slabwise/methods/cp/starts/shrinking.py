"""The route of ``init="auto"`` for data of which few cells are observed.

There, singular vectors show little, and a free fit puts its components into the gaps. A ridge
holds them to what the cells support, and is let go step by step, as the residual falls.
"""

import math
from collections.abc import Iterable, Sequence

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
_STEPS, _SWEEPS = 10, 15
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
        rank, layout, ndim = max(ranks), wide.run.layout, len(wide.extents)
        share, state = observed_share(layout.source), self.drawn(wide, self.widest(rank), FLOAT64)
        size, ridge = share**-0.5, math.inf  # of the residual, over all cells
        for _ in range(_STEPS):
            diagonal = share * (size**2 / rank) ** (1 - 1 / ndim)
            if ridge < _LAST_RIDGE * diagonal or not size:
                break
            ridge = min(ridge / 3, _FIRST_RIDGE * diagonal)
            held = wide._replace(constraints=[_held(c, ridge) for c in wide.constraints])
            start = self._revived(wide, state, _DEAD * size)
            (state,) = swept(held, [start], Stop(_SWEEPS, 0), progress, layout.threads)
            size = math.sqrt(state.deviance / share)
        found = narrowed(state.matrices, rank, self.rng)
        return (pruned(found, own) for own in ranks)

    def _revived(self, problem: Problem, state: Iterate, least: float) -> Iterate:
        """A start with its directions, and with fresh ones for what the ridge has killed."""
        weights = column_lengths(state.factors, state.rank).prod(axis=0)
        dead = np.flatnonzero(weights <= min(least, _DEAD * weights.max()))
        factors = redrawn(state.factors, dead, problem.constraints, int(self.rng.integers(1 << 32)))
        return first_state(Iterate(factors, state.rank).matrices, problem.constraints, FLOAT64)


def _held(constraint: Constraint, strength: float) -> Constraint:
    if isinstance(constraint, Ridge):
        return Ridge(constraint.inner, constraint.strength + strength)
    return Ridge(constraint, strength)
