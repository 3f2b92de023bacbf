"""A peer's seconds to reach a fit, over as many starts as it takes.

A peer is stopped the moment that it gets there, which no user could do. Its fit is checked off the
clock where it does not report a true one.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import subprocess
import sys
import time

import numpy as np
from scipy.linalg import khatri_rao

from benchmarks.harness import installed
from benchmarks.peers import find_splatt, genten_environment

_STALLED = 1e-7  # a sweep's gain in fit, at which a start is given up
_LARGE_CELLS = 10**7
_CHUNK = 5  # sweeps, for a peer that has no callback


def true_fit(x, weights, factors):
    rows = functools.reduce(khatri_rao, factors[1:])
    errors = squares = 0
    for cells, row in zip(x, factors[0] * weights, strict=True):
        errors += np.nansum(np.square(cells.ravel() - rows @ row))
        squares += np.nansum(np.square(cells))
    return 1 - np.sqrt(errors / squares)


class Race:
    """``seconds`` is set once the ``target`` is reached, within ``limit`` seconds."""

    def __init__(self, target, limit):
        self.target, self.limit, self.seconds = target, limit, None
        self._start, self._fits = time.perf_counter(), []

    @property
    def is_over(self):
        return self.seconds is not None or time.perf_counter() - self._start > self.limit

    def starts(self):
        self._start = time.perf_counter()
        for seed in itertools.takewhile(lambda _: not self.is_over, itertools.count()):
            self._fits = [-np.inf] * 2
            yield seed

    def ends_start(self, find_fit, sweeps=1):
        """It compares with the fit before the last, as a failed line search repeats that one."""
        now, before = time.perf_counter(), self._fits.pop(0)
        self._fits.append(fit := find_fit())
        if fit >= self.target:
            self.seconds = now - self._start
        self._start += time.perf_counter() - now
        return bool(self.is_over or not abs(fit - before) >= 2 * sweeps * _STALLED)


def tensorly_seconds(x, rank, non_negative, race):
    """With its line search, from singular vectors and then from random starts."""
    from tensorly.decomposition import non_negative_parafac_hals, parafac

    mask = ~np.isnan(x) if np.isnan(x).any() else None
    if non_negative and mask is not None:
        from tensorly.decomposition import non_negative_parafac

        step = functools.partial(non_negative_parafac, np.nan_to_num(x), mask=mask)
    else:
        step = functools.partial(non_negative_parafac_hals, x)
    cells = x if mask is None else np.nan_to_num(x)

    def callback(model, error):
        return race.ends_start(lambda: 1 - error if mask is None else true_fit(x, *model))

    for seed in race.starts():
        options = {"init": "random" if seed else "svd", "svd": "randomized_svd", "tol": 1e-16}
        options["random_state"] = seed
        with contextlib.suppress(np.linalg.LinAlgError):
            while non_negative:
                options["init"] = model = step(rank, _CHUNK, **options)
                if race.ends_start(functools.partial(true_fit, x, *model), _CHUNK):
                    break
            else:
                parafac(
                    cells, rank, 10**6, mask=mask, linesearch=True, callback=callback, **options
                )
    return race.seconds


def pyttb_seconds(x, rank, race):
    import pyttb

    tensor = pyttb.tensor(np.asfortranarray(x), copy=False)
    for seed in race.starts():
        rng = np.random.default_rng(seed)
        model = pyttb.ktensor([rng.random((length, rank)) for length in x.shape])
        with contextlib.suppress(np.linalg.LinAlgError), contextlib.redirect_stdout(io.StringIO()):
            while True:
                model, _, info = pyttb.cp_als(tensor, rank, 0, _CHUNK, init=model, printitn=0)
                if race.ends_start(functools.partial(info.get, "fit"), _CHUNK):
                    break
    return race.seconds


def genten_seconds(path, rank, race, threads):
    """``path`` is a .npy file."""
    command = [sys.executable, "-m", "benchmarks.racing", path, rank, race.target, race.limit]
    output = subprocess.check_output(list(map(str, command)), env=genten_environment(threads))
    found = re.search(rb"RESULT (\S+)", output)
    return found and float(found[1])


def _genten(path, rank, target, limit):
    """It is a program of its own, as GenTen reads its threads at import."""
    import pygenten

    cells, spent = np.asfortranarray(np.load(path)), 0.0
    x = pygenten.Tensor(cells, copy=False)
    options = {"rank": int(rank), "maxiters": 10**5, "tol": _STALLED, "printitn": 0}
    seeds = itertools.count(1)
    while spent < float(limit):
        options |= {"seed": next(seeds), "maxsecs": float(limit) - spent}
        *_, history = pygenten.cp_als(x, mttkrp_method=pygenten.MttkrpPhan, **options)
        entries = [history.getEntry(n) for n in range(history.size())]
        if times := [entry.cum_time for entry in entries if entry.fit >= float(target)]:
            print("RESULT", spent + times[0], flush=True)
            break
        spent += max(entry.cum_time for entry in entries)
    os._exit(0)  # GenTen aborts if its objects outlive its own finalisation


def peers_seconds(x, rank, non_negative, target, limit, threads, scratch):
    """By peer, for those that are installed and take such data. None: not within ``limit``.

    On large data, a peer is also stopped once it is slower than an earlier one.
    """
    found, is_plain = {}, not (non_negative or np.isnan(x).any())

    def race():
        earlier = filter(None, found.values()) if x.size > _LARGE_CELLS else ()
        return Race(target, min([limit, *earlier]))

    if installed("pygenten") and is_plain:
        np.save(scratch, x)
        found["GenTen"] = genten_seconds(scratch, rank, race(), threads)
    if installed("pyttb") and is_plain:
        found["pyttb"] = pyttb_seconds(x, rank, race())
    if installed("tensorly"):
        found["TensorLy"] = tensorly_seconds(x, rank, non_negative, race())
    return found


def splatt_ending(path, rank, threads, setting):
    """The fit at which SPLATT stops by default, and the seconds of its sweeps."""
    options = f"-r {rank} -t {threads} --seed=1 --nowrite {setting}".split()
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([find_splatt(), "cpd", path, *options], env=env, text=True)
    sweeps = re.findall(r"its = +\d+ \(([\d.]+)s\) +fit = ([\d.]+)", output)
    return float(sweeps[-1][1]), sum(float(seconds) for seconds, _ in sweeps)


if __name__ == "__main__":
    _genten(*sys.argv[1:])
