"""The two losses, each with what it needs to know of the target."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError, note
from slabwise.methods.regress.design import level_text
from slabwise.readers.text import quoted


@dataclass(frozen=True)
class Squares:
    """Half the sum of squared residuals. ``spread`` is the target's, about its mean."""

    n_rows: int = 0
    mean: float = 0.0
    spread: float = 0.0

    positive, classes = None, None
    curvature = 1.0  # the most that one row's loss can have
    reported = 2.0  # users are told the whole sum

    def plus(self, values: np.ndarray) -> "Squares":
        loss = self
        for start in range(0, len(values), 1 << 16):
            loss = loss._plus_block(values[start : start + (1 << 16)].astype(np.float64))
        return loss

    def _plus_block(self, values: np.ndarray) -> "Squares":
        with np.errstate(all="ignore"):
            mean, n_rows = float(values.mean()), self.n_rows + len(values)
            gap, share = mean - self.mean, len(values) / n_rows
            spread = float(np.square(values - mean).sum()) + gap * self.n_rows * gap * share
        return Squares(n_rows, self.mean + gap * share, self.spread + spread)

    @property
    def best_constant(self) -> float:
        return self.mean

    def null(self, intercept: bool) -> float:
        """The loss with no features."""
        return (self.spread + (0 if intercept else self.n_rows * self.mean * self.mean)) / 2

    def unit(self, intercept: bool) -> float:
        """The size of a margin that matters. Its floor keeps tolerances above the rounding."""
        return max(math.sqrt(2 * self.null(intercept) / self.n_rows), 1e-5 * abs(self.mean)) or 1.0


@dataclass(frozen=True)
class LogLoss:
    """The summed log loss. ``positive`` is what the rows hold for the second of ``classes``."""

    n_rows: int
    n_positive: int
    positive: float
    classes: tuple[Any, Any]

    curvature, reported = 0.25, 1.0

    @property
    def best_constant(self) -> float:
        return math.log(self.n_positive / (self.n_rows - self.n_positive))

    def null(self, intercept: bool) -> float:
        if not intercept:
            return self.n_rows * math.log(2)
        counts = (self.n_positive, self.n_rows - self.n_positive)
        return -sum(count * math.log(count / self.n_rows) for count in counts)

    def unit(self, intercept: bool) -> float:
        return 1.0


Loss = Squares | LogLoss


def log_loss(name: str, labels: np.ndarray, counts: Any, codes: Any) -> LogLoss:
    """From a target's ``labels`` in order, their ``counts``, and their ``codes`` in the rows."""
    if len(labels) != 2:
        raise wrong_classes(name, labels, str(len(labels)))
    first, second = labels.tolist() if labels.dtype.kind != "M" else map(level_text, labels)
    if pd.to_numeric(pd.Series([first, second]), errors="coerce").tolist() != [0, 1]:
        note(
            f"In {quoted(name)}, {quoted(level_text(second))} counts as 1 and "
            f"{quoted(level_text(first))} as 0."
        )
    return LogLoss(int(sum(counts)), int(counts[1]), float(codes[1]), (first, second))


def wrong_classes(name: str, labels: np.ndarray, count: str) -> InputError:
    shown = ", ".join(quoted(level_text(label)) for label in labels[:5])
    cure = (
        "Check the column, and that rows of the other class are there."
        if len(labels) == 1
        else "Recode it as two, or for a quantity use linear regression."
    )
    return InputError(
        f"Logistic regression needs a target with two classes, but {quoted(name)} has {count}: "
        f"{shown}{', ...' * (len(labels) > 5)}. {cure}"
    )
