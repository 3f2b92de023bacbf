"""Sparse input, sorted and checked, on its way into a store or into memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.readers.describing import cast, stored_dtype
from slabwise.readers.inputs import SparseInput
from slabwise.readers.sorting import TRANSFORMS, SortedEntries
from slabwise.store.borrowed import EntriesSource
from slabwise.store.location import Location
from slabwise.store.sources import storage_order
from slabwise.store.sparse import SparseWriter


class Entries:
    """The entries of ``data``, sorted for a cut along ``slab_mode``."""

    def __init__(self, data: SparseInput, slab_mode: int, dtype: Any, workspace: Workspace) -> None:
        self._data, self._workspace = data, workspace
        self.shape, self.slab_mode = data.shape, slab_mode
        self._modes = storage_order(len(data.shape), slab_mode)
        self.dtype = stored_dtype(data.dtype, dtype)
        with workspace.progress("Sorting", None) as progress:
            batches = progress.counted(data.batches)
            mean = data.aggregate == "mean"
            self._sorted = SortedEntries(batches, data.shape, self._modes, workspace, mean)
        if dtype is None and self.dtype.kind != "f":
            self.dtype = self._dtype_for_sums()
        self._entry_bytes = self.dtype.itemsize + 4 * (len(data.shape) - 1)
        self.most_bytes = self._sorted.most_entries * self._entry_bytes

    def write(self, location: Location) -> tuple[Survey, int]:
        """Write a sparse store's arrays. Returns the survey and the count of entries."""
        most, room = self._sorted.most_entries, self._workspace.memory // 16
        writer = SparseWriter(location, len(self._modes), self.dtype, most, room)
        offsets, found = self._deliver(writer.add)
        writer.finish(offsets)
        return found, writer.nnz

    def in_memory(self) -> EntriesSource:
        parts = [(np.empty((0, len(self._modes) - 1), np.uint32), np.empty(0, self.dtype))]
        offsets, found = self._deliver(lambda *part: parts.append(part))
        coords, values = map(np.concatenate, zip(*parts, strict=True))
        entries = (offsets, np.ascontiguousarray(coords), values)
        return EntriesSource(self.shape, self.slab_mode, entries, found)

    def _deliver(self, take: Callable[[np.ndarray, np.ndarray], None]) -> tuple[np.ndarray, Survey]:
        offsets, found = np.zeros(self.shape[self.slab_mode] + 1, np.int64), Survey()
        with self._workspace.progress("Writing", self._sorted.most_entries) as progress:
            for coords, values, (slices, counts), own in self._sorted.parts(self._finished):
                take(coords[:, 1:], values)
                offsets[slices + 1] += counts
                found = merge_surveys(found, own)
                progress.advance(len(values))
                del coords, values
        np.cumsum(offsets, out=offsets)
        if (repeats := self._sorted.n_listed - offsets[-1]) and not self._data.counting:
            plural = "entry into an earlier one" if repeats == 1 else "entries into earlier ones"
            verb = "Averaged" if self._data.aggregate == "mean" else "Summed"
            note(f"{verb} {repeats:,} duplicate {plural} with the same coordinates.")
        if not repeats and self._data.all_distinct_note:
            note(self._data.all_distinct_note)
        return offsets, found

    def _finished(self, coords: np.ndarray, sums: np.ndarray) -> tuple:
        self._refuse_any(~np.isfinite(sums), coords, sums, "Replace it with a finite number")
        if (name := self._data.transform) is not None:
            with np.errstate(all="ignore"):
                transformed = TRANSFORMS[name](sums)
            cure = f'It has no "{name}": leave out the transform, or correct the value'
            self._refuse_any(~np.isfinite(transformed), coords, sums, cure)
            sums = transformed
        values, slices = cast(sums, self.dtype), coords[:, 0]
        starts = np.flatnonzero(np.concatenate([[len(slices) > 0], slices[1:] != slices[:-1]]))
        counts = slices[starts].astype(np.int64), np.diff(starts, append=len(slices))
        return coords, values, counts, survey(values, [slice(0, len(values))], [0])

    def _refuse_any(self, bad: np.ndarray, coords: np.ndarray, sums: np.ndarray, cure: str) -> None:
        if bad.any():
            indices = coords[bad.argmax()][np.argsort(self._modes)].tolist()
            labels = self._data.labels or [None] * len(indices)
            cell = ", ".join(
                str(i if ls is None else ls[i]) for i, ls in zip(indices, labels, strict=True)
            )
            raise InputError(f"Cell ({cell}) is {_value_text(sums[bad.argmax()])}. {cure}.")

    def _dtype_for_sums(self) -> np.dtype:
        """The input's integer dtype if it holds the results, and otherwise a wider one."""
        if self._data.transform is not None:
            return self.dtype if self._data.transform == "binary" else np.dtype(np.float64)
        if self._data.aggregate == "mean":
            return np.dtype(np.float64)
        if _holds(self.dtype, *self._sorted.bounds):
            return self.dtype
        ranges = self._sorted.parts(lambda _, sums: (sums.min(initial=0), sums.max(initial=0)))
        lows, highs = zip(*ranges, strict=True)
        for dtype in (self.dtype, np.dtype(np.int64)):
            if _holds(dtype, min(lows), max(highs)):
                return dtype
        note("Some integers reach 2**53, so the values are stored as float64, and may be rounded.")
        return np.dtype(np.float64)


def _holds(dtype: np.dtype, low: float, high: float) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Sums are float64, so whole numbers from 2**53 on may have been rounded.
    return max(least, 1 - 2**53) <= float(low) and float(high) <= min(most, 2**53 - 1)


def _value_text(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}"
