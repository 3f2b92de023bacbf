"""The ALS loop: the ratings stored by user and by item, the plan, and the half-steps.

A half-step is one graph: out-blocks, local solves, and a tree that sums the Gram matrix of the rows
just solved. That matrix serves both the objective and the next half-step.
"""

import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow, Handle
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.sharded import LocalRows, OutBlock, Routes, ShardedRows
from slabwise.errors import InputError
from slabwise.kernels.rows import gram_of
from slabwise.machine import return_freed_memory
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.plan import Plan, make_plan
from slabwise.methods.recommend.columns import ROLES
from slabwise.methods.recommend.losses import (
    ExplicitLoss,
    RatingLoss,
    RatingSums,
    StarScale,
    with_chosen_l2,
)
from slabwise.methods.recommend.model import Recommender
from slabwise.methods.recommend.ratings import Ratings, Reading, check_indices, read_ratings
from slabwise.methods.recommend.seen import entry_runs, seen_in
from slabwise.methods.recommend.settings import AlsSettings
from slabwise.methods.recommend.storage import RecommenderCheckpoint
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import SparseInput
from slabwise.readers.opening import sparse_source
from slabwise.readers.routing import shared_batches
from slabwise.store.location import PathLike
from slabwise.store.sources import SparseSlab, SparseSource

_MOST_SLACK = 32 << 20  # for what the sorts' threads freed, and the allocator does not give back


class Solved(NamedTuple):
    """The Gram matrix of some solved rows, and their terms of the objective."""

    gram: np.ndarray
    loss: float


class HalfStep(NamedTuple):
    """Solving for ``solved``, whose ratings ``run`` reads, with the other factor ``fixed``."""

    run: Run
    solved: ShardedRows
    fixed: ShardedRows
    routes: Routes | None
    mode: int

    def build(self, flow: Flow, fixed_gram: np.ndarray, loss: RatingLoss) -> Handle[Solved]:
        rows, a_pass = self.fixed.rows_for(flow, self.routes), self.run.layout.chosen
        return self.solved.update(flow, a_pass, rows, fixed_gram, loss, self.mode)


class Training:
    """One fit. Making it claims the checkpoint, reads the ratings, and sorts them both ways."""

    def __init__(
        self,
        data: Any,
        reading: Reading,
        settings: AlsSettings,
        session: Session,
        checkpoint: PathLike | None = None,
    ) -> None:
        self._checkpoint = (
            None if checkpoint is None else RecommenderCheckpoint(checkpoint, settings, session)
        )
        like = () if settings.init is None else settings.init._columns
        ratings = read_ratings(data, reading, session, like, settings.explicit)
        self._settings, self._session, self.columns = settings, session, ratings.columns
        self.shape, labels = ratings.entries.shape, ratings.entries.labels or (None, None)
        self._names = ratings.entries.mode_names or ROLES[:2]
        self.ids = tuple(map(_ids, labels, self.shape, ROLES))
        if settings.init is not None:
            _check_init(settings.init, ratings)
        self._sources = _sorted_both_ways(ratings, settings, session)
        self._seen = seen_in(self._sources[0], session)
        self._sums, self._fingerprint = _surveyed(self._sources[0], session)
        self._loss = settings.loss(self._sums)
        self._loss.check_ratings(self._sums)

    def start(self) -> list[np.ndarray]:
        return self._settings.start(self._loss, self.ids)

    def model(self, factors: Sequence[np.ndarray], history: Sequence[float] = ()) -> Recommender:
        loss = self._loss
        return Recommender(
            user_factors=factors[0][:, : loss.rank],
            item_factors=factors[1][:, : loss.rank],
            user_ids=self.ids[0],
            item_ids=self.ids[1],
            history=list(history),
            alpha=loss.alpha,
            l2=loss.l2,
            solver=loss.solver,
            mode_names=self._names,
            _columns=self.columns,
            _seen=self._seen,
            _biases=loss.biases(*factors),
        )

    def run(self, layouts: list[Layout] | None = None) -> Recommender:
        settings, checkpoint, layouts = self._settings, self._checkpoint, layouts or self.plan()
        saved = checkpoint and checkpoint.resume(self.shape, self._fingerprint, self._loss)
        factors, history, self._loss = saved or (self.start(), [], self._loss)
        choosing = settings.l2 is None and settings.init is None and not saved
        del saved
        with self._running(layouts, factors) as steps:
            gram, between = steps[1].run.compute(steps[1].solved.gram), True
            if choosing:
                self._choose_l2(steps, gram)

            def write(_: None) -> None:
                if checkpoint is not None and between:  # in mid-iteration the rows are a mixture
                    checkpoint.write(self.model([s.solved.gather() for s in steps], history))

            with (
                self._session.progress("Training", 2 * (settings.n_iter_max - len(history))) as bar,
                checkpointed(write) as offer,
            ):
                while len(history) < settings.n_iter_max:
                    between = False
                    gram, objective = _iterate(steps, self._loss, gram, bar)
                    history.append(self._checked(objective))
                    between = True
                    bar.show(f"objective {objective:.6g}")
                    offer(None)
            model = self.model([s.solved.gather() for s in steps], history)
        if history:
            self._loss.check_result(self._sums, history[-1])
        return model

    def _choose_l2(self, steps: list[HalfStep], gram: np.ndarray) -> None:
        assert isinstance(self._loss, ExplicitLoss)
        with self._session.progress("Choosing l2", None) as bar:
            self._loss = with_chosen_l2(
                self._loss, self._sums.n_ratings, lambda loss: _iterate(steps, loss, gram, bar)[1]
            )

    def half_step_plan(self) -> Plan:
        """The graph that solves the users."""
        layouts = self.plan()
        with self._running(layouts, self.start()) as steps:
            return make_plan(layouts[0], steps[0].build, None, self._loss)

    @contextmanager
    def _running(
        self, layouts: list[Layout], factors: list[np.ndarray]
    ) -> Iterator[list[HalfStep]]:
        """This empties ``factors``, so that on a cluster the start need not stay in memory."""
        session = self._session
        bounds = [[0, *(spans[-1].slices.stop for spans in each.tasks)] for each in layouts]
        users, items = (ShardedRows(session, factors.pop(0), each) for each in bounds)
        with session.open(layouts[0]) as by_user, session.open(layouts[1]) as by_item:
            yield [
                HalfStep(by_user, users, items, items.routes(by_user, _rated), 0),
                HalfStep(by_item, items, users, users.routes(by_item, _rated), 1),
            ]

    def plan(self, reserved: int = 0) -> list[Layout]:
        """The two runs take turns, so neither keeps slabs, and each counts what the other holds."""
        return_freed_memory()
        settings, session = self._settings, self._session
        held = sum(self.shape) * (
            settings.width * settings.dtype.itemsize + 8 + 16 * settings.explicit
        )
        held += reserved + self._seen.held_bytes + sum(map(_id_bytes, self.ids))
        for source in self._sources:
            if source.in_memory or (source.private and session.on_cluster):
                held += source.n_cells * source.cell_bytes
        held += min(held // 2, _MOST_SLACK)
        what = f"Rank {settings.rank} for {self.shape[0]:,} users and {self.shape[1]:,} items"
        runs = [
            (source, [_half_step_pass(settings, self._loss, held, fixed, session.on_cluster)], what)
            for source, fixed in zip(self._sources, self.shape[::-1], strict=True)
        ]
        return [replace(layout, kept_bytes=0) for layout in session.plan_all(runs)]

    def _checked(self, objective: float) -> float:
        if not math.isfinite(objective):
            raise InputError(
                f"The fit overflowed {self._settings.dtype}: the ratings, alpha or l2 are "
                "too large. Lower them, or pass the logarithms of large counts."
            )
        return objective


def _iterate(
    steps: list[HalfStep], loss: RatingLoss, item_gram: np.ndarray, bar: Progress
) -> tuple[np.ndarray, float]:
    """Solve the users, then the items. Gives the items' new Gram matrix and the objective."""
    users = steps[0].run.compute(steps[0].build, item_gram, loss, progress=bar)
    items = steps[1].run.compute(steps[1].build, users.gram, loss, progress=bar)
    return items.gram, loss.unlisted(users.gram, items.gram) + users.loss + items.loss


def _surveyed(by_user: SparseSource, session: Session) -> tuple[RatingSums, list[int]]:
    """The ratings' sums, and the checksums by which a checkpoint knows them."""
    if not (count := by_user.n_cells):
        raise InputError("No rating is above zero, so there is nothing to learn from.")
    crcs, runs, first = [zlib.crc32(by_user.offsets.data), 0, 0], [], None
    for coords, values in entry_runs(by_user, session):
        crcs[1:] = zlib.crc32(coords.data, crcs[1]), zlib.crc32(values.data, crcs[2])
        first = float(values[0]) if first is None else first
        offsets = np.subtract(values, first, dtype=np.float64)  # lest the squares cancel
        squares = np.einsum("i,i", offsets, offsets)
        runs.append((np.count_nonzero(values), offsets.sum(), squares, values.min(), values.max()))
    table = np.array(runs, np.float64)
    n_nonzero, total, squares = table[:, :3].sum(axis=0).tolist()
    spread = math.sqrt(max(squares / count - total / count * total / count, 0)) or 1.0
    bounds = float(table[:, 3].min()), float(table[:, 4].max())
    scale = StarScale((first or 0) + total / count, spread, *bounds)
    return RatingSums(count, int(n_nonzero), scale), crcs


def _check_init(init: Recommender, ratings: Ratings) -> None:
    check_indices(ratings.entries, init.labels, "The ratings")
    names = tuple(ratings.entries.mode_names or ())
    if names == init.mode_names[::-1]:
        raise InputError(
            f"init has {quoted(names[1])} as its users and {quoted(names[0])} as its items, and "
            "these ratings have them the other way round. Transpose them, or leave init out."
        )


def _half_step_pass(
    settings: AlsSettings, loss: RatingLoss, held: int, fixed_rows: int, on_cluster: bool
) -> Pass[Solved]:
    """``held`` is both factors and all else that lasts through the fit."""
    width = settings.width

    def memory(size: SlabSize) -> Memory:
        gram = 8 * width**2
        scratch = 4 * gram + 8 * 600 * width + 48 * size.extents[0] + loss.cell_bytes * size.cells
        if not on_cluster:
            return Memory(held, gram, scratch)
        # At worst a task is sent every row. The planner counts a partial at least twice a thread.
        sent = fixed_rows * (width * settings.dtype.itemsize + 16)
        return Memory(3 * held // 2, gram + sent // 2, scratch + sent + 40 * size.cells)

    return Pass(_solve_rows, _add, memory, whole_slices=True, seconds_per_cell=2e-9 * width)


def _solve_rows(
    slabs: Iterator[SparseSlab],
    block: np.ndarray,
    given: np.ndarray | list[OutBlock],
    gram: np.ndarray,
    loss: RatingLoss,
    mode: int,
) -> Solved:
    fixed, terms, done = LocalRows(given, block), 0.0, 0
    for slab in slabs:
        rows = block[done : done + len(slab.offsets) - 1]
        terms += loss.solve(slab, fixed, gram, mode, rows)
        done += len(rows)
    return Solved(gram_of(block), terms)


def _add(left: Solved, right: Solved) -> Solved:
    return Solved(left.gram + right.gram, left.loss + right.loss)


def _rated(slab: SparseSlab) -> np.ndarray:
    return slab.coords


def _sorted_both_ways(
    ratings: Ratings, settings: AlsSettings, session: Session
) -> list[SparseSource]:
    """Not all that is freed leaves the process, so the sorts keep out of the factors' room."""
    dtype = settings.dtype
    spared = min(sum(ratings.entries.shape) * settings.width * dtype.itemsize, session.memory // 2)
    by_user = sparse_source(
        replace(ratings.entries, dtype=dtype), 0, session, ratings.from_file, spared
    )
    return_freed_memory()
    again = SparseInput(by_user.shape, shared_batches(by_user, session), dtype)
    return [by_user, sparse_source(again, 1, session, ratings.from_file, spared)]


def _ids(labels: np.ndarray | None, length: int, role: str) -> np.ndarray:
    if labels is None:
        return np.arange(length)
    if (repeated := pd.Index(labels).duplicated()).any():
        raise InputError(
            f"The {role} {quoted(labels[repeated.argmax()])} labels several indices of the "
            "tensor. Give each index a label of its own."
        )
    return labels


def _id_bytes(ids: np.ndarray) -> int:
    return ids.nbytes + (sum(map(sys.getsizeof, ids)) if ids.dtype == object else 0)
