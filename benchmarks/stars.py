"""`explicit_als` on real ratings, against biases alone and a tuned matrix factorisation."""

import itertools
import os
from pathlib import Path

import numba
import numpy as np
import pandas as pd

import slabwise as sw
from benchmarks.harness import print_table, timed
from tests.ratings import split_filmtrust, split_movielens

_PENALTIES, _EPOCHS, _RATE = (0.02, 0.05, 0.1, 0.15), 100, 0.007


@numba.njit(fastmath=True)
def _epoch(users, items, targets, x, y, penalty):
    """Stochastic gradient descent, as in Koren, Bell and Volinsky (2009). Column 0 is the bias."""
    for user, item, target in zip(users, items, targets):  # noqa: B905 (Numba has no strict)
        p, q = x[user], y[item]
        error = target - p[0] - q[0]
        for j in range(1, len(p)):
            error -= p[j] * q[j]
        p[0] += _RATE * (error - penalty * p[0])
        q[0] += _RATE * (error - penalty * q[0])
        for j in range(1, len(p)):
            steps = error * q[j] - penalty * p[j], error * p[j] - penalty * q[j]
            p[j], q[j] = p[j] + _RATE * steps[0], q[j] + _RATE * steps[1]


def _tuned_rmse(train, test, rank):
    """The least over the penalties and the epochs. They are chosen on the test, in its favour."""
    rng, both = np.random.default_rng(0), pd.concat([train.sample(frac=1, random_state=0), test])
    users, items = (pd.factorize(both.iloc[:, mode])[0] for mode in (0, 1))
    stars, n, errors = both.iloc[:, 2].to_numpy(), len(train), []
    mean = stars[:n].mean()
    for penalty in _PENALTIES:
        x, y = (0.02 * rng.standard_normal((ids.max() + 1, rank + 1)) for ids in (users, items))
        for epoch in range(1, _EPOCHS + 1):
            _epoch(users[:n], items[:n], stars[:n] - mean, x, y, penalty)
            if not epoch % 5:
                p, q = x[users[n:]], y[items[n:]]
                scores = mean + p[:, 0] + q[:, 0] + (p[:, 1:] * q[:, 1:]).sum(axis=1)
                errors.append(scores.clip(stars.min(), stars.max()) - stars[n:])
    return np.sqrt(np.square(errors).mean(axis=1).min())


def _rows(folder, engine):
    for name, split in (("MovieLens", split_movielens), ("FilmTrust", split_filmtrust)):
        table, is_test = split(folder)
        train, test = table[~is_test], table[is_test]
        for column in table.columns[:2]:
            test = test[test[column].isin(train[column])]
        biases = sw.explicit_als(train, l2=1e9, engine=engine)
        seconds, model = timed(sw.explicit_als, train, engine=engine)
        errors = itertools.chain(
            (each.evaluate(test)["rmse"] for each in (model, biases)),
            [_tuned_rmse(train, test, model.rank)],
            [np.sqrt(np.mean((test.iloc[:, 2] - model.global_mean) ** 2))],
        )
        yield name, seconds, *(f"{error:.4f}" for error in errors)


def run(settings):
    folder = Path(os.environ.get("SLABWISE_TEST_DATA", "")) / "ratings"
    if not folder.exists():
        print("\nThe ratings are absent: SLABWISE_TEST_DATA holds no folder ratings.")
        return
    header = ["Data", "Seconds", "Slabwise", "Biases alone", "Tuned SGD", "The mean"]
    engine = sw.Engine(threads=settings.threads, progress=False)
    print_table("Test RMSE, with the defaults", header, _rows(folder, engine))
