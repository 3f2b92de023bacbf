"""What the loop is handed for a sharded fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.engine.blocks import BlockShelf, settled
from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.kernels.rows import padded_width
from slabwise.methods.cp.factors import Factor, with_gram
from slabwise.methods.cp.loop import AfterSweep, Problem
from slabwise.methods.cp.objective import Objective, Sweep
from slabwise.methods.cp.sharded.exchange import Exchange
from slabwise.methods.cp.sharded.parts import Costs, cut_parts
from slabwise.store.location import Location
from slabwise.store.writing import check_space


@dataclass(frozen=True, kw_only=True)
class ShardedSweep(Sweep):
    """As a pass, it cuts the data into parts. ``whole`` is the sweep that reads each of those.

    A task may take ``room`` bytes, and factors of the lengths ``uncut`` are one block each. At
    most ``copies`` of the factors are kept. The ``width`` is 0, so that models take turns.
    """

    whole: Sweep
    costs: Costs
    uncut: tuple[int, ...]
    copies: int
    in_float32: bool = False
    room: int = 0
    exchange: Any = None


class ShardedProblem(Problem):
    """Its factors' matrices are blocks."""

    sweep: ShardedSweep

    def swept(
        self, models: list[list[Factor]], objective: Objective, progress: Progress | None
    ) -> AfterSweep:
        departed, planned = [f._replace(matrix=settled(f.matrix)) for f in models.pop()], self.sweep
        factors, measures = list(departed), []
        for read in planned.reads:
            is_last = read is planned.reads[-1]
            turn, measure = planned.exchange.summed(factors, read, objective, planned.whole)
            for axis in read.targets:
                turn = turn._replace(factors=list(factors))
                factors[axis] = planned.exchange.solved(turn, axis, is_last)
            measures.append(measure)
            if progress is not None:
                progress.advance(1 / len(planned.reads))
        rows = (planned.exchange.unobserved[axis] for axis in range(len(factors)))
        if self.loss.lags:
            return AfterSweep(departed, measures[0], [factors], rows)
        return AfterSweep(factors, factors[axis].overlap, [factors], rows)

    def reduce(self, a_pass: Pass, model: Any, *args: Any) -> Any:
        return self.sweep.exchange.reduced(a_pass, model, args)

    def overlap(self, factors: Sequence[Factor], objective: Objective) -> np.ndarray:
        span, rank = objective.columns.span, objective.columns.blocks[0].stop
        own = [with_gram(factor.matrix[:, :span]) for factor in factors]
        objective = objective._replace(columns=self.loss.columns((max(rank, 4),)))
        return self.sweep.exchange.overlap(own, objective, self.sweep.whole)

    def placed(self, matrix: Any) -> Any:
        return self.sweep.exchange.shelf.copy_of(matrix)

    def drawn(self, draw: Any, shape: tuple[int, int]) -> Any:
        return self.sweep.exchange.shelf.drawn(draw, shape)


def check_scratch(place: Location, layout: Layout, touched: Sequence[int] | None = None) -> None:
    """Before the parts are cut, or once the rows that they have ``touched`` are known."""
    source, (rank, width, cell_bytes) = layout.source, layout.chosen.costs
    kept = 8 * layout.chosen.copies * padded_width(rank) * sum(source.extents)
    if touched is None:
        n_bytes = (cell_bytes + 4) * source.n_cells + max(kept, cell_bytes * source.n_cells)
    else:
        n_bytes = kept + 8 * (rank + width) * sum(touched)
    check_space(place, n_bytes, "The sharded factors and their data")


def sharded_problem(session: Session, problem: Problem) -> ShardedProblem:
    """Cut the data into parts, in one read. The run lasts as long as the session does."""
    layout, place = problem.run.layout, session.shared.place()
    planned: ShardedSweep = layout.chosen
    check_scratch(place, layout)
    problem.run.release()
    run, costs = session.enter_context(session.open(layout)), planned.costs
    most_rows = max(planned.room // costs.of_block_row, 1)
    shelf = BlockShelf(session, run, padded_width(costs.rank), most_rows, planned.uncut)
    steps = [shelf.steps(length)[0] for length in problem.extents]
    n_parts, touched = cut_parts(run, place, steps, costs, planned.room)
    run.release()
    check_scratch(place, layout, touched.tolist())
    exchange = Exchange(shelf, place, n_parts, session.count_read)
    return ShardedProblem(*problem._replace(run=run, sweep=replace(planned, exchange=exchange)))
