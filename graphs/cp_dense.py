"""Write a planted dense tensor, and fit it on a cluster.

python graphs/cp_dense.py tcp://127.0.0.1:8786 /shared/folder
"""

import argparse

import numpy as np

import slabwise as sw

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("scheduler", help="the scheduler's address")
parser.add_argument("folder", help="a folder that every worker can see")
parser.add_argument("--slices", type=int, default=400)
options = parser.parse_args()

rng = np.random.default_rng(0)
a, b, c = (rng.standard_normal((length, 4)) for length in (200, 200, options.slices))
slices = ((a * row) @ b.T + 0.1 * rng.standard_normal((200, 200)) for row in c)
tensor = sw.save_tensor(slices, f"{options.folder}/dense.zarr", overwrite=True)

engine = sw.Engine(options.scheduler, memory="1GB")
plan = sw.plan_cp(tensor, 4, engine=engine)
plan.visualize(f"{options.folder}/cp_dense.png", overwrite=True)
print(plan)

model = sw.cp(tensor, 4, tol=1e-6, engine=engine)
model.save(f"{options.folder}/dense-model.zarr", overwrite=True)
print(model)
