"""``Start``: where the sweeps begin. By itself it is ``init="random"``."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.kernels.rows import padded
from slabwise.methods.cp.constraints.base import Constraint, started
from slabwise.methods.cp.factors import FLOAT64, Factor, unit_columns, with_gram
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.state import Iterate
from slabwise.store.sources import Source


@dataclass(frozen=True)
class Start:
    """``seed`` is that of ``rng``, if the user gave a number."""

    rng: np.random.Generator
    seed: int | None = None
    name: ClassVar[str] = "random"
    is_near: ClassVar[bool] = False
    """Whether it lies so near the optimum that float32's rounding could undo it."""
    in_blocks: ClassVar[bool] = True
    """Whether it can do without whole factors."""
    is_searched: ClassVar[bool] = False
    """Whether second-order steps have shown that it lies on no plateau."""

    @property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on."""
        return {"init": self.name, "random_state": self.seed}

    def resumes(self, init: str) -> bool:
        """Whether it may go on from a checkpoint that names this ``init``."""
        return init == self.settings["init"]

    def routes(self, source: Source, loss: Loss) -> list["Start"]:
        """The starts that it stands for. The first that fits the budget is taken."""
        return [self]

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        """For a run of its own, if it needs one: those that the planner may choose from."""
        return []

    def widest(self, rank: int) -> int:
        """The rank at which it sweeps, in search of a start at this rank."""
        return rank

    def chosen(
        self, problem: Problem, rank: int, session: Session, layout: Layout | None
    ) -> list[np.ndarray] | None:
        """The first start, as a matrix for each axis with the largest components first."""
        return None

    def states(
        self,
        problem: Problem,
        ranks: Sequence[int],
        count: int,
        session: Session,
        layout: Layout | None,
    ) -> list[Iterate]:
        """``count`` starts at each rank: the chosen one, and then random ones."""
        source = problem.run.layout.source
        chosen = self.chosen(problem, max(ranks), session, layout)
        chosen = chosen and list(map(problem.placed, chosen))
        dtype = FLOAT64 if self.is_near else kernel_dtype(problem)

        def starts(rank: int) -> Iterator[list[np.ndarray]]:
            if chosen is not None:
                yield [matrix[:, :rank] for matrix in chosen]
            for _ in range(count - (chosen is not None)):
                by_mode = [
                    problem.drawn(self.rng.random, (length, rank)) for length in source.shape
                ]
                drawn = [by_mode[mode] for mode in source.modes]
                axes = zip(chosen or drawn, drawn, problem.constraints, strict=True)
                yield [kept if c.is_fixed else fresh for kept, fresh, c in axes]

        return [
            Iterate(first_factors(matrices, problem.constraints, dtype), rank)
            for rank in ranks
            for matrices in starts(rank)
        ]

    def with_random(
        self, firsts: Iterable[Iterate], problem: Problem, count: int, session: Session
    ) -> list[Iterate]:
        """Each of ``firsts``, and then random starts of its rank, to make ``count``."""
        states = []
        for first in firsts:
            states += [first, *Start.states(self, problem, [first.rank], count - 1, session, None)]
        return states


@contextmanager
def searching(problem: Problem, session: Session, layout: Layout | None) -> Iterator[Problem]:
    """The problem for a search, under what its constraints say of each row, and on a ``layout``
    with room for more components. A sharded problem has that room, and needs none."""
    wide = problem._replace(constraints=[c.for_rows() for c in problem.constraints])
    if layout is None:
        yield wide
        return
    problem.run.release()
    with session.open(layout) as run:
        yield wide._replace(run=run, sweep=layout.chosen)


def kernel_dtype(problem: Problem) -> np.dtype:
    """float32 for float32 data, unless products of it could leave float32's range."""
    source, loss = problem.run.layout.source, problem.loss
    single = source.dtype.kind == "f" and source.dtype.itemsize == 4
    safe = 1e-8 < loss.norm < 1e20 and math.prod(source.shape) < 2**64
    safe &= all(c.by_row and not c.is_fixed for c in problem.constraints)  # so they hold exactly
    return (
        np.dtype(np.float32)
        if single and safe and loss.in_float32 and problem.sweep.in_float32
        else FLOAT64
    )


def first_factors(
    matrices: Sequence[np.ndarray], constraints: Sequence[Constraint], dtype: np.dtype
) -> list[Factor]:
    """A start from a matrix for each axis, brought within the constraints.

    The slab mode's factor holds the components' relative sizes, and the others unit columns.
    """
    units, logs = zip(*map(unit_columns, matrices), strict=True)
    sizes, rank = np.sum(logs, axis=0), matrices[0].shape[1]
    first = units[0]
    first *= np.pad(np.exp(sizes[:rank] - sizes[:rank].max()), (0, len(sizes) - rank))
    allowed = (started(c, u, rank) for c, u in zip(constraints, [first, *units[1:]], strict=True))
    return [with_gram(u if dtype == u.dtype else padded(u, dtype)) for u in allowed]
