"""Lines of numbers, parsed from bytes.

The kernel takes the lines that are plainly right and lists the rest for its caller, which has
``float`` and can word an error. Decimals are correctly rounded: by one exact multiplication or
division where that is possible (Clinger, 1990), else by a 128-bit product (Lemire, 2021).
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from slabwise.kernels.jit import array, compile_kernel

_NEWLINE, _SPACE, _TAB, _HASH, _PERCENT, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n \t#%+-.09e"
_MAX_POWER = 280  # 19 digits times 10**±280 is neither subnormal nor infinite
_EXACT_TENS = np.array([float(10**power) for power in range(23)])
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
    n_rows, n_left = _kernel()(data, lowest, highest, has_value, _tens(), coords, values, left)
    return Lines(coords[:n_rows], values[:n_rows], left[:n_left], n_lines)


@functools.cache
def _kernel() -> Any:
    bounds = array(np.int64, 1)
    inputs = (array(np.uint8, 1), bounds, bounds, types.boolean, array(np.uint64, 2))
    outputs = ((np.uint32, 2), (np.float64, 1), (np.int64, 2))
    return compile_kernel(_parse, (*inputs, *(array(*each, writable=True) for each in outputs)))


@functools.cache
def _tens() -> np.ndarray:
    """The leading 128 bits of each power of ten, rounded down, as a high and a low word."""
    rows = []
    for power in range(-_MAX_POWER, _MAX_POWER + 1):
        scaled = (10 ** max(power, 0) << 1200) // 10 ** max(-power, 0)
        rows.append(divmod(scaled >> (scaled.bit_length() - 128), 2**64))
    return np.array(rows, np.uint64)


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
                number, at = _decimal(data, first, tens)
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


@register_jitable(_nrt=False)  # counting references to the arrays would double the time
def _decimal(data: np.ndarray, at: int, tens: np.ndarray) -> tuple[float, int]:
    """The number that starts at ``at``, or NaN if there is any doubt, and where it ends."""
    sign = -1.0 if data[at] == _MINUS else 1.0
    if data[at] == _MINUS or data[at] == _PLUS:
        at += 1
    digits, n_digits, power, in_fraction, cut = _U(0), 0, 0, 0, False
    while True:
        byte = data[_U(at)]
        if _ZERO <= byte <= _NINE:
            n_digits += 1
            if digits < _U(10**18):
                digits = digits * _U(10) + _U(byte - _ZERO)
                power -= in_fraction
            else:
                cut = cut or byte != _ZERO
                power += 1 - in_fraction
        elif byte == _POINT and not in_fraction:
            in_fraction = 1
        else:
            break
        at += 1
    if data[at] | 32 == _E:
        step = -1 if data[at + 1] == _MINUS else 1
        at += 2 if data[at + 1] == _MINUS or data[at + 1] == _PLUS else 1
        first, exponent = at, 0
        while _ZERO <= data[at] <= _NINE and at - first < 6:
            exponent = 10 * exponent + (data[at] - _ZERO)
            at += 1
        if at == first:
            return math.nan, at
        power += step * exponent
    if n_digits == 0 or abs(power) > _MAX_POWER or not _ends_number(data[at]):
        return math.nan, at
    high, low = tens[power + _MAX_POWER, 0], tens[power + _MAX_POWER, 1]
    number = _scaled(digits, power, high, low)
    if cut and number != _scaled(digits + _U(1), power, high, low):
        return math.nan, at
    return sign * number, at


@register_jitable
def _scaled(digits: Any, power: int, ten_high: Any, ten_low: Any) -> float:
    """``digits * 10**power`` correctly rounded, or NaN where 128 bits cannot tell."""
    if digits <= _U(2**53) and abs(power) <= 22:
        exact = float(digits)
        return exact / _EXACT_TENS[-power] if power < 0 else exact * _EXACT_TENS[power]
    if digits == 0:
        return 0.0
    shift = 0
    for step in (32, 16, 8, 4, 2, 1):
        if digits >> _U(64 - step) == 0:
            digits <<= _U(step)
            shift += step
    carry = _high_product(digits, ten_low)
    low = digits * ten_high + carry
    high = _high_product(digits, ten_high) + _U(low < carry)
    # The true product is at most 2 above (high, low). Keep 53 bits, and round on the rest.
    n_spare = 10 + int(high >> _U(63) != 0)
    half = _U(1) << _U(n_spare - 1)
    spare = high & (half + half - _U(1))
    if (spare == half and low == 0) or (spare == half - _U(1) and low >= ~_U(1)):
        return math.nan
    mantissa = (high >> _U(n_spare)) + _U(spare >= half)
    return math.ldexp(float(mantissa), (217706 * power >> 16) + 1 + n_spare - shift)


@register_jitable
def _high_product(a: Any, b: Any) -> Any:
    """The upper 64 bits of ``a * b``."""
    mask, half = _U(2**32 - 1), _U(32)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    other = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)
