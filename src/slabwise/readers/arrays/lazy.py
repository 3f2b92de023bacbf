"""An array in an open file, read a part at a time."""

from typing import Any

import numpy as np

from slabwise.readers.arrays.choosing import reading
from slabwise.readers.arrays.packing import Packing, Remasking
from slabwise.store import boxes

_SCAN_CELLS = 1 << 16


class LazyArray:
    """Slices of ``source`` as NumPy arrays. A failure to read one names the file.

    With ``reverse`` the modes come in the opposite order, as MATLAB means them.
    """

    def __init__(
        self, source: Any, chunks: Any, where: object, form: str, *, reverse: bool = False
    ) -> None:
        self._source, self._where, self._form = source, where, form
        self._step = -1 if reverse else 1
        self.shape: tuple[int, ...] = tuple(source.shape)[:: self._step]
        self.ndim = len(self.shape)
        self.dtype: np.dtype = source.dtype
        self.chunks = tuple(chunks)[:: self._step] if chunks else None

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        with reading(self._where, self._form):
            block = np.asarray(self._source[full_box(key, self.shape)[:: self._step]])
        return block.T if self._step < 0 else block


def full_box(key: tuple[slice, ...], shape: tuple[int, ...]) -> boxes.Box:
    """``key`` with a start and a stop in every mode."""
    sides = (*key, *[slice(None)] * (len(shape) - len(key)))
    return tuple(slice(*side.indices(n)[:2]) for side, n in zip(sides, shape, strict=True))


class UnpackedArray:
    """The values that an array of stored numbers stands for."""

    def __init__(self, stored: Any, packing: Packing | Remasking) -> None:
        self._stored, self._packing = stored, packing
        self.shape, self.ndim, self.dtype = stored.shape, len(stored.shape), packing.dtype
        self.chunks = getattr(stored, "chunks", None)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self._packing.values(np.asarray(self._stored[full_box(key, self.shape)]))


def unpacked(stored: Any, packing: Packing | Remasking) -> Any:
    """``stored`` itself if that holds the values, and otherwise a view that works them out.

    Integers stay integers, and an array in memory stays in place, if no cell is missing.
    """
    may_stay = stored.dtype.kind != "f" or isinstance(stored, np.ndarray)
    if may_stay and packing.has_gaps and not packing.is_scaled and not _has_gap(stored, packing):
        if isinstance(packing, Remasking):
            return stored
        packing = packing.without_gaps()
    as_stored = packing.dtype == stored.dtype.newbyteorder("=")
    if as_stored and not (packing.has_gaps or packing.is_scaled):
        return stored
    return UnpackedArray(stored, packing)


def _has_gap(stored: Any, packing: Packing | Remasking) -> bool:
    if not all(stored.shape):
        return False
    grain = [np.max(sizes) for sizes in getattr(stored, "chunks", None) or [1] * len(stored.shape)]
    steps = boxes.grown(grain, stored.shape, _SCAN_CELLS)
    parts = boxes.tiles(boxes.whole(stored.shape), steps)
    return any(packing.gaps(np.asarray(stored[part])).any() for part in parts)
