import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from support import einsum_mttkrp, with_zeros

import slabwise as sw


@given(st.data(), st.lists(st.integers(1, 7), min_size=2, max_size=5), st.sampled_from([None, 2]))
def test_mttkrp_equals_einsum_in_any_layout(data, shape, slices_per_task):
    x = with_zeros(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    factors = [np.random.default_rng(n).standard_normal((n, 3)) for n in x.shape]
    engine = sw.Engine(slices_per_task=slices_per_task)
    for mode in range(x.ndim):
        for tensor in (x, sparse.COO(x)):
            result = sw.mttkrp(tensor, factors, mode, engine=engine)
            np.testing.assert_allclose(result, einsum_mttkrp(x, factors, mode), atol=1e-12)


def test_long_fibres_at_order_4(tmp_path):
    x = with_zeros((3, 4, 60, 5), 0.9)
    factors = [np.random.default_rng(n).standard_normal((n, 3)) for n in x.shape]
    tensor = sw.save_tensor(sparse.COO(x), tmp_path / "x", mode_names=list("abcd"))
    for mode, name in enumerate("abcd"):
        np.testing.assert_allclose(
            sw.mttkrp(tensor, factors, name), einsum_mttkrp(x, factors, mode)
        )


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_float32_sums_do_not_drift(kind):
    x = np.full((2, 300, 3000), 0.1, np.float32)
    for mode in (0, 1):
        result = sw.mttkrp(kind(x), [np.ones((n, 1), np.float32) for n in x.shape], mode)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, 0.1 * x.size / x.shape[mode], rtol=2e-5)


@pytest.mark.parametrize(
    ("factors", "mode", "message"),
    [
        ([np.ones((2, 1))], 0, "list of 2 matrices"),
        ([None, np.ones((4, 1))], 0, r"shape \(4, 1\), but must have \(3, rank\)"),
        ([None, np.full((3, 1), np.nan)], 0, "NaN"),
        ([None, np.full((3, 1), 1e308)], 0, "overflows"),
        ([np.ones((2, 1)), np.ones((3, 1))], 2, "mode=2"),
    ],
)
def test_bad_arguments_are_named(factors, mode, message):
    with pytest.raises(sw.InputError, match=message):
        sw.mttkrp(np.ones((2, 3)), factors, mode)


def test_nan_in_the_data_is_named():
    with pytest.raises(sw.InputError, match=r"Cell \(1, 0\) is NaN"):
        sw.mttkrp(np.array([[1, 2], [np.nan, 4]]), [None, np.ones((2, 1))], 0)
