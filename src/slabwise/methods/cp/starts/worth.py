"""What each component of a model is worth, and the model without those that are worth least.

A component that is dead, or doubles another, costs nothing to drop. So the way out of a bad minimum
is to add components, which find what the model had missed, and then to prune.
"""

from collections.abc import Sequence

import numpy as np

from slabwise.methods.cp.starts.newton import Matrices, gram_products
from slabwise.store.matrices import column_products

_RIDGE = 1e-10  # on cosines, so that components that depend on each other can be told apart


def worths(grams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As (axis, component): what a model loses with a component, if that factor makes up for it.

    Row r of the second result says how much of column r each other column then takes over.
    """
    products = gram_products(grams)[0]
    diagonals = np.einsum("nrr->nr", products)
    diagonals += _RIDGE * diagonals + np.finfo(float).tiny ** 0.25
    inverses = np.linalg.inv(products)
    pivots = np.einsum("nrr->nr", inverses)
    return np.einsum("nrr->nr", grams) / pivots, -inverses / pivots[:, :, None]


def grams_of(matrices: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(list(map(column_products, matrices)), np.float64)


def pruned(matrices: Sequence[np.ndarray], rank: int) -> Matrices:
    """The model with ``rank`` components that is nearest to this one, by dropping one at a time."""
    return list(map(np.matmul, matrices, _dropped(grams_of(matrices), rank)[0]))


def pruning_loss(matrices: Sequence[np.ndarray], rank: int) -> float:
    """About the squared distance to the ``pruned`` model."""
    return _dropped(grams_of(matrices), rank)[1]


def _dropped(grams: np.ndarray, rank: int) -> tuple[np.ndarray, float]:
    mixes, lost = np.tile(np.eye(grams.shape[1]), (len(grams), 1, 1)), 0.0
    while mixes.shape[2] > rank:
        losses, shares = worths(mixes.mT @ grams @ mixes)
        axis, dropped = np.unravel_index(losses.argmin(), losses.shape)
        mixes[axis] += np.outer(mixes[axis, :, dropped], shares[axis, dropped])
        mixes, lost = np.delete(mixes, dropped, axis=2), lost + float(losses.min())
    return mixes, lost
