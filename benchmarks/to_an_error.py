"""Tucker and tensor trains to a stated error: sizes and times beside peers, and a small budget."""

import math
import shutil

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import in_new_process, installed, megabytes, print_table, timed


def _planes(shape, noise):
    """A front that wanders and wrinkles, a step at a time."""
    x, y = np.ix_(*(np.linspace(-1, 1, n) for n in shape[:2]))
    rng = np.random.default_rng(0)
    for t in np.linspace(0, 3, shape[2]):
        edge = 0.45 + 0.05 * np.sin(9 * x + 3 * t) * np.cos(7 * y - t)
        edge -= np.sqrt((x - 0.3 * np.cos(t)) ** 2 + (y - 0.2 * np.sin(2 * t)) ** 2)
        yield np.tanh(8 * edge) + (noise and noise * rng.standard_normal(shape[:2]))


def _field(shape, noise=0.0):
    return np.stack(list(_planes(shape, noise)), axis=-1)


def _tensors(settings):
    """A name, the errors to ask for, and a function that makes the tensor."""
    n = settings.scaled(180)
    yield "field", (0.3, 1e-2, 1e-4, 1e-6), lambda: _field((170, 160, n))
    yield "float32", (1e-2, 1e-6), lambda: _field((170, 160, n)).astype(np.float32)
    yield "noisy", (0.1, 0.052), lambda: _field((170, 160, n), 0.047)
    yield "noise", (0.3,), lambda: np.random.default_rng(0).standard_normal((170, 160, n))
    yield "order-8", (1e-1, 1e-3), lambda: _field((216, 216, 100)).reshape([6] * 6 + [10, 10])
    if installed("tensorly"):
        from tensorly.datasets import load_indian_pines

        yield "pines", (0.1, 0.03, 0.01), lambda: np.asarray(load_indian_pines().tensor, float)


def _hosvd(x, error):
    """pyttb's time, and the numbers that it stores."""
    import pyttb

    x = pyttb.tensor(np.asfortranarray(x, float), copy=False)
    seconds, model = timed(pyttb.hosvd, x, error, verbosity=0)
    return seconds, math.prod(model.core.shape) + sum(f.size for f in model.factor_matrices)


def _tt_svd_size(x, error):
    most, size, rank = (error * np.linalg.norm(x)) ** 2 / (x.ndim - 1), 0, 1
    for length in x.shape[:-1]:
        x = x.reshape(rank * length, -1)
        u, s, _ = np.linalg.svd(np.linalg.qr(x.T, mode="r").T, full_matrices=False)
        rank = max(int((np.cumsum(s[::-1] ** 2) > most).sum()), 1)
        size, x = size + len(x) * rank, u[:, :rank].T @ x
    return size + x.size


def _size_rows(settings, engine):
    for name, errors, make in _tensors(settings):
        x = make()
        exact = x.astype(float)
        for error in errors:
            theirs = _hosvd(exact, error)[1] if installed("pyttb") else math.nan
            row = [name, error]
            for method, size in (
                (sw.tucker, theirs),
                (sw.tensor_train, _tt_svd_size(exact, error)),
            ):
                model = method(x, error=error, engine=engine)
                found = np.linalg.norm(model[...] - exact) / np.linalg.norm(exact)
                ratio = model.compression_ratio
                row += [f"{found / error:.4f}", model.n_reads, ratio, x.size / ratio / size]
            yield row


def front_store(settings, shape, name):
    path = settings.folder / name
    if not path.exists():
        sw.save_tensor(_planes(shape, 0), path, engine=sw.Engine(memory="1GB"))
    return path


def _time_rows(settings, engine):
    store = sw.open_tensor(front_store(settings, (500, 500, settings.scaled(500)), "front.zarr"))
    x = store.to_numpy()
    for error in (1e-2, 1e-4):
        ours = [
            min(timed(method, store, error=error, engine=engine)[0] for _ in range(2))
            for method in (sw.tucker, sw.tensor_train)
        ]
        with threadpool_limits(settings.threads):
            theirs = _hosvd(x, error)[0] if installed("pyttb") else None
        yield megabytes(x.nbytes), error, *ours, theirs, theirs and f"{theirs / ours[0]:.1f}×"


def _within_budget(name, path, memory):
    model = getattr(sw, name)(path, error=1e-3, engine=sw.Engine(memory=memory))
    return model.n_reads, f"{1 - model.fit:.3g}", f"{model.compression_ratio:,.0f}"


def _budget_rows(settings):
    shape = (1000, 1000, settings.scaled(2000))
    path, size = front_store(settings, shape, "large-front.zarr"), 8 * math.prod(shape)
    for name in ("tucker", "tensor_train"):
        seconds, peak, facts = in_new_process(_within_budget, name, path, size // 16)
        yield name, *map(megabytes, (size, size // 16, peak)), seconds, *facts
    shutil.rmtree(path)


def run(settings):
    engine = sw.Engine(threads=settings.threads, progress=False)
    each = ["true error over that", "reads", "ratio"]
    if settings.chosen(["sizes"]):
        header = ["Tensor", "Error", *each, "size over pyttb's", *each, "size over TT-SVD's"]
        print_table("Sizes: Tucker, and then the train", header, _size_rows(settings, engine))
    if settings.chosen(["time"]):
        header = ["Data", "Error", "`tucker`", "`tensor_train`", "pyttb `hosvd`", "Speed-up"]
        print_table("Seconds, from a store", header, _time_rows(settings, engine))
    if settings.chosen(["budget"]):
        header = [
            "Method",
            "Data",
            "Budget",
            "Process's peak",
            "Seconds",
            "Reads",
            "Error",
            "Ratio",
        ]
        print_table("A budget of a sixteenth of the data", header, _budget_rows(settings))
