"""The n best items for each of some users, exactly, and with most scores never computed.

Items are met in order of falling norm. As ``xᵀy ≤ ‖x‖ ‖y‖``, a user is done once no item that is
left could enter the list. Until then a rough score with a bound on its error sifts the items: BLAS
gives it for a batch of users, and a copy of the factors in bytes for one. What passes is scored in
float64, so a list is the same to the bit whichever way it was made.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned
from slabwise.kernels.simd import Vector, plus, splat, store_row, times

_SCORES = 1 << 17  # the scores of one block stay in the cache
_FIRST_BLOCK, _LARGEST_BLOCK = 128, 4096
_STRIDE = 32  # scores that are compared with a list's worst at once
_ROUNDING = 1.001
_CODED = 64  # items whose bytes share a scale
_EVERY_ITEM = np.empty(0, bool)
_INDICES, _SEEN = array(np.int64, 1), array(np.uint32, 1)
_LISTS = array(np.int64, 2, writable=True), array(np.float64, 2, writable=True)
_intrinsic: Any = intrinsic
_inlined: Any = register_jitable(_nrt=False, forceinline=True)


class Lists(NamedTuple):
    """A row of items and scores for each user, the best first. Ties go to the lower item.

    A place with no item has -1 and minus infinity. In a kernel a row is a heap, worst first.
    """

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, n_users: int, n: int) -> "Lists":
        return cls(np.full((n_users, n), -1), np.full((n_users, n), -np.inf))


class Catalogue:
    """Item factors, ready to be ranked. ``order`` has the items on offer, by falling norm."""

    def __init__(
        self, factors: np.ndarray, norms: np.ndarray | None = None, order: np.ndarray | None = None
    ) -> None:
        self.factors, self.norms = factors, row_norms(factors) if norms is None else norms
        self.order = np.argsort(-self.norms, kind="stable") if order is None else order

    def __reduce__(self) -> tuple:
        return Catalogue, (self.factors, self.norms, self.order)

    def among(self, allowed: np.ndarray | None) -> "Catalogue":
        if allowed is None:
            return self
        return Catalogue(self.factors, self.norms, self.order[allowed[self.order]])

    def best(self, users: np.ndarray, seen: tuple, n: int) -> Lists:
        """The ``n`` items with the highest ``xᵀy``, for each row x of ``users``.

        ``seen`` is ``(offsets, items)``: for each row, the ascending items that may not enter.
        """
        lists, reach = Lists.empty(len(users), n), row_norms(users) * _ROUNDING
        active, start, offer = np.arange(len(users)), 0, _offer_kernel(self.factors.dtype)
        error = (users.shape[1] + 2) * float(np.finfo(self.factors.dtype).eps)
        while start < len(self.order):
            most = reach[active] * self.norms[self.order[start]]
            if not (going := most >= lists.scores[active, 0]).all():
                active, users, most = active[going], users[going], most[going]
            if not len(active):
                break
            length = max(min(start, _SCORES // len(active), _LARGEST_BLOCK), _FIRST_BLOCK)
            items = self.order[start : start + length]
            block = self.factors[items]
            offer(active, users, items, block, users @ block.T, error * most, *seen, *lists)
            start += length
        order = np.lexsort((lists.items, -lists.scores))
        return Lists(*(np.take_along_axis(each, order, axis=1) for each in lists))

    def best_for_one(
        self, user: np.ndarray, seen: np.ndarray, n: int, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `best`, for a ``user`` of one row, and with no empty places."""
        items, scores = np.empty((1, n), np.int64), np.empty((1, n))
        allowed = _EVERY_ITEM if allowed is None else allowed
        count = _scan_kernel(self.factors.dtype)(
            user, self.order, self.factors, *self._coded, seen, allowed, items, scores
        )
        return items[0, :count], scores[0, :count]

    @functools.cached_property
    def _coded(self) -> tuple[np.ndarray, np.ndarray]:
        """Blocks of (rank, items) in int8, and each one's largest norm, scale and largest error."""
        n_blocks, rank = -(-len(self.order) // _CODED), self.factors.shape[1]
        codes, bounds = aligned((n_blocks, rank, _CODED), np.int8), np.empty((n_blocks, 3))
        for first in range(0, n_blocks, _CODED):
            some = slice(first, first + _CODED)
            items = self.order[first * _CODED : some.stop * _CODED]
            rows = np.zeros((len(codes[some]), _CODED, rank))
            rows.reshape(-1, rank)[: len(items)] = self.factors[items]
            scales = np.abs(rows).max(axis=(1, 2), keepdims=True) / 127
            scales[scales == 0] = 1
            rounded, norms = np.rint(rows / scales), self.norms[items[::_CODED]]
            codes[some] = rounded.mT
            errors = np.linalg.norm(rows - scales * rounded, axis=2).max(axis=1)
            errors += (_ROUNDING - 1) * norms
            bounds[some] = np.column_stack([_ROUNDING * norms, scales.ravel(), errors])
        return codes, bounds


def row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))


def pair_products(x: np.ndarray, y: np.ndarray, users: Any, items: Any) -> np.ndarray:
    """``x[user]ᵀ y[item]`` in float64 for each pair, or 0 if either is -1."""
    out = np.zeros(len(users))
    _pairs_kernel(x.dtype)(
        x, y, *(np.ascontiguousarray(at, np.int64) for at in (users, items)), out
    )
    return out


@_inlined
def _product(x: Any, row: int, y: Any, other: int) -> float:
    a = b = c = d = 0.0  # four sums, so that the additions need not wait for each other
    whole = x.shape[1] & -4
    for j in range(0, whole, 4):
        a += np.float64(x[row, j]) * y[other, j]
        b += np.float64(x[row, j + 1]) * y[other, j + 1]
        c += np.float64(x[row, j + 2]) * y[other, j + 2]
        d += np.float64(x[row, j + 3]) * y[other, j + 3]
    for j in range(whole, x.shape[1]):
        a += np.float64(x[row, j]) * y[other, j]
    return (a + b) + (c + d)


@_intrinsic
def _load_codes(_: Any, codes: Any, block: Any, row: Any) -> Any:
    """``codes[block, row]`` as a vector of float32. Numba's own loop is four times slower."""
    result = Vector(types.float32, _CODED)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        parts, pieces = context.make_array(codes)(context, builder, args[0]), []
        for number, kind in enumerate(result.llvm.elements):
            at = [*args[1:], ir.IntType(64)(number * kind.count)]
            address = cgutils.get_item_pointer(context, builder, codes, parts, at)
            address = builder.bitcast(
                address, ir.VectorType(ir.IntType(8), kind.count).as_pointer()
            )
            pieces.append(builder.sitofp(builder.load(address, align=1), kind))
        return cgutils.make_anonymous_struct(builder, pieces)

    return result(codes, types.int64, types.int64), build


@_inlined
def _any_reaches(scores: Any, row: int, first: int, least: Any) -> bool:
    """Also if ``least`` is NaN."""
    all_under = True
    for j in range(_STRIDE):
        all_under &= scores[row, np.uint64(first + j)] < least
    return not all_under


@_inlined
def _beats(score: float, item: int, kept: Any, heap: Any, user: int, at: int) -> bool:
    return score > heap[user, at] or (score == heap[user, at] and item < kept[user, at])


@_inlined
def _is_in(item: int, seen: Any, low: int, stop: int) -> bool:
    high = stop
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if seen[middle] < item else (low, middle)
    return low < stop and seen[low] == item


@_inlined
def _replace_worst(score: float, item: int, kept: Any, heap: Any, user: int, n: int) -> None:
    at, child = 0, 1
    while child < n:
        if child + 1 < n:
            child += _beats(heap[user, child], kept[user, child], kept, heap, user, child + 1)
        if not _beats(score, item, kept, heap, user, child):
            break
        heap[user, at], kept[user, at] = heap[user, child], kept[user, child]
        at, child = child, 2 * child + 1
    heap[user, at], kept[user, at] = score, item


@functools.cache
def _offer_kernel(dtype: np.dtype) -> Any:
    real = dtype.type

    def offer(
        users: Any,
        x: Any,
        items: Any,
        y: Any,
        rough: Any,
        errors: Any,
        offsets: Any,
        seen: Any,
        kept: Any,
        heap: Any,
    ) -> None:
        for row in range(len(users)):
            user = users[row]
            for first in range(0, len(items), _STRIDE):
                worst = real(heap[user, 0] - errors[row])
                if first + _STRIDE <= len(items) and not _any_reaches(rough, row, first, worst):
                    continue
                for j in range(first, min(first + _STRIDE, len(items))):
                    if not _beats(rough[row, j] + errors[row], items[j], kept, heap, user, 0):
                        continue
                    if not _is_in(items[j], seen, offsets[user], offsets[user + 1]):
                        score = _product(x, row, y, j)
                        if _beats(score, items[j], kept, heap, user, 0):
                            _replace_worst(score, items[j], kept, heap, user, heap.shape[1])

    rows, errors = array(dtype, 2), array(np.float64, 1)
    sides = _INDICES, array(dtype, 2, "A"), _INDICES, rows
    return compile_kernel(offer, (*sides, rows, errors, _INDICES, _SEEN, *_LISTS), dtype)


@functools.cache
def _scan_kernel(dtype: np.dtype) -> Any:
    width = _CODED

    def scan(
        x: Any,
        order: Any,
        y: Any,
        codes: Any,
        bounds: Any,
        seen: Any,
        allowed: Any,
        kept: Any,
        heap: Any,
    ) -> int:
        length, n, count = math.sqrt(_product(x, 0, x, 0)), heap.shape[1], 0
        unit = np.zeros(codes.shape[1], np.float32)
        rough = np.empty((1, codes.shape[2]), np.float32)
        for j in range(len(unit) if length else 0):
            unit[j] = x[0, j] / length
        for at in range(n):
            heap[0, at], kept[0, at] = -np.inf, -1
        for block in range(len(codes)):
            if length * bounds[block, 0] < heap[0, 0]:
                break
            total = splat(np.float32(0), width)
            for j in range(len(unit)):
                total = plus(total, times(splat(unit[j], width), _load_codes(codes, block, j)))
            store_row(rough, 0, total)
            scale, error = length * bounds[block, 1], length * bounds[block, 2]
            for first in range(0, min(_CODED, len(order) - block * _CODED), _STRIDE):
                if not _any_reaches(rough, 0, first, np.float32((heap[0, 0] - error) / scale)):
                    continue
                for i in range(first, min(first + _STRIDE, len(order) - block * _CODED)):
                    item = order[block * _CODED + i]
                    if not _beats(scale * rough[0, i] + error, item, kept, heap, 0, 0):
                        continue
                    if (not len(allowed) or allowed[item]) and not _is_in(item, seen, 0, len(seen)):
                        score = _product(x, 0, y, item)
                        if _beats(score, item, kept, heap, 0, 0):
                            _replace_worst(score, item, kept, heap, 0, n)
                            count += 1
        for last in range(n - 1, 0, -1):  # the worst goes to the end, again and again
            score, item = heap[0, last], kept[0, last]
            heap[0, last], kept[0, last] = heap[0, 0], kept[0, 0]
            _replace_worst(score, item, kept, heap, 0, last)
        return min(count, n)

    rows, coded = array(dtype, 2, "A"), (array(np.int8, 3), array(np.float64, 2))
    arguments = (rows, _INDICES, rows, *coded, _SEEN, array(np.bool_, 1), *_LISTS)
    return compile_kernel(scan, arguments, dtype)


@functools.cache
def _pairs_kernel(dtype: np.dtype) -> Any:
    def pairs(x: Any, y: Any, users: Any, items: Any, out: Any) -> None:
        for k in range(len(out)):
            if users[k] >= 0 and items[k] >= 0:
                out[k] = _product(x, users[k], y, items[k])

    rows, out = array(dtype, 2, "A"), array(np.float64, 1, writable=True)
    return compile_kernel(pairs, (rows, rows, _INDICES, _INDICES, out), dtype)
