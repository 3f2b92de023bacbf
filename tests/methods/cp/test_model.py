import dataclasses

import numpy as np
import pandas as pd
import pytest
from support import assert_same_model, full

import slabwise as sw

X = np.einsum("i,j,k->ijk", [1.0, 2], [1, -3, 2], [1, 5])
DAYS = pd.to_datetime(["2024-01-01", "2024-01-02"])
LABELS = {"user": [900, 17], "item": ["007", "7", "$\\bad{$"], "<b>day": DAYS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "x"
    return sw.cp(sw.save_tensor(X, path, mode_names=list(LABELS), labels=LABELS), 1)


def test_a_model_is_a_frozen_pair(model):
    weights, factors = model
    assert (model[0], model[1], len(model)) == (weights, factors, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.fit = 0
    np.testing.assert_allclose(full(*model), X)
    np.testing.assert_allclose(model.to_dask().compute(), X)
    assert "<b>day" not in model._repr_html_()


def test_predict_takes_indices_or_labels(model):
    assert model.predict([[1, 1, 1], [0, 2, 0]]) == pytest.approx([-30, 2])
    cells = pd.DataFrame(
        {"<b>day": ["2024-01-02", DAYS[0]], " Item": [7, "007"], "user": ["17", 900]}
    )
    assert model.predict(cells) == pytest.approx([-30, 1])


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ([[0, 3, 0]], '3 is no index of mode "item"'),
        ([[-1, 0, 0]], "-1 is no index"),
        ([[0.5, 0, 0]], "0.5 is no index"),
        ([0, 0, 0], r"must have \(n, 3\)"),
        (pd.DataFrame({"user": [900], "item": ["7"]}), 'column named "<b>day"'),
        (
            pd.DataFrame({"user": ["0900"], "item": ["7"], "<b>day": DAYS[:1]}),
            '"0900" is not a label',
        ),
    ],
)
def test_a_bad_cell_is_named(model, coords, message):
    with pytest.raises(sw.InputError, match=message):
        model.predict(coords)


def test_labels_reach_the_tables_and_the_picture(model, tmp_path):
    top = model.top(1)
    assert list(top.columns) == ["component", "mode", "label", "loading"]
    assert dict(zip(top["mode"], top["label"], strict=True)) == {
        "user": 17,
        "item": "7",
        "<b>day": DAYS[1],
    }
    assert model.to_frame("item").loc["7", 0] == pytest.approx(3 / 14**0.5)
    figure = model.plot()
    figure.savefig(tmp_path / "picture.png")  # which fails if a label is taken for mathematics
    ticks = [
        t.get_text()
        for axes in figure.axes
        for t in axes.get_yticklabels() + axes.get_xticklabels()
    ]
    assert set(LABELS["item"]) <= set(ticks)


def test_a_saved_model_comes_back_whole(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = sw.load_model(tmp_path / "model")
    assert_same_model(loaded, model, 0)
    for name in ("fit", "history", "n_iter", "converged", "n_reads", "mode_order", "mode_names"):
        assert getattr(loaded, name) == getattr(model, name)
    pd.testing.assert_frame_equal(loaded.top(), model.top())
    with pytest.raises(sw.InputError, match="overwrite"):
        model.save(tmp_path / "model")


def test_to_xarray_keeps_names_and_labels_even_where_they_clash(tmp_path):
    x = np.outer([1.0, 2.0], [3.0, 4.0, 5.0])
    named = {"mode_names": ["component", "day"], "labels": [["a", "b"], None]}
    found = sw.cp(sw.save_tensor(x, tmp_path / "x", **named), 1).to_xarray()
    full = (found["component_factor"] * found["day_factor"] * found["weights"]).sum("component_2")
    np.testing.assert_allclose(full.sel(component="b"), x[1])
