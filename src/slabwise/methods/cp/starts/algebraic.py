"""Starts for the CP of a small tensor. From random ones, ALS tends to miss weak components."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from slabwise.kernels.chains import chain, unfolded
from slabwise.methods.compress.cores import hosvd, leading_vectors

_PENCILS = 3


def random_starts(
    shape: Sequence[int], rank: int, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    return [rng.standard_normal((count, length, rank)) for length in shape]


def varied_starts(
    x: np.ndarray, rank: int, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """As ``random_starts``, but the first is singular vectors, and the next few are pencils'."""
    starts = random_starts(x.shape, rank, count, rng)
    bases = [leading_vectors(unfolded(x, axis), rank) for axis in range(x.ndim)]
    for start, basis in zip(starts, bases, strict=True):
        start[0, :, : basis.shape[1]] = basis
    long = [axis for axis in range(x.ndim) if x.shape[axis] >= rank]
    for place in range(1, 1 + _PENCILS) if len(long) > 1 and x.ndim > 2 else ():
        pair = {axis: bases[axis] for axis in rng.permutation(long)[:2].tolist()}
        with suppress(np.linalg.LinAlgError):  # the data has fewer components
            for start, factor in zip(starts, _from_pencil(x, pair, rng), strict=True):
                start[place] = factor
    return starts


def _from_pencil(
    x: np.ndarray, bases: dict[int, np.ndarray], rng: np.random.Generator
) -> list[np.ndarray]:
    """Factors that are exact if there is no noise. ``bases`` span the factors of two axes.

    In them, two random mixes of slices are ``A D₁ Bᵀ`` and ``A D₂ Bᵀ``, so the eigenvectors of
    their quotient are ``A``. Undoing ``A`` leaves a rank-1 tensor for each component.
    """
    (axis, basis), _ = bases.items()
    rank = basis.shape[1]
    slices = np.moveaxis(chain(x, bases), list(bases), [0, 1]).reshape(rank, rank, -1)
    first, second = np.moveaxis(slices @ rng.standard_normal((slices.shape[2], 2)), 2, 0)
    values, vectors = np.linalg.eig(first @ np.linalg.pinv(second))
    vectors = np.where(values.imag < 0, vectors.imag, vectors.real)  # a complex pair's real plane
    parts = np.moveaxis(chain(x, {axis: basis @ np.linalg.pinv(vectors).T}), axis, 0)
    columns = zip(*(hosvd(part, [1] * part.ndim) for part in parts), strict=True)
    factors = list(map(np.hstack, columns))
    factors.insert(axis, basis @ vectors)
    return factors
