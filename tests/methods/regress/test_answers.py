"""Fits against NIST's certified values, statsmodels and scikit-learn."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression, Ridge
from support import patients

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("error", "ignore:'C' was deprecated:FutureWarning")
FITS = {"linear": sw.linear_regression, "logistic": sw.logistic_regression}
# The degree, and the fewest digits that a plain TSQR gets in any chunking.
NIST = {
    "NoInt1": (1, 14.7),
    "Norris": (1, 11.8),
    "Pontius": (2, 11.7),
    "Longley": (None, 10.4),
    "Wampler1": (5, 9.3),
    "Wampler2": (5, 12.1),
    "Wampler3": (5, 9.1),
    "Wampler4": (5, 7.4),
    "Wampler5": (5, 5.4),
    "Filip": (10, 6.6),
}


def everything(model):
    return np.append([model.intercept] * model.fit_intercept, model.coef)


def reference(family, x, y):
    if family == "linear":
        return sm.OLS(y, x).fit(method="qr")
    return sm.Logit(y, x).fit(disp=0, tol=1e-9, maxiter=100)


def assert_as_statsmodels(model, theirs):
    table = model.summary(0.9).table.to_numpy()
    expected = (theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, theirs.conf_int(0.1))
    np.testing.assert_allclose(table, np.column_stack(expected), rtol=1e-6, atol=1e-30)
    assert model.converged


@pytest.mark.parametrize("name", NIST)
def test_qr_gets_the_digits_of_nist(name, real_data):
    path, (degree, digits) = real_data / f"tables/nist/{name}.dat", NIST[name]
    certified = np.array(re.findall(r"(?m)^ +B\d+ +(\S+)", path.read_text()), float)
    y, x = np.hsplit(np.loadtxt(path, skiprows=60), [1])
    x = x if degree is None else x ** np.arange(1, degree + 1)
    for rows in (None, 1, 5, 8):
        engine = sw.Engine(slices_per_task=rows)
        model = sw.linear_regression(x, y, fit_intercept=name != "NoInt1", engine=engine)
        assert abs(everything(model) / certified - 1).max() < 10 ** (0.5 - digits)
        assert model.n_reads == 1


@pytest.mark.parametrize(
    ("name", "family", "target", "options"),
    [
        ("binary", "logistic", "admit", {"categorical": ["rank"]}),
        ("winequality-red", "linear", "quality", {}),
        ("penguins", "logistic", "sex", {"categorical": ["species", "island"]}),
        ("penguins", "linear", "body_mass_g", {"categorical": ["species", "island", "sex"]}),
    ],
)
def test_real_tables_give_what_statsmodels_gives(name, family, target, options, real_data):
    path = real_data / f"tables/{name}.csv"
    frame = pd.read_csv(path, sep=None, engine="python").dropna()
    columns = [
        pd.get_dummies(column, drop_first=True)
        if name in options.get("categorical", ())
        else column
        for name, column in frame.drop(columns=target).items()
    ]
    y = frame[target] == "male" if target == "sex" else frame[target]
    theirs = reference(family, sm.add_constant(np.column_stack(columns).astype(float)), y * 1.0)
    assert_as_statsmodels(FITS[family](path, target, drop_missing=True, **options), theirs)
    for solver in ("gd", "lbfgs"):
        model = FITS[family](path, target, drop_missing=True, solver=solver, **options)
        np.testing.assert_allclose(everything(model), theirs.params, rtol=1e-5)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("family", "target"), [("linear", "days"), ("logistic", "cured")])
def test_estimates_tests_and_predictions_are_statsmodels(family, target, intercept):
    frame = patients()
    wards = pd.get_dummies(frame["ward"], drop_first=intercept)
    x = np.column_stack([np.ones((len(frame), int(intercept))), frame["age"], wards, frame["dose"]])
    theirs = reference(family, x.astype(float), frame[target].to_numpy(float))
    options = {
        "features": ["age", "ward", "dose"],
        "categorical": "ward",
        "fit_intercept": intercept,
    }
    model = FITS[family](frame, target, **options)
    assert list(model.coef.index) == ["age", *(f"ward[{name}]" for name in wards), "dose"]
    assert_as_statsmodels(model, theirs)
    np.testing.assert_allclose(model.predict(frame), theirs.predict(), rtol=1e-8)
    assert model.loss == pytest.approx(theirs.ssr if family == "linear" else -theirs.llf)
    if intercept:
        names = {
            "linear": {
                "r_squared": "rsquared",
                "adjusted_r_squared": "rsquared_adj",
                "f": "fvalue",
                "p": "f_pvalue",
            },
            "logistic": {
                "pseudo_r_squared": "prsquared",
                "aic": "aic",
                "chi_squared": "llr",
                "p": "llr_pvalue",
            },
        }
        for ours, name in names[family].items():
            assert model.summary().statistics[ours] == pytest.approx(getattr(theirs, name), 1e-5, 0)
    for solver in ("gd", "lbfgs"):
        other = FITS[family](frame, target, solver=solver, **options)
        np.testing.assert_allclose(everything(other), theirs.params, rtol=1e-5)
        np.testing.assert_allclose(other.stderr, model.stderr, rtol=1e-6)


@pytest.mark.parametrize("solver", [None, "gd", "lbfgs"])
def test_ridge_is_scikit_learn_s_and_spares_the_intercept(solver):
    frame, options = patients(), {"l2": 3.0} | ({"solver": solver} if solver else {})
    x = frame[["age", "dose"]].to_numpy()
    peers = {
        "days": Ridge(3),
        "cured": LogisticRegression(C=1 / 3, solver="newton-cholesky", tol=1e-12),
    }
    for fit, (target, peer) in zip(FITS.values(), peers.items(), strict=True):
        model, peer = fit(x, frame[target], **options), peer.fit(x, frame[target])
        np.testing.assert_allclose(everything(model), np.append(peer.intercept_, peer.coef_), 1e-6)
        assert model.summary().table["p"].isna().all()


def test_ridge_s_loss_and_standard_errors_follow_their_formulas():
    frame = patients()
    x, y = frame[["age", "dose"]].to_numpy(), frame["days"].to_numpy()
    model = sw.linear_regression(x, y, l2=0.5, fit_intercept=False)
    squares = np.sum((y - x @ model.coef) ** 2)
    hat = np.linalg.solve(x.T @ x + 0.5 * np.eye(2), x.T)
    assert model.loss == pytest.approx(squares + 0.5 * model.coef @ model.coef)
    np.testing.assert_allclose(model.stderr**2, np.diag(hat @ hat.T) * squares / (len(y) - 2))


@pytest.mark.parametrize("case", ["shuffled", "sorted", "rare column", "drift"])
def test_a_long_table_s_fit_does_not_depend_on_its_sample(case):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50_000, 3)) * [1, 100, 0.01] + [0, 1e4, 0]
    if case == "rare column":
        x[:, 0] = np.isin(np.arange(len(x)), range(1000, 1040))
    if case == "drift":
        x[300:4000, 0] *= 50
    y = rng.logistic(size=len(x)) < x @ [1, 0.01, -50] - 101
    order = np.lexsort((x[:, 0], y)) if case == "sorted" else slice(None)
    model = sw.logistic_regression(x[order], y[order])
    with np.errstate(over="ignore"):
        assert_as_statsmodels(model, reference("logistic", sm.add_constant(x), y))


@pytest.mark.parametrize("solver", ["qr", "gd", "lbfgs"])
def test_units_and_offsets_change_nothing_else(solver):
    frame = patients()
    x, y = frame[["age", "dose"]].to_numpy(), frame["days"]
    plain = sw.linear_regression(x, y)
    model = sw.linear_regression((x + np.array([1.7e9, 0])) * [1, 1e-200], y * 1e9, solver=solver)
    np.testing.assert_allclose(model.coef, plain.coef * [1e9, 1e209], rtol=1e-7)
    np.testing.assert_allclose(model.stderr, plain.stderr * [1e9, 1e209], rtol=1e-7)
