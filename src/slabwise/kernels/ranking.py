"""The n best items for each of some users, exactly, and with most scores never computed.

Items are scored in order of falling norm. As ``xᵀy ≤ ‖x‖ ‖y‖``, a user is done once no item that
is left could enter the list.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.jit import array, compile_kernel

_SCORES = 1 << 17  # the scores of one block stay in the cache
_FIRST_BLOCK, _LARGEST_BLOCK = 128, 4096
_STRIDE = 32  # scores that are compared with a list's worst at once
_ROUNDING = 1.001


class Lists(NamedTuple):
    """A row of items and scores for each user. A place with no item has -1 and minus infinity."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, n_users: int, n: int) -> "Lists":
        return cls(np.full((n_users, n), -1), np.full((n_users, n), -np.inf))

    def offer(self, users: np.ndarray, items: np.ndarray, scores: np.ndarray, seen: tuple) -> None:
        """Keep the best of ``scores``, (users, items). Each row is a heap with its worst first.

        ``seen`` is ``(offsets, items)``: for each row, the ascending items that may not enter.
        """
        _offer_kernel(scores.dtype)(users, items, scores, *seen, self.items, self.scores)

    def in_order(self) -> "Lists":
        """The best first. Ties go to the lower item."""
        order = np.lexsort((self.items, -self.scores))
        return Lists(*(np.take_along_axis(each, order, axis=1) for each in self))


class Catalogue:
    """Item factors, ready to be ranked."""

    def __init__(self, factors: np.ndarray) -> None:
        self.factors, self.norms = factors, row_norms(factors)
        self._order = np.argsort(-self.norms, kind="stable")

    def best(self, users: np.ndarray, seen: tuple, n: int) -> Lists:
        """The ``n`` unseen items with the highest ``xᵀy``, for each row x of ``users``."""
        lists, reach = Lists.empty(len(users), n), row_norms(users) * _ROUNDING
        active, start = np.arange(len(users)), 0
        while start < len(self._order):
            going = reach[active] * self.norms[self._order[start]] >= lists.scores[active, 0]
            if not going.all():
                active, users = active[going], users[going]
            if not len(active):
                break
            length = max(min(start, _SCORES // len(active), _LARGEST_BLOCK), _FIRST_BLOCK)
            items = self._order[start : start + length]
            lists.offer(active, items, users @ self.factors[items].T, seen)
            start += length
        return lists.in_order()


def row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))


@functools.cache
def _offer_kernel(dtype: np.dtype) -> Any:
    real = dtype.type

    def offer(
        users: Any, items: Any, scores: Any, offsets: Any, seen: Any, kept: Any, heap: Any
    ) -> None:
        n, length = heap.shape[1], scores.shape[1]
        for row in range(len(users)):
            user = users[row]
            for first in range(0, length, _STRIDE):
                if first + _STRIDE <= length:
                    worst, any_better = real(heap[user, 0]), False
                    for j in range(_STRIDE):
                        any_better |= scores[row, np.uint64(first + j)] >= worst
                    if not any_better:
                        continue
                for j in range(first, min(first + _STRIDE, length)):
                    score, item = scores[row, j], items[j]
                    if score < heap[user, 0] or (score == heap[user, 0] and item > kept[user, 0]):
                        continue
                    low, high = offsets[user], offsets[user + 1]
                    while low < high:
                        middle = (low + high) // 2
                        low, high = (middle + 1, high) if seen[middle] < item else (low, middle)
                    if low < offsets[user + 1] and seen[low] == item:
                        continue
                    at, child = 0, 1
                    while child < n:
                        if child + 1 < n:
                            left, right = heap[user, child], heap[user, child + 1]
                            later = kept[user, child + 1] > kept[user, child]
                            child += right < left or (right == left and later)
                        below = heap[user, child]
                        if score < below or (score == below and item > kept[user, child]):
                            break
                        heap[user, at], kept[user, at] = below, kept[user, child]
                        at, child = child, 2 * child + 1
                    heap[user, at], kept[user, at] = score, item

    indices = array(np.int64, 1)
    lists = array(np.int64, 2, writable=True), array(np.float64, 2, writable=True)
    arguments = (indices, indices, array(dtype, 2), indices, array(np.uint32, 1), *lists)
    return compile_kernel(offer, arguments, dtype)
