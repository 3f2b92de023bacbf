import re
import tracemalloc

import dask.array
import numpy as np
import pytest
import scipy.sparse
import sparse
import zarr
from support import added_memory, with_zeros

import slabwise as sw

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 5, 6))


def close(result, expected, tolerance=1e-10):
    result = result.todense() if isinstance(result, sparse.COO) else np.asarray(result)
    np.testing.assert_allclose(result, expected, atol=tolerance)


def test_a_sparse_tensor_by_two_vectors():
    x = sparse.COO([[0, 1], [1, 0], [2, 2]], [3, 4], (2, 2, 5))
    assert sw.ttv(x, [[1, 2], [5, 6]], [0, 1]).todense().tolist() == [0, 0, 58, 0, 0]


@pytest.mark.parametrize("shape", [(67, 131, 131), (3, 400_003), (400_003, 3), (1_200_001,)])
@pytest.mark.parametrize("threads", [None, 3])
def test_arrays_large_enough_for_threads(shape, threads):
    x, engine = RNG.standard_normal(shape), sw.Engine(threads=threads)
    for mode, length in enumerate(shape):
        m = RNG.standard_normal((2, length))
        expected = np.tensordot(m, x, (1, mode))
        close(sw.ttv(x, m[0], mode, engine=engine), expected[0], 1e-9)
        close(sw.ttm(x, m, mode, engine=engine), np.moveaxis(expected, 0, mode), 1e-9)
    y = np.asfortranarray(x[::-1])
    close(sw.axpy(2, x, y, engine=engine), 2 * x + y)
    assert sw.inner(x, y, engine=engine) == pytest.approx((x * y).sum())


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_ttv_copies_nothing_in_any_layout(axes):
    x = RNG.standard_normal((67, 131, 131)).transpose(axes)
    for mode, length in enumerate(x.shape):
        sw.ttv(x, np.ones(length), mode)
        tracemalloc.start()
        result = sw.ttv(x, np.ones(length), mode)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 10
        close(result, x.sum(mode))


def test_other_libraries_arrays_and_files(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    chunked = zarr.create_array(tmp_path / "z", data=X, chunks=(3, 2, 4))
    for held in (tmp_path / "x.npy", chunked, dask.array.from_array(X, 2), X.tolist()):
        close(sw.ttv(held, np.ones(5), 1), X.sum(1))
        close(sw.axpy(1, X, held), 2 * X)
        assert sw.inner(held, held) == pytest.approx(sw.norm(held) ** 2) == (X * X).sum()
    close(sw.ttm(X, scipy.sparse.eye(5).tocsr(), 1), X)
    assert sw.inner(dask.array.ones(7), sparse.COO(np.arange(7))) == 21


def test_a_number_is_a_tensor_of_order_0(tmp_path):
    close(sw.outer(2, sw.save_tensor(X, tmp_path / "x")), 2 * X)
    assert (sw.outer(2, 3), sw.axpy(2, 3, 4), sw.inner(2, 3), sw.norm(-2)) == (6, 10, 6, 2)


@pytest.mark.parametrize("memory", [None, "9MB"])
def test_out_may_overlap_an_operand(memory):
    engine, x = sw.Engine(memory=memory), RNG.standard_normal((700, 700))
    m, v = RNG.standard_normal((700, 700)), RNG.standard_normal(700)
    cases = [
        (lambda y: sw.scale(y, 2, out=y, engine=engine), 2 * x),
        (lambda y: sw.scale(y.T, 2, out=y, engine=engine), 2 * x.T),
        (lambda y: sw.axpy(2, y, m, out=y, engine=engine), 2 * x + m),
        (lambda y: sw.axpy(2, m, y[::-1], out=y, engine=engine), 2 * m + x[::-1]),
        (lambda y: sw.axpy(2, np.ma.array(y), m, out=y, engine=engine), 2 * x + m),
        (lambda y: sw.ttm(y, m, 0, beta=1, out=y, engine=engine), m @ x + x),
        (lambda y: sw.ttv(y, v, 1, out=y[0], engine=engine), x @ v),
    ]
    for call, expected in cases:
        close(call(x.copy()), expected)


def test_a_mapped_array_may_be_out(tmp_path):
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", float, (4, 6))
    out[...] = 1
    assert sw.ttv(X, np.ones(5), 1, beta=2, out=out) is out
    close(np.load(tmp_path / "y.npy"), X.sum(1) + 2)


def test_a_store_may_replace_itself(tmp_path):
    old = sw.save_tensor(X, tmp_path / "x")
    with pytest.raises(sw.InputError, match="overwrite=True"):
        sw.scale(old, 2, out=old)
    close(sw.scale(old, 2, out=old, overwrite=True), 2 * X)
    with pytest.raises(sw.StoreError, match="replaced"):
        sw.norm(old)


def test_a_stored_result_keeps_names_and_labels(tmp_path):
    labels = {"site": list("abcd"), "day": range(10, 16)}
    x = sw.save_tensor(X, tmp_path / "x", mode_names=["site", "kind", "day"], labels=labels)
    summed = sw.ttv(x, np.ones(5), "kind", out=tmp_path / "a")
    assert (summed.mode_names, summed.labels[0].tolist()) == (("site", "day"), list("abcd"))
    mixed = sw.ttm(x, np.ones((2, 4)), "site", out=tmp_path / "b")
    assert (mixed.mode_names, mixed.labels[0]) == (x.mode_names, None)
    assert sw.ttt(x, x, [0, 1], [0, 1], out=tmp_path / "c").mode_names == ("day", "day_2")
    assert sw.ttv(X, np.ones(4), 0, out=tmp_path / "d").mode_names == ("mode_0", "mode_1")


@pytest.mark.parametrize("memory", [None, "3MB"])
def test_out_may_be_another_map_of_an_operands_file(tmp_path, memory):
    x, path = RNG.standard_normal((80, 80, 80)), tmp_path / "x.npy"
    np.save(path, x)
    (tmp_path / "link.npy").hardlink_to(path)
    a, b = np.load(path, "r"), np.load(tmp_path / "link.npy", "r+")
    engine = sw.Engine(memory=memory)
    sw.scale(a, 2, out=b, engine=engine)
    close(b, 2 * x)
    if memory:
        with pytest.raises(sw.InputError, match="needs a memory budget"):
            sw.scale(a[::-1], 2, out=b, engine=engine)
        close(b, 2 * x)
        sw.scale(a[:40][::-1], 2, out=b[40:], engine=engine)
        close(b[40:], 4 * x[:40][::-1])
    else:
        close(sw.scale(a[::-1], 2, out=b), 4 * x[::-1])


@pytest.mark.parametrize("mode", [0, 2])
def test_the_offsets_of_a_very_long_sparse_mode_count_against_the_budget(tmp_path, mode):
    n = 2_000_000
    x = sparse.COO([[0, 2], [1, 1], [5, n - 1]], [2.0, 3.0], (3, 4, n))
    store, vector = sw.save_tensor(x, tmp_path / "x", slab_mode=2), np.ones(x.shape[mode])
    with pytest.raises(sw.InputError, match="needs a memory budget") as refusal:
        sw.ttv(store, vector, mode, engine=sw.Engine(memory="4MB"))
    assert "out=path" not in str(refusal.value)
    engine = sw.Engine(memory=re.search(r'memory="(.*?)"', str(refusal.value))[1])
    sw.ttv(
        sparse.COO([[0], [0], [0]], [1.0], (9, 9, 9)), np.ones(9), mode
    )  # so that no import is counted
    tracemalloc.start()
    result = sw.ttv(store, vector, mode, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.coords.tolist() == np.delete(x.coords, mode, 0).tolist()
    assert result.data.tolist() == [2, 3]
    assert peak < engine.memory


def test_a_result_beyond_the_free_space_is_refused_before_it_is_begun(tmp_path):
    ones = np.ones((4000, 500), bool)
    for x in (ones, sparse.COO(np.argwhere(ones).T, 1.0, ones.shape, sorted=True)):
        with pytest.raises(sw.InputError, match=r"TB, and the disk .* free space"):
            sw.outer(x, x, out=tmp_path / "x")
    assert not list(tmp_path.iterdir())


def test_nan_spreads_as_in_numpy_but_not_through_a_zero_weight(tmp_path):
    x = X.copy()
    x[1, 2, 3] = np.nan
    for held in (x, np.ma.masked_invalid(x), sw.save_tensor(x, tmp_path / "x")):
        close(sw.ttv(held, np.ones(5), 1), x.sum(1))
        close(sw.ttv(held, np.ones(5), 1, alpha=0, beta=2, out=np.ones((4, 6))), np.full((4, 6), 2))
        assert np.isnan(sw.norm(held))


@pytest.mark.parametrize(
    ("dtype", "size"), [("f8", 1e200), ("f8", 1e-200), ("f4", 1e-30), ("i1", 30)]
)
def test_norm_neither_overflows_nor_underflows(dtype, size):
    assert sw.norm(np.array([3 * size, 4 * size], dtype)) == pytest.approx(5 * size, 1e-6, 0)


def test_long_float32_sums_stay_accurate():
    x = np.full(1 << 22, 0.1, np.float32)
    assert sw.inner(x, x) == pytest.approx(len(x) * float(x[0]) ** 2, rel=1e-5)


def test_huge_sparse_tensors_are_never_made_dense(tmp_path):
    n, engine = 100_000, sw.Engine(memory="50MB")
    x = sparse.COO([[0, n - 1], [5, 5], [7, 9]], [2.0, 3.0], (n, n, n))
    assert sw.ttv(x, np.arange(n), 1, engine=engine).data.tolist() == [10, 15]
    assert sw.axpy(2, x, sw.scale(x, -1), engine=engine).data.tolist() == [2, 3]
    assert sw.inner(x, x, engine=engine) == 13
    pairs = sw.outer(x, x, out=tmp_path / "pairs", engine=engine)
    assert (pairs.nnz, pairs[n - 1, 5, 9, 0, 5, 7]) == (4, 6)
    with pytest.raises(sw.InputError, match="out=path"):
        sw.outer(x, x)
    with pytest.raises(sw.InputError, match="out=path"):
        sw.ttm(x, np.ones((2, n)), 0, engine=engine)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda out: sw.ttv(X, np.ones(4), 1, out=out), ["(4, 5, 6)", "(4,)"]),
        (lambda out: sw.ttv(X, np.ones((5, 1)), 1, out=out), ["(4, 5, 6)", "(5, 1)"]),
        (lambda out: sw.ttv(X, np.ones(5), 3, out=out), ["(4, 5, 6)", "(5,)", "mode=3"]),
        (lambda out: sw.ttv(X, np.ones(5), "day", out=out), ["(4, 5, 6)", "(5,)", "'day'"]),
        (lambda out: sw.ttv(X, [np.ones(5)] * 2, [1, -2], out=out), ["(4, 5, 6)", "twice"]),
        (
            lambda out: sw.ttv(X, [np.ones(5)], [1, 2], out=out),
            ["(4, 5, 6)", "one vector for each"],
        ),
        (lambda out: sw.ttv(X, [np.ones(4), np.ones(5)], 1, out=out), ["as many modes"]),
        (lambda out: sw.ttv(X, np.ones(4), 0, out=out), ["(4, 6)", "(5, 6)"]),
        (lambda out: sw.ttv(X, np.ones(5) * 1j, 1, out=out), ["complex"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, alpha="2", out=out), ["alpha"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, beta=1), ["beta", "no out"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, beta=1, out="absent"), ["beta", "absent"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, out=out.astype(int)), ["int64"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, out=out.tolist()), ["list", "(4, 6)"]),
        (lambda out: sw.ttv(X, np.ones(5), 1, out=np.broadcast_to(0.0, (4, 6))), ["read-only"]),
        (lambda out: sw.ttv(X[0], np.ones(5), 0, out="vector"), ["(6,)", "2 modes"]),
        (lambda out: sw.ttm(X, np.ones((5, 2)), 1, out=out), ["(4, 5, 6)", "(5, 2)"]),
        (lambda out: sw.ttm(X, np.ones((2, 5)), [1], out=out), ["(4, 5, 6)", "compress"]),
        (lambda out: sw.ttt(X, X[0], 0, 0, out=out), ["(4, 5, 6)", "(5, 6)"]),
        (lambda out: sw.ttt(X, X[0], [1, 2], [0], out=out), ["(4, 5, 6)", "(5, 6)"]),
        (lambda out: sw.axpy(1, X[:, 0], X[:1, 0], out=out), ["(4, 6)", "(1, 6)"]),
        (lambda out: sw.inner(X, X.T), ["(4, 5, 6)", "(6, 5, 4)"]),
        (lambda out: sw.outer(np.ones(6), np.ones(4), out=out), ["(4, 6)", "(6, 4)"]),
        (lambda out: sw.scale(X, 2, out=out), ["(4, 6)", "(4, 5, 6)"]),
        (lambda out: sw.norm(np.ones((2, 0))), ["empty"]),
    ],
)
def test_bad_arguments_are_refused_and_out_is_untouched(call, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = np.full((4, 6), 7.0)
    with pytest.raises(sw.InputError) as refusal:
        call(out)
    assert not [word for word in words if word not in str(refusal.value)]
    assert (out == 7).all()
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_store(tmp_path):
    sw.save_tensor(X, tmp_path / "x")
    with pytest.raises(sw.InputError, match="infinite"):
        sw.scale(X * 1e300, 1e300, out=tmp_path / "x", overwrite=True)
    close(sw.open_tensor(tmp_path / "x"), X)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("listed", [False, True])
def test_a_result_too_big_is_refused_with_both_cures(listed, tmp_path):
    x = with_zeros((20, 30))
    held, expected = sparse.COO(x) if listed else x, np.multiply.outer(x, x)
    with pytest.raises(sw.InputError, match="out=path") as refusal:
        sw.outer(held, held, engine=sw.Engine(memory="2.5MB"))
    enough = re.search(r'memory="(.*?)"', str(refusal.value))[1]
    close(sw.outer(held, held, engine=sw.Engine(memory=enough)), expected)
    close(sw.outer(held, held, out=tmp_path / "y", engine=sw.Engine(memory="2.5MB")), expected)


@pytest.mark.slow
def test_on_a_cluster(client, tmp_path):
    x, y = with_zeros((40, 50, 60)), with_zeros((40, 50, 60), seed=1)
    a, b = sw.save_tensor(x, tmp_path / "a"), sw.save_tensor(y, tmp_path / "b", slab_mode=0)
    listed = sw.save_tensor(sparse.COO(y), tmp_path / "c", slab_mode=1)
    engine, m = sw.Engine(client, memory="12MB"), RNG.standard_normal((70, 50))
    before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    close(sw.ttv(a, np.ones(60), 2, engine=engine), x.sum(2))
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > before
    close(sw.ttv(listed, np.ones(60), 2, engine=engine), y.sum(2))
    close(sw.ttm(a, m, 1, out=tmp_path / "d", engine=engine), m @ x)
    close(sw.axpy(2, a, b, engine=engine), 2 * x + y)
    np.save(tmp_path / "m.npy", m)
    mapped = np.load(tmp_path / "m.npy", "r")
    (tmp_path / "m.npy").unlink()  # so only this process can read it
    close(sw.ttm(a, mapped, 1, engine=engine), m @ x)
    close(sw.ttt(a, listed, [0, 1], [0, 1], engine=engine), np.tensordot(x, y, ([0, 1], [0, 1])))
    assert sw.inner(a, b, engine=engine) == pytest.approx((x * y).sum())


@pytest.mark.slow
def test_the_budget_holds_for_stores_and_results_larger_than_it(tmp_path):
    x = RNG.standard_normal((131, 131, 262))
    for name, mode in (("a", 2), ("b", 0)):
        sw.save_tensor(x, tmp_path / name, slab_mode=mode)
    warm_up = """
import ctypes, os
os.chdir(sys.argv[1])
engine, trim = sw.Engine(memory="20MB", threads=2), ctypes.CDLL(None).malloc_trim
def work(a, b, name):
    sw.ttm(a, np.ones((262, 262)), 2, out=name + "1", engine=engine)
    trim(0)  # the budget is for one call, so each starts with nothing left from the last
    sw.axpy(-1, a, b, out=name + "2", engine=engine)
    trim(0)
    sw.ttv(a, np.ones(262), 2, engine=engine)
    trim(0)
sw.ttv(np.ones((8, 131, 131)), np.ones(8), 0)
small = sw.save_tensor(np.ones((8, 131, 262)), "small")
work(small, small, "warm")
"""
    assert added_memory(warm_up, "work('a', 'b', 'out')", tmp_path) < 20e6
    assert sw.norm(tmp_path / "out2") == 0
    close(sw.open_tensor(tmp_path / "out1")[:, :, 150], x.sum(2))
