from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from networks import changed, exact_marginals, planted_network, random_tree, weights_of

import slabwise as sw

FEATURES = pd.DataFrame({"up": [1.0, -1, 2, -2, 1, 3, -1], "one": 1.0})
LABELS = ["<b>", "=1+1", "<b>", "=1+1", "=1+1", "<b>", None]
NAMED = sw.Graph(
    FEATURES, LABELS, [[0, 2], [1, 3]], ["x", "y"], [0, 0, 1, 1, 1, 1, 0], node_ids=list("abcdefg")
)


@pytest.fixture(scope="module")
def named():
    return sw.fit_factor_graph(NAMED)


def test_results_carry_the_graph_s_names(named):
    assert named.predictions.tolist() == ["<b>", "=1+1", "<b>", "=1+1", "<b>", "<b>", "=1+1"]
    assert named.to_frame().loc["c", "p_<b>"] == named.marginals[2, 0]
    assert named.node_weights.loc["up", "<b>"] > 0
    assert named.edge_weights.loc["y"].shape == (2, 2)
    assert "<b>" not in named._repr_html_()


def test_with_two_classes_f1_is_the_second_s(named):
    assert (named.accuracy, named.f1) == (3 / 4, 2 / 3)


def test_with_more_classes_f1_is_their_mean():
    graph = planted_network(200, 150)
    model = sw.fit_factor_graph(graph)
    true, chosen = graph.labels[graph.held_back], model.predictions[graph.held_back]
    scores = [
        2 * ((true == k) & (chosen == k)).sum() / ((true == k).sum() + (chosen == k).sum())
        for k in range(5)
    ]
    assert model.f1 == pytest.approx(np.mean(scores))
    assert model.accuracy == (true == chosen).mean() < 0.9


@pytest.mark.parametrize("parts", [1, 3])
def test_another_tree_gets_its_exact_marginals(parts):
    model, other = sw.fit_factor_graph(random_tree(12, 2)), random_tree(10, 2, seed=5)
    expected = exact_marginals(other, *weights_of(model))
    np.testing.assert_allclose(model.predict_marginals(other, parts=parts), expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(other), expected.argmax(1))


def test_a_model_labels_another_network_even_with_no_known_label():
    model, other = (
        sw.fit_factor_graph(planted_network(1000, 3000)),
        planted_network(1000, 3000, seed=1),
    )
    assert (model.predict(other) == other.labels)[other.held_back].mean() > 0.9
    assert (model.predict(changed(other, labels=[-1] * 1000)) == other.labels).mean() > 0.9


def test_features_labels_and_types_are_matched_by_name(named):
    other = sw.Graph(FEATURES[["one", "up"]][1::2], ["=1+1", None, None], [[0, 1]], ["y"])
    np.testing.assert_allclose(named.predict_marginals(other), named.marginals[1::2], atol=1e-5)


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (sw.Graph(FEATURES[["up"]], LABELS, []), 'lacks the model\'s feature "one"'),
        (sw.Graph(np.eye(7), LABELS, []), "has 7 features"),
        (sw.Graph(FEATURES, ["new"] * 7, []), 'the label "new"'),
        (sw.Graph(FEATURES, LABELS, [[0, 1]], ["z"]), 'the edge type "z"'),
    ],
)
def test_a_graph_that_does_not_match_is_refused(named, graph, words):
    with pytest.raises(sw.InputError, match=words):
        named.predict(graph)


@pytest.mark.parametrize("graph", [NAMED, sw.Graph(np.ones((3, 0)), [3, 7, -1], [])])
def test_a_saved_model_is_the_same(graph, tmp_path):
    model = sw.fit_factor_graph(graph)
    model.save(tmp_path / "model")
    loaded = sw.load_model(tmp_path / "model")
    assert (repr(loaded), loaded.history) == (repr(model), model.history)
    pd.testing.assert_frame_equal(loaded.to_frame(), model.to_frame())
    pd.testing.assert_frame_equal(loaded.node_weights, model.node_weights)
    np.testing.assert_array_equal(loaded.predict_marginals(graph), model.predict_marginals(graph))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_predicts_as_it_did(version):
    """The fixtures are models of ``NAMED``. That of format 1 has no intercept."""
    loaded = sw.load_model(Path(__file__).parents[2] / f"store/fixtures/v{version}/factor-graph")
    assert loaded.node_ids.tolist() == list("abcdefg")
    assert (loaded.accuracy, loaded.intercept.any()) == (0.75, version == 2)
    np.testing.assert_allclose(loaded.predict_marginals(NAMED), loaded.marginals, atol=1e-5)
    fitted = sw.fit_factor_graph(NAMED, fit_intercept=version == 2)
    np.testing.assert_allclose(fitted.marginals, loaded.marginals, atol=1e-3)
