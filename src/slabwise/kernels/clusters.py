"""Label propagation with a limit on size (Meyerhenke, Sanders and Schulz, 2014), for partitions."""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel

Ragged = tuple[np.ndarray, np.ndarray]
"""``(starts, values)``, int64 and int32: list k is ``values[starts[k] : starts[k + 1]]``."""


def move_groups(
    neighbours: Ragged,
    members: Ragged,
    group_of: np.ndarray,
    order: np.ndarray,
    labels: np.ndarray,
    most: int,
) -> np.ndarray:
    """Give each group of nodes in turn the label that most of its edges lead to.

    ``labels`` has one for each group, and is changed. No label grows past ``most`` nodes, and a
    group leaves one that is past it. The result is the label that each group would have taken with
    no limit, or -1 if no edge leaves it.
    """
    sizes = np.bincount(labels, np.diff(members[0])).astype(np.int32)
    wishes, links, found = (np.zeros(n, np.int32) for n in (len(labels), len(sizes), len(sizes)))
    _move_kernel()(neighbours, members, group_of, order, most, labels, sizes, wishes, links, found)
    return wishes


@functools.cache
def _move_kernel() -> Any:
    def move(
        neighbours: Any,
        members: Any,
        group_of: Any,
        order: Any,
        most: int,
        labels: Any,
        sizes: Any,
        wishes: Any,
        links: Any,
        found: Any,
    ) -> None:
        for group in order:
            first, stop, n_found = members[0][group], members[0][group + 1], 0
            for at in range(first, stop):
                node = members[1][at]
                for end in range(neighbours[0][node], neighbours[0][node + 1]):
                    other = group_of[neighbours[1][end]]
                    if other != group:
                        label = labels[other]
                        if not links[label]:
                            found[n_found] = label
                            n_found += 1
                        links[label] += 1
            best = labels[group]
            best_links, wish, wish_links = links[best] * (sizes[best] <= most), -1, 0
            sizes[best] -= stop - first
            for k in range(n_found):
                label = found[k]
                count, links[label] = links[label], 0
                if count > wish_links:
                    wish, wish_links = label, count
                better = count > best_links or (count == best_links and sizes[label] < sizes[best])
                if better and sizes[label] + stop - first <= most:
                    best, best_links = label, count
            sizes[best] += stop - first
            labels[group], wishes[group] = best, wish

    indices, changed = array(np.int32, 1), array(np.int32, 1, writable=True)
    lists = types.Tuple((array(np.int64, 1), indices))
    return compile_kernel(move, (lists, lists, indices, indices, types.int64, *[changed] * 5))
