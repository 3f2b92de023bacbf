import numpy as np
import pytest
import scipy.optimize
import sparse
from support import assert_same_model, einsum_mttkrp, full, planted, read_matrix, unlisted

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")


def with_gaps(x, share=0.3, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def direct_fit(x, model):
    return 1 - np.sqrt(np.nansum((x - full(*model)) ** 2) / np.nansum(x**2))


def row_by_row(x, factors, sweeps, order):
    """ALS that solves each row's own least-squares problem."""
    factors = [factor.copy() for factor in factors]
    for mode in order * sweeps:
        rest = [factor for n, factor in enumerate(factors) if n != mode]
        design = np.stack([full(unit, rest).ravel() for unit in np.eye(rest[0].shape[1])], axis=1)
        for row, cells in enumerate(np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)):
            seen = ~np.isnan(cells)
            factors[mode][row] = np.linalg.lstsq(design[seen], cells[seen])[0]
    return np.ones(factors[0].shape[1]), factors


@pytest.mark.parametrize("shape", [(7, 8, 9), (6, 5, 4, 7), (60, 5, 4)])
@pytest.mark.parametrize("listed", [False, True])
def test_gaps_give_the_iterates_of_row_by_row_least_squares(shape, listed, tmp_path):
    x = with_gaps(planted(shape, 2, 0.2))
    start = [np.random.default_rng(1).random((n, 2)) for n in shape]
    for slab_mode in (0, len(shape) - 1):
        tensor = sw.save_tensor(
            unlisted(x) if listed else x, tmp_path / str(slab_mode), slab_mode=slab_mode
        )
        missing = "unlisted" if listed else "nan"
        model = sw.cp(tensor, 2, init=start, n_iter_max=4, tol=0, missing=missing)
        expected = row_by_row(x, start, 4, list(model.mode_order))
        np.testing.assert_allclose(full(*model), full(*expected), atol=1e-8)
        assert model.fit == pytest.approx(direct_fit(x, model), abs=1e-10)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("l2", [0, 0.5])
@pytest.mark.parametrize("non_negative", [False, True, [0], ["mode_2"], [1, 2]])
def test_a_fit_meets_the_conditions_of_a_minimum(non_negative, l2, gaps):
    rng = np.random.default_rng(0)
    x = full([3, 2], [rng.random((n, 2)) ** 3 for n in (8, 9, 10)]) + rng.normal(0, 0.1, (8, 9, 10))
    x = with_gaps(x) if gaps else x
    model = sw.cp(x, 2, non_negative=non_negative, l2=l2, tol=1e-13, n_iter_max=3000)
    factors = [factor * np.cbrt(model.weights) for factor in model.factors]
    error = np.nan_to_num(full(*model) - x)
    assert model.weights.min() > 1
    assert model.fit == pytest.approx(direct_fit(x, model), abs=1e-10)
    for mode, factor in enumerate(factors):
        gradient = einsum_mttkrp(error, factors, mode) + l2 * factor
        if mode in model.non_negative:
            assert factor.min() >= 0
            gradient = np.minimum(gradient, factor)
        np.testing.assert_allclose(gradient, 0, atol=1e-4)


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_constraints_take_no_extra_reads_and_suit_any_dtype(kind):
    x = np.random.default_rng(0).poisson(1.0, (9, 8, 7))
    five = {"n_iter_max": 5, "tol": 0}
    plain, bounded = sw.cp(kind(x), 3, **five), {"non_negative": True, "l2": 0.1} | five
    model = sw.cp(kind(x), 3, **bounded)
    assert model.n_reads == plain.n_reads
    assert_same_model(model, sw.cp(kind(x.astype(float)), 3, **bounded))
    assert_same_model(model, sw.cp(kind(x.astype(np.float32)), 3, **bounded), 1e-4)


def test_a_free_mode_takes_the_sign_that_a_bounded_one_cannot():
    x = -full([1], [np.arange(1.0, n)[:, None] for n in (4, 5, 6)])
    for modes in ([0, 1], [1, 2], [2], [0]):
        model = sw.cp(x, 1, non_negative=modes)
        assert min(model.factors[mode].min() for mode in modes) >= 0
        np.testing.assert_allclose(full(*model), x)


def test_a_component_that_the_bound_kills_comes_back():
    x = np.zeros((4, 4, 4))
    x[np.diag_indices(3, ndim=3)] = [3, 2, 1]
    start = [np.eye(4)[:, [0, 1, 3]]] * 3
    assert sw.cp(x, 3, init=start, non_negative=True, n_iter_max=30, tol=0).fit > 0.999


def test_a_non_negative_fit_goes_on_from_a_model_without_loss():
    x = np.abs(planted((8, 9, 10), 3))
    model = sw.cp(x, 3, non_negative=True)
    assert sw.cp(x, 3, non_negative=True, init=model, n_iter_max=1).fit >= model.fit - 1e-12


def test_l2_is_in_the_data_s_units_and_does_not_trap_a_random_start():
    x = planted((30, 30, 30), 1)
    weight, l2 = np.linalg.norm(x), 30.0
    best = scipy.optimize.brentq(lambda w: w - weight + l2 / np.cbrt(w), weight / 2, weight)
    assert sw.cp(x, 1, l2=l2, tol=1e-12).weights[0] == pytest.approx(best, rel=1e-5)
    with pytest.warns(sw.ConvergenceWarning, match="shrunk every component"):
        assert sw.cp(x, 1, l2=1e9).weights[0] < 1e-9


@pytest.mark.parametrize("init", ["random", "svd"])
@pytest.mark.parametrize(
    "kind", [np.asarray, np.ma.masked_invalid, np.float32, lambda x: x * 1e200]
)
def test_a_missing_cell_is_predicted(kind, init):
    x = np.einsum("i,j,k->ijk", [1.0, 2], [1, 3], [1, 5])
    x[1, 1, 1] = np.nan
    model = sw.cp(kind(x), 1, init=init)
    assert model.predict([[1, 1, 1]])[0] / kind(x)[0, 0, 0] == pytest.approx(30, abs=1e-3)


@pytest.mark.parametrize("options", [{"tol": 0}, {}, {"non_negative": True}])
def test_the_fit_is_over_observed_cells_and_never_falls(options):
    x = np.random.default_rng(0).random((4, 4, 4))
    x.flat[np.random.default_rng(1).choice(64, 10, replace=False)] = np.nan
    model = sw.cp(x, 2, n_iter_max=20, **options)
    assert model.fit == pytest.approx(direct_fit(x, model), abs=1e-10)
    assert np.diff(model.history).min() > -1e-12


def test_a_listed_zero_is_observed():
    x = with_gaps(planted((6, 7, 8), 2, 0.1))
    x[0, 0, 0] = x[1, 2, 3] = 0
    model = sw.cp(unlisted(x), 2, missing="unlisted")
    assert model.fit == pytest.approx(direct_fit(x, model), abs=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_tensor_is_recovered_from_a_tenth_of_its_cells(seed):
    truth = [np.random.default_rng([seed, n]).standard_normal((60, 4)) for n in range(3)]
    x = with_gaps(full(np.ones(4), truth), 0.9, seed)
    for model in (sw.cp(x, 4), sw.cp(unlisted(x), 4, missing="unlisted")):
        assert sw.factor_match(model, (None, truth)) > 0.99


def test_a_component_that_runs_away_into_missing_cells_is_warned_of():
    x = np.ones((4, 4, 4))
    x[2:, 2:, 2:] = np.nan
    corner = np.array([[1e-3], [1e-3], [1], [1]])
    x += full([1e4], [corner] * 3)
    with pytest.warns(sw.ConvergenceWarning, match=r"Components \[0\] lie almost wholly"):
        sw.cp(x, 2, init=[np.hstack([corner**0, corner])] * 3, n_iter_max=1)


@pytest.mark.parametrize("non_negative", [False, True])
def test_rows_with_no_observed_cell_are_zero_and_reported(non_negative, tmp_path):
    x = np.abs(planted((5, 6, 7), 2))
    x[1], x[:, :, [2, 4]], x[:, 3] = np.nan, np.nan, np.nan
    x[0, 3, 0] = 1  # fewer cells than components
    with pytest.warns(UserWarning, match="no observed cell") as caught:
        model = sw.cp(x, 2, non_negative=non_negative, checkpoint=tmp_path / "state")
    assert any('"mode_2" has 2 rows with no observed cell (2, 4)' in str(w.message) for w in caught)
    model.save(tmp_path / "model")
    for found in (model, sw.load_model(tmp_path / "model"), sw.load_model(tmp_path / "state")):
        assert {mode: list(rows) for mode, rows in found.unobserved.items()} == {0: [1], 2: [2, 4]}
        assert np.isfinite(full(*found)).all()
        assert not found.factors[0][1].any()
        assert found.non_negative == ((0, 1, 2) if non_negative else ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"non_negative": [3]}, "no mode"),
        ({"non_negative": 0}, "list of modes"),
        ({"l2": -1}, "l2 must be"),
        ({"missing": "zero"}, "missing must be"),
        ({"missing": "unlisted"}, "this one is dense"),
        ({"n_starts": 0}, "n_starts must be"),
        ({"accelerate": "yes"}, "accelerate must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    for function in (sw.cp, sw.plan_cp):
        with pytest.raises(sw.InputError, match=message):
            function(np.ones((2, 3, 4)), 1, **options)


@pytest.mark.parametrize(
    ("name", "rank", "non_negative", "fit"),
    [
        ("claus", 3, True, 0.9748589),
        ("dorrit", 4, False, 0.704993),
        ("dorrit", 4, True, 0.693360),
        ("sugar", 4, True, 0.96571),
    ],
)
def test_real_data_reaches_the_reference_fits(real_data, name, rank, non_negative, fit):
    model = sw.cp(read_matrix(real_data, name), rank, non_negative=non_negative, n_starts=2)
    assert model.fit == pytest.approx(fit, abs=1e-5)


@pytest.mark.parametrize("mode", [0, 1])
def test_an_empty_cluster_is_filled_and_the_fit_settles(mode):
    rng = np.random.default_rng(1)
    x = full(np.ones(3), [rng.gamma(0.6, size=(n, 3)) for n in (18, 14, 10)])
    model = sw.cp(x, 3, init="random", constraints={mode: ["orthogonal", "non_negative"]})
    assert model.converged
    assert model.weights.all()
    assert np.diff(model.history).min() > -1e-7


def test_the_components_of_a_simplex_are_not_taken_for_twins():
    rng = np.random.default_rng(0)
    factors = [rng.dirichlet(np.ones(3), 40), rng.random((14, 3)), rng.random((10, 3))]
    model = sw.cp(full(np.ones(3), factors), 3, constraints={0: "simplex"}, init=factors)
    assert "are the same" not in str(model.doubts)


def test_a_model_that_l1_has_emptied_blames_it():
    with pytest.warns(sw.ConvergenceWarning, match="Lower the strength of l1"):
        sw.cp(np.ones((3, 4, 5)), 1, non_negative=True, constraints={0: ("l1", 1e3)})
