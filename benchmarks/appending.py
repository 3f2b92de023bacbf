"""The cost of an append as a store grows, and of a sweep after a year of appends."""

import logging
import os
import shutil
import time
import uuid

import numpy as np
import pandas as pd

import slabwise as sw
from benchmarks.harness import megabytes, print_table, timed

MODES = ["user", "item", "day"]
KINDS = ["sparse", "late", "dense"]


def days_of(kind, first, count, settings):
    """Frames of 200 × 250 cells, or 30,000 events a day. If "late", 1% are up to 3 days late."""
    rng = np.random.default_rng(first)
    if kind == "dense":
        return rng.random((settings.scaled(200), 250, count))
    day = np.repeat(np.arange(first, first + count), settings.scaled(30_000))
    if kind == "late":
        day = np.maximum(day - rng.integers(1, 4, len(day)) * (rng.random(len(day)) < 0.01), 0)
    user, item = rng.integers(0, 50_000, len(day)), rng.integers(0, 5_000, len(day))
    return pd.DataFrame({"user": user, "item": item, "day": day, "n": rng.random(len(day))})


def first_days(kind, n_days, settings):
    """A store written at once. It is kept for the next run."""
    if not (path := settings.folder / f"days-{kind}-{n_days}").exists():
        data = days_of(kind, 0, n_days, settings)
        if kind == "dense":
            sw.save_tensor(data, path, slab_mode=2)
        else:
            sw.ingest(data, path, modes=MODES, value="n", slab_mode="day")
    return path


def _costs(folder, settings):
    for kind in settings.chosen(KINDS):
        stores = {n: folder / str(n) for n in (4, 400)}
        for n, store in stores.items():
            shutil.copytree(first_days(kind, n, settings), store, copy_function=os.link)
        seconds = np.array(
            [
                [
                    timed(sw.append, store, days_of(kind, n + day, 1, settings))[0]
                    for n, store in stores.items()
                ]
                for day in range(9)
            ]
        )
        small, large = np.median(seconds[1:], axis=0)
        yield kind, small, large, f"{large / small:.2f}×"
        for store in stores.values():
            shutil.rmtree(store)


def after_a_year(kind, settings):
    """A store of 365 appends, and one written at once. They are kept for the next run."""
    grown, whole = (settings.folder / f"year-{kind}-{how}" for how in ("grown", "whole"))
    if not whole.exists():
        shutil.rmtree(grown, ignore_errors=True)
        shutil.copytree(first_days(kind, 1, settings), grown)
        for day in range(1, 366):
            sw.append(grown, days_of(kind, day, 1, settings))
        sw.save_tensor(grown, whole, slab_mode=2)
    return grown, whole


def _sweep(path, engine):
    ends = []
    options = {"init": "random", "n_iter_max": 8, "tol": 0, "engine": engine}
    sw.cp(path, 16, callback=lambda _: ends.append(time.perf_counter()), **options)
    return np.median(np.diff(ends))


def _sweeps(settings):
    for kind in settings.chosen(KINDS):
        stores = after_a_year(kind, settings)
        size = sum(file.stat().st_size for file in stores[1].rglob("*"))
        for memory in (None, max(size // 2, 60_000_000)):
            engine = sw.Engine(threads=settings.threads, memory=memory, progress=False)
            grown, whole = np.min([[_sweep(s, engine) for s in stores] for _ in range(2)], axis=0)
            budget = "default" if memory is None else megabytes(memory)
            yield kind, megabytes(size), budget, grown, whole, f"{grown / whole:.2f}×"


def run(settings):
    logging.getLogger("slabwise").setLevel(logging.ERROR)
    (folder := settings.folder / f"appending-{uuid.uuid4().hex[:8]}").mkdir()
    print_table(
        "Seconds to append a day",
        ["Data", "To 4 days", "To 400 days", "Ratio"],
        _costs(folder, settings),
    )
    print_table(
        "Seconds a sweep at rank 16, after 365 appends",
        ["Data", "Size", "Budget", "Appended", "Written at once", "Ratio"],
        _sweeps(settings),
    )
