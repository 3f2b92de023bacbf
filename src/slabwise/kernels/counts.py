"""The tuned kernels of the losses for counts, on runs of slices as ``sparse`` describes them.

An entry's *terms* are the product of its rows of all factors, and its *mean* ``m`` is their sum.
Its count is shared among the components in proportion to the terms.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned
from slabwise.kernels.simd import (
    add_to_row,
    lane_sum,
    load_row,
    plus,
    prefetch_rows,
    splat,
    store_row,
    times,
    times_rows,
    zeros,
)

LEAST_MEAN = 1e-150  # of the unit: a count in a cell that the model rules out is then shared as 0
_AHEAD = 12
_BATCH = 32  # entries whose weights are worked out together, as vectors
_CACHED_BYTES = 256 << 10
_LOG_SERIES = tuple(2 / n for n in range(21, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, 0, -1))
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.uint64))
_ONE, _WHOLE = (int(np.float64(x).view(np.uint64)) for x in (1, 2**52))


@register_jitable(forceinline=True, error_model="numpy")
def _log(x: float) -> float:
    """Of a normal number above 0. The C library's is a call, which keeps a loop from vectors."""
    bits = np.float64(x).view(np.uint64) + np.uint64(_ONE - _ROOT_HALF)
    exponent = np.uint64(bits >> np.uint64(52) | np.uint64(_WHOLE)).view(np.float64)
    rest = np.uint64((bits & np.uint64(2**52 - 1)) + np.uint64(_ROOT_HALF)).view(np.float64)
    s, total = (rest - 1) / (rest + 1), 0.0
    for coefficient in _LOG_SERIES:
        total = total * (s * s) + coefficient
    return (exponent - (2.0**52 + 1023)) * math.log(2) + s * total


@register_jitable(forceinline=True, error_model="numpy")
def _chance(m: float) -> float:
    """``1 - exp(-m)``, from a series at ``m / 128`` and seven doublings."""
    t, total = min(m, 40.0) / -128, 0.0
    for coefficient in _EXP_SERIES:
        total = (total + coefficient) * t
    for _ in range(7):
        total *= total + 2
    return -total


def weigh_counts(x: np.ndarray, means: np.ndarray, unit: float, *, binary: bool) -> float:
    """The deviance. It turns ``means`` into the weights of `add_shares`. Both are contiguous."""
    terms = np.empty(x.size)
    _weighing_kernel()(x.reshape(-1), means.reshape(-1), LEAST_MEAN * unit, binary, terms)
    return 2 * terms.sum()


@functools.cache
def _weighing_kernel() -> Any:
    def weigh(x: Any, means: Any, least: float, binary: bool, terms: Any) -> None:
        if binary:
            for n in range(len(x)):
                chance = _chance(means[n] + least)
                terms[n] = means[n] * (1 - x[n]) - x[n] * _log(chance)
                means[n] = x[n] / chance
        else:
            for n in range(len(x)):
                ratio = x[n] / (means[n] + least)
                terms[n] = x[n] * _log(ratio + 1e-300) + (means[n] - x[n])
                means[n] = ratio

    out = array(np.float64, 1, writable=True)
    arguments = (array(np.float64, 1), out, types.float64, types.boolean, out)
    return compile_kernel(weigh, arguments, fastmath={"contract"})


def add_shares(
    run: tuple[np.ndarray, np.ndarray, np.ndarray],
    factors: Sequence[np.ndarray],
    sums: Sequence[np.ndarray | None],
    unit: float,
    *,
    binary: bool = False,
) -> np.ndarray:
    """Add ``terms * x / m`` to each entry's row of those ``sums`` that are given. Gives ``m``.

    ``run`` is ``(offsets, coords, values)``. There is a factor for each axis, of which the first
    has a row for each slice, and ``m = unit * Σ terms``. If ``binary``, the divisor is
    ``1 - exp(-m)``. All are float64, and of one padded width.
    """
    width, means = factors[0].shape[1], np.empty(len(run[2]))
    wanted = tuple(own is not None for own in sums)
    outs = tuple(np.empty((0, width)) if own is None else own for own in sums)
    far = sum(factor.nbytes for factor in factors[1:]) > _CACHED_BYTES
    kernel = _shares_kernel(width, len(factors) - 1)
    scratch = aligned((_BATCH, width), zero=False), np.empty(_BATCH)
    first, rest = (factors[0], outs[0], wanted[0]), (tuple(factors[1:]), outs[1:], wanted[1:])
    kernel(run, first, rest, tuple(range(len(outs) - 1)), (unit, binary, far), means, scratch)
    return means


@functools.cache
def _shares_kernel(width: int, n_columns: int) -> Any:
    def share_out(
        run: Any, first: Any, rest: Any, columns: Any, settings: Any, means: Any, scratch: Any
    ) -> None:
        (offsets, coords, values), (unit, binary, far) = run, settings
        (slab_rows, slab_sums, wants_slab), (factors, sums, wanted) = first, rest
        terms, weights = scratch
        last, least = len(values) - 1, LEAST_MEAN * unit
        for k in range(len(offsets) - 1):
            slab_row, total = load_row(slab_rows, k, width), zeros(width)
            for top in range(offsets[k], offsets[k + 1], _BATCH):
                count = min(_BATCH, offsets[k + 1] - top)
                for n in range(count):
                    if far:
                        prefetch_rows(factors, columns, coords, min(top + n + _AHEAD, last), width)
                    for c in range(n_columns):
                        if far and wanted[c]:
                            prefetch_rows((sums[c],), (c,), coords, top + n, width)
                    own = times_rows(factors, columns, coords, top + n, slab_row)
                    store_row(terms, n, own)
                    weights[np.uint64(n)] = lane_sum(own)
                for n in range(count):
                    e, mean = np.uint64(top + n), max(weights[np.uint64(n)] * unit, least)
                    means[e] = weights[np.uint64(n)] * unit
                    weights[np.uint64(n)] = values[e] / (_chance(mean) if binary else mean)
                for n in range(count):
                    share = times(load_row(terms, n, width), splat(weights[np.uint64(n)], width))
                    total = plus(total, share)
                    for c in range(n_columns):
                        if wanted[c]:
                            add_to_row(sums[c], coords[np.uint64(top + n), c], share)
            if wants_slab:
                add_to_row(slab_sums, k, total)

    factor, out = array(np.float64, 2, "A"), array(np.float64, 2, "A", writable=True)
    own, vector = (factor, out, types.boolean), array(np.float64, 1, writable=True)
    arguments = (
        types.Tuple((array(np.int64, 1), array(np.uint32, 2), array(np.float64, 1))),
        types.Tuple(own),
        types.Tuple([types.UniTuple(kind, n_columns) for kind in own]),
        types.UniTuple(types.int64, n_columns),
        types.Tuple((types.float64, types.boolean, types.boolean)),
        vector,
        types.Tuple((out, vector)),
    )
    return compile_kernel(share_out, arguments, width, n_columns, _nrt=False, fastmath={"contract"})
