import re
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from support import added_memory, assert_same_model, einsum_mttkrp, planted, with_zeros

import slabwise as sw
from slabwise.engine import planner
from slabwise.store.chunks import ChunkedArray

FIVE = {"n_iter_max": 5, "tol": 0}


@pytest.fixture
def never_inline(monkeypatch):
    monkeypatch.setattr(planner, "_INLINE_SECONDS", 0)


def smallest_budget(tensor, rank, **options):
    with pytest.raises(sw.InputError, match="needs a memory budget") as refusal:
        sw.plan_cp(tensor, rank, engine=sw.Engine(memory=1), **options)
    return re.search(r"--memory (\S+B)", str(refusal.value))[1]


def lopsided():
    """A sparse tensor with nine tenths of its entries in one slice, and empty slices."""
    x = with_zeros((300, 400, 12), 0.01)
    x[:, :, 5], x[:, :, 6:8] = with_zeros((300, 400), 0.9), 0
    return x


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("stores"), sw.Engine(memory="3MB", threads=1)
    cases = {
        "large slices": (with_zeros((400, 500, 3)), np.asarray, None),
        "chunked slices": (with_zeros((400, 500, 3)), np.asarray, small),
        "many slices": (with_zeros((130, 140, 70)), np.asarray, small),
        "order 4": (with_zeros((30, 40, 50, 6)), np.asarray, None),
        "matrix": (with_zeros((50_000, 6)), np.asarray, None),
        "lopsided": (lopsided(), sparse.COO, small),
        "sparse": (with_zeros((60, 70, 80), 0.3), sparse.COO, small),
    }
    return {
        name: (x, sw.save_tensor(kind(x), folder / name, slab_mode=-1, engine=engine))
        for name, (x, kind, engine) in cases.items()
    }


NAMES = ["large slices", "chunked slices", "many slices", "order 4", "matrix", "lopsided", "sparse"]


@pytest.mark.parametrize("name", NAMES)
def test_every_budget_and_thread_count_gives_one_result(stores, name, never_inline):
    x, tensor = stores[name]
    reference = sw.cp(tensor, 3, engine=sw.Engine(threads=1), **FIVE)
    least = sw.Engine(memory=smallest_budget(tensor, 3, tol=0)).memory
    for threads, memory in [(1, least), (3, least), (2, 3 * least), (3, 12 * least), (7, None)]:
        engine = sw.Engine(threads=threads, memory=memory)
        plan = sw.plan_cp(tensor, 3, tol=0, engine=engine)
        model = sw.cp(tensor, 3, engine=engine, **FIVE)
        assert_same_model(model, reference, 1e-9)
        assert plan.peak_memory <= plan.memory == (memory or plan.memory)
        assert model.n_reads - 5 * plan.n_reads in (0, 1)  # sharding takes one
        if model.n_reads > 5 * plan.n_reads:  # mttkrp gives a whole matrix, so cannot shard
            engine = sw.Engine(threads=threads, memory=2 * memory)
        for mode in range(x.ndim):
            product = sw.mttkrp(tensor, model.factors, mode, engine=engine)
            np.testing.assert_allclose(product, einsum_mttkrp(x, model.factors, mode), atol=1e-10)


@pytest.mark.parametrize("init", ["random", "svd"])
@pytest.mark.parametrize("name", ["large slices", "lopsided"])
def test_the_budget_that_a_refusal_names_is_the_smallest(stores, name, init):
    tensor = stores[name][1]
    enough = sw.Engine(memory=smallest_budget(tensor, 3, init=init))
    assert sw.cp(tensor, 3, init=init, engine=enough, **FIVE).n_iter == 5
    with pytest.raises(sw.InputError, match="needs a memory budget"):
        sw.cp(tensor, 3, init=init, engine=sw.Engine(memory=0.98 * enough.memory))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, engine: sw.scan_ranks(x, [2, 4], n_starts=2, n_iter_max=1, tol=0, engine=engine),
        lambda x, engine: sw.cp(x, 3, **FIVE).residuals(x, 0, engine=engine),
        lambda x, engine: sw.split_half(x, 3, 0, engine=engine, **FIVE),
    ],
    ids=["scan_ranks", "residuals", "split_half"],
)
def test_a_call_of_several_steps_accepts_the_budget_that_it_names(stores, call):
    tensor = stores["many slices"][1]
    with pytest.raises(sw.InputError, match="needs a memory budget") as refusal:
        call(tensor, sw.Engine(memory=1000, threads=1))
    named = re.search(r"--memory (\S+B)", str(refusal.value))[1]
    assert call(tensor, sw.Engine(memory=named, threads=1)) is not None


def test_a_store_s_labels_count_in_the_plan(tmp_path):
    names = [f"{n:0200}" for n in range(10_000)]
    path = sw.save_tensor(np.ones((10_000, 2, 2)), tmp_path / "x", labels={0: names}).path
    least, tensor = sw.Engine(memory=smallest_budget(path, 1)).memory, sw.open_tensor(path)
    tracemalloc.start()
    assert list(tensor.labels[0][:2]) == names[:2]
    taken = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    counted = least - sw.Engine(memory=smallest_budget(tensor, 1)).memory
    assert 2e6 < 0.7 * taken < counted < 1.5 * taken


def test_one_refusal_covers_the_copy_or_the_sort_too():
    x = with_zeros((100, 100, 80))
    for tensor in (da.from_array(x, (100, 100, 40)), sparse.COO(x)):
        enough = sw.Engine(memory=smallest_budget(tensor, 3))
        assert sw.cp(tensor, 3, engine=enough, **FIVE).n_iter == 5


def test_a_thin_view_of_a_mapped_file_keeps_to_the_budget(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((100, 200, 1000)))
    fit = "sw.cp({}[:, :, :4], 3, n_iter_max=2, tol=0, engine=sw.Engine(memory='20MB'))"
    arrays = ("np.ones((100, 200, 5))", "np.load(sys.argv[1], mmap_mode='r')")
    assert added_memory(*map(fit.format, arrays), tmp_path / "x.npy") < 30e6


def test_the_reads_of_a_sweep_follow_the_budget(stores):
    def reads(name, memory):
        return sw.plan_cp(stores[name][1], 3, engine=sw.Engine(threads=1, memory=memory)).n_reads

    assert reads("many slices", None) == 2  # it stays in memory
    assert reads("many slices", "9MB") == 1
    assert reads("many slices", "1.5MB") == 2
    assert reads("large slices", "1.5MB") == 3  # slices are cut
    assert reads("order 4", None) == 2


def test_planning_and_refusing_read_no_cell(stores, monkeypatch):
    monkeypatch.setattr(ChunkedArray, "read", pytest.fail)
    lazy = da.ones((2000, 2000, 20_000), chunks=(2000, 2000, 1)).map_blocks(
        pytest.fail, meta=np.ones(0)
    )
    for tensor in (stores["many slices"][1], lazy):
        assert sw.plan_cp(tensor, 3, engine=sw.Engine(memory="200MB")).peak_memory < 200e6
        with pytest.raises(sw.InputError, match="needs a memory budget"):
            sw.cp(tensor, 5000, engine=sw.Engine(memory="20MB"))


def test_one_task_a_slice_and_a_picture_of_them(tmp_path):
    plan = sw.plan_cp(planted((9, 4, 5), 2), 2, engine=sw.Engine(slices_per_task=1))
    names = [key[0].partition("-")[0] for key in plan.graph]
    assert (names.count("dense_slices"), names.count("merge"), len(names)) == (18, 16, plan.n_tasks)
    plan.visualize(tmp_path / "graph.png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["dense", "npy", "lopsided"])
def test_resident_memory_keeps_to_the_budget(kind, tmp_path):
    path = tmp_path / "x.npy"
    if kind == "npy":
        np.save(path, np.ones((30, 900, 900), np.float32))
    elif kind == "dense":
        sw.save_tensor(iter(np.broadcast_to(1.0, (4, 2000, 2000))), path)
    else:
        coords = np.indices((2500, 2000, 1), np.int32).reshape(3, -1)
        coords[2, ::10] = 1
        entries = sparse.COO(
            coords, np.ones(5_000_000), (2500, 2000, 2), has_duplicates=False, sorted=True
        )
        sw.save_tensor(entries, path, slab_mode=2)
    fit = "sw.cp(sys.argv[1], 3, n_iter_max={}, tol=0, engine=sw.Engine(memory='{}', threads=2))"
    assert added_memory(fit.format(1, "2MB"), fit.format(3, "25MB"), path) < 30e6


@given(st.integers(1, 10**15))
def test_a_size_in_a_message_can_be_pasted_back(n_bytes):
    from slabwise.sizes import bytes_text

    assert n_bytes <= sw.Engine(memory=bytes_text(n_bytes)).memory <= 1.011 * n_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "lots"},
        {"memory": "GB"},
        {"memory": -1},
        {"threads": 0},
        {"client": 4},
        {"scratch": 4},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(sw.InputError, match=next(iter(options))):
        sw.Engine(**options)
