"""The planner: from shapes alone, a layout of a pass inside the memory budget."""

import itertools
import math
import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slabwise.engine.cutting import SlabSize, Tasks, cutter_for
from slabwise.engine.passes import Pass
from slabwise.engine.workspace import over_budget
from slabwise.sizes import bytes_text
from slabwise.store.sources import Source

_SLAB_BYTES = [(64 << 20) >> halvings for halvings in range(9)]  # down to 256 kB
_INLINE_SECONDS = 0.002  # a graph and its threads cost about this much
_TASK_BYTES = {False: 128 << 20, True: 1 << 30}  # the least that is worth a further task
_MOST_IMBALANCE = 1.34  # beyond this, cutting slices pays for the read that it adds
_INTERPRETER_BYTES = 300_000_000


class Capacity(NamedTuple):
    """The memory and threads of one process, and the count of workers on a cluster."""

    memory: int
    threads: int
    workers: int | None = None


@dataclass(frozen=True)
class Layout:
    """How a pass runs. ``threads`` tasks run at once in each process.

    Slabs are kept from one pass to the next if ``kept_bytes``, a process's share, is not 0.
    """

    source: Source
    chosen: Any
    """The pass that the planner took, of those on offer."""
    tasks: Tasks
    size: SlabSize
    threads: int
    kept_bytes: int
    peak_memory: int
    budget: int
    inline: bool


def default_budget(limit: int) -> int:
    """A share of a process's limit. Dask pauses a worker at 80% of its own."""
    return max(int(0.6 * (limit - _INTERPRETER_BYTES)), limit // 8)


def limit_for(budget: int) -> int:
    """A worker's limit whose default share is at least ``budget``."""
    return int(budget / 0.6) + _INTERPRETER_BYTES + 1


def plan_layouts(
    jobs: Sequence[tuple[str, Source, Sequence[Pass]]],
    capacity: Capacity,
    slices_per_task: int | None,
) -> list[Layout]:
    """Each job's best layout, or a refusal that names the smallest budget that would do."""
    layouts, shortfalls = [], []
    for what, source, passes in jobs:
        planner = _Planner(source, capacity, slices_per_task, passes[0].seconds_per_cell)
        if (layout := planner.best(passes, capacity.memory)) is not None:
            layouts.append(layout)
        else:
            shortfalls.append((planner.least(passes), what))
    if shortfalls:
        least, what = max(shortfalls)
        cure = ", or pass the path of a store or a .npy file" if planner.sends_slabs else ""
        if capacity.workers:
            cure += f". Each worker needs a memory limit of {bytes_text(limit_for(least))} or more"
        raise over_budget(what, least, capacity.memory, cure)
    return layouts


class _Planner:
    def __init__(
        self, source: Source, capacity: Capacity, slices_per_task: int | None, seconds: float
    ) -> None:
        self.source, self.cutter = source, cutter_for(source)
        self.slices_per_task = slices_per_task
        self.remote, self.processes = capacity.workers is not None, capacity.workers or 1
        self.sends_slabs = self.remote and (source.in_memory or source.private)
        self.small = source.n_cells * seconds < _INLINE_SECONDS
        self.inline = self.small and not self.remote and slices_per_task is None
        self.threads = 1 if self.inline else capacity.threads
        # Where there are several, one process may get a third more than its even share.
        total = source.n_cells * source.cell_bytes
        self.share_bytes = min(int(total / self.processes * _MOST_IMBALANCE), total) + 1

    def best(self, passes: Sequence[Pass], budget: int) -> Layout | None:
        for a_pass, lanes, size, keep in self.candidates(passes):
            n_tasks, peak = self.cost(a_pass, lanes, size, keep)
            if peak > budget:
                continue
            tasks = self.tasks(n_tasks, size)
            if not keep or self.can_keep(tasks):
                kept = self.share_bytes if keep else 0
                return Layout(
                    self.source, a_pass, tasks, size, lanes, kept, peak, budget, self.inline
                )
        return None

    def least(self, passes: Sequence[Pass]) -> int:
        """The smallest budget for which there is a layout."""
        costs = [(*self.cost(*choice), *choice[2:]) for choice in self.candidates(passes)]
        return next(
            peak
            for n_tasks, peak, size, keep in sorted(costs, key=lambda cost: cost[1])
            if not keep or self.can_keep(self.tasks(n_tasks, size))
        )

    def candidates(self, passes: Sequence[Pass]) -> Iterator[tuple[Pass, int, SlabSize, bool]]:
        """Each (a_pass, lanes, size, whether slabs are kept), the fastest first."""
        plain = [a_pass for a_pass in passes if a_pass.min_slices == 1]
        thrifty = [
            a_pass for a_pass in passes if a_pass.min_slices > 1 and not self.source.in_memory
        ]
        lanes = sorted({max(int(self.threads * 0.8**n), 1) for n in range(32)}, reverse=True)
        balanced = [(a_pass, n) for n in lanes for a_pass in plain if self._balances(a_pass, n)]
        if not self.source.in_memory:
            yield from self._sized(balanced[:1], keep=True)
        several = [n for n in lanes if n >= min(self.threads, 2)]
        first = [(a_pass, n) for a_pass in thrifty for n in several if self._balances(a_pass, n)]
        yield from self._sized(first + balanced, keep=False)
        yield from self._sized([(a_pass, 1) for a_pass in plain], keep=False)

    def _balances(self, a_pass: Pass, lanes: int) -> bool:
        if not a_pass.whole_slices or self.small or self.slices_per_task:
            return True
        return self.cutter.imbalance(lanes * self.processes) <= _MOST_IMBALANCE

    def _sized(
        self, pairs: list[tuple[Pass, int]], keep: bool
    ) -> Iterator[tuple[Pass, int, SlabSize, bool]]:
        for (a_pass, lanes), n_bytes in itertools.product(pairs, _SLAB_BYTES):
            cells = n_bytes // self.source.cell_bytes
            if not a_pass.whole_slices and not self.small:  # enough slabs to share out evenly
                cells = min(cells, self.source.n_cells // (8 * lanes * self.processes) + 1)
            yield (
                a_pass,
                lanes,
                self.cutter.size(cells, a_pass.whole_slices, a_pass.min_slices),
                keep,
            )

    def cost(self, a_pass: Pass, lanes: int, size: SlabSize, keep: bool) -> tuple[int, int]:
        """The count of tasks, and the peak memory of a process."""
        source, needs = self.source, a_pass.memory(size)
        if self.slices_per_task:
            n_tasks = -(-source.extents[0] // self.slices_per_task)
        else:
            worth = max(256 * needs.partial, _TASK_BYTES[self.remote])
            each = 1 if self.inline else min(max(self.share_bytes // lanes // worth, 1), 8)
            n_tasks = each * lanes * self.processes
        # A lane holds one partial for each level of the tree above its tasks.
        partials = lanes * (1 + math.ceil(math.log2(max(n_tasks / lanes / self.processes, 1))))
        slab = size.cells * source.cell_bytes
        if self.sends_slabs:
            data = self.share_bytes + slab
        elif source.in_memory:
            data = lanes * slab * source.read_copies
        else:
            # A lane has the slab in use, the one being read, and a piece on its way into that.
            reading = slab * ((1 if keep else 3) + source.read_copies) + source.read_bytes
            data = lanes * reading + keep * self.share_bytes
        peak = source.held_bytes + data + needs.shared + partials * needs.partial
        share = min(max(self.share_bytes, slab) / max(source.n_cells * source.cell_bytes, 1), 1)
        peak += math.ceil(share * needs.state) * (2 if self.remote else 1)  # there steps copy it
        if self.remote:  # what is on its way in or out, and the copy that a merge works on
            peak += needs.shared + (lanes + 2) * needs.partial
        return n_tasks, max(peak + lanes * needs.scratch, source.least_budget)

    def tasks(self, n_tasks: int, size: SlabSize) -> Tasks:
        length = self.source.extents[0]
        if self.slices_per_task:
            bounds = [*range(0, length, self.slices_per_task), length]
        elif size.whole_slices:
            bounds = self.cutter.slice_bounds(n_tasks)
        else:
            return self.cutter.even_tasks(n_tasks, size)
        return [self.cutter.spans(*pair, size) for pair in itertools.pairwise(bounds)]

    def can_keep(self, tasks: Tasks) -> bool:
        """A kept map holds one of the process's file descriptors, and a sparse slab has two."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63
        n_slabs = sum(map(len, tasks)) / self.processes
        return not self.source.maps_files or n_slabs <= min(most, 50_000) // 3
