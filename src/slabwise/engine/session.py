"""One call's use of an engine: the workspace in this process, and the threads or cluster."""

import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from slabwise.engine.crew import Crew
from slabwise.engine.passes import Pass
from slabwise.engine.planner import Capacity, Layout, default_budget, plan_layouts
from slabwise.engine.progress import Progress
from slabwise.engine.runs import LocalRun, Run
from slabwise.engine.state import State
from slabwise.engine.workspace import Workspace, clear_abandoned
from slabwise.errors import SlabwiseError, note
from slabwise.machine import core_count, memory_limit, return_freed_memory
from slabwise.store.location import Location
from slabwise.store.sharing import Mark
from slabwise.store.sources import Source
from slabwise.store.writing import place_beside

if TYPE_CHECKING:
    from slabwise.engine.cluster import Cluster


T = TypeVar("T")


class Session(Workspace):
    """Plans and runs passes. ``n_reads`` counts their trips over the data.

    ``held`` is memory that the call takes in this process beside its passes, such as for labels.
    """

    def __init__(
        self,
        client: Any = None,
        threads: int | None = None,
        memory: int | None = None,
        scratch: str | os.PathLike[str] | None = None,
        slices_per_task: int | None = None,
        progress: bool | None = None,
    ) -> None:
        worker = _from_distributed("get_worker")
        budget, cores = _own_share(worker)
        super().__init__(memory or budget, threads or cores, scratch, progress)
        if client is None and threads is None and worker is None:
            client = _from_distributed("default_client")
        self._client = client
        self.stated_memory, self._slices_per_task = memory, slices_per_task
        self.n_reads = self.held = 0
        self.least_budget = self.memory  # of this process's, and the workers' in any plan
        self.destination: Location | None = None  # of a store that workers are to write
        if scratch is None or self.scratch_is_remote:
            _clear_default_scratch()
        else:
            clear_abandoned(scratch)

    @property
    def on_cluster(self) -> bool:
        return self._client is not None

    @property
    def shares_scratch(self) -> bool:
        """Whether tasks can leave files for one another, in `shared`."""
        return self._seen_scratch is not None

    @property
    def shared(self) -> Workspace:
        """The scratch space for files that tasks leave for one another."""
        return self._seen_scratch or self

    @functools.cached_property
    def _seen_scratch(self) -> Workspace | None:
        """The first that workers see. With none named, those are the destination's folder, the
        system's, and the destination's object store."""
        if self._client is None:
            return self
        self._cluster.workers()
        choices: list[Workspace] = [self]
        if self._scratch is None and self.destination is not None:
            beside = self.enter_context(Workspace(0, 1, place_beside(self.destination)))
            choices.insert(beside.scratch_is_remote, beside)
        return next(filter(self._is_seen, choices), None)

    def _is_seen(self, workspace: Workspace) -> bool:
        with workspace.apart() as own, suppress(SlabwiseError):
            (place := own.place()).write("mark", b"")
            return self.workers_see(place, "mark")
        return False

    def workers_see(self, location: Location, key: str) -> bool:
        """Whether every worker can read this file."""
        if self._client is None:
            return True
        return not location.private and not self._cluster.unseen([Mark(str(location), key)])

    @functools.cached_property
    def _cluster(self) -> "Cluster":
        from slabwise.engine.cluster import connect

        return self.enter_context(connect(self._client))

    def crew(self, files: Sequence[Any]) -> Crew:
        """The workers, if there are any and they see ``files`` and the scratch space."""
        if self._client is None:
            return Crew(self)
        from slabwise.engine.cluster_crew import ClusterCrew

        cluster = self._cluster
        try:
            scratch = self.shared.place()
            crew = ClusterCrew(cluster, self, self.stated_memory, scratch)
            return crew if crew.takes(scratch, files) else Crew(self)
        except SlabwiseError as error:
            note(f"{error} For now, this process reads the data.")
            return Crew(self)

    def reduce(
        self,
        source: Source,
        a_pass: Pass[T],
        *args: Any,
        what: str = "Reading the data",
        progress: Progress | None = None,
    ) -> T:
        """Plan one read and run it. ``what`` names it in a refusal, and on a bar of its own."""
        layout = replace(self.plan(source, [a_pass], what), kept_bytes=0)
        bar = self.progress(what, 1) if progress is None else nullcontext(progress)
        with self.open(layout) as run, bar as progress:
            return run.reduce(a_pass, *args, progress=progress)

    def plan(self, source: Source, passes: Sequence[Pass], what: str) -> Layout:
        """Lay out the first of ``passes`` that fits the budget, or refuse ``what``."""
        return self.plan_all([(source, passes, what)])[0]

    def plan_all(self, runs: Sequence[tuple[Source, Sequence[Pass], str]]) -> list[Layout]:
        """``plan`` for runs that take turns. A refusal names a budget that does for them all."""
        if self._client is None:
            capacity = Capacity(self.memory, self.threads, held=self.held)
        else:
            capacity = self._cluster.capacity(self.stated_memory)
            self.least_budget = min(self.least_budget, capacity.memory)
        return plan_layouts(runs, capacity, self._slices_per_task)

    @contextmanager
    def open(self, layout: Layout) -> Iterator[Run]:
        """A run, for a loop that keeps its plan. What it keeps in memory goes when it ends."""
        source = layout.source.prepared()
        if self._client is not None:
            from slabwise.engine.cluster_run import ClusterRun

            run: Run = ClusterRun(self._cluster, source, layout, self.count_read)
        else:
            run = LocalRun(source, layout, self.count_read)
        if is_tight := 2 * layout.peak_memory > layout.budget:
            return_freed_memory()  # or what one run has freed would add to the next one's peak
        try:
            yield run
            if self._client is not None:
                self._cluster.lineage.snapshot()  # the graphs of an ended run cannot run again
        finally:
            run.close()
            if is_tight:
                return_freed_memory()

    def state(self, values: Sequence[Any]) -> State:
        """A value for each task, which graphs use and replace where it lies."""
        return State(values) if self._client is None else self._cluster.lineage.state(values)

    def count_read(self) -> None:
        self.n_reads += 1


def _from_distributed(getter: str) -> Any:
    """The active Client, or the worker whose task this is. Neither is worth an import."""
    try:
        return getattr(sys.modules.get("distributed"), getter)()
    except (AttributeError, ValueError):
        return None


def _own_share(worker: Any) -> tuple[int, int]:
    """The default budget and threads. A call inside a task shares with the worker's other tasks."""
    if worker is None:
        return default_budget(memory_limit()), core_count()
    limit = min(memory_limit(), worker.memory_manager.memory_limit or sys.maxsize)
    n_tasks = worker.state.nthreads
    return default_budget(limit) // n_tasks, max(core_count() // n_tasks, 1)


@functools.cache
def _clear_default_scratch() -> None:
    """Once in a process, as listing a crowded temporary folder takes longer than a small call."""
    with suppress(OSError):
        clear_abandoned(tempfile.gettempdir())
