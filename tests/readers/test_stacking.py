"""Several files as one dense tensor."""

import numpy as np
import pandas as pd
import pytest
import xarray
from reading import read, refusal, write

import slabwise as sw
from slabwise.engine.workspace import Workspace
from slabwise.readers.formats import matrix_files

EEMS = np.random.default_rng(0).random((3, 4, 3)).round(5)
EMISSION, EXCITATION = [300, 300.5, 301, 301.5], [250, 255, 260]
NAMES = ["s1.csv", "s2.csv", "s10.csv"]


def frame(k):
    return pd.DataFrame(EEMS[k], EMISSION, EXCITATION)


def series(folder, text):
    for k, name in enumerate(NAMES):
        write(folder / name, text(frame(k)))
    return folder / "s*.csv"


@pytest.mark.parametrize(
    "text",
    [
        lambda f: f.to_csv(),
        lambda f: f.to_csv(index_label="Em/Ex (nm)", lineterminator="\n").replace("\n", ",\r\n"),
        lambda f: f.to_csv(index_label="0", sep="\t"),
        lambda f: f.to_csv(index_label=False),
        lambda f: f.to_csv(sep=";", decimal=","),
        lambda f: f.to_string(),
        lambda f: "Instrument,F-7000,,\nSlit,5\n\n" + f.to_csv(),
    ],
)
def test_instrument_exports_are_stacked_with_their_wavelengths(tmp_path, text):
    result = read(series(tmp_path, text))
    np.testing.assert_array_equal(result.dense, EEMS)
    assert (result.names[0], result.labels) == ("file", [NAMES, EMISSION, EXCITATION])


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (lambda f: f.to_csv(header=False, index=False), [None, None]),
        (lambda f: f.to_csv(header=list("abc"), index=False), [None, list("abc")]),
        (lambda f: f.to_csv(header=list("abc"), index_label="time"), [EMISSION, list("abc")]),
        (lambda f: f.set_axis(list("wxyz")).to_csv(), [list("wxyz"), EXCITATION]),
    ],
)
def test_a_border_is_labels_only_if_it_looks_so(tmp_path, text, labels):
    result = read(series(tmp_path, text))
    np.testing.assert_array_equal(result.dense, EEMS)
    assert result.labels[1:] == labels


def test_a_first_row_in_doubt_takes_header(tmp_path):
    files = series(tmp_path, lambda f: f.assign(x=f[250]).to_csv(header=list("1234"), index=False))
    assert "header=True" in refusal(files)
    assert read(files, header=True).labels[1:] == [None, [1, 2, 3, 4]]
    assert read(files, header=False).shape == (3, 5, 4)


def test_files_are_matched_by_label_and_an_odd_one_is_named(tmp_path):
    files = series(tmp_path, pd.DataFrame.to_csv)
    write(
        tmp_path / "s10.csv", frame(2).iloc[::-1, [1, 2, 0]].replace(EEMS[2, 0, 0], None).to_csv()
    )
    tensor = sw.ingest([tmp_path / "s10.csv", tmp_path / "s1.csv"][::-1], tmp_path / "store")
    np.testing.assert_array_equal(tensor[1].ravel(), [np.nan, *EEMS[2].ravel()[1:]])
    for text, expected in [
        (frame(2).rename(columns={260: 265}).to_csv(), '"265" only in the file'),
        (frame(2).to_csv().replace(str(EEMS[2, 1, 1]), "OVER"), 'line 3: "OVER" in column 3'),
        (frame(2).to_csv() + "Total,1,2,3\n", 'label "Total" is no number'),
        (frame(2).to_csv() + "302,1\n", "line 6"),
    ]:
        write(tmp_path / "s10.csv", text)
        assert expected in refusal(files)
        assert "s10.csv" in refusal(files)


def test_array_files_are_stacked_and_may_be_ragged_for_parafac2(tmp_path):
    paths = [tmp_path / name / "x.npy" for name in "ba"]
    for path, cells in zip(paths, EEMS, strict=False):
        path.parent.mkdir()
        np.save(path, cells)
    assert sw.inner(paths, EEMS[:2]) == pytest.approx(np.sum(EEMS[:2] ** 2))
    assert read(paths).labels[0] == ["b/x.npy", "a/x.npy"]
    np.save(paths[1], EEMS[1, :2])
    assert "parafac2" in refusal(paths)
    with Workspace(10**8, 1) as workspace:
        found = [(each.name, each.cells.tolist()) for each in matrix_files(paths, workspace)]
    assert found == [("b/x.npy", EEMS[0].tolist()), ("a/x.npy", EEMS[1, :2].tolist())]
    assert "different formats" in refusal([paths[0], write(tmp_path / "x.csv", "1,2")])


DAYS = pd.date_range("2024-01-30", periods=5, unit="ns")
FIELD = xarray.DataArray(
    np.arange(30.0).reshape(2, 5, 3),
    {"lat": [10, 20], "day": DAYS, "site": list("abc")},
    name="t",
    attrs={"units": "K"},
)


def test_netcdf_files_are_joined_in_the_order_of_their_times(tmp_path):
    packed = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    FIELD[:, :2].to_netcdf(tmp_path / "jan.nc", encoding=packed)
    FIELD[::-1, 2:, [1, 2, 0]].transpose().to_netcdf(tmp_path / "feb.nc")
    tensor = sw.ingest(tmp_path / "*.nc", tmp_path / "store")
    np.testing.assert_array_equal(tensor.to_numpy(), FIELD)
    assert (tensor.mode_names, tensor.slab_mode) == (FIELD.dims, 1)
    assert list(tensor.labels[1]) == list(DAYS)
    later = FIELD.assign_coords(day=DAYS + pd.Timedelta(days=9))
    for other, expected in [
        (FIELD[:, 4:], 'both hold the time "2024-02-03"'),
        (later.assign_attrs(units="degC"), '"degC"'),
        (later.assign_coords(lat=[10, 30]), '"30" only in the file'),
    ]:
        other.to_netcdf(tmp_path / "more.nc")
        assert expected in refusal(tmp_path / "*.nc")


def test_netcdf_files_of_one_time_each_get_a_new_mode(tmp_path):
    for k in range(2):
        FIELD[:, 1 - k].to_netcdf(tmp_path / f"a{k}.nc")
        FIELD[:, k].drop_vars("day").to_netcdf(tmp_path / f"b{k}.nc")
    for name, mode, labels in [("a", "day", list(DAYS[:2])), ("b", "file", ["b0.nc", "b1.nc"])]:
        result = read(tmp_path / f"{name}*.nc")
        np.testing.assert_array_equal(result.dense, FIELD[:, :2].transpose("day", ...))
        assert (result.names, result.labels[0]) == ((mode, "lat", "site"), labels)
