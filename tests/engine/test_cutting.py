import math
import pickle
import tracemalloc

import numpy as np
import pytest
import sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import with_zeros

import slabwise as sw
from slabwise.engine import cutting
from slabwise.store.borrowed import ArraySource
from slabwise.store.tensor import source_of

sides = st.tuples(*[st.integers(1, 9)] * 3)


@given(sides, sides, st.integers(1, 200), st.integers(1, 5), st.sets(st.integers(1, 8)))
def test_dense_slabs_cover_each_cell_once_and_stay_in_a_chunk(shape, chunks, cells, n_tasks, seams):
    source = ArraySource(np.zeros(shape))
    source.modes, source.extents = (0, 1, 2), shape
    source.chunks = tuple(map(min, chunks, shape))
    source.grid_starts = [0, *sorted(seam for seam in seams if seam < shape[0])]
    cutter, seen = cutting.cutter_for(source), np.zeros(shape, int)
    size = cutter.size(cells, False)
    for spans in cutting.split_tasks(source, cutter.even_tasks(n_tasks, size), 2):
        for box in spans:
            seen[box] += 1
            assert seen[box].size <= size.cells
            origin = max(start for start in source.grid_starts if start <= box[0].start)
            assert not any(box[0].start < start < box[0].stop for start in source.grid_starts)
            for side, chunk, first in zip(box, source.chunks, (origin, 0, 0), strict=True):
                assert (side.start - first) // chunk == (side.stop - 1 - first) // chunk
    assert (seen == 1).all()


@pytest.mark.parametrize("whole_slices", [False, True])
def test_sparse_slabs_that_are_not_listed_cover_each_entry_once(whole_slices, tmp_path):
    x = with_zeros((700, 3, 2))
    source = source_of(sw.save_tensor(sparse.COO(x), tmp_path / "x", slab_mode=0))
    cutter = cutting.cutter_for(source)
    spans = cutter.spans(0, 700, cutter.size(2, whole_slices))
    assert not isinstance(spans, list)
    assert pickle.loads(pickle.dumps(spans)) == list(spans)
    for tasks in (
        cutting.shared_out(spans, 3),
        cutting.split_tasks(source, [spans[:5], spans[5:]], 2),
    ):
        values = [slab.values for task in tasks for slab in source.read(task)]
        np.testing.assert_array_equal(np.concatenate(values), x[x != 0])


def test_a_plan_does_not_grow_with_the_number_of_slabs(tmp_path):
    engine, shape = sw.Engine(memory="200MB", threads=2), (100_000,) * 3
    huge = zarr.create_array(tmp_path / "z", shape=shape, chunks=(100,) * 3, dtype="f8")
    sw.plan_cp(np.ones((3, 3, 3)), 2, engine=engine)
    tracemalloc.start()
    plan = sw.plan_cp(huge, 2, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.peak_memory <= 200e6
    assert peak < 20e6 < math.prod(huge.cdata_shape)


def test_a_shape_beyond_any_disk_is_refused():
    with pytest.raises(sw.InputError, match=r"1\.0e\+27 cells, and the limit"):
        sw.plan_cp(zarr.create_array({}, shape=(10**9,) * 3, chunks=(9, 9, 9), dtype="f8"), 2)
