import copy
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import pyttb
import scipy.io
import scipy.sparse
import sparse
import tensorly
import zarr
from support import assert_same_model, full, planted, with_zeros

import slabwise as sw

TEN = {"n_iter_max": 10, "tol": 0}
INITS = ["random", "svd"]
kinds = pytest.mark.parametrize("kind", [np.asarray, sparse.COO])


def outer(*vectors):
    return full(np.ones(1), [np.array(v, float)[:, None] for v in vectors])


def assert_equals_pyttb(tensor, x, engine=None):
    rng = np.random.default_rng(1)
    start = pyttb.ktensor([rng.random((n, 3)) for n in x.shape])
    ours = sw.cp(tensor, 3, init=start, engine=engine, **TEN)
    options = {"maxiters": 10, "stoptol": 0, "dimorder": list(ours.mode_order), "printitn": 0}
    theirs, _, output = pyttb.cp_als(pyttb.tensor(x), 3, init=start, **options)
    np.testing.assert_allclose(ours.weights, theirs.weights, rtol=1e-8)
    for a, b in zip(ours.factors, theirs.factor_matrices, strict=True):
        np.testing.assert_allclose(a, b * np.sign((a * b).sum(axis=0)), rtol=0, atol=1e-8)
    np.testing.assert_allclose(full(*ours), theirs.full().data, atol=1e-8)
    assert ours.fit == pytest.approx(output["fit"], abs=1e-10)
    return ours


@kinds
@pytest.mark.parametrize("shape", [(7, 9), (6, 7, 8), (4, 3, 90), (5, 6, 4, 7), (4, 5, 3, 6, 4)])
def test_iterates_equal_pyttb_with_any_slab_mode(kind, shape, tmp_path):
    x = with_zeros(shape)
    for mode in range(x.ndim):
        tensor = sw.save_tensor(kind(x), tmp_path / str(mode), slab_mode=mode)
        model = assert_equals_pyttb(tensor, x, sw.Engine(slices_per_task=2) if mode % 2 else None)
        assert model.mode_order == (mode, *(other for other in range(x.ndim) if other != mode))


@pytest.mark.parametrize("shape", [(40, 3, 7000), (40, 7000, 3), (40, 2, 2, 5000)])
@pytest.mark.parametrize("slices_per_task", [None, 31])
def test_thin_slices_take_one_read_a_sweep(shape, slices_per_task):
    x, engine = with_zeros(shape), sw.Engine(slices_per_task=slices_per_task)
    assert_equals_pyttb(x, x, engine)
    assert sw.plan_cp(x, 3, engine=engine).n_reads == 1


@pytest.mark.parametrize(
    "layout", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 2, 0, 3), (0, 2, 3, 1), (3, 1, 0, 2)]
)
def test_an_array_is_cut_along_its_slowest_mode(layout):
    x = with_zeros((5, 6, 4, 7))
    laid_out = np.ascontiguousarray(x.transpose(layout)).transpose(np.argsort(layout))
    assert assert_equals_pyttb(laid_out, x).mode_order[0] == layout[0]


def test_other_inputs_give_pyttb_s_iterates_and_leave_no_scratch(tmp_path):
    x = with_zeros((6, 7, 8))
    x[:, :, :4] = 0
    foreign = zarr.create_array(tmp_path / "z", data=x, chunks=(4, 3, 4))  # zero chunks are absent
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    engine = sw.Engine(scratch=tmp_path / "scratch")
    for tensor in (foreign, tmp_path / "z", tmp_path / "x.npy", da.from_array(x, 3)):
        assert_equals_pyttb(tensor, x, engine)
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture(scope="module")
def amino(real_data):
    return scipy.io.loadmat(real_data / "tensors/aminoacids.mat")["X"]["data"][0, 0]


@pytest.mark.parametrize(("rank", "fit"), [(1, 0.4032588), (2, 0.6363174), (3, 0.9749515)])
def test_amino_acids_reach_the_reference_fits(amino, rank, fit):
    assert sw.cp(amino, rank, tol=1e-10, n_iter_max=1000).fit == pytest.approx(fit, abs=1e-7)


@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_amino_acids_reach_the_published_fit_by_default(amino, init, dtype, tmp_path):
    assert sw.cp(sw.save_tensor(amino, tmp_path / "x", dtype=dtype), 3, init=init).fit >= 0.974946


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("med.tns", [8.85153, 7.14973, 8.40176, 8.82476, 8.61171]),
        ("med4.tns", [2.70595, 2.67350]),
    ],
)
def test_sparse_files_reach_the_reference_fits(real_data, name, fits, tmp_path):
    tensor = sw.ingest(real_data / "tensors" / name, tmp_path / "x")
    for seed, fit in enumerate(fits):
        model = sw.cp(tensor, 10, n_iter_max=50, tol=0, random_state=seed)
        assert model.fit * 1e4 == pytest.approx(fit, abs=1e-5)


@kinds
@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize(
    ("x", "rank"),
    [
        (np.ones((4, 4, 4)), 2),
        (outer([1, 2], [1, 3], [2, 5]), 3),
        (with_zeros((2, 3, 2), 1), 7),
        (np.full((1, 1), 5.0), 2),
    ],
)
def test_a_rank_beyond_the_data_s_gives_an_exact_finite_model(x, rank, init, kind):
    model = sw.cp(kind(x), rank, init=init)
    assert model.fit > 0.999999
    np.testing.assert_allclose(full(*model), x, atol=1e-5)
    np.testing.assert_allclose([np.linalg.norm(f, axis=0) for f in model.factors], 1)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">u2"),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.float16),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.ma.masked_array(x, False),
    ],
)
def test_other_types_and_strides_give_the_float64_fit(form):
    x = np.random.default_rng(0).integers(256, size=(9, 10, 11)).astype(float)
    assert_same_model(sw.cp(form(x), 3, **TEN), sw.cp(x, 3, **TEN))


@kinds
@pytest.mark.parametrize("options", [{}, {"tol": 0, "n_iter_max": 30}])
def test_float32_ends_with_a_float64_fit(kind, options):
    x = planted((20, 21, 22), 3).astype(np.float32)
    model = sw.cp(kind(x), 3, init="svd", **options)
    assert model.converged == (not options)
    assert model.fit == model.history[-1] > 0.9999
    assert model.fit == pytest.approx(
        1 - np.linalg.norm(x - full(*model)) / np.linalg.norm(x), abs=5e-8
    )


@kinds
@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize(
    ("dtype", "scale"), [(float, 1e200), (float, 1e-200), (np.float32, 1e36), (np.float32, 1e-30)]
)
def test_the_data_s_scale_changes_only_the_weights(kind, init, dtype, scale):
    x = planted((6, 7, 8), 3, noise=0.2)
    plain, scaled = (sw.cp(kind(y), 3, init=init, **TEN) for y in (x, (x * scale).astype(dtype)))
    tolerance = 1e-9 if dtype is float else 1e-4
    assert scaled.fit == pytest.approx(plain.fit, abs=tolerance)
    np.testing.assert_allclose(scaled.weights / scale, plain.weights, rtol=tolerance)


@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize("shape", [(2, 300, 300), (300, 300, 2), (300, 1, 300)])
def test_thin_tensors_take_little_memory(shape, init):
    x = np.abs(planted(shape, 1))
    sw.cp(x, 2, init=init, n_iter_max=1, tol=0)
    tracemalloc.start()
    fit = sw.cp(x, 2, init=init).fit
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit > 0.9999
    assert peak < 5e6


@pytest.mark.parametrize("init", INITS)
def test_huge_shapes_with_few_entries(init):
    one = sparse.COO([[5], [6], [7]], [4.0], (100_000,) * 3)
    assert sw.cp(one, 1, init=init).weights == pytest.approx([4])
    cells = np.array([[0, 1, 2, 3], [99_999] * 4])
    two = pyttb.sptensor(cells, np.array([[4.0], [3.0]]), (100_000,) * 4)
    assert sw.cp(two, 2, init=init).predict(cells) == pytest.approx([4, 3], abs=1e-6)


@kinds
def test_empty_slices_give_zero_rows(kind):
    x = with_zeros((6, 7, 8))
    x[2], x[:, 0], x[:, :, -1] = 0, 0, 0
    a, b, c = sw.cp(kind(x), 3, **TEN).factors
    assert not np.any([a[2], b[0], c[-1]])


@kinds
def test_the_svd_start_finds_a_diagonal(kind):
    x = full(np.array([3.0, 2, 1, 0]), [np.eye(4)] * 3)
    errors = [1 - sw.cp(kind(x), rank, init="svd").fit for rank in (1, 2, 3, 4)]
    assert errors == pytest.approx([(5 / 14) ** 0.5, (1 / 14) ** 0.5, 0, 0], abs=1e-6)


@kinds
@pytest.mark.parametrize("shape", [(6, 7, 8, 5), (140, 150, 130)])
def test_the_svd_start_is_the_unfoldings_singular_vectors(kind, shape):
    x = planted(shape, 3, noise=0.3)
    unfoldings = (np.moveaxis(x, mode, 0).reshape(n, -1) for mode, n in enumerate(shape))
    vectors = [np.linalg.eigh(u @ u.T)[1][:, :-4:-1] for u in unfoldings]
    ours, exact = (sw.cp(kind(x), 3, init=init, n_iter_max=1, tol=0) for init in ("svd", vectors))
    assert_same_model(ours, exact, 1e-6)


@pytest.mark.parametrize("init", INITS)
def test_one_seed_gives_the_same_bits_in_the_stated_form(init):
    x, engine = with_zeros((9, 150, 8)), sw.Engine(threads=2, slices_per_task=2)
    model, again = (sw.cp(x, 4, init=init, random_state=3, engine=engine, **TEN) for _ in range(2))
    assert_same_model(model, again, 0)
    assert (np.diff(model.weights) <= 0).all()
    assert all((f.max(axis=0) >= -f.min(axis=0)).all() for f in model.factors[:-1])
    assert model.fit == pytest.approx(1 - np.linalg.norm(x - full(*model)) / np.linalg.norm(x))
    assert (np.diff(model.history) >= 0).all()


def test_a_start_from_any_kind_of_model_goes_on_and_is_unchanged():
    x = with_zeros((6, 7, 8))
    earlier = sw.cp(x, 3, n_iter_max=4, tol=0)
    before = copy.deepcopy(earlier)
    for init in (
        earlier,
        tuple(earlier),
        earlier.factors,
        earlier.to_tensorly(),
        earlier.to_pyttb(),
    ):
        assert_same_model(sw.cp(x, 3, init=init, n_iter_max=6, tol=0), sw.cp(x, 3, **TEN))
    assert_same_model(earlier, before, 0)
    np.testing.assert_allclose(tensorly.cp_to_tensor(earlier.to_tensorly()), full(*earlier))


def test_tol_and_the_callback_stop_the_fit():
    x, seen = planted((8, 9, 10), 3, noise=0.3), []
    model = sw.cp(x, 3, tol=1e-4, callback=seen.append)
    assert model.converged
    assert model.history[-1] - model.history[-2] < 1e-4
    assert [m.fit for m in seen] == model.history
    stopped = sw.cp(x, 3, init="random", callback=lambda m: m.n_iter == 2)
    assert (stopped.n_iter, stopped.converged) == (2, False)
    with pytest.warns(sw.ConvergenceWarning, match="2 sweeps"):
        sw.cp(x, 3, init="random", n_iter_max=2)


def test_a_fit_that_starts_far_under_tol_does_not_stop_there():
    rng = np.random.default_rng(0)
    x = sparse.COO(rng.integers(20_000, size=(3, 20_000)), np.ones(20_000), (20_000,) * 3)
    assert sw.cp(x, 1, tol=1e-6).fit > 0.9 / (2 * x.nnz)


def with_cell(value):
    x = np.ones((3, 4, 5), order="F")
    x[2, 1, 3] = value
    return x


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((3, 3)), {}, "all zeros"),
        (scipy.sparse.csr_array((3, 3)), {}, "all zeros"),
        (np.ones((3, 0, 2)), {}, "Mode 1 is empty"),
        (with_cell(np.inf), {}, r"Cell \(2, 1, 3\) is infinite"),
        (np.full((2, 2), np.nan), {}, "Every cell is missing"),
        (np.ones((2, 2), complex), {}, "complex"),
        (np.ones((2, 2)), {"rank": 0}, "rank must be"),
        (np.ones((2, 2)), {"rank": 1.5}, "rank must be"),
        (np.ones((2, 2)), {"rank": 10**6}, "memory budget"),
        (np.ones((2, 2)), {"tol": -1}, "tol must be"),
        (np.ones((2, 2)), {"n_iter_max": 0}, "n_iter_max must be"),
        (np.ones((2, 2)), {"random_state": "x"}, "random_state must be"),
        (np.ones((2, 2)), {"init": "best"}, "unknown"),
        (
            np.ones((2, 2)),
            {"init": [np.ones((2, 2)), np.ones((3, 2))]},
            r"matrix 1 has the shape \(3, 2\)",
        ),
        (np.ones((2, 2)), {"init": [np.ones((2, 2)), np.zeros((2, 2))]}, "all zeros"),
        (np.ones((2, 2)), {"callback": 3}, "callback must be"),
        (np.ones((2, 2)), {"engine": "threads"}, "engine must be"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.cp(x, **{"rank": 2} | options)
