import json
from pathlib import Path

import pandas as pd
import pytest

import slabwise as sw

TEXT = "+1 a:1\n+0 b:1\n?1 a:1\n?0 b:1\n?0 a:1\n#edge 1 3 x\n#edge 2 4 x\n"


@pytest.fixture
def run(command_line):
    Path("g.txt").write_text(TEXT)
    return command_line


def test_a_graph_is_labelled_saved_shown_and_exported(run):
    status, output, _ = run(
        "factor-graph g.txt --parts 2 --l2 2 --out m --predictions p.csv --json"
    )
    fields = json.loads(output)
    assert (status, fields["accuracy"], fields["f1"], fields["parts"]) == (0, 2 / 3, 2 / 3, 2)
    expected = sw.fit_factor_graph("g.txt", parts=2, l2=2).to_frame()
    pd.testing.assert_frame_equal(pd.read_csv("p.csv", index_col=0), expected)
    assert json.loads(run("info m --json")[1]) == fields
    assert run("export m tables")[0] == 0
    assert Path("tables/predictions.csv").read_text() == Path("p.csv").read_text()


def test_only_earlier_predictions_are_replaced(run):
    assert run("factor-graph g.txt --predictions p.csv")[0] == 0
    assert run("factor-graph g.txt --predictions p.csv")[0] == 2
    assert run("factor-graph g.txt --predictions p.csv --overwrite")[0] == 0
    assert run("factor-graph g.txt --predictions g.txt --overwrite")[0] == 2
    assert Path("g.txt").read_text() == TEXT


def test_tables_are_labelled_and_formulas_stay_text(run):
    Path("n.csv").write_text("who,x,topic\n=A1,1,=1+1\nb,-1,B\nc,2,\n")
    Path("e.csv").write_text("from,to\n=A1,c\n")
    assert run("factor-graph n.csv --edges e.csv --label topic --predictions p.csv")[0] == 0
    assert pd.read_csv("p.csv", index_col=0)["label"].to_dict() == {
        "'=A1": "'=1+1",
        "b": "B",
        "c": "'=1+1",
    }


def test_an_edge_to_no_node_exits_with_2_and_names_the_line(run):
    Path("g.txt").write_text(TEXT + "#edge 1 9 x\n")
    status, _, errors = run("factor-graph g.txt")
    assert status == 2
    assert "g.txt, line 8: there is no node 9" in errors
    assert run("factor-graph g.txt --unknown-nodes drop --no-fit-intercept --out m")[0] == 0
    assert not sw.load_model("m").intercept.any()
