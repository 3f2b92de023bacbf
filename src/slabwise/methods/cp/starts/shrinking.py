"""The route of ``init="auto"`` for data of which few cells are observed.

There, singular vectors show little, and a free fit puts its components into the gaps. A ridge
holds them to what the cells support, and is let go step by step.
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
from slabwise.methods.cp.starts.base import WideStart, first_state
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.pruning import narrowed, nearest_bytes
from slabwise.methods.cp.starts.trials import swept, within
from slabwise.methods.cp.starts.worth import pruned
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.sources import Source

_RIDGES = (0.1, 0.03, 0.01, 0.003)  # of a row's Gram matrix, for a component of the mean size
_SWEEPS = 15
_DEAD = 0.02  # of the largest weight


def observed_share(source: Source) -> float:
    stored = source.n_cells - (source.survey.n_missing if source.survey else 0)
    return stored / math.prod(source.shape)


class ShrinkingStart(WideStart):
    name = "shrinking"

    def widest(self, rank: int) -> int:
        return rank + max(rank // 2, 8)

    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        rank, wide = max(ranks), self.widest(max(ranks))
        return 8 * sum(extents) * (6 * wide + sum(ranks)) + nearest_bytes(extents, wide, rank)

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        rank, layout, ndim = max(ranks), wide.run.layout, len(wide.extents)
        share, state = observed_share(layout.source), self.drawn(wide, self.widest(rank), FLOAT64)
        diagonal = share * (share * rank) ** (1 / ndim - 1)
        for ridge in _RIDGES:
            held = wide._replace(constraints=[_held(c, ridge * diagonal) for c in wide.constraints])
            start = self._revived(wide, state)
            (state,) = swept(held, [start], Stop(_SWEEPS, 0), progress, layout.threads)
        found = narrowed(state.matrices, rank, self.rng)
        return (pruned(found, own) for own in ranks)

    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        return within(problem, matrices)

    def _revived(self, problem: Problem, state: Iterate) -> Iterate:
        """A start with its directions, and with fresh ones for what the ridge has killed."""
        weights = column_lengths(state.factors, state.rank).prod(axis=0)
        dead = np.flatnonzero(weights <= _DEAD * weights.max())
        factors = redrawn(state.factors, dead, problem.constraints, int(self.rng.integers(1 << 32)))
        return first_state(Iterate(factors, state.rank).matrices, problem.constraints, FLOAT64)


def _held(constraint: Constraint, strength: float) -> Constraint:
    if isinstance(constraint, Ridge):
        return Ridge(constraint.inner, constraint.strength + strength)
    return Ridge(constraint, strength)
