"""Seconds from the shell's prompt to the answer, on a small job."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import best_time, print_table, timed
from benchmarks.workloads import planted_factors, planted_slices


def command(*arguments, **environment):
    line = [sys.executable, "-m", "slabwise", *map(str, arguments)]
    subprocess.run(line, check=True, capture_output=True, env=os.environ | environment)


def small_tensor(folder):
    """The amino-acid tensor if SLABWISE_TEST_DATA has it, or else a planted one of its shape."""
    real = Path(os.environ.get("SLABWISE_TEST_DATA", "absent"), "tensors", "aminoacids.mat")
    if real.exists():
        return real
    slices = planted_slices(planted_factors((5, 201, 61), 3))
    np.save(folder / "planted.npy", np.stack(list(slices), axis=-1))
    return folder / "planted.npy"


def _rows(folder):
    file, store = small_tensor(folder), folder / "small.zarr"
    command("ingest", file, store)
    yield "`slabwise --help`", best_time(lambda: command("--help"))
    yield f"`slabwise cp {file.name} --rank 3`", best_time(lambda: command("cp", file, "--rank", 3))
    yield "the same from a store", best_time(lambda: command("cp", store, "--rank", 3))
    fresh = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    yield "the same with no kernel cached", timed(command, "cp", store, "--rank", 3, **fresh)[0]


def run(settings):
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        print_table("Small jobs", ["Command", "Seconds"], _rows(Path(folder)))
