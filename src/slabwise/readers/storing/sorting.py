"""An external sort of sparse entries, which sums duplicates.

Entries become keys that sort as their coordinates do. Batches are gathered into runs, and each run
is sorted and kept, on a shelf. Samples of the runs' keys then split the key range into parts that
fit in memory, and each part is merged by itself. Threads or workers do both.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.crew import Crew
from slabwise.engine.threads import ordered_map
from slabwise.engine.workspace import Workspace
from slabwise.readers.inputs import LEAST_BUDGET, Batch, SharedBatches, stepped
from slabwise.store.spill import Shelf

TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "binary": lambda values: (values != 0).astype(np.float64),
}

_SHORT_PART = 1 << 17
_LONGEST_RUN = 1 << 21  # longer runs sort more slowly, out of the cache


class KeyCode:
    """Packs coordinates into one uint64, or into big-endian bytes where 64 bits are too few."""

    def __init__(self, shape: Sequence[int], modes: Sequence[int]) -> None:
        self._modes, self.ndim = list(modes), len(modes)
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

    def order(self, keys: np.ndarray) -> np.ndarray:
        """``argsort``. A plain sort is several times as fast, if the keys have room for places."""
        n_bits = (len(keys) - 1).bit_length()
        if sum(self._bits) + n_bits > 64:
            return np.argsort(keys)
        placed = np.arange(len(keys), dtype=np.uint64)
        placed |= keys << n_bits
        placed.sort()
        placed &= 2**n_bits - 1
        return placed.view(np.int64)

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

    Shared batches are sorted by their crew of workers. ``spared`` bytes are left alone.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        shape: Sequence[int],
        modes: Sequence[int],
        workspace: Workspace,
        mean: bool = False,
        spared: int = 0,
    ) -> None:
        shared = SharedBatches.of(batches)
        self.crew = crew = shared.crew or Crew(workspace)
        crew.workspace.require(LEAST_BUDGET, "Sorting the entries")
        # A part takes a piece of every run, so those of many shares are longer.
        longest = _LONGEST_RUN * math.isqrt(len(shared.shares) // 16 + 1)
        memory = crew.workspace.memory - spared * (not crew.is_remote)
        self._sorter = _Sorter(KeyCode(shape, modes), mean, memory, crew.workspace.threads, longest)
        found = list(crew.map(partial(self._sorter.runs, shared.steps), shared.shares, "Sorting"))
        self._runs = [run for runs, _ in found for run in runs]
        counts = np.sum([counts for _, counts in found], axis=0)
        shared.end(counts)
        self.n_listed = int(counts[1])

    @property
    def most_entries(self) -> int:
        return sum(len(run.keys) for run in self._runs)

    @property
    def bounds(self) -> tuple[float, float]:
        """No sum of duplicates lies outside these."""
        return sum(run.lowest for run in self._runs), sum(run.highest for run in self._runs)

    def parts(self, finish: Callable[[np.ndarray, np.ndarray], Any]) -> Iterator[Any]:
        """``finish(coords, sums)`` for each part, in order. Columns are in storage order.

        For workers, ``finish`` must give a tuple, and the arrays in that come back shelved.
        """
        if not self._runs:
            return iter(())
        sorter, crew = self._sorter, self.crew
        samples = np.concatenate([run.samples for run in self._runs])
        samples.sort()
        # Short parts stay in the cache and keep all threads busy, but each visits every run.
        length = min(sorter.length, max(_SHORT_PART, 64 * sorter.stride * len(self._runs)))
        step = max(length // sorter.stride, 1)
        step = min(step, -(-len(samples) // crew.n_tasks(len(samples), 16, step)))
        ranges = list(itertools.pairwise([None, *np.unique(samples[step::step]), None]))
        merge = partial(sorter.merged, self._runs, finish)
        if not crew.is_remote:
            return ordered_map(merge, ranges, sorter.threads)
        found = crew.map(partial(_shelved, merge), crew.groups(ranges), "Merging")
        return itertools.chain.from_iterable(found)


def _shelved(merge: Callable, workspace: Workspace, ranges: Sequence[tuple]) -> list[tuple]:
    shelf = workspace.shelf()
    return [tuple(shelf.put(x) if np.ndim(x) else x for x in merge(pair)) for pair in ranges]


class _Sorter:
    """What a task does. For a ``mean``, each value is complex: the imaginary parts count."""

    def __init__(self, code: KeyCode, mean: bool, memory: int, threads: int, longest: int) -> None:
        self._code, self._mean = code, mean
        self._dtypes = code.dtype, np.dtype(np.complex128 if mean else np.float64)
        # The reader has a quarter, the kept runs an eighth, and the writer's chunk an eighth.
        self.threads, self._room = min(threads, 8, memory // (32 << 20) + 1), memory // 8
        entry_bytes = 3 * code.dtype.itemsize + 4 * code.ndim + (64 if mean else 40)
        self.length = min(memory // 2 // (self.threads + 1) // entry_bytes, longest)
        self.stride = max(self.length // 1024, min(256, self.length // 16))

    def runs(
        self, steps: Sequence[Any], workspace: Workspace, share: Iterable[Batch]
    ) -> tuple[list[_SortedRun], np.ndarray]:
        """A share's sorted runs, and its counts of entries before and after ``steps``."""
        counts, sort = np.zeros(2, np.int64), partial(self._sorted_run, workspace.shelf(self._room))
        with workspace.progress("Sorting", None) as progress:
            batches = progress.counted(stepped(share, steps, counts))
            return list(ordered_map(sort, self._gathered(batches), self.threads)), counts

    def _gathered(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        filled = 0
        for coords, values in batches:
            while len(values):
                if not filled:
                    run = tuple(np.empty(self.length, dtype) for dtype in self._dtypes)
                taken = min(len(values), self.length - filled)
                run[0][filled : filled + taken] = self._code.pack(coords[:taken])
                run[1][filled : filled + taken] = values[:taken]
                if self._mean:
                    run[1][filled : filled + taken] += 1j
                coords, values = coords[taken:], values[taken:]
                if not (filled := (filled + taken) % self.length):
                    yield run[0], run[1]
                    del run
        if filled:
            yield run[0][:filled], run[1][:filled]

    def _sorted_run(self, shelf: Shelf, run: tuple[np.ndarray, np.ndarray]) -> _SortedRun:
        keys, values = _summed(*run, self._code.order(run[0]))
        sums = values.real
        summary = keys[:: self.stride].copy(), sums.min(initial=0), sums.max(initial=0)
        return _SortedRun(shelf.put(keys), shelf.put(values), *summary)

    def merged(self, runs: Sequence[_SortedRun], finish: Callable, pair: tuple) -> Any:
        return finish(*self._merged(runs, *pair))

    def _merged(self, runs: Sequence[_SortedRun], low: Any, high: Any) -> tuple[Any, Any]:
        """The entries with ``low <= key < high``. None is no bound."""
        all_keys, all_values = [], []
        for run in runs:
            start, stop = _between(run.samples, low, high)
            start, stop = max(start - 1, 0) * self.stride, min(stop * self.stride, len(run.keys))
            keys = run.keys[start:stop]
            first, last = _between(keys, low, high)
            all_keys.append(
                keys[first:last].copy() if 2 * (last - first) < len(keys) else keys[first:last]
            )
            all_values.append(run.values[start + first : start + last])
        keys, values = np.concatenate(all_keys), np.concatenate(all_values)
        del all_keys, all_values
        if len(runs) > 1:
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
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
    if is_first.all():
        return keys, values
    with np.errstate(all="ignore"):  # a sum that overflows is refused later, by its cell
        if 8 * np.count_nonzero(is_first) < 7 * len(keys):
            return keys[is_first], np.add.reduceat(values, np.flatnonzero(is_first))
        sums, later = values[is_first], np.flatnonzero(~is_first)  # few, so quicker one by one
        np.add.at(sums, later - np.arange(1, len(later) + 1), values[later])
        return keys[is_first], sums
