"""An array in memory, multiplied by a matrix along each of several axes.

A matrix is (the axis's length, its new length). Results keep the order of the axes, but may lie in
memory in any order.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from slabwise.kernels.dense import slice_products
from slabwise.kernels.rows import MAX_WIDTH, aligned, padded

_TUNED_CELLS = 1 << 18  # a smaller product is not worth compiling a kernel for
_SHORT = 8  # a loop of products over fewer contiguous cells than this loses to a copy


def cheapest_order(lengths: Sequence[int], widths: Mapping[int, int]) -> list[int]:
    """The axes of ``widths`` in the order with the fewest flops. Those that shrink come first.

    Swapping two neighbours shows that the key is ``1 / length - 1 / width``.
    """
    return sorted(widths, key=lambda axis: (1 / lengths[axis] - 1 / widths[axis], -axis))


def largest_step(lengths: Sequence[int], widths: Sequence[int]) -> int:
    """A bound on the cells of any step of a chain, on an array of at most these lengths."""
    cells = math.prod(lengths)
    shrunk = (
        cells // length * width
        for length, width in zip(lengths, widths, strict=True)
        if width < length
    )
    return max(math.prod(widths), *shrunk, 0)


def chain(x: np.ndarray, matrices: Mapping[int, np.ndarray] | Iterable[np.ndarray]) -> np.ndarray:
    """``x`` times a matrix along each axis, or along each axis that the mapping names."""
    by_axis = matrices if isinstance(matrices, Mapping) else dict(enumerate(matrices))
    for axis in cheapest_order(x.shape, {axis: m.shape[1] for axis, m in by_axis.items()}):
        x = along(x, by_axis[axis], axis)
    return x


def along(x: np.ndarray, matrix: np.ndarray, axis: int, *, tuned: bool = True) -> np.ndarray:
    """``result[..., l, ...] = Σ_i x[..., i, ...] matrix[i, l]``, in float64.

    Unless ``tuned``, no kernel is compiled for this width.
    """
    order = sorted(range(x.ndim), key=lambda n: -x.strides[n])
    place, (length, width) = order.index(axis), matrix.shape
    inner = math.prod(x.shape[n] for n in order[place + 1 :])
    last = [*order[:place], *order[place + 1 :], axis]
    if 1 < inner < _SHORT:
        order, inner = last, 1
    cells = np.require(x.transpose(order), np.float64, ("C", "A")).reshape(-1, length, inner)
    if tuned and x.size >= _TUNED_CELLS and width <= MAX_WIDTH and length >= max(2 * width, _SHORT):
        order, product = last, _tuned(cells, matrix)
    else:
        product = cells[:, :, 0] @ matrix if inner == 1 else matrix.T @ cells
    shape = [width if n == axis else x.shape[n] for n in order]
    return product.reshape(shape).transpose([order.index(n) for n in range(x.ndim)])


def _tuned(cells: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """(outer, length, inner) to (outer, inner, width)."""
    (outer, length, inner), weights = cells.shape, padded(matrix, np.float64)
    out = aligned((outer, inner, weights.shape[1]), zero=False)
    if inner == 1:
        slice_products(cells.reshape(1, outer, length), weights, out, transposed=False)
    else:
        slice_products(cells, weights, out, transposed=True)
    return out[:, :, : matrix.shape[1]]


def unfolded(x: np.ndarray, axis: int) -> np.ndarray:
    """The matrix with a row for each index of ``axis``."""
    return np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
