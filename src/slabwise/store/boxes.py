"""Boxes: rectangular parts of an array, as a tuple of slices."""

import itertools
import math
from collections.abc import Iterator, Sequence

Box = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def extents(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def within(box: Box, outer: Box) -> Box:
    """``box``, counted from the corner of ``outer``."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def shifted(box: Box, outer: Box) -> Box:
    """The reverse of ``within``."""
    return tuple(
        slice(a.start + b.start, a.stop + b.start) for a, b in zip(box, outer, strict=True)
    )


def tiles(box: Box, steps: Sequence[int]) -> Iterator[Box]:
    """The parts into which a regular grid, which starts at 0, cuts ``box``."""
    sides = [
        [
            slice(max(start, side.start), min(start + step, side.stop))
            for start in range(side.start // step * step, side.stop, step)
        ]
        for side, step in zip(box, steps, strict=True)
    ]
    return itertools.product(*sides)


def grid_index(box: Box, steps: Sequence[int]) -> tuple[int, ...]:
    """Which cell of a regular grid holds the corner of ``box``."""
    return tuple(side.start // step for side, step in zip(box, steps, strict=True))


def grown(grain: Sequence[int], shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """Extents of at most ``cells``, or one grain: whole grains, filling the last axes first.

    With a grain of ones, a box of these extents is contiguous in a C-ordered array.

    >>> grown((1, 1, 1), (10, 10, 10), 45)
    (1, 4, 10)
    """
    result = [min(step, length) for step, length in zip(grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        n_grains = -(-shape[axis] // result[axis])
        across = math.prod(result) // result[axis]
        if across * shape[axis] <= cells:
            result[axis] = shape[axis]
            continue
        n_parts = -(-n_grains // max(cells // math.prod(result), 1))
        result[axis] *= -(-n_grains // n_parts)  # even parts, so that the last is no sliver
        break
    return tuple(result)
