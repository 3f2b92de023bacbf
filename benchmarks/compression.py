"""Compression beside TensorLy and pyttb, and the reads that each method takes to reach a fit."""

import warnings

import numpy as np
import sparse
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import best_time, installed, print_table, timed
from benchmarks.workloads import SPARSE, dense_files, planted_factors, zipf_entries

_SIDE = 30
_MOST_SWEEPS = 3000
_NEAR = 0.001


def _matrices(shape):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((_SIDE, length)) for length in shape]


def _row(name, ours, peer, theirs):
    return name, ours, peer, theirs, theirs and f"{theirs / ours:.2f}×"


def _dense_rows(settings, engine):
    array, store = dense_files("dense", settings)
    x, theirs = np.load(array), None
    matrices = _matrices(x.shape)
    times = {
        "from memory": best_time(lambda: sw.compress(x, matrices, engine=engine), 15),
        "from a store": best_time(lambda: sw.compress(store, matrices, engine=engine), 15),
    }
    if installed("tensorly"):
        from tensorly.tenalg import multi_mode_dot

        with threadpool_limits(settings.threads):
            theirs = best_time(lambda: multi_mode_dot(x, matrices), 15)
    for name, ours in times.items():
        yield _row(f"`dense`, {name}", ours, "TensorLy `multi_mode_dot`", theirs)


def _sparse_store(settings, shape, nnz):
    coords, values = zipf_entries(shape, SPARSE["text"][1], nnz)
    path = settings.folder / "compress-sparse.zarr"
    return sw.save_tensor(sparse.COO(coords.T, values, shape), path, overwrite=True), coords, values


def _sparse_rows(settings, engine):
    """pyttb's first product is dense, so it gets a shape at which that fits in memory."""
    text, million = SPARSE["text"][0], settings.scaled(1_000_000)
    small = tuple(length // 10 for length in text)
    for shape, nnz in ((small, million), (text, million), (text, 4 * million)):
        store, coords, values = _sparse_store(settings, shape, nnz)
        matrices, peer, theirs = _matrices(shape), "", ""
        ours = best_time(lambda: sw.compress(store, matrices, engine=engine))  # noqa: B023
        if shape == small:
            peer, theirs = "pyttb `ttm`", _pyttb_time(coords, values, shape, matrices, settings)
        yield _row(f"{' × '.join(map(str, shape))}, {nnz:,} non-zeros", ours, peer, theirs)


def _pyttb_time(coords, values, shape, matrices, settings):
    if not installed("pyttb"):
        return None
    import pyttb

    x = pyttb.sptensor(coords, values[:, None], shape)
    longest_first = np.argsort(shape)[::-1]  # its quickest order

    def chain():
        result = x
        for mode in longest_first:
            result = result.ttm(matrices[mode], int(mode))

    with threadpool_limits(settings.threads):
        return best_time(chain, 2)


def _noisy(factors, noise):
    x = np.einsum("ir,jr,kr->ijk", *factors, optimize=True)
    errors = np.random.default_rng(1).standard_normal(x.shape)
    return x + noise * np.linalg.norm(x) / np.linalg.norm(errors) * errors


def _collinear(shape, rank, cosine):
    mixing = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)).T
    return [np.linalg.qr(factor).Q @ mixing for factor in planted_factors(shape, rank)]


def _tensors(settings):
    """A name, a rank, and a function that makes the tensor."""
    shape = (200, 200, settings.scaled(200))
    yield "planted", 5, lambda: _noisy(planted_factors(shape, 5, seed=7), 0.01)
    yield "collinear", 10, lambda: _noisy(_collinear(shape, 10, 0.9), 0.05)
    if installed("tensorly"):
        from tensorly.datasets import load_indian_pines

        yield "pines", 10, lambda: np.asarray(load_indian_pines().tensor, float)


def _to_reach(model, seconds, fit):
    """The reads, and the share of the time, at which a run first came near ``fit``."""
    near = np.flatnonzero(np.array(model.history) >= fit - _NEAR)
    share = (near[0] + 1) / model.n_iter if len(near) else 1
    reads = round(share * model.n_reads)
    return reads if len(near) else f"over {reads}", share * seconds


def _fit_rows(name, rank, store, engine):
    sw.cp(store, rank, n_iter_max=1, engine=engine)  # loads the kernels
    options = {"init": "random", "n_iter_max": _MOST_SWEEPS, "engine": engine}
    runs = {
        label: timed(sw.cp, store, rank, accelerate=on, **options)
        for label, on in (("Plain ALS", False), ("Accelerated ALS", True))
    }
    best = max(model.fit for _, model in runs.values())
    for label, (seconds, model) in runs.items():
        yield name, f"{label}, to its end", model.n_reads, seconds, f"{model.fit:.5f}"
        yield name, f"{label}, to within {_NEAR}", *_to_reach(model, seconds, best), ""
    methods = {
        "`cp`": (sw.cp, {}),
        '`cp(init="sketch", n_iter_max=2)`': (sw.cp, {"init": "sketch", "n_iter_max": 2}),
        "`paracomp(refine=0)`": (sw.paracomp, {"refine": 0}),
        "`paracomp(refine=2)`": (sw.paracomp, {"refine": 2}),
        "`tucker`": (sw.tucker, {}),
    }
    for label, (method, options) in methods.items():
        runs = [timed(method, store, rank, engine=engine, **options) for _ in range(2)]
        seconds, model = min(runs, key=lambda run: run[0])
        doubted = " (warns)" if method is sw.paracomp and not model.converged else ""
        yield name, label, model.n_reads, seconds, f"{model.fit:.5f}{doubted}"
    yield name, "HOSVD, in memory", "", "", f"{_hosvd_fit(store.to_numpy(), rank):.5f}"


def _hosvd_fit(x, rank):
    unfoldings = (np.moveaxis(x, mode, 0).reshape(n, -1) for mode, n in enumerate(x.shape))
    bases = [np.linalg.eigh(matrix @ matrix.T)[1][:, -rank:] for matrix in unfoldings]
    core = np.einsum("ijk,ia,jb,kc->abc", x, *bases, optimize=True)
    return 1 - np.sqrt(1 - np.square(core).sum() / np.square(x).sum())


def _method_rows(settings, engine):
    for name, rank, make in _tensors(settings):
        if settings.chosen([name]):
            store = sw.save_tensor(make(), settings.folder / "compress-fit.zarr", overwrite=True)
            yield from _fit_rows(f"`{name}`, rank {rank}", rank, store, engine)


def _recovery_rows(engine):
    for noise in (0, 0.01):
        matches, reads = [], 0
        for seed in range(10):
            factors = planted_factors((200, 200, 200), 5, seed=100 + seed)
            model = sw.paracomp(
                _noisy(factors, noise), 5, refine=0, random_state=seed, engine=engine
            )
            matches.append(sw.factor_match(model, (np.ones(5), factors)))
            reads = max(reads, model.n_reads)
        yield f"{noise:.0%}", reads, f"{min(matches):.7f}"


def run(settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    kinds = {"dense": _dense_rows, "sparse": _sparse_rows}
    print_table(
        f"Compression to {_SIDE} × {_SIDE} × {_SIDE}: seconds",
        ["Tensor", "Slabwise", "Peer, from memory", "Its time", "Speed-up"],
        (row for kind in settings.chosen(kinds) for row in kinds[kind](settings, engine)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.ConvergenceWarning)
        print_table(
            "Reads, time and fit, from a store",
            ["Tensor", "Method", "Reads", "Seconds", "Fit"],
            _method_rows(settings, engine),
        )
    if settings.chosen(["recovery"]):
        print_table(
            "`paracomp(refine=0)` on planted 200 × 200 × 200 tensors of rank 5, over ten seeds",
            ["Noise", "Reads", "Worst factor match"],
            _recovery_rows(engine),
        )
