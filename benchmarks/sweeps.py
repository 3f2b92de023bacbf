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


def _gain(ours, peers):
    return min((peer[0] / ours[0] for peer in peers if peer), default=None)


def _rows(names, settings):
    """The speed-ups are over the faster of the peers before GenTen, and over GenTen."""
    table = []
    for name, rank in itertools.product(settings.chosen(names), settings.ranks):
        ours = _ours(store_of(name, settings), rank, settings)
        theirs = list(_peers(name, rank, settings))
        table.append(gains := (_gain(ours, theirs[:-1]), _gain(ours, theirs[-1:])))
        cells = (peer and _cell(*peer) for peer in theirs)
        yield name, rank, _cell(*ours), *cells, *(gain and f"{gain:.1f}×" for gain in gains)
    if len(table) > 1:
        means = (gains[0] and f"{geometric_mean(gains):.1f}×" for gains in zip(*table, strict=True))
        yield "Geometric mean", *[""] * (len(theirs) + 2), *means


def compare(names, settings):
    for kind, own, others in (("Dense", DENSE, "TensorLy, pyttb"), ("Sparse", SPARSE, "SPLATT")):
        header = ["Workload", "Rank", "Slabwise", *others.split(", "), "GenTen"]
        print_table(
            f"{kind}: time a sweep, peak memory, and speed-ups",
            [*header, "÷ " + others.replace(",", " or"), "÷ GenTen"],
            _rows([name for name in names if name in own], settings),
        )


def run(settings):
    compare(MAIN, settings)
