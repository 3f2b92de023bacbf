"""Seconds a sweep in float64: Slabwise from a store, and the peers from memory."""

import slabwise as sw
from benchmarks import peers
from benchmarks.harness import in_new_process, installed, megabytes, print_table, sweep_time
from benchmarks.workloads import DENSE, SPARSE, dense_files, sparse_files


def our_sweep(store, rank, engine, long=11):
    return sweep_time(lambda n: sw.cp(store, rank, n_iter_max=n, tol=0, engine=engine), long)


def _ours(store, rank, settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    _, peak, seconds = in_new_process(our_sweep, store, rank, engine)
    return seconds, peak


def _cell(seconds, peak):
    return f"{seconds:.3g} s, {megabytes(peak)}"


def _dense_row(name, rank, settings):
    array, store = dense_files(name, settings)
    ours, cells, times = _ours(store, rank, settings), [], []
    for package, measure in (("tensorly", peers.tensorly_sweep), ("pyttb", peers.pyttb_sweep)):
        cells.append(None)
        if installed(package):
            _, peak, seconds = in_new_process(measure, array, rank, settings.threads)
            cells[-1] = _cell(seconds, peak)
            times.append(seconds)
    return name, rank, _cell(*ours), *cells, f"{min(times) / ours[0]:.1f}×" if times else None


def _sparse_row(name, rank, settings):
    text, store = sparse_files(name, settings)
    ours = _ours(store, rank, settings)
    if not peers.find_splatt():
        return name, rank, _cell(*ours), None, None
    # From a fresh process, as a child's peak memory starts from its parent's.
    seconds, peak, setting = in_new_process(peers.splatt_sweep, text, rank, settings.threads)[2]
    theirs = f"{_cell(seconds, peak)} (`{setting}`)"
    return name, rank, _cell(*ours), theirs, f"{seconds / ours[0]:.1f}×"


def run(settings):
    print_table(
        "Dense: time a sweep, and peak memory",
        ["Workload", "Rank", "Slabwise", "TensorLy", "pyttb", "Speed-up"],
        (_dense_row(n, rank, settings) for n in settings.chosen(DENSE) for rank in settings.ranks),
    )
    print_table(
        "Sparse: time a sweep, and peak memory",
        ["Workload", "Rank", "Slabwise", "SPLATT", "Speed-up"],
        (_sparse_row(n, r, settings) for n in settings.chosen(SPARSE) for r in settings.ranks),
    )
