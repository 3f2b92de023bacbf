import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from slabwise.kernels import plain
from slabwise.kernels.implicit import CG_STEPS, solve_cg, solve_exact
from slabwise.kernels.ranking import Catalogue
from slabwise.kernels.rows import gram_of, padded


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
@pytest.mark.parametrize("solve", [solve_cg, solve_exact])
def test_a_solver_matches_its_twin(solve, dtype, tolerance):
    rng, counts = np.random.default_rng(0), [1, 31, 32, 33, 0, 200]
    fixed, start = rng.normal(size=(300, 7)).astype(dtype), rng.normal(size=(6, 7)).astype(dtype)
    rated = [np.sort(rng.choice(300, count, replace=False)) for count in counts]
    values = [rng.integers(5, size=count).astype(dtype) for count in counts]
    run = np.cumsum([0, *counts]), np.hstack(rated).astype(np.uint32)[:, None], np.hstack(values)
    out, wide = padded(start, dtype), padded(fixed, dtype)
    solve(run, wide, gram_of(wide), 2.0, 0.1, out)
    assert not out[4].any()
    assert not out[:, 7].any()
    for row in np.flatnonzero(counts):
        a, b = plain.implicit_system(fixed.astype(float), rated[row], values[row], 2.0, 0.1)
        if solve is solve_cg:
            expected = plain.conjugate_gradient(a, b, start[row].astype(float), CG_STEPS)
        else:
            expected = np.linalg.solve(a, b)
        np.testing.assert_allclose(out[row, :7], expected, atol=tolerance)


@given(st.integers(0, 99), st.integers(1, 900), st.integers(1, 40), st.sampled_from([0, 0.3, 0.99]))
def test_the_lists_are_those_of_a_full_sort(seed, n_items, n, density):
    """Small whole numbers make the scores exact, with many ties and very unequal norms."""
    rng = np.random.default_rng(seed)
    users = rng.integers(-2, 3, (9, 3))
    items = rng.integers(-2, 3, (n_items, 3)) * rng.geometric(0.3, (n_items, 1))
    seen = rng.random((9, n_items)) < density
    rows = scipy.sparse.csr_array(seen)
    pair = rows.indptr.astype(np.int64), rows.indices.astype(np.uint32)
    catalogue = Catalogue(items.astype(np.float32))
    lists = catalogue.best(users.astype(np.float32), pair, n)
    for scores, its_seen, found, its_scores in zip(users @ items.T, seen, *lists, strict=True):
        best = [item for item in np.argsort(-scores, kind="stable") if not its_seen[item]][:n]
        assert found.tolist() == best + [-1] * (n - len(best))
        assert its_scores[: len(best)].tolist() == scores[best].tolist()
    alone = catalogue.best_for_one(users[-1:].astype(np.float32), pair[1][pair[0][-2] :], n)
    assert [each.tolist() for each in alone] == [best, scores[best].tolist()]


@pytest.mark.parametrize("spread", [1, 1e-3, 1e-7])
def test_rough_scores_lose_no_item_however_close_they_are(spread):
    rng, none = np.random.default_rng(0), np.empty(0, np.uint32)
    items = (rng.normal(size=13) + spread * rng.normal(size=(1000, 13))).astype(np.float32)
    users, catalogue = rng.normal(size=(5, 13)).astype(np.float32), Catalogue(items)
    expected = np.argsort(-(users.astype(float) @ items.T), kind="stable")[:, :20]
    lists = catalogue.best(users, (np.zeros(6, int), none), 20)
    np.testing.assert_array_equal(lists.items, expected)
    for user, *in_batch in zip(users, *lists, strict=True):
        np.testing.assert_array_equal(catalogue.best_for_one(user[None], none, 20), in_batch)
