"""From a reduced core to the smallest Tucker model within an error. Energies are shares of 1.

Once every mode is turned to its singular vectors, any leading corner of the core is a model, and
loses exactly the energy outside it. So ranks are chosen together, and noise is paid for only once.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from slabwise.methods.compress.cores import peak_signs
from slabwise.methods.compress.reducing import Reduced
from slabwise.methods.compress.unfoldings import (
    Cells,
    Room,
    parts_of,
    projected,
    rank_within,
    truncated,
    unfolded_at,
)
from slabwise.store import boxes

_GRID_CELLS = 1 << 16  # the corners that one look at the core compares
_TILE_CELLS = 1 << 20
_MOST_LOOKS = 6
_TURNING_SHARE = 0.15  # of the allowance, spent on cutting the core down while it is turned


def turned(
    found: Reduced, allowed: float, room: Room, rng: np.random.Generator
) -> tuple[Reduced, list[int]]:
    """The core in its singular vectors, and the least rank that each axis can have."""
    core, given, norm, lost, n_reads = found
    bases, least, share = dict(given), [], _TURNING_SHARE * (allowed - lost) / len(core.shape)
    del found, given  # so that each core can go once the next is made
    for axis in range(len(core.shape)):
        matrix, others = unfolded_at(core, 1), core.shape[1:]
        turn, tails = cut = truncated(matrix, share, 0.7 * (allowed - lost), room, rng)
        least.append(min(rank_within(tails, allowed - lost), turn.shape[1]))
        factor = bases[axis] @ turn if axis in bases else turn
        signs = peak_signs(factor)
        bases[axis], lost = room.hold(factor * signs), lost + max(cut.loss, 0)
        core = projected(matrix, turn * signs, room, flipped=True).reshape((*others, len(signs)))
    return Reduced(core, bases, norm, lost, n_reads), least


def best_corner(
    core: Cells, lengths: Sequence[int], least: Sequence[int], keep: float, room: Room
) -> tuple[list[int], float]:
    """The ranks that store the fewest numbers and ``keep`` that much energy, and what they keep."""
    low, high, best = list(least), list(core.shape), list(core.shape)
    for _ in range(_MOST_LOOKS):
        counts = _grid_shape([b - a + 1 for a, b in zip(low, high, strict=True)])
        grid = [
            np.union1d(np.linspace(b, a, count).round().astype(int), rank)
            for a, b, count, rank in zip(low, high, counts, best, strict=True)
        ]
        kept, sizes = corner_energies(core, grid, room.tile_cells), corner_sizes(grid, lengths)
        enough = kept >= min(keep, kept[tuple(map(np.searchsorted, grid, best))])
        place = np.unravel_index(np.where(enough, sizes, np.inf).argmin(), sizes.shape)
        best = [int(ranks[n]) for ranks, n in zip(grid, place, strict=True)]
        steps = [-(-(b - a) // max(n - 1, 1)) for a, b, n in zip(low, high, counts, strict=True)]
        if max(steps) <= 1:
            break
        low = [max(rank - 2 * n, a) for rank, n, a in zip(best, steps, least, strict=True)]
        high = [min(rank + 2 * n, b) for rank, n, b in zip(best, steps, core.shape, strict=True)]
    return best, float(kept[place])


def frontier(core: np.ndarray, lengths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of corners that no smaller one beats, and the share that each leaves out."""
    sides = zip(core.shape, _grid_shape(core.shape), strict=True)
    grid = [
        np.arange(1, rank + 1) if n == rank else np.unique(np.geomspace(rank, 1, n).round())
        for rank, n in sides
    ]
    grid = [ranks.astype(int) for ranks in grid]
    unit = max(float(np.abs(cells).max()) for _, cells in parts_of(core, _TILE_CELLS)) or 1
    kept = corner_energies(core, grid, _TILE_CELLS, unit).ravel()
    sizes = corner_sizes(grid, lengths).ravel()
    order = np.lexsort([-kept, sizes])
    best = order[np.diff(np.maximum.accumulate(kept[order]), prepend=-1) > 0]
    return sizes[best], 1 - kept[best] / kept[-1]


def _grid_shape(choices: Sequence[int]) -> list[int]:
    """How many of each axis's choices to look at."""
    counts = [1] * len(choices)
    while open_axes := [axis for axis, n in enumerate(choices) if counts[axis] < n]:
        axis = min(open_axes, key=counts.__getitem__)
        if math.prod(counts) // counts[axis] * (counts[axis] + 1) > _GRID_CELLS:
            break
        counts[axis] += 1
    return counts


def corner_sizes(grid: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    ranks = np.ix_(*(own.astype(float) for own in grid))
    factors = (own * length for own, length in zip(ranks, lengths, strict=True))
    return functools.reduce(np.multiply, ranks) + sum(factors)


def corner_energies(
    core: Cells, grid: Sequence[np.ndarray], tile_cells: int, unit: float = 1
) -> np.ndarray:
    """The energy of the corner at each choice of one rank from each ascending list of ``grid``."""
    sums = np.zeros(list(map(len, grid)))
    for box, cells in parts_of(core, tile_cells, [ranks[-1] for ranks in grid]):
        squares, place = (
            np.square(np.divide(cells, unit, dtype=float)),
            list(boxes.whole(sums.shape)),
        )
        for axis, (side, ranks) in reversed(list(enumerate(zip(box, grid, strict=True)))):
            first, last = np.searchsorted(ranks, [side.start, side.stop - 1], side="right")
            squares = np.add.reduceat(squares, [0, *ranks[first:last] - side.start], axis)
            place[axis] = slice(first, last + 1)
        sums[tuple(place)] += squares
    for axis in range(sums.ndim):
        np.cumsum(sums, axis, out=sums)
    return sums
