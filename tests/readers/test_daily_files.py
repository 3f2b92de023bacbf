"""Files as a daily job meets them: each is read in the light of those before it."""

import gzip

import numpy as np
import pandas as pd
import pytest
from reading import write

import slabwise as sw

COLUMNS = {"modes": ["a", "b"], "value": "v"}


@pytest.fixture
def grown(tmp_path):
    def grow(first, second, **options):
        files = [write(tmp_path / f"{n}.csv", f"a,b,v\n{x}") for n, x in enumerate((first, second))]
        sw.ingest(files[0], tmp_path / "x", **COLUMNS, **options)
        return sw.append(tmp_path / "x", files[1])

    return grow


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1.1,x,1\n1.10,x,2\n", "1.10,x,4\n2.50,x,8\n", {"1.1": 1, "1.10": 6, "2.50": 8}),
        ("12.0,x,1\nk,x,2\n", "12.0,x,4\n", {"12.0": 5, "k": 2}),
        ("2024-01-01,x,1\n", "2024-01-01 00:00:00,x,4\n", {"2024-01-01": 5}),
        ("k,x,1\n", "", {"k": 1}),
    ],
)
def test_an_id_keeps_its_label(grown, first, second, expected):
    tensor = grown(first, second)
    assert dict(zip(tensor.labels[0], tensor.to_numpy()[:, 0], strict=True)) == expected


def test_given_codes_are_matched_as_typed(tmp_path):
    file, labels = write(tmp_path / "x.csv", "a,b,v\n1.10,x,4\n"), {"a": ["1.1", "1.10"]}
    tensor = sw.ingest(file, tmp_path / "x", labels=labels, **COLUMNS)
    assert tensor.to_numpy().tolist() == [[0], [4]]


def test_the_order_of_day_and_month_is_remembered(grown):
    tensor = grown("31/01/2024,x,1\n", "02/02/2024,x,2\n01/02/2024,x,4\n", bucket={"a": "1D"})
    assert tensor.to_numpy()[:, 0].tolist() == [1, 4, 2]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("Tea,x,1\n", "tEA,x,1\n", '"Tea" and "tEA"'),
        ("Zoe\u0308,x,1\n", "Zo\xeb,x,1\n", "two Unicode forms"),
        ("New York,x,1\nNew\xa0York,x,1\n", "k,x,1\n", "two Unicode forms"),
        ("pop,x,1\n\uff50op,x,1\n", "k,x,1\n", "are two labels"),
        ("2.5,x,1\n#DIV/0!,x,1\n", "k,x,1\n", 'holds numbers, and "#DIV/0!"'),
        ("2024-01-21,x,1\n21/01/2024,x,1\n", "k,x,1\n", "two labels for one time"),
        ("2024-01-01,x,1\n2024-01-02,x,1\n", "2024-01-04,x,1\n", "the first at 2024-01-03"),
    ],
)
def test_doubles_and_holes_are_noted(grown, caplog, first, second, words):
    grown(first, second)
    assert words in caplog.text


def test_a_log_that_has_grown_or_been_compressed_is_refused(tmp_path):
    text, store = "a,b,v\n" + "".join(f"{n},x,1\n" for n in range(9)), tmp_path / "x"
    sw.ingest(write(tmp_path / "log.csv", text), store, **COLUMNS)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(text.encode()))
    for file in (tmp_path / "log.csv.gz", write(tmp_path / "log.csv", f"{text}9,x,1\n")):
        with pytest.raises(sw.InputError, match="starts with the rows of an earlier file"):
            sw.append(store, file)
    assert sw.append(store, file, again=True).to_numpy().sum() == 19


@pytest.mark.parametrize("ending", ["csv", "txt"])
def test_an_instruments_next_export_is_one_more_slice(tmp_path, ending):
    cells = np.random.default_rng(0).random((4, 3, 2))
    for n, own in enumerate(cells):
        rows = pd.DataFrame(own, [300, 310, 320]).to_csv(header=False)
        write(tmp_path / f"s{n}.{ending}", f"Wavelength,240,250\nnm,,\n{rows}\nSlit,5\nCary\n")
    sw.ingest(tmp_path / f"s[01].{ending}", tmp_path / "x")
    sw.append(tmp_path / "x", tmp_path / f"s2.{ending}")
    tensor = sw.append(tmp_path / "x", tmp_path / f"s3.{ending}", labels={"file": ["last"]})
    assert tensor.labels[0][2:].tolist() == [f"s2.{ending}", "last"]
    np.testing.assert_array_equal(tensor.to_numpy(), cells)


def test_a_stack_of_arrays_takes_one_more_or_several(tmp_path):
    for name, cells in {"a0": np.ones((2, 3)), "a1": np.eye(2, 3), "b": np.eye(2, 3, 1)}.items():
        np.save(tmp_path / name, cells)
    np.save(tmp_path / "c", np.zeros((2, 2, 3)))
    sw.ingest(tmp_path / "a*.npy", tmp_path / "x")
    sw.append(tmp_path / "x", tmp_path / "b.npy")
    tensor = sw.append(tmp_path / "x", tmp_path / "c.npy", labels={"file": ["y", "z"]})
    assert tensor.labels[0].tolist() == ["a0.npy", "a1.npy", "b.npy", "y", "z"]
    assert tensor.to_numpy().sum(axis=(1, 2)).tolist() == [6, 2, 2, 0, 0]
