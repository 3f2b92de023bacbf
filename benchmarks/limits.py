"""Each workload's share of the machine's limits, and a sweep in float32 and on one thread.

``--only`` takes the names of workloads, or ``losses`` or ``methods`` for those tables.
"""

import functools
import itertools
import math
import warnings

import numpy as np
import sparse
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import best_time, print_table, sweep_time, timed
from benchmarks.parafac2 import planted_slices
from benchmarks.sweeps import our_sweep
from benchmarks.to_an_error import front_store
from benchmarks.workloads import MAIN, single_store_of, store_of
from slabwise.methods.paracomp.design import choose_design

_LOSS_RANK = 8


def machine_limits(threads):
    """Flops a second of a large GEMM, and bytes a second of a GEMV on 1 GB."""
    square, tall = np.ones((2000, 2000)), np.ones((125_000, 1000))
    with threadpool_limits(threads):
        flops = 2 * len(square) ** 3 / best_time(lambda: square @ square, 7)
        return flops, tall.nbytes / best_time(lambda: tall @ tall[0], 15)


def _work(tensor, rank):
    """The flops and the bytes of a sweep's products.

    A dense read makes one product. A sparse entry is read once for each mode but the slab mode,
    and each mode's product moves a row of every factor but the slab mode's.
    """
    if not tensor.is_sparse:
        short, long = (sw.cp(tensor, rank, n_iter_max=n, tol=0).n_reads for n in (1, 7))
        cells = math.prod(tensor.shape) * (long - short) / 6
        return 2 * rank * cells, 8 * cells
    n, nnz = tensor.ndim, tensor.nnz
    return n * n * rank * nnz, (n - 1) * nnz * (4 * (n - 1) + 8 + 8 * n * rank)


def _shares(work, seconds, limits):
    return [f"{own / seconds / limit:.0%}" for own, limit in zip(work, limits, strict=True)]


def _sweep_rows(limits, settings):
    for name, rank in itertools.product(settings.chosen(MAIN), settings.ranks):
        store = store_of(name, settings)
        runs = [
            (store, settings.threads),
            (store, 1),
            (single_store_of(name, settings), settings.threads),
        ]
        rounds = [
            [our_sweep(path, rank, sw.Engine(threads=n, progress=False), 7) for path, n in runs]
            for _ in range(3)
        ]
        wide, alone, single = np.median(rounds, axis=0)
        shares = _shares(_work(sw.open_tensor(store), rank), wide, limits)
        yield name, rank, wide, f"{alone / wide:.2f}×", f"{wide / single:.2f}×", *shares


def _observed(loss, means, rng):
    if loss == "huber":  # 2% of the cells are outliers
        return means + rng.normal(0, 0.1, means.shape) + 20 * (rng.random(means.shape) < 0.02)
    return (rng.poisson(2 * means) if loss == "poisson" else rng.poisson(means / 2) > 0) * 1.0


def _loss_data(loss, is_dense, settings):
    """From a planted model: 8 million cells, or about a million entries."""
    rng = np.random.default_rng(0)
    shape = (200, 200, settings.scaled(200)) if is_dense else (1500, 1000, settings.scaled(2000))
    factors = [rng.gamma(0.5, 1, (n, _LOSS_RANK)) for n in shape]
    if is_dense:
        return _observed(loss, np.einsum("ir,jr,kr->ijk", *factors, optimize=True), rng)
    count = settings.scaled(1_000_000 // _LOSS_RANK)
    coords = [
        np.concatenate([rng.choice(len(column), count, p=column / column.sum()) for column in f.T])
        for f in factors
    ]
    x = sparse.COO(coords, 1.0, shape=shape)
    if loss == "huber":
        means = np.prod([f[own] for f, own in zip(factors, x.coords, strict=True)], 0).sum(axis=1)
        return sparse.COO(x.coords, _observed(loss, means, rng), shape=shape)
    return x if loss == "poisson" else (x > 0).astype(float)


def _loss_work(loss, tensor):
    """The flops and the bytes of a sweep, as in ``_work``, for three modes.

    Counts take one read, which makes the model and every mode's sums. Huber's loss takes one for
    each mode, which makes the model, that mode's sums, and those of the pairs of columns.
    """
    rank, pairs = _LOSS_RANK, _LOSS_RANK * (_LOSS_RANK + 1) // 2
    if not tensor.is_sparse:
        each = (6 * (2 * rank + pairs), 24) if loss == "huber" else (6 * rank, 8)
        return np.multiply(each, math.prod(tensor.shape))
    columns, n_reads = (2 * rank + pairs, 3) if loss == "huber" else (2 * rank, 1)
    return np.multiply((3.5 * columns, 16 + 16 * columns), n_reads * tensor.nnz)


def _loss_rows(limits, settings, engine):
    for loss, kind in itertools.product(("poisson", "bernoulli", "huber"), ("dense", "sparse")):
        if not (path := settings.folder / f"{loss}-{kind}.zarr").exists():
            sw.save_tensor(_loss_data(loss, kind == "dense", settings), path)
        tensor = sw.open_tensor(path)
        missing = "unlisted" if (loss, kind) == ("huber", "sparse") else "nan"
        fit = functools.partial(sw.cp, tensor, _LOSS_RANK, missing=missing, engine=engine)
        plain = functools.partial(fit, loss=(loss, 0.2) if loss == "huber" else loss, tol=0)
        sweep = sweep_time(lambda n, plain=plain: plain(n_iter_max=n), 11, repeats=1)
        seconds, model = timed(fit, loss=loss)
        shares = _shares(_loss_work(loss, tensor), sweep, limits)
        yield loss, kind, sweep, *shares, seconds, model.n_reads, f"{model.fit:.6f}"


def _method_calls(settings):
    """A name, the cells, the call, and from its result the reads and the flops for each cell.

    The flops are those of the products with the data, and leave out all work on cores and replicas.
    """
    front = sw.open_tensor(front_store(settings, (500, 500, settings.scaled(500)), "front.zarr"))
    cells, rng = math.prod(front.shape), np.random.default_rng(0)
    matrices = [rng.standard_normal((min(30, n), n)) for n in front.shape]
    yield "`compress` to 30 a side", cells, (sw.compress, front, matrices), lambda _: (1, 2 * 30)
    # A read makes two products, with ten spare columns.
    call = sw.tucker, front, [min(20, n) for n in front.shape]
    yield "`tucker` at ranks of 20", cells, call, lambda m: (m.n_reads, m.n_reads * 4 * 30)
    # A sketch adds each cell twice, and the projection is at least as wide as the model.
    for method in (sw.tucker, sw.tensor_train):
        call = functools.partial(method, error=1e-4), front
        name = f"`{method.__name__}` to an error of 1e-4"
        yield name, cells, call, lambda m: (m.n_reads, 4 + 2 * min(r for r in m.ranks if r > 1))
    planted = sw.open_tensor(store_of("dense", settings))
    design = choose_design(planted.shape, 16, None, None)
    first, call = 2 * design.count * min(design.widths), (sw.paracomp, planted, 16)
    cells = math.prod(planted.shape)
    yield "`paracomp` at rank 16", cells, call, lambda m: (m.n_reads, first + 32 * (m.n_reads - 1))
    # Half of each slice's Gram matrix, and then its profiles.
    slices = list(planted_slices(max(settings.scaled(2000), 2)))
    cells, call = sum(x.size for x in slices), (sw.parafac2, slices, 5)
    yield "`parafac2` at rank 5", cells, call, lambda m: (m.n_reads, len(m.C) + 2 * 5)


def _method_rows(limits, settings, engine):
    for name, cells, call, counted in _method_calls(settings):
        runs = [timed(*call, engine=engine) for _ in range(2)]
        seconds, (n_reads, flops) = min(run[0] for run in runs), counted(runs[0][1])
        shares = _shares((flops * cells, 8 * n_reads * cells), seconds, limits)
        yield name, seconds, n_reads, *shares


def run(settings):
    limits, shares = machine_limits(settings.threads), ["Of GEMM", "Of GEMV"]
    print(f"\nGEMM reaches {limits[0] / 1e9:.0f} Gflop/s, and GEMV {limits[1] / 1e9:.0f} GB/s")
    engine = sw.Engine(threads=settings.threads, progress=False)
    with warnings.catch_warnings(action="ignore", category=sw.ConvergenceWarning):
        if settings.chosen(MAIN):
            header = ["Workload", "Rank", "Seconds", "÷ one thread", "float32", *shares]
            print_table("A sweep of least squares", header, _sweep_rows(limits, settings))
        if settings.chosen(["losses"]):
            header = ["Loss", "Data", "A sweep's seconds", *shares, "The call's", "Reads", "Fit"]
            rows = _loss_rows(limits, settings, engine)
            print_table(f"A sweep and the default call, at rank {_LOSS_RANK}", header, rows)
        if settings.chosen(["methods"]):
            header = ["Call", "Seconds", "Reads", *shares]
            print_table("Whole calls", header, _method_rows(limits, settings, engine))
