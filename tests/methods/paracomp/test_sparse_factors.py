import numpy as np
import pytest
from support import full, planted, sparse_planted, true_fit, with_noise

import slabwise as sw
from slabwise.methods.compress.replicas import Projection
from slabwise.methods.paracomp.recovery import recover

pytestmark = pytest.mark.filterwarnings("error::slabwise.ConvergenceWarning")


def supports(factors):
    columns = range(factors[0].shape[1])
    return sorted([np.flatnonzero(factor[:, r]).tolist() for factor in factors] for r in columns)


@pytest.mark.parametrize("seed", range(3))
def test_supports_are_recovered_exactly(seed):
    x, factors = sparse_planted((2000, 2000, 2000), 4, 8, seed)
    model = sw.sparse_factor_cp(x, 4, nonzeros=8, random_state=seed)
    assert supports(model.factors) == supports(factors)
    assert (model.n_reads, model.converged) == (2, True)
    np.testing.assert_allclose(model.predict(x.coords.T), x.data, atol=1e-6)


def test_noise_and_a_loose_bound_add_no_entries():
    factors = [np.sign(factor) for factor in sparse_planted((90, 100, 8), 3, 3)[1]]
    x = with_noise(full(np.ones(3), factors), 0.05)
    model = sw.sparse_factor_cp(x.astype(np.float32), 3, nonzeros=5)
    assert supports(model.factors) == supports(factors)
    assert model.fit == pytest.approx(true_fit(x, model), abs=1e-6)


def test_order_four_with_a_dense_mode_on_a_cluster(tmp_path, client):
    factors = sparse_planted((40, 50, 6, 45), 2, 2)[1]
    factors[2] = np.random.default_rng(0).standard_normal((6, 2))
    store = sw.save_tensor(full(np.ones(2), factors), tmp_path / "x", slab_mode=1)
    model = sw.sparse_factor_cp(store, 2, nonzeros=(2, 2, 6, 2), engine=sw.Engine(client))
    assert supports(model.factors) == supports(factors)
    assert model.fit > 0.99999


def test_entries_of_equal_size_are_recovered_from_few_rows():
    rng = np.random.default_rng(0)
    for _ in range(8):
        projection, column = Projection(300, 48, 0, 1, rng), np.zeros(300)
        column[rng.choice(300, 7, replace=False)] = rng.choice([-1, 1], 7)
        target = projection.matrix(0, slice(None)).T @ column
        found, succeeded = recover(projection, target / np.linalg.norm(target), 7, 0)
        assert succeeded
        np.testing.assert_allclose(found * np.linalg.norm(target), column, atol=1e-9)


@pytest.mark.parametrize(
    "x", [sparse_planted((60, 60, 60), 2, 6)[0].todense(), planted((60, 60, 60), 2)]
)
def test_a_failed_recovery_is_reported(x):
    with pytest.warns(sw.ConvergenceWarning, match='Recovery failed.*in mode "mode_0"'):
        model = sw.sparse_factor_cp(x, 2, nonzeros=3)
    assert not model.converged
    assert model.fit == pytest.approx(true_fit(x, model))
    assert max(np.count_nonzero(factor, axis=0).max() for factor in model.factors) <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nonzeros": 0}, "nonzeros"),
        ({"nonzeros": (2, 2)}, "3 modes"),
        ({"nonzeros": 4, "compressed_shape": 7}, "fewer than 8 rows"),
        ({"nonzeros": 1, "compressed_shape": 2}, "too small to identify"),
        ({"nonzeros": 4, "engine": sw.Engine(memory="100kB")}, "memory budget"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.sparse_factor_cp(np.ones((30, 30, 30)), 3, **options)
