"""Ingest a log of events as a sparse tensor of counts, and fit it on a cluster.

python graphs/cp_sparse.py tcp://127.0.0.1:8786 /shared/folder
"""

import argparse

import numpy as np
import pandas as pd

import slabwise as sw

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("scheduler", help="the scheduler's address")
parser.add_argument("folder", help="a folder that every worker can see")
parser.add_argument("--events", type=int, default=1_000_000)
options = parser.parse_args()

# Three groups of users, each with pages and hours of its own.
rng = np.random.default_rng(0)
group = rng.integers(3, size=options.events)
sizes = {"user": 50, "page": 20, "hour": 8}
log = pd.DataFrame(
    {name: n * group + rng.integers(n, size=len(group)) for name, n in sizes.items()}
)
tensor = sw.ingest(log, f"{options.folder}/sparse.zarr", modes=list(sizes), overwrite=True)

engine = sw.Engine(options.scheduler, memory="1GB")
plan = sw.plan_cp(tensor, 3, engine=engine)
plan.visualize(f"{options.folder}/cp_sparse.png", overwrite=True)
print(plan)

model = sw.cp(tensor, 3, tol=1e-6, engine=engine)
model.save(f"{options.folder}/sparse-model.zarr", overwrite=True)
print(model)
