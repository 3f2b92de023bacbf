"""Three reads for two sweeps. The sizes at which that pays are lowered, for small tensors."""

import numpy as np
import pytest
from support import assert_same_model, full

import slabwise as sw
from slabwise.kernels.dense import stack_products
from slabwise.methods.cp.mttkrp import dense, sweeps
from slabwise.store import dense as dense_store

X = np.random.default_rng(0).random((13, 6, 7))
PLAIN = sw.Engine(slices_per_task=5)  # such tasks never hold all their slabs


@pytest.fixture(autouse=True)
def paired(monkeypatch):
    monkeypatch.setattr(sweeps, "_PAIRED_CELLS", 0)
    monkeypatch.setattr(sweeps, "_PAIRED_DEPTH", 2)
    monkeypatch.setattr(dense, "_SMALL_SLICE_CELLS", 0)
    monkeypatch.setattr(dense, "_THIN", 0)
    monkeypatch.setattr(dense_store, "CHUNK_BYTES", 1000)


def textbook(x, factors, order, n_sweeps):
    for mode in order * n_sweeps:
        others = [n for n in range(x.ndim) if n != mode]
        operands = [each for n in others for each in (factors[n], [n, x.ndim])]
        gram = np.prod([factors[n].T @ factors[n] for n in others], axis=0)
        sums = np.einsum(x, range(x.ndim), *operands, [mode, x.ndim])
        factors[mode] = np.linalg.solve(gram, sums.T).T
    return full(np.ones(3), factors)


@pytest.mark.parametrize("shape", [(13, 6, 7), (5, 9, 4, 8), (9, 4, 3, 20, 5)])
@pytest.mark.parametrize("inline_seconds", [0, 1])
def test_pairs_give_textbook_iterates_in_three_reads(shape, inline_seconds, tmp_path, monkeypatch):
    monkeypatch.setattr("slabwise.engine.planner._INLINE_SECONDS", inline_seconds)
    rng = np.random.default_rng(1)
    x, start = rng.random(shape), [rng.random((n, 3)) for n in shape]
    for mode in (0, 1, x.ndim - 1):
        tensor = sw.save_tensor(x, tmp_path / str(mode), slab_mode=mode)
        engine = sw.Engine(threads=2)
        model = sw.cp(tensor, 3, init=(np.ones(3), start), n_iter_max=6, tol=0, engine=engine)
        expected = textbook(x, start[:], model.mode_order, 6)
        np.testing.assert_allclose(full(*model), expected, atol=1e-9)
        assert model.fit == pytest.approx(1 - np.linalg.norm(x - expected) / np.linalg.norm(x))
        assert model.n_reads == 9


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize(
    "options",
    [
        {"n_starts": 3},
        {"accelerate": True},
        {"l2": 0.1},
        {"non_negative": True},
        {"constraints": {1: "orthogonal", 2: "simplex"}},
        {"init": None, "fixed_modes": [0]},
    ],
    ids=lambda options: [*options][-1],
)
def test_pairs_change_no_model(layout, options):
    if "init" in options:
        options = options | {"init": sw.cp(X, 3, n_iter_max=1, tol=0)}
    ours, plain = (
        sw.cp(layout(X), 3, n_iter_max=15, tol=0, engine=engine, **options)
        for engine in (None, PLAIN)
    )
    np.testing.assert_allclose(ours.history, plain.history, atol=1e-10)
    assert ours.n_reads <= plain.n_reads


def test_float32_goes_on_in_float64_where_it_must():
    x = np.einsum("ir,jr,kr->ijk", *(np.random.default_rng(n).normal(size=(n, 2)) for n in X.shape))
    model = sw.cp(x.astype(np.float32), 2, init="svd", accelerate=False, tol=1e-9)
    assert np.abs(full(*model) - x).max() < 1e-4


@pytest.mark.parametrize("stop", [3, 4])
@pytest.mark.parametrize("n_starts", [1, 2])
def test_a_fit_resumed_inside_a_pair_gives_an_unbroken_run_s_bits(stop, n_starts, tmp_path):
    tensor, options = sw.save_tensor(X, tmp_path / "x"), {"tol": 0, "n_starts": n_starts}
    sw.cp(tensor, 3, n_iter_max=stop, checkpoint=tmp_path / "c", **options)
    resumed = sw.cp(tensor, 3, n_iter_max=8, checkpoint=tmp_path / "c", **options)
    unbroken = sw.cp(tensor, 3, n_iter_max=8, **options)
    assert_same_model(resumed, unbroken, 0)
    assert resumed.n_reads == unbroken.n_reads == 12


def test_a_fit_resumed_inside_a_pair_may_go_on_without_pairs(tmp_path):
    sw.cp(X, 3, n_iter_max=3, tol=0, checkpoint=tmp_path / "c")
    resumed = sw.cp(X, 3, n_iter_max=6, tol=0, checkpoint=tmp_path / "c", engine=PLAIN)
    assert_same_model(resumed, sw.cp(X, 3, n_iter_max=6, tol=0), 1e-9)


@pytest.mark.parametrize("heights", [(1,), (17,), (3, 1, 30, 7)])
@pytest.mark.parametrize("length", [1, 13, 9001])
def test_runs_that_lie_anywhere_are_multiplied_as_one_matrix(heights, length):
    rng = np.random.default_rng(0)
    runs = [rng.random((height, length)) for height in heights][::-1]
    weights, out = rng.random((sum(heights), 4)), np.full((length, 4), np.nan)
    stack_products(runs, weights, out)
    stack_products(runs, weights, out, add=True)
    np.testing.assert_allclose(out, 2 * np.vstack(runs).T @ weights)
