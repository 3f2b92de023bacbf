"""One id saved in two ways, and two ids that look alike."""

import datetime
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from reading import read, refusal, write

import slabwise as sw
from slabwise import InputError
from slabwise.lookup import LabelFinder
from slabwise.readers.labels import plain_labels


def from_text(tmp_path, *ids):
    path = write(tmp_path / "x.csv", "id;k\n" + "".join(f"{each};1\n" for each in ids))
    found = read(path, modes=["id", "k"])
    return dict(zip(found.labels[0], found.dense[:, 0].tolist(), strict=True))


def from_parquet(tmp_path, *columns):
    for at, column in enumerate(columns):
        table = pa.table({"id": column, "k": [1] * len(column)})
        parquet.write_table(table, tmp_path / f"{at}.parquet")
    found = read(tmp_path / "*.parquet", modes=["id", "k"])
    return dict(zip(found.labels[0], found.dense[:, 0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("ids", "counts"),
    [
        (["101", "101.0", "7.0"], {7: 1, 101: 2}),
        (["101", "101.0", "007", "7"], {"007": 1, "7": 1, "101": 2}),
        (["2.5", "3", "3.00"], {2.5: 1, 3.0: 2}),
        (["2024-01-31 00:00:00", "2024-01-31"], {"2024-01-31": 2}),
        (["2024-01-31T09:30:00", "2024-01-31 09:30"], {"2024-01-31 09:30": 2}),
    ],
)
def test_two_spellings_are_one_label_with_a_note(tmp_path, caplog, ids, counts):
    assert list(from_text(tmp_path, *ids).items()) == list(counts.items())
    assert "as one" in caplog.text


@pytest.mark.parametrize(
    "pair", [("Tea", "tea"), ("Zoë", unicodedata.normalize("NFD", "Zoë")), ("1", "1.0")]
)
def test_ids_that_look_alike_stay_apart_with_a_note(tmp_path, caplog, pair):
    assert set(from_text(tmp_path, *pair, "rum")) == {*pair, "rum"}
    assert "are two labels" in caplog.text
    assert all(ascii(each)[1:-1] in caplog.text for each in pair)


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        (["1000", "250.5", "251.0"], [250.5, 251.0, 1000.0]),
        (["0.50", "0.25", "10.00"], [0.25, 0.5, 10.0]),
        (["0,5", "1e-05"], [1e-5, 0.5]),
        (["1.10", "1.2"], ["1.10", "1.2"]),
        (["01.5", "2.5"], ["01.5", "2.5"]),
        (["12E3", "5"], ["5", "12E3"]),
        (["0.1", "0.10000000000000000001"], ["0.1", "0.10000000000000000001"]),
    ],
)
def test_measures_are_numbers_and_codes_are_text(tmp_path, caplog, ids, labels):
    assert list(from_text(tmp_path, *ids)) == labels
    assert not caplog.text


def test_typed_ids_are_as_the_user_knows_them(tmp_path):
    short = pa.array([Decimal("250.5"), Decimal("3")], pa.decimal128(5, 1))
    assert from_parquet(tmp_path, short, short.cast(pa.decimal128(6, 2))) == {3: 2, 250.5: 2}
    days = [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)]
    assert from_parquet(tmp_path, days, ["2024-01-31"]) == {"2024-01-31": 2, "2024-02-01": 1}
    assert from_parquet(tmp_path, [101.0, 5.0], ["101"]) == {5: 1, 101: 2}
    long = [10**49 + 1, 10**49 + 2]
    wide = pa.array(list(map(Decimal, long)), pa.decimal256(50, 0))
    assert from_parquet(tmp_path, wide, wide[:1]) == {str(long[0]): 2, str(long[1]): 1}
    zoned = [pa.array([0], pa.timestamp(unit, "Asia/Tokyo")) for unit in ("ns", "us")]
    assert from_parquet(tmp_path, *zoned) == {datetime.datetime(1970, 1, 1): 2}


def test_periods_in_parquet_are_periods(tmp_path):
    months = pd.PeriodIndex(["2024-01", "2023-12"], freq="M")
    pd.DataFrame({"id": months, "k": 1}).to_parquet(tmp_path / "x.parquet")
    assert read(tmp_path / "x.parquet", modes=["id", "k"]).labels[0] == ["2023-12", "2024-01"]


def test_a_label_is_found_in_its_other_spelling():
    assert LabelFinder(np.array([1, 2, 3])).find(["3.0", "03", "2.5"]).tolist() == [2, -1, -1]
    texts = LabelFinder(np.array(["007", "250", "250.50", "2024-01-31 00:00:00"], object))
    assert texts.find(np.array([250.0, 250.5, 7.0])).tolist() == [1, 2, -1]
    assert texts.find(["2024-01-31", "250.5"]).tolist() == [3, -1]


def test_a_lone_surrogate_is_refused_by_name():
    ids = pd.Series(["a\ud800", "b"], dtype=object)
    assert r'"a\ud800" holds' in refusal(pd.DataFrame({"id": ids, "k": 1}), modes=["id", "k"])
    for labels in (ids, list(ids)):
        with pytest.raises(InputError, match="lone surrogate"):
            plain_labels(labels)


def test_long_ids_are_refused_by_the_limit_or_the_budget(tmp_path):
    path = write(tmp_path / "x.csv", f"id,k\n{'a' * 100_001},1\n")
    assert "limit is 100,000" in refusal(path, modes=["id", "k"])
    frame = pd.DataFrame({"id": [f"{at:050000}" for at in range(20)], "k": 1})
    assert "memory budget" in refusal(frame, modes=["id", "k"], memory=2 * 10**6)


@pytest.mark.parametrize(
    ("second", "labels"),
    [
        ("0.1\n250.3", [0.1, 250.3]),
        ("0.1\nblank", ["0.1", "250.3", "blank"]),
        (np.array([0.1, 250.3]), [0.1, 250.3]),
        (np.float32([0.1, 250.3]).astype(float), np.float32([0.1, 250.3]).tolist()),
    ],
)
def test_float32_ids_are_the_same_ids_in_another_file(tmp_path, second, labels):
    files = [tmp_path / "1.parquet", tmp_path / "2.parquet"]
    pd.DataFrame({"dose": np.float32([0.1, 250.3]), "b": 1}).to_parquet(files[0])
    if isinstance(second, str):
        files[1] = write(tmp_path / "2.csv", "dose,b\n" + second.replace("\n", ",1\n") + ",1\n")
    else:
        pd.DataFrame({"dose": second, "b": 1}).to_parquet(files[1])
    found = read(files, modes=["dose", "b"])
    assert found.labels[0] == labels
    assert found.dense[0, 0] == 2


@pytest.mark.parametrize("first", [0, 1])
def test_float32_ids_find_their_text_in_a_store(tmp_path, first):
    frame = pd.DataFrame({"dose": np.float32([0.1, 250.3]), "day": 1})
    sources = [frame, write(tmp_path / "x.csv", "dose,day\n0.1,1\n250.3,1\n")]
    store = sw.ingest(sources[first], tmp_path / "x", modes=["dose", "day"])
    lined_up = sw.ingest(sources[1 - first], tmp_path / "y", modes=["dose", "day"], labels=store)
    assert lined_up.to_numpy().tolist() == [[1], [1]]
    assert sw.append(store, sources[1 - first]).to_numpy().tolist() == [[2], [2]]
    near = pd.DataFrame({"dose": [0.1000001], "day": 1})
    assert sw.append(store, near).shape == (3, 1)
