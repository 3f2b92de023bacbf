"""Ids beyond the budget. The store must be the one that a large budget gives."""

import numpy as np
import pandas as pd
import pytest
from reading import store_files

import slabwise as sw
from slabwise.readers.tables import lots, numbering

N = 1500
NUMBERS = np.random.default_rng(0).integers(1, 900, N)
IDS = {
    "whole": NUMBERS * 1000,
    "floats": NUMBERS / 8,
    "some as float32": np.where(np.arange(N) % 3, NUMBERS / 10, np.float32(NUMBERS / 10)),
    "times": NUMBERS.astype("M8[D]").astype("M8[us]"),
    "names": [f"{'U' if n % 7 == 0 else 'u'}{n // 2}é" for n in NUMBERS],
    "numbers but one": [*map(str, NUMBERS[1:]), "x"],
    "numbers, then names": [*NUMBERS[:900].tolist(), *(f"u{n}" for n in NUMBERS[900:])],
    "numbers and a gap": [*map(str, NUMBERS[1:]), "NA"],
    "a gap and a word": ["NA", *map(str, NUMBERS[2:]), "x"],
    "one padded": [*map(str, NUMBERS[1:]), "007"],
    "some as floats": [f"{n}{'.0' * (at % 5 == 0)}" for at, n in enumerate(NUMBERS)],
    "one beyond int64": [*map(str, NUMBERS[1:]), "9" * 19],
    "hashes": NUMBERS.astype(np.uint64) * np.uint64(2 * 10**16),
    "bytes": [b"id%d" % n for n in NUMBERS],
}


@pytest.fixture
def heavy_ids(monkeypatch):
    """A budget of 2 MB holds 200 of them. Gives the number of each range that was put in order."""
    ranges, order = [], lots._order_range
    monkeypatch.setattr(numbering, "_BYTES_AN_ID", 5000)
    monkeypatch.setattr(lots, "_order_range", lambda *all: ranges.append(all[-1]) or order(*all))
    monkeypatch.setattr("slabwise.readers.tables.frames.rows_per_chunk", lambda *_: 300)
    return ranges


def ingest(ids, path, memory, **options):
    frame = pd.DataFrame({"a": ids, "b": np.arange(N) % 7, "n": np.arange(N)})
    engine = sw.Engine(memory=memory)
    return sw.ingest(frame, path, modes=["a", "b"], value="n", engine=engine, **options)


def notes_in(caplog):
    """Which two spellings stand as the example of one id may differ."""
    notes = [text for name, _, text in caplog.record_tuples if name == "slabwise"]
    return [text.split('"')[0] if "Took" in text else text for text in notes]


@pytest.mark.parametrize("kind", IDS)
def test_spilled_ids_give_the_same_store_and_notes(kind, heavy_ids, tmp_path, caplog):
    held = ingest(IDS[kind], tmp_path / "held", "1GB", slab_mode=0)
    notes = notes_in(caplog)
    caplog.clear()
    assert not heavy_ids
    spilled = ingest(IDS[kind], tmp_path / "spilled", "2MB", slab_mode=0)
    assert len(heavy_ids) > 5
    assert store_files(spilled) == store_files(held)
    assert notes_in(caplog) == notes


def test_spilled_ids_are_summed_as_pandas_sums_them(heavy_ids, tmp_path):
    tensor = ingest(IDS["names"], tmp_path / "x", "2MB")
    sums = pd.crosstab(np.array(IDS["names"]), np.arange(N) % 7, np.arange(N), aggfunc="sum")
    assert tensor.labels[0].tolist() == sums.index.tolist()
    np.testing.assert_array_equal(tensor.to_numpy(), sums.fillna(0))


def test_spilled_ids_line_up_with_given_labels_and_name_a_bad_cell(heavy_ids, tmp_path):
    wanted = {"a": [899_000, *np.unique(IDS["whole"])[:5]]}
    found = [
        ingest(IDS["whole"], tmp_path / memory, memory, labels=wanted, drop_missing=True)
        for memory in ("1GB", "2MB")
    ]
    assert store_files(found[0]) == store_files(found[1])
    frame = pd.DataFrame({"a": IDS["names"], "b": 3, "n": [-1e9, *[1] * (N - 1)]})
    with pytest.raises(sw.InputError, match=rf"Cell \({IDS['names'][0]}, 3\)"):
        sw.ingest(
            frame,
            tmp_path / "x",
            modes="a,b",
            value="n",
            transform="sqrt",
            engine=sw.Engine(memory="2MB"),
        )


@pytest.mark.parametrize("ids", [[f"{n}.25" for n in NUMBERS], pd.to_timedelta(NUMBERS, "s")])
def test_ids_whose_order_needs_them_all_are_refused_with_a_budget(ids, heavy_ids, tmp_path):
    with pytest.raises(sw.InputError, match='distinct ids of column "a" needs a memory budget'):
        ingest(ids, tmp_path / "x", "2MB")
