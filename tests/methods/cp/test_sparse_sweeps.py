"""Sparse sweeps that join short modes, skip long fibres or go by tiles, at lowered sizes."""

import numpy as np
import pytest
from sparse import COO
from support import assert_same_model, einsum_mttkrp, full, with_zeros

import slabwise as sw
from slabwise.kernels import sparse as kernels
from slabwise.kernels import tiles
from slabwise.methods.cp.mttkrp import sparse


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_ENTRIES", 100)
    monkeypatch.setattr(sparse, "_LEAST_ENTRIES", 0)
    monkeypatch.setattr(sparse, "_ENTRIES_A_ROW", 1)
    monkeypatch.setattr(sparse, "_MOST_JOINED", 24)


def uneven(shape):
    """Its fibres along the last mode have every length, and more are long than are kept."""
    rng = np.random.default_rng(0)
    return rng.random(shape) * (rng.random(shape) < rng.random((*shape[:-1], 1)))


@pytest.mark.parametrize(
    ("shape", "n_reads"), [((6, 9, 40), 2), ((5, 4, 3, 40), 2), ((5, 30, 4, 6), 2), ((30, 4, 6), 1)]
)
def test_iterates_are_those_of_textbook_als(shape, n_reads, lowered, tmp_path):
    x, rng = uneven(shape), np.random.default_rng(1)
    factors = [rng.random((n, 3)) for n in shape]
    tensor = sw.save_tensor(COO(x), tmp_path / "x", slab_mode=0)
    engine = sw.Engine(threads=2, slices_per_task=3)
    model = sw.cp(tensor, 3, init=(np.ones(3), factors), n_iter_max=3, tol=0, engine=engine)
    for mode in list(range(x.ndim)) * 3:
        gram = np.prod([f.T @ f for n, f in enumerate(factors) if n != mode], axis=0)
        factors[mode] = np.linalg.solve(gram, einsum_mttkrp(x, factors, mode).T).T
    np.testing.assert_allclose(full(*model), full(np.ones(3), factors), atol=1e-9)
    assert model.n_reads == 3 * n_reads


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [("float64", {"missing": "unlisted"}, 1e-7), ("float32", {}, 1e-4)],
)
def test_gaps_and_float32_give_the_same_model(dtype, options, tolerance, request, tmp_path):
    x = COO(with_zeros((5, 4, 3, 40)).astype(dtype))
    tensor = sw.save_tensor(x, tmp_path / "x", slab_mode=0)
    plain = sw.cp(tensor, 2, n_iter_max=3, tol=0, **options)
    request.getfixturevalue("lowered")
    joined = sw.cp(tensor, 2, n_iter_max=3, tol=0, **options)
    assert joined.n_reads < plain.n_reads
    assert_same_model(joined, plain, tolerance)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [("float64", {}, 1e-10), ("float64", {"non_negative": True}, 1e-10), ("float32", {}, 1e-4)],
)
def test_tiles_give_the_same_model_from_one_copy(dtype, options, tolerance, tmp_path, monkeypatch):
    x = with_zeros((7, 50, 20)).astype(dtype)
    x[2] = 0
    monkeypatch.setattr("slabwise.store.sparse.CHUNK_ENTRIES", 500)
    monkeypatch.setattr("slabwise.engine.planner._INLINE_SECONDS", 0)
    tensor = sw.save_tensor(COO(x), tmp_path / "x", slab_mode=0)
    options = options | {"n_iter_max": 3, "tol": 0, "engine": sw.Engine(threads=2)}
    plain, copied = sw.cp(tensor, 2, **options), []
    monkeypatch.setattr(sparse, "_LEAST_ENTRIES", 0)
    monkeypatch.setattr(sparse, "_MOST_JOINED", 0)
    monkeypatch.setattr(sparse, "_NEAR_BYTES", 8 * 4 * 8)
    monkeypatch.setattr(tiles, "_BAND_BITS", 4)
    monkeypatch.setattr(tiles, "_TILE_BITS", 2)
    monkeypatch.setattr(sparse, "tiled", lambda *args: copied.append(1) or tiles.tiled(*args))
    model = sw.cp(tensor, 2, **options)
    assert (len(copied), model.n_reads) == (2, plain.n_reads)
    assert_same_model(model, plain, tolerance)


def test_tiles_hold_every_entry_in_order_of_bands(monkeypatch):
    monkeypatch.setattr(tiles, "_BAND_BITS", 4)
    monkeypatch.setattr(tiles, "_TILE_BITS", 0)
    monkeypatch.setattr(tiles, "_MOST_TILES", 12)
    x = with_zeros((3, 20, 50))
    runs = [(np.array([0, (s != 0).sum()]), np.argwhere(s).astype("u4", "C"), s[s != 0]) for s in x]
    coords, values = tiles.tiled(runs, x.shape[1:])
    np.testing.assert_array_equal(COO(coords.T, values, x.shape).todense(), x)
    assert (np.diff((coords[:, 2] // 16 * 3 + coords[:, 1] // 8).astype(int)) >= 0).all()
