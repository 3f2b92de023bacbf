"""``Regression``: the result of `linear_regression` and `logistic_regression`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.settings import Engine, open_session
from slabwise.methods.regress import storage
from slabwise.methods.regress.design import Design
from slabwise.methods.regress.summary import Summary, outline, summarise
from slabwise.store.location import PathLike


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Regression:
    """A linear or logistic model.

    Attributes
    ----------
    family : {"linear", "logistic"}
    coef, stderr : pandas.Series
        The coefficients and their standard errors, by name. A category's is ``column[category]``.
        A standard error that does not exist is NaN.
    intercept, intercept_stderr : float
    loss : float
        What was minimised, with the penalty: from the residual sum of squares, or the summed log
        loss.
    history : list of float
        The loss after each of the ``n_iter`` steps.
    converged : bool
    n_rows, n_dropped : int
        The rows that were used, and those dropped for a missing cell.
    n_reads : int
        The trips over the parsed rows.
    target : str
    features : tuple of str
    categories : dict
        For each categorical feature, an array of its categories. The first is the base.
    classes : tuple or None
        The target's values that count as 0 and as 1.
    solver, l2, fit_intercept, drop_missing
        As they were given.

    Examples
    --------
    >>> table = {"soil": ["clay", "clay", "sand", "sand"], "crop": [5, 7, 2, 4]}
    >>> sw.linear_regression(table, "crop", categorical=["soil"]).coef.round(9).to_dict()
    {'soil[sand]': -3.0}
    """

    family: str
    target: str
    features: tuple[str, ...]
    categories: dict[str, np.ndarray]
    classes: tuple[Any, Any] | None
    coef: pd.Series
    intercept: float
    stderr: pd.Series
    intercept_stderr: float
    loss: float
    history: list[float]
    converged: bool
    n_rows: int
    n_dropped: int
    n_reads: int
    solver: str
    l2: float
    fit_intercept: bool
    drop_missing: bool
    _rank: int
    _data_loss: float
    _null_loss: float
    _matrix_width: int | None

    @property
    def n_iter(self) -> int:
        return len(self.history)

    @property
    def _design(self) -> Design:
        return Design(self.features, self.categories, self.fit_intercept)

    def predict(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        drop_missing: bool | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        engine: Engine | None = None,
    ) -> Any:
        """For each row, the predicted value, or the probability of ``classes[1]``.

        Parameters
        ----------
        data : str, path, DataFrame or matrix
            It is read a piece at a time. A table's columns go by name, and a matrix's by position.
        out : str or path, optional
            A CSV file to write the predictions to, in place of returning an array.
        drop_missing : bool, optional
            Whether a row with a missing cell gets NaN, or is an error. By default, as in the fit.
        encoding, decimal, overwrite, engine
            As in `ingest`.

        Returns
        -------
        numpy.ndarray, or the path of ``out``

        Examples
        --------
        >>> sw.linear_regression([0, 1, 2], [1, 3, 5]).predict([10]).round(9)
        array([21.])
        """
        from slabwise.methods.regress.predicting import COLUMN, gathered, predictions
        from slabwise.readers.exporting import write_frames
        from slabwise.readers.options import Options

        options = Options(encoding=encoding, decimal=decimal)
        with open_session(engine) as session:
            runs = predictions(self, data, drop_missing, options, session)
            return (
                gathered(runs, session)
                if out is None
                else write_frames(
                    (pd.DataFrame({COLUMN: r}) for r in runs), out, session, overwrite
                )
            )

    def summary(self, level: float = 0.95) -> Summary:
        """The coefficients with their tests and intervals, and the measures of the fit.

        It prints as a report. Its ``table`` is a DataFrame, and its ``statistics`` a dict.

        Parameters
        ----------
        level : float
            The confidence of the intervals.

        Examples
        --------
        >>> summary = sw.linear_regression([0, 1, 2, 3], [1, 3, 4, 8]).summary()
        >>> summary.table.round(3)
                   coef  stderr      t      p  lower  upper
        Intercept   0.7   0.794  0.882  0.471 -2.715  4.115
        x0          2.2   0.424  5.185  0.035  0.375  4.025
        """
        return summarise(self, level)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        storage.write_fields(vars(self), path, overwrite)

    def __repr__(self) -> str:
        return repr(outline(self))

    def _repr_html_(self) -> str:
        return outline(self)._repr_html_()
