"""The Hessian as a triangular factor: solves, variances, and the columns that are collinear."""

import numpy as np
from scipy import linalg

# Rounding leaves about 1e-15 of an exact dependence. NIST's Filip, which has full rank, has 6e-10.
_NEGLIGIBLE = 3e-12
_NEGLIGIBLE_SQUARE = 1e-13  # what rounding leaves of one in a Gram matrix, with room to spare
_INVOLVED = 1e-8


def triangular(matrix: np.ndarray) -> np.ndarray:
    """The R of its QR."""
    return np.asarray(np.linalg.qr(matrix, "r"))


def factor_of_gram(gram: np.ndarray) -> np.ndarray:
    """The factor that the kernel would give, with exact zeros for what is lost in the rounding."""
    factor, sizes = np.zeros((len(gram) + 1,) * 2), np.sqrt(gram.diagonal())
    if not np.isfinite(gram).all():
        return factor + np.nan
    sizes[sizes == 0] = 1
    unit = gram / sizes / sizes[:, None]
    upper, failed = linalg.lapack.dpotrf(unit)
    if failed or upper.diagonal().min() < 1e-3:
        upper, pivots, rank, _ = linalg.lapack.dpstrf(unit, _NEGLIGIBLE_SQUARE)
        upper = triangular(np.triu(upper)[: max(rank, 1), np.argsort(pivots)])
    factor[: len(upper), :-1] = upper * sizes
    return factor


class HessianFactor:
    """From the kernel's ``factor``, the roots of the ridge, and the columns' ``offsets``.

    ``offsets`` has a row for each margin. Each column of ``null`` is a change of the coefficients
    that changes no margin. For each of those, one column is left out of the solves.
    """

    def __init__(self, factor: np.ndarray, roots: np.ndarray, offsets: np.ndarray) -> None:
        self.factor, self._offsets, width = factor, offsets, len(roots)
        # A cell's rounding is relative to its size before the shift.
        shifted = factor[:, :width].reshape(-1, *offsets.shape)
        unshifted = (shifted + shifted[..., :1] * offsets).reshape(-1, width)
        sizes = np.hypot(np.linalg.norm(unshifted, axis=0), roots)
        sizes[sizes == 0] = 1
        if roots.any():
            factor = triangular(np.vstack([factor, np.eye(width, width + 1) * roots[:, None]]))
        null, left_out = _null_space(factor[:width, :width] / sizes)
        self.null, self._kept = null / sizes[:, None], np.delete(np.arange(width), left_out)
        if len(left_out):
            factor = triangular(factor[:, [*self._kept, width]])
        self.rank = len(self._kept)
        self._upper, self._last = factor[: self.rank, : self.rank], factor[: self.rank, self.rank]

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return self._back(-self._solve(gradient[self._kept], "T"))

    def least_squares_step(self) -> np.ndarray:
        """Newton's step from the residuals in the factor, which does not square the condition."""
        return self._back(-self._last)

    def covariance_root(self, penalised: bool) -> np.ndarray:
        """``S``, such that the coefficients' covariance is ``S Sᵀ`` times the noise's variance."""
        if not penalised:
            return self._back(np.eye(self.rank))
        return self._back(self._solve(self.factor[:-1, self._kept].T, "T"))

    def involved(self, intercept: bool) -> np.ndarray:
        """Which of the design's columns have a coefficient that the data does not determine."""
        null = np.hstack(np.split(self.null, len(self._offsets)))
        involved = np.asarray(null.any(axis=1))
        if intercept:
            terms = np.vstack([null[:1], -self._offsets[0, :, None] * null])
            involved[0] = (abs(terms.sum(axis=0)) > _INVOLVED * abs(terms).sum(axis=0)).any()
        return involved

    def _solve(self, right: np.ndarray, trans: str = "N") -> np.ndarray:
        if not self.rank:
            return right
        return linalg.solve_triangular(self._upper, right, trans, check_finite=False)

    def _back(self, right: np.ndarray) -> np.ndarray:
        result = np.zeros((self._offsets.size, *right.shape[1:]))
        result[self._kept] = self._solve(right)
        return result


def _null_space(upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A basis with few entries, and for each of its vectors a column that only it involves."""
    inverse, singular = linalg.lapack.dtrtri(upper)
    if singular or not np.linalg.norm(inverse) < 1 / _NEGLIGIBLE:
        _, values, vectors = np.linalg.svd(upper)
        if len(basis := vectors[values < _NEGLIGIBLE]):
            left_out = linalg.qr(basis, mode="r", pivoting=True)[1][: len(basis)]
            basis = np.linalg.solve(basis[:, left_out], basis)
            return np.where(abs(basis) > _INVOLVED, basis, 0).T, left_out
    return np.zeros((len(upper), 0)), np.zeros(0, int)
