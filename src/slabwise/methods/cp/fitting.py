"""One call's fits: open the run, make the starts, hand the loop its objects, and take the best."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.errors import note
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.cp.checkpoint import Reached, SweepCheckpoint
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.diagnostics.soaring import observed_peaks
from slabwise.methods.cp.doubts import warn_of_plateau
from slabwise.methods.cp.ending import at_hand, examined, model_of
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.loop import Problem, Repair, als
from slabwise.methods.cp.losses.cells import TALLY
from slabwise.methods.cp.losses.named import refuse_saturated
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.momentum import Momentum, Stepper
from slabwise.methods.cp.options import FitOptions, has_gaps
from slabwise.methods.cp.planning import Planned, plan_runs
from slabwise.methods.cp.repairs import Precision, Restarts, Reviving
from slabwise.methods.cp.starts.base import Start, Wanted
from slabwise.methods.cp.starts.given import check_reach
from slabwise.methods.cp.starts.robust import with_delta
from slabwise.methods.cp.starts.trials import is_plateau
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.methods.surveying import checked_norm, surveyed
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source


def fit_models(
    data: Opened,
    ranks: Sequence[int],
    start: Start,
    options: FitOptions,
    stop: Stop,
    session: Session,
    checkpoint: SweepCheckpoint | None = None,
    callback: Callable[[CPModel], Any] | None = None,
    planner: Callable[..., Planned] | None = None,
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
        problem, planned = _opened(data.source, plan, options, session, runs)
        if (begun := _resumed(problem, data, ranks[0], options, session, checkpoint)) is None:
            _note_fallback(start.routes(data.source, problem.loss)[0], planned.start)
            begun = _started(
                Wanted(problem, ranks, options.n_starts, session, planned.own), planned.start
            )
        problem, reached = begun
        states, options = reached.states, replace(options, delta=reached.delta or None)
        reached = reached._replace(upright=options.upright)

        def models(states: list[Iterate], converged: list[bool]) -> list[CPModel]:
            known = {"n_reads": session.n_reads, "start": reached.start}
            return [
                model_of(data, states[own], converged[own], options, problem.loss.norm, **known)
                for own in _by_rank(len(ranks), options.n_starts)
            ]

        def watch(states: list[Iterate]) -> Any:
            sweeps, fit = (max(len(s.history) for s in states), max(s.history[-1] for s in states))
            progress.show(f"sweep {sweeps}, fit {fit:.6f}")
            offer(reached._replace(states=list(states), n_reads=session.n_reads))
            found = models(states, list(map(stop.has_converged, states))) if callback else []
            return callback and callback(*(at_hand(model, session) for model in found))

        progress.advance(max(len(state.history) for state in states))
        final, converged = _swept_out(problem, states, options, stop, watch, progress)
        bests = [
            min(range(own.start, own.stop), key=lambda n: final[n].cost)
            for own in _by_rank(len(ranks), options.n_starts)
        ]
        if not (planned.start.is_searched or problem.loss.lags):
            for n in bests:
                if converged[n] and is_plateau(problem, final[n], stop.tol):
                    converged[n] = False
                    warn_of_plateau(final[n].rank, start.name)
        is_read = problem.loss.gaps and stop.tol > 0  # counted sweeps are all the reads there are
        peaks = observed_peaks(problem, [final[n] for n in bests]) if is_read else []
    found = models(final, converged)
    return list(map(examined, found, peaks)) if is_read else found


def _swept_out(
    problem: Problem,
    states: list[Iterate],
    options: FitOptions,
    stop: Stop,
    watch: Callable[[list[Iterate]], Any],
    progress: Progress,
) -> tuple[list[Iterate], list[bool]]:
    """Each start after its last sweep, in float64, and whether it has converged."""
    precision, constraints = Precision(problem, stop), problem.constraints
    repairs: list[Repair] = [precision]
    stepper = Stepper()
    if options.accelerate:
        repairs.append(Restarts(constraints))
        stepper = Momentum(stop.tol, constraints, problem.run.layout.threads)
    stepper = Reviving(stepper, constraints)
    als(problem, states, stop, stepper, repairs=repairs, watch=watch, progress=progress)
    return precision.in_float64(states), list(map(stop.has_converged, states))


def _by_rank(n_ranks: int, n_starts: int) -> list[slice]:
    return [slice(n * n_starts, (n + 1) * n_starts) for n in range(n_ranks)]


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
    refuse_saturated(loss := options.loss(gaps, norm).against(run))
    chosen, constraints = planned.sweeps.chosen, options.constraints(source.modes, norm)
    problem = Problem(run, chosen, source.extents, source.n_cells, loss, constraints)
    return planned.problem(problem), planned


def _started(wanted: Wanted, start: Start) -> tuple[Problem, Reached]:
    """The first iterates. A loss may take its scale from them, which changes the problem."""
    states = start.states(wanted)
    problem = with_delta(wanted.problem, states, wanted.session)
    check_reach(problem, states[0])
    return problem, Reached(states, wanted.session.n_reads, start.name, problem.loss.delta)


def _note_fallback(wanted: Start, taken: Start) -> None:
    if taken.name != wanted.name and not taken.is_searched:
        note(
            f'The memory budget has no room for the start "{wanted.name}", so it is '
            f'"{taken.name}", which may be slower or end at a poorer model.'
        )


def _resumed(
    problem: Problem,
    data: Opened,
    rank: int,
    options: FitOptions,
    session: Session,
    checkpoint: SweepCheckpoint | None,
) -> tuple[Problem, Reached] | None:
    """As `_started`, if there is a checkpoint with a state."""
    if checkpoint is None:
        return None
    loss, marks = problem.loss, [] if data.store_id is not None else _projections(problem, rank)
    if (reached := checkpoint.resume([loss.norm, *marks], problem.placed)) is None:
        return None
    if reached.delta != loss.delta:
        loss = replace(options, delta=reached.delta).loss(loss.gaps, loss.norm).against(problem.run)
    session.n_reads = reached.n_reads
    return problem._replace(loss=loss), reached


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
