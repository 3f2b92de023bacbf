"""Reads that set each stored, observed cell ``x`` beside a model's value ``m``, or a constant."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.passes import Memory, Pass
from slabwise.methods.compress.dense_blocks import blocks
from slabwise.methods.compress.residuals import CellModel
from slabwise.methods.compress.sparse_trees import entry_runs
from slabwise.store.sources import DenseSlab

_RUN_CELLS = 1 << 14
SCRATCH_BYTES = 8 * 12 * _RUN_CELLS + (3 << 20)  # the second part is for a model's gathered rows

Term = Callable[[np.ndarray, Any], Any]
Fault = tuple[tuple[int, ...], float]


def _pairs(
    slabs: Iterator[Any], model: CellModel | float, placed: bool
) -> Iterator[tuple[np.ndarray, Any, Sequence[np.ndarray]]]:
    """Runs of ``x``, ``m`` and, if ``placed``, the indices. The model's modes are the axes."""
    for slab in slabs:
        if isinstance(slab, DenseSlab):
            for box, cells in blocks([slab], _RUN_CELLS):
                seen = cells == cells
                own = zip(np.nonzero(seen), box, strict=True) if placed else ()
                means = model if isinstance(model, float) else model.cells(box)[seen]
                yield cells[seen], means, [indices + side.start for indices, side in own]
        elif placed or not isinstance(model, float):
            for indices, x in entry_runs(slab, _RUN_CELLS):
                yield x, model if isinstance(model, float) else model.entries(indices), indices
        else:
            for start in range(0, len(slab.values), _RUN_CELLS):
                yield slab.values[start : start + _RUN_CELLS].astype(np.float64), model, ()


def tally(slabs: Iterator[Any], model: CellModel | float, term: Term) -> Any:
    return sum(term(x, m) for x, m, _ in _pairs(slabs, model, False))


def tally_slices(
    slabs: Iterator[Any], model: CellModel, term: Term, axis: int, length: int
) -> np.ndarray:
    sums = np.zeros(length)
    for x, m, indices in _pairs(slabs, model, True):
        np.add.at(sums, indices[axis], term(x, m))
    return sums


def largest_fitted(slabs: Iterator[Any], model: CellModel, delta: float) -> float:
    sizes = (np.minimum(np.abs(x), np.abs(m) + delta) for x, m, _ in _pairs(slabs, model, False))
    return max((float(own.max(initial=0)) for own in sizes), default=0.0)


def find_fault(
    slabs: Iterator[Any], model: CellModel | float, test: Term, modes: Sequence[int]
) -> list[Fault]:
    for x, m, indices in _pairs(slabs, model, True):
        if (found := test(x, m)).any():
            n = found.argmax()
            return [(tuple(int(indices[axis][n]) for axis in np.argsort(modes)), float(x[n]))]
    return []


TALLY = Pass(tally, np.add, lambda _: Memory(scratch=SCRATCH_BYTES), seconds_per_cell=5e-9)
"""``(model, term)`` gives the sum of ``term(x, m)`` over the runs."""
BY_SLICE: Pass[Any] = Pass(tally_slices, np.add, TALLY.memory, seconds_per_cell=3e-8)
"""``(model, term, axis, length)`` gives a sum for each slice. Its memory is without those."""
LARGEST_FITTED = Pass(largest_fitted, max, TALLY.memory, seconds_per_cell=2e-8)
"""``(model, delta)`` gives the largest cell in size, where none counts as over ``|m| + delta``."""
FAULTS = Pass(find_fault, list.__add__, TALLY.memory, seconds_per_cell=2e-8)
"""``(model, test, modes)`` gives each task's first cell where ``test(x, m)``, with its value."""
