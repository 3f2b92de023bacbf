"""Print GenTen's seconds a sweep. It is a program, as GenTen reads its threads at import.

python -m benchmarks.genten STORE RANK METHOD...
"""

import os
import sys

import numpy as np

import slabwise as sw
from benchmarks.harness import peak_resident


def main(store, rank, *methods):
    import pygenten

    tensor = sw.open_tensor(store)
    if tensor.is_sparse:
        entries = tensor.to_sparse()
        coords = np.ascontiguousarray(entries.coords.T, np.uint64)
        x = pygenten.Sptensor(tensor.shape, coords, entries.data)
    else:
        cells = np.asfortranarray(tensor[...])
        x = pygenten.Tensor(cells, copy=False)
    for method in methods:
        options = {"rank": int(rank), "maxiters": 3, "tol": 0, "printitn": 0}
        options["mttkrp_method"] = getattr(pygenten, f"Mttkrp{method}")
        *_, history = pygenten.cp_als(x, **options)
        times = [history.getEntry(n).cum_time for n in range(history.size())]
        print("RESULT", np.median(np.diff(times)[-2:]), peak_resident(), method, flush=True)
    os._exit(0)  # GenTen aborts if its objects outlive its own finalisation


if __name__ == "__main__":
    main(*sys.argv[1:])
