"""What the fork server imports once, so that no process that a test starts has to."""

import gc
import importlib
import os

from numba.core.registry import cpu_target

import slabwise

for module in ("dask.array", "pandas", "scipy.linalg", "sparse", "zarr", "pytest", "distributed"):
    importlib.import_module(module)
for name in slabwise.__all__:
    getattr(slabwise, name)
cpu_target.target_context.refresh()  # as the first kernel to be loaded would
os.fsync = os.fstat  # as in the tests' own process
gc.freeze()
