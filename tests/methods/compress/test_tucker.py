import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from support import added_memory, einsum_compress, full, planted, with_zeros

import slabwise as sw
from slabwise.kernels.segments import lane_width
from slabwise.methods.compress import dense_blocks, sparse_trees
from slabwise.methods.compress.subspaces import range_slabs
from slabwise.store.sources import DenseSlab, SparseSlab


def unfolding(x, mode):
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def fit_in(x, factors):
    projected = einsum_compress(x, [factor @ factor.T for factor in factors])
    return 1 - np.linalg.norm(x - projected) / np.linalg.norm(x)


def hosvd_fit(x, ranks):
    vectors = [np.linalg.svd(unfolding(x, n), full_matrices=False)[0] for n in range(x.ndim)]
    return fit_in(x, [u[:, :rank] for u, rank in zip(vectors, ranks, strict=True)])


def decaying(shape, noise):
    """Components that fall off slowly, which is hard for a sketch."""
    rng = np.random.default_rng(1)
    x = full(np.arange(1, 41) ** -0.5, [rng.standard_normal((n, 40)) for n in shape])
    return np.ascontiguousarray(x + noise * x.std() * rng.standard_normal(shape))


def assert_is_sound(model, x):
    for factor in model.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-12)
        assert (factor.max(axis=0) >= -factor.min(axis=0)).all()
    expected = einsum_compress(x, [factor.T for factor in model.factors])
    np.testing.assert_allclose(model.core, expected, atol=1e-10 * np.abs(expected).max())
    assert model.fit == pytest.approx(fit_in(x, model.factors), abs=1e-7)


def sparse_slab(x):
    coords = np.argwhere(x)
    offsets = np.searchsorted(coords[:, 0], np.arange(len(x) + 1))
    return SparseSlab(slice(0, len(x)), offsets, coords[:, 1:].astype(np.uint32), x[x != 0])


@pytest.mark.parametrize("form", ["dense", "sparse"])
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 9)), min_size=2, max_size=4),
    st.sampled_from([0.1, 1.0]),
    st.sampled_from([9, 1 << 17]),
)
def test_ranges_equal_their_formula(form, sides, density, piece):
    (shape, widths), rng = zip(*sides, strict=True), np.random.default_rng(0)
    x, guide = with_zeros(shape, density), rng.standard_normal(widths)
    bases = [rng.standard_normal(side) for side in sides]
    slab = DenseSlab(tuple(slice(0, n) for n in shape), x) if form == "dense" else sparse_slab(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_trees, "TREE_ENTRIES", 5 * piece)
        patch.setattr(sparse_trees, "_BATCH_CELLS", piece)
        patch.setattr(dense_blocks, "block_cells", lambda _: 5 * piece)
        core, *ranges = range_slabs(iter([slab]), bases, guide, None).arrays
    np.testing.assert_allclose(core, einsum_compress(x, [b.T for b in bases]), atol=1e-10)
    for mode, found in enumerate(ranges):
        matrices = [np.eye(len(b)) if n == mode else b.T for n, b in enumerate(bases)]
        expected = unfolding(einsum_compress(x, matrices), mode) @ unfolding(guide, mode).T
        assert found.shape[1] == lane_width(widths[mode])
        np.testing.assert_allclose(found[:, : widths[mode]], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("x", "ranks"),
    [
        (decaying((50, 60, 70), 0.1), (6, 7, 8)),
        (decaying((50, 4, 70), 0.5).astype(np.float32), (20, 3, 15)),
        ((10 * decaying((24, 20, 22, 21), 0.5)).astype(np.int16), (3, 4, 3, 2)),
        (decaying((200, 150), 0.5), (8, 8)),
        (planted((60, 50, 70), 4, noise=1.0), (4, 4, 4)),
        (decaying((1, 40, 50), 0.1), (1, 9, 3)),
    ],
    ids=["slow", "uneven", "four", "matrix", "noisy", "thin"],
)
def test_six_reads_come_close_to_hosvd(x, ranks):
    model = sw.tucker(x, ranks)
    assert (model.ranks, model.shape) == (ranks, x.shape)
    assert model.n_reads == len(model.history) <= 6
    assert model.fit > hosvd_fit(x.astype(float), ranks) - 0.002
    assert_is_sound(model, x.astype(float))


@pytest.mark.parametrize("slab_mode", [0, 1, 2])
def test_a_sparse_store_comes_close_to_hosvd(tmp_path, slab_mode):
    rng, x = np.random.default_rng(0), np.zeros((70, 60, 50))
    np.add.at(x, tuple((n * rng.random(3000) ** 3).astype(int) for n in x.shape), 1)
    store = sw.save_tensor(sparse.COO.from_numpy(x), tmp_path / "x", slab_mode=slab_mode)
    model = sw.tucker(store, (4, 5, 6), engine=sw.Engine(threads=2, slices_per_task=20))
    assert model.fit > hosvd_fit(x, (4, 5, 6)) - 0.002
    assert_is_sound(model, x)


def test_real_sparse_data_comes_close_to_hosvd(real_data):
    from scipy.sparse import coo_array
    from scipy.sparse.linalg import svds

    *coords, values = np.loadtxt(real_data / "tensors/med.tns").T
    coords, rows = np.array(coords, int) - 1, []
    for mode, indices in enumerate(coords):
        fibres = np.unique(np.delete(coords, mode, 0), axis=1, return_inverse=True)[1]
        matrix = coo_array((values, (indices, fibres.ravel()))).tocsr()
        rows.append(svds(matrix, 5, tol=1e-4, random_state=0)[0][indices])
    energy = np.square(np.einsum("e,ea,eb,ec->abc", values, *rows)).sum() / (values @ values)
    assert sw.tucker(real_data / "tensors/med.tns", 5).fit > 1 - np.sqrt(1 - energy) - 0.002


def test_sweeps_rise_to_hooi_s_fit():
    from tensorly.decomposition import tucker

    x = planted((40, 45, 50), 4, noise=2.0)
    model = sw.tucker(x, 4, n_iter_max=20)
    assert 6 < model.n_reads < 26
    assert np.diff(model.history[5:]).min() > -1e-12
    assert model.fit == pytest.approx(fit_in(x, tucker(x, [4, 4, 4], tol=1e-10)[1]), abs=1e-6)
    assert_is_sound(model, x)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_exact_data_stops_early_at_any_scale(scale):
    x = planted((30, 31, 32), 3)
    model = sw.tucker(scale * x, 3, tol=1e-6)
    assert model.n_reads == 3
    np.testing.assert_allclose(einsum_compress(model.core / scale, model.factors), x, atol=1e-10)
    assert sw.tucker(scale * x[:5, :6, :7], 3).n_reads == 1


def test_a_cluster_gives_the_model_of_threads(tmp_path, client):
    x = decaying((30, 25, 20), 0.1)
    for n, form in enumerate((x, sparse.COO.from_numpy(x))):
        store = sw.save_tensor(form, tmp_path / str(n))
        ours, theirs = (
            sw.tucker(store, 3, n_iter_max=1, engine=sw.Engine(c)) for c in (None, client)
        )
        np.testing.assert_allclose(ours.core, theirs.core, atol=1e-6)
        assert ours.n_reads == theirs.n_reads


def test_the_budget_holds_with_cut_slices(tmp_path):
    np.save(tmp_path / "x.npy", planted((3, 1500, 1500), 3))
    call = "assert sw.tucker({}, 3, engine=sw.Engine(memory={})).fit > 0.99999"
    warm_up = call.format("np.ones((3, 1500, 1500))", None)
    assert added_memory(warm_up, call.format("sys.argv[1]", 16e6), tmp_path / "x.npy") < 16e6


def test_a_model_is_saved_with_its_labels(tmp_path):
    x, names = planted((3, 7, 8), 2, noise=0.1), ("<b>", "j", "k")
    store = sw.save_tensor(x, tmp_path / "x", mode_names=names, labels={0: list("abc")})
    model = sw.tucker(store, (2, 3, 4))
    model.save(tmp_path / "m")
    loaded = sw.load_model(tmp_path / "m")
    np.testing.assert_array_equal(loaded.core, model.core)
    assert loaded.to_frame("<b>").equals(model.to_frame(0))
    assert list(loaded.to_frame(0).index) == list("abc")
    assert (repr(loaded), loaded.history) == (repr(model), model.history)
    assert "<b>" not in loaded._repr_html_()


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (1, {"ranks": (2, 2)}, "2 numbers, but the tensor has 3 modes"),
        (1, {"ranks": (2, 9, 2)}, r"mode 1 is 9.*\(2, 4, 2\)"),
        (1, {"ranks": (2, 0.5, 2)}, r"ranks\[1\]"),
        (1, {"ranks": 2, "n_iter_max": -1}, "0 or more"),
        (1, {"ranks": 2, "engine": sw.Engine(memory=1000)}, "memory budget"),
        (0, {"ranks": 2}, "all zeros"),
        (np.nan, {"error": 0.1}, r"\(1, 2, 3\) is NaN"),
        (1, {}, "either ranks or error"),
        (1, {"ranks": 2, "error": 0.1}, "not both"),
        (1, {"error": 5}, "For 1%, give 0.01"),
        (1, {"error": 1e-9}, "precision of float64"),
        (1, {"error": 0.1, "non_negative": True}, "Give ranks"),
        (1, {"ranks": 2, "missing": "unlisted"}, "for sparse tensors"),
        (np.inf, {"ranks": 2}, r"\(1, 2, 3\)"),
    ],
)
def test_bad_input_is_refused(cell, options, message):
    x = np.zeros((3, 4, 5), order="F")
    x[1, 2, 3] = cell
    with pytest.raises(sw.InputError, match=message):
        sw.tucker(x, **options)
