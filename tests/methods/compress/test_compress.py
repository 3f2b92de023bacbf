import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from support import added_memory, einsum_compress, with_zeros

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.methods.compress import dense_blocks, sparse_trees
from slabwise.methods.compress.passes import compress_source
from slabwise.readers.opening import open_input

FORMS = {"dense": np.asarray, "sparse": sparse.COO.from_numpy}


def matrices_for(shape, widths, seed=1):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(pair) for pair in zip(widths, shape, strict=True)]


def assert_compresses(tensor, x, matrices, **options):
    result = sw.compress(tensor, matrices, **options)
    np.testing.assert_allclose(result, einsum_compress(x, matrices), rtol=0, atol=1e-10)
    assert result.flags.c_contiguous


@pytest.mark.parametrize("form", FORMS)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 9)), min_size=2, max_size=5),
    st.sampled_from([0.0, 0.05, 0.5, 1.0]),
    st.sampled_from(["float64", "float32", "int16", "bool"]),
    st.sampled_from([7, 40, 1 << 17]),
)
def test_compress_equals_einsum(form, sides, density, dtype, piece):
    shape, widths = zip(*sides, strict=True)
    x = (3 * with_zeros(shape, density)).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_trees, "TREE_ENTRIES", 5 * piece)
        patch.setattr(sparse_trees, "_BATCH_CELLS", piece)
        patch.setattr(dense_blocks, "_BLOCK_CELLS", piece)
        assert_compresses(FORMS[form](x), x, matrices_for(shape, widths))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slab_mode", [0, 1, 2])
def test_a_store_gives_the_same_along_any_slab_mode(tmp_path, form, slab_mode):
    x = with_zeros((9, 14, 11))
    store = sw.save_tensor(FORMS[form](x), tmp_path / "x", slab_mode=slab_mode)
    engine = sw.Engine(threads=2, slices_per_task=2)
    assert_compresses(store, x, matrices_for(x.shape, (3, 9, 4)), engine=engine)


@pytest.mark.parametrize("widths", [(3, 4, 9), (9, 3, 4), (4, 9, 3)])
def test_large_blocks_and_strided_views(widths):
    x = with_zeros((70, 80, 180))[::-1, :, ::2].transpose(1, 2, 0)
    assert_compresses(x, x, matrices_for(x.shape, widths))


@pytest.mark.parametrize("form", FORMS)
def test_twenty_replicas_take_one_read(form):
    x = with_zeros((8, 9, 10))
    replicas = [matrices_for(x.shape, (2 + n % 3, 3, 4), seed=n) for n in range(20)]
    with open_session(sw.Engine(threads=2, slices_per_task=3)) as session:
        source = open_input(FORMS[form](x), session).source
        read, spans = source.read, []
        source.read = lambda wanted: read([spans.append(span) or span for span in wanted])
        compress_source(source, replicas, session)
    assert session.n_reads == 1
    assert sum(map(source.span_cells, spans)) == source.n_cells
    for result, matrices in zip(
        sw.compress_replicas(FORMS[form](x), replicas), replicas, strict=True
    ):
        np.testing.assert_allclose(result, einsum_compress(x, matrices), atol=1e-10)


def test_sparse_work_does_not_depend_on_the_cells():
    shape, rng = (100_000, 200_000, 300_000), np.random.default_rng(0)
    coords, values = rng.integers(0, 100_000, (3, 50)), rng.standard_normal(50)
    u, v, w = matrices = matrices_for(shape, (2, 3, 4))
    expected = np.einsum(
        "e,ae,be,ce->abc", values, u[:, coords[0]], v[:, coords[1]], w[:, coords[2]]
    )
    np.testing.assert_allclose(sw.compress(sparse.COO(coords, values, shape), matrices), expected)


@pytest.mark.parametrize("form", FORMS)
def test_on_a_cluster(tmp_path, client, form):
    x = with_zeros((9, 14, 11))
    for tensor in (FORMS[form](x), sw.save_tensor(FORMS[form](x), tmp_path / "x")):
        assert_compresses(tensor, x, matrices_for(x.shape, (3, 2, 4)), engine=sw.Engine(client))


def test_slices_larger_than_the_budget_are_cut(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 1800, 1800))
    np.save(tmp_path / "x.npy", x)
    matrices, engine = matrices_for(x.shape, (2, 4, 4)), sw.Engine(memory="16MB")
    assert_compresses(tmp_path / "x.npy", x, matrices, engine=engine)
    call = (
        "sw.compress({}, [np.ones((4, n)) for n in (2, 1800, 1800)], engine=sw.Engine(memory={}))"
    )
    warm_up = call.format("np.ones((2, 1800, 1800))", None)
    assert added_memory(warm_up, call.format("sys.argv[1]", 16e6), tmp_path / "x.npy") < 16e6


def test_the_result_is_float32_only_if_everything_is():
    x, ones = np.ones((2, 2), np.float32), np.ones((1, 2), np.float32)
    assert sw.compress(x, [ones, ones]).dtype == np.float32
    assert sw.compress(x, [ones, ones.astype(float)]).dtype == np.float64
    with pytest.raises(sw.InputError, match="overflows float32"):
        sw.compress(1e38 * x, [ones, ones])


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([np.ones((1, 2))], "list of 2 matrices"),
        ([np.ones((1, 2)), np.ones((3, 1))], r"matrices\[1\].*\(L, 3\).*Transpose"),
        ([np.ones((0, 2)), np.ones((1, 3))], r"matrices\[0\] has the shape"),
        ([np.full((1, 2), np.nan), np.ones((1, 3))], "NaN"),
        ([np.ones((1, 2), complex), np.ones((1, 3))], "complex"),
        ([np.full((1, 2), 1e200), np.full((1, 3), 1e200)], "overflows"),
    ],
)
def test_bad_matrices_are_refused(matrices, message):
    with pytest.raises(sw.InputError, match=message):
        sw.compress(np.ones((2, 3)), matrices)


def test_bad_replicas_are_named():
    good = [np.ones((1, 2)), np.ones((1, 3))]
    with pytest.raises(sw.InputError, match="one or more"):
        sw.compress_replicas(np.ones((2, 3)), [])
    with pytest.raises(sw.InputError, match=r"replicas\[1\]\[0\]"):
        sw.compress_replicas(np.ones((2, 3)), [good, good[::-1]])


def test_a_missing_cell_is_named():
    x = np.ones((2, 3))
    x[1, 2] = np.nan
    with pytest.raises(sw.InputError, match=r"\(1, 2\)"):
        sw.compress(x, [np.zeros((1, 2)), np.zeros((1, 3))])


def test_a_result_beyond_the_budget_is_refused():
    with pytest.raises(sw.InputError, match=r"500 × 500 × 500 needs a memory budget"):
        sw.compress(np.ones((2, 2, 2)), [np.ones((500, 2))] * 3, engine=sw.Engine(memory="100MB"))
