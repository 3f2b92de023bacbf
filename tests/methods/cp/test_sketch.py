import numpy as np
import pytest
import sparse
from support import added_memory, full, planted, sparse_planted, true_fit, with_noise, worst_match

import slabwise as sw
from slabwise.methods.cp import cores
from slabwise.methods.cp.starts.algebraic import random_starts

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")


def collinear(shape, rank):
    rng, mixing = np.random.default_rng(0), np.linalg.cholesky(0.9 + 0.1 * np.eye(rank)).T
    factors = [np.linalg.qr(rng.standard_normal((n, rank))).Q @ mixing for n in shape]
    return with_noise(full(np.ones(rank), factors), 0.05), factors


def sketched(tensor, rank, **options):
    return sw.cp(tensor, rank, init="sketch", n_iter_max=2, tol=0, **options)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 50, 60), "f8"), ((40, 50, 60), "f4"), ((18, 20, 5, 19), "f8")]
)
def test_ten_reads_reach_the_optimum_of_collinear_components(shape, dtype):
    x, factors = collinear(shape, 4)
    model = sketched(x.astype(dtype), 4)
    assert model.n_reads <= 10
    assert model.fit == pytest.approx(true_fit(x, model), abs=1e-6)
    assert model.fit > sw.cp(x, 4, init=factors, n_iter_max=50, tol=0).fit - 1e-4
    assert model.fit > sw.cp(x, 4, n_iter_max=5, tol=0).fit + 0.001


def test_a_hyperspectral_image():
    from tensorly.datasets import load_indian_pines

    x = np.asarray(load_indian_pines().tensor, float)[::2, ::2, ::2].copy()
    model = sketched(x, 4)
    assert model.n_reads <= 10
    assert model.fit > sw.cp(x, 4, tol=1e-8).fit - 0.001


def test_sparse_data_and_a_cluster(tmp_path, client):
    x, factors = sparse_planted((300, 200, 400), 3, 6)
    store = sw.save_tensor(x, tmp_path / "x", slab_mode=1)
    for engine in (None, sw.Engine(client)):
        model = sketched(store, 3, engine=engine)
        assert worst_match(model, (np.ones(3), factors)) > 0.999999
        assert model.n_reads == 8


@pytest.mark.parametrize("shape", [(30, 40), (2, 3, 30), (1, 20, 30), (3, 3, 3)])
def test_thin_tensors_and_ranks_beyond_the_data_s(shape):
    x = planted(shape, 2)
    assert true_fit(x, sketched(x, 4)) > 0.99999


def test_the_budget_holds_and_is_planned(tmp_path):
    store = sw.save_tensor(planted((200, 200, 300), 3), tmp_path / "x")
    assert sw.plan_cp(store, 3, init="sketch", engine=sw.Engine(memory="30MB")).peak_memory <= 30e6
    call = "sw.cp(sys.argv[1], 3, init='sketch', n_iter_max=1, tol=0, engine=sw.Engine(memory={}))"
    assert added_memory(call.format(None), call.format(30e6), tmp_path / "x") < 30e6


def test_missing_cells_are_refused():
    x = planted((5, 6, 7), 2)
    with pytest.raises(sw.InputError, match="needs every cell"):
        sketched(sparse.COO.from_numpy(x), 2, missing="unlisted")
    x[1, 2, 3] = np.nan
    with pytest.raises(sw.InputError, match="needs every cell"):
        sketched(x, 2)


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 7), (3, 4, 5, 2, 3)])
def test_small_fits_report_their_true_errors(shape):
    tensors = cores.unit_tensors(np.array([planted(shape, 2, 0.1, s) for s in range(4)]), 1)[0]
    fits = cores.fitted(tensors, random_starts(shape, 2, 4, np.random.default_rng(0)), 200)
    for n, x in enumerate(tensors):
        error = np.square(x - full(np.ones(2), [factor[n] for factor in fits.factors])).sum()
        assert fits.errors[n] == pytest.approx(error)
    assert np.median(fits.errors) < 0.011
