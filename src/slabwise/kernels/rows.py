"""The layout of factor matrices inside kernels: rows padded with zeros, and aligned."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

MAX_WIDTH = 64  # wider matrices go through a kernel in panels of this many columns
_CACHE_LINE = 64
_GRAM_ROWS = 512


def padded_width(rank: int) -> int:
    """The row width for ``rank`` columns: whole cache lines, or an even share of one."""
    return 4 if rank <= 4 else -(-rank // 8) * 8


def panels(width: int) -> list[tuple[slice, int]]:
    """The column ranges, and their widths, in which kernels take a matrix."""
    starts = range(0, width, MAX_WIDTH)
    return [(slice(start, start + MAX_WIDTH), min(MAX_WIDTH, width - start)) for start in starts]


def aligned(
    shape: tuple[int, ...], dtype: DTypeLike = np.float64, *, zero: bool = True
) -> np.ndarray:
    """An array that starts on a cache line, so that a row touches as few lines as it can."""
    n_bytes = np.dtype(dtype).itemsize
    for length in shape:
        n_bytes *= length
    raw = (np.zeros if zero else np.empty)(n_bytes + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def padded(matrix: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A copy of ``matrix`` in the kernels' layout."""
    n_rows, rank = matrix.shape
    result = aligned((n_rows, padded_width(rank)), dtype)
    result[:, :rank] = matrix
    return result


def realigned(matrix: np.ndarray) -> np.ndarray:
    """``matrix``, or a copy if it does not start on a cache line."""
    if matrix.ctypes.data % _CACHE_LINE == 0 and matrix.flags.c_contiguous:
        return matrix
    result = aligned(matrix.shape, matrix.dtype, zero=False)
    result[...] = matrix
    return result


def gram_of(factor: np.ndarray) -> np.ndarray:
    """``factorᵀ factor`` in float64, so that it hardly depends on how the rows are shared out."""
    gram = np.zeros((factor.shape[1],) * 2)
    for start in range(0, len(factor), _GRAM_ROWS):
        block = factor[start : start + _GRAM_ROWS].astype(np.float64, copy=False)
        gram += block.T @ block
    return gram


def khatri_rao(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """``result[(i, j, ...), :] = A[i] * B[j] * ...``, with the last index running fastest.

    Stacks of matrices give a stack of products.
    """
    result = matrices[0]
    for matrix in matrices[1:]:
        result = result[..., None, :] * matrix[..., None, :, :]
        result = result.reshape(*result.shape[:-3], -1, matrix.shape[-1])
    return result
