import numpy as np
import pytest
import sparse
from support import einsum_compress, unlisted

import slabwise as sw

RANKS = (3, 4, 2)


def tucker_tensor(draw, shape=(20, 25, 18)):
    return einsum_compress(draw(RANKS), [draw(sides) for sides in zip(shape, RANKS, strict=True)])


def with_gaps(x, share):
    return np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize(
    ("share", "form"), [(0.3, np.asarray), (0.8, np.asfortranarray), (0.8, unlisted)]
)
@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_gaps_are_filled_with_the_truth(share, form, draw):
    x = tucker_tensor(getattr(np.random.default_rng(0), draw))
    missing = "unlisted" if form is unlisted else "nan"
    model = sw.tucker(form(with_gaps(x, share)), RANKS, missing=missing)
    assert np.linalg.norm(model[...] - x) < 1e-4 * np.linalg.norm(x)
    assert model.converged
    for factor in model.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-12)


def test_the_fit_counts_the_observed_cells(tmp_path):
    rng = np.random.default_rng(0)
    x = with_gaps(tucker_tensor(rng.standard_normal) + rng.standard_normal((20, 25, 18)), 0.5)
    x[3] = np.nan
    with pytest.warns(UserWarning, match='Mode 0 has no observed cell at the index "3"'):
        model = sw.tucker(sw.save_tensor(1e150 * x, tmp_path / "x"), RANKS)
    errors = np.nansum((model[...] / 1e150 - x) ** 2)
    assert model.fit == pytest.approx(1 - np.sqrt(errors / np.nansum(x**2)), abs=1e-10)
    assert errors < np.isfinite(x).sum()  # the noise's own energy
    assert np.diff(model.history).min() >= 0
    x[3] = 0  # observed, so there is no warning of it
    with pytest.warns(sw.ConvergenceWarning, match="n_iter_max"):
        assert "not converged" in repr(sw.tucker(x, RANKS, n_iter_max=1))


def test_a_non_negative_model_of_negative_data_warns():
    with pytest.warns(sw.ConvergenceWarning, match="no positive part"):
        sw.tucker(-tucker_tensor(np.random.default_rng(0).random), 2, non_negative=True)


@pytest.mark.parametrize("form", [np.asarray, sparse.COO, lambda x: with_gaps(x, 0.3)])
def test_a_non_negative_model_is_as_good_as_the_planted_one(tmp_path, form):
    rng = np.random.default_rng(0)
    truth = tucker_tensor(lambda shape: rng.random(shape) ** 3)
    x = truth + 0.1 * truth.std() * rng.standard_normal(truth.shape)
    sw.tucker(form(x), RANKS, non_negative=True, tol=1e-6).save(tmp_path / "m")
    model = sw.load_model(tmp_path / "m")
    assert model.non_negative
    assert min(array.min() for array in (model.core, *model.factors)) >= 0
    assert np.linalg.norm(model[...] - truth) < 0.3 * np.linalg.norm(x - truth)
    assert model.fit == pytest.approx(
        1 - np.linalg.norm(x - model[...]) / np.linalg.norm(x), abs=3e-3
    )
    assert model.plot().axes
