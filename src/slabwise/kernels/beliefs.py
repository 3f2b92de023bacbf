"""One round of loopy belief propagation, on lists of edge ends. ``plain_beliefs`` is its twin.

With K classes, each end of an edge holds a *message*: K float32 probabilities, which are its node's
belief without that edge. An edge's *kind* is its type and its strength. With
``T = exp(strength * v[type])``, a round updates all messages at once::

    belief[i]  ∝ exp(scores[i]) * Π over the ends of i of (T @ received)
    message    ∝ belief[i] / (T @ received)

Messages are read and written in sequence, and no loop's length depends on a node's degree.

``ends`` is (n, 2) uint32: a *cell* and a kind. A cell gathers the product of at most
``CELL_ENDS`` ends, so it cannot underflow. Node i has cell i. A hub has further cells, which a row
(node, first, stop) of ``hubs`` lists, and they are joined as logarithms.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.simd import (
    add_to_row,
    divided,
    lane_sum,
    load_row,
    minus,
    plus,
    splat,
    store_row,
    times,
    zeros,
)

WEIGHT_RANGE = 30
"""An edge weight counts as at most this far under its kind's largest."""
CELL_ENDS = 20  # exp(-20 * 30) is well inside float64
_BLOCK = 64  # even, so that an edge's two ends are in one block
_NEGLIGIBLE = 1e-34  # smaller beliefs become 0, as subnormal numbers are slow

_ENDS, _INDICES = array(np.uint32, 2), array(np.int32, 1)
_SINGLES, _DOUBLES = array(np.float32, 2), array(np.float64, 2)
_SINGLES_OUT, _DOUBLES_OUT = (array(kind, 2, writable=True) for kind in (np.float32, np.float64))


class Kernels(NamedTuple):
    """The steps of a round, in their order. Each is described where it is defined."""

    centre: Any
    receive: Any
    believe: Any
    reply: Any
    contrast: Any


def edge_tables(weights: np.ndarray, types: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """``T`` as (kinds * K, K), for ``weights[type, sender's class, receiver's class]``."""
    tables = (weights - weights.max(axis=(1, 2), keepdims=True))[types]
    tables *= strengths[:, None, None]
    np.exp(tables.clip(-WEIGHT_RANGE, None, tables), tables)
    return tables.astype(np.float32, order="C").reshape(-1, weights.shape[2])


@functools.cache
def kernels(n_classes: int) -> Kernels:
    return Kernels(*(make(n_classes) for make in (_centre, _receive, _believe, _reply, _contrast)))


def _centre(K: int) -> Any:
    def centre(scores: Any) -> None:
        """Subtract each row's largest entry."""
        for node in range(len(scores)):
            top = scores[node, 0]
            for a in range(1, K):
                top = max(top, scores[node, a])
            for a in range(K):
                scores[node, a] -= top

    return compile_kernel(centre, (_DOUBLES_OUT,), K)


def _receive(K: int) -> Any:
    def receive(ends: Any, received: Any, flip: int, tables: Any, products: Any) -> None:
        """``products[cell] *= T @ received[end ^ flip]``.

        ``flip`` is 1 for a list that has both ends of each edge, side by side.
        """
        for end in range(len(ends)):
            cell, first, other = np.int64(ends[end, 0]), np.int64(ends[end, 1]) * K, end ^ flip
            pull = times(splat(received[other, 0], K), load_row(tables, first, K))
            for b in range(1, K):
                term = times(splat(received[other, b], K), load_row(tables, first + b, K))
                pull = plus(pull, term)
            store_row(products, cell, times(load_row(products, cell, K), pull))

    return compile_kernel(receive, (_ENDS, _SINGLES, types.int64, _SINGLES, _DOUBLES_OUT), K)


def _believe(K: int) -> Any:
    def believe(
        scores: Any, potentials: Any, products: Any, hubs: Any, labels: Any, beliefs: Any
    ) -> None:
        """Fill in each cell's ``beliefs``. ``potentials`` is ``exp`` of the centred ``scores``.

        ``labels`` is empty, or clamps each node for which it is not -1. ``products`` is used up.
        """
        for node in range(len(scores)):
            product = times(load_row(products, node, K), load_row(potentials, node, K))
            total = 1 / lane_sum(product)
            for a in range(K):
                share = products[node, a] * potentials[node, a] * total
                beliefs[node, a] = share if share > _NEGLIGIBLE else 0
        for hub in range(len(hubs)):
            node, top, total = hubs[hub, 0], -np.inf, 0.0
            for a in range(K):
                products[node, a] = scores[node, a] + math.log(products[node, a])
                for cell in range(hubs[hub, 1], hubs[hub, 2]):
                    products[node, a] += math.log(products[cell, a])
                top = max(top, products[node, a])
            for a in range(K):
                products[node, a] = math.exp(products[node, a] - top)
                total += products[node, a]
            for a in range(K):
                share = products[node, a] / total
                beliefs[node, a] = share if share > _NEGLIGIBLE else 0
        for node in range(len(labels)):
            for a in range(K):
                beliefs[node, a] = beliefs[node, a] if labels[node] < 0 else labels[node] == a
        for hub in range(len(hubs)):
            for cell in range(hubs[hub, 1], hubs[hub, 2]):
                store_row(beliefs, cell, load_row(beliefs, np.int64(hubs[hub, 0]), K))

    arguments = (_DOUBLES, _DOUBLES, _DOUBLES_OUT, _ENDS, _INDICES, _SINGLES_OUT)
    return compile_kernel(believe, arguments, K)


def _reply(K: int) -> Any:
    def reply(
        ends: Any,
        received: Any,
        flip: int,
        tables: Any,
        beliefs: Any,
        damping: float,
        old: Any,
        new: Any,
        counted: Any,
        pairs: Any,
        totals: Any,
    ) -> float:
        """Write the ``new`` messages, and return the largest distance from an ``old`` one.

        The three arrays of messages may be one. The ends from ``counted[0]`` to ``counted[1]``, or
        with ``flip`` every other one, add their edge's joint belief, over ``T``, to ``pairs``.
        Every new message is added to its kind's row of ``totals``.
        """
        block, largest = np.empty((_BLOCK, K), np.float32), np.float32(0)
        pulls, step = np.empty((_BLOCK, K), np.float32), splat(np.float32(1 - damping), K)
        for start in range(0, len(ends), _BLOCK):
            stop = min(start + _BLOCK, len(ends))
            for end in range(start, stop):
                first, other = np.int64(ends[end, 1]) * K, end ^ flip
                pull = times(splat(received[other, 0], K), load_row(tables, first, K))
                for b in range(1, K):
                    term = times(splat(received[other, b], K), load_row(tables, first + b, K))
                    pull = plus(pull, term)
                store_row(pulls, end - start, pull)
                store_row(block, end - start, load_row(beliefs, np.int64(ends[end, 0]), K))
            for end in range(max(start, counted[0]), min(stop, counted[1]), 1 + flip):
                first, theirs = np.int64(ends[end, 1]) * K, load_row(received, end ^ flip, K)
                total = lane_sum(times(load_row(old, end, K), load_row(pulls, end - start, K)))
                theirs = times(theirs, splat(np.float32(1) / total, K))
                for a in range(K):
                    add_to_row(pairs, first + a, times(splat(old[end, a], K), theirs))
            for end in range(start, stop):
                fresh = divided(load_row(block, end - start, K), load_row(pulls, end - start, K))
                fresh = times(fresh, splat(np.float32(1) / lane_sum(fresh), K))
                before = load_row(old, end, K)
                change = minus(fresh, before)
                largest = max(largest, lane_sum(times(change, change)))
                after = plus(before, times(step, change))
                store_row(new, end, after)
                add_to_row(totals, np.int64(ends[end, 1]), after)
        return math.sqrt(largest)

    incoming = (_ENDS, _SINGLES, types.int64, _SINGLES, _SINGLES, types.float64)
    outgoing = (_SINGLES, _SINGLES_OUT, types.UniTuple(types.int64, 2), _DOUBLES_OUT, _DOUBLES_OUT)
    return compile_kernel(reply, (*incoming, *outgoing), K)


def _contrast(K: int) -> Any:
    def contrast(free: Any, clamped: Any, out: Any, variances: Any) -> None:
        """``out = free - clamped``, and ``variances[0] += Σ free * (1 - free)``."""
        total, one = zeros(K), splat(1.0, K)
        for node in range(len(out)):
            belief = times(one, load_row(free, node, K))
            store_row(out, node, minus(belief, load_row(clamped, node, K)))
            total = plus(total, times(belief, minus(one, belief)))
        add_to_row(variances, 0, total)

    return compile_kernel(contrast, (_SINGLES, _SINGLES, _DOUBLES_OUT, _DOUBLES_OUT), K)
