"""The tuned kernels of the losses that are not sums of squares.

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
_LOG_SERIES = tuple(2 / n for n in range(23, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(14, 0, -1))
_FACTORS = 1024  # so many numbers between √½ and √2 have a product within range
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.uint64))
_ONE, _WHOLE = (int(np.float64(x).view(np.uint64)) for x in (1, 2**52))
_TINY = float(np.finfo(float).tiny)
_VECTOR, _OUT = array(np.float64, 1), array(np.float64, 1, writable=True)
# A loop may add up its terms in any order, which lets it use vectors. Within a term, order matters.
_ANY_ORDER = {"reassoc", "contract"}
_in_order = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract"})


@_in_order
def _series(coefficients: Any, t: float) -> float:
    """An even count of them, the highest first. Odd and even terms need not wait for each other."""
    odd, even = coefficients[0], coefficients[1]
    for n in range(2, len(coefficients), 2):
        odd, even = odd * (t * t) + coefficients[n], even * (t * t) + coefficients[n + 1]
    return odd * t + even


@_in_order
def _parted(x: float) -> tuple[float, float]:
    """A normal number above 0, as an exponent of 2 and a rest between √½ and √2."""
    bits = np.float64(x).view(np.uint64) + np.uint64(_ONE - _ROOT_HALF)
    exponent = np.uint64(bits >> np.uint64(52) | np.uint64(_WHOLE)).view(np.float64)
    rest = np.uint64((bits & np.uint64(2**52 - 1)) + np.uint64(_ROOT_HALF)).view(np.float64)
    return exponent - (2.0**52 + 1023), rest


@_in_order
def _log(x: float) -> float:
    """The C library's is a call, which keeps a loop from vectors."""
    exponent, rest = _parted(x)
    s = (rest - 1) / (rest + 1)
    return exponent * math.log(2) + s * _series(_LOG_SERIES, s * s)


@_in_order
def _chance(m: float) -> float:
    """``1 - exp(-m)``, where ``exp(-m) = 2⁻ᵏ exp(t)``. Adding 2⁵² rounds k, into the last bits."""
    m = min(m, 40.0)
    rounded = m * (1 / math.log(2)) + 2.0**52
    t = (rounded - 2.0**52) * math.log(2) - m
    bits = (np.uint64(1023) - np.float64(rounded).view(np.uint64)) << np.uint64(52)
    power = np.uint64(bits).view(np.float64)
    return (1 - power) - power * t * _series(_EXP_SERIES, t)


@_in_order
def _poisson(x: float, m: float, least: float) -> tuple[float, float]:
    ratio = x / (m + least)
    return x * _log(ratio + 1e-300) + (m - x), ratio


def weigh_counts(
    x: np.ndarray, means: np.ndarray, unit: float, *, binary: bool
) -> tuple[float, float]:
    """The deviance, and the sum of ``means``, which it turns into the weights of `add_shares`.

    Both are contiguous.
    """
    return _counts_kernel(binary)(x.reshape(-1), means.reshape(-1), LEAST_MEAN * unit)


@functools.cache
def _counts_kernel(binary: bool) -> Any:
    def poisson(x: Any, means: Any, least: float) -> tuple[float, float]:
        deviance = total = 0.0
        for n in range(len(x)):
            total += means[n]
            term, means[n] = _poisson(x[n], means[n], least)
            deviance += term
        return 2 * deviance, total

    def bernoulli(x: Any, means: Any, least: float) -> tuple[float, float]:
        """The chances of the ones are multiplied up, so that few logarithms are taken."""
        deviance = total = 0.0
        for top in range(0, len(x), _FACTORS):
            cells, own, exponents, product = x[top : top + _FACTORS], means[top:], 0.0, 1.0
            for n in range(len(cells)):
                m, chance = own[n], _chance(own[n] + least)
                exponent, rest = _parted(chance if cells[n] else 1.0)
                exponents, product = exponents + exponent, product * rest
                deviance, total = deviance + (0.0 if cells[n] else m), total + m
                own[n] = cells[n] / chance
            deviance -= exponents * math.log(2) + _log(product)
        return 2 * deviance, total

    arguments = (_VECTOR, _OUT, types.float64)
    return compile_kernel(bernoulli if binary else poisson, arguments, fastmath=_ANY_ORDER)


@_in_order
def _huber(size: float, delta: float) -> tuple[float, float]:
    inner = min(size, delta)
    return inner * (2 * size - inner), delta / max(size, delta)


@_in_order
def _redescending(size: float, delta: float, far: float) -> tuple[float, float]:
    within, weight = _huber(min(size, far), delta)[0], _huber(size, delta)[1]
    beyond = 2 * delta * far * _log(max(size * (1 / far), 1.0))
    return within + beyond, weight * min(far / delta * weight, 1.0)


def weigh_residuals(
    x: np.ndarray, means: np.ndarray, delta: float, far: float
) -> tuple[float, np.ndarray]:
    """Huber's deviance, and each cell's weight. It turns ``means`` into the weights times ``x``.

    Beyond ``far``, a residual costs only as its logarithm does. A cell of NaN has no weight.
    """
    weights = np.empty(x.shape)
    flat = (each.reshape(-1) for each in (x, means, weights))
    return _residuals_kernel()(*flat, delta, far), weights


@functools.cache
def _residuals_kernel() -> Any:
    def weigh(x: Any, means: Any, weights: Any, delta: float, far: float) -> float:
        deviance, is_plain = 0.0, far == np.inf
        for n in range(len(x)):
            seen = x[n] == x[n]
            cell, size = (x[n], abs(x[n] - means[n])) if seen else (0.0, 0.0)
            term, weight = _huber(size, delta) if is_plain else _redescending(size, delta, far)
            deviance += term
            weights[n], means[n] = weight if seen else 0.0, weight * cell
        return deviance

    arguments = (_VECTOR, _OUT, _OUT, types.float64, types.float64)
    return compile_kernel(weigh, arguments, fastmath=_ANY_ORDER)


def floored_rows(rows: np.ndarray, share: float, most: float, gains: np.ndarray) -> np.ndarray:
    """``gains * max(rows, share * min(the row's sum, most))``, with a gain for each column."""
    out = np.empty(rows.shape)
    _floor_kernel()(rows, share, most, gains, out)
    return out


@functools.cache
def _floor_kernel() -> Any:
    def floor(rows: Any, share: float, most: float, gains: Any, out: Any) -> None:
        for i in range(len(rows)):
            total = 0.0
            for r in range(len(gains)):
                total += rows[i, r]
            least = share * min(total, most)
            for r in range(len(gains)):
                out[i, r] = gains[r] * max(rows[i, r], least)

    rows, out = array(np.float64, 2, "A"), array(np.float64, 2, writable=True)
    return compile_kernel(floor, (rows, types.float64, types.float64, _VECTOR, out))


def scale_beyond(now: np.ndarray, earlier: np.ndarray, share: Any, out: np.ndarray) -> None:
    """``out`` is about ``now * (now / earlier) ** share``, with no logarithm to pay for.

    There is one ``share``, or a column with one for each row. ``out`` is contiguous.
    """
    shares = np.ravel(share).astype(np.float64)
    runs = (np.ascontiguousarray(each).reshape(len(shares), -1) for each in (now, earlier))
    _beyond_kernel()(*runs, shares, out.reshape(len(shares), -1))


@functools.cache
def _beyond_kernel() -> Any:
    def beyond(now: Any, earlier: Any, shares: Any, out: Any) -> None:
        for i in range(len(now)):
            share = shares[i]
            for n in range(now.shape[1]):
                a, b = now[i, n], earlier[i, n]
                total, change = a + b + _TINY, share * (a - b)
                out[i, n] = a * ((total + change) / (total - change))

    rows = array(np.float64, 2)
    return compile_kernel(beyond, (rows, rows, _VECTOR, array(np.float64, 2, writable=True)))


def add_shares(
    run: tuple[np.ndarray, np.ndarray, np.ndarray],
    factors: Sequence[np.ndarray],
    sums: Sequence[np.ndarray | None],
    unit: float,
    *,
    binary: bool = False,
) -> np.ndarray:
    """Add ``terms * x / m`` to each entry's row of those ``sums`` that are given. Gives ``m``.

    ``run`` is ``(offsets, coords, values)``, as ``sparse`` describes it. There is a factor for each
    axis, of which the first has a row for each slice, and ``m = unit * Σ terms``. If ``binary``,
    the divisor is ``1 - exp(-m)``. All are float64, and of one padded width.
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
                    ahead = min(top + n + _AHEAD, last)
                    if far:
                        prefetch_rows(factors, columns, coords, ahead, width)
                    for c in range(n_columns):
                        if far and wanted[c]:
                            prefetch_rows((sums[c],), (c,), coords, ahead, width)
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
    own = (factor, out, types.boolean)
    arguments = (
        types.Tuple((array(np.int64, 1), array(np.uint32, 2), _VECTOR)),
        types.Tuple(own),
        types.Tuple([types.UniTuple(kind, n_columns) for kind in own]),
        types.UniTuple(types.int64, n_columns),
        types.Tuple((types.float64, types.boolean, types.boolean)),
        _OUT,
        types.Tuple((out, _OUT)),
    )
    return compile_kernel(share_out, arguments, width, n_columns, _nrt=False, fastmath={"contract"})
