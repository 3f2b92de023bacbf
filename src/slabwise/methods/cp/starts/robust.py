"""The start for Huber's loss, and the search for its ``delta``.

That should be about the size of the noise, which only a fit can show. So it begins at the size of
the data, and follows the residuals down. Outliers then never have the pull that they have in least
squares, where they would each take a component.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import balanced, column_lengths, rescaled
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.huber import Huber, Redescending
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.repairs import Reviving
from slabwise.methods.cp.starts.base import Start, searching
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.trials import within
from slabwise.methods.cp.starts.worth import pruned
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.sources import Source

_ROUNDS, _SWEEPS = 30, 8
_SETTLED = 0.97  # of the last round's delta
_TRIES, _CHEAP_READ = 3, 1 << 22  # cells times pairs of columns, under which it makes more tries
_WILD = 4  # the cells' root mean square, over the first delta
_LEAST = 1e-5  # of the first delta, for data with no noise


class RobustStart(Start):
    """Spare components, of which the weakest go once the residuals have settled."""

    name = "robust"

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        held = 8 * sum(source.extents) * (7 * _grown(max(ranks)) + 2 * sum(ranks))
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
        with searching(problem, session, layout) as wide:
            is_cheap = problem.n_entries * _grown(max(ranks)) ** 2 < _CHEAP_READ
            tries = (
                self._tried(wide, max(ranks), session) for _ in range(_TRIES if is_cheap else 1)
            )
            found = min(tries, key=lambda tried: tried[0])[1]
        firsts = (within(problem, pruned(found, rank)) for rank in ranks)
        return self.with_random(firsts, problem, count, session)

    def _tried(self, problem: Problem, rank: int, session: Session) -> tuple[float, Matrices]:
        """From one random start: the typical size of a model's residuals, and the model."""
        states = super().states(problem, [_grown(rank)], 1, session, None)
        size = _bring_to_scale(problem, states)
        wide = _annealed(problem, states.pop(), size, session)[1].matrices
        loss, state = _annealed(problem, within(problem, pruned(wide, rank)), size, session)
        return loss.delta_from(problem, _cells_of(state, loss)), state.matrices


def _grown(rank: int) -> int:
    return rank + max(rank // 2, 2)


def with_delta(problem: Problem, states: list[Iterate], session: Session) -> Problem:
    """If the loss lacks a delta, the first start of the highest rank finds one, and is replaced."""
    if not isinstance(problem.loss, Huber):
        return problem
    size = _bring_to_scale(problem, states)
    if problem.loss.delta:
        return problem
    n = max(range(len(states)), key=lambda n: states[n].rank)
    loss, states[n] = _annealed(problem, states[n], size, session)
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
    problem: Problem, state: Iterate, delta: float, session: Session
) -> tuple[Huber, Iterate]:
    loss, constraints = problem.loss, problem.constraints
    assert isinstance(loss, Huber)
    least, n_fitted = loss.delta or _LEAST * delta, state.rank * sum(problem.extents)
    delta = min(delta, loss.delta_from(problem, _cells_of(state, loss), n_fitted))
    stepper = Reviving(Momentum(-1, constraints), constraints)
    with session.progress("Searching", None) as progress:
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
