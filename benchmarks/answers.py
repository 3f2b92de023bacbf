"""Time to the answer: the default call against peers with their restarts.

A fit is right within 1e-4 of the best known: the default's, or that of ALS from the true factors.
``--only`` picks among the parts small, large, real and sparse, and ``--scale`` shortens the peers'
time limits and the sparse workloads.
"""

import os
import shutil
import statistics
import warnings
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks import peers, planted, racing, workloads
from benchmarks.harness import best_time, print_table, timed

_RIGHT = 1e-4
_PEERS = ["TensorLy", "pyttb", "GenTen"]
_SMALL = (range(100, 220), 60_000, 4)  # seeds, cells, and a peer's seconds
_LARGE = (range(300, 309), 26_000_000, 120)
_REAL = [  # file, variable, rank, non-negative, and the best fit of many long runs
    ("aminoacids.mat", "X", 3, False, 0.9749515),
    ("aminoacids.mat", "X", 3, True, 0.9748589),
    ("dorrit.mat", "EEM", 4, False, 0.704993),
    ("dorrit.mat", "EEM", 4, True, 0.693360),
    ("sugar.mat", "X", 4, True, 0.96571),
]


def _raced(data, x, rank, non_negative, known, limit, settings):
    """Our model and its seconds, whether it is right, and the peers' seconds."""
    engine = sw.Engine(threads=settings.threads, progress=False)
    seconds, model = timed(sw.cp, data, rank, non_negative=non_negative, engine=engine)
    if seconds < 5:  # again, now that the kernels are loaded
        seconds = timed(sw.cp, data, rank, non_negative=non_negative, engine=engine)[0]
    target, scratch = max(known, model.fit) - _RIGHT, settings.folder / "answer.npy"
    with threadpool_limits(settings.threads):
        arguments = (target, limit * settings.scale, settings.threads, scratch)
        others = racing.peers_seconds(x, rank, non_negative, *arguments)
    return model, seconds, model.fit >= target, others


def _planted(seeds, cells, limit, settings, stored=False):
    for seed in seeds:
        case = planted.case(seed, cells)
        x, truth = planted.planted(case)
        data = x
        if stored:
            data = sw.save_tensor(x, settings.folder / "answer.zarr", overwrite=True)
        options = {"non_negative": case.non_negative, "n_iter_max": 30 if stored else 200}
        known = sw.cp(data, case.rank, init=truth, **options).fit if case.noise else 1
        yield case, *_raced(data, x, case.rank, case.non_negative, known, limit, settings)
    shutil.rmtree(settings.folder / "answer.zarr", ignore_errors=True)


def _summary(results):
    """For each tool: how often it is right, and how much later than we are where both are."""
    times = [seconds for _, _, seconds, _, _ in results]
    right = sum(result[3] for result in results)
    yield "Slabwise", f"{right} of {len(results)}", statistics.geometric_mean(times), ""
    for name in [*_PEERS, "The fastest"]:
        tried = [(seconds, _time_of(name, others)) for *_, seconds, _, others in results]
        tried = [(ours, theirs) for ours, theirs in tried if theirs != "no"]
        if done := [(ours, theirs) for ours, theirs in tried if theirs]:
            ours, theirs = map(statistics.geometric_mean, zip(*done, strict=True))
            yield name, f"{len(done)} of {len(tried)}", theirs, f"{theirs / ours:.1f}×"


def _time_of(name, others):
    if name in _PEERS:
        return others.get(name, "no")
    return min(filter(None, others.values()), default=None)


def _row(name, model, seconds, right, others):
    theirs = [others.get(peer, "") for peer in _PEERS]
    ours = [f"{model.fit:.6f}", "yes" if right else "NO", model.n_reads, seconds]
    return name, *ours, *("not reached" if time is None else time for time in theirs)


def _tables(title, results, summed=True):
    kept, header = [], ["Tensor", "Fit", "Right", "Reads", "Seconds", *_PEERS]
    print_table(title, header, (kept.append(result) or _row(*result) for result in results))
    if summed:
        header = ["Tool", "Right", "Seconds where right", "Against Slabwise"]
        print_table(f"{title}: geometric means", header, _summary(kept))


def _real(folder, settings):
    for name, variable, rank, non_negative, known in _REAL:
        store = settings.folder / "real.zarr"
        x = sw.ingest(folder / name, store, variable=variable, overwrite=True)[...]
        label = f"{name}, rank {rank}" + ", non-negative" * non_negative
        yield label, *_raced(x, x, rank, non_negative, known, 20, settings)


def _sparse(settings):
    engine, rank = sw.Engine(threads=settings.threads, progress=False), settings.ranks[0]
    for name in ("text", "hyper", "four"):
        text, store = workloads.sparse_files(name, settings)
        setting = peers.splatt_sweep(text, rank, settings.threads)[2]
        fit, theirs = racing.splatt_ending(text, rank, settings.threads, setting)
        history = sw.cp(store, rank, n_iter_max=60, engine=engine).history
        if (count := int(np.searchsorted(history, fit - 5e-6)) + 1) > len(history):
            yield name, fit, theirs, "not reached", ""
            continue
        ours = best_time(lambda: sw.cp(store, rank, n_iter_max=count, engine=engine), 2)  # noqa: B023
        yield name, fit, theirs, ours, f"{theirs / ours:.1f}×"


def run(settings):
    warnings.simplefilter("ignore")
    parts = settings.chosen(["small", "large", "real", "sparse"])
    if "small" in parts:
        _tables("Planted, 60,000 cells", _planted(*_SMALL, settings))
    if "large" in parts:
        _tables("Planted, 200 MB", _planted(*_LARGE, settings, stored=True))
    if "real" in parts and (folder := os.environ.get("SLABWISE_TEST_DATA")):
        _tables("Real", _real(Path(folder, "tensors"), settings), summed=False)
    if "sparse" in parts and peers.find_splatt():
        header = ["Tensor", "SPLATT's last fit", "Its seconds", "Ours to that fit", "Sooner by"]
        print_table("Sparse", header, _sparse(settings))
