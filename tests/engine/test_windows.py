import threading

import numpy as np
import pytest
import sparse

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.engine.threads import spread
from slabwise.engine.windows import BoxReader, SourceArray
from slabwise.readers.opening import cut_along, open_input
from slabwise.store.tensor import source_of

X = np.arange(6 * 7 * 8.0).reshape(6, 7, 8)


def test_the_parts_of_a_box_are_small_and_cover_it_once(tmp_path):
    source = source_of(sw.save_tensor(X, tmp_path / "x", slab_mode=0))
    box, seen = (slice(1, 5), slice(2, 7), slice(3, 6)), np.zeros_like(X)
    for part, cells in BoxReader(source, 20).parts(box):
        assert cells.size <= 20
        seen[part] += cells
    assert seen.sum() == X[box].sum()
    np.testing.assert_array_equal(seen[box], X[box])


def test_a_copy_is_cut_along_the_mode_that_was_asked_for(tmp_path):
    with open_session(None) as session:
        dense = cut_along(source_of(sw.save_tensor(X, tmp_path / "x")), 1, session)
        listed = cut_along(open_input(sparse.COO(X), session).source, 1, session)
        assert dense.slab_mode == listed.slab_mode == 1
        whole = tuple(slice(0, n) for n in X.shape)
        np.testing.assert_array_equal(SourceArray(dense, 50)[whole], X)
        (slab,) = listed.read([listed.span_of(0, listed.n_cells)])
        np.testing.assert_array_equal(X[tuple(listed.coordinates(slab).T)], slab.values)


def test_spread_keeps_the_order_and_raises_a_helper_s_error():
    assert spread(lambda n: n * n, range(50), 3) == [n * n for n in range(50)]
    both = threading.Barrier(2)

    def fail_in_the_helper(_):
        both.wait(10)
        if threading.current_thread() is not threading.main_thread():
            raise KeyError

    with pytest.raises(KeyError):
        spread(fail_in_the_helper, range(2), 2)
