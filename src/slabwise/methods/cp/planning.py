"""The plan of a fit: the route of its start, the starts that go side by side, and their memory."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.kernels.rows import padded_width
from slabwise.methods.cp.loop import Problem, sweep, turns
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.plan import Plan, make_plan
from slabwise.store.sources import Source

_MOST_COLUMNS = 512  # side by side: the solves grow with the square of this
_ITERATE_BYTES = 2000  # of one start's objects, beside its arrays


class Planned(NamedTuple):
    """The layout of the ``sweeps``, the ``start`` that was taken, and the layout of its own run.

    ``problem`` gives the loop's problem from that for whole factors, and ``graph`` draws a sweep.
    """

    sweeps: Layout
    start: Start
    own: Layout | None = None
    problem: Callable[[Problem], Problem] = lambda problem: problem
    graph: Callable[..., Any] = sweep


def plan_runs(
    source: Source,
    ranks: Sequence[int],
    start: Start,
    options: FitOptions,
    session: Session,
    kept: int = 0,
) -> Planned:
    """As many starts side by side as fit beside the bytes that the caller has ``kept``.

    It reads nothing, so it refuses a budget at once.
    """
    loss, by_row = options.loss_for(source), options.constraints(source.modes)[0].by_row
    every = tuple(sorted([*ranks] * options.n_starts, reverse=True))
    held = kept + _held_bytes(source, every, options, loss)

    def planned(route: Start, together: int) -> Planned:
        sweeps = loss.sweeps(source, every[:together], by_row, held)
        own = route.passes(source, ranks, loss)
        return plan_both(route, own, sweeps, source, fit_name(every[0], loss), session)

    counts = [max(int(np.searchsorted(np.cumsum(every), _MOST_COLUMNS, side="right")), 1)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // 2))
    *first, last = itertools.product(start.routes(source, loss), counts)
    for choice in first:
        with suppress(OverBudgetError):
            return planned(*choice)
    return planned(*last)


def plan_both(
    start: Start,
    own: Sequence[Pass],
    sweeps: Sequence[Pass],
    source: Source,
    what: str,
    session: Session,
) -> Planned:
    """The sweeps, and the start's ``own`` run if it has passes for one."""
    runs = [(source, sweeps, what), (source, own, f'{what} with init="{start.name}"')]
    layout, *others = session.plan_all(runs[: 1 + bool(own)])
    return Planned(layout, start, others[0] if own else None)


def fit_name(rank: int, loss: Loss) -> str:
    return f"CP at rank {rank}" + " with missing cells" * loss.gaps


def sweep_plan(source: Source, ranks: Sequence[int], options: FitOptions, planned: Planned) -> Plan:
    layout, _, own, _, graph = planned
    loss = options.loss_for(source)
    plan = make_plan(layout, graph, [None] * len(source.shape), layout.chosen, None)
    count = len(list(turns([*ranks] * options.n_starts, loss, layout.chosen)))
    peak = max(layout.peak_memory, own.peak_memory if own else 0)
    return replace(
        plan, n_tasks=count * plan.n_tasks, n_reads=count * plan.n_reads, peak_memory=peak
    )


def _held_bytes(source: Source, ranks: Sequence[int], options: FitOptions, loss: Loss) -> int:
    """What the starts keep, beside the old and the new factors of the sweep itself."""
    lags, apart = loss.lags, not loss.columns(tuple(ranks[:2])).are_own  # each with its own factors
    altered = options.accelerate or options.named or options.l2 > 0
    copies = 2 * apart + bool(altered) + options.accelerate + lags * (1 + apart)
    widths, ndim = list(map(padded_width, ranks)), len(source.shape)
    grams = 2 * apart * ndim * sum(width**2 for width in widths)
    axes = zip(source.extents, options.constraints(source.modes), strict=True)
    whole = max(length * (not constraint.by_row) for length, constraint in axes)
    cells = copies * sum(source.extents) * sum(widths) + whole * (8 * max(widths) + 24) + grams
    return 8 * cells + _ITERATE_BYTES * len(ranks)
