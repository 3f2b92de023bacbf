"""The kinds of data that a fit takes, and where it runs."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from support import added_memory, patients

import slabwise as sw

FRAME = patients().drop(columns="cured")
X, Y = FRAME[["age", "dose"]].to_numpy().copy(order="C"), FRAME["days"].to_numpy()


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(model, expected, tolerance=1e-9):
    pd.testing.assert_frame_equal(
        model.summary().table, expected.summary().table, rtol=tolerance, atol=1e-30
    )


def test_every_kind_of_table_gives_the_same_fit():
    expected = sw.linear_regression(FRAME, "days", categorical=["ward"])
    FRAME.to_csv("indexed.csv")
    FRAME.to_csv("german.csv.gz", sep=";", decimal=",", index=False)
    FRAME.to_parquet("t.parquet")
    FRAME[:100].to_csv("part-1.csv", index=False)
    FRAME[100:][FRAME.columns[::-1]].to_csv("part-2.csv", index=False)
    lazy = dd.from_pandas(FRAME, npartitions=3)
    for table in ("indexed.csv", "german.csv.gz", "t.parquet", "part-*.csv", lazy):
        model = sw.linear_regression(table, "DAYS", categorical=["ward"])
        assert_same(model, expected)
        np.testing.assert_allclose(model.predict(table), expected.predict(FRAME))
    assert_same(sw.linear_regression(FRAME.astype({"ward": "category"}), "days"), expected)


def test_every_kind_of_matrix_gives_the_same_fit():
    x = np.float32(X * (np.arange(len(X)) % 3 > 0)[:, None]).astype(float)
    expected = np.linalg.lstsq(np.c_[np.ones(len(x)), x], Y)[0]
    np.save("c.npy", x)
    np.save("f.npy", np.asfortranarray(x))
    arrays = (x.tolist(), np.asfortranarray(x), x.astype("f4"), x.astype(">f8"), x.astype(object))
    stores = (
        zarr.array(x, chunks=(70, 1)),
        *(sw.save_tensor(x, f"{n}.zarr", slab_mode=n) for n in (0, 1)),
    )
    others = (
        "c.npy",
        "f.npy",
        da.from_array(x, 70),
        scipy.sparse.csr_array(x),
        x[::-1].copy()[::-1],
    )
    for matrix in (*arrays, *stores, *others):
        model = sw.linear_regression(matrix, Y, engine=sw.Engine(slices_per_task=150))
        np.testing.assert_allclose([model.intercept, *model.coef], expected)
        np.testing.assert_allclose(model.predict(matrix), expected[0] + x @ expected[1:])


def test_a_matrix_s_columns_go_by_number():
    codes = pd.factorize(FRAME["ward"], sort=True)[0]
    x = np.c_[X[:, 0], np.full(len(X), np.nan), codes, X[:, 1]]
    model = sw.linear_regression(x, Y, features=[0, 2, 3], categorical=[2])
    expected = sw.linear_regression(FRAME, "days", categorical=["ward"])
    assert list(model.coef.index) == ["x0", "x2[1]", "x2[2]", "x3"]
    np.testing.assert_allclose(model.predict(x), expected.predict(FRAME))


@pytest.mark.parametrize("cell", ["", "NA"])
@pytest.mark.parametrize("column", ["dose", "ward", "days"])
def test_a_missing_cell_is_named_or_its_row_is_dropped(cell, column, caplog):
    frame = FRAME.copy()
    frame.loc[5, column] = None
    frame.to_csv("t.csv", index=False, na_rep=cell)
    with pytest.raises(sw.InputError, match=f't.csv, line 7: .*"{column}".*drop_missing'):
        sw.linear_regression("t.csv", "days", categorical=["ward"])
    model = sw.linear_regression("t.csv", "days", categorical=["ward"], drop_missing=True)
    assert (model.n_rows, model.n_dropped) == (299, 1)
    assert "dropped 1 of 300 rows" in caplog.text
    assert_same(model, sw.linear_regression(frame.dropna(), "days", categorical=["ward"]))
    assert np.flatnonzero(np.isnan(model.predict("t.csv"))).tolist() == [5] * (column != "days")


@pytest.mark.parametrize("fit", [sw.linear_regression, sw.logistic_regression])
@pytest.mark.parametrize("options", [{}, {"solver": "gd"}])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_s_bad_cell_is_named(fit, options, bad):
    x, y = X.copy(), 1.0 * (np.median(Y) < Y)
    x[7, 1] = bad
    with pytest.raises(sw.InputError, match=r'row 7 .*"x1"'):
        fit(x, y, **options)
    y[3] = np.nan
    with pytest.raises(sw.InputError, match=r'row 3 .*"y"'):
        fit(X, y, **options)
    assert fit(np.ma.masked_invalid(x), y, drop_missing=True, **options).n_dropped == 2


def test_a_column_of_text_says_how_to_declare_it():
    with pytest.raises(sw.InputError, match=r'categorical=\["ward"\] or --categorical ward'):
        sw.linear_regression(FRAME, "days")


@pytest.mark.parametrize(
    "classes", [("no", "yes"), (False, True), (-1, 1), (2, 10), ("0.0", "1.0")]
)
def test_the_later_of_two_classes_counts_as_one(classes, caplog):
    pd.DataFrame({"x": [0] * 4 + [1] * 4, "y": np.take(classes, [1, 0, 0, 0, 1, 1, 1, 0])}).to_csv(
        "t.csv", index=False
    )
    model = sw.logistic_regression("t.csv", "y")
    assert model.coef["x"] == pytest.approx(np.log(9))
    assert (f'"{classes[1]}" counts as 1' in caplog.text) == (classes[0] != "0.0")


@pytest.mark.parametrize(
    ("data", "target", "words"),
    [
        (X, Y, "300 or more"),
        (X, np.ones(300), "has 1"),
        (X, Y[1:], "299 values, but the data has 300 rows"),
        (X, X, r"shape \(300, 2\)"),
        (X, None, "target must be"),
        (np.ones((2, 2, 2)), [0, 1], "a matrix with a row"),
        (FRAME, FRAME["days"], "a column of the DataFrame too"),
        (FRAME[["age"]], FRAME["days"][::-1], "index is not"),
        (FRAME[:0], "days", "no rows"),
    ],
)
def test_a_target_that_cannot_serve_is_refused(data, target, words):
    with pytest.raises(sw.InputError, match=words):
        sw.logistic_regression(data, target)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_table_beyond_the_budget_goes_through_scratch(on_cluster, request, tmp_path):
    frame = patients(150_000).drop(columns="days")
    expected = sw.logistic_regression(frame, "cured", categorical=["ward"])
    frame.to_csv("t.csv", index=False)
    client = request.getfixturevalue("client") if on_cluster else None
    engine = sw.Engine(client, memory="12MB", scratch="spill")
    assert_same(
        sw.logistic_regression("t.csv", "cured", categorical=["ward"], engine=engine),
        expected,
        1e-5,
    )
    assert not list((tmp_path / "spill").iterdir())


def test_a_cluster_takes_an_array(client):
    model = sw.linear_regression(X, Y, solver="lbfgs", engine=sw.Engine(client))
    np.testing.assert_allclose(model.coef, sw.linear_regression(X, Y).coef)


def test_a_fit_and_its_predictions_keep_to_the_budget(tmp_path):
    rows = np.random.default_rng(0).integers(100, size=(5000, 20))
    text = pd.DataFrame(rows).to_csv(index=False, header=False)
    for name, copies in (("small.csv", 10), ("large.csv", 100)):  # 80 MB once parsed
        (tmp_path / name).write_text(",".join("abcdefghijklmnopqrst") + "\n" + text * copies)
    work = (
        "e = sw.Engine(memory='{1}')\n"
        "model = sw.linear_regression('{0}.csv', 'a', engine=e)\n"
        "model.predict('{0}.csv', out='p{0}.csv', engine=e)"
    )
    assert added_memory(work.format("small", "20MB"), work.format("large", "40MB")) < 40e6


def test_a_model_too_wide_for_its_hessian_is_fitted_by_gradients(caplog):
    rng, engine = np.random.default_rng(0), sw.Engine(memory="30MB")
    frame = pd.DataFrame({"shop": np.arange(3000) % 600, "sales": rng.random(3000)})
    with pytest.raises(sw.InputError, match=r"600 coefficients needs.*lbfgs"):
        sw.linear_regression(frame, "sales", categorical="shop", engine=engine)
    model = sw.linear_regression(frame, "sales", categorical="shop", solver="lbfgs", engine=engine)
    means = frame.groupby("shop")["sales"].transform("mean")
    np.testing.assert_allclose(model.predict(frame), means, rtol=1e-5)
    assert "standard errors" in caplog.text


def test_true_and_false_in_csv_are_one_and_zero():
    frame = patients()[["age", "cured", "days"]]
    frame.to_csv("t.csv", index=False)
    expected = sw.linear_regression(frame.astype(float), "days")
    assert_same(sw.linear_regression("t.csv", "days"), expected)
    np.testing.assert_allclose(expected.predict("t.csv"), expected.predict(frame))


def test_a_file_with_no_header_has_its_columns_by_number():
    np.savetxt("t.txt", np.c_[Y, X], delimiter="^")
    model = sw.linear_regression("t.txt", "column1", sep="^", header=False)
    np.testing.assert_allclose(model.coef, sw.linear_regression(X, Y).coef)
    predicted = model.predict("t.txt", sep="^", header=False)
    np.testing.assert_allclose(predicted, model.intercept + X @ model.coef)
