"""Inverse square roots of many small matrices, by Jacobi rotations of several at a time.

LAPACK spends most of its time on calls at this size, and cannot use vector registers across them.
"""

import functools
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel

_LANES = 64
_MOST_SWEEPS = 30
_DIAGONAL = 1e-28  # the squares off the diagonal, of a matrix whose trace is 1
_NOTHING = 1e-14  # an eigenvalue under this share of the trace counts as 0


def inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """The root of the pseudo-inverse of each positive semi-definite ``matrices[:, :, k]``."""
    rank, _, count = matrices.shape
    roots, work = np.empty(matrices.shape), np.zeros((2 * rank, rank, _LANES))
    for start in range(0, count, 16 * _LANES):  # the kernel takes whole lanes
        own = matrices[:, :, start : start + 16 * _LANES]
        traces = np.einsum("rrk->k", own)
        scales = 1 / np.where(traces > 0, traces, np.inf)
        both = np.zeros((2, rank, rank, -(-len(traces) // _LANES) * _LANES))
        np.multiply(own, scales, out=both[0, :, :, : len(traces)])
        _kernel()(both[0], work, both[1])
        roots[:, :, start : start + len(traces)] = both[1, :, :, : len(traces)] * np.sqrt(scales)
    return roots


@functools.cache
def _kernel() -> Any:
    def jacobi(matrices: Any, work: Any, roots: Any) -> None:
        """``work`` has the matrices on top of their eigenvectors."""
        rank, cos, sin = len(matrices), np.empty(_LANES), np.empty(_LANES)
        for top in range(0, matrices.shape[2], _LANES):
            for p in range(rank):
                for q in range(rank):
                    for k in range(_LANES):
                        work[p, q, k], work[rank + p, q, k] = matrices[p, q, top + k], p == q
            for _ in range(_MOST_SWEEPS):
                off = 0.0
                for p in range(rank):
                    for q in range(p):
                        for k in range(_LANES):
                            off += work[p, q, k] ** 2
                if not off > _DIAGONAL:
                    break
                for p in range(rank):
                    for q in range(p):
                        for k in range(_LANES):
                            gap, twice = work[q, q, k] - work[p, p, k], 2 * work[p, q, k]
                            root = np.sqrt(gap * gap + twice * twice) + 1e-150
                            tan = twice / (gap + (root if gap >= 0 else -root))
                            tan = tan if abs(twice) > 1e-30 else 0.0  # no slow subnormal numbers
                            cos[k] = 1 / np.sqrt(1 + tan * tan)
                            sin[k] = tan * cos[k]
                        for i in range(3 * rank):
                            a = work[i, p] if i < 2 * rank else work[p, i - 2 * rank]
                            b = work[i, q] if i < 2 * rank else work[q, i - 2 * rank]
                            for k in range(len(a)):
                                x, y = a[k], b[k]
                                a[k], b[k] = cos[k] * x - sin[k] * y, sin[k] * x + cos[k] * y
            for r in range(rank):
                for k in range(_LANES):
                    cos[k] = 1 / np.sqrt(work[r, r, k]) if work[r, r, k] > _NOTHING else 0.0
                for p in range(rank):
                    for q in range(rank):
                        a, b, out = work[rank + p, r], work[rank + q, r], roots[p, q, top:]
                        for k in range(len(a)):
                            out[k] += a[k] * b[k] * cos[k]

    out = array(np.float64, 3, writable=True)
    return compile_kernel(
        jacobi, (array(np.float64, 3), out, out), fastmath={"reassoc", "contract"}
    )
