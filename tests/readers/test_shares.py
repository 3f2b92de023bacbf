"""Ingest on workers. The store, the notes and the errors must be those of one machine."""

import gzip
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import store_files
from support import KILL

import slabwise as sw
from slabwise.engine.cluster_crew import ClusterCrew
from slabwise.readers.files import shares
from slabwise.readers.tables import delimited, lots
from slabwise.store import sparse

pytestmark = pytest.mark.slow
N, _RANDOM = 600, np.random.default_rng(0)
EVENTS = pd.DataFrame(
    {
        "user": [f"{'U' if n % 9 == 0 else 'u'}{n // 2}" for n in _RANDOM.integers(150, size=N)],
        "item": _RANDOM.integers(30, size=N),
        "n": _RANDOM.integers(1, 40, N) / 4,
    }
)
LINES = EVENTS.to_csv(index=False).splitlines()
COLUMNS = {"modes": ["user", "item"], "value": "n"}
ENTRIES = [f"{a} {b} {n}" for n, (a, b) in enumerate(_RANDOM.integers(1, 40, (N, 2)))]


@pytest.fixture(autouse=True)
def stages(monkeypatch, tmp_path):
    """Makes small files worth the workers' while. Gives the titles of the work that they get."""
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    monkeypatch.setattr(shares, "LEAST_BYTES", 1000)
    monkeypatch.setattr(sparse, "CHUNK_ENTRIES", 100)
    titles, send = [], ClusterCrew.map
    monkeypatch.setattr(ClusterCrew, "map", lambda *all: titles.append(all[-1]) or send(*all))
    return titles


def written(lines, name="x.csv", end="\n", encoding="utf-8"):
    Path(name).write_bytes((end.join(lines) + end).encode(encoding))
    return name


def changed(lines, **at):
    return [at.get(f"line{number}", line) for number, line in enumerate(lines, 1)]


@pytest.fixture
def same(client, stages, caplog):
    """Ingests here and on the workers. Gives the store or the error, which must be the same."""

    def outcome(file, path, engine, options):
        caplog.clear()
        try:
            found = sw.ingest(file, path, engine=engine, **options)
        except sw.InputError as error:
            assert not [x for x in os.listdir() if x.startswith((".", "slabwise", path))]
            return str(error), str(error)
        notes = [text for name, _, text in caplog.record_tuples if name == "slabwise"]
        return found, (store_files(found), notes)

    def ingest(file, **options):
        _, expected = outcome(file, "here", sw.Engine(threads=2), options)
        result, found = outcome(file, "there", sw.Engine(client), options)
        assert found == expected
        assert stages[0] == "Reading"
        return result

    return ingest


def test_workers_parse_number_sort_and_write_a_table(same, stages, monkeypatch):
    monkeypatch.setattr(lots, "_LEAST_BYTES", 10_000)
    lines = ["Plays of May", "", *changed(LINES, line500="u1,3,")]
    tensor = same(written(lines, end="\r\n"), **COLUMNS, drop_missing=True)
    sums = EVENTS.drop(498).pivot_table("n", "user", "item", "sum", fill_value=0)
    np.testing.assert_array_equal(tensor.to_numpy(), sums)
    assert tensor.labels[0].tolist() == sums.index.tolist()
    assert set(stages) == {"Reading", "Numbering", "Sorting", "Merging", "Writing"}
    assert sorted(os.listdir()) == ["here", "there", "x.csv"]


def test_partitions_row_groups_and_compressed_files_are_shared_out(same):
    for day in range(3):
        os.makedirs(f"log/day={day}")
    EVENTS.to_parquet("log/day=0/a.parquet", row_group_size=50)
    EVENTS[:9].to_parquet("log/day=1/a.parquet")
    Path("log/day=2/a.csv.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    options = {"labels": {"item": range(29, 4, -1)}, "drop_missing": True, "aggregate": "mean"}
    assert same("log/*/*", modes=["user", "item", "day"], value="n", **options).shape[1:] == (25, 3)


@pytest.mark.parametrize("guess", ["good", "bad"])
def test_cells_of_several_lines_are_not_cut(same, stages, guess, monkeypatch):
    if guess == "bad":
        monkeypatch.setattr(delimited.DelimitedFile, "_begins_row", lambda _, x: x[:1] == b"a")
    EVENTS.assign(text='so,\n"good"\nand,1,2\nyes').to_csv("x.csv", index=False)
    assert same("x.csv", **COLUMNS).to_numpy().sum() == EVENTS.n.sum()
    assert stages.count("Reading") == 1 + (guess == "bad")


@pytest.mark.parametrize(
    ("faults", "error"),
    [
        ({"line400": "u1,3,many", "line590": "u1,3,few"}, 'line 400: "many"'),
        ({"line200": 'u1,"3,1'}, "line 200: a quote is never closed"),
        ({"line590": 'u1,3,"1,5"'}, 'line 590: "1,5" has a comma'),
    ],
)
def test_an_error_names_its_line(same, faults, error):
    assert f"x.csv, {error}" in same(written(changed(LINES, **faults)), **COLUMNS)


def test_a_fault_in_parquet_names_its_row(same):
    EVENTS.assign(n=EVENTS.n.drop(555)).to_parquet("x.parquet", row_group_size=50)
    assert "x.parquet, row 555" in same("x.parquet", **COLUMNS)


@pytest.mark.parametrize("last", ["03/02/2024", "02/13/2024"])
def test_what_earlier_rows_settle_about_dates_holds_for_later_ones(same, last):
    days = ["13/01/2024", *["01/02/2024"] * (N - 2), last]
    EVENTS.assign(user=days).to_csv("x.csv", index=False)
    found = same("x.csv", **COLUMNS, bucket={"user": "1D"})
    assert found.shape[0] == 22 if last[1] == "3" else "with the month first" in found


def test_workers_read_coordinate_text(same):
    lower = [f"{a + b} {b} {n}" for a, b, n in (map(int, line.split()) for line in ENTRIES)]
    head = ["%%MatrixMarket matrix coordinate real symmetric", *["% é"] * 300, f"80 80 {N}"]
    matrix = same(written(head + lower, "x.mtx", encoding="cp1252"), encoding="cp1252").to_numpy()
    assert (matrix == matrix.T).all()
    assert matrix.sum() == N * (N - 1)


def test_an_index_that_a_later_zero_puts_outside_is_named(same):
    lines = changed(ENTRIES, line400="50 1 1", line599="0 1 1")
    assert "x.tns, line 400" in same(written(lines, "x.tns"), shape=(50, 50))


def test_workers_read_and_sort_the_ratings(client, stages):
    options = {"rank": 8, "n_iter_max": 1, "dtype": "float64"}
    here = sw.implicit_als(written(LINES), **options, engine=sw.Engine(threads=1))
    there = sw.implicit_als("x.csv", **options, engine=sw.Engine(client))
    assert (stages[0], stages.count("Sorting")) == ("Reading", 2)
    assert there.user_ids.tolist() == here.user_ids.tolist()
    np.testing.assert_allclose(there.user_factors, here.user_factors, atol=1e-10)
    with pytest.raises(sw.InputError, match=r"line 500: .* is negative"):
        sw.implicit_als(written(changed(LINES, line500="u,1,-1")), engine=sw.Engine(client))


@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_what_workers_cannot_see_is_done_here(client, stages, scratch, caplog):
    engine, path = sw.Engine(client, scratch=scratch), f"memory://bucket/unseen-{scratch}"
    tensor = sw.ingest(written(LINES), path, **COLUMNS, engine=engine)
    assert tensor.to_numpy().sum() == EVENTS.n.sum()
    assert "cannot see memory://" in caplog.text
    assert ("Sorting" in stages, "Writing" in stages) == (True, False)


def test_the_file_the_scratch_and_the_store_may_be_on_s3(client, stages, s3):
    filesystem, environment = s3
    filesystem.pipe_file("bucket/shared/x.csv", "\n".join(LINES).encode())
    client.run(lambda: os.environ.update(environment))
    engine = sw.Engine(client, scratch="s3://bucket/shared/scratch")
    there = sw.ingest("s3://bucket/shared/x.csv", "s3://bucket/shared/x", **COLUMNS, engine=engine)
    assert "Writing" in stages
    assert sorted(filesystem.ls("bucket/shared")) == ["bucket/shared/x", "bucket/shared/x.csv"]
    here = sw.ingest(EVENTS, "here", **COLUMNS)
    np.testing.assert_array_equal(there.to_numpy(), here.to_numpy())
    assert there.labels[0].tolist() == here.labels[0].tolist()


def test_a_worker_that_is_killed_as_it_writes_changes_nothing(expendable, monkeypatch, tmp_path):
    send = ClusterCrew.map

    def dying(function, workspace, item):
        def cut_short(_, target, pieces):
            target.write_bytes(b"half")
            os.kill(os.getpid(), KILL)

        try:
            (tmp_path / "killed").mkdir()
            from slabwise.store.location import Folder

            Folder._fill = cut_short
        except FileExistsError:
            pass
        return function(workspace, item)

    def with_a_kill(crew, function, items, title):
        return send(
            crew, partial(dying, function) if title == "Writing" else function, items, title
        )

    monkeypatch.setattr(ClusterCrew, "map", with_a_kill)
    before = set(expendable.run(os.getpid).values())
    there = sw.ingest(written(LINES), "there", **COLUMNS, engine=sw.Engine(expendable))
    assert not before <= set(expendable.run(os.getpid).values())
    assert store_files(there) == store_files(sw.ingest("x.csv", "here", **COLUMNS))
    assert sorted(os.listdir()) == ["here", "killed", "there", "x.csv"]
