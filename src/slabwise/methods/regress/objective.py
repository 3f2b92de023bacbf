"""What a solver sees: a loss plus a penalty, as a function of the kernel's coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slabwise.methods.regress.curvature import Curvature
from slabwise.methods.regress.losses import LogLoss, Loss
from slabwise.methods.regress.passes import Sums


@dataclass(frozen=True)
class Ridge:
    """``Σ (roots * theta)² / 2``."""

    roots: np.ndarray

    def value(self, theta: np.ndarray) -> float:
        return float(np.square(self.roots * theta).sum()) / 2

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self.roots * (self.roots * theta)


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
class Objective:
    """``sums(theta, with_factor)`` is one pass over ``n_rows`` rows.

    ``refuse_cells()`` raises the error for data on which a pass gives no finite result.
    """

    sums: Callable[[np.ndarray, bool], Sums]
    n_rows: int
    loss: Loss
    penalty: Ridge
    intercept: bool
    offsets: np.ndarray
    refuse_cells: Callable[[], None]

    def at(self, theta: np.ndarray, with_factor: bool = False) -> Point:
        (loss, least, most), gradient, factor = self.sums(theta, with_factor)
        value = float(loss) + self.penalty.value(theta)
        return Point(theta, value, gradient + self.penalty.gradient(theta), least, most, factor)

    def start(self, with_factor: bool = False) -> Point:
        """The best model with no features."""
        theta = np.zeros(len(self.offsets))
        theta[: self.intercept] = self.loss.best_constant
        if not (point := self.at(theta, with_factor)).is_finite:
            self.refuse_cells()
        return point

    def curvature(self, point: Point) -> Curvature:
        return Curvature(point.factor, self.penalty.roots, self.offsets)

    @property
    def can_separate(self) -> bool:
        """Whether the least value may lie at infinity."""
        return isinstance(self.loss, LogLoss) and not self.penalty.roots.any()

    def separates(self, point: Point) -> bool:
        return self.can_separate and point.least > 0

    def is_no_worse(self, point: Point, value: float) -> bool:
        """Whether ``point`` is at ``value`` or below, as far as rounding lets one tell."""
        unit = self.loss.unit(self.intercept)
        level = abs(self.loss.best_constant) + unit
        noise = 1e-12 * value + 1e-14 * level * math.sqrt(self.n_rows * value)
        return point.is_finite and point.value <= value + noise


@dataclass
class Solution:
    """Where a solver ended. ``runaway`` is a direction along which the loss falls for ever."""

    theta: np.ndarray
    value: float
    history: list[float] = field(default_factory=list)
    converged: bool = False
    curvature: Curvature | None = None
    runaway: np.ndarray | None = None
