"""Rows of a delimited table, parsed from bytes.

The kernel takes only what is plainly right. It leaves to its caller any column with another kind
of cell, and all the text if a row is not plain CSV of the right length.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from slabwise.kernels.decimals import powers_of_ten, read_decimal, read_short_decimal
from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.words import find_byte, trailing_zeros

_NEWLINE, _SPACE, _QUOTE, _MINUS, _POINT, _COMMA, _ZERO, _NINE, _A, _N = b'\n "-.,09an'
_U = np.uint64  # mixed with a signed integer, it would become a float
_SKIPPED = -(2**62)


class Cells(NamedTuple):
    """Parsed rows. In ``numbers`` (rows, columns), NaN is a cell that is empty, NA or NaN.

    Each of ``ids`` is int64 if all its cells read back as typed, and otherwise holds strings.
    The columns in ``left`` are not parsed. ``marks`` has the (row, column) of the first number
    with a point and of the first with a point that may separate thousands, as in 1.234, and then
    the same for a comma. Where there is none, the row is -1.
    """

    ids: list[np.ndarray]
    numbers: np.ndarray
    left: list[int]
    marks: np.ndarray


def parse_cells(
    text: bytes,
    n_lines: int,
    separator: str,
    points: str,
    n_columns: int,
    ids: Sequence[int],
    numbers: Sequence[int],
) -> Cells | None:
    """Parse the columns ``ids`` and ``numbers`` of UTF-8 text that ends in a newline.

    ``points`` holds the one or two decimal marks that are allowed. Blank lines are skipped.
    """
    data = np.frombuffer(text, np.uint8)
    room = min(n_lines, len(data) // n_columns + 1)
    slots = np.full(n_columns, _SKIPPED)
    slots[list(numbers)], slots[list(ids)] = np.arange(len(numbers)), ~np.arange(len(ids))
    values, spans = np.empty((room, len(numbers))), np.empty((len(ids), room, 2), np.int64)
    left, marks = np.zeros(n_columns, bool), np.full((4, 2), -1)
    signs = (ord(separator), ord(points[0]), ord(points[-1]))
    n_rows = _rows_kernel()(data, signs, slots, powers_of_ten(), values, spans, left, marks)
    if n_rows < 0:
        return None
    found = [_ids(text, each[:n_rows]) for each in spans]
    left[list(ids)] |= np.array([len(each) < n_rows for each in found], bool)
    return Cells(found, values[:n_rows], np.flatnonzero(left).tolist(), marks)


def _ids(text: bytes, spans: np.ndarray) -> np.ndarray:
    """One column's ids, or none if any has padding or quotes in it."""
    out = np.empty(len(spans), np.int64)
    if _ids_kernel()(np.frombuffer(text, np.uint8), spans, out):
        return out
    firsts = np.flatnonzero(out == np.arange(len(out)))
    names = [text[start:end].decode() for start, end in spans[firsts].tolist()]
    if names != list(map(str.strip, names)) or '"' in "".join(names):
        return out[:0]
    cells = np.empty(len(out), object)
    cells[firsts] = names
    return cells[out]


@functools.cache
def _rows_kernel() -> Any:
    signs = types.UniTuple(types.int64, 3)
    inputs = (array(np.uint8, 1), signs, array(np.int64, 1), array(np.uint64, 2))
    outputs = ((np.float64, 2), (np.int64, 3), (np.bool_, 1), (np.int64, 2))
    arguments = (*inputs, *(array(*each, writable=True) for each in outputs))
    return compile_kernel(_rows, arguments, _nrt=False)


@functools.cache
def _ids_kernel() -> Any:
    out = array(np.int64, 1, writable=True)
    return compile_kernel(_number_ids, (array(np.uint8, 1), array(np.int64, 2), out))


def _rows(
    data: np.ndarray,
    signs: tuple[int, int, int],
    slots: np.ndarray,
    tens: np.ndarray,
    values: np.ndarray,
    spans: np.ndarray,
    left: np.ndarray,
    marks: np.ndarray,
) -> int:
    """The count of rows, or -1. A column's slot is its place in ``values``, or ~ that in spans."""
    separator, point, other_point = signs
    at = row = 0
    while at < len(data):
        if data[_U(at)] == _NEWLINE:
            at += 1
            continue
        if row == len(values):
            return -1
        known = _POINT if marks[0, 0] >= 0 else _COMMA if marks[2, 0] >= 0 else -1
        column, solid = 0, False  # a row of blanks is no row, and the caller knows what is blank
        while True:
            at, after = _short_numbers(data, at, column, slots, separator, known, tens, values[row])
            solid, column, slot = solid or after > column, after, slots[after]
            start, end, at = _cell(data, at, separator)
            if at < 0:
                return -1
            solid = solid or _is_solid(data, start, end)
            if slot >= 0:
                first = _past_spaces(data, start)
                number, stop, mark = read_decimal(data, first, tens, point, other_point)
                values[row, slot] = number
                if math.isnan(number) or _past_spaces(data, stop) != end:
                    left[column] |= not _is_missing(data, start, end)
                elif data[mark] == point or data[mark] == other_point:
                    _note_mark(data, first, mark, stop, row, column, marks)
            elif slot != _SKIPPED:
                spans[~slot, row, 0], spans[~slot, row, 1] = start, end
            column += 1
            if column == len(slots) or data[_U(at)] != separator:
                break
            at += 1
        while data[_U(at)] == separator:
            at += 1
        if column < len(slots) or not solid or data[_U(at)] != _NEWLINE:
            return -1
        row += 1
    return row


@register_jitable(_nrt=False)
def _short_numbers(
    data: np.ndarray,
    at: int,
    column: int,
    slots: np.ndarray,
    separator: int,
    point: int,
    tens: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Parse the commonest kind of cell, short of the last column. Returns where it stopped."""
    # The ends come from a mask of 64 bytes, so that no cell has to wait for the one before it.
    base, ends = at - 64, _U(0)
    while column + 1 < len(slots) and slots[_U(column)] >= 0:
        if not ends:
            base += 64
            if base + 64 > len(data):
                break
            ends = find_byte(data, base, separator)
            if not ends:
                break
        end, ends = base + trailing_zeros(ends), ends & (ends - _U(1))
        number = read_short_decimal(data, at, end, tens, point)
        if math.isnan(number):
            break
        out[_U(slots[_U(column)])] = number
        at, column = end + 1, column + 1
    return at, column


@register_jitable(_nrt=False)
def _past_spaces(data: np.ndarray, at: int) -> int:
    while data[_U(at)] == _SPACE:
        at += 1
    return at


@register_jitable(_nrt=False)
def _note_mark(
    data: np.ndarray, first: int, mark: int, end: int, row: int, column: int, marks: np.ndarray
) -> None:
    kind = 2 * (data[_U(mark)] == _COMMA)
    if end - mark == 4 and marks[kind, 0] < 0:  # after a sure mark, a doubtful one tells nothing
        first += data[first] < _ZERO and first < mark
        in_digits = min(data[mark + 1], data[mark + 2]) >= _ZERO
        in_digits &= max(data[mark + 1], data[mark + 2]) <= _NINE
        kind += in_digits and 0 < mark - first <= 3 and data[first] != _ZERO
    if marks[_U(kind), 0] < 0:
        marks[kind, 0], marks[kind, 1] = row, column


@register_jitable(_nrt=False)
def _cell(data: np.ndarray, start: int, separator: int) -> tuple[int, int, int]:
    """Where a cell's text starts and ends, inside any quotes, and where the cell ends, or -1."""
    at = start
    if data[_U(at)] != _QUOTE:
        while data[_U(at)] != separator and data[_U(at)] != _NEWLINE:
            if data[_U(at)] == _QUOTE:
                return start, at, -1
            at += 1
        return start, at, at
    while at + 2 < len(data):
        at += 1
        if data[_U(at)] == _QUOTE:
            at += 1
            if data[_U(at)] != _QUOTE:
                return start + 1, at - 1, at
    return start, at, -1


@register_jitable(_nrt=False)
def _is_solid(data: np.ndarray, start: int, end: int) -> bool:
    """Whether the text has more than blanks, among which is the no-break space."""
    while start < end and (data[start] <= _QUOTE or data[start] in (0xC2, 0xA0)):
        start += 1
    return start < end


@register_jitable(_nrt=False)
def _is_missing(data: np.ndarray, start: int, end: int) -> bool:
    if not 2 <= end - start <= 3 or data[start] | 32 != _N or data[start + 1] | 32 != _A:
        return start == end
    return end - start == 2 or data[start + 2] | 32 == _N


def _number_ids(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> bool:
    """True, with the integers in ``out``; or False, with the first row that has each row's text."""
    for row in range(len(spans)):
        start, end = spans[row, 0], spans[row, 1]
        first = start + (data[start] == _MINUS)
        at, whole = first, 0
        while at < end and _ZERO <= data[_U(at)] <= _NINE:
            whole = 10 * whole + (data[_U(at)] - _ZERO)
            at += 1
        if at < end or not 0 < end - first <= 18 or (data[first] == _ZERO and end - start > 1):
            _first_rows(data, spans, out)
            return False
        out[row] = -whole if first > start else whole
    return True


@register_jitable
def _first_rows(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    size = 2
    while size < 2 * len(spans):
        size *= 2
    table = np.zeros(size, np.int32)  # a row plus 1, by the FNV hash of its text
    for row in range(len(spans)):
        start, length = spans[row, 0], spans[row, 1] - spans[row, 0]
        code = _U(0xCBF29CE484222325)
        for at in range(start, start + length):
            code = (code ^ _U(data[at])) * _U(0x100000001B3)
        slot = np.int64(code ^ (code >> _U(29))) & (size - 1)
        while table[slot]:
            other, n_same = spans[table[slot] - 1, 0], 0
            if spans[table[slot] - 1, 1] - other == length:
                while n_same < length and data[other + n_same] == data[start + n_same]:
                    n_same += 1
                if n_same == length:
                    break
            slot = (slot + 1) & (size - 1)
        table[slot] = table[slot] or row + 1
        out[row] = table[slot] - 1
