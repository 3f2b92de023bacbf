"""Regression against scikit-learn, by threads and chunks, on wide data and on 5 GB of CSV."""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy import sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import (
    best_time,
    in_new_process,
    installed,
    megabytes,
    peak_resident,
    print_table,
    sweep_time,
    timed,
)
from slabwise.methods.regress.solving import plan_pass

_ROWS, _COLUMNS, _LARGE_BYTES = 2_000_000, 30, 5e9
_WIDE = 200_000, 100_000
_NAMES = [f"x{at}" for at in range(_COLUMNS)]
_FITS = {"linear": sw.linear_regression, "logistic": sw.logistic_regression}
_ACCURACY = 1e-6  # a peer's coefficients must come this close, as a share of the largest
_SOLVERS = ("lbfgs", "newton-cholesky", "newton-cg")


def _planted():
    return np.random.default_rng(0).standard_normal(_COLUMNS) / 4


def _workload(n_rows, seed=1):
    """Columns of about unit scale, which suits scikit-learn's iterations, and both targets."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, _COLUMNS))
    x += 0.5 * rng.standard_normal((n_rows, 1))
    margins = x.round(6, out=x) @ _planted() + 0.5
    linear = (margins + rng.standard_normal(n_rows)).round(6)
    return x, {"linear": linear, "logistic": 1 * (rng.random(n_rows) < expit(margins))}


def _write_csv(path, x, y):
    draft = path.with_suffix(".draft")
    from pyarrow import csv, table

    csv.write_csv(table([*x.T, y], [*_NAMES, "y"]), draft)
    draft.rename(path)


def _error(peer, model):
    ours = np.append(model.intercept, model.coef)
    return abs(np.append(peer.intercept_, peer.coef_) - ours).max() / abs(ours).max()


def _logistic_peer(solver, x, y, model):
    """The solver at the loosest tolerance that is accurate enough, and its seconds."""
    from sklearn.linear_model import LogisticRegression

    for digits in range(3, 13):
        peer = LogisticRegression(C=np.inf, solver=solver, tol=10.0**-digits, max_iter=1000)
        seconds = timed(peer.fit, x, y)[0]
        if _error(peer, model) <= _ACCURACY:
            return seconds, peer
    return np.inf, peer


def _best_peer(family, x, y, model):
    from sklearn.linear_model import LinearRegression

    if family == "linear":
        return LinearRegression()
    return min((_logistic_peer(name, x, y, model) for name in _SOLVERS), key=lambda p: p[0])[1]


def _through_pandas(peer, path, parser):
    frame = pd.read_csv(path, engine=parser)
    y = frame.pop("y")
    return peer.fit(frame, y)


def _peer_rows(x, targets, settings, engine):
    for family, fit in _FITS.items():
        y, path = targets[family], settings.folder / f"{family}.csv"
        if not path.exists():
            _write_csv(path, x, y)
        model = fit(x, y, engine=engine)
        if not installed("sklearn"):
            yield family, best_time(partial(fit, x, y, engine=engine)), *[None] * 4
            continue
        peer = _best_peer(family, x, y, model)
        name = getattr(peer, "solver", "LinearRegression")
        from_file = partial(fit, path, "y", engine=engine)
        jobs = [("an array", name, partial(fit, x, y, engine=engine), partial(peer.fit, x, y))]
        for parser in ("c", "pyarrow") if installed("pyarrow") else ("c",):
            theirs = partial(_through_pandas, peer, path, parser)
            jobs.append(("CSV", f"{name}, pandas' {parser} parser", from_file, theirs))
        for source, against, ours, theirs in jobs:
            ours, theirs = best_time(ours, 2), best_time(theirs, 2)
            gain, error = f"{theirs / ours:.1f}×", f"{_error(peer, model):.0e}"
            yield f"{family}, from {source}", ours, against, theirs, gain, error
        np.testing.assert_allclose(from_file().coef, model.coef, rtol=1e-9)


def _pass_time(fit, x, y, **options):
    """A fixed step takes exactly one pass."""
    engine = sw.Engine(progress=False, **options)
    descend = partial(fit, x, y, solver="gd", step=0.05, tol=0, engine=engine)
    return sweep_time(lambda n_steps: descend(n_iter_max=n_steps), 21, repeats=1)


def _read_time(x, threads):
    with ThreadPoolExecutor(threads) as pool:
        return best_time(lambda: list(pool.map(np.max, np.array_split(x, threads))), 5)


def _thread_rows(x, targets, settings):
    jobs = {
        f"A {family} gradient": partial(_pass_time, fit, x, targets[family])
        for family, fit in _FITS.items()
    }
    for name, seconds in (jobs | {"A plain read": partial(_read_time, x)}).items():
        one, all_ = seconds(threads=1), seconds(threads=settings.threads)
        yield name, one, all_, f"{one / all_:.2f}×"


def _chunk_rows(x, y, settings):
    from matplotlib.figure import Figure

    seconds = partial(_pass_time, sw.logistic_regression, x, y, threads=settings.threads)
    engine = sw.Engine(threads=settings.threads)
    chosen = (plan_pass(x, y, logistic=True, engine=engine).n_tasks + 1) // 2  # less the merges
    counts = [1, 2, 4, 8, 16, 64, 256, 1024]
    sizes = [None, *(-(-len(x) // n) for n in counts)]
    # In turns, so that a busy spell of the machine does not fall on one count.
    rounds = [[seconds(slices_per_task=size) for size in sizes] for _ in range(3)]
    own, *times = np.median(rounds, axis=0).tolist()
    yield from zip(counts, times, (f"{time / min(times):.2f}" for time in times), strict=True)
    yield f"{chosen}, the planner's choice", own, f"{own / min(times):.2f}"
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(counts, times, "o-", label="set with slices_per_task")
    axes.plot(chosen, own, "*", markersize=14, label="the planner's choice")
    axes.set(xlabel="chunks (tasks)", ylabel="seconds a logistic gradient", ylim=(0, None))
    axes.legend()
    figure.savefig(settings.folder / "chunks.png", dpi=90)


def _large_csv(settings):
    path, part = settings.folder / "large.csv", settings.folder / "part.csv"
    if not path.exists():
        with open(draft := path.with_suffix(".draft"), "wb") as file:
            while (size := file.tell()) < _LARGE_BYTES * settings.scale:
                x, targets = _workload(settings.scaled(500_000), seed=size + 1)
                _write_csv(part, x, targets["logistic"])
                file.write(part.read_bytes().split(b"\n", bool(size))[-1])
        part.unlink()
        draft.rename(path)
    return path


def _warm_up():
    sw.logistic_regression([0, 0, 1, 1], [0, 1, 0, 1], engine=sw.Engine(threads=1))
    return peak_resident()


def _fit_large(path, address, threads):
    """The seconds, the model, and each process's peak memory before and after."""

    def in_each(function):
        if address is None:
            return [function()]
        with Client(address, set_as_default=False) as client:
            return [function(), *client.run(function).values()]

    before = in_each(_warm_up)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        threads = None if address else threads
        engine = sw.Engine(address, threads=threads, memory="500MB", scratch=scratch)
        seconds, model = timed(sw.logistic_regression, path, "y", engine=engine)
    return seconds, model, np.array([before, in_each(peak_resident)])


def _large_row(name, path, address, threads):
    seconds, model, (before, after) = in_new_process(_fit_large, path, address, threads)[2]
    worst = (abs(model.coef - _planted()) / model.stderr).max()
    peaks = megabytes(after.max()), megabytes((after - before).max())
    return name, f"{model.n_rows:,}", seconds, model.n_reads, *peaks, float(worst)


def _large_rows(path, threads):
    yield _large_row("Threads", path, None, threads)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=threads, **options) as cluster:
        yield _large_row("Cluster", path, cluster.scheduler_address, threads)


def _run_in_memory(settings):
    x, targets = _workload(settings.scaled(_ROWS))
    shape, engine = f"{len(x):,} × {_COLUMNS}", sw.Engine(threads=settings.threads, progress=False)
    if settings.chosen(["peers"]):
        header = ["Fit", "Slabwise", "Peer", "Its seconds", "Speed-up", "Its error"]
        with threadpool_limits(settings.threads):
            print_table(f"Seconds on {shape}", header, _peer_rows(x, targets, settings, engine))
    if settings.chosen(["threads"]):
        header = ["Pass", "One thread", f"{settings.threads} threads", "Speed-up"]
        print_table(f"Seconds a pass over {shape}", header, _thread_rows(x, targets, settings))
    if settings.chosen(["chunks"]):
        rows = _chunk_rows(x, targets["logistic"], settings)
        print_table("A logistic gradient", ["Chunks", "Seconds", "Over the best"], rows)


def _wide_workload(settings, spread):
    """30 draws a row: from all columns alike, as of hashes, or by Zipf's law, as of words."""
    rng, (n_rows, width) = np.random.default_rng(0), map(settings.scaled, _WIDE)
    shares = np.ones(width) if spread == "even" else 1 / (10 + np.arange(width))
    columns = rng.choice(width, 30 * n_rows, p=shares / shares.sum()).astype(np.int32)
    rows = np.arange(n_rows, dtype=np.int32).repeat(30)
    x = sparse.csr_array((rng.random(len(rows)), (rows, columns)), (n_rows, width))
    margins = x @ rng.standard_normal(width) / 2
    noisy = margins - margins.mean() + rng.logistic(size=n_rows)
    return x, {"linear": noisy, "logistic": 1 * (noisy > 0)}


def _wide_rows(settings, spread):
    """The peer runs to its default tolerance, and then to a tight one."""
    from sklearn.linear_model import LogisticRegression, Ridge

    (x, targets), engine = _wide_workload(settings, spread), sw.Engine(threads=settings.threads)
    peers = {"linear": Ridge, "logistic": partial(LogisticRegression, max_iter=10_000)}
    for family, fit in _FITS.items():
        fit = partial(fit, l2=1, solver="lbfgs", engine=engine)
        fit(x[:100], targets[family][:100])  # loads the modules
        seconds, model = timed(fit, x, targets[family])
        assert model.converged
        for tol in (1e-4, 1e-7):
            with threadpool_limits(settings.threads):
                theirs, peer = timed(peers[family](tol=tol).fit, x, targets[family])
            gain, error = f"{theirs / seconds:.1f}×", f"{_error(peer, model):.0e}"
            alike = _as_accurate(partial(fit, x, targets[family]), model, _error(peer, model))
            yield family, seconds, model.n_reads, f"{tol:.0e}", theirs, gain, error, alike


def _as_accurate(fit, model, error):
    """Our seconds at the loosest tolerance whose error is no more than the peer's ``error``."""
    for digits in range(4, 11):
        seconds, rough = timed(fit, tol=10.0**-digits)
        if _error(SimpleNamespace(intercept_=rough.intercept, coef_=rough.coef), model) <= error:
            break
    return seconds


def _fuzz_rows(settings):
    """Lines of libsvm text with bytes changed, added and cut. Any other error ends the run."""
    rng, path = np.random.default_rng(0), settings.folder / "fuzz.libsvm"
    words = [*(bytes([byte]) for byte in b"0123456789:.e-+#, \t\r\n\0\xff"), b"qid:", b"nan"]
    words += [b"9" * 9, b"9" * 400, b"e308", b" " * 5000, "\xa0\u2028".encode()]
    engine, seconds = sw.Engine(memory="50MB", threads=1), {"fitted": [], "refused": []}

    def end():
        try:
            model = sw.linear_regression(path, l2=1, engine=engine)
            assert np.isfinite(model.predict(path, engine=engine)).all(), path.read_bytes()
        except sw.InputError:
            return "refused"
        return "fitted"

    for _ in range(settings.scaled(3000)):
        text = bytearray(b"1 1:0.5 3:-2e1\n-1 qid:2 2:7 # c\n2 1:3\n0 3:.1 2:4\n")
        for at in rng.integers(len(text), size=rng.integers(1, 4)):
            text[at : at + rng.integers(3)] = words[rng.integers(len(words))]
        path.write_bytes(text)
        with warnings.catch_warnings(action="ignore"):
            taken, name = timed(end)
        seconds[name].append(taken)
    return [(name, len(each), max(each, default=0.0)) for name, each in seconds.items()]


def run(settings):
    for spread in settings.chosen(["even", "zipf"]):
        shape = " × ".join(f"{settings.scaled(n):,}" for n in _WIDE)
        header = ["Fit", "Slabwise", "Reads", "Peer's tol", "Its seconds", "Speed-up", "Its error"]
        header.append("Slabwise, as accurate")
        print_table(f"Seconds on {shape}, {spread}", header, _wide_rows(settings, spread))
    if settings.chosen(["fuzz"]):
        print_table("Damaged libsvm text", ["End", "Files", "Most seconds"], _fuzz_rows(settings))
    if settings.chosen(["peers", "threads", "chunks"]):
        _run_in_memory(settings)
    if settings.chosen(["large"]):
        path = _large_csv(settings)
        print_table(
            f"A logistic fit to {megabytes(path.stat().st_size)} of CSV, under a budget of 500MB",
            [
                "Engine",
                "Rows",
                "Seconds",
                "Reads",
                "Peak memory",
                "Added",
                "Worst error in stderrs",
            ],
            _large_rows(path, settings.threads),
        )
