"""Sparse entries in an order that suits factors far longer than the cache.

Within a slice, an entry's rows of such factors come from memory, and are gone before another slice
wants them. Here the entries of many slices go by tiles of their two longest modes. A band of the
longest stays in the last cache, while the other's rows pass by once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel

_BAND_BITS, _TILE_BITS = 16, 9  # of the counts of rows
_MOST_TILES = 8192  # each is a place that the sort writes to

Run = tuple[np.ndarray, np.ndarray, np.ndarray]


def tiled(runs: Sequence[Run], extents: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The ``coords`` and ``values`` of consecutive runs, whose columns have these ``extents``.

    The result has a further column, the first, that counts the runs' slices.
    """
    *_, fine, band = np.argsort(extents, kind="stable").tolist()
    n_bands, fine_bits = (extents[band] >> _BAND_BITS) + 1, _TILE_BITS
    while (across := (extents[fine] >> fine_bits) + 1) > max(_MOST_TILES // n_bands, 1):
        fine_bits += 1
    grid, dtype = (band, _BAND_BITS, across, fine, fine_bits), runs[0][2].dtype
    n_entries, kernel = sum(len(run[2]) for run in runs), _tiling_kernel(dtype)
    coords, values = np.empty((n_entries, len(extents) + 1), np.uint32), np.empty(n_entries, dtype)
    places = np.zeros(n_bands * across + 1, np.int64)
    for run in runs:
        kernel(*run, 0, grid, places[1:], (coords[:0], values[:0]))
    places, first = places.cumsum(), 0
    for run in runs:
        kernel(*run, first, grid, places, (coords, values))
        first += len(run[0]) - 1
    return coords, values


@functools.cache
def _tiling_kernel(dtype: np.dtype) -> Any:
    def to_tiles(
        offsets: Any, coords: Any, values: Any, first: int, grid: Any, places: Any, out: Any
    ) -> None:
        """Each entry takes its tile's next place. With no room in ``out``, that only counts."""
        (band, band_bits, across, fine, fine_bits), (out_coords, out_values) = grid, out
        for k in range(len(offsets) - 1):
            for e in range(np.uint64(offsets[k]), np.uint64(offsets[k + 1])):
                tile = (coords[e, band] >> band_bits) * across + (coords[e, fine] >> fine_bits)
                place = places[tile]
                places[tile] += 1
                if len(out_values):
                    out_coords[place, 0], out_values[place] = first + k, values[e]
                    for n in range(coords.shape[1]):
                        out_coords[place, n + 1] = coords[e, n]

    run = (array(np.int64, 1), array(np.uint32, 2), array(dtype, 1))
    grid, places = types.UniTuple(types.int64, 5), array(np.int64, 1, writable=True)
    out = types.Tuple((array(np.uint32, 2, writable=True), array(dtype, 1, writable=True)))
    return compile_kernel(to_tiles, (*run, types.int64, grid, places, out), dtype)
