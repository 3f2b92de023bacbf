"""The tuned kernels against their plain twins, and the twins against einsum."""

import os

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import einsum_mttkrp, run_python, with_zeros

from slabwise.kernels import dense, plain, sparse
from slabwise.kernels.rows import aligned, padded

sides = st.integers(1, 40)
seeds = st.integers(0, 2**32 - 1)
precisions = pytest.mark.parametrize(
    ("dtype", "rank"), [(np.float64, 3), (np.float32, 3), (np.float64, 10), (np.float64, 70)]
)


def problem(shape, rank, seed, dtype=np.float64, density=1.0):
    """Slices (K, I, J), the factors, and the plain results for modes 0, 1 and the slab mode."""
    rng = np.random.default_rng(seed)
    x = with_zeros(shape, density, seed).astype(dtype)
    c, a, b = (rng.standard_normal((n, rank)).astype(dtype) for n in shape)
    slices = (
        x.astype(float) if density == 1 else [scipy.sparse.csr_array(s, dtype=float) for s in x]
    )
    wanted = (
        plain.algorithm_1(slices, b, c),
        plain.algorithm_2(slices, a, c),
        plain.algorithm_3(slices, a, b),
    )
    return x, (a, b, c), wanted


def assert_close(result, wanted, dtype):
    rank = wanted.shape[1]
    tolerance = 100 * np.finfo(dtype).eps * max(np.abs(wanted).max(), 10)
    np.testing.assert_allclose(result[:, :rank], wanted, rtol=0, atol=tolerance)
    assert not result[:, rank:].any()


@given(st.tuples(sides, sides, sides), seeds, st.sampled_from([1.0, 0.2]))
def test_the_plain_twins_equal_einsum(shape, seed, density):
    x, factors, wanted = problem(shape, 3, seed, density=density)
    for mode, result in enumerate(wanted):
        np.testing.assert_allclose(
            result, einsum_mttkrp(x.transpose(1, 2, 0), factors, mode), atol=1e-11
        )


def check_dense(shape, rank, seed, dtype):
    x, factors, (first, second, slab) = problem(shape, rank, seed, dtype)
    a, b, c = (padded(factor, dtype) for factor in factors)
    for transposed, summed, kept, wanted in ((False, b, a, first), (True, a, b, second)):
        z, total = np.full((len(x), *kept.shape), np.nan), aligned(kept.shape)
        dense.slice_products(x, summed, z, transposed=transposed)
        dense.add_slices(z, c, total)
        assert_close(total, wanted, dtype)
        dense.slice_products(x, summed, z, transposed=transposed, add=True)
        assert_close(dense.sum_rows(z, kept) / 2, slab, dtype)


@precisions
@given(shape=st.tuples(st.integers(1, 5), st.integers(1, 80), st.integers(1, 80)), seed=seeds)
def test_dense_kernels_equal_their_twins(shape, seed, dtype, rank):
    check_dense(shape, rank, seed, dtype)


@pytest.mark.parametrize("shape", [(2, 11, 2500), (1, 35, 17_001)])
def test_dense_kernels_take_long_rows(shape):
    check_dense(shape, 3, 0, np.float64)


def check_sparse(shape, rank, seed, dtype, density, fibres):
    x, factors, wanted = problem(shape, rank, seed, dtype, density)
    a, b, c = (padded(factor, dtype) for factor in factors)
    k, i, j = x.nonzero()
    run = (
        np.searchsorted(k, range(len(x) + 1)),
        np.column_stack([i, j]).astype(np.uint32),
        x[k, i, j],
    )
    for target, factor, expected in zip((0, 1, None), (a, b, c), wanted, strict=True):
        assert_close(sparse_mttkrp(run, [a, b], c, target, len(factor), fibres), expected, dtype)


def sparse_mttkrp(run, factors, slab_rows, target, n_rows, fibres):
    values = run[2]
    out = aligned((n_rows, slab_rows.shape[1]), float if target is None else values.dtype)
    carry = sparse.Carry(out, len(values))
    sparse.add_mttkrp(*run, factors, slab_rows, target, out, fibres=fibres, carry=carry)
    carry.settle()
    return out


@pytest.mark.parametrize("fibres", [False, True])
@pytest.mark.parametrize("shape", [(300_000, 1, 2), (1, 2, 300_000), (2, 300_000, 1)])
def test_long_float32_sums_keep_their_digits(shape, fibres):
    """Added one by one in float32, these sums would be wrong in the third digit."""
    k, i, j = np.ones(shape).nonzero()
    coords, values = np.column_stack([i, j]).astype(np.uint32), np.full(len(k), 0.1, np.float32)
    run = (np.searchsorted(k, range(shape[0] + 1)), coords, values)
    c, a, b = (padded(np.ones((n, 3)), np.float32) for n in shape)
    for target, n_rows in zip((None, 0, 1), shape, strict=True):
        out = sparse_mttkrp(run, [a, b], c, target, n_rows, fibres)
        np.testing.assert_allclose(out[:, :3], 0.1 * len(k) / n_rows, rtol=5e-6)


@precisions
@pytest.mark.parametrize("fibres", [False, True])
@given(shape=st.tuples(sides, sides, sides), seed=seeds, density=st.sampled_from([0.01, 0.2, 0.9]))
def test_sparse_kernels_equal_their_twins(shape, seed, density, dtype, rank, fibres):
    check_sparse(shape, rank, seed, dtype, density, fibres)


def test_fibres_are_used_only_where_they_are_long():
    assert sparse.has_long_fibres(np.argwhere(np.ones((200, 100))), np.ones((100, 4)))
    assert not sparse.has_long_fibres(np.argwhere(np.ones((9000, 2))), np.ones((2, 4)))


def test_kernels_work_on_a_plainer_cpu_and_with_no_cache_folder():
    code = (
        "import numba.core.caching as caching, numpy as np, sparse, slabwise as sw\n"
        "caching.CacheImpl._locator_classes.clear()\n"
        "x, f = np.arange(990.0).reshape(9, 10, 11), [np.ones((n, 10)) for n in (9, 10, 11)]\n"
        "for t in x, sparse.COO(x): print((sw.mttkrp(t, f, 2).T == x.sum((0, 1))).all())"
    )
    result = run_python(code, env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    assert result.stdout.split() == ["True", "True"], result.stderr
    assert result.stderr.count("Compiling kernels") == 1
