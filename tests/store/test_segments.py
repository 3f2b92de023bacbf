"""An appended store: its format, and that it changes in one step."""

import contextlib
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sparse
import zarr
from support import KILLED, assert_same_model, planted, run_forked

import slabwise as sw
from slabwise.store import segments
from slabwise.store.location import Folder, Remote, locate

FIXTURES = Path(__file__).parent / "fixtures"
X = planted((4, 5, 12), 2, noise=0.1)
NEXT = np.datetime64("2030-01-01")
SWEEPS = {"n_iter_max": 4, "tol": 0, "init": "random"}


def by_plain_zarr(path):
    """As docs/formats.md says."""
    group = zarr.open_group(path, mode="r")
    x = np.zeros(group.attrs["shape"], group.attrs["dtype"])
    by_slice = np.moveaxis(x, group.attrs["slab_mode"], 0)
    for k, (number, first, count, _) in enumerate(group[group.attrs["index"]][:]):
        own, rows = group.attrs["segments"][number]["path"], slice(first, first + count)
        if group.attrs["kind"] == "dense":
            by_slice[k] = group[f"{own}data"][:].take(first, group.attrs["slab_mode"])
        else:
            by_slice[k][tuple(group[f"{own}coords"][rows].T)] = group[f"{own}values"][rows]
    arrays = group.attrs["label_arrays"]["2"]
    return x, np.concatenate([group[path][:] for path, _ in arrays]).tolist()


def grow_fixture(kind, path):
    """The outer product of [1, 2], [1, 3] and [1, 5, 7] gets a slice for 11, and more if sparse."""
    shutil.copytree(FIXTURES / "v1" / kind, path)
    if kind == "dense":
        return sw.append(path, 11 * np.outer([1, 2], [1, 3]), labels={"when": [NEXT]})
    when = sw.open_tensor(path).labels[2][0]
    frame = pd.DataFrame({"who": ["ann", "cy"], "where": 20, "when": [when, NEXT], "n": [10, 11]})
    with pytest.raises(sw.InputError, match="does not record how"):
        sw.append(path, frame)
    return sw.append(path, frame, value="n")


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_a_store_of_format_1_grows_into_format_2_which_plain_zarr_reads(kind, tmp_path):
    expected = np.einsum("i,j,k->ijk", [1, 2], [1, 3], [1, 5, 7, 11 * (kind == "dense")])
    if kind == "sparse":
        expected = np.pad(expected, [(0, 1), (0, 0), (0, 0)])
        expected[0, 1, 0], expected[2, 1, 3] = 13, 11
    for tensor in grow_fixture(kind, tmp_path / kind), sw.open_tensor(FIXTURES / "v2" / kind):
        tensor.verify()
        np.testing.assert_array_equal(tensor.to_numpy(), expected)
        assert tensor.labels[0].tolist() == ["ann", "bo", "cy"][: len(expected)]
        x, labels = by_plain_zarr(tensor.path)
        np.testing.assert_array_equal(x, expected)
        assert labels == tensor.labels[2].tolist()


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_a_running_fit_keeps_its_view_while_segments_are_merged(place, kind):
    sw.save_tensor(kind(X[..., :7]), place)
    before, slices = sw.append(place, kind(X[..., 7:8])), iter(range(8, 12))
    unread = sw.open_tensor(place)

    def append(_):
        sw.append(place, kind(X[..., next(slices)]))

    model = sw.cp(before, 2, callback=append, **SWEEPS)
    assert_same_model(model, sw.cp(unread, 2, **SWEEPS))
    np.testing.assert_array_equal(unread.to_numpy(), X[..., :8])
    np.testing.assert_array_equal((grown := sw.open_tensor(place)).to_numpy(), X)
    assert len(grown._header["segments"]) == 3


def test_what_is_out_of_use_is_removed_after_a_week(tmp_path, monkeypatch):
    path = tmp_path / "x"
    sw.save_tensor(X[..., :1], path, labels={2: [0]})
    views = [sw.append(path, X[..., k], labels={2: [k]}) for k in range(1, 6)]
    (path / "segments/mine.txt").write_text("")
    monkeypatch.setattr(segments, "KEPT_SECONDS", 0)
    tensor = sw.append(path, X[..., 6], labels={2: [6]})
    assert len(os.listdir(path / "segments")) == 3 + 2 + 2  # slices, labels and index, two files
    np.testing.assert_array_equal(tensor.to_numpy(), X[..., :7])
    for read in views[0].to_numpy, lambda: views[0].labels:
        with pytest.raises(sw.StoreError, match="Open it again"):
            read()


def test_late_events_leave_no_large_segment_mostly_unused(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "LARGE_BYTES", 1)
    sw.ingest(pd.DataFrame({"a": [0], "day": 0}), tmp_path / "x", modes=["a", "day"])
    for day in range(1, 9):
        window = [(a, k) for a in range(4) for k in range(max(day - 3, 1), day + 1)]
        tensor = sw.append(tmp_path / "x", pd.DataFrame(window, columns=["a", "day"]))
    assert tensor[0].todense().tolist() == [1, 4, 4, 4, 4, 4, 3, 2, 1]
    assert sum(segment["nnz"] for segment in tensor._header["segments"]) <= 2 * tensor.nnz


def test_an_append_opens_no_segment_that_it_has_no_need_of(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "LARGE_BYTES", 1)
    sw.ingest(pd.DataFrame({"a": [0], "day": 0}), tmp_path / "x", modes=["a", "day"])
    for day in (1, 2, 3):
        tensor = sw.append(tmp_path / "x", pd.DataFrame({"a": [0], "day": day}))
    for segment in tensor._header["segments"][:3]:
        shutil.rmtree(tmp_path / "x" / segment["path"] / "values")
    tensor = sw.append(tmp_path / "x", pd.DataFrame({"a": 0, "day": [3, 4]}))
    assert tensor[0, 3:].todense().tolist() == [2, 1]
    with pytest.raises(sw.StoreError, match="values/c/0 is missing"):
        tensor.to_numpy()


def files_in(location):
    names = location.names() if not str(location).endswith(".json") else None
    return {name: files_in(location.child(name)) for name in names or () if name != "c"}


@pytest.mark.slow
@pytest.mark.parametrize(("root", "n_appends"), [("disk", 0), ("memory", 3)])
def test_a_disk_that_fills_at_any_write_leaves_the_old_store(
    tmp_path, monkeypatch, root, n_appends
):
    path = tmp_path / "x" if root == "disk" else f"memory://{tmp_path.name}"
    kind, length = Folder if root == "disk" else Remote, 1 + n_appends
    sw.save_tensor(sparse.COO(X[..., :1]), path)
    for k in range(1, length):
        sw.append(path, X[..., k])
    write, files, room = kind.write, files_in(locate(path)), [0]

    def write_if_room(self, key, *pieces):
        room[0] -= 1
        write(self, key, *(pieces if room[0] >= 0 else ()))
        if room[0] < 0:
            with self.reporting("write"):
                raise OSError(errno.ENOSPC, "No space left on device")

    def put_if_room(self, key, *pieces):
        room[0] -= 1
        if room[0] < 0:
            raise sw.StoreError("No space left on device")
        write(self, key, *pieces)

    monkeypatch.setattr(kind, "write", write_if_room if root == "disk" else put_if_room)
    for room[0] in range(100):
        with contextlib.suppress(sw.StoreError):
            sw.append(path, X[..., length])
            break
        assert files_in(locate(path)) == files
        np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), X[..., :length])
    np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), X[..., : length + 1])


def test_after_each_write_but_the_last_the_store_is_the_old_one(place, monkeypatch):
    """So it is if the writer is killed there."""
    sw.save_tensor(X[..., :3], place, labels={2: range(3)})
    kind, lengths = type(locate(place)), []

    def write(self, key, *pieces, write=kind.write):
        lengths.append(len(sw.open_tensor(place).labels[2]))
        write(self, key, *pieces)

    monkeypatch.setattr(kind, "write", write)
    assert sw.append(place, X[..., 3], labels={2: [3]}).shape[2] == 4
    assert set(lengths) == {3}


@pytest.mark.slow
def test_a_killed_append_leaves_the_old_store_and_the_next_one_tidies_up(tmp_path):
    sw.save_tensor(X[..., :3], path := tmp_path / "x")
    code = (
        "import os, sys, numpy as np, slabwise as sw\n"
        "append, os.replace = sw.append, lambda *_: os.kill(os.getpid(), 9)\n"
        "append(sys.argv[1], np.ones((4, 5, 2)))"
    )
    assert run_forked(code, path).returncode == KILLED
    np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), X[..., :3])
    np.testing.assert_array_equal(sw.append(path, X[..., 3:]).to_numpy(), X)
    assert sorted(os.listdir(path)) == ["data", "segments", "zarr.json"]
    assert len(os.listdir(path / "segments")) == 3
    assert sw.save_tensor(X[0], path, overwrite=True).shape == (5, 12)


def test_of_two_appends_at_once_none_is_lost_in_silence(place):
    barrier, taken = threading.Barrier(2, timeout=20), [0]
    sw.save_tensor(np.zeros((2, 1)), place)

    def append(number):
        barrier.wait()
        with contextlib.suppress(sw.InputError):
            sw.append(place, np.full((2, 1), float(number)))
            return number

    def slices():
        with pytest.raises(sw.InputError, match="Another process is writing"):
            sw.append(place, np.ones((2, 1)))
        yield np.full(2, 9.0)

    for numbers in [(1, 2), (3, 4)]:
        with ThreadPoolExecutor(2) as pool:
            taken += (winners := list(filter(None, pool.map(append, numbers))))
        assert winners
    assert sorted(sw.append(place, slices())[0]) == [*taken, 9]


@pytest.mark.slow
def test_workers_read_an_appended_store(tmp_path, client):
    sw.save_tensor(sparse.COO(X[..., :5]), tmp_path / "x")
    tensor = sw.append(tmp_path / "x", sparse.COO(X[..., 5:]))
    on_cluster = sw.cp(tensor, 2, engine=sw.Engine(client), **SWEEPS)
    assert_same_model(on_cluster, sw.cp(sw.save_tensor(tensor, tmp_path / "y"), 2, **SWEEPS))
