"""The CP loop: alternating updates of the factors, one mode at a time.

    until the fit settles:
        for each mode:
            system = loss.system(what a read of the data gathered for that mode)
            factor = constraint.update(system, factor)

It serves stores and arrays, Tucker cores and replicas alike. What differs is handed to it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.flow import Flow, Handle
from slabwise.engine.passes import Pass
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.threads import by_row_blocks
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.penalties import coupling, penalty_of
from slabwise.methods.cp.factors import (
    FLOAT64,
    Factor,
    balanced,
    gram_of,
    gram_product,
    overlap_of,
    with_gram,
)
from slabwise.methods.cp.momentum import Stepper
from slabwise.methods.cp.objective import Loss, Objective, Read, Sweep, Update
from slabwise.methods.cp.state import Iterate
from slabwise.methods.cp.systems import Gram

Repair = Callable[[list[Iterate], list[int]], None]


class AfterSweep(NamedTuple):
    """The factors whose fit the ``overlap`` shows, each model's new factors, and by axis the rows
    that have no observed cell."""

    scored: list[Factor]
    overlap: Any
    models: Iterable[list[Factor]]
    unobserved: Iterable[np.ndarray]


class Problem(NamedTuple):
    """The data, as a ``run`` and the ``sweep`` that was planned for it, and what to minimise.

    Its methods are for factors in memory. ``cp/sharded/`` has them for factors in blocks.
    """

    run: Run
    sweep: Sweep
    extents: tuple[int, ...]
    n_entries: int
    loss: Loss
    constraints: Sequence[Constraint]

    def objective(self, ranks: Sequence[int], dtype: np.dtype = FLOAT64) -> Objective:
        columns = self.loss.columns(tuple(ranks))
        return Objective(self.loss, columns, self.extents, self.n_entries, dtype, self.constraints)

    def swept(
        self, models: list[list[Factor]], objective: Objective, progress: Progress | None
    ) -> AfterSweep:
        """One sweep from these factors, side by side. It empties ``models``, to free them."""
        factors, columns = objective.joined(models), objective.columns
        departed = factors if self.loss.lags else None
        models.clear()
        factors = self.run.compute(sweep, factors, self.sweep, objective, progress=progress)
        proper = factors[: len(self.extents)]
        return AfterSweep(
            departed or proper,
            factors[self.sweep.reads[-1].targets[-1]].overlap,
            ([columns.parted(f, n) for f in factors] for n in range(len(columns.blocks))),
            (self.loss.unobserved(f, columns) for f in proper),
        )

    def overlap(self, factors: Sequence[Factor], objective: Objective) -> np.ndarray:
        """Of the first factor with its sums. It takes one read."""
        return overlap_of(sums_for(self.run, self.sweep, factors, 0, objective), factors[0].matrix)

    def reduce(self, a_pass: Pass, model: Any, *args: Any) -> Any:
        """One read that sets each cell beside the value of a ``model``, wherever the cell lies."""
        return self.run.reduce(a_pass, model, *args)

    def placed(self, matrix: Any) -> Any:
        """A matrix, stored or not, where factors lie."""
        return np.asarray(matrix)

    def drawn(self, draw: Any, shape: tuple[int, int]) -> Any:
        """``draw(shape)``, for a method of a generator, where factors lie."""
        return draw(shape)


def als(
    problem: Problem,
    states: list[Iterate],
    stop: Callable[[Iterate], bool],
    stepper: Stepper,
    *,
    repairs: Sequence[Repair] = (),
    watch: Callable[[list[Iterate]], Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Sweep each of ``states`` until it stops, and replace it in that list.

    Before each sweep, ``repair(states, those that still run)`` may replace some. After it, a true
    result of ``watch(states)`` ends them all.
    """
    if problem.loss.lags:
        _look_ahead(problem, states, [n for n, state in enumerate(states) if not stop(state)])
    while running := [n for n, state in enumerate(states) if not stop(state)]:
        for repair in repairs:
            repair(states, running)
        ranks = [states[n].rank for n in running]
        for turn in turns(ranks, problem.loss, problem.sweep):
            bar = None if turn.start else progress
            after = _swept(problem, [states[n] for n in running[turn]], stepper, bar)
            for n in running[turn]:
                states[n] = stepper.arrival(states[n], after.pop(0))
        if watch is not None and watch(states):
            break


def _look_ahead(problem: Problem, states: list[Iterate], running: list[int]) -> None:
    """A new or a resumed start lacks the update that its last sweep would have left."""
    lacking = [n for n in running if states[n].ahead is None]
    ranks = [states[n].rank for n in lacking]
    for turn in turns(ranks, problem.loss, problem.sweep) if lacking else ():
        after = _swept(problem, [states[n] for n in lacking[turn]], Stepper(), None)
        for n in lacking[turn]:
            states[n] = replace(states[n], ahead=after.pop(0).ahead)


def turns(ranks: Sequence[int], loss: Loss, planned: Sweep) -> Iterator[slice]:
    """The runs of models that go side by side: as many as the plan has room for."""
    first = 0
    for last in range(1, len(ranks)):
        if loss.columns(tuple(ranks[first : last + 1])).width > planned.width:
            yield slice(first, last)
            first = last
    yield slice(first, len(ranks))


def _swept(
    problem: Problem, states: Sequence[Iterate], stepper: Stepper, progress: Progress | None
) -> list[Iterate]:
    """``states`` after one sweep, side by side."""
    objective = problem.objective([state.rank for state in states], states[0].dtype)
    first = not (states[0].history or states[0].penalty or states[0].ahead)
    objective = objective._replace(first=first)
    loss, columns = objective.loss, objective.columns
    departures = list(map(stepper.departure, states))
    departed = list(departures) if loss.lags else []
    problem = _in_pairs(problem, states, departures)
    factors, overlap, models, unseen = problem.swept(departures, objective, progress)
    scored = (factors, overlap, columns)
    fits, misfits, runaways = loss.fits(*scored), loss.misfits(*scored), loss.runaways(*scored)
    unobserved, results = states[0].unobserved or tuple(unseen), []
    for n, (state, own) in enumerate(zip(states, models, strict=True)):
        foreseen = [own.pop(), *own[1:]] if problem.sweep.reads[-1].foresees else None
        own, penalty = _penalised(own, state.rank, problem)
        history, ahead = (*state.history, fits[n]), None
        if departed:
            own, ahead = departed[n], own
            penalty = penalty_of(own, problem.constraints)
        after = Iterate(own, state.rank, history, penalty, unobserved, restarts=state.restarts)
        after = replace(after, runaways=runaways[n], misfit=misfits[n], promised=state.promised)
        results.append(replace(after, ahead=ahead, foreseen=foreseen))
    return results


def _in_pairs(problem: Problem, states: Sequence[Iterate], departures: list[Any]) -> Problem:
    """The problem with the next sweep of a pair, if one is of use. The second sweep is handed the
    foreseen sums, after each model's factors."""
    if problem.sweep.pair is None:
        return problem
    first, second = problem.sweep.pair
    if all(map(Iterate.foresees, states, departures)):
        sums = (state.foreseen[0] for state in states if state.foreseen)
        departures[:] = [[*own, each] for own, each in zip(departures, sums, strict=True)]
        return problem._replace(sweep=second)
    # Factors that were moved after the last sweep will most likely be moved after this one.
    pairs = zip(states, departures, strict=True)
    stay = all(own is state.factors and not state.penalty for state, own in pairs)
    return problem._replace(sweep=first) if stay else problem


def _penalised(factors: list[Factor], rank: int, problem: Problem) -> tuple[list[Factor], float]:
    """The model and its penalty. That is least if each weight is spread evenly over the modes,
    which ALS would take very many sweeps to find."""
    constraints = problem.constraints
    if any(c.penalty(factor) for c, factor in zip(constraints, factors, strict=True)):
        factors = balanced(factors, rank, [c.is_fixed for c in constraints])
    return factors, penalty_of(factors, constraints)


def sweep(
    flow: Flow, factors: Sequence[Any], planned: Sweep, objective: Objective
) -> Handle[list[Factor]]:
    """Update every factor once, as one graph. A read may serve several modes.

    The slab mode's sums follow the factors: the result's if this sweep foresees them, and
    ``factors`` if the last one did.
    """
    current = [flow.input(factor) for factor in factors]
    if not any(read.solves or 0 in read.targets for read in planned.reads):
        known = current.pop()
        current[0] = flow.call(solve_foreseen, known, current, objective)
    for read in planned.reads:
        partial = flow.reduce(planned, current, read, objective, updater)
        if planned.measure and read is planned.reads[0]:
            measure = flow.call(planned.measure, partial)
        if read.solves:
            current[0] = flow.call(join_rows, planned.sums, partial, read, objective)
        for axis in read.targets:
            last = axis == planned.reads[-1].targets[-1] and not planned.measure
            arguments = (partial, current, read, axis, objective, last)
            current[axis] = flow.call(solve, planned.sums, *arguments)
    if planned.measure:
        current[axis] = flow.call(with_overlap, current[axis], measure)
    if read.foresees:
        current.append(flow.call(join_rows, planned.sums, partial, read, objective, current[:]))
    return flow.call(collect, *current)


def updater(factors: Sequence[Factor], axis: int, objective: Objective) -> Update:
    """How any rows of one factor are updated, while the other factors stand still."""
    loss, columns, constraint = objective.loss, objective.columns, objective.constraints[axis]
    grams = _grams(factors, axis, objective)

    def update(sums: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
        for model, (block, gram) in enumerate(zip(columns.blocks, grams, strict=True)):
            system = loss.system(sums, gram, columns, model)
            new[..., block] = constraint.update(system, old[..., block])
        loss.derive(new, columns, sums)

    return update


def _grams(factors: Sequence[Factor], axis: int, objective: Objective) -> list[Gram]:
    """Each model's Gram product, with the ridge of the penalties on any axis."""
    product, grams = gram_product(factors, axis), []
    coupled = coupling(factors, objective.constraints, axis, objective.first)
    exposure = objective.loss.exposure(factors, axis)
    for block in objective.columns.blocks:
        own = product[..., block, block]
        pays: Any = np.True_
        ridge = objective.constraints[axis].ridge(own, objective.first)
        if coupled is not None:
            pays, shares = (each[block] for each in coupled)
            ridge = shares * own.diagonal() + (0 if ridge is None else ridge)
        exposed = None if exposure is None else exposure[block]
        grams.append(Gram(own, ridge, objective.dtype, pays, exposed))
    return grams


def solve(
    sums_of: Callable[..., np.ndarray],
    partial: Any,
    factors: list[Factor],
    read: Read,
    axis: int,
    objective: Objective,
    last: bool,
) -> Factor:
    return updated(sums_of(partial, factors, read, axis, objective), factors, axis, objective, last)


def solve_foreseen(sums: Factor, factors: list[Factor], objective: Objective) -> Factor:
    return updated(sums.matrix, factors, 0, objective)


def updated(
    sums: np.ndarray, factors: list[Factor], axis: int, objective: Objective, last: bool = False
) -> Factor:
    """The new factor, by blocks of rows if its constraint allows. The ``last`` gives the fit."""
    update, columns = updater(factors, axis, objective), objective.columns
    old = factors[axis].matrix
    n_filled = sum(block.stop - block.start for block in columns.blocks)
    new = aligned(sums.shape, objective.dtype, zero=n_filled < columns.width)

    def solve_block(rows: slice) -> tuple[np.ndarray, Any]:
        own = sums[rows].astype(np.float64, copy=False)
        update(own, old[rows], new[rows])
        return gram_of(new[rows, ..., : columns.span]), overlap_of(own, new[rows]) if last else 0

    by_row = objective.constraints[axis].by_row
    results = by_row_blocks(solve_block, len(new)) if by_row else [solve_block(slice(None))]
    gram, overlap = (functools.reduce(np.add, terms) for terms in zip(*results, strict=True))
    return Factor(new, gram, overlap if last else None)


def join_rows(
    sums_of: Callable[..., np.ndarray],
    partial: Any,
    read: Read,
    objective: Objective,
    factors: Sequence[Factor] = (),
) -> Factor:
    """The slab mode's factor, from the rows that a read has solved; or the sums that it foresaw."""
    return with_gram(sums_of(partial, factors, read, 0, objective), objective.columns.span)


def with_overlap(factor: Factor, overlap: np.ndarray) -> Factor:
    return factor._replace(overlap=overlap)


def collect(*factors: Factor) -> list[Factor]:
    return list(factors)


def sums_for(
    run: Run,
    planned: Sweep,
    factors: Sequence[Factor],
    axis: int,
    objective: Objective,
    progress: Progress | None = None,
) -> np.ndarray:
    """One axis's sums, with no update: for least squares, its MTTKRP. It takes one read."""

    def build(flow: Flow) -> Handle[np.ndarray]:
        read, inputs = Read((axis,)), [flow.input(factor) for factor in factors]
        partial = flow.reduce(planned, inputs, read, objective, None)
        return flow.call(planned.sums, partial, [], read, axis, objective)

    return run.compute(build, progress=progress)
