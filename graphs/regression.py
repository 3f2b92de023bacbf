"""Fit a logistic regression to a CSV file on a cluster, and draw the graph of a pass.

python graphs/regression.py tcp://127.0.0.1:8786 /shared/folder
"""

import argparse

import numpy as np
import pandas as pd

import slabwise as sw
from slabwise.methods.regress.solving import plan_pass  # not public: only for the picture

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("scheduler", help="the scheduler's address")
parser.add_argument("folder", help="a folder that every worker can see")
parser.add_argument("--rows", type=int, default=1_000_000)
options = parser.parse_args()

# The log odds that a loan is repaid are 1 + 0.00004 × income - 0.0002 × amount.
rng, path = np.random.default_rng(0), f"{options.folder}/loans.csv"
income, amount = rng.integers([[10_000], [1000]], [[90_000], [30_000]], (2, options.rows))
repaid = rng.logistic(size=options.rows) < 1 + 4e-5 * income - 2e-4 * amount
pd.DataFrame({"income": income, "amount": amount, "repaid": 1 * repaid}).to_csv(path, index=False)

# Eight chunks, to show the tree. Left alone, the planner makes about one for each thread.
rows = -(-options.rows // 8)
engine = sw.Engine(options.scheduler, memory="500MB", scratch=options.folder, slices_per_task=rows)
plan = plan_pass(path, "repaid", logistic=True, engine=engine)
plan.visualize(f"{options.folder}/regression.png", overwrite=True)

model = sw.logistic_regression(path, "repaid", engine=engine)
model.save(f"{options.folder}/regression.zarr", overwrite=True)
print(model.summary())
