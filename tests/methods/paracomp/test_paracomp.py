import re

import numpy as np
import pytest
import sparse
from support import (
    added_memory,
    assert_same_model,
    full,
    sparse_planted,
    true_fit,
    with_noise,
    worst_match,
)

import slabwise as sw
from slabwise.methods.compress.replicas import Projection
from slabwise.methods.paracomp import replicas as paracomp_replicas

pytestmark = pytest.mark.filterwarnings("error::slabwise.ConvergenceWarning")


def planted(shape, rank, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    model = np.ones(rank), [rng.standard_normal((n, rank)) for n in shape]
    return with_noise(full(*model), noise), model


@pytest.mark.parametrize(("noise", "match"), [(0, 0.9999), (0.01, 0.999)])
@pytest.mark.parametrize("seed", range(5))
def test_two_reads_recover_the_factors(seed, noise, match):
    x, truth = planted((50, 60, 70), 4, noise, seed)
    model = sw.paracomp(x, 4, refine=0, random_state=seed)
    assert (model.n_reads, model.n_iter, model.converged) == (2, 0, True)
    assert worst_match(model, truth) > match
    assert model.fit == pytest.approx(true_fit(x, model), abs=1e-7)
    assert model.fit > 1 - 1.1 * noise - 1e-5


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((20, 25, 18, 22), {}),
        ((3, 90, 5), {}),
        ((6, 7, 5), {}),
        ((9, 60, 50), {"replica_shape": 12}),
        ((40, 40, 40), {"n_replicas": 3}),
        ((42, 42, 42), {"replica_shape": (12, 12, 12), "n_replicas": 4}),
    ],
)
def test_other_orders_short_modes_and_given_designs(shape, options):
    x, truth = planted(shape, 3)
    model = sw.paracomp(1e150 * x, 3, refine=0, **options)
    assert worst_match(model, truth) > 0.9999
    assert model.fit > 0.9999


def test_weak_components_are_found():
    truth = 10.0 ** -np.arange(5), planted((40, 45, 50), 5)[1][1]
    assert worst_match(sw.paracomp(full(*truth), 5, refine=0), truth) > 0.9999


def test_long_sparse_modes():
    x, factors = sparse_planted((3000, 2000, 2500), 3, 5)
    model = sw.paracomp(x, 3, refine=0, replica_shape=16)
    assert worst_match(model, (np.ones(3), factors)) > 0.9999


def test_refining_takes_true_sweeps_to_the_optimum(tmp_path):
    x, truth = planted((50, 60, 70), 4, 0.5)
    rough, fine = (sw.paracomp(x, 4, refine=n) for n in (0, 3))
    assert (fine.n_iter, fine.n_reads) == (3, 1 + 3 * sw.plan_cp(x, 4).n_reads)
    assert rough.fit + 1e-4 < fine.fit == pytest.approx(sw.cp(x, 4, init=truth).fit, abs=1e-6)
    rough.save(tmp_path / "m")
    assert sw.load_model(tmp_path / "m").fit == rough.fit


def test_the_model_does_not_depend_on_the_form_or_the_engine(tmp_path, client):
    x = np.round(100 * planted((30, 35, 40), 3, 0.01)[0]).astype(np.int32)
    expected = sw.paracomp(x, 3, refine=0)
    dense = sw.save_tensor(x.astype(np.float32), tmp_path / "x", slab_mode=1)
    for tensor in (dense, sparse.COO.from_numpy(x)):
        for engine in (sw.Engine(threads=2, slices_per_task=16), sw.Engine(client)):
            assert_same_model(sw.paracomp(tensor, 3, refine=0, engine=engine), expected, 1e-5)


def test_a_failed_replica_is_left_out(monkeypatch, caplog):
    take = paracomp_replicas.take_batch

    def spoiled(sums, first, last):
        batch = take(sums, first, last).copy()
        if first == 0:
            batch[1] = batch[1].std() * np.random.default_rng(0).standard_normal(batch[1].shape)
        return batch

    monkeypatch.setattr(paracomp_replicas, "take_batch", spoiled)
    x, truth = planted((50, 60, 70), 3)
    assert worst_match(sw.paracomp(x, 3, refine=0, replica_shape=12), truth) > 0.999999
    assert "Left out 1 of" in caplog.text


def test_data_with_no_such_rank_gets_a_warning_and_its_true_fit():
    x = np.random.default_rng(0).standard_normal((30, 30, 30))
    with pytest.warns(sw.ConvergenceWarning, match='init="sketch"'):
        model = sw.paracomp(x, 3, refine=0)
    assert not model.converged
    assert model.fit == pytest.approx(true_fit(x, model))


@pytest.mark.parametrize(
    "options",
    [{"replica_shape": 10, "n_replicas": 3}, {"replica_shape": 3}, {"replica_shape": (2, 9, 9)}],
)
def test_a_design_that_cannot_identify_is_refused_with_one_that_can(options):
    x, truth = planted((40, 45, 50), 4)
    with pytest.raises(sw.InputError, match="identify") as refusal:
        sw.paracomp(x, 4, **options)
    cures = re.findall(r"(n_replicas|replica_shape)=\(?(\d+(?:, \d+)*)", str(refusal.value))
    assert cures
    for name, text in cures:
        numbers = list(map(int, text.split(",")))
        cured = options | {name: numbers if numbers[1:] else numbers[0]}
        assert worst_match(sw.paracomp(x, 4, refine=0, **cured), truth) > 0.9999


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((9, 9)), {}, "only up to rank 1"),
        (np.zeros((9, 9, 9)), {}, "all zeros"),
        (np.full((9, 9, 9), np.nan), {}, r"\(0, 0, 0\) is NaN"),
        (np.ones((9, 9, 9)), {"refine": -1}, "refine"),
        (np.ones((9, 9, 9)), {"n_replicas": 10**9}, 'memory budget.*init="sketch"'),
    ],
)
def test_bad_input_is_refused(x, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.paracomp(x, 2, **options)


def test_the_budget_holds(tmp_path):
    np.save(tmp_path / "x.npy", planted((150, 200, 250), 3)[0])
    call = "assert sw.paracomp(sys.argv[1], 3, engine=sw.Engine(memory={})).fit > 0.9999"
    assert added_memory(call.format(None), call.format(40e6), tmp_path / "x.npy") < 40e6


@pytest.mark.parametrize("length", [37, 64])
def test_projections_share_anchors_and_solve_by_least_squares(length):
    rng = np.random.default_rng(0)
    projection, kept = Projection(length, 10, 3, 16, rng), np.delete(np.arange(16), [0, 7])
    matrices = [projection.matrix(p, slice(None)) for p in kept]
    np.testing.assert_array_equal(matrices[0][:, :3], matrices[-1][:, :3])
    np.testing.assert_array_equal(projection.matrix(1, np.array([5, 30])), matrices[0][[5, 30]])
    values = rng.standard_normal((14, 10))
    rows = np.hstack([matrices[0][:, :3], *(matrix[:, 3:] for matrix in matrices)]).T
    expected = np.linalg.lstsq(rows, np.hstack([values[:, :3].mean(axis=0), *values[:, 3:]]))[0]
    np.testing.assert_allclose(projection.solve(kept, values), expected, atol=1e-8)


def test_alignment_undoes_order_and_scale():
    rng = np.random.default_rng(0)
    truth = [rng.standard_normal((2, 8, 3)) for _ in range(3)]
    for stack in truth:
        stack[1, :4] = stack[0, :4]
    mixed = [stack[:, :, [2, 0, 1]] * rng.standard_normal((2, 1, 3)) for stack in truth]
    found, matches = paracomp_replicas.aligned(mixed, [stack[0, :4] for stack in truth])
    np.testing.assert_allclose(found, truth)
    np.testing.assert_allclose(matches, 1)
