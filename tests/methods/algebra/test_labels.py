"""Labelled operands, against xarray's own alignment."""

import numpy as np
import pandas as pd
import pytest
import sparse
import xarray as xr
from support import with_zeros

import slabwise as sw

RNG = np.random.default_rng(0)
N = 48
COORDS = {"a": [f"s{n}" for n in range(N)], "b": 10 * np.arange(N), "c": np.arange(N) / 2}
X, Y = (xr.DataArray(with_zeros((N, N, N), 0.1, seed), COORDS) for seed in (0, 1))


def shuffled(array, modes):
    return array.isel({mode: RNG.permutation(N) for mode in modes})


def dense(result):
    return result.todense() if isinstance(result, sparse.COO) else np.asarray(result)


def held(array, form, path):
    if form == "sparse":
        return array.copy(data=sparse.COO(array.values))
    return sw.save_tensor(array, path, engine=sw.Engine(memory="2MB")) if form == "store" else array


@pytest.mark.parametrize("form", ["array", "store", "sparse"])
@pytest.mark.parametrize("modes", ["", "a", "abc"])
def test_cellwise_routines_match_modes_and_rows(tmp_path, form, modes):
    other = held(shuffled(Y, modes).transpose("c", "b", "a"), form, tmp_path / "y")
    x, engine = held(X, form, tmp_path / "x"), sw.Engine(memory="8MB")
    np.testing.assert_allclose(dense(sw.axpy(2, x, other, engine=engine)), 2 * X + Y)
    assert sw.inner(other, x, engine=engine) == pytest.approx(float((X * Y).sum()))
    product = sw.ttt(x, other, ["a", "b"], ["a", "b"], engine=engine)
    kept = Y.sel(c=other.labels[0] if form == "store" else other.c).rename(c="d")
    np.testing.assert_allclose(product, xr.dot(X, kept, dim=["a", "b"]), atol=1e-12)


def test_an_out_that_is_an_operand_keeps_its_cells_under_its_labels(tmp_path):
    y = shuffled(Y, "b").transpose("b", "a", "c").copy()
    store = sw.save_tensor(y, tmp_path / "y")
    sw.axpy(2, X, y, out=y.values)
    xr.testing.assert_allclose(y, (2 * X + Y).reindex_like(y).transpose(*y.dims))
    total = sw.ttm(X, np.eye(N), "c", beta=1, out=store, overwrite=True)
    assert (total.mode_names, total.labels[1].tolist()) == (X.dims, X.b.values.tolist())
    np.testing.assert_allclose(total, X + Y)


def test_labelled_vectors_and_matrices_follow_the_mode(tmp_path):
    m = xr.DataArray(RNG.random((N, N)), {"new": -np.arange(N), "a": COORDS["a"]})
    mixed, expected = shuffled(m, "a"), xr.dot(m, X, dim="a")
    for vector in (mixed[0], mixed[0].to_series(), m[0].values, pd.Series(m[0].values)):
        np.testing.assert_allclose(sw.ttv(X, vector, "a"), expected[0], atol=1e-12)
    for matrix in (mixed, mixed.T, mixed.to_pandas(), mixed.T.to_pandas()):
        np.testing.assert_allclose(sw.ttm(X, matrix, "a"), expected, atol=1e-12)
        np.testing.assert_allclose(
            sw.compress(X, [matrix, np.eye(N), np.eye(N)]), expected, 0, 1e-12
        )
    stored = sw.ttm(X, mixed.T, "a", out=tmp_path / "m")
    assert (stored.mode_names, stored.labels[0][1]) == (("new", "b", "c"), -1)
    assert sw.inner(pd.Series({"x": 1, "y": 2}), pd.Series({"y": 10, "x": 1})) == 21


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sw.axpy(1, X, Y[1:]), '"s0" only in'),
        (lambda: sw.ttv(X, pd.Series(1.0, [*COORDS["a"][1:], "z"]), 0), '"z" only in the vector'),
        (lambda: sw.ttv(X, xr.DataArray(np.ones(N), dims="b"), "a"), 'along "b"'),
        (lambda: sw.ttt(X, Y, "b", "c"), "only in"),
    ],
)
def test_what_cannot_be_matched_is_named(call, words):
    with pytest.raises(sw.InputError, match=words):
        call()
