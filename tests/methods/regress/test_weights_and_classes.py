"""Row weights, and targets of more than two classes."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from support import patients

import slabwise as sw
from slabwise.cli.main import main

FRAME = patients().assign(w=np.random.default_rng(1).uniform(0.1, 4, 300))
FRAME["stay"] = pd.cut(FRAME["days"], [-99, 5, 7, 9, 99], labels=list("abcd")).astype(str)
X, W = FRAME[["age", "dose"]].to_numpy(), FRAME["w"].to_numpy()
DESIGN = sm.add_constant(np.c_[X, pd.get_dummies(FRAME["ward"], drop_first=True)].astype(float))
COLUMNS = {"features": ["age", "dose", "ward"], "categorical": "ward"}
FIXTURE = Path(__file__).parents[2] / "store/fixtures/v2/multinomial"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_estimates(model, coef, stderr):
    table = model.summary().table
    np.testing.assert_allclose(table["coef"], np.ravel(coef, "F"), rtol=1e-6)
    np.testing.assert_allclose(table["stderr"], np.ravel(stderr, "F"), rtol=1e-6)
    assert model.converged


@pytest.mark.parametrize("options", [{}, {"solver": "gd"}, {"solver": "lbfgs"}])
def test_weighted_fits_are_statsmodels(options):
    options = options | COLUMNS | {"weights": "w"}
    model = sw.linear_regression(FRAME, "days", **options)
    theirs = sm.WLS(FRAME["days"], DESIGN, W).fit()
    assert_estimates(model, theirs.params, theirs.bse)
    assert model.summary().statistics["r_squared"] == pytest.approx(theirs.rsquared)
    assert model.summary().statistics["f"] == pytest.approx(theirs.fvalue)
    model = sw.logistic_regression(FRAME, "cured", **options)
    theirs = sm.GLM(1.0 * FRAME["cured"], DESIGN, sm.families.Binomial(), freq_weights=W)
    theirs = theirs.fit(tol=1e-13)
    assert_estimates(model, theirs.params, theirs.bse)
    assert model.loss == pytest.approx(-theirs.llf)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_a_multinomial_fit_is_statsmodels(solver):
    model = sw.logistic_regression(FRAME, "stay", solver=solver, **COLUMNS)
    theirs = sm.MNLogit(FRAME["stay"], DESIGN).fit(disp=0, tol=1e-10)
    assert_estimates(model, theirs.params, theirs.bse)
    assert list(model.coef.columns) == list("abcd")
    assert not model.coef["a"].any()
    np.testing.assert_allclose(model.predict(FRAME), theirs.predict(), atol=1e-8)
    statistics = model.summary().statistics
    assert (statistics["aic"], statistics["chi_squared"]) == pytest.approx((theirs.aic, theirs.llr))


def test_a_weighted_multinomial_ridge_is_scikit_learn_s():
    model = sw.logistic_regression(X, FRAME["stay"], weights=W, l2=0.5)
    theirs = LogisticRegression(C=2, solver="newton-cholesky", tol=1e-12).fit(X, FRAME["stay"], W)
    np.testing.assert_allclose(model.coef, theirs.coef_.T, rtol=1e-6)
    np.testing.assert_allclose(model.predict(X), theirs.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize("target", ["cured", "stay"])
def test_a_whole_weight_counts_as_so_many_rows(target):
    counts = np.arange(len(X)) % 4
    expected = sw.logistic_regression(X.repeat(counts, 0), FRAME[target].repeat(counts)).summary()
    for x in (X, scipy.sparse.csr_array(X)):
        model = sw.logistic_regression(x, FRAME[target], weights=counts)
        assert_estimates(model, expected.table["coef"], expected.table["stderr"])


def test_weights_and_targets_may_be_columns_or_vectors_of_any_table():
    frame, theirs = (
        FRAME[["age", "dose", "days", "w"]],
        sm.WLS(FRAME["days"], DESIGN[:, :3], W).fit(),
    )
    frame.to_csv("with.csv", index=False)
    frame.drop(columns="w").to_csv("without.csv", index=False)
    lazy = dd.from_pandas(frame, npartitions=3)
    for data, target, weights in (
        ("with.csv", "days", "w"),
        ("without.csv", "days", W),
        (frame, "days", frame["w"]),
        (lazy, "days", lazy["w"]),
        (lazy[["age", "dose"]], lazy["days"], lazy["w"]),
        (lazy[["age", "dose"]], frame["days"].to_numpy(), list(W)),
        (X, lazy["days"], W),
    ):
        model = sw.linear_regression(data, target, weights=weights)
        assert_estimates(model, theirs.params, theirs.bse)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (np.r_[W[:7], -1, W[8:]], 'row 7 .* weight is "-1.0"'),
        (np.r_[W[:7], np.nan, W[8:]], "row 7 .* weight is"),
        (W[1:], "299 values"),
        (0 * W, "Every weight is zero"),
        ("size", 'no column "size"'),
    ],
)
def test_bad_weights_are_refused(weights, words):
    with pytest.raises(sw.InputError, match=words):
        sw.linear_regression(X, FRAME["days"], weights=weights)


def test_a_class_that_a_column_gives_away_is_a_warning():
    frame = FRAME.assign(stay=FRAME["stay"].mask(FRAME["age"] > 80, "e"))
    with pytest.warns(sw.ConvergenceWarning, match='separated by "age"'):
        assert not sw.logistic_regression(frame, "stay", **COLUMNS).converged


def test_a_multinomial_model_goes_through_the_commands(capsys):
    def run(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        return capsys.readouterr().out

    FRAME.to_csv("t.csv", index=False)
    model = sw.logistic_regression(FRAME, "stay", features=["age", "dose"], weights="w")
    fit = "regress t.csv --target stay --family logistic --features age,dose --weights w"
    fields = json.loads(run(f"{fit} --out m.zarr --json"))
    assert fields["coef"]["c"] == pytest.approx(model.coef["c"].to_dict())
    assert (fields["weights"], fields["stderr"]["a"]["age"]) == ("w", None)
    assert run("info m.zarr") == f"{model.summary()}\n"
    run("export m.zarr tables")
    table = pd.read_csv("tables/coefficients.csv", index_col=["class", "name"])
    np.testing.assert_allclose(table.loc[("d", "dose"), "coef"], model.coef.loc["dose", "d"])
    run("predict m.zarr t.csv --out p.parquet")
    table = pd.read_parquet("p.parquet")
    np.testing.assert_allclose(table[["p_a", "p_b", "p_c", "p_d"]], model.predict(FRAME))
    assert table["prediction"].tolist() == ["abcd"[at] for at in model.predict(FRAME).argmax(1)]


def test_a_multinomial_model_of_format_2_opens():
    model = sw.load_model(FIXTURE)
    assert (model.classes, model.weights) == (("bus", "car", "walk"), "n")
    expected = [[0.25, 0.25, 0.5], [0.25, 0.625, 0.125]]
    np.testing.assert_allclose(model.predict({"sky": ["dry", "wet"]}), expected)
