"""The real ratings, each with a mask of its test rows."""

import numpy as np
import pandas as pd


def split_movielens(folder):
    d = pd.read_csv(folder / "ml-latest-small/ratings.csv")
    d = d.sort_values(["userId", "timestamp", "movieId"])
    g = d.groupby("userId")
    return d, g.cumcount(ascending=False) < g.movieId.transform("size") // 5


def split_filmtrust(folder):
    d = pd.read_csv(folder / "filmtrust/ratings.txt", sep=" ", names=["user", "item", "stars"])
    d = d.drop_duplicates(["user", "item"], keep="last")
    return d, np.random.RandomState(0).rand(len(d)) < 0.2
