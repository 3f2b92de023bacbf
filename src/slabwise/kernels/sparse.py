"""Tuned kernels for sparse slices.

A run of slices is ``(offsets, coords, values)``: slice k holds the entries from ``offsets[k]`` to
``offsets[k + 1]``, and ``coords`` has a uint32 column for each mode but the slab mode. Entries are
sorted. A fibre is a run of entries that differ in the last column only.

Factors have the values' dtype and a padded width, as in ``rows``. Sums are float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import panels
from slabwise.kernels.simd import (
    add_to_row,
    load_row,
    plus,
    prefetch_rows,
    splat,
    times,
    times_rows,
    zeros,
)

_AHEAD = 16  # entries between the prefetch of a row and its use
_LONG_FIBRE = 16  # under this mean length, a fibre's mispredicted end costs more than it saves
_SAMPLE = 1024
_CACHED_BYTES = 512 << 10  # factors this small stay in the cache, and prefetching only costs


def has_long_fibres(coords: np.ndarray) -> bool:
    """Whether the kernels should work fibre by fibre, judged from a sample of neighbours."""
    if coords.shape[1] < 2 or len(coords) < 2 * _LONG_FIBRE:
        return False
    step = (len(coords) // _SAMPLE) | 1
    ends = (coords[:-1:step, :-1] != coords[1::step, :-1]).any(axis=1)
    return bool(ends.mean() * _LONG_FIBRE < 1)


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
) -> None:
    """Add a run's share of one MTTKRP to ``out``: Algorithms 1 to 3, for any order.

    ``factors`` has a matrix for each column of ``coords``, and ``slab_rows`` a row for each
    slice. ``target`` is the column whose MTTKRP is wanted. With ``target=None`` it is the slab
    mode's: ``out`` then has a row for each slice, and ``slab_rows`` is not used.
    """
    leaf = coords.shape[1] - 1
    inputs = tuple(n for n in range(leaf if fibres else leaf + 1) if n != target)
    role = "slab" if target is None else "leaf" if fibres and target == leaf else "other"
    far = sum(factor.nbytes for factor in factors) > _CACHED_BYTES
    for columns, width in panels(out.shape[1]):
        matrices = tuple(factors[n][:, columns] for n in inputs)
        leaf_factor = factors[leaf][:, columns]
        _mttkrp_kernel(values.dtype, width, len(inputs), role, fibres)(
            (offsets, coords, values, far),
            matrices,
            inputs,
            leaf_factor,
            leaf_factor if slab_rows is None else slab_rows[:, columns],
            target or 0,
            out[:, columns],
        )


@functools.cache
def _mttkrp_kernel(dtype: np.dtype, width: int, n_inputs: int, role: str, fibres: bool) -> Any:
    to_slab, to_leaf = role == "slab", role == "leaf"

    def by_entries(
        run: Any, factors: Any, inputs: Any, _: Any, slab_rows: Any, target: int, out: Any
    ) -> None:
        offsets, coords, values, far = run
        last = len(values) - 1
        for k in range(len(offsets) - 1):
            if to_slab:
                total = zeros(width)
                for e in range(offsets[k], offsets[k + 1]):
                    if far:
                        prefetch_rows(factors, inputs, coords, min(e + _AHEAD, last), width)
                    value = splat(values[np.uint64(e)], width)
                    total = plus(total, times_rows(factors, inputs, coords, e, value))
                add_to_row(out, k, total)
            else:
                slab_row = load_row(slab_rows, k, width)
                for e in range(offsets[k], offsets[k + 1]):
                    if far:
                        ahead = min(e + _AHEAD, last)
                        prefetch_rows(factors, inputs, coords, ahead, width)
                        prefetch_rows((out,), (target,), coords, ahead, width)
                    value = times(splat(values[np.uint64(e)], width), slab_row)
                    row = coords[np.uint64(e), np.uint64(target)]
                    add_to_row(out, row, times_rows(factors, inputs, coords, e, value))

    def by_fibres(
        run: Any, factors: Any, inputs: Any, leaves: Any, slab_rows: Any, target: int, out: Any
    ) -> None:
        offsets, coords, values, far = run
        last = len(values) - 1
        leaf = n_inputs if to_slab or to_leaf else n_inputs + 1
        for k in range(len(offsets) - 1):
            e, stop = offsets[k], offsets[k + 1]
            while e < stop:
                first, total = e, zeros(width)
                if to_leaf:
                    weight = times_rows(factors, inputs, coords, e, load_row(slab_rows, k, width))
                same = True
                while same:
                    value, row = splat(values[np.uint64(e)], width), coords[np.uint64(e), leaf]
                    if far:
                        ahead = min(e + _AHEAD, last)
                        prefetch_rows((out if to_leaf else leaves,), (leaf,), coords, ahead, width)
                    if to_leaf:
                        add_to_row(out, row, times(value, weight))
                    else:
                        total = plus(total, times(value, load_row(leaves, row, width)))
                    e += 1
                    same = e < stop
                    for n in range(leaf):
                        same = same and coords[np.uint64(e), n] == coords[np.uint64(first), n]
                if to_slab:
                    add_to_row(out, k, times_rows(factors, inputs, coords, first, total))
                elif not to_leaf:
                    total = times(total, load_row(slab_rows, k, width))
                    total = times_rows(factors, inputs, coords, first, total)
                    add_to_row(out, coords[first, target], total)

    factor = array(dtype, 2, "A")
    arguments = (
        types.Tuple((array(np.int64, 1), array(np.uint32, 2), array(dtype, 1), types.boolean)),
        types.Tuple((factor,) * n_inputs),
        types.Tuple((types.int64,) * n_inputs),
        factor,
        factor,
        types.int64,
        array(np.float64, 2, "A", writable=True),
    )
    return compile_kernel(
        by_fibres if fibres else by_entries, arguments, dtype, width, n_inputs, role
    )
