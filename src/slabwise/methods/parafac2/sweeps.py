"""PARAFAC2 as a `Sweep` of the CP loop (Kiers, ten Berge and Bro, 1999).

Slice k is ``P_k H diag(A[k]) Cᵀ``, where ``P_k`` has orthonormal columns. Given those, that is
CP of the slices ``P_kᵀ X_k``, with the factors A, H and C. So a read finds each ``P_k``, solves for
``A[k]``, and adds to the sums from which the loop updates H and C. No ``P_k`` is kept.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory
from slabwise.kernels.roots import polar_mixes
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.factors import Factor, gram_product
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.objective import Columns, Objective, Read, Sweep, Update
from slabwise.methods.cp.state import Iterate
from slabwise.store.sources import DenseSlab, DenseSource, Source

_READ = Read((1, 2) * 2, solves=True)  # H and C alternate on what one read has summed
_TURNS = 2  # of P_k and A[k], which need only a small Gram matrix
_LEAST_LOADING = 1e-4  # of a typical one. At 0, a component could never come back to a slice
_RUN_CELLS = 1 << 18


class DenseRun(NamedTuple):
    """Some slices, as (slices, rows, columns)."""

    slices: slice
    cells: np.ndarray

    def times(self, matrix: np.ndarray) -> np.ndarray:
        count, height, width = self.cells.shape
        return (self.cells.reshape(-1, width) @ matrix).reshape(count, height, -1)

    def add_back(self, scores: np.ndarray, out: np.ndarray) -> None:
        """``out += Σ X_kᵀ scores_k``."""
        out += self.cells.reshape(-1, self.cells.shape[2]).T @ scores.reshape(-1, scores.shape[2])

    def grams(self, scores: np.ndarray) -> np.ndarray:
        return scores.mT @ scores.copy()  # for one operand twice, NumPy takes a slower routine

    def add_sums(
        self, scores: np.ndarray, mixes: np.ndarray, a: np.ndarray, out: np.ndarray
    ) -> None:
        """``out[j, :, r] += Σ_k X_k[:, j]ᵀ scores_k mixes_k a[k, r]``."""
        projected = (scores @ mixes).mT @ self.cells
        out += (a.T @ projected.reshape(len(a), -1)).reshape(out.shape[::-1]).T


class SparseRun(NamedTuple):
    """The rows of some slices that have entries, over the ``columns`` that do."""

    slices: slice
    rows: sparse.csr_array
    columns: np.ndarray
    counts: np.ndarray

    def times(self, matrix: np.ndarray) -> np.ndarray:
        return self.rows @ matrix[self.columns]

    def add_back(self, scores: np.ndarray, out: np.ndarray) -> None:
        out[self.columns] += self.rows.T @ scores

    def grams(self, scores: np.ndarray) -> np.ndarray:
        bounds, (count, rank) = np.append(0, self.counts.cumsum()), scores.shape
        grams = np.empty((len(self.counts), rank, rank))
        for r in range(rank):
            owners = (scores[:, r], np.arange(count), bounds)
            grams[:, r] = sparse.csr_array(owners, (len(self.counts), count)) @ scores
        return grams

    def add_sums(
        self, scores: np.ndarray, mixes: np.ndarray, a: np.ndarray, out: np.ndarray
    ) -> None:
        a = np.repeat(a, self.counts, axis=0)
        for r in range(a.shape[1]):
            profile = np.vecdot(scores, np.repeat(mixes[:, :, r], self.counts, axis=0))
            out[self.columns, r] += self.rows.T @ (profile[:, None] * a)


def runs(slabs: Iterator[Any], rank: int) -> Iterator[Any]:
    """Whole slices, few enough to stay in the cache."""
    for slab in slabs:
        if isinstance(slab, DenseSlab):
            step, first = max(_RUN_CELLS // slab.cells[0].size, 1), slab.box[0].start
            for start in range(0, len(slab.cells), step):
                cells = np.ascontiguousarray(slab.cells[start : start + step])
                yield DenseRun(slice(first + start, first + start + len(cells)), cells)
            continue
        start, offsets, most = 0, slab.offsets, _RUN_CELLS // rank
        while start < len(offsets) - 1:
            stop = int(np.searchsorted(offsets, offsets[start] + most, "right")) - 1
            stop = max(min(stop, start + most // rank), start + 1)
            yield _sparse_run(slab, start, stop)
            start = stop


def _sparse_run(slab: Any, start: int, stop: int) -> SparseRun:
    offsets = slab.offsets[start : stop + 1] - slab.offsets[start]
    own = slice(slab.offsets[start], slab.offsets[stop])
    begins = np.ones(offsets[-1] + 1, bool)
    begins[1:-1] = np.diff(slab.coords[own, 0]) != 0
    begins[offsets] = True
    bounds, (columns, places) = (
        np.flatnonzero(begins),
        np.unique(slab.coords[own, 1], return_inverse=True),
    )
    rows = sparse.csr_array((slab.values[own], places, bounds), (len(bounds) - 1, len(columns)))
    slices = slice(slab.slices.start + start, slab.slices.start + stop)
    return SparseRun(slices, rows, columns, np.diff(np.searchsorted(bounds, offsets)))


def run_bytes(source: Source, size: SlabSize, width: int) -> int:
    """What a task holds for one run, with factors of this width."""
    if isinstance(source, DenseSource):
        cells = min(size.cells, max(_RUN_CELLS, source.n_cells // source.extents[0]))
        return 8 * (2 * cells + 10 * cells * width // source.extents[2])
    largest = int(np.diff(source.offsets).max())  # type: ignore[attr-defined]
    return (
        8 * 12 * min(size.cells * width + size.extents[0] * width**2, _RUN_CELLS + largest * width)
    )


class Projected(NamedTuple):
    """New rows of A, and ``sums[j, a, r] = Σ_k (P_kᵀ X_k)[a, j] A[k, r]``."""

    rows: list[tuple[slice, np.ndarray]]
    sums: np.ndarray


def _merged(left: Projected, right: Projected) -> Projected:
    return Projected(left.rows + right.rows, np.add(left.sums, right.sums, out=left.sums))


class _Turn(NamedTuple):
    mixes: list[np.ndarray]
    targets: np.ndarray
    rows: np.ndarray


class _RowSolver:
    """Updates the rows of A for some slices, of which it needs only ``(X_k C)ᵀ X_k C``."""

    def __init__(self, factors: Sequence[Factor], objective: Objective, update: Update) -> None:
        self._h, self._blocks, self._update = factors[1].matrix, objective.columns.blocks, update
        self._least = _LEAST_LOADING * np.sqrt(factors[0].gram.diagonal() / objective.extents[0])
        self._product = gram_product(factors, 0)

    def turned(self, grams: list[np.ndarray], rows: np.ndarray) -> _Turn:
        """The best ``P_k`` for ``rows``, and the best rows for those."""
        loadings = np.where(abs(rows) < self._least, np.copysign(self._least, rows), rows)
        turn = _Turn([], np.zeros(rows.shape), np.zeros(rows.shape))
        for block, gram in zip(self._blocks, grams, strict=True):
            mix, turn.targets[:, block] = polar_mixes(gram, loadings[:, block], self._h[:, block])
            turn.mixes.append(mix)
        self._update(turn.targets, rows, turn.rows)
        return turn

    def flipped(self, grams: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Each sign of a row has a minimum of its own, which no small step leaves. Try them."""
        best = self.turned(grams, self.turned(grams, rows).rows)
        for r in range(self._blocks[0].stop):
            trial = best.rows.copy()
            trial[:, [block.start + r for block in self._blocks]] *= -1
            other = self.turned(grams, self.turned(grams, trial).rows)
            for block in self._blocks:
                wins = self._energies(other, block) > (1 + 1e-9) * self._energies(best, block)
                best.rows[wins, block] = other.rows[wins, block]
                best.targets[wins, block] = other.targets[wins, block]
        return best.rows

    def _energies(self, turn: _Turn, block: slice) -> np.ndarray:
        """What the model explains of each slice."""
        rows = turn.rows[:, block]
        return np.vecdot(2 * turn.targets[:, block] - rows @ self._product[block, block], rows)


def project_slabs(
    norm: float,
    basis: np.ndarray | None,
    flips: bool,
    slabs: Iterator[Any],
    factors: Sequence[Factor],
    read: Read,
    objective: Objective,
    updater: Callable[..., Update],
) -> Projected:
    """With a ``basis``, the slabs' columns are coordinates in it."""
    (a, h, c), blocks = (factor.matrix for factor in factors), objective.columns.blocks
    c = (c if basis is None else basis.T @ c) / norm
    solver = _RowSolver(factors, objective, updater(factors, 0, objective))
    rows, sums = [], np.zeros((len(c), *h.shape))
    for run in runs(slabs, h.shape[1]):
        scores = run.times(c)
        grams = [run.grams(scores[..., block]) for block in blocks]
        new = solver.flipped(grams, a[run.slices]) if flips else a[run.slices]
        for _turn in range(_TURNS):
            mixes, _, new = solver.turned(grams, new)
        for block, mix in zip(blocks, mixes, strict=True):
            run.add_sums(scores[..., block], mix, new[:, block], sums[:, :, block])
        rows.append((run.slices, new))
    return Projected(rows, sums / norm)


def _sums(
    basis: np.ndarray | None,
    partial: Projected,
    factors: Sequence[Factor],
    read: Read,
    axis: int,
    objective: Objective,
) -> np.ndarray:
    if axis == 0:
        rows = aligned((objective.extents[0], objective.columns.width))
        for slices, own in partial.rows:
            rows[slices] = own
        return rows
    if axis == 1:
        c = factors[2].matrix
        return np.einsum("jar,jr->ar", partial.sums, c if basis is None else basis.T @ c)
    sums = np.einsum("jar,ar->jr", partial.sums, factors[1].matrix)
    return sums if basis is None else basis @ sums


def sweep_of(
    source: Source, norm: float, basis: np.ndarray | None, rank: int, columns: Columns, held: int
) -> Sweep:
    """``held`` counts the bytes that the fit keeps beside the sweep's own factors."""
    (count, _, length), width = source.extents, columns.width
    factors = 8 * width * (count + (length if basis is None else len(basis)))

    def memory(size: SlabSize) -> Memory:
        sums = 8 * length * rank * width
        return Memory(held + 5 * factors, sums, 2 * sums + run_bytes(source, size, width))

    return Sweep(
        functools.partial(project_slabs, norm, basis, False),
        _merged,
        memory,
        whole_slices=True,
        seconds_per_cell=(2e-10 if isinstance(source, DenseSource) else 1e-8) * width,
        reads=(_READ,),
        width=width,
        sums=functools.partial(_sums, basis),
    )


def with_flips(sweep: Sweep) -> Sweep:
    """The same sweep, which first tries other signs in each row of A."""
    norm, basis, _ = sweep.fold.args  # type: ignore[attr-defined]
    return replace(sweep, fold=functools.partial(project_slabs, norm, basis, True))


class FullMomentum(Momentum):
    """A moves on too. CP has no use for its old rows, but here they give the ``P_k``."""

    def arrival(self, before: Iterate, after: Iterate) -> Iterate:
        state = super().arrival(before, after)
        if state.previous is None:
            return state
        return replace(state, previous=[factor.matrix for factor in before.factors])
