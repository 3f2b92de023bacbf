"""The items that each user has rated, which a model must never recommend."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.readers.objects import entries_per_batch
from slabwise.store.mapping import copied, shared_map
from slabwise.store.sources import SparseSource
from slabwise.store.spill import SpillFile


class Seen(NamedTuple):
    """User u has rated ``items[offsets[u] : offsets[u + 1]]``, which ascend and may be mapped."""

    offsets: np.ndarray
    items: np.ndarray

    def counts(self, users: np.ndarray) -> np.ndarray:
        return self.offsets[users + 1] - self.offsets[users]

    def of(self, users: np.ndarray) -> "Seen":
        """The same for some users only, in memory."""
        starts, stops = self.offsets[users], self.offsets[users + 1]
        gaps = starts[1:] != stops[:-1]
        runs = map(self.read, starts[np.append(True, gaps)], stops[np.append(gaps, True)])
        return Seen(np.append(0, np.cumsum(stops - starts)), np.concatenate(list(runs)))

    def of_one(self, user: int) -> np.ndarray:
        return self.read(self.offsets[user], self.offsets[user + 1])

    def read(self, start: int, stop: int) -> np.ndarray:
        part, mapped = self.items[start:stop], shared_map(self.items)
        return np.asarray(part) if mapped is None or start == stop else copied(part, mapped)

    def item_counts(self, n_items: int) -> np.ndarray:
        counts, step = np.zeros(n_items), max(n_items, 1 << 18)
        for start in range(0, len(self.items), step):
            counts += np.bincount(self.read(start, start + step), minlength=n_items)
        return counts

    @property
    def held_bytes(self) -> int:
        return self.items.nbytes if shared_map(self.items) is None else 0


def entry_runs(source: SparseSource, workspace: Workspace) -> Iterator[tuple[np.ndarray, ...]]:
    """All the coordinates and values, a bounded run at a time."""
    step, count = entries_per_batch(2, workspace), source.n_cells
    return source.read_entries(slice(at, min(at + step, count)) for at in range(0, count, step))


def seen_in(by_user: SparseSource, workspace: Workspace) -> Seen:
    """If the ratings are on disk, so are these: in a nameless file that goes with the model."""
    runs = (coords[:, 0] for coords, _ in entry_runs(by_user, workspace))
    if by_user.in_memory:
        items, filled = np.empty(by_user.n_cells, np.uint32), 0
        for run in runs:
            items[filled : filled + len(run)] = run
            filled += len(run)
        return Seen(by_user.offsets, items)
    spill = SpillFile(workspace)
    for run in runs:
        spill.append(run)
    return Seen(by_user.offsets, spill.mapped(np.uint32))
