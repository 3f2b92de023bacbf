"""The passes over the rows, and the memory that they take.

A fit takes one of two. *By panels*, a kernel folds dense rows into a QR factor, which keeps every
digit. *By products*, the work is linear in the non-zeros, a row may have several margins, and the
Hessian comes from a Gram matrix.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from slabwise.engine.passes import Memory, Pass
from slabwise.kernels.regression import COLUMN_BYTES, Coding, add_rows, add_sparse_rows
from slabwise.methods.regress.curvature import factor_of_gram, triangular
from slabwise.methods.regress.design import scales_and_offsets
from slabwise.methods.regress.losses import RegressionLoss
from slabwise.store.rows import RowSlab, as_csr
from slabwise.store.sources import SparseSlab

_BLOCK_CELLS = 1 << 16  # of rows that NumPy converts or sums at a time
_DENSE_SHARE = 8  # BLAS is quicker than a sparse product once one cell in this many is filled


class LossSums(NamedTuple):
    """The outputs of ``add_rows``. By products, ``square`` is a Gram matrix and not a factor."""

    totals: np.ndarray
    gradient: np.ndarray
    square: np.ndarray
    is_gram: bool

    def factor(self, loss: RegressionLoss) -> np.ndarray:
        is_ready = not (self.is_gram and len(self.square))
        return self.square if is_ready else factor_of_gram(loss.hessian(self.square))


def sums_pass(
    width: int, loss: RegressionLoss, by_products: bool, with_factor: bool, sample_bytes: int
) -> Pass[LossSums]:
    """The pass of a design of ``width`` columns, with or without room for the Hessian."""
    size = width * loss.n_roots
    square = 8 * (size + 1) ** 2 * with_factor
    if by_products:
        scratch = 48 * _product_cells(size) + 5 * square + 64 * _BLOCK_CELLS * with_factor
    else:
        scratch = (COLUMN_BYTES + 1024) * (width + 3) + 32 * max(_BLOCK_CELLS, width)
    vectors = 512 * size + 256 * width  # the solver's, and the coefficients' names
    memory = Memory(16 * square + vectors + 2 * sample_bytes, square + 16 * size, scratch)
    fold, seconds = (_by_products, 4e-9 * loss.n_margins) if by_products else (_by_panels, 2e-9)
    return Pass(fold, _merged, lambda _: memory, seconds_per_cell=seconds)


def _merged(left: LossSums, right: LossSums) -> LossSums:
    (loss, least, most), (more, low, high) = left.totals, right.totals
    totals = np.array([loss + more, min(least, low), max(most, high)])
    if left.is_gram or not len(left.square):
        square = left.square + right.square
    else:
        square = triangular(np.vstack([left.square, right.square]))
    return LossSums(totals, left.gradient + right.gradient, square, left.is_gram)


def _no_sums(size: int, side: int, is_gram: bool) -> LossSums:
    totals = np.array([0, math.inf, -math.inf])
    return LossSums(totals, np.zeros(size), np.zeros((side, side)), is_gram)


def _by_panels(
    slabs: Iterable[RowSlab],
    coding: Coding,
    loss: RegressionLoss,
    theta: np.ndarray,
    with_factor: bool,
) -> LossSums:
    sums = _no_sums(len(theta), (len(theta) + 1) * with_factor, is_gram=False)
    for slab in slabs:
        is_sparse = isinstance(slab.x, SparseSlab)
        is_ready = not is_sparse and slab.x.dtype == np.float64 and slab.x.flags.aligned
        n_rows = _BLOCK_CELLS if is_ready else max(_BLOCK_CELLS // len(theta), 128 * is_sparse, 1)
        for x, y, weights in _blocks(slab, n_rows, math.inf):
            cells = as_csr(x, len(coding.shifts)).toarray() if is_sparse else _floats(x)
            targets = _floats(loss.targets(y))
            add_rows(cells, targets, weights, coding, loss.positive, theta, *sums[:3])
    return sums


def _floats(array: np.ndarray) -> np.ndarray:
    return np.require(array, np.float64, ["A", "E"])


def _by_products(
    slabs: Iterable[RowSlab],
    coding: Coding,
    loss: RegressionLoss,
    theta: np.ndarray,
    with_factor: bool,
) -> LossSums:
    if loss.n_margins == 1 and not with_factor:
        return _by_entries(slabs, coding, loss, theta)
    width, slopes = len(theta) // loss.n_margins, slice(coding.intercept, None)
    size, scales = width * loss.n_roots, scales_and_offsets(coding, width)[0]
    sums = _no_sums(len(theta), size * with_factor, is_gram=True)
    coefficients, gradient = theta.reshape(-1, width) * scales, sums.gradient.reshape(-1, width)
    cells = max(_BLOCK_CELLS, size**2 // 8) // loss.n_roots if with_factor else _product_cells(size)
    for z, y, weights in _design_blocks(slabs, coding, width, cells, 2 * loss.n_roots):
        margins = (z @ coefficients[:, slopes].T).T
        margins = np.add(margins, coefficients[:, :1] * coding.intercept, order="C")
        terms = loss.terms(margins, loss.targets(y))
        residuals = terms.residuals if weights is None else terms.residuals * weights
        sums.totals[0] += np.sum(terms.losses if weights is None else terms.losses * weights)
        sums.totals[1:] = min(sums.totals[1], terms.least), max(sums.totals[2], terms.most)
        gradient[:, : coding.intercept] += residuals.sum(axis=1, keepdims=True)
        gradient[:, slopes] += (_transposed(z) @ residuals.T).T
        if with_factor:
            roots = terms.roots * (np.ones(len(y)) if weights is None else np.sqrt(weights))
            sums.square[:] += _gram(z, roots, scales)
    gradient *= scales
    return sums


def _by_entries(
    slabs: Iterable[RowSlab], coding: Coding, loss: RegressionLoss, theta: np.ndarray
) -> LossSums:
    """The loss and the gradient of one margin, whose design is sparse if it goes by products."""
    width, first, n = len(theta), int(coding.intercept), len(coding.scales)
    sums, pairs = _no_sums(width, 0, is_gram=True), np.zeros((width - first + 1, 2))
    pairs[:-1, 0], pairs[-1, 0] = theta[first:], theta[:first].sum()
    pairs[:n, 0] *= coding.scales
    for z, y, weights in _design_blocks(slabs, coding, width, _product_cells(width), 2):
        add_sparse_rows(z, _floats(loss.targets(y)), weights, loss.positive, pairs, sums.totals)
    sums.gradient[first:], sums.gradient[:first] = pairs[:-1, 1], pairs[-1, 1]
    sums.gradient[first : first + n] *= coding.scales
    return sums


def _product_cells(size: int) -> int:
    """Each block adds up a whole gradient, so must hold several times as many cells."""
    return max(_BLOCK_CELLS, 8 * size)


def _gram(z: Any, roots: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Of the rows ``roots ⊗ (scales * [1, z])``, where the 1 is there if ``scales`` has room."""
    ones = np.ones((z.shape[0], len(scales) - z.shape[1]))
    if sparse.issparse(z) and _DENSE_SHARE * z.nnz < math.prod(z.shape):
        z = sparse.hstack([sparse.csr_array(ones), z], "csr") @ sparse.diags_array(scales)
        rows = sparse.hstack([sparse.diags_array(root) @ z for root in roots], "csr")
        return np.asarray((rows.T @ rows).toarray())
    z = np.hstack([ones, z.toarray() if sparse.issparse(z) else z]) * scales
    rows = (roots.T[:, :, None] * z[:, None]).reshape(len(z), -1)
    return rows.T @ rows


def _column_sums(slabs: Iterable[RowSlab], coding: Coding, width: int) -> np.ndarray:
    """The weighted sums of the design's columns, and of their squares, as two rows."""
    sums, scales = np.zeros((2, width)), scales_and_offsets(coding, width)[0][coding.intercept :]
    for z, y, weights in _design_blocks(slabs, coding, width, max(_BLOCK_CELLS, 2 * width), 1):
        weights = np.ones(len(y)) if weights is None else weights
        sums[:, : coding.intercept] += weights.sum()
        sums[0, coding.intercept :] += (_transposed(z) @ weights) * scales
        if sparse.issparse(z):
            z.data = np.square(z.data * scales.take(z.indices))
        else:
            z = np.square(z * scales)
        sums[1, coding.intercept :] += _transposed(z) @ weights
    return sums


MOMENTS: Pass[Any] = Pass(_column_sums, np.add)


def _blocks(slab: RowSlab, n_rows: int, n_cells: float) -> Iterator[RowSlab]:
    """Runs of rows that keep to both limits, as far as whole rows can."""
    start = 0
    while start < len(slab.y):
        if isinstance(slab.x, SparseSlab):
            reach = slab.x.offsets[start] + min(n_cells, len(slab.x.values))
            count = int(np.searchsorted(slab.x.offsets, reach, "right")) - 1 - start
        else:
            count = int(min(n_cells / slab.x.shape[1], n_rows))
        yield slab.part(slice(start, start := start + max(min(count, n_rows), 1)))


def _design_blocks(
    slabs: Iterable[RowSlab], coding: Coding, width: int, n_cells: int, cells_a_row: int
) -> Iterator[tuple[Any, np.ndarray, np.ndarray | None]]:
    """The design, dense or sparse, shifted but not scaled, and without the intercept."""
    n, width, is_shifted = len(coding.shifts), width - coding.intercept, coding.shifts.any()
    for slab in slabs:
        for x, y, weights in _blocks(slab, n_cells // cells_a_row, n_cells):
            if isinstance(x, SparseSlab):
                z = as_csr(x, width)
                z.data = z.data - coding.shifts.take(z.indices) if is_shifted else z.data
            else:
                z = x[:, :n] - coding.shifts
                z = _with_dummies(z, x[:, n:], coding, width) if len(coding.starts) else z
            yield z, y, weights


def _with_dummies(numbers: np.ndarray, codes: np.ndarray, coding: Coding, width: int) -> Any:
    places = coding.dummies[codes.astype(np.int64) + coding.starts] - coding.intercept
    columns = np.hstack([np.broadcast_to(np.arange(numbers.shape[1]), numbers.shape), places])
    values, listed = np.hstack([numbers, np.ones(places.shape)]), columns >= 0
    offsets = np.append(0, listed.sum(axis=1).cumsum())
    return sparse.csr_array((values[listed], columns[listed], offsets), (len(values), width))


def _transposed(z: Any) -> Any:
    if not sparse.issparse(z):
        return z.T
    matrix = sparse.csc_array(z.shape[::-1])
    matrix.indptr, matrix.indices, matrix.data = z.indptr, z.indices, z.data
    return matrix
