"""Alternating least squares: the plan, the starts, the loop of sweeps, and the end."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.kernels.rows import padded_width
from slabwise.kernels.survey import Survey
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.cp.checkpoint import Checkpoint, Reached
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import Options, has_gaps
from slabwise.methods.cp.schemes import sweep_schemes
from slabwise.methods.cp.sketch import sketch_way, sketched_start
from slabwise.methods.cp.starts import Start, first_factors
from slabwise.methods.cp.state import State, best_model
from slabwise.methods.cp.svd import SvdWay, singular_start
from slabwise.methods.cp.sweep import sweep
from slabwise.methods.cp.sweeper import FLOAT64, Sweeper, batches, lineup_of
from slabwise.methods.plan import Plan, make_plan
from slabwise.methods.surveying import checked_norm, surveyed
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source

Callback = Callable[[CPModel], Any]
_MOST_COLUMNS = 512  # side by side: the solves grow with the square of this


def kernel_dtype(source: Source, norm: float) -> np.dtype:
    """float32 for float32 data, unless products of it could leave float32's range."""
    single = source.dtype.kind == "f" and source.dtype.itemsize == 4
    safe = 1e-8 < norm < 1e20 and math.prod(source.shape) < 2**64
    return np.dtype(np.float32 if single and safe else np.float64)


class Fitter:
    """The fits of one call: ``options.n_starts`` starts at each of the ``ranks``.

    Making it plans the job, so what cannot fit the budget is refused at once. ``n_missing``
    counts the NaN cells, once the fit has begun.
    """

    def __init__(
        self,
        data: Opened,
        ranks: Sequence[int],
        start: Start,
        session: Session,
        options: Options,
    ) -> None:
        self._data, self._source, self._session = data, data.source, session
        self._ranks, self._start, self._options = list(ranks), start, options
        self._layout, *self._start_layouts = self._planned(data.source.survey)
        self.n_missing = 0

    def plan(self) -> Plan:
        placeholders = [None] * len(self._source.shape)
        plan = make_plan(self._layout, sweep, placeholders, self._layout.chosen, None)
        peaks = [layout.peak_memory for layout in (self._layout, *self._start_layouts)]
        turns = len(list(batches(self._ranks * self._options.n_starts, self._layout.chosen)))
        return replace(
            plan, n_tasks=turns * plan.n_tasks, n_reads=turns * plan.n_reads, peak_memory=max(peaks)
        )

    def fit(
        self,
        n_iter_max: int,
        tol: float,
        checkpoint: Checkpoint | None = None,
        callback: Callback | None = None,
    ) -> list[CPModel]:
        """The best model of each rank."""
        session = self._session
        with (
            ExitStack() as jobs,
            checkpointed(checkpoint.write if checkpoint else None) as offer,
            session.progress("CP", n_iter_max) as progress,
        ):
            job, norm = self._opened(jobs)
            sweeper = Sweeper(job, self._layout, self._options, norm, tol)
            states = self._resumed(sweeper, norm, checkpoint) or self._first_states(job, norm)
            progress.advance(max(len(state.history) for state in states))
            while running := _running(states, n_iter_max, tol):
                if any(states[n].needs_float64(tol) for n in running):
                    states = sweeper.in_float64(states)
                swept = iter(sweeper.swept([states[n] for n in running], progress))
                states = [next(swept) if n in running else s for n, s in enumerate(states)]
                fit = max(state.history[-1] for state in states)
                progress.show(f"sweep {len(states[running[0]].history)}, fit {fit:.6f}")
                offer(Reached(states, session.n_reads))
                if callback is not None and callback(*self._models(states, states, tol)):
                    break
            final = states if states[0].dtype == FLOAT64 else sweeper.in_float64(states)
        return self._models(final, states, tol)

    def _planned(self, found: Survey | None) -> list[Layout]:
        """The layouts of the sweeps, with as many starts side by side as fit, and of the start."""
        source, options = self._source, self._options
        gaps = has_gaps(source, options.missing, found)
        ranks = sorted(self._ranks * options.n_starts, reverse=True)
        what = f"CP at rank {ranks[0]}" + (" with missing cells" if gaps else "")

        def layouts(together: int) -> list[Layout]:
            width, alone = (lineup_of(tuple(ranks[:n]), gaps).width for n in (together, 1))
            held = _held_bytes(source, ranks, options, gaps)
            schemes = sweep_schemes(source, width, alone=alone, has_gaps=gaps, held=held)
            jobs: dict[str, Any] = {what: schemes}
            if self._start.name == "svd":
                jobs[f'{what} with init="svd"'] = [SvdWay(source, ranks[0])]
            if self._start.name == "sketch":
                jobs[f'{what} with init="sketch"'] = [sketch_way(source, ranks[0], gaps)]
            return self._session.plan_all(source, jobs)

        together = int(np.searchsorted(np.cumsum(ranks), _MOST_COLUMNS, side="right"))
        while together > 1:
            with suppress(OverBudgetError):
                return layouts(together)
            together = -(-together // 2)
        return layouts(1)

    def _opened(self, jobs: ExitStack) -> tuple[Run, float]:
        """The sweeps' job, and the data's norm. Gaps that only a read shows call for a new plan."""
        session, source = self._session, self._source
        job = jobs.enter_context(session.open(self._layout))
        found = surveyed(source, job)
        self.n_missing = found.n_missing
        gaps, norm = has_gaps(source, self._options.missing, found), checked_norm(found)
        if gaps != self._layout.chosen.has_gaps:
            jobs.close()
            self._layout, *self._start_layouts = self._planned(found)
            job = jobs.enter_context(session.open(self._layout))
        return job, norm

    def _resumed(self, sweeper: Sweeper, norm: float, checkpoint: Checkpoint | None) -> list[State]:
        if checkpoint is None:
            return []
        # Data with no store's id to vouch for it is known by a few random projections.
        marks = [] if self._data.store_id is not None else sweeper.projections(self._ranks[0])
        if (reached := checkpoint.resume([norm, *marks])) is None:
            return []
        self._session.n_reads = reached.n_reads
        return reached.states

    def _first_states(self, job: Run, norm: float) -> list[State]:
        """At each rank, the start that was asked for, and then random ones."""
        source, options = self._source, self._options
        # A sketched start is near the optimum, where float32's rounding can undo it.
        wide = self._layout.chosen.has_gaps or self._start.name == "sketch"
        dtype = FLOAT64 if wide else kernel_dtype(source, norm)
        bounded = [mode in options.non_negative for mode in source.modes]
        chosen = self._chosen_start(job, norm)

        def starts(rank: int) -> Iterator[list[np.ndarray]]:
            if chosen is not None:
                yield [matrix[:, :rank] for matrix in chosen]
            for _ in range(options.n_starts - (chosen is not None)):
                by_mode = [self._start.rng.random((n, rank)) for n in source.shape]
                yield [by_mode[mode] for mode in source.modes]

        return [
            State(first_factors(matrices, bounded, dtype), source.modes, rank, norm, [])
            for rank in self._ranks
            for matrices in starts(rank)
        ]

    def _chosen_start(self, job: Run, norm: float) -> list[np.ndarray] | None:
        """A matrix for each axis, at the largest rank, unless the start is random."""
        source, start = self._source, self._start
        if start.name == "svd":
            job.release()
            (layout,) = self._start_layouts
            with self._session.open(layout) as svd_job:
                return singular_start(svd_job, layout.chosen, norm, start.rng)
        if start.name == "sketch":
            job.release()
            rank = max(self._ranks)
            return sketched_start(self._session, self._start_layouts[0], rank, norm, start.rng)
        return start.matrices and [start.matrices[mode] for mode in source.modes]

    def _models(self, states: list[State], judged: list[State], tol: float) -> list[CPModel]:
        """``judged`` are the same states, in the precision that their sweeps had."""
        count, data = self._options.n_starts, self._data
        return [
            best_model(
                states[first : first + count],
                [state.has_converged(tol) for state in judged[first : first + count]],
                self._options,
                n_reads=self._session.n_reads,
                mode_names=data.mode_names,
                labels=data.read_labels(),
            )
            for first in range(0, len(states), count)
        ]


def _running(states: Sequence[State], n_iter_max: int, tol: float) -> list[int]:
    return [
        n
        for n, state in enumerate(states)
        if len(state.history) < n_iter_max and not state.has_converged(tol)
    ]


def _held_bytes(source: Source, ranks: Sequence[int], options: Options, gaps: bool) -> int:
    """What the starts keep, beside the old and the new factors of the sweep itself."""
    apart = gaps or len(ranks) > 1  # then each has old and new factors of its own
    altered = options.accelerate or options.non_negative or options.l2 > 0
    copies = 2 * apart + bool(altered) + options.accelerate
    return 8 * copies * sum(source.extents) * sum(map(padded_width, ranks))
