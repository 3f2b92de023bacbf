"""Arithmetic on dense arrays whose axes have indices: a product of two, and a weighted sum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.engine.threads import spread, threads_for
from slabwise.methods.algebra.matrix import times_matrix
from slabwise.methods.algebra.terms import Indices
from slabwise.store import boxes
from slabwise.store.borrowed import modes_by_stride

SUM_CELLS = 1 << 16  # a part of a weighted sum, whose two terms stay in the cache
_CROSSING = 32  # cells along an array's fastest axis, in a part that is cut for another layout


class IndexedArray(NamedTuple):
    cells: np.ndarray
    indices: Indices

    def arranged(self, indices: Sequence[int]) -> np.ndarray:
        """A view whose axes have these indices."""
        return self.cells.transpose([self.indices.index(index) for index in indices])


class Pairing:
    """How two blocks become the ``x`` (before, summed, after) and ``m`` (new, summed) of a product.

    The result has the ``indices`` (before, new, after), so it is laid out as ``x`` is.
    """

    def __init__(self, x: IndexedArray, y: IndexedArray) -> None:
        summed = [index for index in x.indices if index in y.indices]
        first = x.indices.index(summed[0]) if summed else len(x.indices)
        before, after = x.indices[:first], [i for i in x.indices[first:] if i not in summed]
        new = [index for index in y.indices if index not in summed]
        self._by_rows = not new or y.indices[0] == new[0]
        self._x = x.arranged([*before, *summed, *after])
        self._y = y.arranged(new + summed if self._by_rows else summed + new)
        sides = (self._x.shape[:first], self._x.shape[first + len(summed) :])
        lengths = [y.cells.shape[y.indices.index(index)] for index in new]
        self.indices, self.shape = (*before, *new, *after), (*sides[0], *lengths, *sides[1])
        self._view = (math.prod(sides[0]), math.prod(lengths), math.prod(sides[1]))

    def copied_cells(self, dtype: np.dtype) -> int:
        return sum(a.size for a in (self._x, self._y) if not is_ready(a, dtype))

    def multiply(
        self, dtype: np.dtype, threads: int, into: np.ndarray | None = None
    ) -> IndexedArray:
        outer, height, inner = self._view
        x, y = (a if is_ready(a, dtype) else a.astype(dtype, "C") for a in (self._x, self._y))
        m = y.reshape(height, -1) if self._by_rows else y.reshape(-1, height).T
        result = np.empty(self.shape, dtype) if into is None else into
        times_matrix(x.reshape(outer, -1, inner), m, result.reshape(self._view), threads)
        return IndexedArray(result, self.indices)


def is_ready(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether kernels can use ``array`` where it lies."""
    return array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned


def weighted_sum(
    out: np.ndarray, terms: Sequence[tuple[float, np.ndarray]], dtype: np.dtype, threads: int
) -> None:
    """``out = Σ weight * array`` for up to two terms, each of which may be ``out`` itself.

    As in BLAS, a term of weight 0 is not read.
    """
    terms = [term for term in terms if term[0]]
    if out.size <= SUM_CELLS:
        return _sum_into(out, terms, dtype)
    modes = modes_by_stride(out)
    fastest = {modes_by_stride(array)[-1] for _, array in terms}
    grain = [_CROSSING if mode in fastest else 1 for mode in modes]
    steps = boxes.grown(grain, [out.shape[mode] for mode in modes], SUM_CELLS)
    parts = boxes.tiles(boxes.whole(out.shape), [steps[axis] for axis in np.argsort(modes)])

    def sum_part(part: boxes.Box) -> None:
        _sum_into(out[part], [(weight, array[part]) for weight, array in terms], dtype)

    spread(sum_part, list(parts), threads_for(out.size, threads))


def _sum_into(out: np.ndarray, terms: Sequence[tuple[float, np.ndarray]], dtype: np.dtype) -> None:
    if not terms:
        out[...] = 0
    elif len(terms) == 1:
        np.multiply(terms[0][1], terms[0][0], out=out, dtype=dtype)
    else:
        x, y = (a if weight == 1 else np.multiply(a, weight, dtype=dtype) for weight, a in terms)
        np.add(x, y, out=out, dtype=dtype)
