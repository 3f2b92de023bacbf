"""Tables in several files: folders, partitions, Delta tables, lists and URLs."""

import gzip
import json

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from reading import read, refusal, write

import slabwise as sw

COLUMNS = {"modes": ["a", "b"], "value": "v"}


def part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({name: [cell] for name, cell in columns.items()}), path)
    return path


def test_parquet_columns_that_differ_in_case_or_by_a_dot_are_apart(tmp_path):
    path = part(tmp_path / "x.parquet", t=1, T=2, k=3, **{"k.x": 4})
    assert read(path, modes=["k.x", "t"], value="T").by_label == {(4, 1): 2}
    assert read(path, modes=["k", "T"], value="t").by_label == {(3, 2): 1}


def test_only_folders_below_the_table_are_columns(tmp_path):
    table = tmp_path / "a=9" / "c=8" / "t"
    part(table / "a=x%2Fy" / "0.parquet", b=1, v=2)
    part(table / "a=z" / "0.parquet", b=1, v=3)
    for name in (table, table / "*" / "*.parquet"):
        assert read(name, **COLUMNS).by_label == {("x/y", 1): 2, ("z", 1): 3}
    assert read(table / "a=z", **COLUMNS).by_label == {("z", 1): 3}
    assert 'no column "c"' in refusal(table, modes=["a", "c"])


def test_a_folder_of_text_parts_has_partitions_too(tmp_path):
    for name in ("a=1/v=2", "a=3/v=4.5"):
        (tmp_path / name).mkdir(parents=True)
        write(tmp_path / name / "part-0.csv", "b\nx\nx\n")
    assert read(tmp_path, **COLUMNS).by_label == {(1, "x"): 4, (3, "x"): 9}


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    part(tmp_path / "1.parquet", a=1, b=1, v=1)
    part(tmp_path / "000000_0", a=2, b=1, v=2)
    for name in ("_SUCCESS", ".1.parquet.crc", "README.md"):
        write(tmp_path / name, "no data")
    write(tmp_path / "3.parquet", "")
    assert read(tmp_path, **COLUMNS).by_label == {(1, 1): 1, (2, 1): 2}
    assert "left out README.md" in caplog.text
    assert "1 empty file(s): 3.parquet" in caplog.text
    write(tmp_path / "2.csv", "a,b,v\n3,1,4\n")
    assert "and also 2.csv" in refusal(tmp_path, **COLUMNS)
    (tmp_path / "README.md").unlink()
    assert read(tmp_path / "**" / "*", **COLUMNS).dense.sum() == 7


def test_a_list_is_one_table_with_each_file_once(tmp_path):
    files = [write(tmp_path / "1.csv", "a;b;v\n1;1;2\n"), part(tmp_path / "x.pq", v=3, b=1, a=1)]
    assert read(files, **COLUMNS, sep=";").by_label == {(1, 1): 5}
    assert "1.csv is named twice" in refusal([*files, tmp_path / "*.csv"], **COLUMNS)
    assert "none.csv does not exist" in refusal([*files, "none.csv"], **COLUMNS)
    assert "Expected a path" in refusal([], **COLUMNS)


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    write(table / "_delta_log" / f"{version:020}.json", "\n".join(map(json.dumps, actions)))


def test_a_delta_table_gives_its_live_rows(tmp_path):
    names = ["a=1/old.parquet", "a=1/new one.parquet", "a=2/kept.parquet", "a=2/aborted.parquet"]
    for at, name in enumerate(names):
        part(tmp_path / name, b=1, v=2**at)
    old, new, kept, _ = ({"path": name.replace(" ", "%20")} for name in names)
    commit(tmp_path, 0, {"add": old}, {"add": kept})
    commit(tmp_path, 1, {"remove": old}, {"add": new})
    live = {(1, 1): 2, (2, 1): 4}
    for name in (tmp_path, tmp_path / "*" / "*.parquet"):
        assert read(name, **COLUMNS).by_label == live
    (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    assert "lacks a version" in refusal(tmp_path, **COLUMNS)
    checkpoint = tmp_path / "_delta_log" / f"{0:020}.checkpoint.parquet"
    parquet.write_table(pa.table({"add": [old, kept]}), checkpoint)
    assert read(tmp_path, **COLUMNS).by_label == live
    commit(tmp_path, 2, {"add": kept | {"deletionVector": {"cardinality": 1}}}, {"remove": kept})
    assert "deletion vectors" in refusal(tmp_path, **COLUMNS)
    commit(tmp_path, 2, {"add": {"path": "a=3/lost.parquet"}})
    assert "lacks its file a=3/lost.parquet" in refusal(tmp_path, **COLUMNS)


def test_tables_and_text_are_read_at_urls(place, tmp_path):
    frame = pd.DataFrame({"a": ["x", "y"], "b": [1, 2], "v": [1.5, 2.5]})
    np.save(tmp_path / "x.npy", np.eye(2))
    files = {
        "t/a=x/0.parquet": frame[:1].drop(columns="a").to_parquet(),
        "t/a=y/0.parquet": frame[1:].drop(columns="a").to_parquet(),
        "t/_SUCCESS": b"",
        "one[1].parquet": frame.to_parquet(),
        "1.csv.gz": gzip.compress(frame[:1].to_csv().encode()),
        "2.csv.gz": gzip.compress(frame[1:].to_csv().encode()),
        "x.tns": b"1 1 1.5\n2 2 2.5\n",
        "x.npy": (tmp_path / "x.npy").read_bytes(),
        "bad.csv": b"a,b,v\nx,1,many\n",
    }
    filesystem, root = fsspec.core.url_to_fs(place, skip_instance_cache=True)
    for name, content in files.items():
        filesystem.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(f"{root}/{name}", content)
    for name in ("t", "one[1].parquet", "*.csv.gz", "x.tns"):
        options = {} if name == "x.tns" else COLUMNS
        tensor = sw.ingest(f"{place}/{name}", tmp_path / "x.zarr", overwrite=True, **options)
        assert tensor.to_numpy().tolist() == [[1.5, 0], [0, 2.5]]
    assert read(f"{place}/x.npy").dense.tolist() == [[1, 0], [0, 1]]
    assert "bad.csv, line 2" in refusal(f"{place}/bad.csv", **COLUMNS)
    assert "none.csv does not exist" in refusal(f"{place}/none.csv", **COLUMNS)


def test_what_cannot_be_rows_of_a_parquet_table_is_left_out_in_one_note(tmp_path, caplog):
    part(tmp_path / "t" / "1.parquet", a=1, b=1, v=1)
    part(tmp_path / "t" / "1.parquet.bak", a=1, b=1, v=1)
    for name, text in {"notes.txt": "from Monday", "a.csv": "a,name\n1,x", "k.xlsx": "\0"}.items():
        write(tmp_path / "t" / name, text)
    assert sw.ingest(tmp_path / "t", tmp_path / "x", **COLUMNS).to_numpy().tolist() == [[1]]
    assert caplog.text.count("left out 1.parquet.bak, a.csv, k.xlsx, notes.txt") == 1
    write(tmp_path / "t" / "000000_0", "2\x011\x015\n")
    assert "and also 000000_0" in refusal(tmp_path / "t", **COLUMNS)


def test_a_copy_beside_parquet_is_left_out_but_other_rows_are_not(tmp_path, caplog):
    days = pd.to_datetime(["2024-01-31", "2024-02-01", "2024-02-02"])
    frame = pd.DataFrame({"a": ["x, y", "z", "z"], "b": days, "v": np.float32([0.1, 2, 3])})
    frame[:2].to_parquet(tmp_path / "0.parquet")
    frame[2:].to_parquet(tmp_path / "1.parquet", index=True)
    frame.to_csv(tmp_path / "source.csv.gz")
    frame[2:].to_csv(tmp_path / "1.csv", sep=";", decimal=",", index=False)
    assert read(tmp_path, **COLUMNS).dense.sum() == float(frame.v[0]) + 5
    assert "left out 1.csv, source.csv.gz" in caplog.text
    frame.assign(v=[0.1, 7, 3]).to_csv(tmp_path / "0.csv", index=False)
    assert "and also 0.csv" in refusal(tmp_path, **COLUMNS)


def test_a_table_is_read_through_a_chain_of_file_systems(tmp_path):
    fsspec.filesystem("memory").pipe_file(key := f"/{tmp_path.name}/x.csv", b"a,b,v\n1,2,3\n")
    tensor = sw.ingest(f"simplecache::memory:/{key}", tmp_path / "x", **COLUMNS)
    assert tensor.to_numpy().tolist() == [[3]]


def test_parquet_that_is_read_ahead_keeps_its_rows_and_their_numbers(tmp_path):
    frame = pd.DataFrame({"a": np.arange(5000) % 7, "b": "x", "v": np.arange(5000.0)})
    frame.to_parquet(path := tmp_path / "x.parquet")
    sums = read(path, memory=10**6, **COLUMNS).dense[:, 0]
    assert sums.tolist() == frame.groupby("a").v.sum().tolist()
    frame.assign(v=frame.v.mask(frame.v == 2345)).to_parquet(path)
    assert "row 2345 " in refusal(path, memory=10**6, **COLUMNS)
