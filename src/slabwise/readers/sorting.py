"""An external sort of sparse entries, which sums duplicates.

Entries become keys that sort as their coordinates do. Batches are gathered into runs, and each run
is sorted and kept, in memory at first and then in a spill file. Samples of the runs' keys then
split the key range into parts that fit in memory, and each part is merged by itself.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.threads import ordered_map
from slabwise.engine.workspace import Workspace
from slabwise.readers.inputs import Batch
from slabwise.store.spill import SpillFile

TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "binary": lambda values: (values != 0).astype(np.float64),
}

_LONGEST_RUN = 1 << 21  # longer runs sort more slowly, out of the cache
_LEAST_BUDGET = 1 << 20


class KeyCode:
    """Packs coordinates into one uint64, or into big-endian bytes where 64 bits are too few."""

    def __init__(self, shape: Sequence[int], modes: Sequence[int]) -> None:
        self._modes = list(modes)
        self._bits = [(shape[mode] - 1).bit_length() for mode in modes]
        self.dtype = np.dtype(np.uint64 if sum(self._bits) <= 64 else f"S{4 * len(modes)}")

    def pack(self, coords: np.ndarray) -> np.ndarray:
        if self.dtype.kind == "S":
            return np.ascontiguousarray(coords[:, self._modes], ">u4").view(self.dtype).reshape(-1)
        keys = np.zeros(len(coords), np.uint64)
        for mode, bits in zip(self._modes, self._bits, strict=True):
            keys <<= bits
            keys |= coords[:, mode].astype(np.uint64)
        return keys

    def unpack(self, keys: np.ndarray) -> np.ndarray:
        """uint32 coordinates, with the columns in storage order."""
        if self.dtype.kind == "S":
            return keys.view(">u4").reshape(-1, len(self._modes)).astype(np.uint32)
        coords, shift = np.empty((len(keys), len(self._modes)), np.uint32), sum(self._bits)
        for column, bits in enumerate(self._bits):
            shift -= bits
            coords[:, column] = (keys >> shift) & (2**bits - 1)
        return coords


class _SortedRun(NamedTuple):
    keys: Any  # an array, or a spilled one
    values: Any
    samples: np.ndarray
    lowest: float
    highest: float


class SortedEntries:
    """Reads ``batches`` once. ``parts`` then gives the entries in order, as often as asked.

    For a ``mean``, each value is complex: the imaginary parts add up to the count.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        shape: Sequence[int],
        modes: Sequence[int],
        workspace: Workspace,
        mean: bool = False,
    ) -> None:
        self._mean, self._dtype = mean, np.dtype(np.complex128 if mean else np.float64)
        self._code = KeyCode(shape, modes)
        offsets_bytes = 8 * (shape[modes[0]] + 1)
        cure = (
            ", or cut along a shorter mode with slab_mode" if offsets_bytes > _LEAST_BUDGET else ""
        )
        workspace.require(_LEAST_BUDGET + 2 * offsets_bytes, "Sorting the entries", cure)
        # The reader has a quarter, the kept runs an eighth, and the writer's chunk an eighth.
        memory = workspace.memory - offsets_bytes
        self._threads = min(workspace.threads, 8, memory // (32 << 20) + 1)
        entry_bytes = 3 * self._code.dtype.itemsize + 4 * len(shape) + (64 if mean else 40)
        self._length = min(memory // 2 // (self._threads + 1) // entry_bytes, _LONGEST_RUN)
        self._stride = max(self._length // 1024, min(256, self._length // 16))
        self._room, self._lock = memory // 8, threading.Lock()
        self._spill = SpillFile(workspace)
        self.n_listed = 0
        self._runs = list(ordered_map(self._sorted_run, self._gathered(batches), self._threads))

    @property
    def most_entries(self) -> int:
        return sum(len(run.keys) for run in self._runs)

    @property
    def bounds(self) -> tuple[float, float]:
        """No sum of duplicates lies outside these."""
        return sum(run.lowest for run in self._runs), sum(run.highest for run in self._runs)

    def parts(self, finish: Callable[[np.ndarray, np.ndarray], Any]) -> Iterator[Any]:
        """``finish(coords, sums)`` for each part, in order. Columns are in storage order."""
        if not self._runs:
            return iter(())
        samples = np.concatenate([run.samples for run in self._runs])
        samples.sort()
        step = max(self._length // self._stride, 1)
        ranges = itertools.pairwise([None, *np.unique(samples[step::step]), None])
        return ordered_map(lambda pair: finish(*self._merged(*pair)), ranges, self._threads)

    def _gathered(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        filled = 0
        for coords, values in batches:
            self.n_listed += len(values)
            while len(values):
                if not filled:
                    run = tuple(np.empty(self._length, x) for x in (self._code.dtype, self._dtype))
                taken = min(len(values), self._length - filled)
                run[0][filled : filled + taken] = self._code.pack(coords[:taken])
                run[1][filled : filled + taken] = values[:taken]
                if self._mean:
                    run[1][filled : filled + taken] += 1j
                coords, values, filled = (
                    coords[taken:],
                    values[taken:],
                    (filled + taken) % self._length,
                )
                if not filled:
                    yield run[0], run[1]
                    del run
        if filled:
            yield run[0][:filled], run[1][:filled]

    def _sorted_run(self, run: tuple[np.ndarray, np.ndarray]) -> _SortedRun:
        keys, values = _summed(*run, np.argsort(run[0]))
        sums = values.real
        summary = keys[:: self._stride].copy(), sums.min(initial=0), sums.max(initial=0)
        with self._lock:
            self._room -= keys.nbytes + values.nbytes
            if self._room >= 0:
                return _SortedRun(keys, values, *summary)
            return _SortedRun(self._spill.append(keys), self._spill.append(values), *summary)

    def _merged(self, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
        """The entries with ``low <= key < high``. None is no bound."""
        all_keys, all_values = [], []
        for run in self._runs:
            start, stop = _between(run.samples, low, high)
            start, stop = max(start - 1, 0) * self._stride, min(stop * self._stride, len(run.keys))
            keys = run.keys[start:stop]
            first, last = _between(keys, low, high)
            all_keys.append(
                keys[first:last].copy() if 2 * (last - first) < len(keys) else keys[first:last]
            )
            all_values.append(run.values[start + first : start + last])
        keys, values = np.concatenate(all_keys), np.concatenate(all_values)
        del all_keys, all_values
        if len(self._runs) > 1:
            keys, values = _summed(keys, values, np.argsort(keys, kind="stable"))  # merges the runs
        return self._code.unpack(keys), values.real / values.imag if self._mean else values


def _between(keys: np.ndarray, low: Any, high: Any) -> tuple[int, int]:
    start = 0 if low is None else int(keys.searchsorted(low))
    return start, len(keys) if high is None else int(keys.searchsorted(high))


def _summed(
    keys: np.ndarray, values: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    keys, values = keys.take(order), values.take(order)
    del order
    changes = keys[1:] != keys[:-1]
    if changes.all():
        return keys, values
    starts = np.flatnonzero(np.concatenate([[True], changes]))
    with np.errstate(all="ignore"):  # a sum that overflows is refused later, by its cell
        return keys[starts], np.add.reduceat(values, starts)
