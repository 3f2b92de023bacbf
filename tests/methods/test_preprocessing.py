import gc
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import sparse
import zarr
from support import planted, with_zeros

import slabwise as sw

RANDOM = np.random.default_rng(0)
UNITS = np.array([1, 1e3, 1e-2, 5, 1])[:, None]
X = (planted((9, 5, 6), 2) + 10 * RANDOM.random((5, 6))) * UNITS
GAPPY = np.where(RANDOM.random(X.shape) < 0.2, np.nan, X)
CELLS = np.argwhere(np.ones(X.shape))


def spread(x, mode):
    others = tuple(m for m in range(x.ndim) if m != mode)
    return np.sqrt(np.nanmean(x**2, others, keepdims=True))


def plainly(x, center, scale):
    x = x if center is None else x - np.nanmean(x, center, keepdims=True)
    return x if scale is None else x / spread(x, scale)


@pytest.mark.parametrize(("center", "scale"), [(0, 1), (2, 0), (1, None), (None, 2), (1, 1)])
def test_the_cells_are_those_of_numpy_from_every_kind_of_input(tmp_path, center, scale):
    stored = sw.save_tensor(GAPPY, tmp_path / "x", slab_mode=1)
    for source, x in [(X, X), (stored, GAPPY), (zarr.array(GAPPY, chunks=(4, 5, 6)), GAPPY)]:
        tensor, expected = (
            sw.preprocess(source, center=center, scale=scale),
            plainly(x, center, scale),
        )
        np.testing.assert_allclose(tensor.to_numpy(), expected, atol=1e-9)
        np.testing.assert_allclose(tensor[2, ::-2], expected[2, ::-2], atol=1e-9)


def test_means_come_in_panels_under_a_small_budget_and_nothing_is_copied(tmp_path):
    x = (RANDOM.random((30, 40, 400)) + 1000).astype(np.float32)
    engine = sw.Engine(memory="4MB", threads=2, scratch=tmp_path / "scratch")
    stored = sw.save_tensor(x, tmp_path / "x", mode_names=list("abc"), labels={0: range(30)})
    tensor = sw.preprocess(stored, center="a", scale="b", engine=engine)
    assert [path.name for path in tmp_path.iterdir()] == ["x"]
    assert (tensor.dtype, tensor.labels[0][-1]) == (np.float32, 29)
    assert "centred across a; scaled within b" in repr(tensor)
    copy = sw.save_tensor(pickle.loads(pickle.dumps(tensor)), tmp_path / "copy", engine=engine)
    np.testing.assert_allclose(copy.to_numpy(), plainly(x.astype(float), 0, 1), atol=1e-6)


def test_several_modes_are_all_centred_or_all_scaled():
    centred = sw.preprocess(GAPPY, center=[0, 2]).to_dask().compute()
    scaled = sw.preprocess(GAPPY, center=0, scale=[1, 2]).to_numpy()
    for x, mode in [(centred, 0), (centred, 2), (scaled, 0)]:
        np.testing.assert_allclose(np.nanmean(x, mode), 0, atol=1e-4)
    for mode in (1, 2):
        np.testing.assert_allclose(spread(scaled, mode), 1)


def test_a_constant_slice_is_not_blown_up_and_an_empty_fibre_has_no_mean(caplog):
    x = X.copy()
    x[:, 1], x[:, 2, 3] = 0.1, np.nan
    tensor = sw.preprocess(x, center=0, scale=1)
    assert np.abs(tensor[:, 1]).max() < 1e-15
    assert '1 slice(s) of "mode_1" do not vary' in caplog.text
    predicted = sw.cp(tensor, 2).predict([[0, 1, 0], [0, 2, 3]])
    np.testing.assert_allclose(predicted, [0.1, np.nan])


def test_a_file_s_temporary_copy_lives_as_long_as_the_tensor(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["X"] = X
    tensor = sw.preprocess(tmp_path / "x.h5", scale=1, engine=sw.Engine(scratch=tmp_path / "s"))
    gc.collect()
    assert sw.norm(tensor) == pytest.approx(np.sqrt(X.size))
    del tensor
    gc.collect()
    assert not list((tmp_path / "s").iterdir())


@pytest.mark.parametrize("mode", [0, 2])
def test_sparse_data_is_scaled_and_stays_sparse(mode):
    x = with_zeros((4, 5, 6))
    tensor = sw.preprocess(sparse.COO(x), scale=mode)
    assert tensor.is_sparse
    np.testing.assert_allclose(tensor.to_numpy(), plainly(x, None, mode))
    assert sw.norm(tensor) == pytest.approx(np.sqrt(x.size))


@pytest.mark.parametrize(("center", "scale"), [(0, 1), ([0, 1], 2), (1, 0)])
def test_a_model_predicts_and_projects_in_the_user_s_units(tmp_path, center, scale):
    x = X if center == 0 else planted(X.shape, 2) + 10 * RANDOM.random((9, 1, 6))
    tensor = sw.preprocess(x, center=center, scale=scale)
    sw.cp(tensor, 2, tol=1e-13, n_iter_max=2000).save(tmp_path / "model")
    model = sw.load_model(tmp_path / "model")
    assert "centred across" in repr(model)
    np.testing.assert_allclose(model.predict(CELLS), x.ravel(), 1e-4)
    np.testing.assert_allclose(model.to_dask().compute(), x, 1e-4)
    np.testing.assert_allclose(model.project(x[3:5], 0), model.factors[0][3:5], atol=1e-4)
    for data in (x, tensor):
        np.testing.assert_allclose(model.residuals(data, 0)["fit"], 1, atol=1e-4)


@pytest.mark.parametrize("method", [sw.tucker, sw.tensor_train])
def test_a_compressed_model_gives_the_user_s_units(tmp_path, method):
    method(sw.preprocess(X, center=0, scale=1), 2).save(tmp_path / "model")
    model = sw.load_model(tmp_path / "model")
    np.testing.assert_allclose(model[::2, 3], X[::2, 3])
    np.testing.assert_allclose(model.predict(CELLS), X.ravel())
    np.testing.assert_allclose(model.residuals(X, 0)["fit"], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("tensor", "options", "expected"),
    [
        (X, {}, "Name a mode"),
        (X, {"center": True}, "no mode"),
        (X[:1], {"center": 0}, "length 1"),
        (sparse.eye(3), {"center": 0}, "fill every cell"),
        (np.array([[1, np.inf], [2, -np.inf]]), {"center": 0}, r"\(0, 1\) is infinite"),
    ],
)
def test_what_cannot_be_preprocessed_is_refused(tensor, options, expected):
    with pytest.raises(sw.InputError, match=expected):
        sw.preprocess(tensor, **options)


def test_workers_read_a_preprocessed_store(tmp_path, client):
    engine = sw.Engine(client)
    tensor = sw.preprocess(sw.save_tensor(X, tmp_path / "x"), center=0, scale=1, engine=engine)
    assert sw.inner(tensor, X, engine=engine) == pytest.approx(np.sum(plainly(X, 0, 1) * X))


def test_a_stored_model_of_format_2_predicts_in_the_user_s_units():
    """It is of rank 1, for ``x`` centred across mode 0 and scaled within mode 1."""
    x = np.einsum("i,j,k->ijk", [1.0, 2], [1, 3], [1, 5, 7])
    model = sw.load_model(Path(__file__).parents[1] / "store/fixtures/v2/preprocessed-cp")
    np.testing.assert_allclose(model.predict(np.argwhere(x)), x.ravel())
