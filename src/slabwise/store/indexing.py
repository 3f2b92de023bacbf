"""Reading a part of a stored tensor, given as integers and slices."""

import bisect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabwise.errors import InputError
from slabwise.store import boxes
from slabwise.store.sources import DenseSource, SparseSource


class _BadIndex(InputError, IndexError):
    """Also an IndexError, which is what ends iteration over a tensor."""


def parse_key(key: Any, shape: Sequence[int]) -> tuple[list[range], tuple[Any, ...]]:
    """The indices wanted in each mode, ascending, and the key that then drops or reverses modes."""
    items = list(key) if isinstance(key, tuple) else [key]
    gap = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    before, after = items[:gap], items[gap + 1 :]
    items = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    if len(items) > len(shape):
        raise _BadIndex(f"Got {len(items)} indices for a tensor of {len(shape)} modes.")
    ranges, picked = [], []
    for mode, (item, length) in enumerate(zip(items, shape, strict=True)):
        try:
            chosen = range(length)[item if isinstance(item, slice) else operator.index(item)]
        except IndexError:
            raise _BadIndex(f"Index {item} is outside mode {mode}, of length {length}.") from None
        except (TypeError, ValueError):
            raise _BadIndex(
                f"Indices are integers and slices, not {item!r:.60}. Read a part, and index that."
            ) from None
        if isinstance(chosen, range):
            ranges.append(chosen if chosen.step > 0 else chosen[::-1])
            picked.append(slice(None, None, 1 if chosen.step > 0 else -1))
        else:
            ranges.append(range(chosen, chosen + 1))
            picked.append(0)  # type: ignore[arg-type]
    return ranges, tuple(picked)


def read_dense_part(source: DenseSource, ranges: Sequence[range]) -> np.ndarray:
    """The cells at ``ranges``, one chunk at a time."""
    wanted = [ranges[mode] for mode in source.modes]
    part = np.empty([len(indices) for indices in wanted], source.dtype)
    bounds = tuple(slice(r.start, r[-1] + 1) if r else slice(0, 0) for r in wanted)
    for tile in boxes.tiles(bounds, source.chunks or source.extents):
        places = [
            slice(bisect.bisect_left(indices, side.start), bisect.bisect_left(indices, side.stop))
            for indices, side in zip(wanted, tile, strict=True)
        ]
        inside = [indices[place] for indices, place in zip(wanted, places, strict=True)]
        if all(inside):
            (slab,) = source.read([tuple(slice(r.start, r[-1] + 1) for r in inside)])
            part[tuple(places)] = slab.cells[tuple(slice(None, None, r.step) for r in inside)]
    return part.transpose(np.argsort(source.modes))


def read_sparse_part(
    source: SparseSource,
    ranges: Sequence[range],
    picked: Sequence[Any],
    check_room: Callable[[int], None],
) -> Any:
    """The entries at ``ranges`` as a ``sparse.COO``, or a number if every mode is picked."""
    from sparse import COO

    kept = [mode for mode, pick in enumerate(picked) if pick != 0]
    shape = tuple(len(ranges[mode]) for mode in kept)
    if math.prod(shape) >= 2**63:
        raise InputError(
            f"A sparse.COO cannot have the shape {shape}: it counts cells in 63 bits. "
            "Read a smaller part with tensor[...]."
        )
    slices = ranges[source.slab_mode]
    start, stop = source.offsets[[slices.start, slices[-1] + 1]].tolist() if all(ranges) else (0, 0)
    runs = (
        boxes.tiles((slice(start, stop),), [source.chunk_entries or stop]) if stop > start else []
    )
    starts, steps, lengths = np.array([(r.start, r.step, len(r)) for r in ranges]).T
    flipped = np.array([pick != 0 and pick.step < 0 for pick in picked])
    coords, values = [np.empty((0, len(kept)), np.int64)], [np.empty(0, source.dtype)]
    for slab in source.read(source.span_of(run.start, run.stop) for (run,) in runs):
        places, rest = np.divmod(source.coordinates(slab) - starts, steps)
        inside = ((rest == 0) & (places >= 0) & (places < lengths)).all(axis=1)
        coords.append(np.where(flipped, lengths - 1 - places[inside], places[inside])[:, kept])
        values.append(slab.values[inside])
        check_room(3 * sum(array.nbytes for array in coords + values))  # and a sorted copy
    if not kept:
        return np.concatenate(values).sum(dtype=source.dtype)
    joined = np.concatenate(coords).T
    coords.clear()
    order = np.ravel_multi_index(tuple(joined), shape).argsort()  # COO would compile a sort
    data = np.concatenate(values)[order]
    return COO(joined.take(order, axis=1), data, shape, has_duplicates=False, sorted=True)
