"""Projection, residuals, core consistency, factor match and rank scans."""

import dataclasses
import itertools

import numpy as np
import pytest
import scipy.optimize
import sparse
from support import einsum_compress, full, planted, read_matrix, unlisted, with_zeros

import slabwise as sw
from slabwise.engine.session import Session

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
KINDS = ["dense", "sparse", "nan", "unlisted"]


def case(kind):
    """An array with NaN where cells are missing, what a user passes, and ``missing``."""
    x = with_zeros((6, 7, 8), 0.7) + planted((6, 7, 8), 2) * (kind != "sparse")
    if kind in ("nan", "unlisted"):
        x[with_zeros(x.shape, 0.3, seed=1) != 0] = np.nan
    given = unlisted(x) if kind == "unlisted" else sparse.COO(x) if kind == "sparse" else x
    return x, given, "unlisted" if kind == "unlisted" else "nan"


@pytest.fixture
def reads(monkeypatch):
    counted = []
    monkeypatch.setattr(Session, "count_read", lambda _: counted.append(1))
    return counted


def test_a_slice_is_projected_in_the_scale_of_the_factor():
    model = sw.cp(np.einsum("i,j,k->ijk", [1.0, 3], [1, 5], [1, 2]), 1)
    model, new = dataclasses.replace(model, weights=np.ones(1)), np.array([[7, 35], [21, 105]])
    for given in (new[:, :, None], new, new.tolist()):
        np.testing.assert_allclose(model.project(given, 2), [[112.8716]], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"non_negative": True}, {"l2": 0.5}])
@pytest.mark.parametrize("kind", KINDS)
def test_projecting_the_data_gives_the_model_s_own_factors(kind, options):
    _, given, missing = case(kind)
    model = sw.cp(given, 2, missing=missing, tol=1e-14, n_iter_max=2000, **options)
    for mode, factor in enumerate(model.factors):
        np.testing.assert_allclose(model.project(given, mode), factor, atol=1e-4)


def test_a_slice_with_no_observed_cell_has_no_loadings():
    x = planted((6, 7, 8), 2)
    model, x[1] = sw.cp(x, 2), np.nan
    assert np.isnan(model.project(x, 0)).tolist() == [[n == 1] * 2 for n in range(6)]


def test_a_non_negative_projection_equals_scipy_s():
    model, new = sw.cp(np.abs(planted((6, 7, 8), 3)), 3, non_negative=True), planted((9, 7, 8), 4)
    design = np.stack([full(w, model.factors[1:]).ravel() for w in np.diag(model.weights)], axis=1)
    expected = [scipy.optimize.nnls(design, cells.ravel())[0] for cells in new]
    np.testing.assert_allclose(model.project(new, "mode_0"), expected, atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_and_core_consistency_equal_the_direct_figures(kind, reads, tmp_path):
    x, given, missing = case(kind)
    tensor = sw.save_tensor(given, tmp_path / "x", slab_mode=1)
    model = sw.cp(tensor, 2, missing=missing)
    reads.clear()
    for mode in range(3):
        table, others = model.residuals(given, mode), tuple({0, 1, 2} - {mode})
        errors = np.sqrt(np.nansum((x - full(*model)) ** 2, axis=others))
        norms = np.sqrt(np.nansum(x**2, axis=others))
        design = np.column_stack([np.ones(x.shape[mode]), model.factors[mode]])
        counts, hat = (~np.isnan(x)).sum(axis=others), np.diag(design @ np.linalg.pinv(design))
        expected = [errors, norms, 1 - errors / norms, counts, hat]
        assert list(table) == ["residual", "norm", "fit", "n_observed", "leverage"]
        np.testing.assert_allclose(table.to_numpy().T, expected, atol=1e-10)
    model.project(tensor, 0)
    assert len(reads) == 4
    assert sw.core_consistency(tensor, model) == pytest.approx(direct_consistency(x, model), 1e-4)
    assert len(reads) == 5 or kind in ("nan", "unlisted")


def direct_consistency(x, model):
    """From the least-squares core over the observed cells."""
    a, b, c = (factor * np.cbrt(model.weights) for factor in model.factors)
    seen, rank = ~np.isnan(x.ravel()), model.rank
    core = np.linalg.lstsq(np.kron(np.kron(a, b), c)[seen], x.ravel()[seen])[0]
    return 100 * (1 - ((core - full(np.ones(rank), [np.eye(rank)] * 3).ravel()) ** 2).sum() / rank)


def test_gaps_do_not_make_a_tucker_tensor_look_like_cp():
    rng = np.random.default_rng(0)
    x = einsum_compress(rng.standard_normal((3, 3, 3)), rng.standard_normal((3, 20, 3)))
    model = sw.cp(x, 3, init="random", n_iter_max=30)
    assert (complete := sw.core_consistency(x, model)) < 80
    for share in (0.5, 0.9):
        gappy = np.where(rng.random(x.shape) < share, np.nan, x)
        assert sw.core_consistency(gappy, model) == pytest.approx(complete, abs=0.05)


def test_core_consistency_does_not_depend_on_where_the_weights_sit():
    x = planted((6, 7, 8), 3, 0.3)
    model = sw.cp(x, 3)
    (a, b, c), expected = model.factors, pytest.approx(sw.core_consistency(x, model))
    assert sw.core_consistency(x, (-np.ones(3), [a * model.weights, -5 * b, c / 5])) == expected
    assert sw.core_consistency(x, model.to_pyttb()) == expected


def test_data_that_is_not_the_model_s_is_refused(tmp_path):
    x = planted((2, 3, 4), 1)
    first, second = (
        sw.save_tensor(x, tmp_path / order, labels=[list(order), None, None])
        for order in ("ab", "cd")
    )
    model, infinite = sw.cp(first, 1), np.where(x == x[1, 2, 3], np.inf, x)
    for method in (
        lambda data: model.project(data, 1),
        lambda data: model.residuals(data, 1),
        lambda data: sw.core_consistency(data, model),
    ):
        for data, message in [
            (x[:, :, :2], "shape 2 × 3 × 2"),
            (second, '"c", "d" (only )?in the data'),
            (infinite, r"\(1, 2, 3\) is infinite"),
        ]:
            with pytest.raises(sw.InputError, match=message):
                method(data)


def test_factor_match_is_the_best_of_all_pairings():
    rng = np.random.default_rng(0)
    a, b = ([rng.standard_normal((n, 4)) for n in (3, 4, 5)] for _ in range(2))
    left, right = ([m / np.linalg.norm(m, axis=0) for m in side] for side in (a, b))
    scores = np.prod([np.abs(p.T @ q) for p, q in zip(left, right, strict=True)], axis=0)
    best = max(scores[range(4), order].mean() for order in itertools.permutations(range(4)))
    assert sw.factor_match((np.ones(4), a), (rng.random(4), b)) == pytest.approx(best)
    assert sw.factor_match((None, a), (None, [-1e200 * m[:, ::-1] for m in a])) == pytest.approx(1)
    for other, message in [((None, b[:2]), "one shape"), (3, "must be a CP model")]:
        with pytest.raises(sw.InputError, match=message):
            sw.factor_match((None, a), other)


def test_a_scan_of_a_diagonal_tensor_finds_its_errors_and_its_rank():
    x = np.zeros((4, 4, 4))
    x[np.diag_indices(4, ndim=3)] = [3, 2, 1, 0]
    scan = sw.scan_ranks(x, range(1, 5), n_starts=2)
    np.testing.assert_allclose(1 - scan.table["fit"], [0.598, 0.267, 0, 0], atol=1e-3)
    assert scan.suggested_rank == 3
    assert [model.rank for model in scan.models.values()] == list(scan.models) == [1, 2, 3, 4]


@pytest.mark.parametrize(("shape", "rank"), [((12, 13, 14), 2), ((2, 20, 21), 3), ((30, 40), 2)])
def test_a_scan_finds_a_planted_rank_and_shares_its_reads(shape, rank):
    scan = sw.scan_ranks(planted(shape, rank, 0.05), range(1, 5), n_starts=2, n_iter_max=150)
    assert scan.suggested_rank == rank
    assert scan.n_reads <= 2 * 150 + 3


@pytest.mark.parametrize("ranks", [[], 5, "1-3", [0, 1], [1.5]])
def test_bad_ranks_are_refused(ranks):
    with pytest.raises(sw.InputError, match="rank"):
        sw.scan_ranks(np.ones((2, 3, 4)), ranks)


@pytest.mark.parametrize(("seed", "non_negative"), [(0, False), (2, False), (0, True)])
def test_the_amino_acids_have_rank_three(real_data, seed, non_negative):
    x = read_matrix(real_data, "claus")
    scan = sw.scan_ranks(x, range(1, 6), random_state=seed, non_negative=non_negative)
    assert scan.suggested_rank == 3
    if not non_negative:
        np.testing.assert_allclose(scan.table["core_consistency"][:3], [100, 100, 99.87], atol=0.02)
        assert scan.table.loc[5, "core_consistency"] < 0
