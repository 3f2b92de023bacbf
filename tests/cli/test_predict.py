"""``slabwise predict``, on every kind of model."""

import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest
from support import planted

import slabwise as sw
from slabwise.cli.main import main

CELLS = planted((2, 3, 4), 2)
LABELS = [["007", "7"], [10, 20, 30], np.arange(4).astype("datetime64[D]")]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Predict from a model and a table's text. Gives the table printed, or the error."""
    monkeypatch.chdir(tmp_path)

    def run(model, text, flags=""):
        model.save("m.zarr", overwrite=True)
        (tmp_path / "t.csv").write_text(text)
        with pytest.raises(SystemExit) as stop:
            main(f"predict m.zarr t.csv {flags}".split())
        output, errors = capsys.readouterr()
        if stop.value.code or "--json" in flags:
            return errors if stop.value.code else json.loads(output)
        return pd.read_csv(io.StringIO(output), dtype={"who": str, "id": str})

    return run


@pytest.fixture
def tensor(tmp_path):
    names = ["who", "where", "when"]
    return sw.save_tensor(CELLS, tmp_path / "x.zarr", mode_names=names, labels=LABELS)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: sw.cp(x, 2, tol=1e-12, n_iter_max=2000),
        lambda x: sw.tucker(x, 2),
        lambda x: sw.tensor_train(x, error=1e-6),
    ],
    ids=["cp", "tucker", "train"],
)
def test_cells_go_by_the_names_of_modes_and_by_label(run, tensor, fit):
    text = "When,id,who,where\n1970-01-04,a,7,10\n1970-01-02 00:00:00,b,007,30.0\n"
    table = run(fit(tensor), text, "--keep id")
    assert list(table) == ["id", "who", "where", "When", "prediction"]
    assert table["who"].tolist() == ["7", "007"]
    np.testing.assert_allclose(table["prediction"], [CELLS[1, 0, 3], CELLS[0, 2, 1]], rtol=1e-4)


def test_a_note_says_that_predictions_are_after_a_transform(run, caplog):
    run(dataclasses.replace(sw.cp(CELLS, 1), transform="log1p"), "i,j,k\n1,2,0\n")
    assert 'after the transform "log1p"' in caplog.text


def test_a_model_with_no_labels_takes_indices(run):
    model = sw.cp(CELLS, 1)
    expected = model.predict([[1, 2, 0]])
    np.testing.assert_allclose(run(model, "i,j,k\n1,2,0\n")["prediction"], expected)
    assert "--modes" in run(model, "k,j,i,x\n0,2,1,9\n")
    fields = run(model, "k,j,i,x\n0,2,1,9\n0,3,1,9\n", "--modes i,j,k --unknown nan --json")
    assert fields["predictions"] == [pytest.approx(expected[0]), None]
    assert 'line 2: the model has not seen "3" in column "j"' in run(model, "i,j,k\n1,3,0\n")
    assert run(model, "i,j,k\n").empty
    np.testing.assert_allclose(run(model, "1 2 0 0.5\n", "--no-header")["prediction"], expected)
    assert "--edges does not apply" in run(model, "i,j,k\n1,2,0\n", "--edges e.csv")


@pytest.mark.slow
def test_a_recommender_scores_pairs(run):
    ratings = pd.DataFrame({"user": list("aabc"), "item": list("xyyz"), "n": [1, 2, 3, 4]})
    model = sw.implicit_als(ratings, rank=2)
    users, items = model.to_frame(0), model.to_frame(1)
    table = run(model, "item,user\nz,a\nx,b\n")
    expected = [users.loc["a"] @ items.loc["z"], users.loc["b"] @ items.loc["x"]]
    np.testing.assert_allclose(table["prediction"], expected, rtol=1e-4, atol=1e-6)
    assert 'line 2: the user "new" was not in the ratings' in run(model, "user,item\nnew,x\n")
    assert run(model, "p,q\nx,new\n", "--modes q,p --unknown zero")["prediction"].tolist() == [0]
    text = "id,customer,song\n007,,x\n008,a,z\n009,new,z\n"
    table = run(model, text, "--keep id --drop-missing --unknown nan")
    assert list(table) == ["id", "customer", "song", "prediction"]
    assert table["id"].tolist() == ["007", "008", "009"]
    np.testing.assert_allclose(table["prediction"], [np.nan, expected[0], np.nan], atol=1e-6)
    assert run(model, "user,item\n").empty


@pytest.mark.slow
def test_a_factor_graph_labels_new_nodes(run, tmp_path):
    nodes = pd.DataFrame({"id": list("abcd"), "size": [1, 2, -1, -2], "label": list("uuvv")})
    model = sw.fit_factor_graph(sw.read_graph(nodes, pd.DataFrame({"s": ["a"], "t": ["b"]})))
    (tmp_path / "e.csv").write_text("source,target\np,r\n")
    table = run(model, "id,size,label\np,3,\nq,-3,\nr,1,u\n", "--edges e.csv")
    assert table[["node", "prediction"]].to_numpy().tolist() == [["p", "u"], ["q", "v"], ["r", "u"]]
    expected = model.predict_marginals(sw.read_graph("t.csv", "e.csv"))
    np.testing.assert_allclose(table[["p_u", "p_v"]], expected)


@pytest.mark.slow
def test_new_nodes_need_no_labels_and_are_read_as_the_model_knows_them(run, tmp_path):
    nodes = pd.DataFrame({"id": list("abcd"), "zone": [1, 1, 2, 2], "label": list("uuvv")})
    edges = pd.DataFrame({"source": ["a"], "target": ["b"]})
    model = sw.fit_factor_graph(sw.read_graph(nodes, edges, categorical=["zone"]))
    (tmp_path / "e.csv").write_text("source,target\nq,r\n")
    table = run(model, "id,who,zone\np,007,2\nq,Ann,1\nr,Bo,1\n", "--edges e.csv --keep who")
    assert table["prediction"].tolist() == list("vuu")
    assert table["who"].tolist() == ["007", "Ann", "Bo"]
    graph = sw.read_graph("t.csv", "e.csv", label=False, features=[], categorical=["zone"])
    np.testing.assert_allclose(table[["p_u", "p_v"]], model.predict_marginals(graph))


def test_a_regression_carries_ids_and_has_a_choice_for_new_categories(run):
    table = {"x": [0, 1, 0, 1], "kind": [1, 1, 3, 3], "y": [1, 3, 11, 13]}
    model = sw.linear_regression(table, "y", categorical="kind")
    text = "id,kind,x\n007,3.0,2\n08,2,2\n"
    assert 'line 3: the model has not seen "2" in column "kind"' in run(model, text)
    for unknown, value in ("base", 5), ("nan", np.nan):
        run(model, text, f"--keep id --unknown {unknown} --out p.parquet --overwrite")
        written = pd.read_parquet("p.parquet")
        assert written["id"].tolist() == ["007", "08"]
        np.testing.assert_allclose(written["prediction"], [15, value])
    assert list(run(model, "id,kind,x\n", "--keep id")) == ["id", "prediction"]
