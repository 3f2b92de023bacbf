"""A sparse column, from its product with a random matrix.

Matching pursuit is quick and nearly always enough. Where it leaves more than noise, reweighted
least squares, which minimises a norm sharper than L1, gets by on fewer rows.
"""

import math
from typing import NamedTuple

import numpy as np

from slabwise.methods.compress.replicas import Projection

CANDIDATES = 8192  # the indices that reweighting chooses from
_REWEIGHTINGS = 60
_EXACT = 1e-6  # a residual under this share of the column is rounding
_NOISE_MARGIN = 4.0
_MOST_RESIDUAL = 0.25  # beyond this share, a wrong support could do as well as the right one
_ONLY = np.zeros(1, np.intp)


class Column(NamedTuple):
    support: np.ndarray
    values: np.ndarray
    residual: float


def recover(
    projection: Projection, target: np.ndarray, nonzeros: int, noise: float
) -> tuple[np.ndarray, bool]:
    """The column, and whether it explains ``target``, of norm 1 with an error of ``noise``."""
    allowed = min(_NOISE_MARGIN * noise + _EXACT, _MOST_RESIDUAL)
    if projection.is_identity:
        support = np.argsort(-np.abs(target))[:nonzeros]
        if nonzeros < len(target):
            floor = _NOISE_MARGIN * noise / math.sqrt(len(target)) + _EXACT
            support = support[: max((np.abs(target[support]) > floor).sum(), 1)]
        found = Column(support, target[support], float(np.linalg.norm(np.delete(target, support))))
    else:
        spare = min(2 * nonzeros + 4, max(projection.width // 2, nonzeros))
        found = _pruned(projection, target, _pursued(projection, target, spare), nonzeros)
        if found.residual > allowed / 2:
            other = _pruned(projection, target, _reweighted(projection, target)[:spare], nonzeros)
            found = min(found, other, key=lambda column: column.residual)
    column = np.zeros(projection.length)
    column[found.support] = found.values
    return column, found.residual <= allowed


def _solved(
    projection: Projection, target: np.ndarray, support: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The values on a support, the residual, and the pseudo-inverse that gave them."""
    atoms = projection.matrix(0, support).T
    inverse = np.linalg.pinv(atoms)
    return inverse @ target, target - atoms @ (inverse @ target), inverse


def _scores(projection: Projection, residual: np.ndarray) -> np.ndarray:
    return np.abs(projection.spread(_ONLY, residual[None, :, None])[:, 0])


def _pursued(projection: Projection, target: np.ndarray, count: int) -> np.ndarray:
    """Orthogonal matching pursuit. Going past the true count lets it get over wrong picks."""
    support, residual = np.zeros(0, np.intp), target
    while len(support) < count and (not len(support) or np.linalg.norm(residual) > _EXACT):
        scores = _scores(projection, residual)
        scores[support] = -1
        support = np.append(support, scores.argmax())
        residual = _solved(projection, target, support)[1]
    return support


def _reweighted(projection: Projection, target: np.ndarray) -> np.ndarray:
    """Indices by their size in the solution of Chartrand and Yin's iteration, the largest first."""
    candidates = np.argsort(-_scores(projection, target))[:CANDIDATES]
    atoms = projection.matrix(0, candidates)
    weights = np.ones(len(atoms))
    for step in range(_REWEIGHTINGS):
        weighted = atoms * weights[:, None]
        values = weighted @ np.linalg.lstsq(atoms.T @ weighted, target)[0]
        weights = np.square(values) + np.square(values).max() * 10 ** (-8 * step / _REWEIGHTINGS)
    return candidates[np.argsort(-np.abs(values))]


def _pruned(
    projection: Projection, target: np.ndarray, support: np.ndarray, nonzeros: int
) -> Column:
    """Drop the least useful index until few enough are left, and each explains more than noise."""
    while True:
        values, residual, inverse = _solved(projection, target, support)
        losses = np.square(values) / np.square(inverse).sum(axis=1)
        variance = residual @ residual / max(projection.width - len(support), 1)
        # The best of all the indices explains about 2 log(length) variances of noise alone.
        chance = 4 * math.log(projection.length) * variance + _EXACT**2
        if len(support) == 1 or (len(support) <= nonzeros and losses.min() > chance):
            return Column(support, values, float(np.linalg.norm(residual)))
        support = np.delete(support, losses.argmin())
