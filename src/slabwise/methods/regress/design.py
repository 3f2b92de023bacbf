"""Which coefficients a table's columns have, and how the kernel is to see those columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slabwise.views import label_text


def level_text(label: Any) -> str:
    """A category's name. 2.0 is "2": a gap in a column of integers turns them into floats."""
    if isinstance(label, np.datetime64):
        label = str(label.astype("M8[us]").item())
    return label_text(label).removesuffix(".0" if isinstance(label, float) else "")


@dataclass(frozen=True)
class Design:
    """A feature has one coefficient, or if it is in ``categories``, one for each but the first.

    With no intercept, the first such feature has one for its first category too.
    """

    features: tuple[str, ...]
    categories: dict[str, np.ndarray]
    intercept: bool

    @cached_property
    def numbers(self) -> list[str]:
        return [name for name in self.features if name not in self.categories]

    def n_base(self, feature: str) -> int:
        """How many of a feature's first categories have no coefficient."""
        return int(self.intercept or feature != next(iter(self.categories)))

    @cached_property
    def places(self) -> dict[str, range]:
        """Where each feature's coefficients are, in the user's order."""
        places, start = {}, 0
        for name in self.features:
            count = len(self.categories[name]) - self.n_base(name) if name in self.categories else 1
            places[name], start = range(start, start + count), start + count
        return places

    @property
    def width(self) -> int:
        """The count of coefficients, with the intercept."""
        return self.intercept + self.places[self.features[-1]].stop

    @cached_property
    def names(self) -> list[str]:
        names = []
        for name in self.features:
            if name in self.categories:
                levels = self.categories[name][self.n_base(name) :]
                names += [f"{name}[{level_text(level)}]" for level in levels]
            else:
                names.append(name)
        return names

    @cached_property
    def order(self) -> np.ndarray:
        """For each coefficient in the user's order, its place in the kernel's."""
        by_kernel = [at for name in (*self.numbers, *self.categories) for at in self.places[name]]
        return self.intercept + np.argsort(by_kernel)

    def dummies(self, feature: str) -> np.ndarray:
        """For each category, its coefficient's place in the kernel's order, or -1."""
        return np.append([-1] * self.n_base(feature), self.order[self.places[feature]]).astype(int)
