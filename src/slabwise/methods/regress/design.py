"""Which coefficients a table's columns have, and how the kernels are to see those columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slabwise.kernels.regression import Coding
from slabwise.store.rows import RowSlab, RowSource, SparseRows
from slabwise.views import label_text

_SAMPLE_ENTRIES = 1 << 16


def level_text(label: Any) -> str:
    """A category's name. 2.0 is "2": a gap in a column of integers turns them into floats."""
    if isinstance(label, np.datetime64):
        label = str(label.astype("M8[us]").item())
    return label_text(label).removesuffix(".0" if isinstance(label, float) else "")


@dataclass(frozen=True)
class DesignMatrix:
    """A feature has one coefficient, or if it is in ``categories``, one for each but the first.

    With no intercept, the first such feature has one for its first category too. The kernels'
    order is the intercept, the numbers, and then the categories.
    """

    features: tuple[str, ...]
    categories: dict[str, np.ndarray]
    intercept: bool

    @cached_property
    def numbers(self) -> list[str]:
        if not self.categories:
            return list(self.features)
        return [name for name in self.features if name not in self.categories]

    def n_base(self, feature: str) -> int:
        """How many of a feature's first categories have no coefficient."""
        return int(self.intercept or feature != next(iter(self.categories)))

    def n_dummies(self, feature: str) -> int:
        return len(self.categories[feature]) - self.n_base(feature)

    @cached_property
    def width(self) -> int:
        """The count of coefficients, with the intercept."""
        return self.intercept + len(self.numbers) + sum(map(self.n_dummies, self.categories))

    @cached_property
    def names(self) -> list[str]:
        if not self.categories:
            return list(self.features)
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
        """For each coefficient in the user's order, its place in the kernels'."""
        if not self.categories:
            return np.arange(self.intercept, self.width)
        is_dummy = np.array([name in self.categories for name in self.features])
        counts = np.ones(len(is_dummy), int)
        counts[is_dummy] = list(map(self.n_dummies, self.categories))
        by_kernel = np.argsort(is_dummy.repeat(counts), kind="stable")
        return self.intercept + np.argsort(by_kernel, kind="stable")

    @cached_property
    def dummies(self) -> dict[str, np.ndarray]:
        """For each feature's categories, their coefficients' places in that order, or -1."""
        places, start = {}, self.intercept + len(self.numbers)
        for name in self.categories:
            own = np.arange(start, start := start + self.n_dummies(name))
            places[name] = np.append(np.full(self.n_base(name), -1), own)
        return places


def sample_rows(source: RowSource, count: int) -> RowSlab:
    """About ``count`` rows as float64, in runs that are spread evenly, as a table may be sorted."""
    n_rows = source.shape[0]
    n_runs = max(min(count // 256, 64 if source.in_memory else 8), 1)
    length = min(count, n_rows) // n_runs
    starts = [n_rows * run // n_runs for run in range(n_runs)]
    x, y, weights = zip(*(source.rows(start, start + length) for start in starts), strict=True)
    return RowSlab(
        np.concatenate(x, dtype=np.float64),
        np.concatenate(y, dtype=np.float64),
        None if weights[0] is None else np.concatenate(weights),
    )


def dense_coding(design: DesignMatrix, ranks: list[np.ndarray], sample: RowSlab) -> Coding:
    """Shifts to a middle cell and scales by powers of two, so that little or nothing is rounded.

    They need only be rough, to keep a large offset from costing digits and squares from overflow.
    ``ranks`` turn each categorical column's codes into positions among its categories.
    """
    cells = sample.x[:: -(-len(sample.x) // 512), : len(design.numbers)]
    middle = np.sort(cells, axis=0)[len(cells) // 2].copy()
    shifts = middle if design.intercept else np.zeros_like(middle)
    sizes = np.abs(cells - shifts).max(axis=0)
    dummies = [places[each] for places, each in zip(design.dummies.values(), ranks, strict=True)]
    return _coding(design, shifts, np.where(sizes > 0, sizes, middle), dummies)


def sparse_coding(design: DesignMatrix, source: SparseRows) -> Coding:
    """Only a column with no zero is shifted: no other has a mean that dwarfs its spread."""
    width, shifts = source.shape[1], np.zeros(source.shape[1])
    n_rows = max(int(np.searchsorted(source.offsets, _SAMPLE_ENTRIES, "right")) - 1, 1)
    ((coords, values),) = source.read_entries([slice(0, int(source.offsets[n_rows]))])
    columns, values = coords[:, 0], values.astype(np.float64)
    full = np.flatnonzero(np.bincount(columns, minlength=width) == n_rows)
    if design.intercept and len(full):
        counts = np.zeros(len(full), int)
        for start in range(0, source.n_cells, step := max(_SAMPLE_ENTRIES, width)):
            ((coords, _),) = source.read_entries([slice(start, min(start + step, source.n_cells))])
            counts += np.bincount(coords[:, 0], minlength=width)[full]
        shifts[columns] = values
        shifts[~np.isin(np.arange(width), full[counts == source.shape[0]])] = 0
    sizes = np.zeros(width)
    np.maximum.at(sizes, columns, abs(values - shifts[columns]))
    return _coding(design, shifts, np.where(sizes > 0, sizes, shifts), [])


def _coding(design: DesignMatrix, shifts: np.ndarray, sizes: np.ndarray, dummies: list) -> Coding:
    starts = np.cumsum([0, *map(len, dummies)])[:-1]
    scales = np.ldexp(1.0, -np.frexp(sizes)[1].clip(-1000, 1000))
    return Coding(design.intercept, shifts, scales, starts, np.hstack([np.zeros(0, int), *dummies]))


def scales_and_offsets(coding: Coding, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the design's columns ``z``, the user's column is ``(z + offset) / scale``."""
    scales, offsets = np.ones(width), np.zeros(width)
    numbers = slice(coding.intercept, coding.intercept + len(coding.scales))
    scales[numbers], offsets[numbers] = coding.scales, coding.shifts * coding.scales
    return scales, offsets
