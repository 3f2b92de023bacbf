"""Decimal numbers, parsed from bytes inside a kernel.

They are correctly rounded: by one exact multiplication or division where that is possible
(Clinger, 1990), else by a 128-bit product (Lemire, 2021).
"""

import functools
import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from slabwise.kernels.words import high_product, leading_zeros, power_of_two

_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"+-.09e"
_MAX_POWER = 280  # 19 digits times 10**±280 is neither subnormal nor infinite
_EXACT_TENS = np.array([float(10**power) for power in range(23)])
_SIGNS = np.array([1.0, -1.0])
_U = np.uint64  # mixed with a signed integer, it would become a float


@functools.cache
def powers_of_ten() -> np.ndarray:
    """The leading 128 bits of each power of ten, rounded down, as a high and a low word."""
    rows = []
    for power in range(-_MAX_POWER, _MAX_POWER + 1):
        scaled = (10 ** max(power, 0) << 1200) // 10 ** max(-power, 0)
        rows.append(divmod(scaled >> (scaled.bit_length() - 128), 2**64))
    return np.array(rows, np.uint64)


@register_jitable(_nrt=False)  # counting references to the arrays would double the time
def read_decimal(data: np.ndarray, at: int, tens: np.ndarray) -> tuple[float, int]:
    """The number that starts at ``at``, or NaN if there is any doubt, and its end."""
    negative = data[_U(at)] == _MINUS
    first = at + (negative | (data[_U(at)] == _PLUS))
    digits, mark = _more_digits(data, first, _U(0))
    at, power, cut = mark, 0, False
    if data[_U(mark)] == _POINT:
        digits, at = _more_digits(data, mark + 1, digits)
        power = mark + 1 - at
    n_digits = mark - first - power
    if n_digits > 19:
        digits, n_cut, cut = _leading_digits(data, first, mark, at)
        power += n_cut
    if data[_U(at)] | 32 == _E:
        sign = data[_U(at + 1)]
        first = at + 1 + ((sign == _MINUS) | (sign == _PLUS))
        exponent, at = _more_digits(data, first, _U(0))
        if not 0 < at - first <= 6:
            return math.nan, at
        power += (-1 if sign == _MINUS else 1) * int(np.int64(exponent))
    if n_digits == 0 or abs(power) > _MAX_POWER:
        return math.nan, at
    if n_digits <= 15 and abs(power) <= 22:
        exact, ten = float(np.int64(digits)), _EXACT_TENS[_U(abs(power))]
        number = exact / ten if power < 0 else exact * ten
    else:
        number = _scaled(digits, power, tens)
    if cut and number != _scaled(digits + _U(1), power, tens):
        return math.nan, at
    return _SIGNS[_U(negative)] * number, at


@register_jitable(_nrt=False, forceinline=True)
def _more_digits(data: np.ndarray, at: int, digits: Any) -> tuple[Any, int]:
    while _ZERO <= data[_U(at)] <= _NINE:
        digits = digits * _U(10) + _U(data[_U(at)] - _ZERO)
        at += 1
    return digits, at


@register_jitable(_nrt=False)
def _leading_digits(data: np.ndarray, first: int, mark: int, end: int) -> tuple[Any, int, bool]:
    """As many digits as fit a word, the count of the rest, and whether any of those is not 0."""
    digits, n_cut, cut = _U(0), 0, False
    for at in range(first, end):
        if at != mark and digits < _U(10**18):
            digits = digits * _U(10) + _U(data[at] - _ZERO)
        elif at != mark:
            n_cut, cut = n_cut + 1, cut or data[at] != _ZERO
    return digits, n_cut, cut


@register_jitable(_nrt=False, forceinline=True)
def _scaled(digits: Any, power: int, tens: np.ndarray) -> float:
    """``digits * 10**power`` correctly rounded, or NaN where 128 bits cannot tell."""
    if digits == 0 or power == 0:
        return float(digits)
    shift = leading_zeros(digits)
    digits <<= _U(shift)
    ten_high, ten_low = tens[_U(power + _MAX_POWER), 0], tens[_U(power + _MAX_POWER), 1]
    carry = high_product(digits, ten_low)
    low = digits * ten_high + carry
    high = high_product(digits, ten_high) + _U(low < carry)
    # The true product is at most 2 above (high, low). Keep 53 bits, and round on the rest.
    n_spare = 10 + np.int64(high >> _U(63))
    half = _U(1) << _U(n_spare - 1)
    spare = high & (half + half - _U(1))
    if ((spare == half) & (low == 0)) | ((spare == half - _U(1)) & (low >= ~_U(1))):
        return math.nan
    mantissa = (high >> _U(n_spare)) + _U(spare >= half)
    return float(np.int64(mantissa)) * power_of_two((217706 * power >> 16) + 1 + n_spare - shift)
