import os

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import added_memory, with_zeros

import slabwise as sw
from slabwise.engine.workspace import Workspace
from slabwise.readers.inputs import SparseInput
from slabwise.readers.storing.saving import write_input

X = with_zeros((50, 60, 70))
NO_ENTRIES = sparse.COO(np.zeros((0, 0, 0)))


def tiny(scratch=None, threads=2):
    return sw.Engine(memory="1.1MB", threads=threads, scratch=scratch)


class Sliceable:
    """The least that a source must be. It counts the cells that it gives."""

    def __init__(self, x):
        self.x, self.shape, self.dtype, self.reads = x, x.shape, x.dtype, []

    def __getitem__(self, key):
        self.reads.append(self.x[key].size)
        return self.x[key]


def npy(x, folder):
    np.save(folder / "x.npy", x)
    return folder / "x.npy"


SOURCES = {
    "array": lambda _: X,
    "big-endian": lambda _: X.astype(">f8"),
    "npy": lambda folder: npy(X, folder),
    "fortran npy": lambda folder: npy(np.asfortranarray(X), folder),
    "reversed memmap": lambda folder: np.load(npy(X[::-1], folder), mmap_mode="r")[::-1],
    "dask": lambda _: da.from_array(X, ((7, 30, 13), (60,), (11, 1, 29, 29))),
    "sparse dask": lambda _: da.from_array(X, (30, 60, 25)).map_blocks(sparse.COO, meta=NO_ENTRIES),
    "zarr": lambda folder: zarr.create_array(folder / "z", data=X, chunks=(50, 7, 70)),
    "sliceable": lambda _: Sliceable(X),
    "store": lambda folder: sw.save_tensor(X, folder / "first", slab_mode=1),
    "sparse store": lambda folder: sw.save_tensor(sparse.COO(X), folder / "first", slab_mode=1),
}


@pytest.mark.parametrize("slab_mode", [0, 2])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_is_copied_under_a_small_budget(name, slab_mode, tmp_path):
    engine = tiny(tmp_path / "scratch")
    tensor = sw.save_tensor(
        SOURCES[name](tmp_path), tmp_path / "x", slab_mode=slab_mode, engine=engine
    )
    np.testing.assert_array_equal(tensor.to_numpy(), X, strict=True)
    assert tensor.slab_mode == slab_mode
    assert not list(tmp_path.glob("scratch/*"))


def test_a_source_in_the_wrong_order_is_read_once_in_small_blocks(tmp_path):
    source = Sliceable(X)
    sw.save_tensor(source, tmp_path / "x", engine=tiny())
    assert sum(source.reads) == X.size
    assert 8 * max(source.reads) < 200_000


def test_misaligned_dask_chunks_are_written_rightly_every_time(tmp_path):
    source = da.from_array(X[:20], (9, 25, 31))
    for _ in range(20):
        tensor = sw.save_tensor(source, tmp_path / "x", overwrite=True, engine=tiny())
        np.testing.assert_array_equal(tensor.to_numpy(), X[:20])


@pytest.mark.parametrize(("shape", "mode"), [((50, 60, 70), 1), ((150, 160, 3), 2), ((4, 5), 0)])
def test_an_iterator_that_reuses_its_array_is_copied(shape, mode, tmp_path):
    x = with_zeros(shape)

    def slices():
        buffer = np.empty_like(x.take(0, mode))
        return (x.take(k, mode, out=buffer) for k in range(shape[mode]))

    sw.save_tensor(slices(), tmp_path / "x", slab_mode=mode, engine=tiny())
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "x", mode="r")["data"], x)


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float32"])
def test_narrow_types_stay_so_on_disk(kind, dtype, tmp_path):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype)
    np.testing.assert_array_equal(
        sw.save_tensor(kind(x), tmp_path / "x").to_numpy(), x, strict=True
    )


def test_duplicates_are_summed_without_wrapping_and_listed_zeros_stay(tmp_path, caplog):
    entries = (np.array([200, 200, 0], np.uint8), ([0, 0, 1], [1, 1, 1]))
    tensor = sw.save_tensor(scipy.sparse.coo_array(entries), tmp_path / "x")
    assert (tensor[0, 1], tensor.nnz) == (400, 2)
    assert "Summed 1 duplicate" in caplog.text


@pytest.mark.parametrize("length", [9, 100_000], ids=["narrow keys", "wide keys"])
@given(
    seed=st.integers(0, 99),
    n=st.sampled_from([0, 1, 500, 30_000]),
    mode=st.integers(0, 3),
    ordered=st.booleans(),
)
def test_the_external_sort_equals_a_sort_in_memory(
    tmp_path_factory, length, seed, n, mode, ordered
):
    rng, shape = (
        np.random.default_rng(seed),
        (3000, length, length, 2**32 - 1 if mode < 3 else length),
    )
    coords = np.column_stack([rng.choice(rng.integers(side, size=12), n) for side in shape])
    coords, values = coords[np.lexsort(coords.T)] if ordered else coords, rng.standard_normal(n)
    batches = zip(np.array_split(coords, 7), np.array_split(values, 7), strict=True)
    path = tmp_path_factory.mktemp("sorted") / "x"
    with Workspace(2_700_000, 2) as workspace:
        write_input(SparseInput(shape, batches, values.dtype), path, workspace, slab_mode=mode)
    group, order = zarr.open_group(path, mode="r"), [mode, *(m for m in range(4) if m != mode)]
    cells, which = np.unique(coords[:, order], axis=0, return_inverse=True)
    np.testing.assert_array_equal(
        np.repeat(range(shape[mode]), np.diff(group["offsets"][:])), cells[:, 0]
    )
    np.testing.assert_array_equal(group["coords"][:], cells[:, 1:])
    np.testing.assert_allclose(group["values"][:], np.bincount(which, values), atol=1e-12)


def test_a_poor_last_mode_is_passed_over_with_a_note(tmp_path, caplog):
    assert sw.save_tensor(np.ones((30, 30, 2)), tmp_path / "small").slab_mode == 2
    assert sw.save_tensor(np.ones((300, 300, 2)), tmp_path / "thin").slab_mode == 0
    assert "along mode 0" in caplog.text


def infinite():
    x = np.ones((3, 4, 5))
    x[2, 1, 3] = np.inf
    return x


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (infinite(), {}, r"Cell \(2, 1, 3\) is infinite"),
        (sparse.COO(infinite()), {}, r"Cell \(2, 1, 3\) is infinite"),
        (sparse.COO(np.full((2, 2), np.nan)), {}, r"Cell \(0, 0\) is NaN"),
        (np.ones((2, 2), complex), {}, "complex"),
        (np.array([["a"]]), {}, "not numeric"),
        (np.ones(3), {}, "at least 2 modes"),
        (np.ones((3, 0)), {}, "Mode 1 is empty"),
        (np.full((2, 2), 0.5), {"dtype": "int8"}, "0.5 cannot be stored as int8"),
        (np.full((2, 2), 1e200), {"dtype": "float32"}, "cannot be stored as float32"),
        (iter([np.ones(2, "f4"), np.full(2, 0.1)]), {}, "would be rounded"),
        (iter([scipy.sparse.eye_array(2)]), {}, "no dense array"),
        (np.ones((2, 2)), {"labels": [{"a", "b"}, None]}, "no order"),
        (iter([]), {}, "no slices"),
        (iter([np.ones(2, int), np.full(2, 0.5)]), {}, "0.5 cannot be stored as int64"),
        (iter([np.ones(2), np.ones(3)]), {}, "Slice 1 has the shape"),
        (np.ones((2, 2)), {"slab_mode": 2}, "slab_mode=2"),
        (np.ones((2, 2)), {"mode_names": ["a", "a"]}, "2 different strings"),
        (np.ones((2, 2)), {"labels": [["a"], None]}, "length 2, but 1 labels"),
        (np.ones((2, 2)), {"engine": sw.Engine(memory=100)}, "budget of at least"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(source, options, message, tmp_path):
    with pytest.raises(sw.InputError, match=message):
        sw.save_tensor(source, tmp_path / "x", **options)
    assert not os.listdir(tmp_path)


def test_the_budget_holds_for_a_file_in_the_wrong_order_and_for_sorting(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((200, 200, 500)))
    warm_up = (
        "import scipy.sparse; sw.save_tensor(np.ones((2, 2)), sys.argv[1] + '/warm')\n"
        "rng, engine = np.random.default_rng(0), sw.Engine(memory='30MB', threads=2)\n"
        "cells = rng.integers(9000, size=(2, 5_000_000))\n"
        "entries = scipy.sparse.coo_array((np.ones(5_000_000), cells))"
    )
    work = (
        "sw.save_tensor(sys.argv[1] + '/x.npy', sys.argv[1] + '/dense', engine=engine)\n"
        "sw.save_tensor(entries, sys.argv[1] + '/sparse', engine=engine)"
    )
    assert added_memory(warm_up, work, tmp_path) < 35e6


def test_labels_for_one_mode_leave_the_others_their_own(tmp_path):
    first = sw.save_tensor(np.eye(2), tmp_path / "a", labels=[["x", "y"], [1, 2]])
    second = sw.save_tensor(first, tmp_path / "b", labels={1: [3, 4]})
    assert [own.tolist() for own in second.labels] == [["x", "y"], [3, 4]]
    assert sw.save_tensor(first, tmp_path / "c", labels={0: None}).labels[0] is None
