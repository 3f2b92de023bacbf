"""A model's factors as the loop holds them, and what their Gram matrices tell."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.engine.blocks import BlockMatrix, by_blocks, over_blocks, widened
from slabwise.engine.threads import BLOCK_ROWS, by_row_blocks
from slabwise.kernels.rows import aligned, padded, padded_width, realigned
from slabwise.store.matrices import column_products, squared_lengths

FLOAT64 = np.dtype(np.float64)
LEAST_SHARE = 1e-30
_DEGENERATE = -0.85  # the customary bound on the product of cosines
_NEGLIGIBLE = 1e-3  # of the largest weight


class Factor(NamedTuple):
    """A factor in the kernels' layout, of a model of the data divided by its norm.

    Columns are not normalised between sweeps: that would cost a pass over each long factor, and
    changes no iterate. The factor that a sweep updates last has an ``overlap``: the column sums
    of the factor times the sums that it came from. In a sharded fit, ``matrix`` is a `BlockMatrix`.
    """

    matrix: np.ndarray
    gram: np.ndarray
    overlap: np.ndarray | None = None

    def __reduce__(self) -> tuple:
        return _received, tuple(self)


def _received(matrix: np.ndarray, *rest: Any) -> Factor:
    """A factor from the network lies wherever its message did, which slows the kernels."""
    return Factor(realigned(matrix) if isinstance(matrix, np.ndarray) else matrix, *rest)


def with_gram(matrix: np.ndarray, span: int | None = None) -> Factor:
    """``matrix``, with the Gram matrix of its first ``span`` columns, or of all."""
    if isinstance(matrix, BlockMatrix):
        return Factor(matrix, matrix.gram[:span, :span])
    if len(matrix) <= BLOCK_ROWS:
        return Factor(matrix, gram_of(matrix[:, :span]))
    grams = by_row_blocks(lambda rows: gram_of(matrix[rows, :span]), len(matrix))
    return Factor(matrix, functools.reduce(np.add, grams))


def as_factor(matrix: np.ndarray, dtype: DTypeLike = FLOAT64) -> Factor:
    """A copy of a (length, rank) matrix."""
    return with_gram(laid_out(matrix, dtype))


def laid_out(matrix: Any, dtype: DTypeLike = FLOAT64) -> Any:
    """A copy in the kernels' layout. Blocks never change, so need no copy."""
    if isinstance(matrix, BlockMatrix):
        return widened(matrix, padded_width(matrix.shape[1]))
    return padded(matrix, dtype)


def extremes(matrix: Any) -> np.ndarray:
    """For each column, its largest entry, and minus its least."""
    return over_blocks(_extremes, matrix, merge=np.maximum)


def _extremes(rows: np.ndarray) -> np.ndarray:
    return np.array([rows.max(axis=0), -rows.min(axis=0)])


def matrices_of(factors: Sequence[Factor], rank: int) -> list[np.ndarray]:
    """Views without the padding."""
    return [factor.matrix[:, :rank] for factor in factors]


def gram_of(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64, copy=False)
    return rows.mT @ rows


def overlap_of(sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.einsum("...ir,...ir->...r", sums, rows.astype(np.float64, copy=False))


def gram_product(factors: Sequence[Factor], skip: int | None = None) -> np.ndarray:
    return functools.reduce(np.multiply, (f.gram for n, f in enumerate(factors) if n != skip))


def column_lengths(factors: Sequence[Factor], rank: int) -> np.ndarray:
    """The norm of each column, as (factor, component)."""
    return np.sqrt([factor.gram.diagonal()[:rank] for factor in factors])


def unit_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A padded copy with columns of norm 1, and the logarithms of the norms that they had.

    It takes columns of any scale, whose squares may overflow.
    """
    columns = laid_out(matrix)
    peaks = extremes(columns).max(axis=0)
    columns = by_blocks(_divided, columns, np.where(peaks > 0, peaks, 1))
    lengths = np.where(peaks > 0, np.sqrt(squared_lengths(columns)), 1)
    columns /= lengths
    return columns, np.log(np.where(peaks > 0, peaks, LEAST_SHARE)) + np.log(lengths)


def _divided(rows: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    return np.divide(rows, peaks, out=rows)


def directions(matrices: np.ndarray) -> np.ndarray:
    """A matrix, or a stack of them, with its non-zero columns scaled to norm 1."""
    lengths = np.sqrt(squared_lengths(matrices))[..., None, :]
    return matrices / np.where(lengths > 0, lengths, 1)


def rescaled(factors: Sequence[Factor], lengths: np.ndarray) -> list[Factor]:
    """Copies whose non-zero columns have these ``lengths``, as (factor, component)."""
    rank = lengths.shape[1]
    scales, now = np.zeros((len(factors), len(factors[0].gram))), column_lengths(factors, rank)
    np.divide(lengths, now, out=scales[:, :rank], where=now > 0)
    result = []
    for factor, scale in zip(factors, scales, strict=True):
        matrix = factor.matrix
        out = (
            None
            if isinstance(matrix, BlockMatrix)
            else aligned(matrix.shape, matrix.dtype, zero=False)
        )
        matrix = np.multiply(matrix, scale, out=out, casting="same_kind")
        result.append(Factor(matrix, factor.gram * scale * scale[:, None]))
    return result


def balanced(factors: Sequence[Factor], rank: int, fixed: Any = False) -> list[Factor]:
    """The same model with each weight spread evenly over the modes.

    The factors that are marked as ``fixed`` keep their columns even at a weight of 0.
    """
    lengths = column_lengths(factors, rank)
    even = (lengths ** (1 / len(factors))).prod(axis=0)
    return rescaled(factors, np.where(np.reshape(fixed, (-1, 1)) & (even == 0), lengths, even))


def match_of(a: Sequence[Factor], b: Sequence[Factor], rank_a: int, rank_b: int) -> float:
    """The mean, over the best pairing of components, of the product of |cosine| over modes."""
    return float(best_pairs(a, b, rank_a, rank_b)[1].mean())


def best_pairs(
    a: Sequence[Factor], b: Sequence[Factor], rank_a: int, rank_b: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each component of ``a`` that has one, its partner in ``b``, and their match."""
    from scipy.optimize import linear_sum_assignment

    products = np.ones((rank_a, rank_b))
    for left, right in zip(a, b, strict=True):
        lengths = column_lengths([left], rank_a).T * column_lengths([right], rank_b)
        cross = over_blocks(_cross, left.matrix[:, :rank_a], right.matrix[:, :rank_b])
        products *= np.abs(cross) / np.where(lengths > 0, lengths, np.inf)
    pairs = linear_sum_assignment(products, maximize=True)
    return pairs[1], np.minimum(products[pairs], 1.0)


def _cross(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.T @ right


def cancelling_pair(
    weights: np.ndarray, factors: Sequence[np.ndarray]
) -> tuple[int, int, float] | None:
    """The two components that cancel most and their cosine, if that is degenerate.

    A matrix has none such, as its components can be rotated at will.
    """
    if len(factors) == 2:
        return None
    counted = weights > _NEGLIGIBLE * weights.max()
    products = functools.reduce(np.multiply, map(column_products, factors))
    scales = counted / np.sqrt(np.maximum(products.diagonal(), LEAST_SHARE))
    cosines = products * np.outer(scales, scales)
    first, second = sorted(divmod(int(cosines.argmin()), len(weights)))
    cosine = float(cosines[first, second])
    return (first, second, cosine) if cosine < _DEGENERATE else None
