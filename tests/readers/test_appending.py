"""What ``append`` adds, against pandas and NumPy."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray
from support import assert_same_model, planted, with_zeros

import slabwise as sw
from slabwise.store.tensor import changed_slices, source_of, store_id

MODES = ["who", "what", "day"]
SWEEPS = {"n_iter_max": 3, "tol": 0, "init": "random"}


def events(day, n=30, late=0):
    rng = np.random.default_rng(day)
    return pd.DataFrame(
        {
            "who": [f"u{n}" for n in rng.integers(0, 3 + day, n)],
            "what": rng.integers(0, 3 + day // 2, n) * 10,
            "day": np.where(np.arange(n) < late, rng.integers(0, day + 1, n), day),
            "n": rng.integers(1, 9, n),
        }
    )


def cells_of(tensor):
    """The listed cells, by their labels."""
    listed = tensor.to_sparse()
    keys = zip(
        *(own[at] for own, at in zip(tensor.labels, listed.coords, strict=True)), strict=True
    )
    tensor.verify()
    assert tensor.nnz == listed.nnz
    assert sw.norm(tensor) == pytest.approx(np.linalg.norm(listed.data.astype(float)), rel=1e-12)
    assert source_of(tensor).survey.total == pytest.approx(listed.data.sum())
    return dict(zip(keys, listed.data.tolist(), strict=True))


def table(**columns):
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    ("transform", "function", "slab_mode"),
    [
        ("log1p", np.log1p, "day"),
        ("binary", np.sign, "who"),
    ],
)
def test_days_with_new_labels_and_late_events_give_the_sums_of_all(
    tmp_path, monkeypatch, transform, function, slab_mode
):
    monkeypatch.setattr("slabwise.readers.appending.writing._step", lambda *_: 7)
    monkeypatch.setattr("slabwise.store.segments._FEW_LABELS", 1)
    days = [events(day, late=4) for day in range(7)]
    options = {"modes": MODES, "value": "n", "transform": transform, "slab_mode": slab_mode}
    tensor = sw.ingest(days[0], tmp_path / "x", **options)
    for day in days[1:]:
        before, tensor = tensor.labels, sw.append(tensor, day[::-1][["n", *MODES[::-1]]])
        for old, new in zip(before, tensor.labels, strict=True):
            np.testing.assert_array_equal(old, new[: len(old)])
    sums = pd.concat(days).groupby(MODES)["n"].sum()
    assert cells_of(sw.open_tensor(tmp_path / "x")) == dict(
        zip(sums.index, function(sums.to_numpy()), strict=True)
    )


@pytest.mark.parametrize(("kind", "mode"), [(np.asarray, 2), (np.asarray, 0), (sparse.COO, 1)])
def test_slices_in_every_form_follow_the_last_and_fit_as_if_saved_at_once(tmp_path, kind, mode):
    x = np.moveaxis(with_zeros((14, 5, 6)), 0, mode)
    first, two, one, lazy, stored, filed = np.split(x, [3, 5, 6, 9, 12], mode)
    sw.save_tensor(kind(first), tmp_path / "x", slab_mode=mode)
    np.save(tmp_path / "last.npy", filed)
    matrix = one.squeeze(mode)
    for source in (
        kind(two),
        matrix if kind is np.asarray else scipy.sparse.csr_array(matrix),
        iter(np.moveaxis(lazy, mode, 0)),
        sw.save_tensor(kind(stored), tmp_path / "other", slab_mode=1).path,
        tmp_path / "last.npy",
    ):
        tensor = sw.append(tmp_path / "x", source)
    np.testing.assert_array_equal(tensor.to_numpy(), x)
    np.testing.assert_array_equal(sparse.asnumpy(tensor[::-2, 1:, ::3]), x[::-2, 1:, ::3])
    np.testing.assert_array_equal(sparse.asnumpy(tensor.to_dask().compute()), x)
    copy = sw.save_tensor(tensor, tmp_path / "copy", slab_mode=mode)
    np.testing.assert_array_equal(copy.to_numpy(), x)
    assert_same_model(sw.cp(tensor, 2, **SWEEPS), sw.cp(copy, 2, **SWEEPS))


def test_labelled_slices_are_matched_by_name_and_label(tmp_path):
    days = pd.date_range("2024-01-01", periods=6)
    labels = {"who": list("abc"), "what": [10, 20, 30], "day": days}
    x = xarray.DataArray(planted((3, 3, 6), 2), labels, MODES)
    x[1, 2, 3] = np.nan
    sw.save_tensor(x[..., :2], path := tmp_path / "x")
    sw.append(path, x[[2, 0, 1], ::-1, 2:4].transpose("day", "what", "who"))
    sw.append(path, x[[1, 2, 0], :, 4].T)
    tensor = sw.append(path, x[..., 5].to_pandas().T, labels={"day": ["2024-01-06"]})
    np.testing.assert_array_equal(tensor.to_numpy(), x)
    np.testing.assert_array_equal(tensor.labels[2], days)
    norm = pytest.approx(np.sqrt(np.nansum(x**2)))
    assert source_of(tensor).survey[:3] == (norm, 1, (1, 2, 3))
    for source, message in [
        (x[..., 5:], 'already has "2024-01-06"'),
        (x[:2, :, :1].assign_coords(day=days[-1:].shift(1)), '"c" only in the store'),
        (np.ones((3, 3, 1)), r'labels=\{"day"'),
        (np.ones((3, 4)), "grows only along"),
        (sparse.COO(np.ones((3, 3, 1))), "is dense"),
        (np.ones(3), "at least 2 modes"),
    ]:
        with pytest.raises(sw.InputError, match=message):
            sw.append(path, source)
    assert store_id(sw.open_tensor(path)) == store_id(tensor)


def test_tomorrows_file_needs_no_options_and_is_taken_once(command_line, tmp_path):
    lines = {"1": "ann;2024-01-01 09:00;1,5", "4": "bo;2024-01-04 23:59;2,5\nann;2024-01-01;1"}
    for day, text in lines.items():
        (tmp_path / f"{day}.csv").write_text(f"Who;Time;kg\n{text}\n")
    flags = "--modes Who,Time --value kg --decimal , --bucket Time=1D --mode-names who,day"
    assert command_line(f"ingest 1.csv x {flags} --transform sqrt")[0] == 0
    status, output, _ = command_line("append x 4.csv --json")
    assert (status, json.loads(output)["shape"]) == (0, [2, 4])
    (tmp_path / "4.csv").rename(tmp_path / "renamed.csv")
    for line in ("1.csv", "renamed.csv", "renamed.csv --again --transform log1p"):
        status, _, errors = command_line(f"append x {line}")
        assert status == 2
        assert ("transform='sqrt'" if "log1p" in line else "--again") in errors
    assert command_line("append x 1.csv --again")[0] == 0
    sw.save_tensor("x", "copy")
    frame = table(Who=["cy"], Time=pd.to_datetime(["2024-01-06 01:00"]), kg=[9])
    tensor = sw.append("copy", frame)
    expected = [[4, 0, 0, 0, 0, 0], [0, 0, 0, 2.5, 0, 0], [0, 0, 0, 0, 0, 9]]
    np.testing.assert_allclose(tensor.to_numpy() ** 2, expected)
    np.testing.assert_array_equal(tensor.labels[1], pd.date_range("2024-01-01", periods=6))
    with pytest.raises(sw.InputError, match="again=True"):
        sw.append("copy", frame.copy())
    with pytest.raises(sw.InputError, match="bucket="):
        sw.append("copy", frame.assign(kg=1), bucket={"Time": "W"})


@pytest.mark.parametrize(
    ("known", "own", "expected"),
    [
        ([1, 2], [2.0, 3.0], [1, 2, 3]),
        ([1, 2], [2.0, 2.5], [1.0, 2.0, 2.5]),
        ([1, 2], ["2", "b"], ["1", "2", "b"]),
        (["007", "7"], [7, 8], ["007", "7", "8"]),
        ([0.5, 2.0], [2, 3], [0.5, 2.0, 3.0]),
        (
            pd.to_datetime(["2024-01-01", "2024-01-02"]),
            ["2024-01-02", "2024-01-03"],
            pd.date_range("2024-01-01", periods=3).as_unit("us").to_numpy(),
        ),
    ],
)
def test_an_id_is_the_same_however_its_days_file_typed_it(tmp_path, known, own, expected):
    sw.ingest(table(id=known, day=1), tmp_path / "x", modes=["id", "day"])
    sw.append(tmp_path / "x", table(id=own, day=2))
    tensor = sw.open_tensor(tmp_path / "x")
    np.testing.assert_array_equal(tensor.labels[0], expected)
    assert tensor.labels[0].dtype.kind == np.array(expected).dtype.kind.replace("U", "O")
    assert tensor.to_numpy().tolist() == [[1, 0], [1, 1], [0, 1]]


def test_a_store_of_integers_widens_only_when_it_must(tmp_path):
    first = sparse.COO(np.full((2, 1), 200, np.uint8))
    sw.save_tensor(first, tmp_path / "x", mode_names=["a", "b"], labels=[[1, 2], [1]])
    for n, dtype in [(55.0, np.uint8), (np.uint8(1), np.int64), (0.5, np.float64)]:
        tensor = sw.append(tmp_path / "x", table(a=[1], b=1, n=n), value="n")
        assert tensor.dtype == dtype
    assert cells_of(tensor) == {(1, 1): 256.5, (2, 1): 200}
    sw.save_tensor(np.ones((2, 1), np.int16), tmp_path / "y")
    assert sw.append(tmp_path / "y", [[2], [3]]).dtype == np.int16
    assert sw.append(tmp_path / "y", [[0.5], [4]])[...].tolist() == [[1, 2, 0.5], [1, 3, 4]]


def test_the_norm_is_right_after_a_huge_value_is_taken_back(tmp_path):
    frame = table(a=1, b=[1, 2], n=[0.1, 1e12])
    sw.ingest(frame, tmp_path / "x", modes=["a", "b"], value="n")
    assert sw.norm(sw.append(tmp_path / "x", table(a=[1], b=2, n=-1e12))) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "mean"}, "not its count"),
        ({"transform": "binary"}, "negative"),
        ({"transform": "sqrt"}, 'no "sqrt"'),
        ({"dtype": "uint8"}, "cannot be stored as uint8"),
    ],
)
def test_a_late_event_that_cannot_be_summed_is_refused(tmp_path, options, message):
    options |= {"modes": ["a", "b"], "value": "n"}
    sw.ingest(table(a=["x"], b=1, n=1), tmp_path / "x", **options)
    assert sw.append(tmp_path / "x", table(a=["y"], b=1, n=1), **options).nnz == 2
    with pytest.raises(sw.InputError, match=message):
        sw.append(tmp_path / "x", table(a=["x"], b=1, n=-5))


def test_coordinate_text_has_the_whole_tensors_indices_from_the_same_base(tmp_path):
    (tmp_path / "a.tns").write_text("0 0 0 1\n1 1 1 2\n")
    (tmp_path / "b.tns").write_text("1 1 1 5\n2 1 3 7\n")
    sw.ingest(tmp_path / "a.tns", tmp_path / "x")
    expected = np.zeros((3, 2, 4))
    expected[0, 0, 0], expected[1, 1, 1], expected[2, 1, 3] = 1, 7, 7
    np.testing.assert_array_equal(sw.append(tmp_path / "x", tmp_path / "b.tns"), expected)


def test_a_transformed_store_is_not_transformed_twice(tmp_path):
    options = {"modes": ["a", "b"], "value": "n", "transform": "log1p"}
    stores = [sw.ingest(table(a=[1], b=1, n=n), tmp_path / str(n), **options) for n in (2, 5)]
    assert cells_of(sw.append(*stores)) == {(1, 1): np.log1p(7)}
    with pytest.raises(sw.InputError, match="again=True"):
        sw.append(*stores)


def test_the_store_knows_which_slices_got_late_events_since_each_append(tmp_path):
    ids = [store_id(sw.ingest(table(a=1, day=range(3)), tmp_path / "x", modes=["a", "day"]))]
    for days in ([3], [1, 4], [3, 5], [6], [7], [6, 8]):
        ids.append(store_id(tensor := sw.append(tmp_path / "x", table(a=1, day=days))))
    found = [changed_slices(tensor, since).tolist() for since in ids]
    assert found == [[1], [1, 3], [3], [], [6], [6], []]
    assert changed_slices(tensor, "another") is None


def test_a_day_that_comes_out_of_order_is_noted(tmp_path, caplog):
    sw.ingest(table(a=1, day=[1, 3]), tmp_path / "x", modes=["a", "day"])
    assert sw.append(tmp_path / "x", table(a=1, day=[2])).labels[1].tolist() == [1, 3, 2]
    assert "no longer in order" in caplog.text
