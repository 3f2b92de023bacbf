import os
import threading

import numpy as np
import pandas as pd
import scipy.sparse
from support import KILL, play_counts

import slabwise as sw
from slabwise.methods.recommend import training

R = play_counts((120, 90), density=0.01)
OPTIONS = {"rank": 8, "n_iter_max": 3, "dtype": "float64"}


def assert_as_on_threads(model, ratings):
    expected = sw.implicit_als(ratings, **OPTIONS)
    np.testing.assert_allclose(model.user_factors, expected.user_factors, atol=1e-10)
    np.testing.assert_allclose(model.item_factors, expected.item_factors, atol=1e-10)
    np.testing.assert_allclose(model.history, expected.history, rtol=1e-10)


def test_out_blocks_carry_only_the_rows_that_are_needed(client, monkeypatch, tmp_path):
    """Each solve writes down how many rows it was sent. One block of users has no ratings."""
    ratings, solve = R * (np.arange(120) < 90)[:, None], training._solve_rows

    def counted(slabs, block, pieces, *arguments):
        with open(tmp_path / "sent", "a") as file:
            file.write(f"{sum(len(piece.rows) for piece in pieces)}\n")
        return training._solve_rows(slabs, block, pieces, *arguments)

    monkeypatch.setattr(training, "_solve_rows", counted)
    model = sw.implicit_als(ratings, engine=sw.Engine(client, slices_per_task=30), **OPTIONS)
    monkeypatch.setattr(training, "_solve_rows", solve)
    assert_as_on_threads(model, ratings)
    needed = sum(r.reshape(-1, 30, r.shape[1]).any(axis=1).sum() for r in (ratings, ratings.T))
    broadcast = 4 * 90 + 3 * 120
    assert pd.read_csv(tmp_path / "sent", header=None)[0].sum() == 3 * needed < 3 * broadcast / 2


def test_stars_are_fitted_and_all_lists_made_as_on_threads(client):
    ratings, options = play_counts((120, 90)), {"rank": 5, "n_iter_max": 1, "dtype": "float64"}
    there, here = (
        sw.explicit_als(ratings, l2=0.05, **options, engine=engine).recommend_all(3, engine=engine)
        for engine in (sw.Engine(client), None)
    )
    pd.testing.assert_frame_equal(there, here)


def test_a_killed_worker_does_not_change_the_result(expendable, monkeypatch):
    expendable.wait_for_workers(2, timeout=60)
    victim, iterate, calls = min(expendable.run(os.getpid).values()), training._iterate, []

    def with_a_kill(*arguments):
        calls.append(None)
        if len(calls) == 2:
            threading.Timer(0.02, os.kill, (victim, KILL)).start()
        return iterate(*arguments)

    monkeypatch.setattr(training, "_iterate", with_a_kill)
    model = sw.implicit_als(scipy.sparse.csr_array(R), engine=sw.Engine(expendable), **OPTIONS)
    assert victim not in expendable.run(os.getpid).values()
    assert_as_on_threads(model, R)
