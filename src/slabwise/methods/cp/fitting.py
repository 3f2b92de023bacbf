"""One call's fits: plan the runs, make the starts, hand the loop its objects, and take the best."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.kernels.rows import padded_width
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.cp.checkpoint import Reached, SweepCheckpoint
from slabwise.methods.cp.ending import best_model
from slabwise.methods.cp.examining import examined
from slabwise.methods.cp.factors import FLOAT64, Factor, overlap_of
from slabwise.methods.cp.loop import Problem, Repair, als, sums_for, sweep, turns
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.momentum import Momentum, Stepper
from slabwise.methods.cp.options import FitOptions, has_gaps
from slabwise.methods.cp.repairs import Precision, Restarts, Reviving
from slabwise.methods.cp.starts.base import Start, first_factors
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.methods.plan import Plan, make_plan
from slabwise.methods.surveying import checked_norm, surveyed
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source

_MOST_COLUMNS = 512  # side by side: the solves grow with the square of this
_ITERATE_BYTES = 2000  # of one start's objects, beside its arrays


def fit_models(
    data: Opened,
    ranks: Sequence[int],
    start: Start,
    options: FitOptions,
    stop: Stop,
    session: Session,
    checkpoint: SweepCheckpoint | None = None,
    callback: Callable[[CPModel], Any] | None = None,
) -> list[CPModel]:
    """The best model of each rank, out of ``options.n_starts``. All of them share each read."""
    plan = functools.partial(plan_runs, data.source, ranks, start, options, session)
    with (
        ExitStack() as runs,
        checkpointed(checkpoint.write if checkpoint else None) as offer,
        session.progress("CP", stop.n_iter_max) as progress,
    ):
        problem, layout = _opened(data.source, plan, options, session, runs)
        models = functools.partial(_best_models, data, options, stop, session, problem.loss.norm)
        states = _resumed(problem, data, ranks[0], session, checkpoint) or _first_states(
            problem, ranks, start, options.n_starts, session, layout
        )

        def watch(states: list[Iterate]) -> Any:
            sweeps, fit = (max(len(s.history) for s in states), max(s.history[-1] for s in states))
            progress.show(f"sweep {sweeps}, fit {fit:.6f}")
            offer(Reached(list(states), session.n_reads))
            return callback is not None and callback(*models(states, states))

        progress.advance(max(len(state.history) for state in states))
        precision = Precision(problem, stop)
        restarts = [Restarts(problem.constraints)] * options.accelerate
        stepper = stepper_for(problem, options, stop.tol, problem.run.layout.threads)
        repairs: list[Repair] = [precision, *restarts]
        als(problem, states, stop, stepper, repairs=repairs, watch=watch, progress=progress)
        final = precision.in_float64(states)
    return examined(models(final, states), data, stop.tol, session)


def stepper_for(problem: Problem, options: FitOptions, tol: float, threads: int = 1) -> Stepper:
    stepper = Momentum(tol, problem.constraints, threads) if options.accelerate else Stepper()
    return Reviving(stepper, problem.constraints, penalised=options.l2 > 0)


def plan_runs(
    source: Source, ranks: Sequence[int], start: Start, options: FitOptions, session: Session
) -> list[Layout]:
    """The layouts of the sweeps, with as many starts side by side as fit, and of the start.

    It reads nothing, so what cannot fit the budget is refused at once.
    """
    gaps = has_gaps(source, options.missing, source.survey)
    loss, by_row = options.loss(gaps), options.constraints(source.modes)[0].by_row
    every = tuple(sorted([*ranks] * options.n_starts, reverse=True))
    what = f"CP at rank {every[0]}" + (" with missing cells" if gaps else "")
    held, own = _held_bytes(source, every, options, gaps), start.passes(source, ranks, loss)

    def layouts(together: int) -> list[Layout]:
        runs: dict[str, Any] = {what: loss.sweeps(source, every[:together], by_row, held)}
        if own:
            runs[f'{what} with init="{start.name}"'] = own
        return session.plan_all(source, runs)

    together = int(np.searchsorted(np.cumsum(every), _MOST_COLUMNS, side="right"))
    while together > 1:
        with suppress(OverBudgetError):
            return layouts(together)
        together = -(-together // 2)
    return layouts(1)


def sweep_plan(
    source: Source, ranks: Sequence[int], start: Start, options: FitOptions, session: Session
) -> Plan:
    layouts = plan_runs(source, ranks, start, options, session)
    planned, loss = (
        layouts[0].chosen,
        options.loss(has_gaps(source, options.missing, source.survey)),
    )
    plan = make_plan(layouts[0], sweep, [None] * len(source.shape), planned, None)
    count = len(list(turns([*ranks] * options.n_starts, loss, planned)))
    peak = max(layout.peak_memory for layout in layouts)
    return replace(
        plan, n_tasks=count * plan.n_tasks, n_reads=count * plan.n_reads, peak_memory=peak
    )


def _held_bytes(source: Source, ranks: Sequence[int], options: FitOptions, gaps: bool) -> int:
    """What the starts keep, beside the old and the new factors of the sweep itself."""
    apart = gaps or len(ranks) > 1  # then each has old and new factors of its own
    altered = options.accelerate or options.named or options.l2 > 0
    copies = 2 * apart + bool(altered) + options.accelerate
    widths, ndim = list(map(padded_width, ranks)), len(source.shape)
    grams = 2 * apart * ndim * sum(width**2 for width in widths)
    return 8 * (copies * sum(source.extents) * sum(widths) + grams) + _ITERATE_BYTES * len(ranks)


def _opened(
    source: Source,
    plan: Callable[[], list[Layout]],
    options: FitOptions,
    session: Session,
    runs: ExitStack,
) -> tuple[Problem, Layout | None]:
    """The problem, and the start's layout. Gaps that only a read shows call for a new plan."""
    layout, *own = plan()
    planned_gaps = has_gaps(source, options.missing, source.survey)
    run = runs.enter_context(session.open(layout))
    source.survey = found = surveyed(source, run)
    gaps, norm = has_gaps(source, options.missing, found), checked_norm(found)
    if gaps != planned_gaps:
        runs.close()
        layout, *own = plan()
        run = runs.enter_context(session.open(layout))
    loss, constraints = options.loss(gaps, norm), options.constraints(source.modes, norm)
    problem = Problem(run, layout.chosen, source.extents, source.n_cells, loss, constraints)
    return problem, next(iter(own), None)


def _resumed(
    problem: Problem, data: Opened, rank: int, session: Session, checkpoint: SweepCheckpoint | None
) -> list[Iterate]:
    if checkpoint is None:
        return []
    marks = [] if data.store_id is not None else _projections(problem, rank)
    if (reached := checkpoint.resume([problem.loss.norm, *marks])) is None:
        return []
    session.n_reads = reached.n_reads
    return reached.states


def _projections(problem: Problem, rank: int) -> list[float]:
    """Data with no store's id is known by its products with a few random rank-1 tensors."""
    rng, objective = np.random.default_rng(0), problem.objective([rank])
    shapes = [(length, objective.columns.width) for length in problem.extents]
    probes = [Factor(rng.standard_normal(shape), np.empty(0)) for shape in shapes]
    sums = sums_for(problem.run, problem.sweep, probes, 0, objective)
    return overlap_of(sums, probes[0].matrix)[:4].tolist()


def _first_states(
    problem: Problem,
    ranks: Sequence[int],
    start: Start,
    count: int,
    session: Session,
    layout: Layout | None,
) -> list[Iterate]:
    """In float32 for float32 data, unless products of it could leave float32's range."""
    source = problem.run.layout.source
    single = source.dtype.kind == "f" and source.dtype.itemsize == 4
    safe = 1e-8 < problem.loss.norm < 1e20 and math.prod(source.shape) < 2**64
    narrow = single and safe and problem.loss.in_float32 and not start.is_near
    dtype = np.dtype(np.float32) if narrow else FLOAT64
    return [
        Iterate(first_factors(matrices, problem.constraints, dtype), matrices[0].shape[1])
        for matrices in start.matrices_for(problem, ranks, count, session, layout)
    ]


def _best_models(
    data: Opened,
    options: FitOptions,
    stop: Stop,
    session: Session,
    norm: float,
    states: list[Iterate],
    judged: list[Iterate],
) -> list[CPModel]:
    """``judged`` are the same states, in the precision that their sweeps had."""
    count = options.n_starts
    return [
        best_model(
            states[first : first + count],
            list(map(stop.has_converged, judged[first : first + count])),
            options,
            modes=data.source.modes,
            norm=norm,
            n_reads=session.n_reads,
            mode_names=data.mode_names,
            labels=data.read_labels(),
            preprocessing=data.preprocessing,
        )
        for first in range(0, len(states), count)
    ]
