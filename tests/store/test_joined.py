"""Sources made of other sources' slices."""

import pickle

import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from support import with_zeros

import slabwise as sw
from slabwise.engine.windows import BoxReader
from slabwise.store import boxes, joined
from slabwise.store.borrowed import ArraySource
from slabwise.store.sources import SparseSource
from slabwise.store.tensor import source_of

X = with_zeros((40, 5, 6)) * (np.arange(40) % 7 > 0)[:, None, None]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("slabwise.store.sparse.CHUNK_ENTRIES", 100)
        patch.setattr("slabwise.store.dense.CHUNK_BYTES", 1700)
        stores = [
            sw.save_tensor(kind(X), path, slab_mode=0)
            for kind in (np.asarray, sparse.COO)
            for path in (folder / kind.__name__, f"memory://{folder.name}/{kind.__name__}")
        ]
    return [ArraySource(X), *map(source_of, stores)]


@given(st.sets(st.integers(0, 39), min_size=1), st.integers(0, 39), st.sampled_from([20, 100, 999]))
def test_a_choice_of_slices_reads_as_numpy_indexes(sources, some, first, cells):
    indices = sorted(some | set(range(first, 40)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joined, "_SHORT_BYTES", 500)
        patch.setattr(joined, "_NEAR_ENTRIES", 50)
        for source in sources:
            chosen = pickle.loads(pickle.dumps(joined.some_slices(source, indices)))
            found = np.zeros(chosen.shape)
            for slab in BoxReader(chosen, cells).parts(boxes.whole(chosen.extents)):
                if isinstance(chosen, SparseSource):
                    found[tuple(chosen.coordinates(slab).T)] += slab.values
                else:
                    found[slab.box] += slab.cells
            np.testing.assert_array_equal(found, X[indices])
            if isinstance(chosen, SparseSource):
                assert chosen.survey.norm == pytest.approx(np.linalg.norm(found))


def test_long_runs_are_cut_where_their_chunks_end_and_so_are_not_copied(sources, monkeypatch):
    monkeypatch.setattr(joined, "_SHORT_BYTES", 500)
    for source in sources[1], sources[3]:
        chosen = joined.some_slices(source, [*range(3, 18), *range(22, 40)])
        slabs = list(BoxReader(chosen, 10**6).parts(boxes.whole(chosen.extents)))
        assert len(slabs) > 4
        assert not any(slab[-1].flags.writeable for slab in slabs)
