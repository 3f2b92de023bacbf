"""``CPModel.project``: one update of one factor, from new data, with the others held."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.threads import by_row_blocks
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.methods.cp.diagnostics.against import as_visited, even_shares, options_of
from slabwise.methods.cp.diagnostics.deviances import settled_rows
from slabwise.methods.cp.diagnostics.soaring import warn_if_soaring
from slabwise.methods.cp.factors import FLOAT64, Factor, as_factor
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.loop import sums_for, updater
from slabwise.methods.cp.losses.majorised import Majorised
from slabwise.methods.cp.objective import Objective
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import survey_of, surveyed
from slabwise.store.sources import Source

_MOST_ROUNDS = 2000  # of HALS, which starts from the unconstrained solution and seldom needs 20
_SETTLED = 1e-13


def projected(model: Fitted, source: Source, mode: int, session: Session) -> np.ndarray:
    """The loadings of each slice of ``mode``, or NaN for one that has no observed cell."""
    source = as_visited(model, source)
    found = source.survey if model.loss == "gaussian" else survey_of(source, session)
    loadings = _projected(model, source, mode, session, found)
    warn_if_soaring(model, loadings, mode, source, session)
    return loadings


def _projected(
    model: Fitted, source: Source, mode: int, session: Session, found: Survey | None
) -> np.ndarray:
    """An array is taken to be complete, and read again only if the result shows that it is not."""
    options, norm = options_of(model), float(model.weights.max()) or 1.0
    loss, ranks = options.loss(has_gaps(source, model.missing, found), norm), (model.rank,)
    constraints, axis = options.constraints(source.modes, norm), source.modes.index(mode)
    shares = even_shares(model, norm)
    constraints[axis] = constraints[axis].for_rows(model.factors[mode] * shares)
    objective = Objective(
        loss, loss.columns(ranks), source.extents, source.n_cells, FLOAT64, constraints
    )
    sweeps = loss.sweeps(
        source, ranks, False, 8 * (2 + 6 * loss.lags) * model.rank * source.shape[mode]
    )
    layout = session.plan(source, sweeps, "Projecting")
    with session.open(layout) as run, session.progress("Projecting", 1) as progress:
        matrices = (
            np.zeros((source.shape[n], model.rank)) if n == mode else model.factors[n] * shares
            for n in source.modes
        )
        factors = objective.joined([list(map(as_factor, matrices))])
        if isinstance(loss, Majorised):
            loss.check(run)
            rows = _iterated(run, factors, axis, objective, model.factors[mode] * shares)
            return rows / np.where(shares > 0, shares, 1)
        sums = sums_for(run, layout.chosen, factors, axis, objective, progress)
        if np.isfinite(sums).all():
            others = {n: own for n, own in options.named.items() if n != mode}
            unbound = replace(options, named=others).constraints(source.modes, norm)
            factors[axis] = as_factor(model.factors[mode] * shares)  # the penalties stay as fitted
            steps = [objective._replace(constraints=unbound), objective]
            rows = _solved(sums, factors, axis, steps[: 1 + (mode in options.named)])
            return rows / np.where(shares > 0, shares, 1)
        if found is not None:
            raise InputError("The projection overflows float64. Scale the data down.")
        found = surveyed(source, run)
    del factors, sums
    return _projected(model, source, mode, session, found)


def _iterated(
    run: Run, factors: list[Factor], axis: int, objective: Objective, fitted: np.ndarray
) -> np.ndarray:
    """For a loss that lags. It begins at the mean of the rows that were ``fitted``."""
    (loss, columns), constraint = objective[:2], objective.constraints[axis]
    update = updater([*factors[:axis], as_factor(fitted), *factors[axis + 1 :]], axis, objective)
    (own,), matrix = columns.blocks, factors[axis].matrix

    def step(rows: np.ndarray) -> np.ndarray:
        matrix[:, own] = rows
        update(sums_for(run, run.layout.chosen, factors, axis, objective), matrix, matrix)
        return matrix[:, own].copy()

    rows = settled_rows(step, np.tile(fitted.mean(axis=0), (len(matrix), 1)), constraint)
    rows[loss.unobserved(factors[axis], columns)] = np.nan
    return rows


def _solved(
    sums: np.ndarray, factors: Sequence[Factor], axis: int, objectives: Sequence[Objective]
) -> np.ndarray:
    """The free solution, and from there the updates under the constraint, if there is one."""
    free, *bound = (updater(factors, axis, objective) for objective in objectives)
    loss, columns = objectives[0].loss, objectives[0].columns
    (own,) = columns.blocks

    def solve(block: slice) -> np.ndarray:
        rows = np.zeros(sums[block].shape)
        free(sums[block], rows, rows)
        for update in bound:
            rows[:, own] = objectives[-1].constraints[axis].project(rows[:, own].copy())
            for _ in range(_MOST_ROUNDS):
                update(sums[block], before := rows.copy(), rows)
                moved = np.abs(rows - before)[:, own].max(axis=1)
                if (moved <= _SETTLED * np.abs(rows[:, own]).max(axis=1)).all():
                    break
        rows[loss.unobserved(Factor(rows, np.empty(0)), columns)] = np.nan
        return rows[:, own]

    return np.concatenate(by_row_blocks(solve, len(sums)))
