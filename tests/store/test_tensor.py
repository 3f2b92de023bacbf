import pickle

import numpy as np
import pytest
import sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import with_zeros

import slabwise as sw

TINY = sw.Engine(memory="1.1MB", threads=1)


@pytest.fixture(scope="module", params=["dense", "sparse"])
def stored(request, tmp_path_factory):
    """An array, and a store of it in several chunks."""
    x = with_zeros((40, 30, 50))
    source = x if request.param == "dense" else sparse.COO(x)
    path = tmp_path_factory.mktemp("stored") / "x.zarr"
    return x, sw.save_tensor(source, path, slab_mode=1, engine=TINY)


@given(key=hnp.basic_indices((40, 30, 50), allow_ellipsis=True))
def test_indexing_equals_numpy(stored, key):
    x, tensor = stored
    part = tensor[key]
    assert isinstance(part, sparse.COO) == (tensor.is_sparse and x[key].ndim > 0)
    np.testing.assert_array_equal(
        part.todense() if isinstance(part, sparse.COO) else part, x[key], strict=True
    )


@pytest.mark.parametrize("key", [40, (0, 0, 0, 0), [1, 2], None, 1.5])
def test_a_bad_index_is_refused(stored, key):
    with pytest.raises(sw.InputError):
        stored[1][key]


def test_conversions_give_the_data(stored):
    x, tensor = stored
    lazy = tensor.to_dask().compute()
    np.testing.assert_array_equal(lazy.todense() if tensor.is_sparse else lazy, x)
    np.testing.assert_array_equal(tensor.to_numpy(), x)
    np.testing.assert_array_equal(tensor.to_sparse().todense(), x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor)), x)
    assert tensor.nnz == (np.count_nonzero(x) if tensor.is_sparse else x.size)


def test_zarr_alone_reads_a_store(stored):
    x, tensor = stored
    group = zarr.open_group(tensor.path, mode="r")
    assert (group.attrs["format_version"], group.attrs["nnz"]) == (1, tensor.nnz)
    assert group.attrs["norm"] == pytest.approx(np.linalg.norm(x), rel=1e-14)
    if tensor.is_sparse:
        slices = np.repeat(range(30), np.diff(group["offsets"][:]))
        rebuilt, coords = np.zeros_like(x), group["coords"][:]
        rebuilt[coords[:, 0], slices, coords[:, 1]] = group["values"][:]
        assert coords.dtype == np.uint32
    else:
        rebuilt = group["data"][:]
        assert group["data"].chunks[::2] == (40, 50)
    assert group["values" if tensor.is_sparse else "data"].nchunks > 1
    np.testing.assert_array_equal(rebuilt, x)


def test_what_would_not_fit_is_refused(stored, tmp_path):
    with pytest.raises(sw.InputError, match="to_dask"):
        stored[1].to_numpy(engine=sw.Engine(memory="100kB"))
    huge = sw.save_tensor(sparse.COO([[5], [6], [7]], [4.0], (100_000,) * 3), tmp_path / "huge")
    with pytest.raises(sw.InputError, match="8PB"):
        huge.to_numpy()
    assert huge[5, 6, 7] == 4


@given(
    st.lists(st.text(), min_size=2, max_size=2),
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3),
)
def test_labels_come_back_as_they_were(tmp_path_factory, texts, numbers):
    days = np.array(["2024-02-29", "2024-03-01"], "datetime64[s]")
    path = tmp_path_factory.mktemp("labels") / "x"
    labels, names = [texts, numbers, days, None], ["a/b", "<b>", "day", ""]
    sw.save_tensor(np.ones((2, 3, 2, 2)), path, labels=labels, mode_names=names)
    tensor = sw.open_tensor(path)
    assert [None if ls is None else list(ls) for ls in tensor.labels] == [
        texts,
        numbers,
        list(days),
        None,
    ]
    assert tensor.mode_names == tuple(names)
    assert "<b>" not in tensor._repr_html_()
    assert zarr.open_group(path, mode="r")["labels/1"][:].tolist() == numbers


def test_what_is_read_is_a_plain_buffer_for_c_extensions(tmp_path):
    tensor = sw.save_tensor(np.ones((2, 3, 4)), tmp_path / "x")
    assert memoryview(tensor[0, 0]).tolist() == [1.0] * 4
