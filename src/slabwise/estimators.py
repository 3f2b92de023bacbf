"""CP and the regressions as scikit-learn's estimators, for a ``Pipeline`` or a search.

Each keeps the model that it fitted in ``model_``, which can be printed, plotted and saved.
"""

import dataclasses
import math
import os
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, softmax

import slabwise as sw
from slabwise.methods.cp.diagnostics.residuals import projected_fit
from slabwise.methods.cp.losses.named import expected

try:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        RegressorMixin,
        TransformerMixin,
    )
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "slabwise.estimators needs scikit-learn 1.6 or later. Install it with "
        "`pip install 'slabwise[sklearn]'`."
    ) from error

__all__ = ["CP", "LinearRegression", "LogisticRegression"]

_FLOATS = (np.float64, np.float32)
_WIDEST_EXACT = 1000  # coefficients, past which descent is quicker than a Hessian


class CP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A CP model whose first mode is the samples. It turns each slice into ``rank`` scores.

    ``X`` is an array of two or more modes, in which NaN is a gap, or a sparse matrix. `fit` and
    `transform` also take a `Tensor`, a path, or a Dask, Zarr or xarray array, and do not load it.

    Parameters
    ----------
    rank : int
    slice_shape : tuple of int, optional
        If ``X`` is a matrix, the shape that each row stands for, in C order. With it, `CP` can
        follow a step that works on flat rows.
    loss, constraints, non_negative, l2, missing, init, n_starts, n_iter_max, tol : optional
        As in `slabwise.cp`, whose defaults hold for those that are None.
    random_state, engine
        As in `slabwise.cp`.

    Attributes
    ----------
    model_ : CPModel
    components_ : list of numpy.ndarray
        The factors of the other modes, with columns of norm 1. The scores carry the weights.
    n_iter_ : int

    Examples
    --------
    >>> from slabwise.estimators import CP
    >>> slices = np.multiply.outer([1.0, 2.0, 3.0], np.full((2, 2), 0.5))
    >>> CP(1).fit(slices).transform(10 * slices[:2]).round(6)
    array([[10.],
           [20.]])
    """

    def __init__(
        self,
        rank: int = 2,
        *,
        slice_shape: tuple[int, ...] | None = None,
        loss: str | tuple[str, float] | None = None,
        constraints: Any = None,
        non_negative: Any = None,
        l2: float | None = None,
        missing: str | None = None,
        init: Any = None,
        n_starts: int | None = None,
        n_iter_max: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
        engine: Any = None,
    ) -> None:
        self.rank, self.slice_shape = rank, slice_shape
        self.loss, self.constraints, self.non_negative = loss, constraints, non_negative
        self.l2, self.missing, self.init, self.n_starts = l2, missing, init, n_starts
        self.n_iter_max, self.tol = n_iter_max, tol
        self.random_state, self.engine = random_state, engine

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model. ``y`` is not used."""
        options = {k: v for k, v in self.get_params(deep=False).items() if v is not None}
        options.pop("slice_shape", None)
        seed = self.random_state
        is_legacy = isinstance(seed, np.random.RandomState)
        options |= {"rank": self.rank, "random_state": seed.randint(2**31) if is_legacy else seed}
        self.model_ = sw.cp(self._slices(X, reset=True), **options)
        self.components_, self.n_iter_ = list(self.model_.factors[1:]), self.model_.n_iter
        self._n_features_out = self.model_.rank
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Each slice's best scores under the loss, with the components held: (n_samples, rank)."""
        check_is_fitted(self)
        loadings = self.model_.project(self._slices(X, reset=False), 0, engine=self.engine)
        return np.asarray(loadings * self.model_.weights)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The slices that the scores ``X`` stand for, shaped as `fit` was given them."""
        check_is_fitted(self)
        scores, (*others, last) = check_array(X), self.components_
        for factor in others:
            scores = scores[..., None, :] * factor
        slices = expected(self.model_.loss, scores @ last.T)
        return slices if self.slice_shape is None else slices.reshape(len(slices), -1)

    def score(self, X: Any, y: Any = None) -> float:
        """The fit of the slices at their best scores, as `CPModel.fit` has it for the loss."""
        check_is_fitted(self)
        return projected_fit(self.model_, self._slices(X, reset=False), 0, self.engine)

    def _slices(self, X: Any, reset: bool) -> Any:
        """What scikit-learn would load, or strip of its labels, is left for `cp` to check."""
        is_ours = isinstance(X, str | os.PathLike | sw.Tensor) or hasattr(X, "chunks")
        if not (is_ours or (getattr(X, "ndim", 0) > 2 and hasattr(X, "todense"))):
            rules = {"allow_nd": True, "ensure_all_finite": "allow-nan", "dtype": _FLOATS}
            X = validate_data(self, X, reset=reset, accept_sparse="csr", **rules)
        if self.slice_shape is None:
            return X
        if not hasattr(X, "reshape") or math.prod(X.shape[1:]) != math.prod(self.slice_shape):
            raise sw.InputError(
                f"slice_shape is {self.slice_shape}, so X must be an array with "
                f"{math.prod(self.slice_shape):,} cells a sample. Correct it, or leave it out."
            )
        if sparse.issparse(X):
            from sparse import COO

            X = COO.from_scipy_sparse(X)
        return X.reshape((X.shape[0], *self.slice_shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


class _LinearEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        l2: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        n_iter_max: int | None = None,
        tol: float | None = None,
        engine: Any = None,
    ) -> None:
        self.l2, self.fit_intercept, self.solver = l2, fit_intercept, solver
        self.n_iter_max, self.tol, self.engine = n_iter_max, tol, engine

    def _fitted(self, method: Any, X: Any, y: np.ndarray, weights: Any, n_margins: int) -> Any:
        """The model, with the features' names if they have any."""
        options = self.get_params(deep=False)
        if self.solver == "auto":
            del options["solver"]
            options |= {"solver": "lbfgs"} if X.shape[1] * n_margins > _WIDEST_EXACT else {}
        model = method(X, y, weights=weights, **options)
        if (names := getattr(self, "feature_names_in_", None)) is not None:
            named = {name: getattr(model, name).set_axis(names) for name in ("coef", "stderr")}
            model = dataclasses.replace(model, features=tuple(names), _matrix_width=None, **named)
        self.n_iter_ = model.n_iter
        return model

    def _margins(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr")
        return np.asarray(X @ self.coef_.T + self.intercept_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _row_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, float)
    if weights.shape not in ((), (n_rows,)):
        raise sw.InputError(
            f"sample_weight has the shape {weights.shape}. Give a weight for each of the "
            f"{n_rows:,} rows."
        )
    return np.broadcast_to(weights, n_rows).copy()


class LinearRegression(RegressorMixin, _LinearEstimator):
    """`slabwise.linear_regression`, for a dense or sparse matrix.

    Parameters
    ----------
    l2, fit_intercept, n_iter_max, tol, engine
        As there. ``l2`` is the ``alpha`` of scikit-learn's ``Ridge``.
    solver : {"auto", "qr", "gd", "lbfgs"}
        ``"auto"`` is ``"qr"`` for up to 1,000 columns, and then ``"lbfgs"``.

    Attributes
    ----------
    model_ : Regression
        Its ``summary()`` has the standard errors and tests.
    coef_, intercept_, n_iter_

    Examples
    --------
    >>> from slabwise.estimators import LinearRegression
    >>> LinearRegression().fit([[0], [1], [2]], [1, 3, 5]).predict([[10]]).round(9)
    array([21.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. ``sample_weight`` multiplies each row's loss."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS, y_numeric=True)
        weights = _row_weights(sample_weight, len(y))
        self.model_ = self._fitted(sw.linear_regression, X, y, weights, 1)
        self.coef_, self.intercept_ = self.model_.coef.to_numpy(copy=True), self.model_.intercept
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The value for each row."""
        return self._margins(X)


class LogisticRegression(ClassifierMixin, _LinearEstimator):
    """`slabwise.logistic_regression`, for a dense or sparse matrix and any number of classes.

    Parameters
    ----------
    l2, fit_intercept, n_iter_max, tol, engine
        As there. ``l2`` is scikit-learn's ``1 / C``, and by default there is no penalty.
    solver : {"auto", "newton", "gd", "lbfgs"}
        ``"auto"`` is ``"newton"`` for up to 1,000 coefficients, and then ``"lbfgs"``.

    Attributes
    ----------
    model_ : Regression
        Its ``summary()`` has the standard errors and tests.
    coef_, intercept_ : numpy.ndarray
        With a row for each of the ``classes_``, or if there are two, for the second alone.
    classes_, n_iter_

    Examples
    --------
    >>> from slabwise.estimators import LogisticRegression
    >>> model = LogisticRegression(l2=1).fit([[0], [1], [5], [9]], ["s", "s", "m", "l"])
    >>> model.predict([[0], [10]]).tolist()
    ['s', 'l']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A row of ``sample_weight`` 3 counts as three rows."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS)
        check_classification_targets(y)
        weights, (classes, codes) = _row_weights(sample_weight, len(y)), np.unique_inverse(y)
        if len(classes) < 2:
            raise sw.InputError("y has only one class. Logistic regression needs two or more.")
        model = self._fitted(sw.logistic_regression, X, codes, weights, len(classes) - 1)
        self.classes_ = classes[list(model.classes)]  # less any whose rows all have weight 0
        self.coef_ = np.array(model.coef.to_numpy().T, ndmin=2)
        self.intercept_ = np.array(model.intercept, ndmin=1)
        named = {}
        for name in ("coef", "stderr", "intercept", "intercept_stderr") * (len(self.coef_) > 1):
            values = getattr(model, name)
            named[name] = values.set_axis(pd.Index(self.classes_), axis=values.ndim - 1)
        self.model_ = dataclasses.replace(model, classes=tuple(self.classes_.tolist()), **named)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score for each row, or of two classes the log odds of the second."""
        margins = self._margins(X)
        return margins[:, 0] if len(self.classes_) == 2 else margins

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability for each row."""
        margins = self._margins(X)
        return softmax(margins, axis=1) if len(self.classes_) > 2 else expit(margins * [-1, 1])

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
