"""Loops that add products of sparse entries to the rows of a dense result."""

import functools
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel

_PLACES, _VALUES = array(np.int64, 1), array(np.float64, 1)
_OUT = array(np.float64, 2, writable=True)


def add_rows(out: np.ndarray, places: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
    """``out[places[e]] += values[e] * rows[e]``."""
    _rows_kernel()(out, places, values, np.ascontiguousarray(rows, np.float64))


def add_matches(
    out: np.ndarray,
    left: tuple[np.ndarray, np.ndarray],
    right: tuple[np.ndarray, np.ndarray],
    starts: np.ndarray,
    stops: np.ndarray,
) -> None:
    """``out[rows[e], columns[f]] += a[e] * b[f]``, for each f from ``starts[e]`` to ``stops[e]``.

    ``left`` is (rows, a) and ``right`` is (columns, b).
    """
    _matches_kernel()(out, *left, *right, starts, stops)


@functools.cache
def _rows_kernel() -> Any:
    def scatter_rows(out: Any, places: Any, values: Any, rows: Any) -> None:
        for e in range(len(places)):
            place, value = places[e], values[e]
            for column in range(out.shape[1]):
                out[place, column] += value * rows[e, column]

    return compile_kernel(scatter_rows, (_OUT, _PLACES, _VALUES, array(np.float64, 2)))


@functools.cache
def _matches_kernel() -> Any:
    def scatter_matches(
        out: Any, rows: Any, a: Any, columns: Any, b: Any, starts: Any, stops: Any
    ) -> None:
        for e in range(len(rows)):
            for f in range(starts[e], stops[e]):
                out[rows[e], columns[f]] += a[e] * b[f]

    return compile_kernel(scatter_matches, (_OUT, *(_PLACES, _VALUES) * 2, _PLACES, _PLACES))
