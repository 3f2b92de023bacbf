"""Factors in blocks, against the same call with its factors in memory."""

import pickle
import uuid
import warnings

import numpy as np
import pandas as pd
import pytest
import sparse
from sharding import in_blocks
from support import assert_same_model, full

import slabwise as sw
from slabwise.methods.cp.starts import merging, pooling
from slabwise.store import matrices
from slabwise.store.location import locate
from slabwise.store.packets import read_packet, write_packet

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
SHAPE, RANK = (90, 14, 70), 3


def counts(shape=SHAPE, density=0.03, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.random((n, RANK)) * (rng.random((n, RANK)) < 0.5) for n in shape]
    x = rng.poisson(1 + 20 * full(np.ones(RANK), factors)) * (rng.random(shape) < density)
    return sparse.COO.from_numpy(x.astype(float))


def both(x, engine=None, **options):
    options = {"n_iter_max": 3, "tol": 0} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole = sw.cp(x, RANK, **options)
        with in_blocks():
            return whole, sw.cp(x, RANK, engine=engine, **options)


def assert_same_fit(whole, sharded, tolerance=1e-8):
    np.testing.assert_allclose(sharded.history, whole.history, rtol=0, atol=tolerance)
    assert_same_model(whole, sharded, tolerance)


START = [np.random.default_rng(5).random((n, RANK)) for n in SHAPE]
OPTIONS = {
    "plain": {},
    "momentum": {"accelerate": True, "n_iter_max": 9},
    "non-negative": {"non_negative": True, "accelerate": True, "n_iter_max": 7},
    "l2": {"l2": 3.0},
    "l1": {"constraints": {0: ("l1", 0.5)}, "l2": 1.0},
    "simplex": {"constraints": {2: "simplex"}, "accelerate": True, "n_iter_max": 7},
    "clusters": {"constraints": {0: ["orthogonal", "non_negative"]}},
    "whole columns of a short mode": {"constraints": {1: ["unimodal", ("smooth", 0.1)]}},
    "gaps": {"missing": "unlisted", "l2": 0.5},
    "starts": {"n_starts": 2},
    "fixed": {"init": START, "fixed_modes": [2]},
    "svd": {"init": "svd"},
    "poisson": {"loss": "poisson", "accelerate": True, "n_iter_max": 6},
    "poisson with gaps": {"loss": "poisson", "missing": "unlisted", "constraints": {0: ("l1", 1)}},
    "huber": {"loss": ("huber", 2.0), "missing": "unlisted", "l2": 0.5, "n_iter_max": 2},
    "vanishing": {"non_negative": True, "l2": 1e4},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_iterates_are_those_of_a_fit_in_memory(name):
    whole, sharded = both(counts(), **OPTIONS[name])
    assert_same_fit(whole, sharded)
    np.testing.assert_allclose(sharded.other_matches, whole.other_matches, atol=1e-8)
    np.testing.assert_equal(sharded.unobserved, whole.unobserved)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_dense_tensor_has_sharded_factors_too(gaps):
    x = counts(density=1).todense()
    x[np.random.default_rng(0).random(SHAPE) < 0.2 * gaps] = np.nan
    assert_same_fit(*both(x, sw.Engine(threads=2, slices_per_task=25)))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["bernoulli", "huber"])
def test_the_other_losses_search_for_their_start_in_blocks(loss, monkeypatch):
    monkeypatch.setattr("slabwise.methods.cp.starts.pooling._SAMPLED_ROWS", 40)
    monkeypatch.setattr("slabwise.methods.cp.starts.robust._ROUNDS", 1)
    monkeypatch.setattr("slabwise.methods.cp.starts.shrinking.SWEEPS", 1)
    monkeypatch.setattr("slabwise.methods.cp.starts.merging._ROUND_SWEEPS", 2)
    monkeypatch.setattr("slabwise.methods.cp.starts.merging._ROUNDS", 2)
    x = counts(density=0.02 if loss == "bernoulli" else 0.05)
    options = {"missing": "unlisted", "l2": 0.1} if loss == "huber" else {}
    x = x if loss == "huber" else (x > 0).astype(float)
    widened = merging._MergerSearch._widened

    def unseeded(search, best):
        """Blocks give no component to the rows that are explained worst, so nor may arrays."""
        if isinstance(best[0], np.ndarray):
            return pooling.split(best, search.width - RANK, search.rng)
        return widened(search, best)

    monkeypatch.setattr(merging._MergerSearch, "_widened", unseeded)
    whole, sharded = both(x, loss=loss, tol=1e-9, n_iter_max=2, **options)
    assert sharded.start == whole.start != "random"
    assert loss != "huber" or sharded.peak_ratio == pytest.approx(whole.peak_ratio, rel=1e-4)
    assert_same_fit(whole, sharded, 1e-6)


@pytest.mark.slow
def test_the_start_for_few_observed_cells_searches_in_blocks(monkeypatch):
    monkeypatch.setattr("slabwise.methods.cp.starts.shrinking.SWEEPS", 2)
    x = counts() * ~np.isin(np.arange(SHAPE[0]), [3, 50])[:, None, None]
    whole, sharded = both(x, missing="unlisted", l2=0.1, tol=1e-9, n_iter_max=2)
    assert sharded.start == whole.start == "shrinking"
    np.testing.assert_equal(sharded.unobserved, {0: [3, 50]})
    assert_same_fit(whole, sharded, 1e-4)


def test_the_default_start_searches_in_blocks():
    rng = np.random.default_rng(0)
    factors = [rng.random((n, RANK)) * (rng.random((n, RANK)) < 0.15) for n in (90, 40, 70)]
    x = sparse.COO.from_numpy(full(np.ones(RANK), factors))
    whole, sharded = both(x, tol=1e-7, n_iter_max=50)
    assert sharded.start == whole.start == "pruning"
    assert sharded.converged
    assert sw.factor_match(sharded, factors) > 0.9999


def test_out_is_read_on_demand_and_scratch_is_left_empty(tmp_path):
    x, out = counts(), tmp_path / "model.zarr"
    whole = sw.cp(x, RANK, n_iter_max=2, tol=0)
    with in_blocks():
        engine = sw.Engine(scratch=tmp_path / "scratch")
        sharded = sw.cp(x, RANK, n_iter_max=2, tol=0, out=out, engine=engine)
        assert not list((tmp_path / "scratch").iterdir())
        loaded = sw.load_model(out)
    for model in (sharded, loaded):
        assert isinstance(model.factors[0], matrices.StoredMatrix)
        assert_same_fit(whole, model)
        np.testing.assert_allclose(model.predict(x.coords.T), whole.predict(x.coords.T))
        assert model.top().label.tolist() == whole.top().label.tolist()
        assert model._repr_html_().count("<td") == whole._repr_html_().count("<td")
        np.testing.assert_allclose(model.to_frame(0), whole.to_frame(0), atol=1e-9)


def test_a_model_that_is_read_on_demand_goes_to_pyttb(tmp_path):
    pytest.importorskip("pyttb")
    with in_blocks():
        model = sw.cp(counts(), RANK, n_iter_max=1, tol=0, out=tmp_path / "model.zarr")
    np.testing.assert_array_equal(model.to_pyttb().factor_matrices[0], model.factors[0][:])


def test_a_model_in_scratch_space_lives_as_long_as_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr("slabwise.methods.cp.fit.at_hand", lambda model, _: model)
    whole, sharded = both(counts(), sw.Engine(scratch=tmp_path / "scratch"))
    sharded.save(tmp_path / "model.zarr")
    copied = pickle.loads(pickle.dumps(sharded))
    assert list((tmp_path / "scratch").iterdir())
    del sharded
    assert not list((tmp_path / "scratch").iterdir())
    assert_same_fit(whole, copied)
    assert_same_fit(whole, sw.load_model(tmp_path / "model.zarr"))


@pytest.mark.parametrize("appended", [False, True])
def test_labels_stay_in_their_stores(tmp_path, monkeypatch, command_line, appended):
    x, modes = counts(), ["user", "day", "item"]
    user, day, item = x.coords
    events = pd.DataFrame({"user": [f"ü{n}" * (n % 4 + 1) for n in user], "item": 7 * item})
    events = events.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), n=x.data)
    first = events[day < 7] if appended else events
    sw.ingest(first, "x.zarr", modes=modes, value="n", slab_mode="day")
    if appended:
        sw.append("x.zarr", events[day >= 7])
    whole = sw.cp("x.zarr", RANK, n_iter_max=1, tol=0)
    monkeypatch.setattr("slabwise.store.location._PIECE_BYTES", 29)
    with in_blocks(), pytest.MonkeyPatch.context() as patch:
        if not appended:
            patch.setattr("slabwise.store.labels._read", lambda *_: pytest.fail("they were read"))
        line = f"cp x.zarr --rank {RANK} --n-iter-max 1 --tol 0 --out m.zarr --checkpoint run"
        assert command_line(line)[0] == 0
        assert str(whole.top(1).label[0]) in command_line("info m.zarr")[1]
        models = [sw.load_model("m.zarr"), sw.load_model("run")]
        for model in models:
            pd.testing.assert_frame_equal(model.top(90), whole.top(90))
        sw.cp("x.zarr", RANK, n_iter_max=1, tol=0, init=models[0], out="next.zarr")
    np.testing.assert_equal(tuple(models[0].labels), whole.labels)
    np.testing.assert_allclose(models[0].predict(events[modes]), whole.predict(events[modes]))


def test_a_stored_model_is_a_start(tmp_path):
    x = counts()
    with in_blocks():
        first = sw.cp(x, RANK, n_iter_max=2, tol=0, out=tmp_path / "model.zarr")
    for model in both(x, init=first):
        assert_same_model(model, sw.cp(x, RANK, n_iter_max=5, tol=0), 1e-8)


def test_a_checkpoint_resumes_to_the_bit_and_on_either_route(tmp_path):
    x, options = counts(), {"tol": 0, "accelerate": True, "checkpoint": tmp_path / "run"}
    with in_blocks():
        undisturbed = sw.cp(x, RANK, n_iter_max=7, tol=0, accelerate=True)
        so_far = sw.cp(x, RANK, n_iter_max=5, **options)
        assert_same_fit(so_far, sw.load_model(tmp_path / "run"), 1e-12)
        assert_same_fit(undisturbed, sw.cp(x, RANK, n_iter_max=7, **options), 0)
    whole = sw.cp(x, RANK, n_iter_max=9, tol=0, accelerate=True)
    assert_same_fit(whole, sw.cp(x, RANK, n_iter_max=9, **options))


def test_out_is_refused_before_the_fit(tmp_path):
    sw.cp(np.ones((2, 3, 4)), 1, out=tmp_path / "model.zarr")
    with pytest.raises(sw.InputError, match="already exists"):
        sw.cp(np.ones((2, 3, 4)), 1, out=tmp_path / "model.zarr", callback=pytest.fail)
    with pytest.raises(sw.InputError, match="overlaps"):
        sw.cp(np.ones((2, 3, 4)), 1, out=tmp_path / "run", checkpoint=tmp_path / "run" / "a")
    sw.cp(np.ones((2, 3, 5)), 1, out=tmp_path / "model.zarr", overwrite=True)
    assert sw.load_model(tmp_path / "model.zarr").shape == (2, 3, 5)


@pytest.fixture(scope="module")
def long():
    rng, shape = np.random.default_rng(0), (150_000, 6, 100_000)
    return sparse.COO(rng.integers(shape, size=(20_000, 3)).T, rng.random(20_000), shape=shape)


def test_factors_beyond_the_budget_go_to_blocks(long, caplog):
    engine = sw.Engine(memory="6MB", threads=1)
    assert sw.plan_cp(long, 4, tol=0, engine=engine).peak_memory <= 6_000_000
    model = sw.cp(long, 4, n_iter_max=2, tol=0, engine=engine)
    assert isinstance(model.factors[0], matrices.StoredMatrix)
    assert "factors are sharded" in caplog.text
    assert_same_fit(sw.cp(long, 4, n_iter_max=2, tol=0), model)


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"constraints": {0: "unimodal"}}, '"unimodal" of mode 0 needs whole columns'),
        ({"init": "sketch"}, 'init="sketch" needs them whole'),
    ],
)
def test_what_needs_whole_factors_is_refused_by_name(long, options, obstacle):
    with pytest.raises(sw.InputError, match=f"at least.*{obstacle}"):
        sw.cp(long, 4, engine=sw.Engine(memory="6MB", threads=1), **options)


def test_the_plan_has_room_for_the_list_of_unobserved_rows(tmp_path):
    x = sparse.COO([[0, 1], [0, 1], [0, 1]], 1.0, shape=(2, 10_000_000, 2))
    x = sw.save_tensor(x, tmp_path / "x", slab_mode=0)
    engine = sw.Engine(memory="75MB", threads=1)
    assert sw.plan_cp(x, 2, engine=engine).peak_memory < 8 * x.shape[1]
    with pytest.raises(sw.InputError, match="with missing cells needs"):
        sw.plan_cp(x, 2, missing="unlisted", engine=engine)


@pytest.mark.parametrize("fault", ["stale", "changed", "short"])
def test_a_packet_that_is_not_as_it_was_written_is_refused(tmp_path, fault):
    folder, path = locate(tmp_path), tmp_path / "packet"
    write_packet(folder, "packet", np.arange(9.0), np.ones((2, 2)), stamp="first")
    write_packet(folder, "packet", np.arange(4.0), stamp="second")
    assert [own.tolist() for own in read_packet(folder, "packet", "second")] == [[0, 1, 2, 3]]
    path.write_bytes(path.read_bytes()[:-1] + {"stale": b"@", "changed": b"A", "short": b""}[fault])
    with pytest.raises(sw.StoreError, match="scratch file"):
        read_packet(folder, "packet", "first" if fault == "stale" else "second")


@pytest.mark.slow
def test_scratch_space_and_out_may_lie_in_an_object_store(s3):
    x, url = counts((30, 5), 0.3), f"s3://bucket/{uuid.uuid4().hex}"
    engine = sw.Engine(threads=1, scratch=f"{url}/scratch")
    whole = sw.cp(x, RANK, n_iter_max=1, tol=0)
    with in_blocks(20):
        sw.cp(x, RANK, n_iter_max=1, tol=0, out=f"{url}/model", engine=engine)
    assert_same_fit(whole, sw.load_model(f"{url}/model"))
    assert not s3[0].find(f"{url}/scratch")


def test_workers_give_the_same_model_and_write_it(client, tmp_path):
    options = {"constraints": {0: ("l1", 0.5)}, "checkpoint": None, "n_iter_max": 2}
    whole = sw.cp(counts(), RANK, tol=0, **options)
    options |= {"checkpoint": tmp_path / "run", "out": tmp_path / "model.zarr"}
    with in_blocks():
        assert_same_fit(whole, sw.cp(counts(), RANK, tol=0, engine=sw.Engine(client), **options))
    assert_same_fit(whole, sw.load_model(tmp_path / "run"))


@pytest.mark.slow
def test_with_no_scratch_named_workers_use_the_folder_of_out_and_leave_it_clean(client, tmp_path):
    seen = set()
    with in_blocks(30, 300):
        sw.cp(
            counts(),
            RANK,
            tol=0,
            n_iter_max=1,
            out=tmp_path / "out",
            callback=lambda _: seen.update(path.name[:9] for path in tmp_path.iterdir()),
            engine=sw.Engine(client),
        )
    assert seen == {"slabwise-"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
