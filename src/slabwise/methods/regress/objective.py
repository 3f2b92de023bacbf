"""What a solver sees: a loss plus a penalty, as a function of the kernels' coefficients.

``theta`` holds a coefficient for each of the design's columns, for one margin after another.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slabwise.methods.regress.curvature import HessianFactor
from slabwise.methods.regress.losses import RegressionLoss
from slabwise.methods.regress.passes import LossSums


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Unlike BLAS, einsum starts no threads to spin beside those of the next pass."""
    return float(np.einsum("i,i", a, b))


class Point(NamedTuple):
    """The objective at ``theta``, and the least and most of the margins on their right sides."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    least: float
    most: float
    factor: np.ndarray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value + self.gradient.sum() + self.factor.sum())


@dataclass(frozen=True)
class PenalisedLoss:
    """``sums(theta, with_factor)`` is one pass over rows whose weights add up to ``total``.

    The penalty is ``Σ (ridge * theta)² / 2``. ``offsets`` has a row for each margin.
    ``refuse_cells()`` raises the error for data on which a pass gives no finite result.
    """

    sums: Callable[[np.ndarray, bool], LossSums]
    total: float
    loss: RegressionLoss
    ridge: np.ndarray
    intercept: bool
    offsets: np.ndarray
    refuse_cells: Callable[[], None]

    def at(self, theta: np.ndarray, with_factor: bool = False) -> Point:
        sums, shrunk = self.sums(theta, with_factor), self.ridge * theta
        loss, least, most = sums.totals.tolist()
        value, gradient = loss + dot(shrunk, shrunk) / 2, sums.gradient + self.ridge * shrunk
        return Point(theta, value, gradient, least, most, sums.factor(self.loss))

    def penalty(self, theta: np.ndarray) -> float:
        return float(np.square(self.ridge * theta).sum()) / 2

    def start(self, with_factor: bool = False) -> Point:
        """The best model with no features."""
        theta = np.zeros(self.offsets.shape)
        theta[:, : self.intercept] = self.loss.best_constant[:, None]
        if not (point := self.at(theta.ravel(), with_factor)).is_finite:
            self.refuse_cells()
        return point

    def curvature(self, point: Point) -> HessianFactor:
        return HessianFactor(point.factor, self.ridge, self.offsets)

    @property
    def can_separate(self) -> bool:
        """Whether the least value may lie at infinity."""
        return self.loss.classes is not None and not self.ridge.any()

    def separates(self, point: Point) -> bool:
        return point.least > 0 and self.can_separate

    def is_no_worse(self, point: Point, value: float) -> bool:
        """Whether ``point`` is at ``value`` or below, as far as rounding lets one tell."""
        level = abs(self.loss.best_constant).max() + self.loss.unit(self.intercept)
        noise = 1e-12 * value + 1e-14 * level * math.sqrt(self.total * value)
        return point.is_finite and point.value <= value + noise


@dataclass
class Solution:
    """Where a solver ended. ``runaway`` is a direction along which the loss falls for ever."""

    theta: np.ndarray
    value: float
    history: list[float] = field(default_factory=list)
    converged: bool = False
    curvature: HessianFactor | None = None
    runaway: np.ndarray | None = None
