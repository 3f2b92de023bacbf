"""``Start``: where the sweeps begin. By itself it is ``init="random"``."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.kernels.rows import padded
from slabwise.methods.cp.constraints.base import Constraint, started
from slabwise.methods.cp.factors import FLOAT64, unit_columns, with_gram
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.state import Iterate
from slabwise.store.sources import Source


class Wanted(NamedTuple):
    """What a start is asked for: ``n_starts`` iterates at each of ``ranks``.

    ``layout`` was planned for the start's `passes`, if it had any.
    """

    problem: Problem
    ranks: Sequence[int]
    n_starts: int
    session: Session
    layout: Layout | None = None

    @contextmanager
    def own_run(self) -> Iterator[Run]:
        """It takes the memory of the problem's run."""
        assert self.layout is not None
        self.problem.run.release()
        with self.session.open(self.layout) as run:
            yield run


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

    def chosen(self, wanted: Wanted) -> Matrices | None:
        """The first start at the highest rank: a matrix for each axis, largest columns first."""
        return None

    def states(self, wanted: Wanted) -> list[Iterate]:
        """At each rank the chosen start, and then random ones."""
        problem, states = wanted.problem, []
        chosen = list(map(problem.placed, self.chosen(wanted) or ()))
        dtype = FLOAT64 if self.is_near else kernel_dtype(problem)
        for rank in wanted.ranks:
            kept = [matrix[:, :rank] for matrix in chosen]
            states += [first_state(kept, problem.constraints, dtype)] if kept else []
            for _ in range(wanted.n_starts - bool(kept)):
                states.append(self.drawn(problem, rank, dtype, kept))
        return states

    def drawn(
        self, problem: Problem, rank: int, dtype: np.dtype, fixed: Sequence[np.ndarray] = ()
    ) -> Iterate:
        """A random start. Axes that are fixed have their matrices from ``fixed``."""
        source = problem.run.layout.source
        by_mode = [problem.drawn(self.rng.random, (length, rank)) for length in source.shape]
        fresh = [by_mode[mode] for mode in source.modes]
        axes = zip(fixed or fresh, fresh, problem.constraints, strict=True)
        matrices = [kept if c.is_fixed else own for kept, own, c in axes]
        return first_state(matrices, problem.constraints, dtype)


class WideStart(Start, ABC):
    """A search by sweeps over the data, with more components than are wanted."""

    @abstractmethod
    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        """What it keeps beside the factors of those sweeps."""

    @abstractmethod
    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        """A model of each rank. ``wide`` has only what the constraints say of each row."""

    @abstractmethod
    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        """Such a model, within the constraints."""

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        held = self.held_bytes(source.extents, ranks)
        return list(loss.sweeps(source, (self.widest(max(ranks)),), True, held))

    def states(self, wanted: Wanted) -> list[Iterate]:
        problem, states = wanted.problem, []
        wide = problem._replace(constraints=[c.for_rows() for c in problem.constraints])
        with ExitStack() as stack:
            if wanted.layout is not None:  # a sharded problem has the room, and needs no other run
                run = stack.enter_context(wanted.own_run())
                wide = wide._replace(run=run, sweep=run.layout.chosen)
            progress = stack.enter_context(wanted.session.progress("Searching", None))
            models = self.searched(wide, wanted.ranks, progress)
        for first in map(functools.partial(self.first, problem), models):
            states.append(first)
            for _ in range(wanted.n_starts - 1):
                states.append(self.drawn(problem, first.rank, kernel_dtype(problem)))
        return states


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


def first_state(
    matrices: Sequence[np.ndarray], constraints: Sequence[Constraint], dtype: np.dtype
) -> Iterate:
    """A start from a matrix for each axis, brought within the constraints.

    The slab mode's factor holds the components' relative sizes, and the others unit columns.
    """
    units, logs = zip(*map(unit_columns, matrices), strict=True)
    sizes, rank = np.sum(logs, axis=0), matrices[0].shape[1]
    first = units[0]
    first *= np.pad(np.exp(sizes[:rank] - sizes[:rank].max()), (0, len(sizes) - rank))
    allowed = (started(c, u, rank) for c, u in zip(constraints, [first, *units[1:]], strict=True))
    return Iterate([with_gram(u if dtype == u.dtype else padded(u, dtype)) for u in allowed], rank)
