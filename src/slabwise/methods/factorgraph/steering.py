"""Holding the classes' shares still while the messages move.

Where neighbours mostly agree, the least surplus of one class grows several times over in each
round, and soon that class has every node. So each end adds a field to its node's scores, which
cancels the pull of any change in the mean message from a target. The target follows the mean
slowly. Once the messages have settled the field is zero, and the answer is the plain model's.
"""

import numpy as np
from scipy.special import softmax

from slabwise.engine.progress import Progress
from slabwise.methods.factorgraph.passes import Rounds
from slabwise.methods.factorgraph.rounds import Weights

MOST_ROUNDS = 1000
_SETTLED = 2e-6  # a few times the rounding of a message
_SETTLING_PACE = 0.5


class Steering:
    """``target`` and ``shares`` are mean messages, (phases, types, classes)."""

    def __init__(self, target: np.ndarray) -> None:
        self.target = self.shares = target

    def follow(self, totals: np.ndarray, pace: float) -> None:
        counts = totals.sum(axis=2, keepdims=True)
        self.shares = np.divide(totals, counts, out=self.target.copy(), where=counts > 0)
        self.target = self.target + pace * (self.shares - self.target)

    def fields(self, weights: Weights) -> np.ndarray:
        tables = softmax(weights.edges, axis=2)
        wanted, found = (tables @ mean[..., None] + 1e-300 for mean in (self.target, self.shares))
        return np.log(wanted / found)[..., 0]


def settle(
    rounds: Rounds, weights: Weights, shares: np.ndarray, n_held: int, progress: Progress
) -> tuple[np.ndarray, bool]:
    """The nodes' beliefs with known labels clamped, and whether the messages came to rest.

    For the first ``n_held`` rounds the mean messages are held at ``shares``, and the edges' weights
    grow from zero, so that the features decide which group of nodes takes which class.
    """
    steering, settled = Steering(shares[None]), False
    for count in range(MOST_ROUNDS):
        now = weights._replace(edges=weights.edges * min((count + 1) / (n_held + 1), 1))
        fields = steering.fields(now)
        sums, change = rounds.run(now, fields)
        steering.follow(sums.totals, 0 if count < n_held else _SETTLING_PACE)
        progress.show(f"labelling, messages move by {change:.1e}")
        progress.advance(1)
        if settled := count >= n_held and max(change, np.abs(fields).max(initial=0)) < _SETTLED:
            break
    return rounds.finish(weights, np.zeros_like(fields)), bool(settled)
