"""The peers, each with its best settings and the same threads as Slabwise."""

import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.harness import sweep_time

SPLATT_SETTINGS = ["--csf=one", "--csf=two", "--csf=all", "--csf=two --tile", "--csf=all --tile"]
GENTEN_METHODS = {"dense": ["Phan"], "sparse": ["Default", "Perm"]}  # the others are slower


def _start(shape, rank):
    rng = np.random.default_rng(0)
    return [rng.random((length, rank)) for length in shape]


def tensorly_sweep(path, rank, threads):
    """Seconds a sweep, with the default algebra back end: ``einsum`` takes many times as long."""
    import tensorly
    from tensorly.decomposition import parafac

    x = np.load(path)
    start = tensorly.cp_tensor.CPTensor((np.ones(rank), _start(x.shape, rank)))
    with threadpool_limits(threads):
        return sweep_time(
            lambda n: parafac(x, rank, n, init=start.cp_copy(), tol=0), long=4, repeats=1
        )


def pyttb_sweep(path, rank, threads):
    import pyttb

    x = pyttb.tensor(np.asfortranarray(np.load(path)), copy=False)
    start = pyttb.ktensor(_start(x.shape, rank))
    with threadpool_limits(threads):
        return sweep_time(
            lambda n: pyttb.cp_als(x, rank, stoptol=0, maxiters=n, init=start, printitn=0),
            long=4,
            repeats=1,
        )


def genten_environment(threads):
    env = {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
    # Its OpenBLAS is older than NumPy's, and takes a new CPU for one without vector units.
    if cores := [i["architecture"] for i in threadpool_info() if "architecture" in i]:
        env["OPENBLAS_CORETYPE"] = cores[0]
    return os.environ | env


def genten_sweep(store, kind, rank, threads):
    """Seconds a sweep, peak resident bytes and the setting, for GenTen's quickest MTTKRP."""
    command = [sys.executable, "-m", "benchmarks.genten", store, str(rank), *GENTEN_METHODS[kind]]
    output = subprocess.check_output(command, env=genten_environment(threads), text=True)
    found = re.findall(r"RESULT (\S+) (\d+) (\w+)", output)
    return min((float(seconds), int(peak), method) for seconds, peak, method in found)


def find_splatt():
    return shutil.which(os.environ.get("SPLATT", "splatt"))


def run_splatt(path, rank, threads, n_sweeps, setting):
    """Seconds in all, peak resident bytes, and the seconds that SPLATT reports for each sweep."""
    options = f"-r {rank} -t {threads} -i {n_sweeps} --tol=0 --seed=1 --nowrite {setting}"
    start = time.perf_counter()
    process = subprocess.Popen(
        [find_splatt(), "cpd", path, *options.split()],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its OpenMP threads do the work
        stdout=subprocess.PIPE,
        text=True,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    sweeps = [float(text) for text in re.findall(r"its = +\d+ \(([\d.]+)s\)", output)]
    if status or len(sweeps) != n_sweeps:
        raise RuntimeError(f"SPLATT failed:\n{output}")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss, sweeps


def splatt_sweep(path, rank, threads):
    """Seconds a sweep, peak resident bytes and the setting, for SPLATT's quickest setting."""
    results = []
    for setting in SPLATT_SETTINGS:
        _, peak, sweeps = run_splatt(path, rank, threads, 4, setting)
        results.append((float(np.median(sweeps[1:])), peak, setting))
    return min(results)
