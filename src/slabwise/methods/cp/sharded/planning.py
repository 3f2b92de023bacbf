"""Whether a fit's factors are whole or sharded, and the layout of a sharded one."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from slabwise.engine.blocks import added
from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow
from slabwise.engine.passes import Memory
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import InputError, note
from slabwise.methods.cp.losses.cells import SCRATCH_BYTES
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.planning import Planned, fit_name, plan_both, plan_runs
from slabwise.methods.cp.sharded.exchange import solve_block, sum_part
from slabwise.methods.cp.sharded.parts import Costs, grid_for, sort_into_cells
from slabwise.methods.cp.sharded.problem import ShardedSweep, check_scratch, sharded_problem
from slabwise.methods.cp.starts.base import Start
from slabwise.readers.opening import Opened, StoreLabels
from slabwise.store import matrices
from slabwise.store.sources import DenseSource, Source

RELAYED_BYTES = 32 << 20  # of factors: above this, relaying them costs more than more graphs do
LEAST_ROWS = 2048  # that a block, or a part along each axis, must have room for
_USED_SHARE = 0.7  # of a thread's memory. The allocator keeps some of what a task has freed


def sparing_labels(
    data: Opened, rank: int, start: Start, options: FitOptions, session: Session
) -> Opened:
    """Many labels stay in their store, unless the budget holds them beside whole factors."""
    is_stored = isinstance(reader := data.read_labels, StoreLabels)
    if not (is_stored and session.held > matrices.SMALL_BYTES and (unread := reader.unread)):  # type: ignore[attr-defined]
        return data
    with suppress(OverBudgetError):
        if _planned(data.source, rank, start, options, session).graph is not _outline:
            return data
    session.held -= unread.n_bytes
    return replace(data, read_labels=lambda: unread)


def plan_whole_or_sharded(
    source: Source, ranks: Sequence[int], start: Start, options: FitOptions, session: Session
) -> Planned:
    """``plan_runs`` for one rank, unless the factors do better in blocks."""
    (rank,) = ranks
    planned = _planned(source, rank, start, options, session)
    if planned.graph is _outline and not session.on_cluster:
        note("The factors are sharded in scratch space. A budget that holds them is far quicker.")
    if _is_heavy(source, rank, session) and not session.shares_scratch:
        note(
            "The workers cannot see the scratch space, so the factors pass through this process in "
            "every sweep. Name a shared folder or a URL with Engine(scratch=...) or --scratch."
        )
    return planned


def _is_heavy(source: Source, rank: int, session: Session) -> bool:
    """Whether relaying the factors would weigh on a cluster's sweeps."""
    is_long = 8 * rank * sum(source.shape) > RELAYED_BYTES
    return is_long and session.on_cluster and not isinstance(source, DenseSource)


def _planned(
    source: Source, rank: int, start: Start, options: FitOptions, session: Session
) -> Planned:
    try:
        whole = plan_runs(source, [rank], start, options, session)
    except OverBudgetError as refusal:
        if max(source.shape) <= LEAST_ROWS:
            raise
        return _beyond_budget(refusal, source, rank, start, options, session)
    if _is_heavy(source, rank, session) and whole.start.in_blocks:
        with suppress(InputError):
            sharded = _plan_sharded(source, rank, whole.start, options, session)
            if _moves_less(sharded) and session.shares_scratch:
                check_scratch(session.shared.place(), sharded.sweeps)
                return sharded
    return whole


def _beyond_budget(
    refusal: OverBudgetError,
    source: Source,
    rank: int,
    start: Start,
    options: FitOptions,
    session: Session,
) -> Planned:
    """A refusal names the least budget of those that this call can use, and what is in the way."""
    routes = start.routes(source, options.loss_for(source)) if session.shares_scratch else []
    for route in (route for route in routes if route.in_blocks):
        try:
            return _plan_sharded(source, rank, route, options, session)
        except OverBudgetError as other:
            refusal = other if other.needed < refusal.needed else refusal
    try:
        plain = _plan_sharded(source, rank, Start(start.rng), replace(options, named={}), session)
    except OverBudgetError:
        raise refusal from None
    obstacles = " and ".join(_obstacles(source, start, options, session, plain.sweeps.chosen))
    if obstacles:
        refusal.args = (f"{refusal} In scratch space the factors would fit, but {obstacles}.",)
    raise refusal from None


def _obstacles(
    source: Source, start: Start, options: FitOptions, session: Session, plain: ShardedSweep
) -> Iterator[str]:
    if start.name not in ("auto", "random", "given"):
        yield f'init="{start.name}" needs them whole (use init="auto")'
    for mode in options.uncut_modes(len(source.shape)):
        if source.shape[mode] > min(plain.room // _uncut_row(plain.costs), LEAST_ROWS):
            names = (each if isinstance(each, str) else each[0] for each in options.named[mode])
            listed = " and ".join(f'"{name}"' for name in names if name != "non_negative")
            yield f"the constraint {listed} of mode {mode} needs whole columns"
    if not session.shares_scratch:
        yield (
            "the workers cannot see it (name a shared folder or a URL with Engine(scratch=...) or "
            "--scratch)"
        )


def _uncut_row(costs: Costs) -> int:
    return costs.of_block_row + 8 * (8 * costs.rank + 24)


def _plan_sharded(
    source: Source, rank: int, start: Start, options: FitOptions, session: Session
) -> Planned:
    loss, widest = options.loss_for(source), start.widest(rank)  # a search runs on the same parts
    whole = loss.sweeps(source, (widest,), False, 0)[0]
    costs = Costs(widest, whole.width, source.cell_bytes)
    uncut = tuple(source.shape[mode] for mode in options.uncut_modes(len(source.shape)))
    unobserved = loss.gaps * sum(max(length - source.n_cells, 0) for length in source.extents)
    sweep = ShardedSweep(
        sort_into_cells,
        added,
        functools.partial(_memory, source, whole, costs, uncut, options.n_starts, unobserved),
        seconds_per_cell=whole.seconds_per_cell + 1e-8 * sum(source.shape) / max(source.n_cells, 1),
        reads=whole.reads,
        width=0,
        sums=whole.sums,
        whole=whole,
        costs=costs,
        uncut=uncut,
        copies=options.n_starts * (1 + options.accelerate + loss.lags) + 2,
    )
    own = start.passes(source, [rank], loss) if widest == rank else []
    planned = plan_both(start, own, [sweep], source, fit_name(rank, loss), session)
    layout = planned.sweeps
    held = source.held_bytes + 2 * sweep.memory(layout.size).shared
    free = layout.budget - held - (0 if session.on_cluster else session.held)
    layout = replace(
        layout,
        chosen=replace(sweep, room=int(_USED_SHARE * free) // layout.threads),
        kept_bytes=0,
        peak_memory=layout.budget,
    )
    problem = functools.partial(sharded_problem, session)
    return planned._replace(sweeps=layout, problem=problem, graph=_outline)


def _memory(
    source: Source,
    whole: Any,
    costs: Costs,
    uncut: Sequence[int],
    n_starts: int,
    unobserved: int,
    size: SlabSize,
) -> Memory:
    """The least: a slab while it is cut, or the smallest part or block that is worth a task.

    So many rows are sure to be ``unobserved``. Their list is held twice while it is joined.
    """
    if isinstance(source, DenseSource):
        slab = costs.of_rows(size.extents) + whole.memory(size).scratch
        slab += 2 * size.cells * source.cell_bytes
    else:
        slab = costs.of_entries(size.cells) + 16 * size.extents[0]
    rows = [min(length, LEAST_ROWS) for length in source.extents]
    part = costs.of_rows(rows) + costs.of_entries(LEAST_ROWS)
    block = max(costs.of_block_row * max(rows), _uncut_row(costs) * max(uncut, default=0))
    gram = 8 * costs.rank**2
    slab += SCRATCH_BYTES if whole.measure else 0
    task = max(slab, int(max(part, block) / _USED_SHARE))
    return Memory(shared=8 * n_starts * len(rows) * gram + 16 * unobserved, scratch=task + 8 * gram)


def _moves_less(planned: Planned) -> bool:
    """Whether the parts are sent fewer rows than a relay moves, at a guess from shapes alone.

    Whole factors go to the caller, the scheduler and each worker, and each worker returns sums.
    """
    layout, source = planned.sweeps, planned.sweeps.source
    sweep: ShardedSweep = layout.chosen
    grid = grid_for(source, sweep.costs, sweep.room, layout.threads * layout.workers)
    n_parts = math.prod(grid.shape)
    touched = n_parts * sum(min(side, source.n_cells // n_parts) for side in grid.sides)
    return touched <= 2 * (layout.workers + 1) * sum(source.extents)


def _outline(flow: Flow, factors: Any, planned: ShardedSweep, objective: Any) -> None:
    """For a plan's picture. The true counts of parts and blocks are known only after a read."""
    before: Any = None
    for _ in planned.reads:
        summed: Any = flow.call(list, flow.each(sum_part, before))
        before = flow.call(list, flow.map(solve_block, summed))
