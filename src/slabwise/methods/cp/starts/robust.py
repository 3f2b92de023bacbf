"""The start for Huber's loss, and the search for its ``delta``.

That should be about the size of the noise, which only a fit can show. So it begins at the size of
the data, and follows the residuals down. Outliers then never have the pull that they have in least
squares, where they would each take a component.
"""

from collections.abc import Sequence

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import balanced
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.huber import Huber
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.repairs import Reviving
from slabwise.methods.cp.starts.base import Start, searching
from slabwise.methods.cp.starts.trials import within
from slabwise.methods.cp.starts.worth import pruned
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.sources import Source

_ROUNDS, _SWEEPS = 30, 8
_SETTLED = 0.97  # of the last round's delta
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
            (state,) = super().states(wide, [_grown(max(ranks))], 1, session, None)
            found = _annealed(wide, state, session)[1].matrices
        states = []
        for rank in ranks:
            states.append(within(problem, pruned(found, rank)))
            states += super().states(problem, [rank], count - 1, session, None)
        return states


def _grown(rank: int) -> int:
    return rank + max(rank // 2, 2)


def with_delta(problem: Problem, states: list[Iterate], session: Session) -> Problem:
    """If the loss lacks a delta, the first start of the highest rank finds one, and is replaced."""
    if not isinstance(problem.loss, Huber) or problem.loss.delta:
        return problem
    n = max(range(len(states)), key=lambda n: states[n].rank)
    loss, states[n] = _annealed(problem, states[n], session)
    return problem._replace(loss=loss.against(problem.run))


def _annealed(problem: Problem, state: Iterate, session: Session) -> tuple[Huber, Iterate]:
    loss, run, constraints = problem.loss, problem.run, problem.constraints
    assert isinstance(loss, Huber)
    delta = loss.delta_from(run, 0.0)
    least, n_fitted = loss.delta or _LEAST * delta, state.rank * sum(problem.extents)
    stepper = Reviving(Momentum(-1, constraints), constraints)
    with session.progress("Searching", None) as progress:
        for _ in range(_ROUNDS):
            loss = loss.changed(delta=max(delta, least))
            states = [state]
            als(problem._replace(loss=loss), states, Stop(_SWEEPS, 0), stepper, progress=progress)
            factors = balanced(states[0].onward, state.rank, [c.is_fixed for c in constraints])
            state = Iterate(factors, state.rank, penalty=states[0].penalty)
            model = Kruskal(np.full(state.rank, loss.norm), state.matrices)
            if (
                delta := max(loss.delta_from(problem, model, n_fitted), least)
            ) > _SETTLED * loss.delta:
                break
    return loss.changed(delta=delta), state
