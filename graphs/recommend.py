"""Fit a recommender to a log of plays on a cluster, and draw the graph of a half-step.

python graphs/recommend.py tcp://127.0.0.1:8786 /shared/folder
"""

import argparse

import numpy as np
import pandas as pd

import slabwise as sw
from slabwise.methods.recommend.fit import plan_half_step  # not public: only for the picture

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("scheduler", help="the scheduler's address")
parser.add_argument("folder", help="a folder that every worker can see")
parser.add_argument("--plays", type=int, default=1_000_000)
options = parser.parse_args()

# Five tastes. A user plays the songs of one, and some of those far more often than others.
rng = np.random.default_rng(0)
user = rng.integers(options.plays // 25, size=options.plays)
plays = pd.DataFrame({"user": user, "song": 5 * rng.geometric(0.03, len(user)) + user % 5})
held_out = rng.random(len(plays)) < 0.1

engine = sw.Engine(options.scheduler, memory="1GB", scratch=options.folder)
plan = plan_half_step(plays[~held_out], rank=8, engine=engine)
plan.visualize(f"{options.folder}/recommend.png", overwrite=True)

model = sw.implicit_als(plays[~held_out], rank=8, n_iter_max=5, engine=engine)
model.save(f"{options.folder}/recommender.zarr", overwrite=True)
print(model, model.evaluate(plays[held_out]), model.recommend(0, 5), sep="\n")
