"""Stopping, and data that has no one best fit."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support import patients

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("error")
LINEAR, LOGISTIC = ("qr", "gd", "lbfgs"), ("newton", "gd", "lbfgs")
FRAME = patients()
X = FRAME[["age", "dose"]]


@pytest.mark.parametrize("rows", [None, 1, 3])
@pytest.mark.parametrize("solver", LOGISTIC)
def test_two_groups_give_their_log_odds_in_any_chunking(solver, rows):
    x, y, engine = [0] * 4 + [1] * 4, [1, 0, 0, 0, 1, 1, 1, 0], sw.Engine(slices_per_task=rows)
    model = sw.logistic_regression(x, y, solver=solver, engine=engine)
    assert (model.intercept, model.coef["x0"]) == pytest.approx((-np.log(3), np.log(9)))


@pytest.mark.parametrize("solver", LOGISTIC)
@pytest.mark.parametrize(
    ("x", "y"), [([-2, -1, 1, 2], [0, 0, 1, 1]), ([-2, -1, 0, 0, 1, 2], [0, 0, 0, 1, 1, 1])]
)
def test_separation_is_a_warning_and_a_penalty_cures_it(x, y, solver):
    with pytest.warns(sw.ConvergenceWarning, match="separation"):
        model = sw.logistic_regression(x, y, solver=solver)
    assert not model.converged
    assert 0 < model.coef["x0"] < np.inf
    assert model.stderr.isna().all()
    assert sw.logistic_regression(x, y, solver=solver, l2=0.01).converged


@pytest.mark.parametrize("solver", LOGISTIC)
def test_a_category_of_one_class_is_named(solver):
    frame = FRAME.drop(columns="days").assign(cured=FRAME["cured"] | (FRAME["ward"] == "west"))
    with pytest.warns(sw.ConvergenceWarning, match=r'separated by "ward\[west\]"\.'):
        assert not sw.logistic_regression(
            frame, "cured", categorical="ward", solver=solver
        ).converged


def test_an_outlier_is_not_taken_for_separation():
    x, y = np.append(FRAME["dose"], 1e5), np.append(FRAME["cured"], False)
    expected = sw.logistic_regression(x[:-1], y[:-1]).coef["x0"]
    assert sw.logistic_regression(x, y).coef["x0"] == pytest.approx(expected)


@pytest.mark.parametrize("solver", LINEAR)
def test_collinear_columns_are_named_and_get_the_least_norm(solver):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [2, 4, 6], "y": [5, 10, 15]})
    with pytest.warns(UserWarning, match='collinear.*"a", "b"') as caught:
        model = sw.linear_regression(frame, "y", fit_intercept=False, solver=solver)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(model.coef, [1, 2])
    np.testing.assert_allclose(model.predict(frame), frame["y"])


@pytest.mark.parametrize(
    ("fit", "target"), [(sw.linear_regression, "days"), (sw.logistic_regression, "cured")]
)
@pytest.mark.parametrize("options", [{}, {"solver": "gd"}, {"solver": "lbfgs"}])
def test_redundant_columns_leave_the_others_as_they_were(fit, target, options):
    plain = fit(X, FRAME[target])
    with pytest.warns(UserWarning, match='"age", "born", "site", "blank", with the intercept'):
        model = fit(X.assign(born=2024.1 - X["age"], site=0.1, blank=0), FRAME[target], **options)
    half = plain.coef["age"] / 2
    np.testing.assert_allclose(model.coef, [half, plain.coef["dose"], -half, 0, 0], 1e-6, 1e-12)
    assert model.stderr.dropna().to_dict() == {"dose": pytest.approx(plain.stderr["dose"])}
    assert model.loss == pytest.approx(plain.loss)


def test_more_columns_than_rows_give_the_pseudoinverse_s_answer():
    x = np.random.default_rng(0).standard_normal((4, 9))
    with pytest.warns(UserWarning, match="collinear"):
        model = sw.linear_regression(x, [1, 2, 3, 5], fit_intercept=False)
    np.testing.assert_allclose(model.coef, np.linalg.pinv(x) @ [1, 2, 3, 5])
    assert "x8" in repr(model.summary())


@pytest.mark.parametrize("solver", LINEAR)
def test_a_constant_target_is_its_own_intercept(solver):
    model = sw.linear_regression(X, np.full(len(X), 0.1), solver=solver)
    np.testing.assert_allclose([model.intercept, *model.coef], [0.1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("solver", LINEAR)
def test_a_target_far_from_zero_converges(solver):
    model = sw.linear_regression(X, FRAME["days"] + 1.7e9, solver=solver)
    np.testing.assert_allclose(model.coef, sw.linear_regression(X, FRAME["days"]).coef, 1e-4)


def test_a_fixed_step_is_plain_descent_on_standardised_columns():
    z, y, w = ((X - X.mean()) / X.std(ddof=0)).to_numpy(), FRAME["days"].to_numpy(), np.zeros(2)
    for _ in range(5):
        w -= 0.1 * z.T @ (z @ w + y.mean() - y) / len(y)
    model = sw.linear_regression(X, y, solver="gd", step=0.1, n_iter_max=5, tol=0)
    np.testing.assert_allclose(model.coef, w / X.std(ddof=0))
    assert (model.n_iter, model.converged, model.history[-1]) == (5, False, model.loss)


@pytest.mark.parametrize("step", [30, 1e6, 1e300])
@pytest.mark.parametrize("fit", [sw.linear_regression, sw.logistic_regression])
def test_a_step_that_diverges_is_an_error(fit, step):
    with pytest.raises(sw.InputError, match="diverged"):
        fit(X, FRAME["cured"], solver="gd", step=step)


@pytest.mark.parametrize("solver", LOGISTIC)
def test_the_count_of_steps_and_the_tolerance_both_stop_a_fit(solver):
    with pytest.warns(sw.ConvergenceWarning, match="Raise n_iter_max"):
        short = sw.logistic_regression(X, FRAME["cured"], solver=solver, n_iter_max=2)
    loose, tight = (
        sw.logistic_regression(X, FRAME["cured"], solver=solver, tol=t) for t in (1e-2, None)
    )
    assert (short.n_iter, short.converged, loose.converged) == (2, False, True)
    assert loose.n_iter < tight.n_iter


def test_a_small_gradient_does_not_pass_for_an_answer_on_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 100))
    with pytest.warns(sw.ConvergenceWarning, match="nearly collinear"):
        sw.linear_regression(np.c_[a, a + 1e-7 * b], a + 1e-5 * b, solver="gd")


@pytest.mark.parametrize("solver", ["gd", "lbfgs"])
@pytest.mark.parametrize("base", [1, 0.1])
def test_converged_is_true_only_at_the_answer_of_wampler_s_polynomials(solver, base):
    powers, coef = np.vander(np.arange(21.0), 6, increasing=True), base ** np.arange(6)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = sw.linear_regression(powers[:, 1:], powers @ coef, solver=solver, n_iter_max=1000)
    is_right = np.allclose([model.intercept, *model.coef], coef, rtol=1e-7, atol=0)
    assert model.converged == is_right == (not caught)
    assert is_right or solver == "gd"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"solver": "newton"}, 'solver must be "qr", "gd" or "lbfgs"'),
        ({"step": 0.1}, 'step is for solver="gd"'),
        ({"solver": "gd", "step": 0}, "above 0"),
        ({"l2": -1}, "l2 must be"),
        ({"n_iter_max": 0}, "n_iter_max must be"),
        ({"features": ["age", "days"]}, '"days" is the target'),
        ({"features": ["age", "age"]}, "twice"),
        ({"features": ["weight"]}, 'no column "weight"'),
        ({"features": []}, "no feature"),
        ({"features": ["age"], "categorical": ["ward"]}, "not in features"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(sw.InputError, match=words):
        sw.linear_regression(FRAME, "days", **options)
