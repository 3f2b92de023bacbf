import operator

import numpy as np
import pytest
import scipy.sparse

import slabwise as sw
from slabwise.engine.passes import Pass
from slabwise.engine.settings import open_session
from slabwise.engine.sharded import LocalRows, ShardedRows
from slabwise.store.borrowed import EntriesSource

# The last task's slices are empty, so it is sent nothing.
LINKS = scipy.sparse.csr_array(
    (np.random.default_rng(0).random((40, 40)) < 0.04) * (np.arange(40) < 30)[:, None] * 1.0
)


def multiplied_twice(engine):
    """``LINKS @ LINKS @ start``, its Gram matrix, and the count of rows given to tasks."""

    def multiply(slabs, block, given):
        rows, done = LocalRows(given, block), 0
        for slab in slabs:
            content = slab.values, rows.places(slab.coords[:, 0]), slab.offsets
            part = scipy.sparse.csr_array(content, (len(slab.offsets) - 1, len(rows.rows)))
            block[done : done + part.shape[0]] = part @ rows.rows
            done += part.shape[0]
        return len(rows.rows)

    def build(flow, old, new):
        return new.update(flow, product, old.rows_for(flow, routes))

    product = Pass(multiply, operator.add, whole_slices=True)
    entries = LINKS.indptr.astype(np.int64), LINKS.indices.astype(np.uint32)[:, None], LINKS.data
    source = EntriesSource(LINKS.shape, 0, entries, None)
    with open_session(engine) as session, session.open(session.plan(source, [product], "")) as run:
        rows = ShardedRows(session, np.arange(120.0).reshape(40, 3), range(0, 41, 10))
        routes, spare = rows.routes(run, operator.attrgetter("coords")), rows.spare()
        run.compute(build, rows, spare)
        n_given = run.compute(build, spare, rows)
        return rows.gather(), run.compute(rows.gram), n_given


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tasks_read_the_old_rows_while_they_write_the_new(on_cluster, request):
    where = {"client": request.getfixturevalue("client")} if on_cluster else {"threads": 2}
    matrix, gram, n_given = multiplied_twice(sw.Engine(**where, slices_per_task=10))
    expected = LINKS @ LINKS @ np.arange(120.0).reshape(40, 3)
    assert expected.any()
    np.testing.assert_array_equal(matrix, expected)
    np.testing.assert_array_equal(gram, expected.T @ expected)
    touched = LINKS.toarray().reshape(4, 10, 40).any(axis=1).sum()
    assert n_given == (touched if on_cluster else 4 * 40)
