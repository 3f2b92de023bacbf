"""A fitted model: predictions, reports, its store and its commands."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import patients

import slabwise as sw
from slabwise.cli.main import main

FRAME = patients().drop(columns="days")
FIXTURE = Path(__file__).parents[2] / "store/fixtures/v1/regression"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("t.csv", index=False)
    return sw.logistic_regression("t.csv", "cured", categorical=["ward"])


@pytest.fixture
def run(model, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_saved_model_keeps_its_columns_and_categories(model):
    model.save("m.zarr")
    again = sw.load_model("m.zarr")
    assert repr(again.summary()) == repr(model.summary())
    assert (again.classes, again.history) == (model.classes, model.history)
    west = FRAME[FRAME["ward"] == "west"]
    np.testing.assert_allclose(
        again.predict(west[["dose", "ward", "age"]]), model.predict(FRAME)[west.index]
    )


def test_a_model_of_format_1_opens():
    model = sw.load_model(FIXTURE)
    assert model.coef.to_dict() == pytest.approx({"soil[sand]": -3, "rain": 2})
    assert model.predict({"soil": ["sand"], "rain": [10]}) == pytest.approx([22])


def test_an_unseen_category_is_named_and_nothing_is_written(model):
    FRAME.assign(ward=FRAME["ward"].mask(FRAME.index == 9, "south")).to_csv("new.csv", index=False)
    with pytest.raises(sw.InputError, match=r'line 11: .* "south" in column "ward".*"east"'):
        model.predict("new.csv", out="p.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["new.csv", "t.csv"]


def test_predictions_replace_only_predictions(model):
    model.predict("t.csv", out="p.csv")
    with pytest.raises(sw.InputError, match="already exists"):
        model.predict("t.csv", out="p.csv")
    with pytest.raises(sw.InputError, match="never overwritten"):
        model.predict("t.csv", out="t.csv", overwrite=True)
    gappy = FRAME.assign(age=FRAME["age"].mask(FRAME.index == 1))[:3]
    model.predict(gappy, out="p.csv", overwrite=True, drop_missing=True)
    np.testing.assert_allclose(
        pd.read_csv("p.csv")["prediction"], model.predict(FRAME)[:3] * [1, np.nan, 1]
    )


def test_a_matrix_to_predict_for_needs_the_model_s_columns():
    model = sw.logistic_regression(FRAME, "cured", features=["dose", "age"])
    np.testing.assert_allclose(
        model.predict(FRAME[["dose", "age"]].to_numpy()), model.predict(FRAME)
    )
    with pytest.raises(sw.InputError, match=r"shape \(1, 2\)"):
        model.predict([0.1, 50])


def test_names_stay_text_in_jupyter():
    frame = FRAME.rename(columns={"age": "<b>", "cured": "<i>"}).replace("east", "<u>")
    model = sw.logistic_regression(frame, "<i>", categorical="ward")
    for page in (model._repr_html_(), model.summary()._repr_html_()):
        assert "&lt;b&gt;" in page
        assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))


def test_the_commands_give_the_library_s_results(run, model):
    status, output, _ = run(
        "regress t.csv --target cured --family logistic --categorical ward --out m.zarr --json"
    )
    fields = json.loads(output)
    assert (status, fields["coef"], fields["n_rows"]) == (0, model.coef.to_dict(), 300)
    assert run("info m.zarr")[1] == f"{model.summary()}\n"
    expected = model.predict("t.csv")
    assert json.loads(run("predict m.zarr t.csv --json")[1])["predictions"] == expected.tolist()
    printed = run("predict m.zarr t.csv")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(printed))["prediction"], expected)
    run("predict m.zarr t.csv --out p.csv")
    assert Path("p.csv").read_text() == printed
    run("export m.zarr tables")
    np.testing.assert_allclose(pd.read_csv("tables/coefficients.csv")["coef"][1:], model.coef)


def test_the_commands_refuse_bad_input(run):
    status, output, errors = run("regress t.csv --target age --features dose,ward")
    assert (status, output) == (2, "")
    assert "--categorical ward" in errors


def test_ids_that_turn_from_numbers_to_text_are_carried_as_typed(model):
    ids, engine = [*map(str, range(11_998)), None, "007"], sw.Engine(memory="8MB")
    frame = pd.concat([FRAME] * 40).assign(
        id=ids, visit=pd.array([None, *range(2**53, 2**53 + 11_999)])
    )
    frame.to_csv("new.csv", index=False)
    model.predict("new.csv", keep=["id", "visit"], out="p.parquet", engine=engine)
    written = pd.read_parquet("p.parquet", dtype_backend="numpy_nullable")
    for table in written, model.predict("new.csv", keep=["id", "visit"], engine=engine):
        assert table["id"].fillna("").tolist() == [text or "" for text in ids]
        assert table["visit"][1:].tolist() == frame["visit"][1:].tolist()
        np.testing.assert_allclose(table["prediction"], model.predict(frame))
