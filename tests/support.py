"""Independent answers and small tensors that several test files use."""

import functools
import multiprocessing
import os
import socket
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

KILL = 9  # SIGKILL. Windows has no such name, and ends a process with this as its status.
KILLED = KILL if sys.platform == "win32" else -KILL
unix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such thing")


def full(weights, factors):
    """The tensor that a CP model stands for."""
    modes = string.ascii_lowercase[: len(factors)]
    return np.einsum(f"z,{','.join(m + 'z' for m in modes)}->{modes}", weights, *factors)


def einsum_mttkrp(x, factors, mode):
    modes = string.ascii_lowercase[: x.ndim]
    others = [m + "z" for n, m in enumerate(modes) if n != mode]
    matrices = [np.asarray(f, float) for n, f in enumerate(factors) if n != mode]
    return np.einsum(f"{modes},{','.join(others)}->{modes[mode]}z", x.astype(float), *matrices)


def einsum_compress(x, matrices):
    """``x`` times a (new length, length) matrix along each mode."""
    operands = [np.asarray(x, float), list(range(x.ndim))]
    for mode, matrix in enumerate(matrices):
        operands += [matrix, [x.ndim + mode, mode]]
    return np.einsum(*operands, list(range(x.ndim, 2 * x.ndim)), optimize=("greedy", 10**8))


def planted(shape, rank, noise=0.0, seed=0):
    """A tensor of that rank, plus noise of that relative size."""
    rng = np.random.default_rng(seed)
    x = full(np.ones(rank), [rng.standard_normal((n, rank)) for n in shape])
    return np.ascontiguousarray(x + noise * x.std() * rng.standard_normal(shape))


def with_zeros(shape, density=0.5, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    return np.where(rng.random(shape) < density, values, 0)


def assert_same_model(a, b, tolerance=1e-10):
    np.testing.assert_allclose(a.weights, b.weights, rtol=tolerance)
    for ours, theirs in zip(a.factors, b.factors, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def run_python(code, *arguments, **options):
    """Run ``code`` in a new interpreter."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@functools.cache
def start_method():
    """How to start a process. A fork of a server that has done the imports saves seconds."""
    if sys.platform != "linux":
        return "spawn"
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(["preloaded"])
    with mock.patch.dict(
        os.environ, PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), *sys.path])
    ):
        forkserver.ensure_running()
    return "forkserver"


def run_forked(code, *arguments):
    """As ``run_python``, for code to which it does not matter what is imported already."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "err")]
        arguments = ["-c", *map(str, arguments)]
        process = multiprocessing.get_context(start_method()).Process(
            target=_execute, args=(code, arguments, dict(os.environ), outputs)
        )
        process.start()
        process.join(120)
        if (status := process.exitcode) is None:
            process.kill()
            pytest.fail("The process did not end.")
        return subprocess.CompletedProcess(code, status, *(path.read_text() for path in outputs))


def _execute(code, arguments, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = arguments
    os.environ.clear()
    os.environ.update(environment)
    exec(code, {"__name__": "__main__"})


_WARM = "warmed up"


def added_memory(warm_up, work, *arguments):
    """The bytes by which the code ``work`` raises a new process's peak over its size before."""
    if sys.platform != "linux":
        pytest.skip("only on Linux can a process reset its peak")
    code = (
        "import re, sys, numpy as np, slabwise as sw\n"
        "def size(name):\n"
        "    text = open('/proc/self/status').read()\n"
        "    return 1024 * int(re.search(name + r':\\s*(\\d+)', text)[1])\n"
        f"{warm_up}\n"
        "from slabwise.kernels.jit import _announce; _announce.cache_clear()\n"
        f"print({_WARM!r}, file=sys.stderr, flush=True)\n"
        "open('/proc/self/clear_refs', 'w').write('5')\n"
        "before = size('VmRSS')\n"
        f"{work}\n"
        "print(size('VmHWM') - before)"
    )
    result = run_forked(code, *arguments)
    if "Compiling kernels" in result.stderr.partition(_WARM)[2]:  # the budget is not the compiler's
        result = run_forked(code, *arguments)
    assert result.returncode == 0, result.stderr
    return int(result.stdout.split()[-1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port):
    for _ in range(1200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", int(port))) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


def with_noise(x, noise, seed=1):
    errors = np.random.default_rng(seed).standard_normal(x.shape)
    return np.ascontiguousarray(x + noise * np.linalg.norm(x) / np.linalg.norm(errors) * errors)


def true_fit(x, model):
    return 1 - np.linalg.norm(x - full(*model)) / np.linalg.norm(x)


def sparse_planted(shape, rank, nonzeros, seed=0):
    """A sparse.COO whose factors have that many non-zeros in each column, and those factors."""
    import sparse

    rng, factors = np.random.default_rng(seed), [np.zeros((n, rank)) for n in shape]
    coords, values = [], []
    for r in range(rank):
        supports = [rng.choice(n, nonzeros, replace=False) for n in shape]
        for factor, support in zip(factors, supports, strict=True):
            factor[support, r] = rng.standard_normal(nonzeros)
        coords.append(np.reshape(np.meshgrid(*supports), (len(shape), -1)))
        values.append(np.prod([f[i, r] for f, i in zip(factors, coords[-1], strict=True)], axis=0))
    return sparse.COO(np.hstack(coords), np.hstack(values), shape), factors


def worst_match(model, truth):
    """The least product of |cosine| that a true component has with its nearest in the model."""
    pairs = zip(model[1], truth[1], strict=True)
    return np.prod([abs(a.T @ b) / np.linalg.norm(b, axis=0) for a, b in pairs], 0).max(0).min()


def unlisted(x):
    """The cells that are not NaN, as a sparse tensor."""
    import sparse

    return sparse.COO(np.nonzero(~np.isnan(x)), x[~np.isnan(x)], shape=x.shape)


def read_matrix(real_data, name):
    """The array in one of the N-way toolbox's MATLAB files."""
    from scipy.io import loadmat

    content = loadmat(real_data / "tensors" / f"{name}.mat")
    return content["X"] if "X" in content else content["EEM"]["data"][0, 0]


def play_counts(shape=(40, 30), density=0.2, seed=0):
    """Ratings of 1 to 5, with one or more in each row and each column."""
    rng = np.random.default_rng(seed)
    rated = rng.random(shape) < density
    cycle = np.arange(max(shape))
    rated[cycle % shape[0], cycle % shape[1]] = True
    return rated * rng.integers(1, 6, shape)


def patients(n_rows=300, seed=0):
    """A table with columns of unlike scales, one of text, and two targets: days and cured."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    age, ward = rng.integers(20, 90, n_rows), rng.choice(["north", "east", "west"], n_rows)
    dose = (0.002 * age + 0.1 * rng.random(n_rows)).round(4)
    effect = 1 - 0.06 * age + 14 * dose + 0.8 * (ward == "west")
    days, cured = 9 - 2 * effect + rng.standard_normal(n_rows), effect > rng.logistic(size=n_rows)
    return pd.DataFrame({"age": age, "ward": ward, "dose": dose, "days": days, "cured": cured})
