"""A model and labelled data are matched by name and by label."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import full, planted, unlisted

import slabwise as sw

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
COORDS = {"day": pd.date_range("2024-01-01", periods=8), "a": list("pqrst"), "b": list("vwxyz")}
X = xr.DataArray(planted((8, 5, 5), 2, 0.1), COORDS)
SHUFFLED = X.isel(a=[3, 0, 4, 1, 2], b=slice(None, None, -1)).transpose("b", "day", "a")


def events(x, path, **options):
    table = x.to_dataframe("value").reset_index()
    return sw.ingest(table, path, modes=list(x.dims), value="value", **options)


@pytest.fixture(scope="module")
def model():
    return sw.cp(X[:6], 2)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_order_of_modes_and_labels_changes_nothing(model, is_sparse, tmp_path, caplog):
    given = SHUFFLED.isel(day=slice(6))
    given = events(given, tmp_path / "x") if is_sparse else given
    caplog.clear()
    np.testing.assert_allclose(model.project(given, "day"), model.project(X[:6].values, 0))
    for mode in COORDS:
        pd.testing.assert_frame_equal(
            model.residuals(given, mode).sort_index(),
            model.residuals(X[:6].values, mode),
            check_index_type=False,
        )
    assert sw.core_consistency(given, model) == pytest.approx(sw.core_consistency(X[:6], model))
    assert not caplog.text


@pytest.mark.parametrize("is_sparse", [False, True])
def test_one_call_scores_new_days_whose_labels_differ(model, is_sparse, tmp_path, caplog):
    new = SHUFFLED.isel(day=[6, 7]).assign_coords(a=["s", "p", "other", "q", "r"])
    cells = X[6:].values.copy()
    cells[:, 4] = 0 if is_sparse else np.nan
    given = events(new, tmp_path / "x") if is_sparse else new
    table, seen = model.project(given, "day", as_frame=True), ~np.isnan(cells[0].ravel())
    assert f"Skipped 10 {'entries' if is_sparse else 'cells'}" in caplog.text
    assert '1 label of "a" ("other")' in caplog.text
    design = np.stack([full(w, model.factors[1:]).ravel() for w in np.diag(model.weights)], axis=1)
    scores, squares, *_ = np.linalg.lstsq(design[seen], cells.reshape(2, -1).T[seen])
    assert list(table.index) == list(COORDS["day"][6:])
    np.testing.assert_allclose(table[["component_0", "component_1"]], scores.T)
    np.testing.assert_allclose(table["residual"], np.sqrt(squares))
    old, rows = (np.column_stack([np.ones(len(m)), m]) for m in (model.factors[0], scores.T))
    np.testing.assert_allclose(table["leverage"], ((rows @ np.linalg.pinv(old)) ** 2).sum(axis=1))
    pd.testing.assert_frame_equal(model.residuals(given, "day"), table.iloc[:, 2:])


def test_old_and_new_days_share_a_table_and_a_lone_slice_needs_no_day(model, tmp_path):
    table = model.residuals(X[[7, 2]], "day")
    np.testing.assert_allclose(table.iloc[1], model.residuals(X[:6], "day").iloc[2])
    np.testing.assert_allclose(table.iloc[0], model.residuals(X[7:], "day").iloc[0])
    day = SHUFFLED.isel(day=7, drop=True)
    for given in (day, events(day, tmp_path / "x")):
        np.testing.assert_allclose(model.project(given, "day"), model.project(X[7:], 0))


def test_factor_match_goes_by_label_and_skips_modes(model):
    turned = dataclasses.replace(
        model,
        factors=[model.factors[0], model.factors[2][::-1], model.factors[1]],
        mode_names=("day", "b", "a"),
        labels=(model.labels[0], model.labels[2][::-1], model.labels[1]),
    )
    assert sw.factor_match(model, turned) == pytest.approx(1)
    later = sw.cp(SHUFFLED.isel(day=slice(3, 8)), 2)
    with pytest.raises(sw.InputError, match='"day" has "2024-01-07"'):
        sw.factor_match(model, later)
    aligned = [later.to_frame(mode).sort_index().to_numpy() for mode in "ab"]
    expected = sw.factor_match((None, model.factors[1:]), (None, aligned))
    assert sw.factor_match(model, later, skip_modes=["day"]) == pytest.approx(expected)
    with pytest.raises(sw.InputError, match="no mode to compare"):
        sw.factor_match(model, model, skip_modes=[0, 1, 2])


def test_a_start_model_goes_by_label_and_new_labels_start_at_zero(model):
    factors = [np.vstack([model.factors[0], np.zeros((2, 2))]), *model.factors[1:]]
    by_position = [factors[2][::-1], factors[0], factors[1][[3, 0, 4, 1, 2]]]
    given = SHUFFLED.copy(data=np.ascontiguousarray(SHUFFLED))
    ours, expected = (sw.cp(given, 2, init=i, n_iter_max=1, tol=0) for i in (model, by_position))
    np.testing.assert_allclose(full(*ours), full(*expected), atol=1e-10)
    with pytest.raises(sw.InputError, match="no label in both"):
        sw.cp(X.assign_coords(a=list("ABCDE")), 2, init=model)


def test_a_model_keeps_and_shows_its_store_s_transform(tmp_path, caplog):
    tensor = events(abs(X), tmp_path / "x", transform="log1p")
    sw.cp(tensor, 1).save(tmp_path / "model")
    model = sw.load_model(tmp_path / "model")
    assert model.transform == "log1p"
    assert all("log1p" in text for text in (repr(model), model._repr_html_()))
    with pytest.raises(sw.InputError, match='transform="log1p"'):
        model.project(events(abs(X), tmp_path / "y", transform="sqrt"), "day")
    model.project(X, "day")
    assert "taken to be so already" in caplog.text


@pytest.mark.parametrize("center", [None, "day", "a"])
def test_impute_fills_only_the_gaps_in_the_data_s_own_order_and_units(center):
    gappy = X.where(np.random.default_rng(0).random(X.shape) > 0.2)
    model = sw.cp(sw.preprocess(gappy, center=center, scale="b") if center else gappy, 2, l2=0.1)
    expected = gappy.fillna(X.copy(data=model.to_dask().compute()))
    given = gappy.isel(a=[3, 0, 4]).transpose("b", "day", "a")
    filled = model.impute(given)
    assert (filled.mode_names, filled.labels[2].tolist()) == (given.dims, ["s", "p", "t"])
    np.testing.assert_allclose(filled.to_numpy(), expected.isel(a=[3, 0, 4]).transpose(*given.dims))


def test_impute_completes_listed_cells_and_new_slices(tmp_path):
    x = planted((9, 6, 7), 2)
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    model = sw.cp(unlisted(gappy[:7]), 2, missing="unlisted", tol=1e-12)
    model.impute(unlisted(gappy[:7]), tmp_path / "x")
    np.testing.assert_allclose(sw.open_tensor(tmp_path / "x").to_numpy(), x[:7], atol=1e-4)
    np.testing.assert_allclose(model.impute(gappy[7:], mode=0).to_numpy(), x[7:], atol=1e-4)
    with pytest.raises(sw.InputError, match="none is missing"):
        dataclasses.replace(model, missing="nan").impute(unlisted(gappy[:7]))
