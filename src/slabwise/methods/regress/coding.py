"""A sample of the rows, and the shifts and scales that it suggests for the kernel."""

import numpy as np

from slabwise.kernels.regression import Coding
from slabwise.methods.regress.reading import Data
from slabwise.store.rows import RowSlab, RowSource


def sample_rows(source: RowSource, count: int) -> RowSlab:
    """About ``count`` rows as float64, in runs that are spread evenly, as a table may be sorted."""
    n_rows = source.shape[0]
    n_runs = max(min(count // 256, 64 if source.in_memory else 8), 1)
    length = min(count, n_rows) // n_runs
    starts = [n_rows * run // n_runs for run in range(n_runs)]
    runs = [source.rows(start, start + length) for start in starts]
    return RowSlab(*(np.concatenate(parts, dtype=np.float64) for parts in zip(*runs, strict=True)))


def choose_coding(data: Data, sample: RowSlab) -> Coding:
    """Shifts to a middle cell and scales by powers of two, so that little or nothing is rounded.

    They need only be rough, to keep a large offset from costing digits and squares from overflow.
    """
    design = data.design
    cells = sample.x[:: -(-len(sample.x) // 512), : len(design.numbers)]
    middle = np.sort(cells, axis=0)[len(cells) // 2].copy()
    shifts = middle if design.intercept else np.zeros_like(middle)
    with np.errstate(all="ignore"):
        sizes = np.abs(cells - shifts).max(axis=0)
    powers = np.frexp(np.where(sizes > 0, sizes, middle))[1]
    dummies = [
        design.dummies(name)[ranks]
        for name, ranks in zip(design.categories, data.ranks, strict=True)
    ]
    starts = np.cumsum([0, *map(len, dummies)])[:-1]
    scales = np.ldexp(1.0, -powers.clip(-1000, 1000))
    return Coding(design.intercept, shifts, scales, starts, np.hstack([np.zeros(0, int), *dummies]))


def scales_and_offsets(coding: Coding, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the design's columns ``z``, the user's column is ``(z + offset) / scale``."""
    scales, offsets = np.ones(width), np.zeros(width)
    numbers = slice(coding.intercept, coding.intercept + len(coding.scales))
    scales[numbers], offsets[numbers] = coding.scales, coding.shifts * coding.scales
    return scales, offsets
