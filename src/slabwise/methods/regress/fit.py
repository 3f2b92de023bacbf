"""``linear_regression`` and ``logistic_regression``."""

from collections.abc import Sequence
from typing import Any

from slabwise.engine.settings import Engine
from slabwise.methods.regress.model import Regression
from slabwise.methods.regress.reading import ColumnChoice
from slabwise.methods.regress.solving import check_solver, fit
from slabwise.readers.options import Options


def linear_regression(
    data: Any,
    target: Any = None,
    *,
    features: Sequence[Any] | None = None,
    categorical: Sequence[Any] | None = None,
    weights: Any = None,
    fit_intercept: bool = True,
    l2: float = 0.0,
    solver: str = "qr",
    n_iter_max: int | None = None,
    tol: float | None = None,
    step: float | None = None,
    drop_missing: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    engine: Engine | None = None,
) -> Regression:
    """Fit a linear model by least squares, to a table of any length.

    Parameters
    ----------
    data : str, path, DataFrame or matrix
        A CSV or Parquet file, a glob of them, or a pandas or Dask DataFrame. Or a dense or
        sparse matrix with a row for each case, whose columns are then named x0, x1 and so on. Or
        libsvm text, whose feature 7 is named x7.
    target : str or array_like
        The column to explain. With a matrix or a DataFrame, it may be a vector. libsvm text
        needs none.
    features : list, optional
        The columns that explain it. By default, all the others.
    categorical : list, optional
        The features that hold categories. Each category but the first gets a coefficient.
        Columns of pandas' ``category`` dtype need not be listed.
    weights : str or array_like, optional
        A column or a vector that multiplies each row's loss, as in weighted least squares. Rows
        of weight 0 are left out.
    fit_intercept : bool
    l2 : float
        Minimises ``RSS + l2 ‖coef‖²``, in the columns' own units. The intercept is left free.
    solver : {"qr", "gd", "lbfgs"}
        ``"qr"`` is exact, and takes one read. The others take a read for each step, in time
        linear in the non-zeros, so they are for wide and sparse data.
    n_iter_max : int, optional
        The most steps. By default 10,000 for ``"gd"`` and 1,000 for ``"lbfgs"``.
    tol : float, optional
        Those two stop when no entry of the mean gradient is as large, with the columns and the
        target standardised. By default 1e-10; 0 runs every step.
    step : float, optional
        A fixed step for ``"gd"``, along that gradient. By default it chooses each step itself.
    drop_missing : bool
        Whether to drop the rows that have a missing cell. Otherwise such a cell is an error.
    encoding, decimal, sep, header : optional
        Of a text file, as in `ingest`.
    engine : Engine, optional

    Warns
    -----
    ConvergenceWarning
        If the solver stopped short of the best coefficients.
    UserWarning
        If columns are collinear. Their coefficients are then the least in norm.

    Examples
    --------
    >>> model = sw.linear_regression({"dose": [0, 1, 2, 3], "effect": [1, 3, 5, 7]}, "effect")
    >>> round(model.intercept, 9), model.coef.round(9).to_dict()
    (1.0, {'dose': 2.0})
    """
    options = Options(encoding=encoding, decimal=decimal, sep=sep, header=header)
    flags = bool(fit_intercept), bool(drop_missing)
    choice = ColumnChoice(False, target, weights, features, categorical, *flags, options)
    return fit(data, choice, check_solver(False, solver, l2, n_iter_max, tol, step), engine)


def logistic_regression(
    data: Any,
    target: Any = None,
    *,
    features: Sequence[Any] | None = None,
    categorical: Sequence[Any] | None = None,
    weights: Any = None,
    fit_intercept: bool = True,
    l2: float = 0.0,
    solver: str = "newton",
    n_iter_max: int | None = None,
    tol: float | None = None,
    step: float | None = None,
    drop_missing: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    engine: Engine | None = None,
) -> Regression:
    """Fit the log odds of two or more classes, by maximum likelihood, to a table of any length.

    Parameters
    ----------
    data, features, categorical, fit_intercept, step, drop_missing, engine
        As in `linear_regression`.
    encoding, decimal, sep, header : optional
        Of a text file, as in `ingest`.
    target : str or array_like
        Of two classes, the later in order counts as 1: 1, True or "yes". With more, the model is
        multinomial, and ``coef`` has a column for each class.
    weights : str or array_like, optional
        A column or a vector. A row of weight 3 counts as three rows.
    l2 : float
        Minimises ``summed log loss + l2 ‖coef‖² / 2``, so it is scikit-learn's ``1 / C``.
    solver : {"newton", "gd", "lbfgs"}
    n_iter_max, tol : optional
        ``"newton"`` takes at most 100 steps, and stops once a step moves the log odds by under
        1e-8, as a root mean square weighted by the rows' variances. The others are as in
        `linear_regression`.

    Warns
    -----
    ConvergenceWarning
        If the columns separate the classes, or if the solver stopped short.
    UserWarning
        If columns are collinear.

    Examples
    --------
    >>> model = sw.logistic_regression([0, 0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 0, 1, 1, 1, 0])
    >>> model.predict([0, 1]).round(6)
    array([0.25, 0.75])
    """
    options = Options(encoding=encoding, decimal=decimal, sep=sep, header=header)
    flags = bool(fit_intercept), bool(drop_missing)
    choice = ColumnChoice(True, target, weights, features, categorical, *flags, options)
    return fit(data, choice, check_solver(True, solver, l2, n_iter_max, tol, step), engine)
