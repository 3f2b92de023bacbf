"""How alike components are: those of two models, or of one."""

import functools
from collections.abc import Sequence

import numpy as np

from slabwise.methods.cp.update import Factor, column_lengths

_DEGENERATE = -0.85  # the customary bound on the product of cosines
_NEGLIGIBLE = 1e-3  # of the largest weight


def match_of(a: Sequence[Factor], b: Sequence[Factor], rank_a: int, rank_b: int) -> float:
    """The mean, over the best pairing of components, of the product of |cosine| over modes."""
    from scipy.optimize import linear_sum_assignment

    products = np.ones((rank_a, rank_b))
    for left, right in zip(a, b, strict=True):
        lengths = column_lengths([left], rank_a).T * column_lengths([right], rank_b)
        cross = left.matrix[:, :rank_a].T @ right.matrix[:, :rank_b]
        products *= np.abs(cross) / np.where(lengths > 0, lengths, np.inf)
    return min(float(products[linear_sum_assignment(products, maximize=True)].mean()), 1.0)


def cancelling_pair(
    weights: np.ndarray, factors: Sequence[np.ndarray]
) -> tuple[int, int, float] | None:
    """The two components that cancel most and their cosine, if that is degenerate.

    ``factors`` have unit columns. A matrix has none such, as its components can be rotated at will.
    """
    if len(factors) == 2:
        return None
    counted = weights > _NEGLIGIBLE * weights.max()
    cosines = functools.reduce(np.multiply, (f.T @ f for f in factors)) * np.outer(counted, counted)
    first, second = sorted(divmod(int(cosines.argmin()), len(weights)))
    cosine = float(cosines[first, second])
    return (first, second, cosine) if cosine < _DEGENERATE else None
