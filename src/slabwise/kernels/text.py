"""Lines of numbers, parsed from bytes.

The kernel takes the lines that are plainly right and lists the rest for its caller, which has
``float`` and can word an error.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from slabwise.kernels.decimals import powers_of_ten, read_decimal
from slabwise.kernels.jit import array, compile_kernel

_NEWLINE, _SPACE, _TAB, _HASH, _PERCENT, _POINT, _ZERO, _NINE = b"\n \t#%.09"
_U = np.uint64  # mixed with a signed integer, it would become a float


class Lines(NamedTuple):
    """Parsed lines. ``left`` is ``(row, byte offset)`` of each row that the caller must fill."""

    coords: np.ndarray
    values: np.ndarray
    left: np.ndarray
    n_lines: int


def parse_lines(text: bytes, lowest: np.ndarray, highest: np.ndarray, has_value: bool) -> Lines:
    """Parse lines of ``len(lowest)`` indices, each within its bounds, and perhaps a value.

    ``text`` must end in a newline. Blank lines, and all that follows ``#`` or ``%``, are skipped.
    With no value column the values are 1.
    """
    data = np.frombuffer(text, np.uint8)
    n_lines = int(np.count_nonzero(data == _NEWLINE))
    # A good line has two bytes a number. If there are more rows, one of those left is bad.
    room = min(n_lines, len(data) // (2 * (len(lowest) + has_value)) + 1)
    coords = np.empty((room, len(lowest)), np.uint32)
    values = np.empty(room)
    left = np.empty((room, 2), np.int64)
    tens = powers_of_ten()
    n_rows, n_left = _kernel()(data, lowest, highest, has_value, tens, coords, values, left)
    return Lines(coords[:n_rows], values[:n_rows], left[:n_left], n_lines)


@functools.cache
def _kernel() -> Any:
    bounds = array(np.int64, 1)
    inputs = (array(np.uint8, 1), bounds, bounds, types.boolean, array(np.uint64, 2))
    outputs = ((np.uint32, 2), (np.float64, 1), (np.int64, 2))
    return compile_kernel(_parse, (*inputs, *(array(*each, writable=True) for each in outputs)))


def _parse(
    data: np.ndarray,
    lowest: np.ndarray,
    highest: np.ndarray,
    has_value: bool,
    tens: np.ndarray,
    coords: np.ndarray,
    values: np.ndarray,
    left: np.ndarray,
) -> tuple[int, int]:
    order = len(lowest)
    at = row = n_left = 0
    while at < len(data) and row < len(values):
        start, column, good = at, 0, True
        values[row] = 1.0
        while good:
            while data[_U(at)] == _SPACE or data[_U(at)] == _TAB:
                at += 1
            byte = data[_U(at)]
            if byte in (_NEWLINE, _HASH, _PERCENT):
                break
            first, whole = at, 0
            while _ZERO <= byte <= _NINE:
                whole = 10 * whole + (byte - _ZERO)
                at += 1
                byte = data[_U(at)]
            number = float(whole)
            if at - first > 15 or not _ends_number(byte):
                number, at = read_decimal(data, first, tens)
                number = number if _ends_number(data[_U(at)]) else math.nan
            if column < order:
                good = lowest[column] <= number <= highest[column] and number == int(number)
                coords[row, column] = int(number) if good else 0
            else:
                good = not math.isnan(number)
                values[row] = number
            column += 1
        while data[_U(at)] != _NEWLINE:
            at += 1
        at += 1
        if column > 0:
            if not good or column != order + has_value:
                left[n_left, 0], left[n_left, 1] = row, start
                n_left += 1
            row += 1
    return row, n_left


@register_jitable
def _ends_number(byte: int) -> bool:
    return byte in (_SPACE, _NEWLINE, _TAB)
