"""``slabwise.estimators``, by scikit-learn's own checks and in its pipelines."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import kl_div
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support import full, patients

import slabwise as sw
from slabwise.estimators import CP, LinearRegression, LogisticRegression

RNG = np.random.default_rng(0)
AMOUNTS, *SPECTRA = (RNG.standard_normal((n, 2)) for n in (40, 5, 6))
SLICES = full(np.ones(2), [AMOUNTS, *SPECTRA])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [CP(), LinearRegression(), LogisticRegression()], ids=repr)
def test_scikit_learn_s_checks_pass(estimator):
    check_estimator(estimator)


def test_the_scores_of_new_slices_rebuild_them_and_fill_their_gaps():
    model = CP(2, tol=1e-12).fit(SLICES[:30])
    gappy = np.where(RNG.random((10, 5, 6)) < 0.3, np.nan, SLICES[30:])
    rebuilt = model.inverse_transform(model.transform(gappy))
    np.testing.assert_allclose(rebuilt, SLICES[30:], atol=1e-4)
    assert model.score(gappy) == pytest.approx(1, abs=1e-4)
    rough = CP(1).fit(SLICES)
    assert rough.score(SLICES) == pytest.approx(rough.model_.fit, abs=1e-5)


def test_a_store_and_flat_rows_give_the_scores_of_the_array(tmp_path):
    expected, flat = CP(1).fit_transform(SLICES), SLICES.reshape(40, 30)
    store = sw.save_tensor(SLICES, tmp_path / "x.zarr")
    np.testing.assert_allclose(CP(1).fit_transform(store), expected, atol=1e-2)
    for rows in flat, scipy.sparse.csr_array(flat):
        model = CP(1, slice_shape=(5, 6)).set_output(transform="pandas").fit(rows)
        np.testing.assert_allclose(model.transform(rows)[["cp0"]], expected, atol=1e-2)
    with pytest.raises(sw.InputError, match="slice_shape"):
        CP(1, slice_shape=(5, 5)).fit(flat)


def test_counts_are_transformed_and_scored_by_their_deviance():
    counts = np.random.default_rng(0).poisson(3 * SLICES**2)
    model = CP(2, loss="poisson").fit(counts)
    means = model.inverse_transform(model.transform(counts))
    np.testing.assert_allclose(means.sum(axis=(1, 2)), counts.sum(axis=(1, 2)))  # as only EM has it
    expected = 1 - kl_div(counts, means).sum() / kl_div(counts, counts.mean()).sum()
    assert model.score(counts) == pytest.approx(expected, abs=1e-9)


@pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
@pytest.mark.parametrize("loss", ["gaussian", "poisson", "bernoulli", "huber"])
def test_whatever_can_be_transformed_has_a_score(loss):
    x = (np.random.default_rng(0).random((6, 4, 3)) < 0.5).astype(float)
    model = CP(1, loss=loss).fit(x)
    assert model.score(x) == pytest.approx(model.model_.fit, abs=1e-4)
    assert model.score(0 * x) == 1
    assert np.isfinite(model.score(np.ones_like(x)))


def test_a_search_over_a_pipeline_finds_the_rank():
    pipeline = make_pipeline(CP(), LinearRegression())
    search = GridSearchCV(pipeline, {"cp__rank": [1, 2]}, cv=2).fit(SLICES, AMOUNTS @ [1, 2])
    assert (search.best_params_, search.best_score_) == ({"cp__rank": 2}, pytest.approx(1))


@pytest.mark.parametrize("target", ["ward", "cured"])
def test_a_classifier_is_scikit_learn_s_and_its_model_keeps_the_names(target, tmp_path):
    frame, weights = patients(), RNG.random(300)
    x, y = frame[["dose", "age"]], frame[target]
    ours = LogisticRegression(l2=0.5).fit(x, y, weights)
    theirs = linear_model.LogisticRegression(C=2, solver="newton-cholesky", tol=1e-12)
    np.testing.assert_allclose(ours.coef_, theirs.fit(x, y, weights).coef_, rtol=1e-6)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), rtol=1e-6)
    ours.model_.save(tmp_path / "m.zarr")
    model = sw.load_model(tmp_path / "m.zarr")
    assert model.classes == tuple(theirs.classes_)
    np.testing.assert_allclose(
        pd.DataFrame(model.predict(frame)).iloc[:, -1], ours.predict_proba(x)[:, -1]
    )


def test_a_wide_matrix_is_fitted_by_descent():
    x = scipy.sparse.random_array((200, 5000), density=0.002, format="csr", rng=RNG)
    y = RNG.random(200)
    ours, theirs = LinearRegression(l2=1).fit(x, y), linear_model.Ridge(1).fit(x.toarray(), y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)
    assert ours.model_.solver == "lbfgs"
