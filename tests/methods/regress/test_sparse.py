"""Wide and sparse data, and libsvm text."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import slabwise as sw


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def problem(n_rows, width, per_row):
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((n_rows, width), density=per_row / width, format="csr", rng=rng)
    return x, x @ rng.standard_normal(width) + rng.logistic(size=n_rows)


@pytest.mark.parametrize("kind", ["linear", "binary", "multinomial"])
def test_a_wide_fit_has_no_gradient_left_and_no_standard_errors(kind, caplog):
    (x, y), engine = problem(3000, 20_000, 10), sw.Engine(memory="100MB")
    y = {"linear": y, "binary": 1 * (y > 0), "multinomial": np.digitize(y, [-1, 1])}[kind]
    fit = sw.linear_regression if kind == "linear" else sw.logistic_regression
    model = fit(x, y, l2=2, solver="lbfgs", engine=engine)
    residuals = model.predict(x) - (np.eye(3)[y] if kind == "multinomial" else y)
    assert abs(x.T @ residuals + 2 * model.coef.to_numpy()).max() < 1e-5
    assert abs(residuals.sum(axis=0)).max() < 1e-5
    assert model.converged
    assert np.isnan(model.stderr.to_numpy()).all()
    assert "standard errors" in caplog.text


@pytest.mark.parametrize("solver", ["qr", "gd", "lbfgs"])
def test_a_sparse_matrix_gives_the_fit_of_its_dense_twin(solver):
    x, y = problem(600, 30, 3)
    x = scipy.sparse.hstack([x, 1e6 + np.cos(np.arange(600))[:, None]], "csr")
    expected = sw.linear_regression(x.toarray(), y)
    for data in (x, x.tocsc(), sw.save_tensor(x, "x.zarr", slab_mode=1)):
        model = sw.linear_regression(data, y, solver=solver, engine=sw.Engine(slices_per_task=250))
        np.testing.assert_allclose(model.coef, expected.coef, rtol=1e-6)
        np.testing.assert_allclose(model.stderr, expected.stderr, rtol=1e-6)


@pytest.mark.slow
def test_a_cluster_takes_a_sparse_matrix(client):
    x, y = problem(600, 30, 3)
    y, weights = np.digitize(y, [-1, 1]), 1 + np.arange(600) % 2
    engine = sw.Engine(client, slices_per_task=250)
    model = sw.logistic_regression(x, y, weights=weights, engine=engine)
    expected = sw.logistic_regression(x.toarray(), y, weights=weights)
    np.testing.assert_allclose(model.coef, expected.coef, rtol=1e-7)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_text_gives_the_fit_of_its_matrix(zero_based):
    x, y = problem(200, 6, 2)
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    signs = np.sign(y).astype(int)
    dump_svmlight_file(x, signs, "train", zero_based=zero_based, comment="made up")
    Path("train.svm.gz").write_bytes(gzip.compress(Path("train").read_bytes()))
    expected = sw.logistic_regression(x, signs)
    for path in ("train", "train.svm.gz"):
        model = sw.logistic_regression(path)
        assert (model.classes, model.coef.index[0]) == ((-1, 1), "x0" if zero_based else "x1")
        np.testing.assert_allclose(model.coef, expected.coef)
        np.testing.assert_allclose(model.predict(path), expected.predict(x))


def test_libsvm_features_go_by_index_in_a_file_to_predict_for(caplog):
    Path("train.svm").write_text("1\n3 1:1\n4 2:1\r\n\n6 qid:4 2:1 1:1  # in any order\n")
    Path("test.svm").write_text("0 2:10\n0 1:1 7:5")
    model = sw.linear_regression("train.svm")
    np.testing.assert_allclose(model.predict("test.svm"), [31, 3])
    assert "Left out 1 values" in caplog.text
    assert model.predict("test.svm", keep="y")["y"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1 2:x", '"2:x" is no feature'),
        ("1 2:nan", '"2:nan" is no feature'),
        ("1 -2:1", '"-2:1" is no feature'),
        ("1 2:1 3", '"3" is no feature'),
        ("1,2 2:1", '"1,2" is no label'),
        ("2:1 3:1", '"2:1" is no label'),
        ("1 2:1e999", "feature 2 is not a finite"),
        ("1e999 2:1", "label is not a finite"),
        ("1 2:1 3:1 2:5", "feature 2 comes twice"),
        ("1 9999999999:1", "9,999,999,999"),
    ],
)
def test_a_bad_line_of_libsvm_text_is_named(line, words):
    Path("t.libsvm").write_text(f"0 1:1\n# a comment\n{line}\n1 1:2\n")
    with pytest.raises(sw.InputError, match=f"t.libsvm, line 3: .*{words}"):
        sw.linear_regression("t.libsvm")


@pytest.mark.filterwarnings("ignore")
def test_damaged_libsvm_text_gives_a_model_or_an_input_error():
    rng, text = np.random.default_rng(0), b"1 1:0.5 3:-2e1\n-1 qid:2 2:7 # c\n2 1:3\n0 3:.1 2:4\n"
    ends = set()
    for _ in range(60):
        at, word = rng.integers(len(text)), rng.choice(np.uint8([*b"019:.e-# \n\0\xff"]), 2)
        Path("t.libsvm").write_bytes(text[:at] + word.tobytes() + text[at + rng.integers(3) :])
        try:
            ends.add(np.isfinite(sw.linear_regression("t.libsvm", l2=1).coef).all())
        except sw.InputError:
            ends.add("refused")
    assert ends == {True, "refused"}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("logistic", [True, False])
def test_a_weighted_sparse_fit_with_empty_and_long_rows_has_no_gradient_left(logistic, intercept):
    x, y = problem(900, 2500, 1)
    x = scipy.sparse.vstack([x[1:], np.linspace(0, 0.1, 2500)[None]], "csr")
    y, weights = 1 * (y > 0) if logistic else y, np.linspace(0.1, 3, 900)
    fit = sw.logistic_regression if logistic else sw.linear_regression
    model = fit(x, y, weights=weights, fit_intercept=intercept, l2=2, solver="lbfgs")
    residuals = weights * (model.predict(x) - y)
    assert abs(x.T @ residuals + 2 * model.coef.to_numpy()).max() < 1e-5
    assert abs(residuals.sum() if intercept else model.intercept) < 1e-5


def test_more_coefficients_than_rows_with_no_penalty_give_a_warning():
    with pytest.warns(UserWarning, match="50 rows cannot determine 2,501"):
        sw.linear_regression(*problem(50, 2500, 5), solver="lbfgs")
