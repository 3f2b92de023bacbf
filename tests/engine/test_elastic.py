"""The ways in which people run Dask. These clusters are in this process, so start at once."""

import functools
import operator
import time
from contextlib import contextmanager

import numpy as np
import pytest
import sparse
from distributed import Client, LocalCluster, get_worker
from distributed.core import Status
from sharding import in_blocks
from support import assert_same_model, with_zeros
from threadpoolctl import threadpool_info, threadpool_limits

import slabwise as sw
from slabwise.engine import blocks, cluster
from slabwise.engine.cluster_crew import ClusterCrew
from slabwise.engine.passes import Pass
from slabwise.engine.settings import open_session
from slabwise.engine.state import PerTask
from slabwise.methods.cp.sharded import exchange
from slabwise.readers.files import shares
from slabwise.store.tensor import source_of

pytestmark = pytest.mark.slow
X = with_zeros((12, 13, 14))
FOUR = {"n_iter_max": 4, "tol": 0}


@contextmanager
def in_process(n_workers, protocol="tcp://", **options):
    options |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    options |= {"processes": False, "threads_per_worker": 1, "host": "127.0.0.1"}
    options |= {"memory_limit": "100GB"}  # which a worker compares with this whole process
    with (
        LocalCluster(n_workers=n_workers, protocol=protocol, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.05)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return sw.save_tensor(X, tmp_path_factory.mktemp("elastic") / "x")


def assert_fits(tensor, where, **options):
    model = sw.cp(tensor, 3, engine=sw.Engine(where), **FOUR, **options)
    assert_same_model(model, sw.cp(tensor, 3, **FOUR))


def pause(client, address):
    def stop(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would go on at once
        dask_worker.status = Status.paused

    client.run(stop, workers=[address])


def test_a_cluster_that_adapts_from_no_workers_starts_one(store):
    with in_process(0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="50ms")
        assert_fits(store, client)


def test_a_cluster_with_tls_runs_and_blas_is_left_as_it_was(store):
    with in_process(2, "tls://", security=True) as client, threadpool_limits(2):
        before = [library["num_threads"] for library in threadpool_info()]
        assert_fits(store, client.cluster)
        assert [library["num_threads"] for library in threadpool_info()][: len(before)] == before


def test_a_fit_may_run_inside_a_task():
    def fit(rank, address=None):
        return sw.cp(X, rank, engine=sw.Engine(address), **FOUR).fit

    expected = [fit(2), fit(3)]
    with in_process(1) as client, Client(client.scheduler.address) as default:
        for address in (None, client.scheduler.address):
            futures = default.map(fit, [2, 3], address=address)
            assert [future.result(60) for future in futures] == pytest.approx(expected)


@pytest.mark.parametrize("at_sweep", [0, 2])
def test_the_other_worker_does_the_work_of_a_paused_one(store, at_sweep):
    with in_process(2) as client:

        def after(n_iter):
            if n_iter == at_sweep:
                pause(client, min(client.nthreads()))

        after(0)
        assert_fits(X if at_sweep else store, client, callback=lambda model: after(model.n_iter))


@pytest.mark.parametrize("step", ["solve_block", "copy_out"])
def test_sharded_factors_outlive_workers_that_come_and_go(step, tmp_path, monkeypatch):
    """While that step runs, a worker joins, another dies the next time, and then one retires."""
    x, wait, events = with_zeros((60, 5, 50), 0.03), cluster.Cluster.wait, []

    def disturbed(run, future, progress):
        while not (busy := {w: str(keys) for w, keys in client.processing().items() if keys}):
            if future.done():
                break
        if events and (worker := next((w for w in busy if step in busy[w]), None)):
            events.pop(0)(worker)
        wait(run, future, progress)

    def join(_):
        client.cluster.scale(3)
        client.cluster.sync(client.cluster._correct_state)

    def die(worker):
        client.sync(client.cluster.scheduler.remove_worker, worker, stimulus_id="test")

    def slowly(function):
        @functools.wraps(function)
        def slow(*args):
            time.sleep(0.05 * bool(events))
            return function(*args)

        return slow

    whole = sw.cp(x := sparse.COO.from_numpy(x), 3, **FOUR)
    module, name = (blocks, "_copy_out") if step == "copy_out" else (exchange, step)
    monkeypatch.setattr(module, name, slowly(getattr(module, name)))
    monkeypatch.setattr(cluster.Cluster, "wait", disturbed)
    with in_process(2) as client, in_blocks(30, 300):
        events += [join, die, lambda worker: client.retire_workers([worker])]
        engine = sw.Engine(client, scratch=tmp_path / "scratch")
        options = {"checkpoint": tmp_path / "run", "out": tmp_path / "out", "engine": engine}
        sw.cp(x, 3, **FOUR, **options)
    assert not events
    assert not list((tmp_path / "scratch").iterdir())
    for name in ("run", "out"):
        assert_same_model(sw.load_model(tmp_path / name), whole, 1e-8)


def cells_by_worker(slabs):
    return {(get_worker().address, slab.box[0].start): slab.cells.sum() for slab in slabs}


@contextmanager
def open_run(client, store, a_pass):
    with (
        open_session(sw.Engine(client)) as session,
        session.open(session.plan(source_of(store), [a_pass], "")) as run,
    ):
        yield session, run


def test_a_worker_that_joins_gets_work_from_the_next_pass_on(store):
    a_pass = Pass(cells_by_worker, operator.or_, whole_slices=True)
    with in_process(1) as client, open_run(client, store, a_pass) as (_, run):
        for n_workers in (1, 2, 3, 1):
            client.cluster.scale(n_workers)
            client.cluster.sync(client.cluster._correct_state)
            sums = run.reduce(a_pass)
            assert len({address for address, _ in sums}) == n_workers
            assert sum(sums.values()) == pytest.approx(X.sum())


def test_a_worker_that_retires_hands_its_state_over(store, monkeypatch, caplog):
    def add(slabs, total):
        return total + sum(slab.cells.sum() for slab in slabs)

    def build(flow):
        flow.keep(state, flow.each(add, PerTask(flow.parts(state))))

    a_pass = Pass(list, list.__add__, whole_slices=True)
    with in_process(2) as client, open_run(client, store, a_pass) as (session, run):
        state = session.state([np.zeros(1) for _ in run.layout.tasks])
        run.compute(build)
        monkeypatch.setattr(session._cluster.lineage, "_replays", [pytest.fail])
        client.retire_workers([min(client.nthreads())])
        run.compute(build)
        assert sum(state.fetch()) == pytest.approx(2 * X.sum())
    assert "was lost" not in caplog.text


def test_an_ingest_goes_on_when_its_only_worker_makes_way_for_a_new_one(tmp_path, monkeypatch):
    cells = np.argwhere(X)
    np.savetxt(tmp_path / "x.tns", np.column_stack([cells + 1, X[X != 0]]), "%.17g")
    monkeypatch.setattr(shares, "LEAST_BYTES", 1000)
    send, swapped = ClusterCrew.map, []

    def swapping(crew, function, items, title):
        for result in send(crew, function, items, title):
            if title not in swapped and title in ("Reading", "Writing"):
                swapped.append(title)
                old = list(client.nthreads())
                client.cluster.scale(len(client.cluster.worker_spec) + 1)
                client.wait_for_workers(2)
                client.retire_workers(old)
            yield result

    monkeypatch.setattr(ClusterCrew, "map", swapping)
    with in_process(1) as client:
        tensor = sw.ingest(tmp_path / "x.tns", tmp_path / "x", engine=sw.Engine(client))
    assert swapped == ["Reading", "Writing"]
    np.testing.assert_array_equal(tensor.to_numpy(), X)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["x", "x.tns"]
