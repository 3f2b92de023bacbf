"""A model under a loss that lags, set against data: its slices' deviances, and their best rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slabwise.engine.passes import Memory
from slabwise.engine.session import Session
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.diagnostics.against import Kruskal, as_visited, options_of
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.losses.cells import BY_SLICE, SCRATCH_BYTES, TALLY
from slabwise.methods.cp.losses.counts import Counts
from slabwise.methods.cp.losses.majorised import Majorised
from slabwise.methods.cp.options import has_gaps, has_zeros
from slabwise.methods.surveying import survey_of
from slabwise.store.sources import Source

_SETTLED = 1e-8  # of a row's largest entry


def slice_deviances(
    model: Fitted, network: Kruskal, source: Source, mode: int, session: Session
) -> np.ndarray:
    """Of ``network``, under the model's loss. It takes a read."""
    source, loss = as_visited(model, source), options_of(model).loss(False)
    assert isinstance(loss, Majorised)
    zeros = has_zeros(source, model.missing)
    length, held = source.shape[mode], 8 * sum(array.size for array in network.arrays)
    memory = Memory(3 * held * session.on_cluster + 32 * length, 8 * length, SCRATCH_BYTES)
    a_pass = replace(BY_SLICE, memory=lambda _: memory)
    term, axis = functools.partial(_term, loss, zeros), source.modes.index(mode)
    with session.open(session.plan(source, [a_pass], "Finding the deviances")) as run:
        sums = run.reduce(a_pass, network.by_axis(source), term, axis, length)
        if np.isnan(sums).any():
            loss.check(run)
    if zeros:
        totals = [factor.sum(axis=0) for n, factor in enumerate(network.factors) if n != mode]
        sums += 2 * network.factors[mode] @ (network.weights * np.prod(totals, axis=0))
    return np.maximum(sums, 0)


def null_deviance(model: Fitted, source: Source, session: Session) -> float:
    """What a fit is measured against. Any model fits data of zeros alone, so there it is inf."""
    found = survey_of(source := as_visited(model, source), session)
    if not found.norm:
        return math.inf
    loss = options_of(model).loss(has_gaps(source, model.missing, found), found.norm)
    assert isinstance(loss, Majorised)
    with session.open(session.plan(source, [TALLY], "Finding the best constant")) as run:
        return loss.against(run).null


def _term(loss: Majorised, zeros: bool, x: np.ndarray, m: np.ndarray) -> np.ndarray:
    """Where there are zeros, what a cell adds to the deviance that a zero would have."""
    terms = loss.deviances(x, m) - 2 * zeros * m
    return np.where(loss.refuses(x), np.nan, terms) if isinstance(loss, Counts) else terms


def settled_rows(
    step: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    constraint: Constraint,
    n_steps: int = 400,
) -> np.ndarray:
    """Repeat an update that takes a read, until it changes nothing.

    Each row has a momentum of its own, which ends when the update pulls against it.
    """
    leap, streaks = rows, np.zeros((len(rows), 1))
    for _ in range(n_steps):
        previous, rows = rows, step(leap)
        if (np.abs(rows - leap).max(axis=1) <= _SETTLED * np.abs(rows).max(axis=1)).all():
            break
        streaks = (streaks + 1) * (np.vecdot(rows - leap, rows - previous) > 0)[:, None]
        shares = np.maximum(streaks - 1, 0) / (streaks + 2)
        leap = constraint.beyond(rows, previous, shares, np.empty(rows.shape))
    return rows
