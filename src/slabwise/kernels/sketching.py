"""Count sketches of a tensor's unfoldings: its fibres, added into a few with random signs.

A *row* is a run of cells along the last axis. Where a row goes depends only on its key, a 64-bit
number made from its indices, so the sketch is the same however the tensor is cut.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from slabwise.kernels.jit import array, compile_kernel


def scatter_segments(
    rows: np.ndarray,
    keys: np.ndarray,
    first: int,
    places: np.ndarray,
    signs: np.ndarray,
    out: np.ndarray,
) -> None:
    """For an axis but the last: add row r to ``out[places[r]]``, a segment at a time.

    Rows begin at index ``first``. Each segment of ``len(signs)`` cells is multiplied by ``signs``
    and by a sign of its own, and lands at a random column.
    """
    _segments_kernel()(rows, keys, first, places, signs, out)


def scatter_rows(rows: np.ndarray, keys: np.ndarray, first: int, out: np.ndarray) -> None:
    """For the last axis: add each row to a random row of ``out``, with a random sign."""
    _rows_kernel()(rows, keys, first, out)


@register_jitable
def _draw(key: Any, count: Any) -> Any:
    """A number under ``count`` and a sign, by the finaliser of SplitMix64."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    place = (key >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)
    return np.int64(place), 1.0 - 2.0 * np.int64(key >> np.uint64(31) & np.uint64(1))


_ROWS = (array(np.float64, 2), array(np.uint64, 1), array(np.int64, 1).dtype)
_OUT = array(np.float64, 2, writable=True)


@functools.cache
def _segments_kernel() -> Any:
    def segments(rows: Any, keys: Any, first: int, places: Any, signs: Any, out: Any) -> None:
        step, last = len(signs), first + rows.shape[1]
        for r in range(len(rows)):
            for origin in range(first // step * step, last, step):
                key = keys[r] + np.uint64(origin) * np.uint64(0x9E3779B97F4A7C15)
                column, sign = _draw(key, out.shape[1] - step + 1)
                low, high = max(origin, first), min(origin + step, last)
                cells, flips = rows[r, low - first : high - first], signs[low - origin :]
                target = out[places[r], column + low - origin :]
                for n in range(len(cells)):
                    target[n] += sign * flips[n] * cells[n]

    return compile_kernel(segments, (*_ROWS, array(np.int64, 1), array(np.float64, 1), _OUT))


@functools.cache
def _rows_kernel() -> Any:
    def whole_rows(rows: Any, keys: Any, first: int, out: Any) -> None:
        for r in range(len(rows)):
            place, sign = _draw(keys[r], len(out))
            cells, target = rows[r], out[place, first:]
            for n in range(len(cells)):
                target[n] += sign * cells[n]

    return compile_kernel(whole_rows, (*_ROWS, _OUT))
