"""The default start. The answer to match is ALS from the factors that made the data."""

import numpy as np
import pytest
import sparse
from scipy.io import loadmat
from support import assert_same_model, full, planted

import slabwise as sw
from slabwise.methods.cp.starts import auto, newton, worth

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
KINDS = {
    "weak": {"span": 100},
    "collinear": {"cosine": 0.95},
    "gaps": {"span": 30, "gaps": 0.4},
    "non-negative": {"span": 30, "bounded": True},
    "non-negative gaps": {"bounded": True, "gaps": 0.3},
    "order 4": {"span": 30, "cosine": 0.5, "shape": (16, 15, 9, 17)},
}


def hard(shape=(24, 30, 27), rank=4, span=1, cosine=0, gaps=0, bounded=False):
    rng, factors = np.random.default_rng(1), []
    for length in shape:
        own, shared = rng.standard_normal((length, rank)), rng.standard_normal((length, 1))
        factor = np.sqrt(cosine) * shared + np.sqrt(1 - cosine) * own
        factors.append(np.maximum(factor, 0) if bounded else factor)
    x = full(np.geomspace(1, 1 / span, rank), factors)
    x += 0.01 * x.std() * rng.standard_normal(shape)
    return np.where(rng.random(shape) < gaps, np.nan, x), factors


@pytest.fixture
def sketched(monkeypatch):
    """Small data takes the route of large data."""
    monkeypatch.setattr(auto, "_SMALL_CELLS", 0)


@pytest.mark.parametrize("route", ["search", "sketched search"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_default_finds_the_planted_model(kind, route, request):
    if route != "search":
        request.getfixturevalue("sketched")
    x, truth = hard(**KINDS[kind])
    bounded = KINDS[kind].get("bounded", False)
    model, known = (sw.cp(x, 4, non_negative=bounded, **o) for o in ({}, {"init": truth}))
    assert (model.start, model.converged) == (route, True)
    assert model.fit > known.fit - 1e-5
    assert sw.factor_match(model, truth) > 0.97
    assert f"start: {route}" in " ".join(repr(model).split())
    assert not bounded or min(factor.min() for factor in model.factors) >= 0


def test_a_sketched_search_takes_few_reads(sketched):
    assert sw.cp(hard(cosine=0.9)[0], 4).n_reads <= 10


def test_one_sweep_confirms_a_search_that_has_ended_and_a_checkpoint_knows_it(sketched, tmp_path):
    x, truth = hard()
    model, resumed = (sw.cp(x, 4, checkpoint=tmp_path / "c") for _ in range(2))
    assert (model.n_iter, model.converged) == (resumed.n_iter, resumed.converged) == (1, True)
    assert model.fit > sw.cp(x, 4, init=truth, tol=1e-12).fit - 1e-7
    assert sw.cp(x, 4, non_negative=True).n_iter > 1


@pytest.mark.parametrize("gaps", [0, 0.5])
def test_the_search_minimises_the_penalised_loss(gaps):
    x, truth = hard(gaps=gaps)
    model, known = sw.cp(x, 4, l2=30), sw.cp(x, 4, l2=30, init=truth, tol=1e-12)
    assert model.n_iter < 6
    assert_same_model(model, known, 1e-3)


def test_sparse_data_keeps_its_weak_components():
    rng, shape = np.random.default_rng(0), (150, 160, 170)
    factors = [rng.random((n, 4)) * (rng.random((n, 4)) < 0.08) for n in shape]
    x = sparse.COO(full(np.geomspace(1, 0.01, 4), factors))
    model = sw.cp(x, 4)
    assert (model.start, model.fit) == ("pruning", pytest.approx(1, abs=1e-6))
    assert sw.cp(x, 4, init="random").fit < 0.999


def test_a_sparse_tensor_of_one_entry_is_fitted_exactly():
    model = sw.cp(sparse.COO([[1], [2], [3]], [5.0], shape=(130,) * 3), 1)
    assert model.predict([[1, 2, 3], [0, 0, 0]]) == pytest.approx([5, 0], abs=1e-9)


def test_pruning_does_not_lose_an_exact_model():
    rng = np.random.default_rng(0)
    factors = [rng.random((130, 4)) * (rng.random((130, 4)) < 0.12) for _ in range(3)]
    assert sw.cp(sparse.COO(full(np.array([1, 1, 0.1, 0.01]), factors)), 4).fit > 1 - 1e-6


def test_a_ridge_drops_a_component_that_is_not_worth_its_penalty():
    x = np.zeros((5, 5, 5))
    x[0, 0, 0], x[1, 1, 1] = 30, 2
    model, weights = sw.cp(x, 2, l2=1.0), np.linspace(0, 30, 300_001)
    best = [weights[((w - weights) ** 2 + 3 * weights ** (2 / 3)).argmin()] for w in (30, 2)]
    assert best[1] == 0
    assert model.weights == pytest.approx(best, abs=1e-3)


def test_a_checkpoint_of_preprocessed_data_predicts_in_the_user_s_units(tmp_path):
    data = sw.preprocess(50 + 9 * planted((6, 7, 8), 2), center=0, scale=1)
    model, cells = sw.cp(data, 2, checkpoint=tmp_path / "c"), [[0, 1, 2], [5, 6, 7]]
    assert sw.load_model(tmp_path / "c").predict(cells) == pytest.approx(model.predict(cells))
    assert sw.cp(data, 2, checkpoint=tmp_path / "c").fit == model.fit


def test_a_large_offset_hides_no_component_and_a_plateau_is_not_convergence():
    x = 288 + planted((20, 30, 40), 3)
    assert sw.cp(x, 4).fit > 1 - 1e-6
    with pytest.warns(sw.ConvergenceWarning, match="plateau"):
        stuck = sw.cp(x, 4, init="random", tol=1e-6, callback=lambda model: False)
    assert stuck.fit < 0.999
    assert not stuck.converged


def test_a_model_names_what_makes_its_components_meaningless():
    x = planted((6, 7, 8), 1)
    with pytest.warns(sw.ConvergenceWarning, match="no positive part"):
        sw.cp(-np.abs(x), 2, non_negative=True)
    with pytest.warns(sw.ConvergenceWarning, match="is a matrix"):
        sw.cp(planted((1, 7, 8), 2), 2)
    doubled = [np.tile(factor, 2) for factor in sw.cp(x, 1).factors]
    model = sw.cp(x, 2, init=doubled)
    assert "0 and 1 are the same" in " ".join(model.doubts)
    assert "0 and 1 are the same" in repr(model)


def test_counted_sweeps_keep_their_signs_and_a_checkpoint_has_those_of_its_fit(tmp_path):
    rng = np.random.default_rng(0)
    two_sided = np.append(3, -rng.random(8))[:, None]
    x = -full(np.ones(1), [two_sided, rng.random((8, 1)), rng.random((7, 1))])
    calls = [{"tol": 0, "init": "svd"}, {"tol": 0, "accelerate": True}, {"init": "random"}]
    for number, (options, sign) in enumerate(zip(calls, (-1, -1, 1), strict=True)):
        model = sw.cp(x, 1, n_iter_max=9, checkpoint=tmp_path / str(number), **options)
        for own in (model, sw.load_model(tmp_path / str(number))):
            assert (np.sign(own.factors[-1]) == sign).all()


@pytest.mark.parametrize("seed", [0, 1])
def test_the_default_completes_a_tensor_from_a_few_cells(seed):
    rng, shape = np.random.default_rng(seed), (130, 150, 170)
    truth = [rng.standard_normal((length, 2)) for length in shape]
    x = full(np.ones(2), truth) + 0.05 * rng.standard_normal(shape)
    few = sparse.COO.from_numpy(np.where(rng.random(shape) < 0.003, x, 0))
    model = sw.cp(few, 2, missing="unlisted")
    assert (model.start, model.converged) == ("shrinking", True)
    assert sw.factor_match(model, truth) > 0.99


@pytest.mark.parametrize(("seed", "noise"), [(0, 0.05), (1, 0.05), (2, 0)])
def test_a_robust_fit_completes_a_tensor_from_a_few_cells_with_outliers(seed, noise):
    rng, shape = np.random.default_rng(seed), (90, 100, 110)
    truth = [rng.standard_normal((length, 2)) for length in shape]
    x = full(np.ones(2), truth) + noise * rng.standard_normal(shape)
    x += 50 * rng.standard_normal(shape) * (rng.random(shape) < 0.02)
    few = sparse.COO.from_numpy(np.where(rng.random(shape) < 0.006, x, 0))
    model = sw.cp(few, 2, loss="huber", missing="unlisted")
    assert sw.factor_match(model, truth) > 0.99
    assert (model.start, model.converged) == ("robust shrinking", True)


@pytest.mark.parametrize("share", [0.03, 0.05])
def test_a_baseline_hides_nothing_where_few_cells_are_observed(share):
    rng, shape = np.random.default_rng(1), (60, 50, 40)
    x = full(np.ones(3), [rng.random((length, 3)) ** 2 for length in shape]) + 100
    noisy = x + 0.001 * rng.standard_normal(shape)
    model = sw.cp(np.where(rng.random(shape) < share, noisy, np.nan), 4)
    assert (full(*model) - x).std() < 0.02 * x.std()


def test_counted_sweeps_start_at_random():
    x = planted((6, 7, 8), 2, 0.1)
    model = sw.cp(x, 2, tol=0, n_iter_max=3)
    assert model.start == "random"
    assert_same_model(model, sw.cp(x, 2, init="random", tol=0, n_iter_max=3), 0)


def test_a_small_budget_takes_a_cheaper_route_and_says_so(tmp_path, caplog):
    tensor = sw.save_tensor(planted((60, 70, 80), 2, 0.1), tmp_path / "x")
    assert sw.cp(tensor, 2).start == "search"
    model = sw.cp(tensor, 2, engine=(engine := sw.Engine(memory="1MB", threads=1)))
    assert model.start not in ("search", "sketched search")
    assert "has no room" in caplog.text
    assert sw.plan_cp(tensor, 2, engine=engine).peak_memory <= 1e6


def test_the_start_has_the_same_bits_on_any_threads_and_survives_a_checkpoint(tmp_path):
    x = np.random.default_rng(0).standard_normal((9, 8, 7))
    whole = sw.cp(x, 3, n_starts=2)
    assert_same_model(sw.cp(x, 3, n_starts=2, engine=sw.Engine(threads=1)), whole, 1e-9)
    sw.cp(x, 3, n_starts=2, n_iter_max=1, checkpoint=tmp_path / "c")
    resumed = sw.cp(x, 3, n_starts=2, checkpoint=tmp_path / "c")
    assert_same_model(resumed, whole, 0)
    resumed.save(tmp_path / "m")
    assert sw.load_model(tmp_path / "m").start == "search"
    with pytest.raises(sw.InputError, match="init=auto, not svd"):
        sw.cp(x, 3, n_starts=2, init="svd", checkpoint=tmp_path / "c")


@pytest.mark.parametrize("shape", [(1, 1), (2, 1, 3), (2, 2, 2), (7, 5), (3, 2, 2, 2, 2)])
@pytest.mark.parametrize("bounded", [False, True])
def test_more_components_than_the_data_can_hold_give_an_exact_model(shape, bounded):
    x = full(np.ones(1), [np.arange(1.0, n + 1)[:, None] for n in shape])
    model = sw.cp(x, 4, non_negative=bounded)
    np.testing.assert_allclose(full(*model), x, rtol=1e-5)


def test_a_scan_compresses_once(sketched):
    x = hard()[0]
    scan, highest = sw.scan_ranks(x, range(1, 5), n_starts=1), sw.cp(x, 4)
    assert scan.models[4].fit == pytest.approx(highest.fit, abs=1e-6)
    assert scan.n_reads <= 7 + 2 * max(model.n_iter for model in scan.models.values())


def test_a_step_solves_the_damped_normal_equations(monkeypatch):
    monkeypatch.setattr(newton, "_CG_TOLERANCE", 1e-26)
    monkeypatch.setattr(newton, "_CG_STEPS", 200)
    rng = np.random.default_rng(0)
    matrices, slopes = ([rng.standard_normal((n, 3)) for n in (2, 4, 5)] for _ in range(2))
    columns = [
        full(np.ones(3), [*matrices[:n], unit.reshape(m.shape), *matrices[n + 1 :]]).ravel()
        for n, m in enumerate(matrices)
        for unit in np.eye(m.size)
    ]
    hessian = 0.5 * np.inner(columns, columns) + 0.3 * np.eye(len(columns))
    expected = np.linalg.solve(hessian, np.vstack(slopes).ravel())
    moves = newton._step(matrices, slopes, 0.5, 0.3, 0)[0]
    np.testing.assert_allclose(np.vstack(moves).ravel(), expected, rtol=1e-7)


def test_pruning_merges_a_doubled_component_and_keeps_a_weak_one():
    a, b, c = (np.random.default_rng(n).standard_normal((6, 3)) for n in range(3))
    b[:, 1], c[:, 1], a[:, 2] = b[:, 0], c[:, 0], 1e-3 * a[:, 2]
    kept = worth.pruned([a, b, c], 2)
    np.testing.assert_allclose(full(np.ones(2), kept), full(np.ones(3), [a, b, c]), atol=1e-8)


@pytest.mark.parametrize(("bounded", "best"), [(False, 0.9749515), (True, 0.9748589)])
def test_the_amino_acids_reach_the_best_known_fit(real_data, bounded, best):
    x = loadmat(real_data / "tensors" / "aminoacids.mat")["X"]["data"][0, 0]
    assert sw.cp(x, 3, non_negative=bounded).fit == pytest.approx(best, abs=1e-6)
