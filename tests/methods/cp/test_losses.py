import json
from dataclasses import replace

import numpy as np
import pytest
import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.special import huber, xlogy

import slabwise as sw
from slabwise.estimators import CP
from slabwise.kernels.losses import weigh_counts
from tests.support import assert_same_model, einsum_mttkrp, full, unlisted

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
RNG = np.random.default_rng(0)
TRUTH = np.ones(3), [RNG.gamma(0.5, 1, (n, 3)) + 0.01 for n in (20, 15, 12)]
MEANS = full(*TRUTH)
OUTLIERS = (RNG.random(MEANS.shape) < 0.05) * RNG.uniform(5, 50, MEANS.shape)
DATA = {
    "poisson": RNG.poisson(3 * MEANS).astype(float),
    "bernoulli": (RNG.poisson(MEANS) > 0).astype(float),
    "huber": MEANS + 0.05 * RNG.standard_normal(MEANS.shape) + OUTLIERS,
}
GAPS = RNG.random(MEANS.shape) < 0.3
COUNTS = DATA["poisson"]
CASES = [
    (loss, form)
    for loss in DATA
    for form in ("dense", "sparse", "gaps", "listed")
    if (loss, form) != ("huber", "sparse")
]


def given(loss, form):
    """The tensor as it is passed, its cells, and the options."""
    x = np.where(GAPS, np.nan, DATA[loss]) if form in ("gaps", "listed") else DATA[loss]
    if form == "listed":
        return unlisted(x), x, {"loss": loss, "missing": "unlisted"}
    return sparse.COO.from_numpy(x) if form == "sparse" else x, x, {"loss": loss}


def deviances(model, x, m):
    if model.loss == "huber":
        return np.nan_to_num(2 * huber(model.delta, x - m))
    if model.loss == "poisson":
        return np.nan_to_num(2 * (xlogy(x, x / np.where(x > 0, m, 1)) - x + m))
    return np.nan_to_num(2 * ((1 - x) * m - xlogy(x, -np.expm1(-m))))


def slopes(model, x, m):
    """Half the deviance's derivative in each cell."""
    if model.loss == "huber":
        return np.nan_to_num((m - x).clip(-model.delta, model.delta))
    return np.nan_to_num(1 - x / (m if model.loss == "poisson" else -np.expm1(-m)))


def test_the_kernels_logarithm_and_exponential_are_exact():
    m, ones = np.exp(np.linspace(-200, 6, 300)), np.ones(1)
    for own in m[:, None]:
        binary, count = (weigh_counts(ones, own.copy(), 1.0, binary=b)[0] for b in (True, False))
        assert binary == pytest.approx(-2 * np.log(-np.expm1(-own[0])), rel=1e-14, abs=1e-15)
        assert count == pytest.approx(2 * (own[0] - 1 - np.log(own[0])), rel=1e-13)


@pytest.mark.parametrize(("loss", "form"), CASES)
def test_the_deviance_and_the_gradient_are_those_of_brute_force(loss, form):
    tensor, x, options = given(loss, form)
    seen = []
    model = sw.cp(tensor, 3, init=TRUTH, tol=1e-11, callback=seen.append, **options)
    each = [deviances(own, x, full(*own)).sum() for own in seen]
    np.testing.assert_allclose([own.deviance for own in seen], each, rtol=1e-11)
    assert np.diff(each).max() < 1e-9
    null = minimize_scalar(lambda c: deviances(model, x, c).sum(), bounds=(1e-3, 9)).fun
    assert model.fit == pytest.approx(1 - each[-1] / null, abs=1e-8)
    for mode, factor in enumerate(model.factors):
        gradient = einsum_mttkrp(slopes(model, x, full(*model)), model.factors, mode)
        assert np.abs(gradient * factor * model.weights).max() < 0.02


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_plain_poisson_sweep_is_a_step_of_em(form):
    def step(factors):
        ratio = COUNTS / full(np.ones(3), factors)
        shares = [f * einsum_mttkrp(ratio, factors, mode) for mode, f in enumerate(factors)]
        return [shares[0], *(own / own.sum(axis=0) for own in shares[1:])]

    model = sw.cp(given("poisson", form)[0], 3, loss="poisson", init=TRUTH, tol=0, n_iter_max=2)
    np.testing.assert_allclose(full(*model), full(np.ones(3), step(step(TRUTH[1]))), atol=1e-9)


@pytest.mark.parametrize("loss", DATA)
def test_each_loss_recovers_its_data_better_than_least_squares(loss):
    model, plain = sw.cp(DATA[loss], 3, loss=loss), sw.cp(DATA[loss], 3, init=TRUTH)
    assert model.converged
    assert 1 - sw.factor_match(model, TRUTH) < 0.7 * (1 - sw.factor_match(plain, TRUTH))
    assert model.delta == (pytest.approx(0.07, rel=0.2) if loss == "huber" else None)


@pytest.mark.parametrize("loss", DATA)
def test_starts_side_by_side_on_threads_or_a_cluster_give_one_model(loss, client):
    tensor, _, options = given(loss, "dense" if loss == "huber" else "sparse")
    options |= {"tol": 0, "n_iter_max": 2, "init": TRUTH}
    options |= {"loss": ("huber", 0.1)} if loss == "huber" else {}
    alone = sw.cp(tensor, 3, engine=sw.Engine(threads=1), **options)
    for engine in (sw.Engine(threads=2, slices_per_task=5), sw.Engine(client=client)):
        assert_same_model(sw.cp(tensor, 3, n_starts=2, engine=engine, **options), alone)


@pytest.mark.parametrize("loss", DATA)
def test_a_resumed_fit_gives_the_same_bits_and_is_saved(loss, tmp_path):
    options = {"loss": loss, "init": "random", "tol": 0, "accelerate": True}
    whole = sw.cp(DATA[loss], 3, n_iter_max=12, **options)
    part = sw.cp(DATA[loss], 3, n_iter_max=7, checkpoint=tmp_path / "c", **options)
    assert sw.load_model(tmp_path / "c").deviance == part.deviance
    with pytest.raises(sw.SlabwiseError, match="loss"):
        sw.cp(
            DATA[loss],
            3,
            checkpoint=tmp_path / "c",
            **options | {"loss": "gaussian"},
            non_negative=loss != "huber",
        )
    sw.cp(DATA[loss], 3, n_iter_max=12, checkpoint=tmp_path / "c", **options).save(tmp_path / "m")
    saved = sw.load_model(tmp_path / "m")
    assert saved.history == whole.history
    assert (saved.loss, saved.deviance, saved.delta) == (loss, whole.deviance, whole.delta)
    assert f"loss: {loss}" in repr(saved)


def test_constraints_hold_under_counts_and_help():
    rng, grid = np.random.default_rng(1), np.arange(30)[:, None]
    peaks = np.exp(-(((grid - [8, 15, 22]) / 4) ** 2))
    truth = np.ones(3), [rng.dirichlet([0.5] * 3, 20), peaks, 3 * rng.random((12, 3))]
    x = rng.poisson(full(*truth))
    free = sw.cp(x, 3, loss="poisson")
    shaped = sw.cp(x, 3, loss="poisson", constraints={0: "simplex", 1: "unimodal"})
    np.testing.assert_allclose(shaped.factors[0].sum(axis=1), 1)
    for column in shaped.factors[1].T:
        steps, top = np.diff(column), column.argmax()
        assert (steps[:top] >= 0).all()
        assert (steps[top:] <= 0).all()
    assert shaped.deviance == pytest.approx(deviances(shaped, x, full(*shaped)).sum())
    assert np.diff(shaped.history).min() > -1e-9
    smooth = sw.cp(x, 3, loss="poisson", constraints={1: ("smooth", 1.0)})
    fixed = sw.cp(x, 3, loss="poisson", init=[None, peaks, None], fixed_modes=[1])
    for model in (shaped, smooth, fixed):
        assert sw.factor_match(model, truth) > sw.factor_match(free, truth)


@pytest.mark.parametrize("l2", [0, 1.0])
def test_a_huge_penalty_on_counts_shrinks_the_model_to_its_optimum(l2):
    """There the penalty's slope in the model's scale balances that of the counts."""
    model = sw.cp(COUNTS, 3, loss="poisson", init=TRUTH, l2=l2, constraints={0: ("l1", 1e9)})
    paid = 1e9 * model.weights @ model.factors[0].sum(axis=0)
    assert paid == pytest.approx(2 * COUNTS.sum(), rel=1e-2)
    assert "Lower the strength of l1" in model.doubts[0]


def test_a_penalised_fit_of_counts_is_stationary():
    model = sw.cp(
        COUNTS, 3, loss="poisson", init=TRUTH, l2=2.0, constraints={0: ("l1", 1.0)}, tol=1e-12
    )

    def cost(weights):
        ridge, sizes = 2.0 * 3 * weights ** (2 / 3), weights * model.factors[0].sum(axis=0)
        return deviances(model, COUNTS, full(weights, model.factors)).sum() + (ridge + sizes).sum()

    np.testing.assert_allclose(minimize(cost, model.weights).x, model.weights, rtol=1e-4)


@pytest.mark.parametrize(("loss", "form"), CASES)
def test_slices_are_projected_and_judged_under_the_loss(loss, form):
    tensor, x, options = given(loss, form)
    model = sw.cp(tensor, 3, init=TRUTH, n_iter_max=5, **options)
    by_slice = deviances(model, x, full(*model)).sum(axis=(0, 2))
    np.testing.assert_allclose(model.residuals(tensor, 1)["deviance"], by_slice, rtol=1e-9)
    table = model.project(tensor[:, 3:5], 1, as_frame=True)

    def cost(row):
        factors = [model.factors[0], row[None], model.factors[2]]
        return deviances(model, x[:, 4:5], full(model.weights, factors)).sum()

    bounds = [(None if loss == "huber" else 1e-12, None)] * 3
    best = minimize(cost, model.factors[1][4], bounds=bounds, tol=1e-14)
    assert table["deviance"].iloc[1] == pytest.approx(best.fun, rel=1e-6)


@pytest.mark.parametrize("half_life", [None, 50])
@pytest.mark.parametrize(("loss", "form"), [*CASES[1:3], CASES[5], CASES[8]])
def test_an_update_comes_near_a_fresh_fit(loss, form, half_life):
    tensor, x, options = given(loss, form)
    start = [TRUTH[1][0][:16], *TRUTH[1][1:]]
    model = sw.cp(tensor[:16], 3, init=start, **options).update(tensor, half_life=half_life)
    fresh, each = sw.cp(tensor, 3, init=TRUTH, **options), deviances(model, x, full(*model))
    assert model.deviance == pytest.approx(each[16:].sum())
    assert each.sum() < 1.02 * deviances(model, x, full(*fresh)).sum()


@pytest.mark.parametrize("holdout", [None, 0.2])
@pytest.mark.parametrize("loss", DATA)
def test_a_scan_finds_the_rank(loss, holdout):
    options = {"loss": loss, "holdout": holdout, "n_starts": 1, "tol": 1e-4}
    scan = sw.scan_ranks(DATA[loss], [2, 3, 4], **options)
    assert scan.suggested_rank == 3
    assert scan.models[3].loss == loss


def test_bernoulli_predicts_and_imputes_probabilities():
    x = given("bernoulli", "gaps")[1]
    model = sw.cp(x, 3, loss="bernoulli", init=TRUTH, n_iter_max=3)
    chances = -np.expm1(-full(*model))
    np.testing.assert_allclose(model.predict(np.argwhere(GAPS)), chances[GAPS])
    np.testing.assert_allclose(model.impute(x)[...], np.where(GAPS, chances, x))
    np.testing.assert_allclose(model.to_dask().compute(), chances)


@pytest.mark.parametrize("form", [np.asarray, sparse.COO.from_numpy])
@pytest.mark.parametrize(("loss", "value"), [("poisson", -1), ("bernoulli", 2), ("bernoulli", 0.5)])
def test_a_cell_that_the_loss_rules_out_is_named(form, loss, value):
    x = DATA[loss].copy()
    model = sw.cp(x, 3, loss=loss, n_iter_max=1, tol=0)
    x[7, 3, 5] = value
    for call in (
        lambda t: sw.cp(t, 3, loss=loss),
        lambda t: model.project(t, 0),
        lambda t: model.residuals(t, 0),
    ):
        with pytest.raises(sw.InputError, match=rf"Cell \(7, 3, 5\) is {value}"):
            call(form(x))


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (COUNTS, {"loss": "gamma"}, "loss must be"),
        (COUNTS, {"loss": ("huber", 0)}, "above 0"),
        (COUNTS, {"loss": "poisson", "constraints": {0: "orthogonal"}}, "orthogonal under"),
        (sparse.COO.from_numpy(COUNTS), {"loss": "huber"}, "unlisted"),
    ],
)
def test_what_has_no_meaning_is_refused_by_the_plan(tensor, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.plan_cp(tensor, 3, **options)


def test_all_ones_are_refused_and_a_constant_is_fitted():
    with pytest.raises(sw.InputError, match="Every observed cell is 1"):
        sw.cp(np.ones((3, 4, 5)), 1, loss="bernoulli")
    for loss in ("poisson", "huber"):
        assert sw.cp(np.full((3, 4, 5), 7.0), 1, loss=loss).fit == pytest.approx(1)


@pytest.mark.parametrize("form", [np.asarray, sparse.COO.from_numpy])
def test_empty_slices_zeros_in_a_start_and_huge_counts_give_the_right_answer(form):
    x = COUNTS.copy()
    x[4] = x[:, 2] = 0
    start = [factor.copy() for factor in TRUTH[1]]
    start[0][7] = start[1][:, 0][:8] = 0
    model, best = (sw.cp(form(x), 3, loss="poisson", init=own) for own in (start, TRUTH))
    assert not model.factors[0][4].any()
    assert model.deviance == pytest.approx(best.deviance, rel=1e-4)
    with pytest.raises(sw.InputError, match=r"Cell \(7, "):
        sw.cp(form(x), 3, loss="poisson", init=start, fixed_modes=[0])
    x = np.random.default_rng(0).poisson(1e8 * MEANS)
    model = sw.cp(form(x), 3, loss="poisson", init="random", tol=1e-10)
    assert model.deviance == pytest.approx(deviances(model, x, full(*model)).sum(), rel=1e-6)
    assert model.deviance < 1.1 * x.size


def test_the_command_and_the_estimator_take_a_loss(command_line, tmp_path):
    np.save(tmp_path / "x.npy", COUNTS)
    shown = json.loads(command_line("cp x.npy --rank 1 --loss huber:2 --json")[1])
    assert (shown["loss"], shown["delta"]) == ("huber", 2)
    estimator = CP(3, loss="poisson", init="random").fit(COUNTS)
    totals = estimator.inverse_transform(estimator.transform(COUNTS[:2])).sum(axis=(1, 2))
    np.testing.assert_allclose(totals, COUNTS[:2].sum(axis=(1, 2)))


@pytest.mark.parametrize("penalty", [{"l2": 0.1}, {"constraints": {0: ("l1", 0.01)}}])
def test_a_mild_penalty_does_not_wipe_out_a_robust_fit_of_clean_data(penalty):
    rng = np.random.default_rng(0)
    clean = full(np.ones(2), [rng.standard_normal((n, 2)) for n in (12, 14, 16)])
    x = clean + 30 * (rng.random(clean.shape) < 0.03)
    model = sw.cp(x, 2, loss="huber", **penalty)
    assert np.linalg.norm(full(*model) - clean) < 0.02 * np.linalg.norm(clean)


def test_a_few_wild_cells_do_not_set_the_scale_of_a_robust_fit():
    x = DATA["huber"] - OUTLIERS
    x[[1, 5, 9], [2, 3, 4], [0, 7, 7]] = -9999999
    for options in ({"loss": "huber"}, {"loss": ("huber", 0.1), "init": TRUTH}):
        assert sw.factor_match(sw.cp(x, 3, **options), TRUTH) > 0.99


def test_no_component_is_spent_on_an_outlier():
    rng = np.random.default_rng(1)
    truth = np.ones(3), [rng.standard_normal((n, 3)) for n in (18, 14, 10)]
    x = full(*truth)
    x += x.std() * (0.05 * rng.standard_normal(x.shape) + 20 * (rng.random(x.shape) < 0.05))
    assert sw.factor_match(sw.cp(x, 3, loss="huber"), truth) > 0.99


def test_nor_is_one_of_a_matrix():
    rng = np.random.default_rng(2)
    clean = rng.standard_normal((40, 2)) @ rng.standard_normal((2, 30))
    x = clean + rng.standard_normal((40, 30)) * np.where(rng.random((40, 30)) < 0.05, 70, 0.03)
    assert (full(*sw.cp(x, 2, loss="huber")) - clean).std() < 0.03


def test_huge_counts_are_fitted_down_to_their_noise():
    means = 1e8 * MEANS
    x = np.random.default_rng(0).poisson(means)
    model = sw.cp(x, 3, loss="poisson")
    assert model.deviance < deviances(model, x, means).sum()


def test_counts_projected_into_a_fixed_mode_get_the_loadings_of_a_free_one():
    free = sw.cp(COUNTS, 3, loss="poisson", init=TRUTH)
    fixed = sw.cp(COUNTS, 3, loss="poisson", init=free, fixed_modes=[1])
    np.testing.assert_allclose(fixed.project(COUNTS, 1), free.factors[1], atol=2e-3)


def groups(shape, rank, rng):
    """Components that each cover a few percent of the cells, evenly."""
    return np.ones(rank), [(rng.random((n, rank)) < 0.3) + 1e-3 for n in shape]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_default_finds_groups_whose_cells_are_mostly_ones(seed):
    factors = groups((50, 40, 30), 4, rng := np.random.default_rng(seed))[1]
    x = rng.poisson(2 * np.einsum("ir,jr,kr->ijk", *factors)) > 0
    from_truth = sw.cp(x, 4, loss="bernoulli", init=(np.full(4, 2.0), factors))
    assert sw.cp(x, 4, loss="bernoulli").fit > from_truth.fit - 1e-3


def test_the_default_is_right_where_many_cells_are_ones():
    rng = np.random.default_rng(0)
    truth = np.full(3, 0.5), [rng.gamma(1, 1, (n, 3)) for n in (50, 40, 30)]
    x = rng.poisson(full(*truth)) > 0
    from_truth = sw.cp(x, 3, loss="bernoulli", init=truth)
    assert sw.cp(x, 3, loss="bernoulli").deviance < 1.002 * from_truth.deviance


def test_the_default_finds_groups_whose_cells_look_like_outliers():
    rng = np.random.default_rng(0)
    x = full(*(truth := groups((20, 36, 41), 8, rng)))
    x += x.std() * rng.standard_normal(x.shape) * np.where(rng.random(x.shape) < 0.03, 100, 0.02)
    assert sw.factor_match(sw.cp(x, 8, loss="huber"), truth) > 0.99


def test_a_start_does_not_go_by_what_components_put_in_the_gaps():
    rng = np.random.default_rng(0)
    truth = groups((42, 23, 40), 5, rng)
    x = np.where(rng.random((42, 23, 40)) < 0.7, np.nan, rng.poisson(0.4 * full(*truth)) > 0)
    from_truth = sw.cp(x, 5, loss="bernoulli", init=truth)
    assert sw.cp(x, 5, loss="bernoulli").deviance < 1.02 * from_truth.deviance


def test_a_bernoulli_component_that_grows_without_bound_is_named():
    model = sw.cp(DATA["bernoulli"], 2, loss="bernoulli", n_iter_max=2, tol=0)
    assert "without bound" not in str(model.doubts)
    (doubt,) = replace(model, weights=np.array([1e12, 9.0]), converged=True).doubts
    assert doubt.startswith("Components [0] grow without bound")
