"""Implicit-feedback ALS against the `implicit` package, and 100 million ratings under 1 GB."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import (
    in_new_process,
    installed,
    megabytes,
    peak_resident,
    print_table,
    sweep_time,
    timed,
)
from benchmarks.workloads import write_zipf_parts, zipf_entries

_SHAPE, _EXPONENT, _RANK = (500_000, 200_000), 0.8, 64
_LARGE_SHAPE = (2_000_000, 300_000)
_HEADER = ["Job", "Slabwise", "implicit", "Speed-up"]


def _ratings(settings):
    shape = tuple(map(settings.scaled, _SHAPE))
    coords, values = zipf_entries(shape, _EXPONENT, settings.scaled(10_000_000))
    return scipy.sparse.csr_matrix((values.astype(np.float32), coords.T), shape)


def _peer(settings, **options):
    from implicit.cpu.als import AlternatingLeastSquares

    with warnings.catch_warnings(action="ignore"):  # of BLAS threads, which are set where it runs
        return AlternatingLeastSquares(_RANK, num_threads=settings.threads, **options)


def _peer_iteration(ratings, settings, iterations, **options):
    """Its fastest iteration by its own clock, with one BLAS thread as it asks."""
    seconds = []
    with threadpool_limits(1, "blas"):
        peer = _peer(settings, iterations=iterations, **options)
        peer.fit(ratings, show_progress=False, callback=lambda _, time, __: seconds.append(time))
    return min(seconds)


def _peer_lists(peer, users, ratings, settings):
    """Seconds and lists, with the count of BLAS threads that is quicker on a sample of users."""

    def lists(blas_threads, users):
        with threadpool_limits(blas_threads, "blas"):
            return timed(peer.recommend, users, ratings[users], N=10)

    quickest = min({1, settings.threads}, key=lambda count: lists(count, users[:2000])[0])
    return lists(quickest, users)


def _row(job, ours, theirs):
    return job, ours, theirs, theirs and f"{theirs / ours:.1f}×"


def _iteration_rows(ratings, engine, settings, solver, long, peer_long):
    def fit(n_iter):
        return sw.implicit_als(ratings, rank=_RANK, n_iter_max=n_iter, solver=solver, engine=engine)

    ours, theirs = sweep_time(fit, long, repeats=1), None
    if installed("implicit"):
        theirs = _peer_iteration(ratings, settings, peer_long, use_cg=solver == "cg")
    yield _row(f"An iteration, {solver}", ours, theirs)


def _top_row(job, model, users, ratings, engine, settings):
    """Both rank by the same factors, so the lists must agree."""
    model.recommend(0)
    ours, lists = timed(model.recommend, users, 10, engine=engine)
    if not installed("implicit"):
        return _row(job, ours, None)
    peer = _peer(settings)
    peer.user_factors, peer.item_factors = model.user_factors.copy(), model.item_factors.copy()
    theirs, (_, scores) = _peer_lists(peer, users, ratings, settings)
    np.testing.assert_allclose(lists["score"], scores.ravel(), rtol=1e-3, atol=1e-6)
    return _row(job, ours, theirs)


def _one_list_row(job, model, ratings, settings):
    """The median over users, who take turns on the two sides. The peer needs no look-up of ids."""
    users = np.random.default_rng(0).choice(len(model.user_ids), 200)
    if not installed("implicit"):
        ours = [timed(model.recommend, user)[0] for user in model.user_ids[users].tolist()]
        return _row(job, 1e3 * np.median(ours), None)
    peer, seconds = _peer(settings), []
    peer.user_factors, peer.item_factors = model.user_factors.copy(), model.item_factors.copy()
    for turn in np.array_split(users, 10):
        rows = [ratings[user] for user in turn]  # not counted against the peer
        ours = [timed(model.recommend, user) for user in model.user_ids[turn].tolist()]
        theirs = []
        for blas_threads in (settings.threads, 1):
            with threadpool_limits(blas_threads, "blas"):
                theirs.append(
                    [timed(peer.recommend, *pair) for pair in zip(turn, rows, strict=True)]
                )
        for mine, several, one in zip(ours, *theirs, strict=True):
            np.testing.assert_allclose(mine[1]["score"], one[1][1], rtol=1e-3, atol=1e-6)
            seconds.append((mine[0], several[0], one[0]))
    ours, *theirs = 1e3 * np.median(seconds, axis=0)
    return _row(job, ours, min(theirs))


def _one_list_rows(settings, engine):
    for n_items in (1000, 10_000, 200_000):
        shape = (max(n_items // 10, 1000), n_items)
        coords, values = zipf_entries(shape, _EXPONENT, 10 * n_items)
        ratings = scipy.sparse.csr_matrix((values.astype(np.float32), coords.T), shape)
        model = sw.implicit_als(ratings, rank=_RANK, n_iter_max=5, engine=engine)
        yield _one_list_row(f"{n_items:,} items", model, ratings, settings)
        users, items = (np.array([f"id-{at}" for at in range(n)], object) for n in shape)
        named = replace(model, user_ids=users, item_ids=items)
        yield _one_list_row("The same, with text ids", named, ratings, settings)
        rows = np.random.default_rng(0).standard_normal((n_items, _RANK), np.float32)
        model = replace(model, item_factors=rows / np.linalg.norm(rows, axis=1, keepdims=True))
        yield _one_list_row("The same, of equal norm", model, ratings, settings)


def _warm_rows(settings, engine):
    """Today adds ratings anywhere, and a few users and items that are new."""
    ratings, rng = _ratings(settings).tocoo(), np.random.default_rng(0)
    fresh = sw.implicit_als(ratings, engine=engine).history
    for share in (0.01, 0.05):
        users, items = (rng.random(length) > share / 3 for length in ratings.shape)
        old = users[ratings.row] & items[ratings.col] & (rng.random(ratings.nnz) > share / 3)
        table = pd.DataFrame({"user": ratings.row, "item": ratings.col, "value": ratings.data})
        init = sw.implicit_als(table[old], engine=engine)
        warm = np.array(sw.implicit_als(table, init=init, n_iter_max=8, engine=engine).history)
        reached = np.flatnonzero(warm <= fresh[-1])
        yield f"{1 - old.mean():.1%}", len(fresh), reached[0] + 1 if len(reached) else "over 8"


def _list_all(path, out, engine):
    sw.implicit_als(np.eye(3), rank=_RANK).recommend_all(out=out)  # loads what it needs
    model = sw.load_model(path)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then counts the peak from here
    before = peak_resident()
    return before, timed(model.recommend_all, 100, out=out, overwrite=True, engine=engine)[0]


def _all_rows(settings, engine):
    model = sw.implicit_als(_ratings(settings), rank=_RANK, n_iter_max=3, engine=engine)
    engine = sw.Engine(threads=settings.threads, memory="100MB", progress=False)
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        model.save(f"{folder}/model")
        for name in ("lists.parquet", "lists.csv"):
            paths = f"{folder}/model", f"{folder}/{name}"
            _, peak, (before, seconds) = in_new_process(_list_all, *paths, engine)
            yield name, f"{100 * model.shape[0]:,}", seconds, megabytes(peak - before)


def _rows(settings, engine):
    ratings = _ratings(settings)
    for solver, long, peer_long in (("cg", 9, 3), ("exact", 3, 1)):
        if settings.chosen([solver]):
            yield from _iteration_rows(ratings, engine, settings, solver, long, peer_long)
    if settings.chosen(["top"]):
        model = sw.implicit_als(ratings, rank=_RANK, engine=engine)
        yield _top_row("Top 10, all users", model, model.user_ids, ratings, engine, settings)
    if settings.chosen(["unpruned"]):
        model = sw.implicit_als(ratings, rank=_RANK, n_iter_max=0, engine=engine)
        unit = model.item_factors / np.linalg.norm(model.item_factors, axis=1, keepdims=True)
        job, users = "Top 10, 4% of users, items of equal norm", model.user_ids[::25]
        yield _top_row(job, replace(model, item_factors=unit), users, ratings, engine, settings)


def _fit_large(files, folder, engine):
    sw.implicit_als(np.eye(3), rank=_RANK, n_iter_max=1)  # loads the libraries and the kernels
    before = peak_resident()
    model = sw.implicit_als(files, rank=_RANK, n_iter_max=2, engine=engine)
    model.save(f"{folder}/model.zarr")
    return before, model.nnz, model.user_factors.nbytes + model.item_factors.nbytes


def _large_rows(settings):
    parts = settings.folder / "large-ratings"
    if not parts.exists():
        shape = tuple(map(settings.scaled, _LARGE_SHAPE))
        write_zipf_parts(parts, shape, _EXPONENT, settings.scaled(101_000_000))
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        engine = sw.Engine(threads=settings.threads, memory="1GB", scratch=folder, progress=False)
        seconds, peak, found = in_new_process(_fit_large, parts / "*.parquet", folder, engine)
    before, nnz, factors = found
    yield f"{nnz:,}", megabytes(factors), seconds, megabytes(peak), megabytes(peak - before)


def run(settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    if settings.chosen(["one"]):
        print_table("Milliseconds for one user's top 10", _HEADER, _one_list_rows(settings, engine))
    if settings.chosen(["warm"]):
        header = ["New ratings", "A fresh fit", "From yesterday's model"]
        print_table("Iterations to a fresh fit's objective", header, _warm_rows(settings, engine))
    if settings.chosen(["all"]):
        header = ["File", "Rows", "Seconds", "Added by the call"]
        print_table("Every user's top 100, under 100MB", header, _all_rows(settings, engine))
    if settings.chosen(["cg", "exact", "top", "unpruned"]):
        title = f"Seconds at rank {_RANK} in float32, on {_SHAPE} with 10 million ratings"
        print_table(title, _HEADER, _rows(settings, engine))
    if settings.chosen(["large"]):
        print_table(
            f"{_LARGE_SHAPE} from Parquet files: two iterations and a save, under a budget of 1GB",
            ["Ratings", "Factors", "Seconds", "Peak memory", "Added by the call"],
            _large_rows(settings),
        )
