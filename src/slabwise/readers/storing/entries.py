"""Sparse input, sorted and checked, on its way into a store or into memory."""

import math
from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slabwise.engine.crew import Crew
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.kernels.survey import Survey, survey
from slabwise.readers.describing import cast, cell_text, stored_dtype
from slabwise.readers.inputs import LEAST_BUDGET, Batch, SparseInput
from slabwise.readers.storing.sorting import TRANSFORMS, SortedEntries
from slabwise.store.borrowed import EntriesSource
from slabwise.store.labels import Labels, ShelvedLabels, write_mode_labels
from slabwise.store.location import Location
from slabwise.store.sources import storage_order
from slabwise.store.sparse import SparseWriter, WrittenChunk


class Entries:
    """The entries of ``data``, sorted for a cut along ``slab_mode``."""

    def __init__(self, data: SparseInput, slab_mode: int, dtype: Any, workspace: Workspace) -> None:
        self._data, self._workspace = data, workspace
        self.shape, self.slab_mode = data.shape, slab_mode
        self._modes = storage_order(len(data.shape), slab_mode)
        self._labels: Any = data.labels or [None] * len(data.shape)
        self.dtype = stored_dtype(data.dtype, dtype)
        # A mode whose labels need not fit in memory has offsets that need not either.
        is_shelved = isinstance(self._labels[slab_mode], ShelvedLabels)
        self._held = held = 0 if is_shelved else 8 * (data.shape[slab_mode] + 1)
        cure = ", or cut along a shorter mode with slab_mode" if held > LEAST_BUDGET else ""
        workspace.require(LEAST_BUDGET + 2 * held, "Sorting the entries", cure)
        mean = data.aggregate == "mean"
        if any(isinstance(own, ShelvedLabels) for own in self._labels):
            held = max(held, workspace.memory // 2)  # not all that the ids took leaves the process
        self._sorted = SortedEntries(data.batches, data.shape, self._modes, workspace, mean, held)
        self.is_remote = self._sorted.crew.is_remote
        if dtype is None and self.dtype.kind != "f":
            self.dtype = self._dtype_for_sums()
        self._finish = _FinalCheck(self._modes, self._labels, data.transform, self.dtype)
        self.most_bytes = self._sorted.most_entries * (
            self.dtype.itemsize + 4 * len(self._modes[1:])
        )

    def write(self, location: Location, names: Sequence[str], labels: Labels) -> tuple[Survey, int]:
        """Write a sparse store's arrays. Returns the survey and the count of entries.

        Here, parts are written as they are merged. Workers first merge them all, which tells each
        what belongs in its chunks.
        """
        sorters = self._sorted.crew
        room = min(sorters.memory // 16, sorters.workspace.memory // 4)
        with sorters.writing(location, ("coords", "values", "offsets", "labels")) as (crew, draft):
            writer = SparseWriter(draft, len(self._modes), self.dtype, self._sorted.n_listed, room)
            counts: list[tuple] = []
            runs: Sequence[tuple[Any, int]] = [(self._streamed(counts), 0)]
            if self.is_remote:
                parts = [part for part in self._sorted.parts(self._finish) if len(part[1])]
                counts = [part[2:] for part in parts]
                runs = _by_chunks(parts, writer.chunk_entries, crew)
            tasks: list[Any] = [partial(_write_chunks, writer, *run) for run in runs]
            labelled = [(mode, own) for mode, own in enumerate(labels) if own is not None]
            tasks.append(partial(_write_offsets, writer, self.shape[self.slab_mode], counts))
            tasks += [partial(_write_labels, draft, n, names[n], own) for n, own in labelled]
            written = list(crew.map(_run, tasks, "Writing"))[: len(runs)]
            found, nnz = writer.finish([chunk for chunks in written for chunk in chunks])
        self._tell_repeats(nnz)
        return found, nnz

    def in_memory(self) -> EntriesSource:
        parts = [(np.empty((0, len(self._modes) - 1), np.uint32), np.empty(0, self.dtype))]
        offsets = np.zeros(self.shape[self.slab_mode] + 1, np.int64)
        for coords, values, slices, counts in self._sorted.parts(self._finish):
            parts.append((coords[:], values[:]))
            offsets[1:][slices[:]] += counts[:]
        coords, values = map(np.concatenate, zip(*parts, strict=True))
        self._tell_repeats(len(values))
        entries = (np.cumsum(offsets, out=offsets), np.ascontiguousarray(coords), values)
        found = survey(values, [slice(0, len(values))], [0]) if len(values) else Survey()
        return EntriesSource(self.shape, self.slab_mode, entries, found)

    def _streamed(self, counts: list[tuple]) -> Iterator[Batch]:
        """The entries as they are merged. This adds each part's slices and counts to ``counts``."""
        shelf = self._workspace.shelf(self._held + self._workspace.memory // 32)
        with self._workspace.progress("Writing", self._sorted.most_entries) as progress:
            for coords, values, *own in self._sorted.parts(self._finish):
                if len(values):
                    counts.append(tuple(map(shelf.put, own)))
                    yield coords, values
                progress.advance(len(values))
                del coords, values

    def _tell_repeats(self, nnz: int) -> None:
        if (repeats := self._sorted.n_listed - nnz) and not self._data.counting:
            plural = "entry into an earlier one" if repeats == 1 else "entries into earlier ones"
            verb = "Averaged" if self._data.aggregate == "mean" else "Summed"
            note(f"{verb} {repeats:,} duplicate {plural} with the same coordinates.")
        if not repeats and self._data.all_distinct_note:
            note(self._data.all_distinct_note)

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


@dataclass(frozen=True)
class _FinalCheck:
    """Turns a merged part into what is stored: coordinates, values, slices and their counts."""

    modes: Sequence[int]
    labels: Sequence[Any]
    transform: str | None
    dtype: np.dtype

    def __call__(self, coords: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, ...]:
        self._refuse_any(
            ~np.isfinite(sums), coords, sums, "Replace it with a finite number, or drop it"
        )
        if (name := self.transform) is not None:
            with np.errstate(all="ignore"):
                transformed = TRANSFORMS[name](sums)
            cure = f'It has no "{name}": leave out the transform, or correct the value'
            self._refuse_any(~np.isfinite(transformed), coords, sums, cure)
            sums = transformed
        values, slices = cast(sums, self.dtype), coords[:, 0]
        starts = np.flatnonzero(np.concatenate([[len(slices) > 0], slices[1:] != slices[:-1]]))
        counts = np.diff(starts, append=len(slices)).astype(np.uint32)
        return coords[:, 1:], values, slices[starts], counts

    def _refuse_any(self, bad: np.ndarray, coords: np.ndarray, sums: np.ndarray, cure: str) -> None:
        if bad.any():
            cell = cell_text(coords[bad.argmax()], self.modes, self.labels)
            raise InputError(f"Cell ({cell}) is {_value_text(sums[bad.argmax()])}. {cure}.")


def _by_chunks(parts: list[tuple], chunk_entries: int, crew: Crew) -> list[tuple[list, int]]:
    """For each task, the shelved entries of a run of chunks, and the number of the first."""
    starts, runs = np.cumsum([0, *(len(part[1]) for part in parts)]).tolist(), []
    for chunks in crew.groups(range(-(-starts[-1] // chunk_entries))) if parts else ():
        low, high = chunks[0] * chunk_entries, (chunks[-1] + 1) * chunk_entries
        own = range(bisect(starts, low) - 1, min(bisect_left(starts, high), len(parts)))
        rows = {n: slice(max(low - starts[n], 0), high - starts[n]) for n in own}
        runs.append(
            ([(parts[n][0].part(rows[n]), parts[n][1].part(rows[n])) for n in own], chunks[0])
        )
    return runs


def _run(workspace: Workspace, task: Any) -> Any:
    return task(workspace)


def _read(parts: Any, workspace: Workspace) -> Iterator[Batch]:
    for first, second in parts:
        workspace.check_wanted()
        yield first[:], second[:]
        del first, second


def _write_chunks(
    writer: SparseWriter, parts: Any, first: int, workspace: Workspace
) -> list[WrittenChunk]:
    return writer.write(_read(parts, workspace), first)


def _write_offsets(writer: SparseWriter, n_slices: int, counts: Any, workspace: Workspace) -> None:
    writer.write_offsets(n_slices, _read(counts, workspace))


def _write_labels(draft: Location, mode: int, name: str, labels: Any, _: Workspace) -> None:
    write_mode_labels(draft, f"labels/{mode}", name, labels)


def _holds(dtype: np.dtype, low: float, high: float) -> bool:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Sums are float64, so whole numbers from 2**53 on may have been rounded.
    return max(least, 1 - 2**53) <= float(low) and float(high) <= min(most, 2**53 - 1)


def _value_text(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}"
