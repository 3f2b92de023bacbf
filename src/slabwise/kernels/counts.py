"""The tuned kernel of the losses for counts, on runs of slices as ``sparse`` describes them.

An entry's *terms* are the product of its rows of all factors, and its *mean* ``m`` is their sum.
Its count is shared among the components in proportion to the terms.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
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
    scratch = np.empty((_BATCH, width)), np.empty(_BATCH)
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
                    weights[np.uint64(n)] = values[e] / (-math.expm1(-mean) if binary else mean)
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
    return compile_kernel(share_out, arguments, width, n_columns, _nrt=False)
