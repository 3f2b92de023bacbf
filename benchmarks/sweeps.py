"""Seconds a sweep in float64: Slabwise from a store, and the peers from memory."""

import itertools
import warnings
from statistics import geometric_mean

import slabwise as sw
from benchmarks import peers
from benchmarks.harness import in_new_process, installed, megabytes, print_table, sweep_time
from benchmarks.workloads import DENSE, MAIN, SPARSE, dense_files, sparse_files, store_of


def our_sweep(store, rank, engine, long=11):
    with warnings.catch_warnings(action="ignore", category=sw.ConvergenceWarning):
        return sweep_time(lambda n: sw.cp(store, rank, n_iter_max=n, tol=0, engine=engine), long)


def _ours(store, rank, settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    _, peak, seconds = in_new_process(our_sweep, store, rank, engine)
    return seconds, peak


def _peers(name, rank, settings):
    """For each peer, its seconds, its peak memory and perhaps its setting; None if it is absent."""
    threads, kind = settings.threads, "dense" if name in DENSE else "sparse"
    file, store = (dense_files if name in DENSE else sparse_files)(name, settings)
    if name in DENSE:
        for package, measure in (("tensorly", peers.tensorly_sweep), ("pyttb", peers.pyttb_sweep)):
            yield (
                in_new_process(measure, file, rank, threads)[:0:-1] if installed(package) else None
            )
    elif peers.find_splatt():  # from a fresh process, as a child's peak starts from its parent's
        yield in_new_process(peers.splatt_sweep, file, rank, threads)[2]
    else:
        yield None
    yield peers.genten_sweep(store, kind, rank, threads) if installed("pygenten") else None


def _cell(seconds, peak, setting=None):
    return f"{seconds:.3g} s, {megabytes(peak)}" + (f" (`{setting}`)" if setting else "")


def _rows(names, settings):
    gains = []
    for name, rank in itertools.product(settings.chosen(names), settings.ranks):
        ours = _ours(store_of(name, settings), rank, settings)
        theirs = list(_peers(name, rank, settings))
        gain = min((peer[0] / ours[0] for peer in theirs if peer), default=None)
        gains += [gain] if gain else []
        yield name, rank, _cell(*ours), *(p and _cell(*p) for p in theirs), gain and f"{gain:.1f}×"
    if len(gains) > 1:
        yield "Geometric mean", *[""] * (len(theirs) + 2), f"{geometric_mean(gains):.1f}×"


def compare(names, settings):
    print_table(
        "Dense: time a sweep, peak memory, and the speed-up over the fastest peer",
        ["Workload", "Rank", "Slabwise", "TensorLy", "pyttb", "GenTen", "Speed-up"],
        _rows([name for name in names if name in DENSE], settings),
    )
    print_table(
        "Sparse: time a sweep, peak memory, and the speed-up over the fastest peer",
        ["Workload", "Rank", "Slabwise", "SPLATT", "GenTen", "Speed-up"],
        _rows([name for name in names if name in SPARSE], settings),
    )


def run(settings):
    compare(MAIN, settings)
