"""Small solves, one for each row of a factor: minimise ``a G aᵀ - 2 a·m``, perhaps with ``a ≥ 0``.

``targets`` holds the rows ``m``, and ``rows`` the rows ``a``, which are changed in place. Either
all rows share ``G``, or each has its own, packed as ``gaps`` describes.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel

_LANES = 64  # rows that descend together, so that the innermost loops are vector operations
_SETTLED = 1e-30  # a pass that gains less than this share of the objective changes only rounding
# Makes a row with fewer cells than components solvable. One step of refinement removes its bias.
_DAMPING = 1e-10

_MATRIX, _ROWS = array(np.float64, 2, "A"), array(np.float64, 2, "A", writable=True)


def descend(gram: np.ndarray, targets: np.ndarray, rows: np.ndarray, passes: int) -> None:
    """HALS: scale each row to its best length, then take ``passes`` of coordinate descent."""
    _shared_kernel()(gram, targets, rows, passes)


def descend_each(
    grams: np.ndarray, ridge: np.ndarray, targets: np.ndarray, rows: np.ndarray, passes: int
) -> None:
    """`descend`, with ``G = grams[i] + diag(ridge)`` for row i."""
    _descent_kernel()(grams, ridge, targets, rows, passes)


def solve_each(
    grams: np.ndarray, ridge: np.ndarray, targets: np.ndarray, rows: np.ndarray, scales: np.ndarray
) -> None:
    """With no constraint, by Cholesky. Among equal solutions, ``Σ scales * a²`` is least."""
    _cholesky_kernel()(grams, ridge, targets, rows, scales)


@functools.cache
def _shared_kernel() -> Any:
    def descend_together(gram: Any, targets: Any, rows: Any, passes: int) -> None:
        rank = len(gram)
        a, m = np.zeros((rank, _LANES)), np.zeros((rank, _LANES))
        slope, along, square = np.empty(_LANES), np.empty(_LANES), np.empty(_LANES)
        for top in range(0, len(rows), _LANES):
            count = min(_LANES, len(rows) - top)
            for i in range(count):
                along[i] = square[i] = 0.0
                for r in range(rank):
                    a[r, i], m[r, i] = rows[top + i, r], targets[top + i, r]
            for r in range(rank):
                for s in range(rank):
                    entry = gram[r, s]
                    for i in range(count):
                        square[i] += entry * a[r, i] * a[s, i]
                for i in range(count):
                    along[i] += a[r, i] * m[r, i]
            for r in range(rank):
                for i in range(count):
                    a[r, i] *= max(along[i], 0.0) / square[i] if square[i] > 0 else 0.0
            for _ in range(passes):
                for r in range(rank):
                    inverse = 1 / gram[r, r] if gram[r, r] > 0 else 0.0
                    for i in range(count):
                        slope[i] = m[r, i]
                    for s in range(rank):
                        entry = gram[r, s] if s != r else 0.0
                        for i in range(count):
                            slope[i] -= entry * a[s, i]
                    for i in range(count):
                        a[r, i] = slope[i] * inverse if slope[i] > 0 else 0.0
            for i in range(count):
                for r in range(rank):
                    rows[top + i, r] = a[r, i]

    return compile_kernel(descend_together, (_MATRIX, _MATRIX, _ROWS, types.int64))


@functools.cache
def _descent_kernel() -> Any:
    def descend_singly(grams: Any, ridge: Any, targets: Any, rows: Any, passes: int) -> None:
        rank = len(ridge)
        gram, a = np.empty((rank, rank)), np.empty(rank)
        for i in range(len(rows)):
            along = square = 0.0
            for r in range(rank):
                for s in range(r + 1):
                    entry = grams[i, r * (r + 1) // 2 + s] + (ridge[r] if s == r else 0.0)
                    gram[r, s] = gram[s, r] = entry
                    square += (1 if s == r else 2) * entry * rows[i, r] * rows[i, s]
                along += rows[i, r] * targets[i, r]
            for r in range(rank):
                a[r] = rows[i, r] * max(along, 0.0) / square if square > 0 else 0.0
            for _ in range(passes):
                gained = size = 0.0
                for r in range(rank):
                    before, slope, a[r] = a[r], targets[i, r], 0.0
                    for s in range(rank):
                        slope -= gram[r, s] * a[s]
                    a[r] = slope / gram[r, r] if slope > 0 and gram[r, r] > 0 else 0.0
                    gained += gram[r, r] * (a[r] - before) ** 2
                    size += gram[r, r] * a[r] ** 2
                if gained <= _SETTLED * size:
                    break
            for r in range(rank):
                rows[i, r] = a[r]

    arguments = (_MATRIX, array(np.float64, 1), _MATRIX, _ROWS, types.int64)
    return compile_kernel(descend_singly, arguments)


@functools.cache
def _cholesky_kernel() -> Any:
    def solve_singly(grams: Any, ridge: Any, targets: Any, rows: Any, scales: Any) -> None:
        rank = len(ridge)
        lower, inverses, a = np.empty((rank, rank)), np.empty(rank), np.empty(rank)
        for i in range(len(rows)):
            damping = 0.0
            for r in range(rank):
                if scales[r] > 0:
                    damping = max(damping, _DAMPING * grams[i, r * (r + 3) // 2] / scales[r])
            for r in range(rank):
                rows[i, r] = 0.0
                for s in range(r + 1):
                    entry = grams[i, r * (r + 1) // 2 + s]
                    for t in range(s):
                        entry -= lower[r, t] * lower[s, t]
                    if s < r:
                        lower[r, s] = entry * inverses[s]
                entry += ridge[r] + damping * scales[r]
                inverses[r] = 1 / np.sqrt(entry) if entry > 0 else 0.0
            for _ in range(2):
                for r in range(rank):
                    entry = targets[i, r] + damping * scales[r] * rows[i, r]
                    for s in range(r):
                        entry -= lower[r, s] * a[s]
                    a[r] = entry * inverses[r]
                for r in range(rank - 1, -1, -1):
                    rows[i, r] = a[r] * inverses[r]
                    for s in range(r):
                        a[s] -= lower[r, s] * rows[i, r]

    vector = array(np.float64, 1)
    return compile_kernel(solve_singly, (_MATRIX, vector, _MATRIX, _ROWS, vector))
