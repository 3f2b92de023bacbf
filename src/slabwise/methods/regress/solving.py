"""A fit from end to end: plan the passes, run a solver on them, and make the model."""

import math
from typing import Any

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import InputError
from slabwise.kernels.regression import Coding
from slabwise.methods.plan import Plan, make_plan
from slabwise.methods.regress import descent, exact
from slabwise.methods.regress.coding import choose_coding, sample_rows, scales_and_offsets
from slabwise.methods.regress.estimates import make_model
from slabwise.methods.regress.model import Regression
from slabwise.methods.regress.objective import Objective, Ridge, Solution
from slabwise.methods.regress.options import Solver, check_solver
from slabwise.methods.regress.passes import MOMENTS, Sums, sum_rows, sums_pass
from slabwise.methods.regress.reading import Data, Request, read_data
from slabwise.store.rows import RowSlab

_WIDEST_EXAMINED = 2000  # past this, the Hessian would cost more than a whole descent
_LEAST_SAMPLE, _SAMPLE_ROWS_A_COEFFICIENT = 2048, 4096


def fit(given: Any, target: Any, request: Request, solver: Solver, engine: Any) -> Regression:
    with open_session(engine) as session, np.errstate(all="ignore"):
        data = read_data(given, target, request, session)
        n_sampled = _sample_size(data, solver, session)
        layout, with_factor = _plan(data, solver, n_sampled, session)
        sample = sample_rows(data.source, n_sampled)
        coding = choose_coding(data, sample)
        with session.open(layout) as run, session.progress("Fitting", None) as progress:
            objective = _objective(data, coding, solver.l2, run, progress)
            if solver.name == "qr":
                solution = exact.solve_qr(objective)
            elif solver.name == "newton":
                solution = _newton(objective, coding, sample, solver)
            else:
                moments = run.reduce(MOMENTS, coding, data.design.width)
                solution = _descent(objective, moments, solver, with_factor)
        return make_model(data, coding, objective, solution, solver, session.n_reads)


def plan_pass(given: Any, target: Any, *, logistic: bool, engine: Engine | None = None) -> Plan:
    """The plan of one pass of the default solver. Making it parses the table."""
    with open_session(engine) as session:
        data = read_data(given, target, Request(logistic), session)
        solver = check_solver(logistic, "newton" if logistic else "qr", 0, None, None, None)
        layout, _ = _plan(data, solver, _sample_size(data, solver, session), session)
        return make_plan(layout, lambda flow: flow.reduce(layout.chosen))


def _sample_size(data: Data, solver: Solver, session: Session) -> int:
    n_rows, n_columns = data.source.shape
    wanted = min(n_rows // exact.SAMPLE_SHARE, _SAMPLE_ROWS_A_COEFFICIENT * data.design.width)
    wanted = max(wanted if solver.name == "newton" else 0, _LEAST_SAMPLE)
    return max(min(wanted, n_rows, session.memory // (16 * 8 * (n_columns + 1))), 1)


def _plan(data: Data, solver: Solver, n_sampled: int, session: Session) -> tuple[Layout, bool]:
    width, sample_bytes = data.design.width, 8 * n_sampled * (data.source.shape[1] + 1)
    factors = [True] if solver.is_exact else [True, False] if width <= _WIDEST_EXAMINED else [False]
    passes = [sums_pass(width, with_factor, sample_bytes) for with_factor in factors]
    try:
        layout = session.plan(data.source, passes, f"A regression with {width:,} coefficients")
    except OverBudgetError as error:
        if not solver.is_exact or width < 200:
            raise
        raise OverBudgetError(f'{error} Or take solver="lbfgs", which needs far less.') from None
    return layout, factors[passes.index(layout.chosen)]


def _objective(data: Data, coding: Coding, l2: float, run: Run, progress: Progress) -> Objective:
    scales, offsets = scales_and_offsets(coding, data.design.width)
    roots = math.sqrt(l2) * scales
    roots[: coding.intercept] = 0

    def sums(theta: np.ndarray, with_factor: bool) -> Sums:
        positive = data.loss.positive
        result = run.reduce(
            run.layout.chosen, coding, positive, theta, with_factor, progress=progress
        )
        progress.show(f"loss {data.loss.reported * result.totals[0]:.9g}")
        return result

    def refuse_cells() -> None:
        data.check_cells()
        raise InputError(
            "The data holds numbers so large that their squares overflow. Rescale the target, or "
            "look for a cell such as 1e300 that stands for a missing one."
        )

    n_rows = data.source.shape[0]
    return Objective(sums, n_rows, data.loss, Ridge(roots), coding.intercept, offsets, refuse_cells)


def _newton(objective: Objective, coding: Coding, sample: RowSlab, solver: Solver) -> Solution:
    def sums(rows: RowSlab, theta: np.ndarray, with_factor: bool) -> Sums:
        return sum_rows([rows], coding, objective.loss.positive, theta, with_factor)

    guess = None
    if len(sample.y) <= objective.n_rows // exact.SAMPLE_SHARE:
        guess = exact.guess_from(objective, sample, sums)
    return exact.solve_newton(objective, solver.n_iter_max, solver.tol, guess)


def _descent(objective: Objective, moments: np.ndarray, solver: Solver, examine: bool) -> Solution:
    problem, limits = descent.Standardised(objective, moments), (solver.n_iter_max, solver.tol)
    if solver.name == "lbfgs":
        solution = descent.solve_lbfgs(problem, *limits)
    elif solver.step is None:
        solution = descent.solve_gd(problem, *limits)
    else:
        solution = descent.solve_fixed_step(problem, *limits, solver.step)
    return descent.examined(problem, solution, solver.is_strict) if examine else solution
