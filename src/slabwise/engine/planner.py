"""The planner: from shapes alone, a layout of a pass inside the memory budget."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slabwise.engine.cutting import SlabSize, Tasks, cutter_for, shared_out
from slabwise.engine.passes import Pass
from slabwise.engine.workspace import all_planned, over_budget
from slabwise.machine import open_file_limit
from slabwise.sizes import bytes_text
from slabwise.store import boxes
from slabwise.store.sources import Source

_SLAB_BYTES = [(64 << 20) >> halvings for halvings in range(9)]  # down to 256 kB
_LEAST_CELLS = 1 << 15  # smaller slabs cost more to hand out than to use
_INLINE_SECONDS = 0.002  # a graph and its threads cost about this much
_TASK_BYTES = {False: 128 << 20, True: 1 << 30}  # the least that is worth a further task
_GRAPH_BYTES = 8000  # of a task and its merge, in the graph and in Dask's scheduler
_MOST_IMBALANCE = 1.34  # beyond this, cutting slices pays for the read that it adds
_INTERPRETER_BYTES = 300_000_000


class Capacity(NamedTuple):
    """The memory and threads of one process, and the count of workers on a cluster.

    ``held`` bytes of that memory are taken, whatever the pass.
    """

    memory: int
    threads: int
    workers: int | None = None
    held: int = 0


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
    workers: int = 1

    def within(self, box: boxes.Box) -> "Layout":
        """For a single read of ``box``, which is in storage order. No slab is kept.

        A sparse source gives all of each slice that the box touches.
        """
        if box == boxes.whole(self.source.extents):
            return replace(self, kept_bytes=0)
        cutter, n_tasks = cutter_for(self.source.prepared()), len(self.tasks)
        cells = max(cutter.cells_in(box) // (2 * n_tasks), _LEAST_CELLS)
        spans = cutter.spans_in(box, cutter.size(min(self.size.cells, cells), False))
        return replace(self, tasks=shared_out(spans, n_tasks), kept_bytes=0)


def default_budget(limit: int) -> int:
    """A share of a process's limit. Dask pauses a worker at 80% of its own."""
    return max(int(0.6 * (limit - _INTERPRETER_BYTES)), limit // 8)


def limit_for(budget: int) -> int:
    """A worker's limit whose default share is at least ``budget``."""
    return int(budget / 0.6) + _INTERPRETER_BYTES + 1


def plan_layouts(
    runs: Sequence[tuple[Source, Sequence[Pass], str]],
    capacity: Capacity,
    slices_per_task: int | None,
) -> list[Layout]:
    """Each run's best layout, or a refusal that names the smallest budget that would do."""

    def layout(source: Source, passes: Sequence[Pass], what: str) -> Layout:
        planner = _Planner(source, passes, capacity, slices_per_task)
        if (best := planner.best()) is not None:
            return best
        least = planner.least()
        cure = ", or pass the path of a store or a .npy file" if planner.sends_slabs else ""
        if capacity.workers:
            cure += f". Each worker needs a memory limit of {bytes_text(limit_for(least))} or more"
        raise over_budget(what, least, capacity.memory, cure)

    return all_planned(*(functools.partial(layout, *run) for run in runs))


class _Candidate(NamedTuple):
    a_pass: Pass
    threads: int
    size: SlabSize
    keeps_slabs: bool


class _Planner:
    def __init__(
        self,
        source: Source,
        passes: Sequence[Pass],
        capacity: Capacity,
        slices_per_task: int | None,
    ) -> None:
        self.source, self.cutter, self.budget = source, cutter_for(source), capacity.memory
        self.passes = list(passes)
        self.plain = [each for each in passes if each.min_slices == 1 and not each.at_hand]
        self.thrifty = [each for each in passes if each.min_slices > 1 and not source.in_memory]
        self.slices_per_task, self.held = slices_per_task, capacity.held
        self.remote, self.processes = capacity.workers is not None, capacity.workers or 1
        self.sends_slabs = self.remote and (source.in_memory or source.private)
        self.small = source.n_cells * passes[0].seconds_per_cell < _INLINE_SECONDS
        self.inline = self.small and not self.remote and slices_per_task is None
        self.threads = 1 if self.inline else capacity.threads
        # Where there are several, one process may get a third more than its even share.
        total = source.n_cells * source.cell_bytes
        self.share_bytes = min(int(total / self.processes * _MOST_IMBALANCE), total) + 1

    def best(self) -> Layout | None:
        if self.source.held_bytes > self.budget:
            return None
        for candidate in self.candidates():
            n_tasks, peak = self.cost(candidate)
            if peak > self.budget:
                continue
            a_pass, threads, size, keeps_slabs = candidate
            tasks, kept = self.tasks(n_tasks, size), keeps_slabs * self.share_bytes
            if not keeps_slabs or self.can_keep(tasks):
                where = (self.budget, self.inline, self.processes)
                return Layout(self.source, a_pass, tasks, size, threads, kept, peak, *where)
        return None

    def least(self) -> int:
        """The smallest budget for which there is a layout."""
        cut_anywhere = [(a_pass, 1) for a_pass in self.plain if not a_pass.whole_slices]
        if self.source.held_bytes > self.budget and cut_anywhere:
            # The others would read the offsets of a sparse store, which alone are over the budget.
            return min(self.cost(each)[1] for each in self._sized(cut_anywhere, False))
        costs = [(*self.cost(candidate), candidate) for candidate in self.candidates()]
        return next(
            peak
            for n_tasks, peak, candidate in sorted(costs, key=lambda cost: cost[1])
            if not candidate.keeps_slabs or self.can_keep(self.tasks(n_tasks, candidate.size))
        )

    def candidates(self) -> Iterator[_Candidate]:
        """The fastest first."""
        counts = [self.threads]
        while counts[-1] > 1:
            counts.append(int(0.8 * counts[-1]))
        balanced = [(each, n) for n in counts for each in self.plain if self._balances(each, n)]
        if balanced and not (self.remote or self.slices_per_task or self.source.read_copies):
            yield from self._at_hand(*balanced[0])
        if not self.source.in_memory:
            yield from self._sized(balanced[:1], keeps_slabs=True)
        several = [n for n in counts if n >= min(self.threads, 2)]
        first = [(each, n) for each in self.thrifty for n in several if self._balances(each, n)]
        yield from self._sized(first + balanced, keeps_slabs=False)
        yield from self._sized([(a_pass, 1) for a_pass in self.plain], keeps_slabs=False)

    def _at_hand(self, rival: Pass, threads: int) -> Iterator[_Candidate]:
        """The passes that need every slab, of those that were offered before the ``rival``."""
        for each in self.passes[: self.passes.index(rival)]:
            if 0 < each.at_hand * threads <= self.source.extents[0]:
                yield from self._sized([(each, threads)], keeps_slabs=not self.source.in_memory)

    def _balances(self, a_pass: Pass, threads: int) -> bool:
        if not a_pass.whole_slices or self.small or self.slices_per_task:
            return True
        return self.cutter.imbalance(threads * self.processes) <= _MOST_IMBALANCE

    def _sized(self, pairs: list[tuple[Pass, int]], keeps_slabs: bool) -> Iterator[_Candidate]:
        for (a_pass, threads), n_bytes in itertools.product(pairs, _SLAB_BYTES):
            # Slabs leave most of the budget to the heap, which keeps what earlier runs freed.
            most = max(self.budget // (9 * threads), _SLAB_BYTES[-1])
            if n_bytes > most and not (keeps_slabs or self.source.in_memory):
                continue
            cells = n_bytes // self.source.cell_bytes
            if not a_pass.whole_slices and not self.small:  # enough slabs to share out evenly
                cells = min(cells, self.source.n_cells // (8 * threads * self.processes) + 1)
            size = self.cutter.size(cells, a_pass.whole_slices, a_pass.min_slices)
            yield _Candidate(a_pass, threads, size, keeps_slabs)

    def cost(self, candidate: _Candidate) -> tuple[int, int]:
        """The count of tasks, and the peak memory of a process."""
        a_pass, threads, size, _ = candidate
        source, memory = self.source, a_pass.memory(size)
        if self.slices_per_task:
            n_tasks = -(-source.extents[0] // self.slices_per_task)
        else:
            worth = max(256 * memory.partial, _TASK_BYTES[self.remote])
            each = 1 if self.inline else min(max(self.share_bytes // threads // worth, 1), 8)
            n_tasks = each * threads * self.processes
        # A thread holds one partial for each level of the tree above its tasks.
        levels = 1 + math.ceil(math.log2(max(n_tasks / threads / self.processes, 1)))
        peak = source.held_bytes + self._slab_bytes(candidate) + memory.shared
        peak += threads * (levels * memory.partial + memory.scratch)
        peak += 0 if self.inline else _GRAPH_BYTES * n_tasks
        share = max(self.share_bytes, size.cells * source.cell_bytes)
        state = math.ceil(memory.state * min(share / max(source.n_cells * source.cell_bytes, 1), 1))
        peak += state
        if self.remote:  # what is on its way in or out, and the copies that steps work on
            peak += memory.shared + (threads + 2) * memory.partial + state
        return n_tasks, max(peak + self.held, source.least_budget)

    def _slab_bytes(self, candidate: _Candidate) -> int:
        source, (_, threads, size, keeps_slabs) = self.source, candidate
        slab = size.cells * source.cell_bytes
        if self.sends_slabs:
            return self.share_bytes + slab
        if source.in_memory:
            return threads * slab * source.read_copies
        # A thread has the slab in use, the one being read, and a piece on its way into that.
        reading = slab * ((1 if keeps_slabs else 3) + source.read_copies) + source.read_bytes
        return threads * reading + keeps_slabs * self.share_bytes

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
        if not self.source.maps_files:
            return True
        return sum(map(len, tasks)) / self.processes <= min(open_file_limit(), 50_000) // 3
