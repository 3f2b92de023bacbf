"""Fit GenTen's Poisson model, and print its seconds. GenTen reads its threads at import.

python -m benchmarks.genten_counts STORE RANK METHOD OUT
"""

import os
import sys

import numpy as np

import slabwise as sw
from benchmarks.harness import timed


def main(store, rank, method, out):
    import pygenten

    tensor = sw.open_tensor(store)
    if method == "gcp_opt":  # which takes dense tensors only
        x = pygenten.Tensor(np.asfortranarray(tensor.to_numpy(), float))
    else:
        entries = tensor.to_sparse()
        coords = np.ascontiguousarray(entries.coords.T, np.uint64)
        x = pygenten.Sptensor(tensor.shape, coords, entries.data.astype(float))
    options = {"rank": int(rank), "loss_function_type": "poisson"}
    seconds, (model, *_) = timed(getattr(pygenten, method), x, printitn=0, **options)
    factors = (np.array(model[mode]) for mode in range(len(tensor.shape)))
    np.savez(out, np.array(model.weights), *factors)
    print("RESULT", seconds, flush=True)
    os._exit(0)  # GenTen aborts if its objects outlive its own finalisation


if __name__ == "__main__":
    main(*sys.argv[1:])
