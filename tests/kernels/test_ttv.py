import numpy as np
import pytest

from slabwise.kernels.ttv import times_vector
from slabwise.store.boxes import whole

SHAPES = [(11, 3, 2), (1, 3 + 64, 1), (13, 35, 1), (11, 7, 3), (1, 30, 3), (9, 5, 71), (2, 7, 4135)]
SHAPES += [(301, 3, 2), (3, 250, 39)]


@pytest.mark.parametrize(
    ("shape", "dtype"), [(shape, "f8") for shape in SHAPES] + [(SHAPES[2], "f4"), (SHAPES[6], "f4")]
)
def test_each_loop_equals_einsum_and_writes_only_its_result(shape, dtype):
    rng = np.random.default_rng(0)
    x, v = rng.standard_normal(shape).astype(dtype), rng.standard_normal(shape[1]).astype(dtype)
    fenced = np.full((shape[0] + 2, shape[2]), np.nan, dtype)
    times_vector(x, v, fenced[1:-1], whole(shape))
    expected = np.einsum("okj,k->oj", x, v)
    np.testing.assert_allclose(fenced[1:-1], expected, atol=100 * np.finfo(dtype).eps)
    assert np.isnan(fenced[[0, -1]]).all()


def test_a_box_sets_only_its_own_part():
    rng = np.random.default_rng(0)
    x, v, y = rng.standard_normal((9, 7, 60)), rng.standard_normal(7), np.zeros((9, 60))
    times_vector(x, v, y, (slice(1, 8), slice(2, 7), slice(16, 51)))
    expected = np.zeros_like(y)
    expected[1:8, 16:51] = v[2:] @ x[1:8, 2:, 16:51]
    np.testing.assert_allclose(y, expected, atol=1e-13)
