"""From a solver's end to a model in the user's units, with the warnings that it calls for."""

import math

import numpy as np
import pandas as pd

from slabwise.errors import note, warn
from slabwise.kernels.regression import Coding
from slabwise.methods.regress.coding import scales_and_offsets
from slabwise.methods.regress.design import Design
from slabwise.methods.regress.losses import Squares
from slabwise.methods.regress.model import Regression
from slabwise.methods.regress.objective import Objective, Solution
from slabwise.methods.regress.options import Solver
from slabwise.methods.regress.reading import Data
from slabwise.readers.text import quoted


def make_model(
    data: Data,
    coding: Coding,
    objective: Objective,
    solution: Solution,
    solver: Solver,
    n_reads: int,
) -> Regression:
    design, loss, theta = data.design, data.loss, solution.theta
    scales, offsets = scales_and_offsets(coding, design.width)
    curvature = solution.curvature if solution.runaway is None else None
    data_loss = max(solution.value - objective.penalty.value(theta), 0)
    errors, rank = np.full(design.width, np.nan), design.width
    _warn_of_the_end(design, solution, solver)
    if curvature is not None:
        rank, root = curvature.rank, curvature.covariance_root(solver.l2 > 0)
        root[0] -= offsets @ root
        errors = scales * np.linalg.norm(root, axis=1)
        if isinstance(loss, Squares):
            errors *= (
                math.sqrt(2 * data_loss / (loss.n_rows - rank)) if loss.n_rows > rank else np.nan
            )
        if curvature.null.size:
            involved = curvature.involved(design.intercept)
            theta, errors[involved] = _least_norm(theta, curvature.null, scales, design), np.nan
            _warn_of_collinearity(design, involved)
    return Regression(
        family="linear" if isinstance(loss, Squares) else "logistic",
        target=data.target,
        features=design.features,
        categories=design.categories,
        classes=loss.classes,
        coef=pd.Series((scales * theta)[design.order], design.names, name="coef"),
        intercept=float(theta[0] - offsets @ theta) if design.intercept else 0.0,
        stderr=pd.Series(errors[design.order], design.names, name="stderr"),
        intercept_stderr=float(errors[0]) if design.intercept else math.nan,
        loss=loss.reported * solution.value,
        history=[loss.reported * value for value in solution.history],
        converged=solution.converged,
        n_rows=loss.n_rows,
        n_dropped=data.n_dropped,
        n_reads=n_reads,
        solver=solver.name,
        l2=solver.l2,
        fit_intercept=design.intercept,
        drop_missing=data.drop_missing,
        _rank=rank,
        _data_loss=loss.reported * data_loss,
        _null_loss=loss.reported * loss.null(design.intercept),
        _matrix_width=data.matrix_width,
    )


def _least_norm(
    theta: np.ndarray, null: np.ndarray, scales: np.ndarray, design: Design
) -> np.ndarray:
    """Of the coefficients that give the same margins, the least in the user's units."""
    slopes = slice(design.intercept, None)
    directions = (scales[:, None] * null)[slopes]
    sizes = abs(directions).max(axis=0)
    amounts = np.linalg.lstsq(directions / sizes, (scales * theta)[slopes])[0]
    return theta - null @ (amounts / sizes)


def _listing(design: Design, chosen: np.ndarray) -> str:
    names = [
        quoted(name) for name, at in zip(design.names, design.order, strict=True) if chosen[at]
    ]
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


def _warn_of_collinearity(design: Design, involved: np.ndarray) -> None:
    with_intercept = ", with the intercept" if design.intercept and involved[0] else ""
    warn(
        f"These columns are collinear or constant: {_listing(design, involved)}{with_intercept}. "
        "Their coefficients are the least in norm of many that fit equally well, and have no "
        "standard errors. Leave out the redundant columns, or set l2.",
        UserWarning,
    )


def _warn_of_the_end(design: Design, solution: Solution, solver: Solver) -> None:
    exact, n_iter = "the default solver", len(solution.history)
    if solution.runaway is not None:
        sizes = abs(solution.runaway)
        large = sizes > 0.01 * sizes[design.intercept :].max()
        message = (
            f"Perfect separation: the classes, or some of their rows, are separated by "
            f"{_listing(design, large)}. The loss falls for ever as the coefficients grow, so "
            "those given are arbitrary and have no standard errors. Set l2, or leave out or merge "
            "the columns or categories that give the class away."
        )
    elif solution.converged or not solver.tol:
        message = ""
    elif n_iter == solver.n_iter_max:
        cure = "" if solver.is_exact else f", or take {exact}"
        message = f'"{solver.name}" did not converge in {n_iter:,} steps. Raise n_iter_max{cure}.'
    else:
        message = (
            f'"{solver.name}" stopped short of the best coefficients after {n_iter:,} steps: some '
            f"columns are nearly collinear, or tol is below what rounding allows. Take {exact}."
        )
    if message:
        warn(message)
    if solution.curvature is None and solution.runaway is None:
        note(
            f"With {design.width:,} coefficients, standard errors and the check for collinear "
            f"columns were left out, to save time and memory. For those, take {exact}."
        )
