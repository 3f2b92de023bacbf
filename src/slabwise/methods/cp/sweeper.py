"""Takes starts through sweeps: as many side by side as the plan has room for."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.kernels.rows import padded
from slabwise.methods.cp.lineup import GappedLineup, Lineup
from slabwise.methods.cp.momentum import Momentum, Plain
from slabwise.methods.cp.options import Options
from slabwise.methods.cp.ridge import Ridge, balanced, ridge_strength
from slabwise.methods.cp.rules import LeastSquares, NonNegative
from slabwise.methods.cp.schemes import Scheme, update_order
from slabwise.methods.cp.starts import redrawn
from slabwise.methods.cp.state import REVIVAL_SWEEPS, State
from slabwise.methods.cp.steps import Setup, Step
from slabwise.methods.cp.sweep import fits_of, one_mttkrp, overlap_of, sweep
from slabwise.methods.cp.update import Factor, column_lengths

FLOAT64 = np.dtype(np.float64)
_RESTART_SWEEPS = range(20, 150)  # earlier, a runaway may yet return; later, too much would be lost
_MOST_RESTARTS = 3


@functools.lru_cache(maxsize=512)
def lineup_of(ranks: tuple[int, ...], has_gaps: bool) -> Lineup:
    return (GappedLineup if has_gaps else Lineup)(ranks)


def batches(ranks: Sequence[int], scheme: Scheme) -> Iterator[slice]:
    """The runs of models that take turns, where the plan has no room for all of them at once."""
    first = 0
    for last in range(1, len(ranks)):
        if lineup_of(tuple(ranks[first : last + 1]), scheme.has_gaps).width > scheme.width:
            yield slice(first, last)
            first = last
    yield slice(first, len(ranks))


class Sweeper:
    """The objects that ``options`` call for, and the job that they are handed to."""

    def __init__(self, job: Run, layout: Layout, options: Options, norm: float, tol: float) -> None:
        self._job, self._scheme, self._norm, source = job, layout.chosen, norm, layout.chosen.source
        self._bounded = [mode in options.non_negative for mode in source.modes]
        self._rules = tuple(NonNegative() if flag else LeastSquares() for flag in self._bounded)
        self._strength = ridge_strength(options.l2, norm, len(source.shape))
        self._stepper = (
            Momentum(tol, self._bounded, layout.threads) if options.accelerate else Plain()
        )
        self._most_restarts = _MOST_RESTARTS if options.accelerate and not options.l2 else 0
        self._last_axis = update_order(source)[-1]

    def swept(self, states: Sequence[State], progress: Progress) -> list[State]:
        """``states``, one sweep on."""
        first, *rest = self._batches(list(map(self._restarted, states)))
        results = self._swept_together(first, progress)
        return results + [state for batch in rest for state in self._swept_together(batch, None)]

    def in_float64(self, states: Sequence[State]) -> list[State]:
        """``states`` in float64, with their last fits worked out again, which takes a read."""
        results = []
        for batch in self._batches(states):
            own = [[f._replace(matrix=padded(f.matrix, FLOAT64)) for f in s.factors] for s in batch]
            setup = self._setup(batch, FLOAT64)
            factors = list(map(setup.lineup.joined, zip(*own, strict=True)))
            fits = fits_of(factors, self._slab_overlap(factors, setup), setup)
            results += [
                replace(state, factors=wide, history=[*state.history[:-1], fit], previous=None)
                for state, wide, fit in zip(batch, own, fits, strict=True)
            ]
        return results

    def projections(self, rank: int) -> list[float]:
        """The data's products with a few random rank-1 tensors, always the same. It is a read."""
        rng, extents = np.random.default_rng(0), self._scheme.source.extents
        setup = Setup(extents, lineup_of((rank,), self._scheme.has_gaps), FLOAT64)
        probes = [Factor(rng.standard_normal((n, setup.width)), np.empty(0)) for n in extents]
        return self._slab_overlap(probes, setup)[:4].tolist()

    def _slab_overlap(self, factors: list[Factor], setup: Setup) -> np.ndarray:
        mttkrp = self._job.compute(one_mttkrp, factors, self._scheme, Step((0,)), setup)
        return overlap_of(mttkrp, factors[0].matrix)

    def _batches(self, states: Sequence[State]) -> Iterator[Sequence[State]]:
        return map(states.__getitem__, batches([state.rank for state in states], self._scheme))

    def _setup(self, states: Sequence[State], dtype: np.dtype) -> Setup:
        ridge = Ridge(self._strength, not states[0].history) if self._strength else None
        lineup = lineup_of(tuple(state.rank for state in states), self._scheme.has_gaps)
        source = self._scheme.source
        return Setup(source.extents, lineup, dtype, self._norm, self._rules, ridge, source.n_cells)

    def _swept_together(self, states: Sequence[State], progress: Progress | None) -> list[State]:
        setup = self._setup(states, states[0].dtype)
        lineup = setup.lineup
        factors = list(map(lineup.joined, zip(*map(self._departure, states), strict=True)))
        factors = self._job.compute(sweep, factors, self._scheme, setup, progress=progress)
        overlap = factors[self._last_axis].overlap
        fits, runaways = fits_of(factors, overlap, setup), lineup.runaways(factors, overlap)
        unobserved = states[0].unobserved or tuple(map(lineup.unobserved, factors))
        results = []
        for model, (state, fit) in enumerate(zip(states, fits, strict=True)):
            own, size = [lineup.parted(factor, model) for factor in factors], 0.0
            if self._strength:
                own, size = balanced(own, state.rank)
            after = State(
                own,
                state.modes,
                state.rank,
                state.norm,
                [*state.history, fit],
                self._strength * size,
                unobserved,
                runaways=runaways[model],
                restarts=state.restarts,
            )
            results.append(self._stepper.arrival(state, after))
        return results

    def _departure(self, state: State) -> list[Factor]:
        factors, n_iter = self._stepper.departure(state), len(state.history)
        # ALS never brings back a component that a bound has set to zero. Under l2, it may be meant.
        if any(self._bounded) and (n_iter < REVIVAL_SWEEPS or not self._strength):
            dead = np.flatnonzero(~column_lengths(factors, state.rank).all(axis=0))
            return redrawn(factors, dead, self._bounded, seed=n_iter)
        return factors

    def _restarted(self, state: State) -> State:
        """A runaway grows for ever and explains nothing. The other components make a new start."""
        due = state.restarts < self._most_restarts and len(state.history) in _RESTART_SWEEPS
        if not (due and state.runaways):
            return state
        factors = balanced(state.factors, state.rank)[0]
        factors = redrawn(factors, list(state.runaways), self._bounded, seed=state.restarts)
        return State(factors, state.modes, state.rank, state.norm, [], restarts=state.restarts + 1)
