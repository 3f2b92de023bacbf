import numpy as np
import pytest

from slabwise.methods.algebra import matrix


@pytest.mark.parametrize(
    "shape",
    [(13_001, 3, 2), (203, 7, 59), (3, 2, 40_009), (1, 5, 70_001), (7, 5, 3_001), (2, 1_501, 39)],
)
def test_the_pieces_that_threads_share_make_up_the_whole_product(shape, monkeypatch):
    monkeypatch.setattr(matrix, "threads_for", lambda *_: 4)
    rng = np.random.default_rng(0)
    x, m = rng.standard_normal(shape), rng.standard_normal((1, shape[1]))
    y = np.full((shape[0], 1, shape[2]), np.nan)
    matrix.times_matrix(x, m, y, 1)
    np.testing.assert_allclose(y, m @ x, atol=1e-11)
