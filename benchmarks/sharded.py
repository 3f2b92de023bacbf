"""CP whose factors are three times a process's budget: memory, bytes moved, and faults."""

import os
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import sparse
from distributed import Client, LocalCluster
from distributed.comm import tcp

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, peak_resident, print_table, timed
from benchmarks.workloads import zipf_entries
from slabwise.store.chunks import ChunkedArray
from slabwise.store.location import Folder

_SHAPE, _EXPONENT, _NNZ, _RANK = (1_600_000, 750_000, 100), 0.5, 4_000_000, 16
_COUNTED = Counter()


def _store(settings, share=1):
    """Its factors take 300 MB, times ``share``."""
    if not (path := settings.folder / f"sharded-{share:g}.zarr").exists():
        shape = (*(settings.scaled(n * share) for n in _SHAPE[:2]), _SHAPE[2])
        coords, values = zipf_entries(shape, _EXPONENT, settings.scaled(_NNZ * share))
        sw.save_tensor(sparse.COO(coords.T, values, shape=shape), path)
    return path


def _budget(store):
    return 8 * _RANK * sum(sw.open_tensor(store).shape) // 3


def _fit(store, n_sweeps, client=None, out=None, checkpoint=None, **engine):
    engine = sw.Engine(client, progress=False, **engine)
    options = {"out": out, "overwrite": True, "checkpoint": checkpoint, "engine": engine}
    return sw.cp(store, _RANK, n_iter_max=n_sweeps, tol=0, **options)


@contextmanager
def _cluster(n_workers):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options |= {"memory_limit": "2GB", "silence_logs": 50}
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(n_workers=n_workers, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _warm():
    """Load the code, and give the memory from which a new peak is measured."""
    x = sparse.random((30, 300, 30_000), nnz=20_000, random_state=0)
    engine = sw.Engine(threads=1, memory="8MB", progress=False)
    sw.cp(x, _RANK, n_iter_max=1, tol=0, engine=engine).top()
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident()


def _added(store, address, out, engine):
    """The seconds, and the memory that a fit, loading its model and printing that add."""
    before = _warm()
    seconds, _ = timed(_fit, store, 3, address, out, **engine)
    repr(model := sw.load_model(out)), model.top()
    return seconds, peak_resident() - before


def _distance(a, b):
    """The largest difference in any fit or loading."""
    pairs = zip([a.history, *a.factors], [b.history, *b.factors], strict=True)
    return max(float(np.abs(np.asarray(x) - np.asarray(y)).max()) for x, y in pairs)


def _memory_rows(settings, folder):
    store, out = _store(settings), folder / "sharded.zarr"
    budget, threads = _budget(store), {"threads": settings.threads}
    seconds, added = in_new_process(_added, store, None, folder / "whole.zarr", threads)[2]
    yield "In memory", "", seconds, megabytes(added), "", ""
    whole = sw.load_model(folder / "whole.zarr")
    seconds, added = in_new_process(_added, store, None, out, threads | {"memory": budget})[2]
    distance = _distance(whole, sw.load_model(out))
    yield "One machine", megabytes(budget), seconds, megabytes(added), "", distance
    with _cluster(4) as client:
        before, address = client.run(_warm), client.scheduler.address
        seconds, added = in_new_process(_added, store, address, out, {"memory": budget})[2]
        most = max(peak - before[worker] for worker, peak in client.run(peak_resident).items())
    distance = _distance(whole, sw.load_model(out))
    yield "4 workers", megabytes(budget), seconds, megabytes(added), megabytes(most), distance


def _count_bytes():
    """From now on, count what this process sends and receives, and reads and writes in files."""

    def counting(owner, name, kind, size):
        def plain(*args, **options):
            _COUNTED[kind] += size(result := inner(*args, **options), *args)
            return result

        async def awaited(*args, **options):
            _COUNTED[kind] += size(result := await inner(*args, **options), *args)
            return result

        inner = getattr(owner, name)
        setattr(owner, name, awaited if owner is tcp else plain)

    def total(buffers):
        return sum(memoryview(buffer).nbytes for buffer in buffers)

    if not _COUNTED:
        _COUNTED.update(network=0, files=0)
        counting(tcp, "to_frames", "network", lambda frames, *_: total(frames))
        counting(tcp, "from_frames", "network", lambda _, frames, *__: total(frames))
        counting(Folder, "write", "files", lambda _, __, ___, *pieces: total(pieces))
        counting(Folder, "read", "files", lambda content, *_: len(content or b""))
        counting(ChunkedArray, "read", "files", lambda cells, *_: cells.nbytes)
    return _COUNTED.copy()


def _bytes_a_sweep(address, store, out):
    """In the caller, the scheduler and each worker: a fit of two sweeps, less a fit of one."""
    with Client(address, set_as_default=False) as client:

        def counts():
            workers = [own for _, own in sorted(client.run(_count_bytes).items())]
            found = [_count_bytes(), client.run_on_scheduler(_count_bytes), *workers]
            return np.array([[own["network"], own["files"]] for own in found])

        marks = [counts()]
        for n_sweeps in (1, 2):
            _fit(store, n_sweeps, client, out)
            marks.append(counts())
    return np.diff(marks, 2, axis=0)[0]


def _traffic_rows(settings, folder):
    with _cluster(2) as client:
        for n_workers in (2, 4, 8):
            client.cluster.scale(n_workers)
            client.wait_for_workers(n_workers)
            for store in (_store(settings, 0.125), _store(settings, 0.5)):
                arguments = (client.scheduler.address, store, folder / "sharded.zarr")
                caller, scheduler, *workers = in_new_process(_bytes_a_sweep, *arguments)[2] / 1e6
                sizes = (caller.sum(), scheduler.sum(), *np.mean(workers, axis=0))
                yield n_workers, megabytes(3 * _budget(store)), *sizes


def _disturb(client, step, event, done):
    """Once a worker has a task of that ``step``."""
    pids = client.run(os.getpid)
    while not done.is_set():
        for worker, keys in client.processing().items():
            if any(step in str(key) for key in keys):
                if event == "killed":
                    os.kill(pids[worker], signal.SIGKILL)
                elif event == "retired":
                    client.retire_workers([worker], close_workers=False, remove=True)
                else:
                    client.cluster.scale(len(client.cluster.worker_spec) + 1)
                return done.set()
        time.sleep(0.005)


def _fault_rows(settings, folder):
    store = _store(settings, 0.125)
    options = {"memory": _budget(store), "scratch": folder / "scratch"}
    undisturbed = _fit(store, 2, threads=settings.threads)
    with _cluster(2) as client:
        for event in ("killed", "added", "retired"):
            for during, step in (("a sweep", "solve_block"), ("a checkpoint", "copy_out")):
                client.wait_for_workers(2)
                done, checkpoint = threading.Event(), folder / f"{event}-{step}"
                thread = threading.Thread(target=_disturb, args=(client, step, event, done))
                thread.start()
                _fit(store, 2, client, folder / "sharded.zarr", checkpoint, **options)
                happened = done.is_set()
                done.set()
                thread.join()
                models = map(sw.load_model, (folder / "sharded.zarr", checkpoint))
                distances = [_distance(undisturbed, model) for model in models]
                left = len([*(folder / "scratch").iterdir(), *checkpoint.glob("state-*")]) - 1
                yield event if happened else f"not {event}", during, *distances, left


def run(settings):
    with tempfile.TemporaryDirectory(dir=settings.folder) as name:
        if settings.chosen(["memory"]):
            print_table(
                "Three sweeps at rank 16, and the model saved, loaded and printed",
                ["Fit", "Budget", "Seconds", "The caller adds", "A worker adds", "Difference"],
                _memory_rows(settings, Path(name)),
            )
        if settings.chosen(["traffic"]):
            print_table(
                "Megabytes a sweep, in and out",
                ["Workers", "Factors", "Caller", "Scheduler", "A worker", "Its scratch files"],
                _traffic_rows(settings, Path(name)),
            )
        if settings.chosen(["faults"]):
            print_table(
                "The difference from an undisturbed fit in memory",
                ["A worker is", "In", "Model", "Checkpoint", "Files left over"],
                _fault_rows(settings, Path(name)),
            )
