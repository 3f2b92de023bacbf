"""The two routes of ``init="auto"`` that search on a Tucker core, and then turn to the data.

Small data is gathered in memory by one read. Large data is sketched, and each further look at it
is a read.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.threads import task_setting
from slabwise.kernels.chains import along, unfolded
from slabwise.kernels.gaps import blend_observed
from slabwise.methods.compress.cores import EXTRA_COLUMNS, leading_vectors
from slabwise.methods.compress.dense_blocks import block_cells, block_extents, blocks
from slabwise.methods.compress.passes import add_arrays
from slabwise.methods.compress.subspaces import Subspaces, subspace_pass
from slabwise.methods.cp.factors import FLOAT64
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.mttkrp.halves import all_mttkrps, half_rows, model_cells
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.base import Start, Wanted, first_state
from slabwise.methods.cp.starts.constraining import RIVALS, constrained
from slabwise.methods.cp.starts.newton import Found, Matrices, Surface, gauss_newton
from slabwise.methods.cp.starts.search import (
    CLEAR,
    WORTHWHILE,
    HeldTensor,
    improved,
    raced,
    residual_slopes,
    searched,
    slopes_of,
)
from slabwise.methods.cp.starts.trials import within
from slabwise.methods.cp.state import Iterate
from slabwise.store.sources import DenseSlab, Source

_CORE_CELLS = 1 << 18  # spare columns give way beyond this
_MOST_CORE_CELLS = 1 << 20  # at order 4 and up, so do others: such a core holds a higher rank
_EXACT_BASIS = 128  # the longest mode whose Gram matrix is cheaper than power steps
_MOST_CORES = {False: 4, True: 7}  # reads that give a core, without gaps and with
_FIRST_MARGIN = 2000  # the first bases hold a weak component only in part
_PATIENCE = 2
_NEWTON_READS = 30


def core_widths(extents: Sequence[int], rank: int) -> tuple[int, ...]:
    def widths(most: int) -> tuple[int, ...]:
        return tuple(min(length, most) for length in extents)

    most = rank + EXTRA_COLUMNS
    while most > rank + 2 and math.prod(widths(most)) > _CORE_CELLS:
        most -= 1
    while len(extents) > 3 and most > 2 and math.prod(widths(most)) > _MOST_CORE_CELLS:
        most -= 1
    return widths(most)


def search_bytes(shape: Sequence[int], extents: Sequence[int], rank: int, loss: Loss) -> int:
    """For a tensor of this shape in memory, and models with factors of these lengths."""
    grown = rank + rank // 4 + 4
    width = max(loss.columns((rank,) * (1 + RIVALS)).width, loss.columns((grown,)).width, 16)
    rows = 4 * half_rows(shape) + 8 * sum(extents)
    return 8 * (5 * math.prod(shape) + width * rows + (len(shape) + 4) ** 2 * 2 * grown**2)


class SearchStart(Start):
    name = "search"
    is_near, is_searched, in_blocks = True, True, False

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        extents = source.extents
        held = search_bytes(extents, extents, max(ranks), loss)
        held += 8 * source.n_cells * (1 + len(extents) * (source.n_cells < math.prod(extents)))
        return [Pass(gather_cells, operator.iadd, lambda size: Memory(held, 0, 8 * size.cells))]

    def states(self, wanted: Wanted) -> list[Iterate]:
        problem, ranks, count, session, _ = wanted
        with wanted.own_run() as run:
            cells = np.full(problem.extents, np.nan if problem.loss.gaps else 0.0)
            for place, values in run.reduce(run.layout.chosen):
                cells[place] = values
        with task_setting(1), session.progress("Searching", len(ranks)) as progress:
            # Scaled by the cells alone, the search gives the same bits on any engine.
            cells /= max(np.nanmax(cells), -np.nanmin(cells))
            cells /= math.sqrt(np.nansum(np.square(cells)))
            data = HeldTensor(cells, None, _ridge(problem))
            return [
                state
                for rank in progress.counted(ranks)
                for state in self._at_rank(problem, data, rank, count)
            ]

    def _at_rank(self, problem: Problem, data: HeldTensor, rank: int, count: int) -> list[Iterate]:
        rng, widths = self.rng, core_widths(problem.extents, rank)
        is_cheap = data.cells.size <= _CORE_CELLS // 2
        best = Found([np.ones((length, 1)) for length in problem.extents])
        best.matrices[0][:] = np.nanmean(data.cells) if data.share < 1 else 0
        for turn in range(1 if data.share == 1 else 3):
            core, known = _core_of(data, best.matrices, widths, rng), best.matrices
            found, clear = searched(
                core, rank, rng, known if turn else None, 1 if turn else _PATIENCE
            )
            best = core.outside(found)
            best = best if data.share == 1 else data.descended(best, 10)
        if data.share < 1 or not clear:
            best, clear = improved(data, data.descended(best), rng, _PATIENCE + is_cheap)
        best = data.finished(best)
        if data.share < 1 and not clear:  # now the gaps are well filled, so fresh starts see more
            core = _core_of(data, best.matrices, widths, rng, data.share)
            fresh = core.outside(core.finished(searched(core, rank, rng, None, _PATIENCE)[0]))
            best = min(best, data.finished(data.descended(fresh)), key=lambda found: found.cost)
        matrices = best.matrices
        if not _is_free(problem):
            tensor = data if is_cheap else _core_of(data, matrices, widths, rng)
            matrices = constrained(tensor, matrices, clear, problem.constraints, rng)
        return _with_others(problem, matrices, core, count, rng, data.finished)


def gather_cells(slabs: Iterator[Any]) -> list[tuple[tuple, np.ndarray]]:
    """Each slab's place in the tensor, and a copy of its values."""
    parts: list[tuple[tuple, np.ndarray]] = []
    for slab in slabs:
        if isinstance(slab, DenseSlab):
            parts.append((slab.box, np.array(slab.cells)))
        else:
            slices = np.repeat(
                np.arange(slab.slices.start, slab.slices.stop), np.diff(slab.offsets)
            )
            parts.append(((slices, *np.array(slab.coords).T), np.array(slab.values)))
    return parts


def _core_of(
    data: HeldTensor,
    filler: Matrices,
    widths: Sequence[int],
    rng: np.random.Generator,
    share: float = 1.0,
) -> HeldTensor:
    """Each basis comes from the tensor as the shorter modes have truncated it."""
    cells, bases = data.cells if data.share == 1 else _filled(data.cells, filler, share), {}
    for axis in np.argsort(cells.shape, kind="stable").tolist():
        matrix = unfolded(cells, axis)
        if len(matrix) <= max(_EXACT_BASIS, widths[axis]):
            bases[axis] = leading_vectors(matrix, widths[axis])
        else:
            bases[axis] = rng.standard_normal((len(matrix), widths[axis]))
            for _ in range(3):
                bases[axis] = np.linalg.qr(matrix @ (matrix.T @ bases[axis])).Q
        cells = along(cells, bases[axis], axis)
    return HeldTensor(np.ascontiguousarray(cells), [bases[n] for n in sorted(bases)], data.ridge)


class SketchedSearchStart(Start):
    name = "sketched search"
    is_near, is_searched, in_blocks = True, True, False

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        rank, extents = max(ranks), source.extents
        widths = core_widths(extents, rank)
        held = search_bytes(widths, extents, rank, LeastSquares())
        sketch = subspace_pass(source, widths, held + 16 * sum(ranks) * sum(extents))

        def memory(size: SlabSize) -> Memory:
            block, own = block_extents(size.extents, block_cells([widths])), sketch.memory(size)
            filling = 24 * math.prod(block) * loss.gaps
            return own._replace(scratch=own.scratch + filling + 24 * widths[0] * half_rows(block))

        return [replace(sketch, memory=memory)]

    def states(self, wanted: Wanted) -> list[Iterate]:
        problem, ranks, count, session, _ = wanted
        with wanted.own_run() as run, session.progress("Searching", None) as progress:
            sketch = _Sketch(run, problem, max(ranks), self.rng, progress)
            return [
                state
                for rank in reversed(ranks)
                for state in reversed(sketch.states(rank, count, len(ranks) == 1))
            ][::-1]


class _Sketch:
    """Improves the bases until the model of the highest rank is clear. Lower ranks share them."""

    _core: HeldTensor
    _found: dict[int, tuple[Found, bool]]

    def __init__(
        self, run: Run, problem: Problem, rank: int, rng: np.random.Generator, progress: Progress
    ) -> None:
        source, gaps = run.layout.source, problem.loss.gaps
        self._run, self._problem, self._rng, self._progress = run, problem, rng, progress
        self._share = 1 - source.survey.n_missing / source.n_cells if source.survey else 1.0
        self._widths, norm = core_widths(source.extents, rank), problem.loss.norm
        filling: Any = _FillingRun(run, self._share, self._widths)
        spaces, known = Subspaces(filling if gaps else run, self._widths, rng, norm), None
        if not spaces.is_whole:
            spaces.read(progress)
            spaces.step()
        for turn in range(1, _MOST_CORES[gaps] + 1):
            spaces.read(progress, last=turn == _MOST_CORES[gaps])
            margin = max(CLEAR, _FIRST_MARGIN / 16 ** (turn - 1))
            cells, ridge = np.ascontiguousarray(spaces.core), _ridge(problem) / self._share
            self._core = HeldTensor(cells, list(spaces.bases), ridge, 1 / self._share, margin)
            is_last = turn == _MOST_CORES[gaps] or (spaces.is_whole and not gaps)
            with task_setting(1):
                found, clear = searched(self._core, rank, rng, known, 1 + is_last)
            self._found = {rank: (found, clear)}
            if is_last or (clear and (turn > 1 or not gaps)):
                break
            known = self._core.outside(found).matrices
            filling.matrices = [known[0] * norm, *known[1:]]
            spaces.step()

    def states(self, rank: int, count: int, is_alone: bool) -> list[Iterate]:
        """Several ranks share the reads of their sweeps, so take no reads of their own here."""
        problem, core, rng = self._problem, self._core, self._rng
        with task_setting(1):
            found, clear = self._found.get(rank) or searched(core, rank, rng, None, _PATIENCE)
            best, tensor = core.outside(core.finished(found) if clear else found), core
        if is_polished := is_alone and (clear or _is_free(problem)):
            surface = Surface(self._slopes, self._share, _ridge(problem))
            best = gauss_newton(surface, best, _NEWTON_READS, WORTHWHILE / 3)
            # This model has the data's own slopes, so stands for it better than the core does.
            spans = [np.linalg.qr(matrix).Q for matrix in best.matrices]
            if not _is_free(problem) and math.prod(s.shape[1] for s in spans) <= core.cells.size:
                cells = model_cells([s.T @ m for s, m in zip(spans, best.matrices, strict=True)])
                tensor = HeldTensor(cells, spans, core.ridge)
        with task_setting(1):
            matrices = best.matrices
            if not _is_free(problem):
                matrices = constrained(tensor, matrices, clear, problem.constraints, rng)
            first, *others = _with_others(problem, matrices, core, count, rng)
        return [replace(first, promised=best.cost if is_polished else None), *others]

    def _slopes(self, matrices: Matrices) -> tuple[float, Matrices]:
        norm, a_pass = self._problem.loss.norm, Pass(block_slopes, add_arrays)
        arguments = (matrices, norm, block_cells([self._widths]), self._share < 1)
        *sums, squares = self._run.reduce(a_pass, *arguments, progress=self._progress)
        return (float(squares[0]), sums) if self._share < 1 else slopes_of(sums, matrices, 1.0)


def block_slopes(
    slabs: Iterator[DenseSlab], matrices: Matrices, norm: float, most_cells: int, gaps: bool
) -> list[np.ndarray]:
    """The MTTKRPs of the data over its norm. With gaps: the residual's, and its squared norm."""
    sums = [*(np.zeros(matrix.shape) for matrix in matrices), np.zeros(1)]
    for box, cells in blocks(slabs, most_cells):
        own = [matrix[side] for matrix, side in zip(matrices, box, strict=True)]
        if gaps:
            squares, parts = residual_slopes(cells, norm, own)
            sums[-1] += squares
        else:
            parts = [part / norm for part in all_mttkrps(cells, own)]
        for total, side, part in zip(sums, box, parts, strict=False):
            total[side] += part
    return sums


class _FillingRun:
    """A run whose passes see complete data: the model so far, and the residual made unbiased."""

    def __init__(self, run: Run, share: float, widths: tuple[int, ...]) -> None:
        self._run, self.layout = run, run.layout
        self._share, self._cells = share, block_cells([widths])
        self.matrices = [np.zeros((length, 1)) for length in run.layout.source.extents]

    def reduce(self, a_pass: Pass, *args: Any, progress: Progress | None = None) -> Any:
        filling = replace(a_pass, fold=functools.partial(fold_filled, a_pass.fold))
        own = (self.matrices, self._share, self._cells)
        return self._run.reduce(filling, *own, *args, progress=progress)


def fold_filled(
    fold: Callable, slabs: Iterator, matrices: Matrices, share: float, most_cells: int, *args: Any
) -> Any:
    def filled() -> Iterator[DenseSlab]:
        for box, cells in blocks(slabs, most_cells):
            own = [matrix[side] for matrix, side in zip(matrices, box, strict=True)]
            yield DenseSlab(box, _filled(cells, own, share))

    return fold(filled(), *args)


def _filled(cells: np.ndarray, matrices: Matrices, share: float) -> np.ndarray:
    """The model, and its residual on the observed cells over ``share``."""
    blend_observed(cells, model := model_cells(matrices), 1 / share, 1 - 1 / share, 1)
    return model


def _with_others(
    problem: Problem,
    first: Matrices,
    core: HeldTensor,
    count: int,
    rng: np.random.Generator,
    finish: Callable[[Found], Found] = lambda found: found,
) -> list[Iterate]:
    """After the ``first``, random starts. Free ones are fitted to the core, to spare reads."""
    rank, states = first[0].shape[1], [within(problem, first)]
    for _ in range(count - 1):
        if _is_free(problem):
            states.append(within(problem, finish(core.outside(raced(core, rank, rng, False)))[0]))
        else:
            drawn = [rng.random((length, rank)) for length in problem.extents]
            states.append(first_state(drawn, problem.constraints, FLOAT64))
    return states


def _is_free(problem: Problem) -> bool:
    return all(constraint.is_free for constraint in problem.constraints)


def _ridge(problem: Problem) -> float:
    ridge = problem.constraints[0].ridge(np.eye(1), False)
    return 0.0 if ridge is None else float(ridge[0])
