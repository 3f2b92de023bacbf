"""From a solver's end to a model in the user's units, with the warnings that it calls for."""

import math
from typing import Any

import numpy as np

from slabwise.errors import note, warn
from slabwise.kernels.regression import Coding
from slabwise.methods.regress.design import DesignMatrix, scales_and_offsets
from slabwise.methods.regress.model import Regression, named_estimates
from slabwise.methods.regress.objective import PenalisedLoss, Solution
from slabwise.methods.regress.reading import Cases, ColumnChoice
from slabwise.readers.files.text import quoted


def make_model(
    cases: Cases,
    choice: ColumnChoice,
    coding: Coding,
    objective: PenalisedLoss,
    solution: Solution,
    l2: float,
    **settings: Any,
) -> Regression:
    design, loss, n_rows = cases.design, cases.loss, cases.source.shape[0]
    data_loss = max(solution.value - objective.penalty(solution.theta), 0)
    coef, errors, rank = _estimates(cases, coding, solution, l2 > 0)
    if loss.classes is None:
        errors *= math.sqrt(2 * data_loss / (n_rows - rank)) if n_rows > rank else np.nan
    return Regression(
        family="linear" if loss.classes is None else "logistic",
        target=cases.target,
        weights=cases.weights,
        features=design.features,
        categories=design.categories,
        classes=loss.classes,
        **named_estimates(
            _in_order(design, coef, 0), _in_order(design, errors, np.nan), design, loss.classes
        ),
        loss=loss.reported * solution.value,
        history=[loss.reported * value for value in solution.history],
        converged=solution.converged,
        n_rows=n_rows,
        n_dropped=cases.n_dropped,
        l2=l2,
        fit_intercept=design.intercept,
        drop_missing=choice.drop_missing,
        _rank=rank,
        _data_loss=loss.reported * data_loss,
        _null_loss=loss.reported * loss.null(design.intercept),
        _matrix_width=cases.matrix_width,
        **settings,
    )


def _estimates(
    cases: Cases, coding: Coding, solution: Solution, penalised: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """The coefficients, their errors for noise of variance 1, and how many are independent."""
    design, theta, report = cases.design, solution.theta, cases.loss.as_reported(penalised)
    scales, offsets = scales_and_offsets(coding, design.width)

    def in_user_s_units(vectors: np.ndarray) -> np.ndarray:
        vectors = vectors.reshape(report.shape[1], design.width, -1).copy()
        vectors[:, 0] -= offsets @ vectors
        return np.tensordot(report, vectors, 1)

    errors, rank = np.full((len(report), design.width), np.nan), len(theta)
    if (curvature := solution.curvature) is not None and solution.runaway is None:
        rank, root = curvature.rank, curvature.covariance_root(penalised)
        errors = scales * np.linalg.norm(in_user_s_units(root), axis=2)
        errors[~report.any(axis=1)] = np.nan
        if curvature.null.size:
            involved = curvature.involved(design.intercept)
            theta, errors[:, involved] = _least_norm(theta, curvature.null, scales, design), np.nan
            _warn_of_collinearity(design, involved)
    elif solution.runaway is None and not penalised and design.width > cases.source.shape[0]:
        warn(
            f"{cases.source.shape[0]:,} rows cannot determine {design.width:,} coefficients, so "
            "these are one choice of many that fit equally well. Set l2.",
            UserWarning,
        )
    return scales * in_user_s_units(theta)[..., 0], errors, rank


def _in_order(design: DesignMatrix, values: np.ndarray, no_intercept: float) -> np.ndarray:
    """A row for the intercept and one for each coefficient, in the user's order."""
    first = values[:, 0] if design.intercept else np.full(len(values), no_intercept)
    return np.vstack([first, values.T[design.order]])


def _least_norm(
    theta: np.ndarray, null: np.ndarray, scales: np.ndarray, design: DesignMatrix
) -> np.ndarray:
    """Of the coefficients that give the same margins, the least in the user's units."""
    slopes = np.arange(len(theta)) % design.width >= design.intercept
    scales = np.resize(scales, len(theta))
    directions = (scales[:, None] * null)[slopes]
    sizes = abs(directions).max(axis=0)
    amounts = np.linalg.lstsq(directions / sizes, (scales * theta)[slopes])[0]
    return theta - null @ (amounts / sizes)


def _listing(design: DesignMatrix, chosen: np.ndarray) -> str:
    places = np.flatnonzero(chosen[design.order])
    names = ", ".join(quoted(design.names[at]) for at in places[:20])
    return names + (f" and {len(places) - 20:,} more" if len(places) > 20 else "")


def _warn_of_collinearity(design: DesignMatrix, involved: np.ndarray) -> None:
    with_intercept = ", with the intercept" if design.intercept and involved[0] else ""
    warn(
        f"These columns are collinear or constant: {_listing(design, involved)}{with_intercept}. "
        "Their coefficients are the least in norm of many that fit equally well, and have no "
        "standard errors. Leave out the redundant columns, or set l2.",
        UserWarning,
    )


def warn_of_the_end(
    design: DesignMatrix,
    objective: PenalisedLoss,
    solution: Solution,
    solver: str,
    n_iter_max: int,
    tol: float,
) -> None:
    n_iter, causes = len(solution.history), "some columns are nearly collinear"
    cure = "" if solver == "newton" else "take the default solver"
    if solution.curvature is None:
        causes += ", or separate the classes" * objective.can_separate
        cure = "raise l2" if objective.ridge.any() else "set l2"
    if solution.runaway is not None:
        sizes = abs(solution.runaway).reshape(-1, design.width).max(axis=0)
        large = sizes > 0.01 * sizes[design.intercept :].max()
        warn(
            f"Perfect separation: the classes, or some of their rows, are separated by "
            f"{_listing(design, large)}. The loss falls for ever as the coefficients grow, so "
            "those given are arbitrary and have no standard errors. Set l2, or leave out or merge "
            "the columns or categories that give the class away."
        )
        return
    if tol and not solution.converged:
        warn(
            f'"{solver}" did not converge in {n_iter:,} steps. Raise n_iter_max'
            f"{cure and f', or {cure}'}."
            if n_iter == n_iter_max
            else f'"{solver}" stopped short of the best coefficients after {n_iter:,} steps: '
            f"{causes}, or tol does not suit the data. To mend that, {cure}."
        )
    if solution.curvature is None:
        note(
            f"With {len(solution.theta):,} coefficients, standard errors and the check for "
            "collinear columns were left out, to save time and memory."
        )
