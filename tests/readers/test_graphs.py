import gzip

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import slabwise as sw

TEXT = "+yes a:1 b:2.5\n?no b:-1\n*yes\n? a:3\n#edge 1 2 x\n#edge 4 3 y\n"
NODES = "id,size,label,held_back\n007,1.5,cat,0\n7,2.5,,0\nNA,3.5,dog,1\n"
EDGES = "source,target,type\n7,007,x\nNA,7,y\n"


@pytest.fixture
def read(tmp_path):
    def read(*texts, **options):
        paths = [tmp_path / name for name in ("nodes.txt", "edges.txt")[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return sw.read_graph(*paths, **options)

    return read


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff# edges follow\n\n" + TEXT.replace(" ", " \t").replace("\n", "\r\n")[:-2]]
)
def test_opencrf_text_is_read(read, text):
    graph = read(text)
    assert graph.features.toarray().tolist() == [[1, 2.5], [0, -1], [0, 0], [3, 0]]
    assert (graph.labels.tolist(), graph.label_names.tolist()) == ([1, 0, 1, -1], ["no", "yes"])
    assert graph.held_back.tolist() == [False, True, True, False]
    assert graph.edges.tolist() == [[0, 1], [3, 2]]
    assert graph.type_names[graph.edge_types].tolist() == ["x", "y"]


def test_opencrf_text_may_be_compressed(tmp_path):
    (tmp_path / "graph.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert sw.read_graph(tmp_path / "graph.gz").n_edges == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("#edge 1 5 x", "there is no node 5"),
        ("#edge 0 1 x", "there is no node 0"),
        ("#edge 1 2 x 3", "some edges have a weight"),
        ("#edge 1 2 x 3 4", "is no edge"),
        ("#triangle 1 2 3 x", "#triangle joins three nodes"),
        ("# Triangle 1 2 3", "#triangle joins three nodes"),
        ("#edge 1", "is no edge"),
        ("#edge 1 2", "some have none"),
        ("+no a:one", '"a:one" is no feature'),
        ("+no a:nan", '"a:nan" is no feature'),
        ("no a:1", '"no" is no label'),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(sw.InputError, match=f"line 7: .*{words}"):
        read(TEXT + line)


@pytest.mark.parametrize("separators", [",.", ";,", "\t."])
def test_tables_keep_raw_ids_and_names(read, separators):
    graph = read(*(text.translate(str.maketrans(",.", separators)) for text in (NODES, EDGES)))
    assert graph.node_ids.tolist() == ["007", "7", "NA"]
    assert (graph.features.tolist(), list(graph.feature_names)) == ([[1.5], [2.5], [3.5]], ["size"])
    assert (graph.labels.tolist(), graph.label_names.tolist()) == ([0, -1, 1], ["cat", "dog"])
    assert graph.held_back.tolist() == [False, False, True]
    assert graph.edges.tolist() == [[1, 0], [2, 1]]
    assert graph.type_names[graph.edge_types].tolist() == ["x", "y"]


def test_columns_may_be_named_and_categorical():
    nodes = pd.DataFrame(
        {"c": ["u", None, "v"], "n": [30, 10, 20], "topic": [2, None, 0], "x": 4, "junk": "?"}
    )
    edges = pd.DataFrame({"how": [5, 3], "b": ["10", "20"], "a": [30, 30]})
    names = {"node": "n", "label": "topic", "source": "a", "target": "b", "edge_type": "how"}
    graph = sw.read_graph(nodes, edges, **names, features=["x"], categorical=["c"])
    assert graph.feature_names.tolist() == ["x", "c=u", "c=v"]
    assert graph.features.toarray().tolist() == [[4, 1, 0], [4, 0, 0], [4, 0, 1]]
    assert graph.labels.tolist() == [2, -1, 0]
    assert (graph.edges.tolist(), graph.edge_types.tolist()) == ([[0, 1], [0, 2]], [5, 3])


def test_tables_with_no_header_have_the_label_last(read):
    graph = read("31\t0\t1\tAI\n12\t1\t1\tDB\n5\t1\t0\tAI\n", "5\t31\n12\t5\n")
    assert graph.label_names[graph.labels].tolist() == ["AI", "DB", "AI"]
    assert graph.edges.tolist() == [[2, 0], [1, 2]]


@pytest.mark.parametrize(
    ("cells", "unknown", "expected"),
    [
        ("1.0,,0.0", None, [1, None, 0]),
        ("a,NA,?", None, ["a", None, None]),
        ("EU,NA,x", ["x"], ["EU", "NA", None]),
        ("1,-1,0", None, [1, None, 0]),
        ("1,-1,", None, [1, -1, None]),
        (",,", None, [None, None, None]),
    ],
)
def test_what_stands_for_no_label(read, cells, unknown, expected):
    rows = "".join(f"{n},{cell}\n" for n, cell in enumerate(cells.split(",")))
    graph = read("id,label\n" + rows, "source,target\n", unknown=unknown)
    names = range(9) if graph.label_names is None else graph.label_names
    assert [None if label < 0 else names[label] for label in graph.labels] == expected


@pytest.mark.parametrize(
    ("nodes", "edges", "words"),
    [
        (NODES, EDGES + "7,8,x\n", 'edges.txt, line 4: there is no node "8"'),
        (NODES, EDGES + "7,,x\n", "edges.txt, line 4: .* is empty. Fill it in, or delete"),
        (NODES + "7,1,cat,0\n", EDGES, 'line 5: the id "7" .* comes twice'),
        (NODES + "8,big,cat,0\n", EDGES, "line 5: .* categorical="),
        (NODES + "8,,cat,0\n", EDGES, 'line 5: the cell in column "size" is empty'),
        (NODES + "8,1,cat,maybe\n", EDGES, 'holds "maybe"'),
        (NODES.replace("label", "topic"), EDGES, 'label= .*"topic"'),
    ],
)
def test_a_fault_in_a_table_is_named(read, nodes, edges, words):
    with pytest.raises(sw.InputError, match=words):
        read(nodes, edges)


def test_tables_take_sep_and_header(read):
    graph = read("a~1~x\nb~2~y\n", "a~b\n", sep="~", header=False)
    assert (graph.node_ids.tolist(), graph.edges.tolist()) == (["a", "b"], [[0, 1]])


def test_a_table_alone_asks_for_the_edges(read):
    with pytest.raises(sw.InputError, match="give the table of edges"):
        read(NODES)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"edges": [[0, 1], [1, 3]]}, r"Row 1 of edges is \[1, 3\]"),
        ({"edges": [[0, 0.5]]}, "Row 0 of edges"),
        ({"edges": [[0, 1, 2], [1, 2, 0]]}, "edges has shape"),
        ({"labels": [0, 1]}, "there are 3 nodes"),
        ({"labels": [0, 1, -2]}, r"labels\[2\] is -2"),
        ({"labels": [0, 1, 0.5]}, "fractions"),
        ({"edge_types": [0, 0]}, "there are 1 edges"),
        ({"held_back": [0, 1, 2]}, "True or False"),
        ({"features": np.diag([1, np.nan, 1])}, r"features\[1, 1\] is nan"),
        ({"features": scipy.sparse.diags([1, 1, np.inf])}, r"features\[2, 2\] is inf"),
        ({"features": pd.DataFrame({"a": list("xyz")})}, "get_dummies"),
    ],
)
def test_bad_arrays_are_named(arguments, words):
    with pytest.raises(sw.InputError, match=words):
        sw.Graph(**{"features": np.eye(3), "labels": [0, 1, -1], "edges": [[0, 1]]} | arguments)


def test_labels_that_look_alike_stay_apart_with_a_note(caplog):
    nodes = pd.DataFrame({"id": [1, 2, 3], "label": ["Theory", "theory.", "systems"]})
    graph = sw.read_graph(nodes, pd.DataFrame({"source": [1], "target": [2]}))
    assert len(graph.label_names) == 3
    assert '"Theory" and "theory." count as two values of "label"' in caplog.text


def test_labels_in_two_cases_get_one_note(read, caplog):
    read("id,label\n1,Tea\n2,tea\n", "source,target\n1,2\n")
    read("+Tea a:1\n+tea a:2\n")
    assert ['"Tea" and "tea"' in each for each in caplog.messages] == [True, True]


def test_opencrf_edges_may_count_from_0(read, caplog):
    from_0 = TEXT.replace("1 2 x", "0 1 x").replace("4 3 y", "3 2 y")
    assert read(from_0).edges.tolist() == [[0, 1], [3, 2]]
    assert read(from_0).node_ids.tolist() == [0, 1, 2, 3]
    assert "counted from 0" in caplog.text
    assert read(TEXT.replace("4 3 y", "3 2 y"), index_base=0).edges.tolist() == [[1, 2], [3, 2]]
    with pytest.raises(sw.InputError, match=r"line 5: there is no node 0.*index_base="):
        read(from_0, index_base=1)


def test_comments_that_look_like_factors_are_counted(read, caplog):
    read("# made in 2013\n" + TEXT)
    assert not caplog.text
    assert read(TEXT + "#clique 1 2 3\n#egde 1 2 x\n").n_edges == 2
    assert "took 2 line(s) of a # word and numbers, such as line 7" in caplog.text


def test_edges_have_weights_and_those_to_no_node_may_be_dropped(read, caplog):
    text = TEXT.replace(" x", " x 0.5\n#edge 9 1 z 7").replace(" y", " y 2")
    table = "weight,a,b,type\n0.5,007,7,x\n7,8,7,z\n2,NA,7,y\n"
    arrays = np.eye(3), [0, 1, -1], [[0, 1], [3, 0], [2, 1]], list("xzy")
    for graph in (
        read(text, unknown_nodes="drop"),
        read(NODES, table, edge_weight="weight", unknown_nodes="drop"),
        sw.Graph(*arrays, edge_weights=[0.5, 7, 2], unknown_nodes="drop"),
    ):
        assert (graph.edge_weights.tolist(), graph.n_dropped_edges) == ([0.5, 2], 1)
        assert graph.type_names[graph.edge_types].tolist() == ["x", "y"]
        assert graph.edges[0].tolist() == [0, 1]
    assert caplog.text.count("Dropped 1 of 3 edges") == 3
    assert read(NODES, table, unknown_nodes="drop").edge_weights is None
    assert 'such as "weight", name it with edge_weight=' in caplog.text
    with pytest.raises(sw.InputError, match=r"line 5: the weight is -0\.5"):
        read(text.replace("0.5", "-0.5"))
    with pytest.raises(sw.InputError, match=r"line 2: the weight is -0\.5"):
        read(NODES, table.replace("0.5", "-0.5"), edge_weight="weight", unknown_nodes="drop")
