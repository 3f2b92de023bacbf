import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sparse
import xarray
from support import added_memory, einsum_compress, planted, with_zeros

import slabwise as sw
from slabwise.methods.compress import reducing, unfoldings

METHODS = pytest.mark.parametrize("method", [sw.tucker, sw.tensor_train])


@pytest.fixture
def sketching(monkeypatch):
    """Small tensors take the path of large ones."""
    monkeypatch.setattr(reducing, "SMALL_CELLS", 0)
    monkeypatch.setattr(reducing, "_WINDOW_CELLS", [1 << 13])


def field(shape):
    sides = np.ix_(*(np.linspace(0, 1, n) for n in shape))
    return 1 / (0.2 + sum((n + 1) * side for n, side in enumerate(sides))) + np.sin(
        9 * math.prod(sides)
    )


def whole(model):
    if isinstance(model, sw.TuckerModel):
        return einsum_compress(model.core, model.factors)
    cells = np.ones(1)
    for core in model.cores:
        cells = np.tensordot(cells, core.astype(float), 1)
    return cells[..., 0]


def error_of(model, x):
    return np.linalg.norm(x - whole(model)) / np.linalg.norm(x.astype(float))


def classic_size(method, x, error):
    """The numbers that ST-HOSVD or TT-SVD stores, with even shares of the error."""
    x, size, left = x.astype(float), 0, 1
    is_tucker, shape = method is sw.tucker, x.shape
    most = (error * np.linalg.norm(x)) ** 2 / (x.ndim - (not is_tucker))
    for length in shape if is_tucker else shape[:-1]:
        _, s, vt = np.linalg.svd(x.reshape(left * length, -1), full_matrices=False)
        rank = max((np.cumsum(s[::-1] ** 2) > most).sum(), 1)
        x, size = s[:rank, None] * vt[:rank], size + left * length * rank
        x, left = (x.T, 1) if is_tucker else (x, rank)
    return size + x.size


KINDS = {
    "smooth": field((40, 50, 30)),
    "single": field((40, 50, 30)).astype(np.float32),
    "fortran": np.asfortranarray(planted((30, 40, 35), 4, noise=0.05)),
    "noise": with_zeros((12, 14, 13), 1),
    "image": (40 * field((90, 70, 3))).clip(0).astype(np.uint8),
    "matrix": field((200, 150)),
    "order 7": field((5, 4, 5, 4, 5, 4, 5)),
}


@METHODS
@pytest.mark.usefixtures("sketching")
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_holds_and_the_model_is_small(method, kind):
    x = KINDS[kind]
    for error in (0.3, 1e-2, 1e-6):
        model = method(x, error=error)
        assert error_of(model, x) <= error
        assert 1 - model.fit == pytest.approx(error_of(model, x), abs=3e-7)
        assert x.size / model.compression_ratio <= 1.05 * classic_size(method, x, error)
        assert model.n_reads <= 4


@METHODS
@pytest.mark.usefixtures("sketching")
@pytest.mark.parametrize("slab_mode", [0, 1, 2])
@pytest.mark.parametrize("form", [np.asarray, sparse.COO])
def test_stores_of_any_cut(tmp_path, method, form, slab_mode):
    x = field((40, 50, 45)) * np.einsum("i,j,k", *(np.arange(n) % 3 > 0 for n in (40, 50, 45)))
    store = sw.save_tensor(form(x), tmp_path / "x", slab_mode=slab_mode)
    model = method(store, error=1e-3, engine=sw.Engine(threads=2, slices_per_task=16))
    assert error_of(model, x) <= 1e-3
    assert x.size / model.compression_ratio <= 1.05 * classic_size(method, x, 1e-3)


@METHODS
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_scale_will_do(method, scale):
    x = field((9, 8, 7))
    model = method(scale * x, error=1e-3)
    assert np.linalg.norm(model[...] / scale - x) <= 1e-3 * np.linalg.norm(x)
    assert model.residuals(scale * x, 0)["error"].between(1e-9, 1e-2).all()
    assert model.plot().axes


@METHODS
def test_an_error_under_the_precision_is_refused(method):
    with pytest.raises(sw.InputError, match="precision of float32"):
        method(KINDS["single"], error=1e-8)


@pytest.mark.usefixtures("sketching")
@pytest.mark.parametrize("order", "CF")
def test_a_train_at_given_ranks_is_as_good_as_tt_svd(order):
    from tensorly.decomposition import tensor_train

    x, ranks = np.asarray(planted((20, 22, 24, 18), 6, 0.1), order=order), (1, 4, 5, 3, 1)
    model = sw.tensor_train(x, ranks[1:-1])
    assert model.ranks == ranks
    theirs = np.linalg.norm(x - tensor_train(x, list(ranks)).to_tensor()) / np.linalg.norm(x)
    assert error_of(model, x) <= theirs + 0.005
    with pytest.raises(sw.InputError, match="has 3 ranks"):
        sw.tensor_train(x, (2, 2))


@METHODS
def test_regions_equal_those_of_the_whole(method):
    model = method(field((9, 8, 7, 6)), error=1e-3)
    x = whole(model)
    for index in np.s_[
        (1, 2, 3, 4), (0, ...), (..., -1), 5, 3:6, (slice(8, 1, -3), 2), (2, slice(0))
    ]:
        np.testing.assert_allclose(model[index], x[index], atol=1e-12, strict=True)
    np.testing.assert_allclose(model.to_dask()[2:, 1].compute(), x[2:, 1], atol=1e-12)
    np.testing.assert_allclose(model.to_tensorly().to_tensor(), x, atol=1e-12)
    np.testing.assert_allclose(model.predict(np.argwhere(x)), x.ravel(), atol=1e-12)
    with pytest.raises(sw.InputError, match="outside mode 1"):
        model[0, 8]


def test_a_tucker_model_is_still_a_pair():
    model = sw.tucker(field((9, 8, 7)), 2)
    assert model[0] is model.core is model[:1][0]
    assert model[1] is model.factors is model[-1]


@METHODS
@pytest.mark.parametrize("form", [np.asarray, sparse.COO])
def test_residuals_show_a_small_variable_that_was_lost(tmp_path, method, form):
    x = field((12, 11, 3))
    x[..., 1] = 1e-9 * with_zeros((12, 11))
    x[:4] = 0
    names = {"mode_names": ("x", "y", "what"), "labels": {2: ["p", "trace", "t"]}}
    store = sw.save_tensor(form(x), tmp_path / "x", slab_mode=1, **names)
    model = method(store, error=1e-4)
    table = model.residuals(store, "what")
    expected = np.linalg.norm(x - whole(model), axis=(0, 1))
    np.testing.assert_allclose(table["residual"], expected, rtol=1e-3)
    assert table["error"]["trace"] > 0.5 > 1e-3 > table["error"]["p"]
    other = xarray.DataArray(x, {"what": names["labels"][2]}, names["mode_names"])[..., ::-1].T
    pd.testing.assert_frame_equal(model.residuals(other, 2), table, rtol=1e-3)
    with pytest.raises(sw.InputError, match="shape"):
        model.residuals(x[1:], 0)


@pytest.mark.parametrize("command", ["tucker", "tensor-train"])
def test_the_commands_save_a_model_as_small_as_its_ratio(command_line, command):
    x = planted((40, 50, 60), 20).astype(np.float32)
    np.save("x.npy", x)
    status, output, _ = command_line(f"{command} x.npy --error 0.01 --out m --plot m.png --json")
    fields, model = json.loads(output), sw.load_model("m")
    assert (status, fields["kind"], Path("m.png").exists()) == (0, command, True)
    assert error_of(model, x) <= 0.01
    chunks = sum(
        file.stat().st_size
        for file in Path("m").rglob("*")
        if file.name.isdigit() and file.is_file()
    )
    assert chunks == pytest.approx(x.nbytes / fields["compression_ratio"], abs=100)
    assert repr(model) in command_line("info m")[1]
    assert command_line("export m tables")[0] == 0
    np.testing.assert_allclose(
        pd.read_csv("tables/mode_1.csv").iloc[:, -1], model.to_frame(1).iloc[:, -1], 1e-6
    )
    assert command_line(f"{command} x.npy")[0] == 2
    assert command_line("export m whole.zarr --memory 20MB")[0] == 0
    whole = sw.open_tensor("whole.zarr").to_numpy()
    assert whole.dtype == x.dtype
    assert np.linalg.norm(whole - x) <= 0.01 * np.linalg.norm(x)
    assert command_line("export m whole.zarr")[0] == 2


@METHODS
@pytest.mark.slow
@pytest.mark.usefixtures("sketching")
def test_a_cluster_gives_the_model_of_threads(tmp_path, client, method):
    store, engine = sw.save_tensor(field((40, 50, 12)), tmp_path / "x"), sw.Engine(client)
    ours, theirs = method(store, error=1e-3), method(store, error=1e-3, engine=engine)
    np.testing.assert_allclose(ours[...], theirs[...], atol=1e-8)
    pd.testing.assert_frame_equal(ours.residuals(store, 1), ours.residuals(store, 1, engine=engine))


@pytest.mark.slow
def test_a_core_larger_than_the_budget_goes_to_disk(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", x := with_zeros((130, 135, 140), 1))
    call = "sw.tucker({}, error=0.1, engine=sw.Engine(memory={}))"
    warm_up = call.format("np.random.rand(90, 90, 90)", "16e6, slices_per_task=45")
    assert added_memory(warm_up, call.format("sys.argv[1]", 16e6), tmp_path / "x.npy") < 16e6
    sw.tucker(x, error=0.1, engine=sw.Engine(memory=16e6)).save(tmp_path / "m")
    monkeypatch.setattr(unfoldings, "_SMALL_MEMBER", 0)
    model = sw.load_model(tmp_path / "m")
    assert model.core.nbytes > 16e6
    assert np.linalg.norm(model[...] - x) <= 0.1 * np.linalg.norm(x)


def test_a_train_as_large_as_its_data_needs_only_a_few_times_that():
    x = np.random.default_rng(0).standard_normal((100, 90, 80))
    model = sw.tensor_train(x, error=0.2, engine=sw.Engine(memory=4 * x.nbytes))
    assert np.linalg.norm(model[...] - x) <= 0.2 * np.linalg.norm(x)
    columns = model.cores[1].reshape(-1, model.ranks[2])
    np.testing.assert_allclose(columns.T @ columns, np.eye(model.ranks[2]), atol=1e-14)
