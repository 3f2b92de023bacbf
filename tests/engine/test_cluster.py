"""Real worker processes, and real kills."""

import os
import re
import socket
import sys
import threading
import time

import dask.array as da
import numpy as np
import pytest
import sparse
import zarr
from distributed import Client, get_task_stream
from support import KILL, assert_same_model, with_zeros

import slabwise as sw
from slabwise.engine import cluster as cluster_module
from slabwise.engine import graph
from slabwise.engine.cluster_run import ClusterRun
from slabwise.store.chunks import ChunkedArray

X = with_zeros((12, 13, 14))
FOUR = {"n_iter_max": 4, "tol": 0}


def npy(folder):
    np.save(folder / "x.npy", X)
    return folder / "x.npy"


INPUTS = {
    "array": lambda _: X,
    "coo": lambda _: sparse.COO(X),
    "dense store": lambda folder: sw.save_tensor(X, folder / "x"),
    "sparse store": lambda folder: sw.save_tensor(sparse.COO(X), folder / "x"),
    "npy": npy,
    "dask": lambda _: da.from_array(X, 5),
    "zarr": lambda folder: zarr.create_array(folder / "z", data=X, chunks=(5, 5, 5)),
    "zarr in memory": lambda _: zarr.create_array({}, data=X, chunks=(5, 5, 5)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_cluster_gives_the_threads_result(client, name, tmp_path):
    tensor, init = INPUTS[name](tmp_path), "svd" if "store" in name else "random"
    on_cluster = sw.cp(tensor, 3, init=init, engine=sw.Engine(client), **FOUR)
    assert_same_model(on_cluster, sw.cp(tensor, 3, init=init, **FOUR))


def test_an_address_or_the_active_client_will_do_and_the_client_reads_nothing(
    client, tmp_path, monkeypatch
):
    tensor = sw.save_tensor(X, tmp_path / "x")
    expected = sw.cp(tensor, 3, **FOUR)
    monkeypatch.setattr(ChunkedArray, "read", pytest.fail)
    assert_same_model(
        sw.cp(tensor, 3, engine=sw.Engine(client.scheduler.address), **FOUR), expected
    )
    with Client(client.scheduler.address):
        assert_same_model(sw.cp(tensor, 3, **FOUR), expected)


def test_a_store_rewritten_under_one_client_gives_the_new_answer(client, tmp_path):
    for x in (X, X[::-1] + 1):
        sw.save_tensor(x, tmp_path / "x", overwrite=True)
        on_cluster = sw.cp(tmp_path / "x", 3, engine=sw.Engine(client), **FOUR)
        assert_same_model(on_cluster, sw.cp(tmp_path / "x", 3, **FOUR))


def test_tasks_stay_with_their_worker_and_nothing_piles_up(client, tmp_path):
    tensor, counts = sw.save_tensor(X, tmp_path / "x"), []

    def count(_):
        counts.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))

    with get_task_stream(client) as stream:
        sw.cp(tensor, 3, n_iter_max=20, tol=0, engine=sw.Engine(client), callback=count)
    places = {
        (t["key"][1], t["worker"]) for t in stream.data if t["key"][0].startswith("dense_slices")
    }
    assert len({worker for _, worker in places}) == 2
    assert len(places) == len({task for task, _ in places}) == 4
    assert max(counts) <= 2 * sw.plan_cp(tensor, 3, engine=sw.Engine(client)).n_tasks
    left = client.run(lambda: len(sys.modules["slabwise.engine.cluster_run"]._executors))
    assert set(left.values()) == {0}


def test_an_array_is_sent_once_and_a_factor_once_a_sweep(client, monkeypatch):
    sent, send = [], ClusterRun._send
    monkeypatch.setattr(
        ClusterRun, "_send", lambda job, value, to: sent.append(value) or send(job, value, to)
    )
    monkeypatch.setattr(graph, "_SMALL_BYTES", 0)
    sw.cp(X, 3, engine=sw.Engine(client, slices_per_task=2), **FOUR)
    slabs = [slab for value in sent if isinstance(value, list) for slab in value[0]]
    assert sum(slab.cells.size for slab in slabs) == X.size
    assert [len(value) for value in sent if isinstance(value, dict)] == [1] + [X.ndim] * 4


def test_a_bad_chunk_is_named_from_a_worker(client, tmp_path):
    tensor = sw.save_tensor(X, tmp_path / "x")
    os.remove(tmp_path / "x/data/c/0/0/0")
    with pytest.raises(sw.StoreError, match="data/c/0/0/0 is missing"):
        sw.cp(tensor, 3, engine=sw.Engine(client))


def test_a_store_that_workers_cannot_see_is_refused(client):
    tensor = sw.save_tensor(X, "memory://only-in-this-process")
    with pytest.raises(sw.InputError, match="cannot see memory://only-in-this-process"):
        sw.cp(tensor, 3, engine=sw.Engine(client))


def test_another_version_on_a_worker_is_refused(client):
    def set_version(version):
        __import__("slabwise").__version__ = version

    worker = min(client.nthreads())
    client.run(set_version, "0.0.1", workers=[worker])
    try:
        with pytest.raises(sw.InputError, match=re.escape(f"{worker} has Slabwise 0.0.1")):
            sw.cp(X, 3, engine=sw.Engine(client))
    finally:
        client.run(set_version, sw.__version__)


def test_no_scheduler_at_the_address(monkeypatch):
    monkeypatch.setattr(cluster_module, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(sw.InputError, match="Cannot reach a Dask scheduler"):
            sw.cp(X, 3, engine=sw.Engine(f"tcp://127.0.0.1:{unused.getsockname()[1]}"))


def test_the_default_budget_is_within_a_worker_s_limit(expendable):
    assert 0.8e9 < sw.plan_cp(X, 3, engine=sw.Engine(expendable)).memory < 1.2e9
    assert sw.plan_cp(X, 3, engine=sw.Engine(expendable, memory="50GB")).memory < 1.6e9


@pytest.mark.parametrize(
    ("name", "n_killed", "delay"),
    [("dense store", 1, 0), ("array", 1, 0.03), ("sparse store", 2, 0.03)],
)
def test_killed_workers_do_not_change_the_result(expendable, name, n_killed, delay, tmp_path):
    expendable.wait_for_workers(2, timeout=60)
    tensor, victims = INPUTS[name](tmp_path), list(expendable.run(os.getpid).values())[:n_killed]

    def kill():
        time.sleep(delay)  # which puts the kill inside the next sweep
        for pid in victims:
            os.kill(pid, KILL)

    def after_sweep(model):
        if model.n_iter == 2:
            threading.Thread(target=kill).start()

    options = {"n_iter_max": 10, "tol": 0}
    disturbed = sw.cp(tensor, 3, engine=sw.Engine(expendable), callback=after_sweep, **options)
    assert not set(victims) & set(expendable.run(os.getpid).values())
    assert_same_model(disturbed, sw.cp(tensor, 3, **options))
