"""One call's use of an engine: the workspace in this process, and the threads or cluster."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from slabwise.engine.jobs import InlineJob, Job, ThreadJob
from slabwise.engine.planner import Capacity, Layout, Way, default_budget, plan_layouts
from slabwise.engine.state import State
from slabwise.engine.workspace import Workspace
from slabwise.machine import core_count, memory_limit
from slabwise.store.sources import Source

if TYPE_CHECKING:
    from slabwise.engine.cluster import Cluster


class Session(Workspace):
    """Plans and runs jobs. ``n_reads`` counts their trips over the data."""

    def __init__(
        self,
        client: Any = None,
        threads: int | None = None,
        memory: int | None = None,
        scratch: str | os.PathLike[str] | None = None,
        slices_per_task: int | None = None,
        progress: bool | None = None,
    ) -> None:
        budget = memory or default_budget(memory_limit())
        super().__init__(budget, threads or core_count(), scratch, progress)
        self._client = _active_client() if client is None and threads is None else client
        self.stated_memory, self._slices_per_task = memory, slices_per_task
        self.n_reads = 0

    @property
    def on_cluster(self) -> bool:
        return self._client is not None

    @functools.cached_property
    def _cluster(self) -> "Cluster":
        from slabwise.engine.cluster import connect

        return self.enter_context(connect(self._client))

    def plan(self, source: Source, ways: Sequence[Way], what: str) -> Layout:
        """Lay out the first of ``ways`` that fits the budget, or refuse ``what``."""
        return self.plan_all(source, {what: ways})[0]

    def plan_all(self, source: Source, jobs: Mapping[str, Sequence[Way]]) -> list[Layout]:
        """``plan`` for jobs that run in turn. A refusal names a budget that does for them all."""
        return self.plan_each([(what, source, ways) for what, ways in jobs.items()])

    def plan_each(self, jobs: Sequence[tuple[str, Source, Sequence[Way]]]) -> list[Layout]:
        """``plan_all`` for jobs that each have a source of their own."""
        if self._client is None:
            capacity = Capacity(self.memory, self.threads)
        else:
            capacity = self._cluster.capacity(self.stated_memory)
        return plan_layouts(jobs, capacity, self._slices_per_task)

    @contextmanager
    def job(self, source: Source, layout: Layout) -> Iterator[Job]:
        """A job that runs graphs over ``source``. What it keeps in memory goes when it ends."""
        source = source.prepared()
        if self._client is not None:
            from slabwise.engine.cluster_job import ClusterJob

            job: Job = ClusterJob(self._cluster, source, layout, self._count_read)
        else:
            job = (InlineJob if layout.inline else ThreadJob)(source, layout, self._count_read)
        try:
            yield job
            if self._client is not None:
                self._cluster.ledger.snapshot()  # the graphs of an ended job cannot run again
        finally:
            job.close()

    def state(self, values: Sequence[Any]) -> State:
        """A value for each task, which graphs use and replace where it lies."""
        return State(values) if self._client is None else self._cluster.ledger.state(values)

    def _count_read(self) -> None:
        self.n_reads += 1


def _active_client() -> Any:
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None
