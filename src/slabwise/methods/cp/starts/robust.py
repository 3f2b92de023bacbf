"""The start for Huber's loss, and the search for its ``delta``.

That should be about the size of the noise, which only a fit can show. So it begins at the size of
the data, and follows the residuals down. Outliers then never have the pull that they have in least
squares, where they would each take a component.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import balanced, column_lengths, rescaled
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.huber import Huber, Redescending
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.repairs import Reviving
from slabwise.methods.cp.starts.base import WideStart, kernel_dtype
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.trials import within
from slabwise.methods.cp.starts.worth import pruned
from slabwise.methods.cp.state import Iterate, Stop

_ROUNDS, _SWEEPS = 30, 8
_SETTLED = 0.97  # of the last round's delta
_TRIES, _CHEAP_READ = 3, 1 << 22  # cells times pairs of columns, under which it makes more tries
_WILD = 4  # the cells' root mean square, over the first delta
_LEAST = 1e-5  # of the first delta, for data with no noise


class RobustStart(WideStart):
    """Spare components, of which the weakest go once the residuals have settled."""

    name = "robust"

    def widest(self, rank: int) -> int:
        return rank + max(rank // 2, 2)

    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        return 8 * sum(extents) * (7 * self.widest(max(ranks)) + 2 * sum(ranks))

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        is_cheap = wide.n_entries * self.widest(max(ranks)) ** 2 < _CHEAP_READ
        tries = (self._tried(wide, max(ranks), progress) for _ in range(_TRIES if is_cheap else 1))
        found = min(tries, key=lambda tried: tried[0])[1]
        return (pruned(found, rank) for rank in ranks)

    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        return within(problem, matrices)

    def _tried(self, problem: Problem, rank: int, progress: Progress) -> tuple[float, Matrices]:
        """From one random start: the typical size of a model's residuals, and the model."""
        states = [self.drawn(problem, self.widest(rank), kernel_dtype(problem))]
        size = _bring_to_scale(problem, states)
        wide = _annealed(problem, states.pop(), size, progress)[1].matrices
        loss, state = _annealed(problem, within(problem, pruned(wide, rank)), size, progress)
        return loss.delta_from(problem, _cells_of(state, loss)), state.matrices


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
            excess = loss.excess_of(problem, _cells_of(state, loss))
            lengths = column_lengths(state.factors, state.rank) / excess ** (1 / len(state.factors))
            states[n] = replace(state, factors=rescaled(state.factors, lengths))
    return size


def _cells_of(state: Iterate, loss: Huber) -> Kruskal:
    return Kruskal(np.full(state.rank, loss.norm), state.matrices)


def _annealed(
    problem: Problem, state: Iterate, delta: float, progress: Progress
) -> tuple[Huber, Iterate]:
    loss, constraints = problem.loss, problem.constraints
    assert isinstance(loss, Huber)
    least, n_fitted = loss.delta or _LEAST * delta, state.rank * sum(problem.extents)
    delta = min(delta, loss.delta_from(problem, _cells_of(state, loss), n_fitted))
    stepper = Reviving(Momentum(-1, constraints), constraints)
    for _ in range(_ROUNDS):
        loss = Redescending(loss.norm, loss.gaps, max(delta, least))
        states = [state]
        als(problem._replace(loss=loss), states, Stop(_SWEEPS, 0), stepper, progress=progress)
        factors = balanced(states[0].onward, state.rank, [c.is_fixed for c in constraints])
        state = Iterate(factors, state.rank, penalty=states[0].penalty)
        delta = max(loss.delta_from(problem, _cells_of(state, loss), n_fitted), least)
        if delta > _SETTLED * loss.delta:
            break
    return Huber(loss.norm, loss.gaps, delta), state
