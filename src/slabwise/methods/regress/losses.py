"""The three losses, each with what it needs to know of the target.

A row has ``n_margins`` margins, each from a vector of coefficients. ``total`` is the sum of the
rows' weights, and ``curvature`` the most that a row of weight 1 can have along one margin.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from slabwise.errors import InputError, note
from slabwise.methods.regress.design import level_text
from slabwise.readers.files.text import quoted

_FEW_CLASSES, _MOST_CLASSES = 20, 1000


class RowTerms(NamedTuple):
    """What some rows of weight 1 add to a fit. Each array has a column for each row."""

    losses: np.ndarray
    residuals: np.ndarray
    """The derivatives of the losses by the margins."""
    roots: np.ndarray
    """The loss's ``hessian`` takes the Gram matrix of the design's rows ``roots ⊗ z``."""
    least: float = math.inf
    most: float = -math.inf
    """The extremes of the lead that a row's own class has over another, in log odds."""


class _OneMargin:
    n_margins, n_roots = 1, 1

    def hessian(self, gram: np.ndarray) -> np.ndarray:
        return gram

    def as_reported(self, penalised: bool) -> np.ndarray:
        """The matrix that turns the margins' coefficients into those that the user is given."""
        return np.eye(1)


@dataclass(frozen=True)
class SquaredLoss(_OneMargin):
    """Half the sum of squared residuals. ``spread`` is the target's, about its mean."""

    total: float = 0.0
    mean: float = 0.0
    spread: float = 0.0

    positive, classes, curvature = None, None, 1.0
    reported = 2.0  # users are told the whole sum

    def plus(self, values: np.ndarray, weights: np.ndarray | None) -> "SquaredLoss":
        loss = self
        for start in range(0, len(values), 1 << 16):
            rows = slice(start, start + (1 << 16))
            loss = loss._plus_block(values[rows], None if weights is None else weights[rows])
        return loss

    def _plus_block(self, values: np.ndarray, weights: np.ndarray | None) -> "SquaredLoss":
        values = values.astype(np.float64)
        mass = float(len(values) if weights is None else weights.sum())
        mean, total = float(np.average(values, weights=weights)), self.total + mass
        gap, share = mean - self.mean, mass / total
        spread = mass * float(np.average(np.square(values - mean), weights=weights))
        spread += gap * self.total * gap * share
        return SquaredLoss(total, self.mean + gap * share, self.spread + spread)

    @property
    def best_constant(self) -> np.ndarray:
        return np.array([self.mean])

    def null(self, intercept: bool) -> float:
        """The loss with no features."""
        return (self.spread + (0 if intercept else self.total * self.mean * self.mean)) / 2

    def unit(self, intercept: bool) -> float:
        """The size of a margin that matters. Its floor keeps tolerances above the rounding."""
        return max(math.sqrt(2 * self.null(intercept) / self.total), 1e-5 * abs(self.mean)) or 1.0

    def targets(self, y: np.ndarray) -> np.ndarray:
        return y

    def terms(self, margins: np.ndarray, y: np.ndarray) -> RowTerms:
        residuals = margins - y
        return RowTerms(np.square(residuals[0]) / 2, residuals, np.ones((1, 1)))


@dataclass(frozen=True, eq=False)
class _ClassLoss:
    """``totals`` are the weights of the ``classes``, and ``ranks`` turn the rows' codes into those.

    With no ``ranks``, the rows hold the classes themselves, which are two numbers.
    """

    classes: tuple[Any, ...]
    totals: np.ndarray
    ranks: np.ndarray | None

    reported = 1.0

    def targets(self, y: np.ndarray) -> np.ndarray:
        return y if self.ranks is None else self.ranks.take(y.astype(np.intp))

    @cached_property
    def total(self) -> float:
        return float(self.totals.sum())

    def null(self, intercept: bool) -> float:
        shares = self.totals / self.total if intercept else 1 / len(self.classes)
        return -float(np.sum(self.totals * np.log(shares)))

    def unit(self, intercept: bool) -> float:
        return 1.0


class BinaryLoss(_ClassLoss, _OneMargin):
    """The summed log loss of two classes. The margin is the log odds of the second."""

    curvature = 0.25

    @property
    def positive(self) -> float:
        return float(self.classes[1] if self.ranks is None else 1)

    @property
    def best_constant(self) -> np.ndarray:
        return np.log(self.totals[1:] / self.totals[0])

    def terms(self, margins: np.ndarray, y: np.ndarray) -> RowTerms:
        signs = 2.0 * (y == self.positive) - 1
        leads = signs * margins
        roots = np.exp(-0.5 * abs(leads))
        odds = roots * roots
        losses, shares = np.log1p(odds) - np.minimum(leads, 0), 1 / (1 + odds)
        residuals = -signs * shares * np.maximum(odds, leads < 0)
        return RowTerms(losses[0], residuals, roots * shares, leads.min(), leads.max())


class MultinomialLoss(_ClassLoss):
    """The summed log loss of K classes, whose scores are ``contrasts @ margins``.

    The K - 1 contrasts are orthonormal and sum to 0. So no class is singled out, and a ridge on
    the margins' coefficients is the same ridge on the classes'.
    """

    positive, curvature = None, 0.5

    @property
    def n_roots(self) -> int:
        return len(self.classes)

    @property
    def n_margins(self) -> int:
        return len(self.classes) - 1

    @cached_property
    def contrasts(self) -> np.ndarray:
        return np.asarray(linalg.helmert(len(self.classes)).T)

    @property
    def best_constant(self) -> np.ndarray:
        return np.log(self.totals) @ self.contrasts

    def terms(self, margins: np.ndarray, y: np.ndarray) -> RowTerms:
        scores, own = self.contrasts @ margins, (y, np.arange(len(y)))
        scores -= scores[own]
        scores[own] = -np.inf
        rival = scores.max(axis=0)
        scores[own] = np.inf
        most, top = -scores.min(), np.maximum(rival, 0)
        scores[own] = 0
        shares = np.exp(scores - top)
        sums = shares.sum(axis=0)
        shares /= sums
        # What is left of 1 would lose its digits where the model is sure.
        residuals = shares.copy()
        residuals[own] = 0
        residuals[own] = -residuals.sum(axis=0)
        losses = np.log(sums) + top
        return RowTerms(losses, self.contrasts.T @ residuals, shares, -rival.max(), most)

    def hessian(self, gram: np.ndarray) -> np.ndarray:
        """``diag(p) - ppᵀ`` is the Laplacian of the products ``p[k] p[l]``, so nothing cancels."""
        k = np.arange(len(self.classes))
        blocks = -gram.reshape(len(k), len(gram) // len(k), len(k), -1)
        blocks[k, :, k] = 0
        blocks[k, :, k] = -blocks.sum(axis=2)
        blocks = np.einsum(
            "ka,kilj,lb->aibj", self.contrasts, blocks, self.contrasts, optimize=True
        )
        return blocks.reshape(self.n_margins * blocks.shape[1], -1)

    def as_reported(self, penalised: bool) -> np.ndarray:
        """With no penalty, the first class is the base."""
        return self.contrasts if penalised else self.contrasts - self.contrasts[0]


RegressionLoss = SquaredLoss | BinaryLoss | MultinomialLoss


def class_loss(
    name: str, labels: np.ndarray, totals: np.ndarray, ranks: np.ndarray | None
) -> BinaryLoss | MultinomialLoss:
    """From a target's ``labels`` in order, their weights, and the ``ranks`` of its codes."""
    classes = tuple(labels.tolist() if labels.dtype.kind != "M" else map(level_text, labels))
    if len(classes) < 2:
        raise InputError(
            f"Logistic regression needs two classes or more, but {quoted(name)} has 1: "
            f"{quoted(level_text(labels[0]))}. Check the column, and that rows of the other "
            "class are there."
        )
    if len(classes) > 2:
        return MultinomialLoss(classes, totals, ranks)
    if pd.to_numeric(pd.Series(classes), errors="coerce").tolist() != [0, 1]:
        first, second = (quoted(level_text(label)) for label in classes)
        note(f"In {quoted(name)}, {second} counts as 1 and {first} as 0.")
    return BinaryLoss(classes, totals, ranks)


def check_classes(name: str, n_classes: int, n_rows: int) -> None:
    """Refuse a target that is plainly a quantity or an id, from the rows so far."""
    if n_classes > min(max(_FEW_CLASSES, n_rows // 2), _MOST_CLASSES):
        raise InputError(
            f"The target {quoted(name)} has {n_classes:,} or more distinct values. Logistic "
            f"regression takes up to {_MOST_CLASSES:,} classes, each of several rows. Merge the "
            "rare classes, or for a quantity use linear regression."
        )
