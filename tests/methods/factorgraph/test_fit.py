import sys

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from networks import (
    changed,
    exact_gradient,
    exact_marginals,
    planted_network,
    random_tree,
    weights_of,
)
from scipy.special import log_softmax
from support import added_memory

import slabwise as sw
from slabwise.methods.factorgraph import partition
from slabwise.methods.factorgraph.parts import Network

GRAPH = planted_network()


@pytest.fixture(scope="module")
def whole():
    return sw.fit_factor_graph(GRAPH)


def logistic_scores(graph):
    """Multinomial regression on the known nodes, with l2 = 1 but for the intercept."""
    x = np.column_stack([np.ones(graph.n_nodes), graph.features])
    known, k = ~graph.held_back, graph.labels.max() + 1

    def loss(flat):
        logs = log_softmax(x[known] @ flat.reshape(-1, k), axis=1)
        return flat[k:] @ flat[k:] / 2 - logs[np.arange(len(logs)), graph.labels[known]].sum()

    found = scipy.optimize.minimize(loss, np.zeros(x.shape[1] * k)).x
    return log_softmax(x @ found.reshape(-1, k), axis=1)


@pytest.mark.parametrize(("n_nodes", "k", "l2"), [(12, 2, 1.0), (11, 2, 0.1), (7, 5, 1.0)])
def test_on_a_tree_learning_ends_where_the_exact_gradient_is_zero(n_nodes, k, l2):
    graph = random_tree(n_nodes, k)
    if l2 < 1:
        graph = changed(graph, edge_weights=np.linspace(0, 3, graph.n_edges))
    model = sw.fit_factor_graph(graph, l2=l2, tol=3e-5)
    assert model.converged
    assert max(abs(each).max() for each in exact_gradient(graph, *weights_of(model), l2)) < 2e-3
    np.testing.assert_allclose(
        model.marginals, exact_marginals(graph, *weights_of(model)), atol=1e-5
    )


def test_five_planted_classes_are_found_far_better_than_without_edges(whole):
    baseline = (logistic_scores(GRAPH).argmax(1) == GRAPH.labels)[GRAPH.held_back].mean()
    assert whole.converged
    assert whole.history[-1] < 1e-3 * max(whole.history)
    assert whole.accuracy > baseline + 0.3
    assert whole.cut_fraction == 0


def test_with_no_edges_it_is_logistic_regression():
    model = sw.fit_factor_graph(changed(GRAPH, edges=[], edge_types=None), parts=3)
    held = GRAPH.held_back
    np.testing.assert_allclose(
        model.marginals[held], np.exp(logistic_scores(GRAPH)[held]), atol=2e-3
    )


@pytest.mark.parametrize("partition", ["metis", "random"])
def test_parts_that_exchange_messages_give_the_whole_graph_s_answer(whole, partition):
    model = sw.fit_factor_graph(GRAPH, parts=4, partition=partition)
    assert model.converged
    np.testing.assert_allclose(model.marginals, whole.marginals, atol=1e-5)
    homes = model.node_parts[GRAPH.edges]
    assert model.cut_fraction == pytest.approx((homes[:, 0] != homes[:, 1]).mean())
    assert (model.cut_fraction < 0.4) == (partition == "metis")
    assert np.bincount(model.node_parts).max() < 110


def test_dropping_cut_edges_fits_the_graph_without_them():
    model = sw.fit_factor_graph(GRAPH, parts=3, partition="random", cut_edges="drop")
    inner = GRAPH.edges[np.equal(*model.node_parts[GRAPH.edges].T)]
    expected = sw.fit_factor_graph(changed(GRAPH, edges=inner, edge_types=None))
    np.testing.assert_allclose(model.marginals, expected.marginals, atol=5e-3)


def test_held_back_labels_are_never_looked_at(whole):
    labels = GRAPH.labels.copy()
    labels[GRAPH.held_back] = np.random.default_rng(0).integers(9, size=GRAPH.held_back.sum())
    model = sw.fit_factor_graph(changed(GRAPH, labels=labels))
    np.testing.assert_array_equal(model.marginals, whole.marginals)
    assert model.accuracy < 0.3


def test_sparse_features_give_the_dense_answer(whole):
    model = sw.fit_factor_graph(changed(GRAPH, features=scipy.sparse.coo_array(GRAPH.features)))
    np.testing.assert_allclose(model.marginals, whole.marginals, atol=1e-3)


def test_features_of_any_size_need_no_rate():
    model = sw.fit_factor_graph(changed(GRAPH, features=GRAPH.features * [1e6, 1, 1e-3, 1, 1] + 50))
    assert model.converged
    assert model.accuracy > 0.9


def test_thousands_of_features_are_learnt():
    chances = 0.01 + 0.02 * (np.arange(2000) % 5 == GRAPH.labels[:, None])
    words = scipy.sparse.csr_array(np.random.default_rng(0).random(chances.shape) < chances)
    model = sw.fit_factor_graph(changed(GRAPH, features=words, edges=[], edge_types=None))
    assert model.converged
    w, b = model.node_weights.to_numpy(), model.intercept.to_numpy()
    errors = np.exp(log_softmax(words @ w + b, axis=1)) - np.eye(5)[GRAPH.labels]
    gradient = words.T @ (errors * ~GRAPH.held_back[:, None]) + w
    assert abs(gradient).max() < 2e-3


def test_the_intercept_copes_with_classes_of_unequal_size():
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.2
    features = rng.standard_normal((600, 2)) + labels[:, None] - 0.2
    graph = sw.Graph(features, labels, [], held_back=rng.random(600) < 0.5)
    plain, larger = (
        sw.fit_factor_graph(graph, fit_intercept=False),
        1 - labels[graph.held_back].mean(),
    )
    assert not plain.intercept.any()
    assert plain.accuracy < larger < sw.fit_factor_graph(graph).accuracy


def test_an_edge_s_weight_counts_as_so_many_listings():
    graph, times = planted_network(150, 300), np.arange(300) % 4
    weighted = sw.fit_factor_graph(changed(graph, edge_weights=times), parts=2)
    tree = random_tree(8, 2)
    listed = changed(tree, edges=[*tree.edges, [2, 2]], edge_types=[*tree.edge_types, 1])
    doubled = changed(tree, edge_weights=[1] * 7 + [2])
    marginals = [sw.fit_factor_graph(each).marginals for each in (listed, doubled)]
    np.testing.assert_allclose(*marginals, atol=1e-3)
    kept = changed(
        graph, edges=graph.edges[times > 0], edge_types=None, edge_weights=times[times > 0]
    )
    np.testing.assert_allclose(weighted.marginals, sw.fit_factor_graph(kept).marginals, atol=5e-3)


def test_a_large_graph_is_cut_evenly_and_about_as_well_as_by_metis_alone(monkeypatch):
    rng, n = np.random.default_rng(0), 8000
    first = rng.integers(n, size=4 * n)
    edges = rng.permutation(n)[np.column_stack([first, (first + rng.geometric(0.05, 4 * n)) % n])]
    network, cuts = Network(None, np.zeros(n), edges, None), []
    for small in (5 * n, 2000):
        monkeypatch.setattr(partition, "_SMALL_GRAPH", small)
        parts = partition.split_nodes(network, 8, "metis", rng)
        assert np.bincount(parts).max() < 1.05 * n / 8
        cuts.append(np.not_equal(*parts[edges].T).mean())
    assert cuts[1] < 1.5 * cuts[0] < 0.1


def test_too_few_steps_are_told():
    with pytest.warns(sw.ConvergenceWarning, match="did not converge in 5 steps"):
        assert not sw.fit_factor_graph(GRAPH, n_iter_max=5).converged


def test_metis_gets_a_clean_graph():
    graph = sw.Graph(np.eye(4), [0, -1, -1, 1], [[0, 1], [0, 1], [1, 1], [1, 2], [2, 3]])
    a, b, c, d = sw.fit_factor_graph(graph, parts=2).node_parts
    assert a == b != c == d


@pytest.mark.parametrize("edges", [[], [[0, 0]], [[0, 2], [1, 3]]])
@pytest.mark.parametrize("parts", [1, 2, 50])
def test_any_count_of_parts_works_with_few_edges(edges, parts, capfd):
    graph = sw.Graph([[1.0], [-1], [2], [-2], [3]], [0, 1, -1, -1, -1], edges)
    model = sw.fit_factor_graph(graph, parts=parts)
    assert model.predictions.tolist() == [0, 1, 0, 1, 0]
    assert (model.accuracy, model.f1, model.converged) == (None, None, True)
    assert not capfd.readouterr().out


def test_without_metis_one_part_works_and_more_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert sw.fit_factor_graph(random_tree(6, 2)).converged
    with pytest.raises(sw.InputError, match=r"slabwise\[graph\]"):
        sw.fit_factor_graph(GRAPH, parts=2)


def test_without_metis_the_default_call_cuts_a_large_graph(whole, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    monkeypatch.setattr(partition, "_PART_SIZE", (GRAPH.n_nodes + GRAPH.n_edges) // 3)
    with caplog.at_level("INFO", "slabwise"):
        model = sw.fit_factor_graph(GRAPH)
    assert "METIS is not installed" in caplog.text
    assert model.parts == 4
    assert model.cut_fraction < 0.5  # random parts cut 0.75
    np.testing.assert_allclose(model.marginals, whole.marginals, atol=1e-6)


@pytest.mark.parametrize(
    ("graph", "options", "words"),
    [
        (GRAPH, {"parts": 0}, "parts must be"),
        (GRAPH, {"partition": "spectral"}, '"metis" or "random"'),
        (GRAPH, {"cut_edges": True}, '"exchange" or "drop"'),
        (GRAPH, {"l2": -1}, "l2 must be"),
        (GRAPH, {"engine": sw.Engine(memory="100kB")}, "needs a memory budget of at least"),
        (np.eye(3), {}, "slabwise.Graph"),
        (sw.Graph(np.eye(2), [1, 0], [], held_back=[0, 1]), {}, 'every known label is "1"'),
        (sw.Graph(np.eye(2) * 1e200, [1, 0], []), {}, "Rescale"),
    ],
)
def test_bad_arguments_are_named(graph, options, words):
    with pytest.raises(sw.InputError, match=words):
        sw.fit_factor_graph(graph, **options)


def test_threads_and_a_cluster_give_the_same_bits(client, tmp_path):
    graph = random_tree(12, 2)
    engines = [
        sw.Engine(threads=1),
        sw.Engine(threads=2, slices_per_task=1),
        sw.Engine(client, scratch=tmp_path),
    ]
    first, *others = (
        sw.fit_factor_graph(graph, parts=4, n_iter_max=8, tol=0, engine=each) for each in engines
    )
    for model in others:
        assert model.history == first.history
        np.testing.assert_array_equal(model.marginals, first.marginals)
    assert not list(tmp_path.iterdir())


LARGE = """
rng, n = np.random.default_rng(0), 120_000
graph = sw.Graph(rng.random((n, 8)), rng.integers(-1, 5, n), rng.integers(n, size=(3 * n, 2)))

def fit(graph, memory):
    options = dict(parts=8, n_iter_max=2, tol=0)
    sw.fit_factor_graph(graph, **options, engine=sw.Engine(threads=2, memory=memory))
"""


@pytest.mark.slow
def test_the_least_budget_holds():
    names = {"np": np, "sw": sw}
    with pytest.raises(sw.InputError) as refusal:
        exec(LARGE + "fit(graph, 1)", names)
    budget = sw.Engine(memory=str(refusal.value).split('"')[1]).memory
    small = "sw.Graph(np.ones((999, 1)), np.arange(999) % 5, graph.edges[:50_000] % 999)"
    warm_up = LARGE + f"fit({small}, '1GB')"
    assert 0.4 * budget < added_memory(warm_up, f"fit(graph, {budget})") < budget


@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.9356), ({"parts": 12, "cut_edges": "drop"}, 0.9086)]
)
def test_the_advisor_graph(real_data, options, least):
    model = sw.fit_factor_graph(real_data / "graphs/advisor.txt", **options)
    assert model.converged
    assert model.accuracy > least
    assert model.f1 == pytest.approx(0.9104, abs=0.04 if options else 0.004)
