"""Tuned kernels for sparse slices.

A run of slices is ``(offsets, coords, values)``: slice k holds the entries from ``offsets[k]`` to
``offsets[k + 1]``, and ``coords`` has a uint32 column for each mode but the slab mode. Entries are
sorted. A fibre is a run of entries that differ only in their row of the last factor.

Factors have the values' dtype and a padded width, as in ``rows``. One may stand for several
columns, as their Khatri-Rao product with an axis for each. No float32 sum has more than ``RUN``
terms.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.kernels.rows import aligned, panels
from slabwise.kernels.walking import LONG_FIBRE, RUN, mttkrp_kernel

_LEAST_IN_FIBRES = 0.1  # of the entries, for it to be worth looking
KEPT_BYTES = 4  # of fibres' sums, for each entry
_LEAST_ENTRIES = 10_000  # in shorter runs, it saves less than the call that judges it
_SAMPLE = 1024
_SETTLED_ROWS = 4096
_NEAR_BYTES = 32 << 10  # a factor this small stays in the cache beside any others
_CACHED_BYTES = 512 << 10  # factors this small stay in the cache, and prefetching only costs


def has_long_fibres(coords: np.ndarray, last: np.ndarray) -> bool:
    """Whether to look out for long fibres along the ``last`` factor, judged from a sample."""
    leading = coords[:, : 1 - last.ndim]
    if len(coords) < _LEAST_ENTRIES or not leading.size:
        return False
    step, reach = (len(coords) // _SAMPLE) | 1, LONG_FIBRE - 1
    inside = (leading[:-reach:step] == leading[reach::step]).all(axis=1)
    return bool(inside.mean() > _LEAST_IN_FIBRES)


class FibreSums(NamedTuple):
    """For a run's first long fibres, ``Σ value * row of the last factor``, and where each ends."""

    rows: np.ndarray
    ends: np.ndarray

    @classmethod
    def empty(cls, n_entries: int, width: int, dtype: np.dtype) -> "FibreSums":
        count = n_entries * KEPT_BYTES // (width * dtype.itemsize + 8)
        return cls(aligned((count, width), dtype, zero=False), np.empty(count, np.int64))


class Carry:
    """Keeps float32 sums accurate, at half the memory traffic of float64 ones.

    Each time that a row of ``sums`` has taken ``RUN`` terms, it is moved to a float64 row here.
    """

    def __init__(self, sums: np.ndarray, n_entries: int) -> None:
        self._sums = sums
        self.counts = np.zeros((len(panels(sums.shape[1])), len(sums)), np.uint8)
        self.slots = np.zeros(len(sums) + 1, np.uint32)  # each row's, or 0; then the count in use
        self.rows = np.zeros((carry_rows(len(sums), n_entries), sums.shape[1]))

    def settle(self) -> None:
        """Add what was carried back to the sums."""
        for start in range(0, len(self._sums), _SETTLED_ROWS):
            moved = start + np.flatnonzero(self.slots[:-1][start : start + _SETTLED_ROWS])
            self._sums[moved] += self.rows[self.slots[moved]]


def carry_rows(n_rows: int, n_entries: int) -> int:
    return min(n_rows, n_entries // RUN) + 1


_NO_CARRY = Carry(np.empty((0, 1)), 0)


@functools.cache
def _none_kept(dtype: np.dtype) -> FibreSums:
    return FibreSums.empty(0, 1, dtype)


def add_mttkrp(
    offsets: np.ndarray,
    coords: np.ndarray,
    values: np.ndarray,
    factors: Sequence[np.ndarray],
    slab_rows: np.ndarray | None,
    target: int | None,
    out: np.ndarray,
    *,
    fibres: bool,
    carry: Carry | None = None,
    kept: FibreSums | None = None,
) -> None:
    """Add a run's share of one MTTKRP to ``out``: Algorithms 1 to 3, for any order.

    ``factors`` stand for the columns of ``coords``, and ``slab_rows`` has a row for each slice.
    ``target`` is the factor whose MTTKRP is wanted, and the matrix ``out`` has the values' dtype,
    with a ``carry`` if that is float32. With ``target=None`` it is the slab mode's: ``out`` is then
    float64, with a row for each slice, and ``slab_rows`` is not used.

    With ``fibres``, a long fibre's other rows are fetched once. The slab mode's MTTKRP then fills
    ``kept``, with which any but the last factor's can skip those fibres' entries.
    """
    counts = [factor.ndim - 1 for factor in factors]
    firsts = list(itertools.accumulate(counts, initial=0))
    inputs = [n for n in range(len(factors)) if n != target]
    sides = (-1,) if target is None else (-1, *factors[target].shape[1:-1])
    role = "slab" if target is None else "leaf" if fibres and target + 1 == len(counts) else "other"
    far = sum(
        _is_far(factors, n) << bit for bit, n in enumerate([*inputs, target]) if n is not None
    )
    form = (role, tuple(counts[n] for n in inputs), len(sides), fibres, far)
    spare, kept = carry or _NO_CARRY, kept or _none_kept(values.dtype)
    matrices = [*(factors[n] for n in inputs), kept.rows if slab_rows is None else slab_rows]
    for panel, (columns, width) in enumerate(panels(out.shape[1])):
        arguments = (
            *(offsets, coords, values),
            tuple(matrix[..., columns] for matrix in matrices),
            tuple(firsts[n] for n in (*inputs, target or 0)),
            out[:, columns].reshape(*sides, width),
            *(spare.counts[panel if carry else 0], spare.slots, kept.ends),
            *(spare.rows[:, columns], kept.rows[:, columns]),
        )
        mttkrp_kernel(values.dtype, width, *form)(arguments)


def _is_far(factors: Sequence[np.ndarray], n: int) -> bool:
    return factors[n].nbytes > _NEAR_BYTES and sum(f.nbytes for f in factors) > _CACHED_BYTES
