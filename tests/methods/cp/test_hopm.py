import json

import numpy as np
import pytest
import scipy.sparse
import sparse
from support import assert_same_model, full, planted, with_zeros

import slabwise as sw
from slabwise.cli.main import main


def assert_top_triple(model, x, tolerance=1e-8):
    u, s, vt = np.linalg.svd(x.astype(float), full_matrices=False)
    sign = np.sign(model.factors[0][:, 0] @ u[:, 0])
    assert model.converged
    assert model.weights[0] == pytest.approx(s[0], rel=tolerance)
    np.testing.assert_allclose(model.factors[0][:, 0], sign * u[:, 0], atol=tolerance)
    np.testing.assert_allclose(model.factors[1][:, 0], sign * vt[0], atol=tolerance)


@pytest.mark.parametrize("shape", [(300, 200), (7, 40), (2, 2), (1, 5), (5, 1), (1, 1)])
def test_a_matrix_gives_its_top_singular_triple(shape, tmp_path):
    x = np.random.default_rng(0).standard_normal(shape)
    for held in (x, scipy.sparse.csr_array(x), sw.save_tensor(x, tmp_path / "x")):
        assert_top_triple(sw.hopm(held), x)


def test_singular_values_that_nearly_tie_are_told_apart():
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.standard_normal((n, 150))).Q for n in (200, 150))
    x = u * np.linspace(1, 0.99, 150) @ v.T
    assert_top_triple(sw.hopm(x), x)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1), ("i4", 1), ("f8", 1e200)])
def test_dtypes_and_scales(dtype, size):
    x = (size * np.random.default_rng(0).integers(-9, 9, (30, 20))).astype(dtype)
    assert_top_triple(sw.hopm(x), x, 1e-5)


@pytest.mark.parametrize("hold", [np.asarray, np.asfortranarray, sparse.COO])
def test_a_planted_tensor_gives_its_weight_and_vectors(hold):
    vectors = [np.array([[0.6], [0.8]]), np.array([[0.0], [1], [0]]), np.array([[-1.0], [0]])]
    model = sw.hopm(hold(full([7], vectors)))
    assert (model.rank, model.converged, model.n_iter) == (1, True, 2)
    assert model.weights[0] == pytest.approx(7)
    for found, vector in zip(model.factors, vectors, strict=True):
        np.testing.assert_allclose(found, vector, atol=1e-12)


def test_the_default_start_finds_the_best_of_several_optima():
    x = np.zeros((3, 3, 3))
    x[0, 0, 0], x[1, 1, 1], x[2, 2, 2] = 2.9, 3, 2.8
    assert [sw.hopm(x, random_state=n).weights[0] for n in range(5)] == pytest.approx([3] * 5)


def test_sweeps_are_the_textbook_s_and_end_at_a_fixed_point():
    x, start = with_zeros((5, 6, 7)), [np.ones(n) for n in (5, 6, 7)]
    a, b, c = start
    for _ in range(3):
        a = np.einsum("ijk,j,k", x, b, c)
        b = np.einsum("ijk,i,k", x, a / np.linalg.norm(a), c)
        c = np.einsum("ijk,i,j", x, a / np.linalg.norm(a), b / np.linalg.norm(b))
    model = sw.hopm(x, init=start, n_iter_max=3, tol=0)
    assert (model.n_iter, model.weights[0]) == (3, pytest.approx(np.linalg.norm(c)))
    (weight,), (a, b, c) = sw.hopm(x, init=model)
    np.testing.assert_allclose(np.einsum("ijk,jr,kr->ir", x, b, c), weight * a, atol=1e-7)


def test_too_few_sweeps_get_a_warning():
    with pytest.warns(sw.ConvergenceWarning, match="2 sweeps"):
        assert not sw.hopm(with_zeros((5, 6, 7)), n_iter_max=2).converged


def test_slices_too_big_for_the_budget_are_cut(tmp_path, caplog):
    x = planted((400, 500, 3), 1, noise=0.1)
    store = sw.save_tensor(x, tmp_path / "x", slab_mode=2)
    assert_same_model(sw.hopm(store, engine=sw.Engine(memory="2MB")), sw.hopm(x), 1e-8)
    assert "The start is random" in caplog.text


def test_on_a_cluster(client, tmp_path):
    x = planted((30, 2), 2)
    assert_top_triple(sw.hopm(sw.save_tensor(x, tmp_path / "x"), engine=sw.Engine(client)), x)


@pytest.mark.parametrize(
    ("tensor", "options", "words"),
    [
        (np.zeros((2, 3)), {}, "all zeros"),
        ([[1, np.nan], [2, 3]], {}, r"Cell \(0, 1\)"),
        ([[[1, np.nan], [2, 3]]] * 2, {}, r"Cell \(0, 0, 1\)"),
        (np.ones((2, 3)), {"init": [np.ones(2), np.ones(4)]}, r"\(4, 1\).*\(3, 1\)"),
        (np.ones((2, 3)), {"tol": -1}, "tol"),
    ],
)
def test_refusals(tensor, options, words):
    with pytest.raises(sw.InputError, match=words):
        sw.hopm(tensor, **options)


def test_the_command(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.outer([3.0, 4.0], [0.0, 2.0]))
    with pytest.raises(SystemExit) as ending:
        main(["hopm", str(tmp_path / "x.npy"), "--out", str(tmp_path / "model"), "--json"])
    assert ending.value.code == 0
    assert json.loads(capsys.readouterr().out)["weights"] == [pytest.approx(10)]
    assert sw.load_model(tmp_path / "model").weights == pytest.approx([10])
