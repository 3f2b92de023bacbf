"""``ingest`` of event logs: buckets, given labels, means, and what the store remembers."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from reading import read, refusal, write

import slabwise as sw
from slabwise.cli.main import commands
from slabwise.readers.storing.record import fingerprints, remembered_options
from slabwise.store.header import read_header
from slabwise.store.location import locate

TIMES = pd.to_datetime(
    ["2024-03-13 23:59", "2024-01-02 00:00", "2024-01-02 07:30", "2024-01-08 01:00"]
)
LOG = "t,user,n\n2024-01-01,ann,1\n2024-01-02,bo,2\n2024-01-03,bo,3\n2024-01-05,ann,4\n"
COLUMNS = {"modes": ["t", "user"], "value": "n"}


def counts(source, freq, **options):
    found = read(source, modes=["t", "k"], bucket={"t": freq}, **options)
    return dict(zip(found.labels[0], found.dense[:, 0].tolist(), strict=True))


def resampled(freq, times=TIMES):
    return pd.Series(1, times).resample(freq, closed="left", label="left").sum().to_dict()


@pytest.mark.parametrize(
    ("freq", "peer"),
    [("1D", "D"), ("6H", "6h"), ("W", "W-MON"), ("W-SAT", "W-SUN"), ("M", "MS"), ("QS", "QS")],
)
def test_buckets_are_those_of_pandas_with_the_empty_ones(freq, peer):
    assert counts(pd.DataFrame({"t": TIMES, "k": 1}), freq) == resampled(peer)


@pytest.mark.parametrize(
    "column",
    [
        TIMES.strftime("%Y-%m-%dT%H:%M:%SZ"),
        TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo").astype(str),
        TIMES.strftime("%d/%m/%Y %H:%M"),
        TIMES.strftime("%m/%d/%y"),
        TIMES.strftime("%d %b %Y"),
        TIMES.strftime("%Y%m%d"),
        TIMES.as_unit("s").asi8,
        TIMES.as_unit("s").asi8 + 0.25,
        TIMES.as_unit("ms").asi8,
        TIMES.as_unit("ns").asi8,
    ],
)
def test_times_are_bucketed_however_they_are_written(tmp_path, column):
    pd.DataFrame({"t": column, "k": 1}).to_csv(tmp_path / "x.csv")
    assert counts(tmp_path / "x.csv", "1D") == resampled("D")


def test_a_frame_s_times_go_by_their_own_clock_and_may_have_gaps():
    assert counts(pd.DataFrame({"t": TIMES.tz_localize("Asia/Tokyo"), "k": 1}), "D") == resampled(
        "D"
    )
    seconds = pd.array([*TIMES.as_unit("s").asi8, None], "Int64")
    assert counts(pd.DataFrame({"t": seconds, "k": 1}), "D", drop_missing=True) == resampled("D")


def test_a_later_file_settles_whether_the_day_is_first(tmp_path):
    first = write(tmp_path / "1.csv", "t,k\n02/01/2024,1\n")
    assert "day or the month" in refusal(first, modes=["t", "k"], bucket={"t": "MS"})
    write(tmp_path / "2.csv", "t,k\n13/01/2024,1\n")
    assert counts(tmp_path / "*.csv", "MS") == {pd.Timestamp("2024-01-01"): 2}


@pytest.mark.parametrize(
    ("extra", "options", "expected"),
    [
        ("now,bo,1\n", {"bucket": {"t": "1D"}}, 'line 6: "now" in column "t" is no time'),
        ("9:30,bo,1\n", {"bucket": {"t": "1D"}}, "line 6"),
        ("9999-01-01,bo,1\n", {"bucket": {"t": "1s"}}, "stray times"),
        ("", {"bucket": {"t": "often"}}, "no length of a bucket"),
        ("", {"bucket": {"when": "1D"}}, "when"),
        ("", {"bucket": "1D"}, "dict by mode"),
        ("", {"aggregate": "max"}, '"sum" or "mean"'),
        ("", {"aggregate": "mean", "value": None}, "needs values"),
        ("", {"labels": {"user": ["ann"]}}, '"bo" in the data, but not in the labels'),
        ("", {"labels": {"user": ["ann", "bo", "ann"]}}, '"ann" twice'),
        ("2024-01-06,bo,\n", {}, 'missing="unlisted"'),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, extra, options, expected):
    with pytest.raises(sw.InputError, match=expected):
        sw.ingest(write(tmp_path / "x.csv", LOG + extra), tmp_path / "x.zarr", **COLUMNS | options)
    assert not (tmp_path / "x.zarr").exists()


@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        ("t", ["2024-01-01", "2024-01-02", "2024-01-04"], "at 2024-01-03. They are left out"),
        ("t", pd.to_datetime(["2024-01", "2024-02", "2024-03", "2024-06"]), "2 hole(s)"),
        ("t", pd.to_datetime(["2024-01-03", "2024-01-10", "2024-01-24"]), '"W-TUE"'),
        ("year", [2001, 2002, 2004], "range(2001, 2005, 1)"),
        ("user", [1, 2, 4], ""),
        ("t", pd.to_datetime(["2024-01", "2024-02", "2024-03"]), ""),
        ("t", ["2024-01-01 09:00", "2024-01-01 09:07", "2024-01-01 09:18"], ""),
    ],
)
def test_a_hole_in_a_regular_axis_is_noted(caplog, name, ids, expected):
    read(pd.DataFrame({name: ids, "k": 1}), modes=[name, "k"])
    assert expected in caplog.text if expected else not caplog.text


def test_a_forgotten_value_and_dropped_measurements_are_noted(tmp_path, caplog):
    def notes(text, **options):
        caplog.clear()
        path = write(tmp_path / "x.csv", text)
        sw.ingest(path, tmp_path / "x.zarr", modes=["t", "user"], overwrite=True, **options)
        return caplog.text

    assert 'such as "n" holds the values' in notes(LOG)
    assert "holds the values" not in notes(LOG + "2024-01-05,ann,4\n") + notes(LOG, value=False)
    assert "unlisted" in notes(LOG + "2024-01-06,bo,\n", value="n", drop_missing=True)
    assert "unlisted" not in notes(LOG + "2024-01-06,,1\n", value="n", drop_missing=True)


def test_given_labels_line_a_table_up(tmp_path, caplog):
    path = write(tmp_path / "x.csv", LOG)
    labels = {"user": ["cy", "bo", "ann"], 0: pd.date_range("2024-01-01", periods=5)}
    first = sw.ingest(path, tmp_path / "1.zarr", labels=labels, **COLUMNS)
    assert first.to_numpy().T.tolist() == [[0] * 5, [0, 2, 3, 0, 0], [1, 0, 0, 0, 4]]
    write(path, "t,user,n\n2024-01-04,cy,7\n2024-01-04,di,8\n")
    second = sw.ingest(path, tmp_path / "2.zarr", labels=first, drop_missing=True, **COLUMNS)
    assert (second.shape, second.nnz, second.to_numpy()[3, 0]) == ((5, 3), 1, 7)
    assert second.labels[1].tolist() == labels["user"]
    assert "Dropped 1 of 2 rows" in caplog.text


def test_an_array_file_is_given_names_and_labels(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    options = {"mode_names": ["sample", "nm"], "labels": {"nm": [250.5, 251, 252]}}
    tensor = sw.ingest(tmp_path / "x.npy", tmp_path / "x.zarr", **options)
    assert (tensor.mode_names, tensor.labels[1].tolist()) == (("sample", "nm"), [250.5, 251, 252])
    with pytest.raises(sw.InputError, match="length 2, but 3 labels"):
        sw.ingest(tmp_path / "x.npy", tmp_path / "y.zarr", labels={0: [1, 2, 3]})


def test_replicates_are_averaged_across_spilled_runs(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(40, size=(60_000, 3)), columns=[*"abv"])
    options = {"modes": ["a", "b"], "value": "v", "engine": sw.Engine(memory="4MB")}
    tensor = sw.ingest(frame, tmp_path / "x.zarr", aggregate="mean", transform="sqrt", **options)
    np.testing.assert_allclose(tensor.to_numpy() ** 2, frame.pivot_table("v", "a", "b", "mean"))


def test_a_store_remembers_how_it_was_ingested(tmp_path):
    path = write(tmp_path / "x.csv", LOG)
    options = COLUMNS | {"transform": "log1p", "sep": ",", "header": True, "aggregate": "mean"}
    tensor = sw.ingest(path, tmp_path / "x.zarr", bucket={0: "1D"}, **options)
    header = read_header(locate(tensor.path))
    assert remembered_options(header) == options | {"bucket": {"t": "1D"}}
    assert header["ingest"]["files"] == fingerprints(write(tmp_path / "copy.csv", LOG))
    assert header["ingest"]["files"] != fingerprints(write(path, LOG.replace("4\n", "5\n")))
    assert (tensor.slab_mode, tensor.transform) == (0, "log1p")
    assert "after log1p" in repr(sw.save_tensor(tensor, tmp_path / "copy.zarr"))
    zero = sw.ingest(write(tmp_path / "x.tns", "0 1 2.5\n"), tmp_path / "y.zarr")
    assert remembered_options(read_header(locate(zero.path))) == {"index_base": [0, 0]}


def test_the_command_takes_files_buckets_and_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "1.txt", "2024-01-01 09:00^7^1\n2024-01-01 10:00^7^3\n")
    write(tmp_path / "2.txt", "2024-01-03 09:00^5^4\n")
    write(tmp_path / "ids.txt", "7\n6\n5\n")
    flags = "--modes column1,column2 --value column3 --sep ^ --no-header --bucket column1=1D"
    for line in (
        "1.txt 2.txt a.zarr --aggregate mean --labels column2=ids.txt",
        "2.txt b.zarr --labels a.zarr",
        "2.txt c.zarr --labels column2=a.zarr",
    ):
        result = CliRunner().invoke(commands, f"ingest {line} {flags}".split())
        assert result.exit_code == 0, result.exception
    assert sw.open_tensor("a.zarr").to_numpy().tolist() == [[2, 0, 0], [0, 0, 0], [0, 0, 4]]
    assert sw.open_tensor("b.zarr").to_numpy().tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 4]]
    assert sw.open_tensor("c.zarr").labels[1].tolist() == [7, 6, 5]
