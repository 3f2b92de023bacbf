"""Label propagation with a limit on size (Meyerhenke, Sanders and Schulz, 2014), for partitions."""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.simd import prefetch_rows

_AHEAD = 12  # ends between the prefetch of a label's row and its use; its label's is twice as early


def move_groups(
    starts: np.ndarray, others: np.ndarray, sizes: np.ndarray, labels: np.ndarray, most: int
) -> np.ndarray:
    """Give each group of nodes in turn the label that most of its edges lead to.

    Group g has ``sizes[g]`` nodes, whose edges lead to the groups ``others[starts[g] :
    starts[g + 1]]``. ``labels`` has one for each group, and is changed. No label grows past
    ``most`` nodes, and a group leaves one that is past it. The result is the label that each group
    would have taken with no limit, or -1 if no edge leaves it. ``starts`` is int64, the rest int32.
    """
    totals = np.bincount(labels, sizes).astype(np.int32)
    table = np.column_stack([totals, np.zeros_like(totals)])
    wishes, found = np.empty_like(labels), np.empty_like(totals)
    _move_kernel()(starts, others[:, None], sizes, most, labels[:, None], table, wishes, found)
    return wishes


@functools.cache
def _move_kernel() -> Any:
    def move(
        starts: Any,
        others: Any,
        sizes: Any,
        most: int,
        labels: Any,
        table: Any,
        wishes: Any,
        found: Any,
    ) -> None:
        """A label's row of ``table`` has its nodes, and the edges to it from the group in hand."""
        last = len(others) - 1
        for group in range(len(sizes)):
            n_found = 0
            for end in range(starts[group], starts[group + 1]):
                prefetch_rows((labels,), (0,), others, min(end + 2 * _AHEAD, last), 1)
                soon = np.int64(others[min(end + _AHEAD, last), 0])
                prefetch_rows((table,), (0,), labels, soon, 2)
                if others[end, 0] != group:
                    label = labels[others[end, 0], 0]
                    if not table[label, 1]:
                        found[n_found] = label
                        n_found += 1
                    table[label, 1] += 1
            best = labels[group, 0]
            best_links, wish, wish_links = table[best, 1] * (table[best, 0] <= most), -1, 0
            table[best, 0] -= sizes[group]
            for k in range(n_found):
                label = found[k]
                size, count = table[label, 0], table[label, 1]
                table[label, 1] = 0
                if count > wish_links:
                    wish, wish_links = label, count
                better = count > best_links or (count == best_links and size < table[best, 0])
                if better and size + sizes[group] <= most:
                    best, best_links = label, count
            table[best, 0] += sizes[group]
            labels[group, 0], wishes[group] = best, wish

    graph = array(np.int64, 1), array(np.int32, 2), array(np.int32, 1)
    changed = (array(np.int32, ndim, writable=True) for ndim in (2, 2, 1, 1))
    return compile_kernel(move, (*graph, types.int64, *changed))
