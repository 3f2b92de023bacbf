"""A fit from end to end: plan the passes, run a solver on them, and make the model."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_real, check_tolerance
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
from slabwise.methods.regress.design import (
    dense_coding,
    sample_rows,
    scales_and_offsets,
    sparse_coding,
)
from slabwise.methods.regress.estimates import make_model, warn_of_the_end
from slabwise.methods.regress.model import Regression
from slabwise.methods.regress.objective import PenalisedLoss, Solution
from slabwise.methods.regress.passes import MOMENTS, LossSums, sums_pass
from slabwise.methods.regress.reading import Cases, ColumnChoice, read_cases
from slabwise.store.rows import RowSlab, SparseRows

_DEFAULTS = {"qr": (1, 0.0), "newton": (100, 1e-8), "gd": (10_000, 1e-10), "lbfgs": (1000, 1e-10)}
_WIDEST_EXAMINED = 2000  # past this, the Hessian would cost more than a whole descent
_WIDEST_NEWTON_PANEL = 256  # past this, a QR of mostly zeros is not worth its further digits
_LEAST_SAMPLE, _SAMPLE_ROWS_A_COEFFICIENT = 2048, 4096


@dataclass(frozen=True)
class Solver:
    name: str
    l2: float
    n_iter_max: int
    tol: float
    step: float | None

    @property
    def is_exact(self) -> bool:
        return self.name in ("qr", "newton")


def check_solver(
    logistic: bool, name: Any, l2: Any, n_iter_max: Any, tol: Any, step: Any
) -> Solver:
    names = ("newton" if logistic else "qr", "gd", "lbfgs")
    if not isinstance(name, str) or name not in names:
        raise InputError(
            f'solver must be "{names[0]}", "gd" or "lbfgs" for '
            f"{'logistic' if logistic else 'linear'} regression, but it is {name!r:.60}."
        )
    if step is not None and (step := check_real("step", step)) <= 0:
        raise InputError(f"step must be above 0, but it is {step:g}.")
    if step is not None and name != "gd":
        raise InputError(f'step is for solver="gd", and the solver is "{name}". Leave it out.')
    most, least = _DEFAULTS[name]
    return Solver(
        name,
        check_tolerance("l2", l2),
        most if n_iter_max is None else check_count("n_iter_max", n_iter_max),
        least if tol is None else check_tolerance("tol", tol),
        step,
    )


def fit(data: Any, choice: ColumnChoice, solver: Solver, engine: Engine | None) -> Regression:
    with open_session(engine) as session, np.errstate(all="ignore"):
        cases = read_cases(data, choice, session)
        n_sampled = _sample_size(cases, solver, session)
        layout, with_factor = _plan(cases, solver, n_sampled, session)
        if isinstance(cases.source, SparseRows):
            sample, coding = None, sparse_coding(cases.design, cases.source)
        else:
            sample = sample_rows(cases.source, n_sampled)
            coding = dense_coding(cases.design, cases.ranks, sample)
        with session.open(layout) as run, session.progress("Fitting", None) as progress:
            objective = _objective(cases, coding, solver.l2, run, progress)
            if solver.name == "qr":
                solution = exact.solve_qr(objective)
            elif solver.name == "newton":
                solution = _newton(objective, coding, sample, solver, layout)
            else:
                moments = run.reduce(MOMENTS, coding, cases.design.width)
                solution = _descent(descent.Standardised(objective, moments, with_factor), solver)
        warn_of_the_end(
            cases.design, objective, solution, solver.name, solver.n_iter_max, solver.tol
        )
        settings = {"solver": solver.name, "n_reads": session.n_reads}
        return make_model(cases, choice, coding, objective, solution, solver.l2, **settings)


def plan_pass(data: Any, target: Any, *, logistic: bool, engine: Engine | None = None) -> Plan:
    """The plan of one pass of the default solver. Making it parses the table."""
    with open_session(engine) as session:
        cases = read_cases(data, ColumnChoice(logistic, target), session)
        solver = check_solver(logistic, "newton" if logistic else "qr", 0, None, None, None)
        layout, _ = _plan(cases, solver, _sample_size(cases, solver, session), session)
        return make_plan(layout, lambda flow: flow.reduce(layout.chosen))


def _sample_size(cases: Cases, solver: Solver, session: Session) -> int:
    if isinstance(cases.source, SparseRows):
        return 0
    n_rows, n_columns = cases.source.shape
    wanted = min(n_rows // exact.SAMPLE_SHARE, _SAMPLE_ROWS_A_COEFFICIENT * cases.design.width)
    wanted = max(wanted if solver.name == "newton" else 0, _LEAST_SAMPLE)
    return max(min(wanted, n_rows, session.memory // (16 * 8 * (n_columns + 1))), 1)


def _goes_by_products(cases: Cases, solver: Solver) -> bool:
    """Whether the panels cannot serve, or would be nearly all zeros."""
    width, source = cases.design.width, cases.source
    slack = 0 if isinstance(source, SparseRows) else 32
    is_thin = width > 4 * source.n_cells / source.shape[0] + slack
    widest = {"qr": math.inf, "newton": _WIDEST_NEWTON_PANEL}.get(solver.name, 0)
    return cases.loss.n_margins > 1 or (is_thin and width > widest)


def _plan(cases: Cases, solver: Solver, n_sampled: int, session: Session) -> tuple[Layout, bool]:
    """The layout, and whether it has room for the Hessian."""
    width, sample_bytes = cases.design.width, 8 * n_sampled * (cases.source.shape[1] + 2)
    size, by_products = width * cases.loss.n_margins, _goes_by_products(cases, solver)
    factors = [True] if solver.is_exact else [True, False] if size <= _WIDEST_EXAMINED else [False]
    whole_rows = isinstance(cases.source, SparseRows)  # a dense source's grain sees to that
    passes = [sums_pass(width, cases.loss, by_products, each, sample_bytes) for each in factors]
    passes = [replace(each, whole_slices=whole_rows) for each in passes]
    try:
        layout = session.plan(cases.source, passes, f"A regression with {size:,} coefficients")
    except OverBudgetError as error:
        if not solver.is_exact or size < 200:
            raise
        raise OverBudgetError(f'{error} Or take solver="lbfgs", which needs far less.') from None
    return layout, factors[passes.index(layout.chosen)]


def _objective(
    cases: Cases, coding: Coding, l2: float, run: Run, progress: Progress
) -> PenalisedLoss:
    loss, (scales, offsets) = cases.loss, scales_and_offsets(coding, cases.design.width)
    ridge = math.sqrt(l2) * scales
    ridge[: coding.intercept] = 0

    def sums(theta: np.ndarray, with_factor: bool) -> LossSums:
        result = run.reduce(run.layout.chosen, coding, loss, theta, with_factor, progress=progress)
        progress.show(f"loss {loss.reported * result.totals[0]:.9g}")
        return result

    def refuse_cells() -> None:
        cases.check_cells()
        raise InputError(
            "The data holds numbers so large that their squares overflow. Rescale the target, or "
            "look for a cell such as 1e300 that stands for a missing one."
        )

    ridge, offsets = np.tile(ridge, loss.n_margins), np.tile(offsets, (loss.n_margins, 1))
    return PenalisedLoss(sums, loss.total, loss, ridge, coding.intercept, offsets, refuse_cells)


def _newton(
    objective: PenalisedLoss, coding: Coding, sample: RowSlab | None, solver: Solver, layout: Layout
) -> Solution:
    def sums(rows: RowSlab, theta: np.ndarray, with_factor: bool) -> LossSums:
        return layout.chosen.fold([rows], coding, objective.loss, theta, with_factor)

    guess = None
    if sample is not None and len(sample.y) <= layout.source.shape[0] // exact.SAMPLE_SHARE:
        guess = exact.guess_from(objective, sample, sums)
    return exact.solve_newton(objective, solver.n_iter_max, solver.tol, guess)


def _descent(problem: descent.Standardised, solver: Solver) -> Solution:
    limits = solver.n_iter_max, solver.tol
    if solver.name == "lbfgs":
        return descent.solve_lbfgs(problem, *limits)
    if solver.step is None:
        return descent.solve_gd(problem, *limits)
    return descent.solve_fixed_step(problem, *limits, solver.step)
