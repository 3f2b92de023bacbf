"""``Regression``: the result of `linear_regression` and `logistic_regression`, and its store."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.settings import Engine, open_session
from slabwise.methods.regress.design import DesignMatrix, level_text
from slabwise.methods.regress.summary import (
    Summary,
    add_tests,
    linear_statistics,
    logistic_statistics,
)
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import read_history, read_member, write_history, write_members
from slabwise.store.writing import new_store
from slabwise.views import label_text

KIND = "regression"
_ATTRIBUTES = (
    *("family", "target", "classes", "loss", "converged", "n_rows", "n_dropped", "n_reads"),
    *("solver", "l2", "fit_intercept", "drop_missing"),
    *("_rank", "_data_loss", "_null_loss", "_matrix_width"),
)
_OUTLINE_ROWS = 20


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Regression:
    """A linear or logistic model.

    Attributes
    ----------
    family : {"linear", "logistic"}
    coef, stderr : pandas.Series, or DataFrame
        The coefficients and their standard errors, by name. A category's is ``column[category]``.
        A standard error that does not exist is NaN. With more than two classes there is a column
        for each. The first is the base, and is 0, but with ``l2`` each row sums to 0 instead.
    intercept, intercept_stderr : float, or a Series by class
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
    weights : str or None
        The name of the rows' weights, if they had any.
    features : tuple of str
    categories : dict
        For each categorical feature, an array of its categories. The first is the base.
    classes : tuple or None
        The target's values, in order. Of two, the second counts as 1.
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
    weights: str | None
    features: tuple[str, ...]
    categories: dict[str, np.ndarray]
    classes: tuple[Any, ...] | None
    coef: pd.Series | pd.DataFrame
    intercept: float | pd.Series
    stderr: pd.Series | pd.DataFrame
    intercept_stderr: float | pd.Series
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
    def _design(self) -> DesignMatrix:
        return DesignMatrix(self.features, self.categories, self.fit_intercept)

    def predict(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        keep: Any = None,
        unknown: str = "error",
        drop_missing: bool | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        sep: str | None = None,
        header: bool | None = None,
        engine: Engine | None = None,
    ) -> Any:
        """For each row, the predicted value, or the probability of ``classes[1]``.

        With more than two classes, it is a row of the probabilities of all.

        Parameters
        ----------
        data : str, path, DataFrame or matrix
            It is read a piece at a time. A table's columns go by name, and a matrix's by position.
        out : str or path, optional
            A CSV or Parquet file to write the predictions to, in place of returning them.
        keep : str or list, optional
            Columns of ``data``, such as an id, to put beside the predictions in a table.
        unknown : {"error", "base", "nan"}
            What a category that the fit never saw leads to: an error, the prediction for the
            column's first category, or none.
        drop_missing : bool, optional
            Whether a row with a missing cell gets NaN, or is an error. By default, as in the fit.
        encoding, decimal, sep, header, overwrite, engine
            As in `ingest`.

        Returns
        -------
        numpy.ndarray, a DataFrame with ``keep``, or the path of ``out``
            A table has the column ``prediction``. With more than two classes that is the
            likeliest, and ``p_<class>`` follow.

        Examples
        --------
        >>> model = sw.linear_regression({"x": [0, 1, 2], "y": [1, 3, 5]}, "y")
        >>> model.predict({"id": ["a"], "x": [10]}, keep="id").round(9)
          id  prediction
        0  a        21.0
        """
        from slabwise.methods.predictions import delivered
        from slabwise.readers.options import Options

        options = Options(encoding=encoding, decimal=decimal, sep=sep, header=header)
        with open_session(engine) as session:
            runs = self._predictions(data, options, session, keep, unknown, drop_missing)
            return delivered(runs, keep is not None, out, overwrite, session)

    def _predictions(
        self,
        data: Any,
        options: Any,
        session: Any,
        keep: Any = None,
        unknown: str = "error",
        drop_missing: bool | None = None,
    ) -> Any:
        from slabwise.methods.regress.predicting import Predictor

        coef = _stacked(self.intercept, self.coef).reshape(len(self.coef) + 1, -1)
        predictor = Predictor(self._design, coef, self.classes, self._matrix_width, unknown)
        drop = self.drop_missing if drop_missing is None else drop_missing
        return predictor.runs(data, keep, drop, options, session)

    def summary(self, level: float = 0.95) -> Summary:
        """The coefficients with their tests and intervals, and the measures of the fit.

        It prints as a report. Its ``table`` is a DataFrame, and its ``statistics`` a dict. With
        more than two classes, the table's index is the class and the name, and has no base class.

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
        table, facts, penalised = self._table(), self._facts(), self.l2 > 0
        used = self._rank - self.fit_intercept * (len(self.classes) - 1 if self.classes else 1)
        losses, left = (self._data_loss, self._null_loss, used), self.n_rows - self._rank
        with np.errstate(all="ignore"):
            if self.family == "linear":
                statistics = linear_statistics(*losses, left, penalised, facts)
            else:
                statistics = logistic_statistics(*losses, self._rank, penalised, facts)
            facts["intervals"] = add_tests(table, level, None if self.classes else left, penalised)
        statistics = {name: float(value) for name, value in statistics.items()}
        return Summary(table, statistics, self._title, facts)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_members(location, **self._estimates())
            write_history(location, self.history)
            labels = tuple(map(self.categories.get, self.features))
            attributes |= write_labels(location, self.features, labels)
            attributes |= {name.lstrip("_"): getattr(self, name) for name in _ATTRIBUTES}
            attributes["weights"] = self.weights
            if self.coef.ndim == 2:
                attributes["format_version"] = 2

    def __repr__(self) -> str:
        return repr(self._outline())

    def _repr_html_(self) -> str:
        return self._outline()._repr_html_()

    def _outline(self) -> Summary:
        table, facts = self._table(), self._facts()
        if len(table) > _OUTLINE_ROWS:
            facts["shown"] = (
                f"{_OUTLINE_ROWS} of {len(table):,} coefficients; summary() has them all"
            )
        return Summary(table[:_OUTLINE_ROWS], {}, self._title, facts)

    @property
    def _title(self) -> str:
        kind = "Multinomial logistic" if self.coef.ndim == 2 else self.family.capitalize()
        return f"{kind} regression of {label_text(self.target)}"

    def _estimates(self) -> dict[str, np.ndarray]:
        return {
            "coef": _stacked(self.intercept, self.coef),
            "stderr": _stacked(self.intercept_stderr, self.stderr),
        }

    def _table(self) -> pd.DataFrame:
        rows = slice(1 - self.fit_intercept, None)
        index = pd.Index(["Intercept", *self.coef.index])[rows]
        columns = {name: values[rows] for name, values in self._estimates().items()}
        if self.coef.ndim == 2:
            shown = slice(not self.l2, None)
            classes = self.coef.columns[shown]
            index = pd.MultiIndex.from_product([classes, index], names=["class", "name"])
            columns = {name: values.T[shown].ravel() for name, values in columns.items()}
        return pd.DataFrame(columns, index)

    def _facts(self) -> dict[str, str]:
        dropped = f" ({self.n_dropped:,} more were dropped)" if self.n_dropped else ""
        facts, design = {"rows": f"{self.n_rows:,}{dropped}"}, self._design
        if self.weights is not None:
            facts["weights"] = label_text(self.weights)
        if len(classes := list(map(level_text, self.classes or ()))) == 2:
            facts["classes"] = "{1} counts as 1, and {0} as 0".format(*classes)
        elif classes:
            base = "whose coefficients sum to 0" if self.l2 else f"with {classes[0]} as the base"
            facts["classes"] = f"{len(classes):,}, {base}"
        if bases := [name for name in self.categories if design.n_base(name)]:
            pairs = (
                f"{label_text(name)}[{level_text(self.categories[name][0])}]" for name in bases
            )
            facts["base categories"] = ", ".join(pairs)
        end = "converged" if self.converged else "not converged"
        steps = "" if self.solver == "qr" else f", {self.n_iter:,} steps ({end})"
        facts["solver"] = self.solver + steps
        facts["loss"] = f"{self.loss:.9g}" + (f", with l2 = {self.l2:g}" if self.l2 else "")
        return facts


def _stacked(intercept: Any, coef: Any) -> np.ndarray:
    return np.concatenate([np.asarray(intercept, float)[None], coef.to_numpy()])


def named_estimates(
    coef: np.ndarray, stderr: np.ndarray, design: DesignMatrix, classes: tuple[Any, ...] | None
) -> dict[str, Any]:
    """Four of the model's fields, from arrays whose first row is the intercept's."""
    fields, names = dict[str, Any](), pd.Index(design.names)
    for name, first, values in ("coef", "intercept", coef), ("stderr", "intercept_stderr", stderr):
        if classes is not None and len(classes) > 2:
            fields[name] = pd.DataFrame(values[1:], names, pd.Index(classes))
            fields[first] = pd.Series(values[0], pd.Index(classes), name=first)
        else:
            fields[name] = pd.Series(values.ravel()[1:], names, name=name)
            fields[first] = float(values.flat[0])
    return fields


def read_regression(header: Attributes) -> Regression:
    features, classes = tuple(header["mode_names"]), header["classes"] and tuple(header["classes"])
    pairs = zip(features, read_labels(header), strict=True)
    categories = {name: labels for name, labels in pairs if labels is not None}
    design = DesignMatrix(features, categories, header["fit_intercept"])
    shape = [len(design.names) + 1, *([len(classes)] if classes and len(classes) > 2 else [])]
    coef, stderr = (read_member(header, name, *shape) for name in ("coef", "stderr"))
    fields: dict[str, Any] = {name: header[name.lstrip("_")] for name in _ATTRIBUTES}
    fields["classes"] = classes
    return Regression(
        **fields,
        **named_estimates(coef, stderr, design, classes),
        features=features,
        categories=categories,
        weights=header.get("weights"),
        history=read_history(header),
    )
