"""One call's fits: plan the runs, make the starts, hand the loop its objects, and take the best."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import note
from slabwise.kernels.rows import padded_width
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.cp.checkpoint import Reached, SweepCheckpoint
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.doubts import warn_of_plateau
from slabwise.methods.cp.ending import best_model
from slabwise.methods.cp.examining import examined
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.loop import Problem, Repair, als, sweep, turns
from slabwise.methods.cp.losses.cells import TALLY
from slabwise.methods.cp.losses.named import refuse_saturated
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.momentum import Momentum, Stepper
from slabwise.methods.cp.options import FitOptions, has_gaps
from slabwise.methods.cp.output import at_hand
from slabwise.methods.cp.repairs import Precision, Restarts, Reviving
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.starts.given import check_reach
from slabwise.methods.cp.starts.pruning import is_plateau
from slabwise.methods.cp.starts.robust import with_delta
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
    planner: Callable[..., "Planned"] | None = None,
) -> list[CPModel]:
    """The best model of each rank, out of ``options.n_starts``. All of them share each read.

    ``planner`` takes the place of `plan_runs`. Factors in blocks come back as stored matrices.
    """
    plan = functools.partial(planner or plan_runs, data.source, ranks, start, options, session)
    with (
        ExitStack() as runs,
        checkpointed(checkpoint.write if checkpoint else None) as offer,
        session.progress("CP", stop.n_iter_max) as progress,
    ):
        problem, (_, route, layout, *_) = _opened(data.source, plan, options, session, runs)
        if (reached := _resumed(problem, data, ranks[0], session, checkpoint)) is None:
            _note_fallback(start.routes(data.source, problem.loss)[0], route)
            states = route.states(problem, ranks, options.n_starts, session, layout)
            problem = with_delta(problem, states, session)
            check_reach(problem, states[0])
            reached = Reached(states, session.n_reads, route.name, problem.loss.delta)
        states, _, name, delta = reached
        if delta != problem.loss.delta:
            loss = replace(options, delta=delta).loss(problem.loss.gaps, problem.loss.norm)
            problem, session.n_reads = problem._replace(loss=loss.against(problem.run)), reached[1]
        options = replace(options, delta=delta or None)
        models = functools.partial(_best_models, data, options, session, problem.loss.norm, name)

        def watch(states: list[Iterate]) -> Any:
            sweeps, fit = (max(len(s.history) for s in states), max(s.history[-1] for s in states))
            progress.show(f"sweep {sweeps}, fit {fit:.6f}")
            offer(Reached(list(states), session.n_reads, name, delta))
            found = models(states, list(map(stop.has_converged, states))) if callback else []
            return callback and callback(*(at_hand(model, session) for model in found))

        progress.advance(max(len(state.history) for state in states))
        precision = Precision(problem, stop)
        repairs: list[Repair] = [precision, *[Restarts(problem.constraints)] * options.accelerate]
        stepper = stepper_for(problem, options, stop.tol, problem.run.layout.threads)
        als(problem, states, stop, stepper, repairs=repairs, watch=watch, progress=progress)
        converged, final = list(map(stop.has_converged, states)), precision.in_float64(states)
        for n in (
            () if route.is_searched or problem.loss.lags else _winners(final, options.n_starts)
        ):
            if converged[n] and is_plateau(problem, final[n], stop.tol):
                converged[n] = False
                warn_of_plateau(final[n].rank, start.name)
    return examined(models(final, converged), data, stop.tol, session)


def stepper_for(problem: Problem, options: FitOptions, tol: float, threads: int = 1) -> Stepper:
    stepper = Momentum(tol, problem.constraints, threads) if options.accelerate else Stepper()
    return Reviving(stepper, problem.constraints)


class Planned(NamedTuple):
    """The layout of the ``sweeps``, the ``start`` that was taken, and the layout of its own run.

    ``problem`` gives the loop's problem from that for whole factors, and ``graph`` draws a sweep.
    """

    sweeps: Layout
    start: Start
    own: Layout | None = None
    problem: Callable[[Problem], Problem] = lambda problem: problem
    graph: Callable[..., Any] = sweep


def plan_runs(
    source: Source, ranks: Sequence[int], start: Start, options: FitOptions, session: Session
) -> Planned:
    """As many starts side by side as fit. It reads nothing, so it refuses a budget at once."""
    gaps = has_gaps(source, options.missing, source.survey)
    loss, by_row = options.loss(gaps), options.constraints(source.modes)[0].by_row
    every = tuple(sorted([*ranks] * options.n_starts, reverse=True))
    what = f"CP at rank {every[0]}" + (" with missing cells" if gaps else "")
    held = _held_bytes(source, every, options, gaps)

    def planned(route: Start, together: int) -> Planned:
        runs: list[Any] = [(source, loss.sweeps(source, every[:together], by_row, held), what)]
        if own := route.passes(source, ranks, loss):
            runs.append((source, own, f'{what} with init="{route.name}"'))
        sweeps, *others = session.plan_all(runs)
        return Planned(sweeps, route, others[0] if own else None)

    counts = [max(int(np.searchsorted(np.cumsum(every), _MOST_COLUMNS, side="right")), 1)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // 2))
    *first, last = itertools.product(start.routes(source, loss), counts)
    for choice in first:
        with suppress(OverBudgetError):
            return planned(*choice)
    return planned(*last)


def sweep_plan(source: Source, ranks: Sequence[int], options: FitOptions, planned: Planned) -> Plan:
    layout, _, own, _, graph = planned
    loss = options.loss(has_gaps(source, options.missing, source.survey))
    plan = make_plan(layout, graph, [None] * len(source.shape), layout.chosen, None)
    count = len(list(turns([*ranks] * options.n_starts, loss, layout.chosen)))
    peak = max(layout.peak_memory, own.peak_memory if own else 0)
    return replace(
        plan, n_tasks=count * plan.n_tasks, n_reads=count * plan.n_reads, peak_memory=peak
    )


def _held_bytes(source: Source, ranks: Sequence[int], options: FitOptions, gaps: bool) -> int:
    """What the starts keep, beside the old and the new factors of the sweep itself."""
    loss = options.loss(gaps)
    lags, apart = loss.lags, not loss.columns(tuple(ranks[:2])).are_own  # each with its own factors
    altered = options.accelerate or options.named or options.l2 > 0
    copies = 2 * apart + bool(altered) + options.accelerate + lags * (1 + apart)
    widths, ndim = list(map(padded_width, ranks)), len(source.shape)
    grams = 2 * apart * ndim * sum(width**2 for width in widths)
    axes = zip(source.extents, options.constraints(source.modes), strict=True)
    whole = max(length * (not constraint.by_row) for length, constraint in axes)
    cells = copies * sum(source.extents) * sum(widths) + whole * (8 * max(widths) + 24) + grams
    return 8 * cells + _ITERATE_BYTES * len(ranks)


def _opened(
    source: Source,
    plan: Callable[[], Planned],
    options: FitOptions,
    session: Session,
    runs: ExitStack,
) -> tuple[Problem, Planned]:
    """Gaps that only a read shows call for a new plan."""
    planned = plan()
    planned_gaps = has_gaps(source, options.missing, source.survey)
    run = runs.enter_context(session.open(planned.sweeps))
    source.survey = found = surveyed(source, run)
    gaps, norm = has_gaps(source, options.missing, found), checked_norm(found)
    if gaps != planned_gaps:
        runs.close()
        planned = plan()
        run = runs.enter_context(session.open(planned.sweeps))
    loss, constraints = (
        options.loss(gaps, norm).against(run),
        options.constraints(source.modes, norm),
    )
    refuse_saturated(loss)
    chosen = planned.sweeps.chosen
    problem = Problem(run, chosen, source.extents, source.n_cells, loss, constraints)
    return planned.problem(problem), planned


def _note_fallback(wanted: Start, taken: Start) -> None:
    if taken.name != wanted.name and not taken.is_searched:
        note(
            f'The memory budget has no room for the start "{wanted.name}", so it is '
            f'"{taken.name}", which may be slower or end at a poorer model.'
        )


def _resumed(
    problem: Problem, data: Opened, rank: int, session: Session, checkpoint: SweepCheckpoint | None
) -> Reached | None:
    if checkpoint is None:
        return None
    marks = [] if data.store_id is not None else _projections(problem, rank)
    if (reached := checkpoint.resume([problem.loss.norm, *marks], problem.placed)) is not None:
        session.n_reads = reached.n_reads
    return reached


def _projections(problem: Problem, rank: int) -> list[float]:
    """Data with no store's id is known by its products with a few random rank-1 tensors."""
    rng, objective = np.random.default_rng(0), problem.objective([rank])
    if problem.loss.lags:  # its own read is not linear in the data
        probe = Kruskal(
            np.ones(1), [problem.drawn(rng.standard_normal, (n, 1)) for n in problem.extents]
        )
        return [float(problem.reduce(TALLY, probe, np.dot))]
    shapes = [(length, objective.columns.width) for length in problem.extents]
    probes = [Factor(problem.drawn(rng.standard_normal, shape), np.empty(0)) for shape in shapes]
    return problem.overlap(probes, objective)[:4].tolist()


def _winners(states: Sequence[Iterate], count: int) -> list[int]:
    """The place of each rank's best start."""
    groups = (range(first, first + count) for first in range(0, len(states), count))
    return [min(group, key=lambda n: states[n].cost) for group in groups]


def _best_models(
    data: Opened,
    options: FitOptions,
    session: Session,
    norm: float,
    start: str,
    states: list[Iterate],
    converged: list[bool],
) -> list[CPModel]:
    count = options.n_starts
    return [
        best_model(
            states[first : first + count],
            converged[first : first + count],
            options,
            modes=data.source.modes,
            norm=norm,
            start=start,
            n_reads=session.n_reads,
            mode_names=data.mode_names,
            labels=data.read_labels(),
            preprocessing=data.preprocessing,
        )
        for first in range(0, len(states), count)
    ]
