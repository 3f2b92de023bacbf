"""Jobs in this process: inline, or as Dask graphs on threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from slabwise.engine.flow import InlineFlow, Step
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.site import Reader, Site, one_blas_thread
from slabwise.store.sources import Source


class Job(Protocol):
    def run(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        """Run ``build(flow, *args)`` as one graph, and return its result.

        ``progress`` advances by 1 in the course of it.
        """

    def release(self) -> None:
        """Let go of the slabs that are kept, to make room for another job."""

    def close(self) -> None: ...


class InlineJob:
    """For work too small to gain from threads: the same kernels, with no graph or BLAS limit."""

    def __init__(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> None:
        self._reader = Reader(source, layout.kept_bytes)
        self._flow = InlineFlow(self._reader, layout.tasks, count_read)

    def run(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        result = build(self._flow, *args)
        for state, values in self._flow.kept.items():
            state.values = values
        self._flow.kept.clear()
        if progress is not None:
            progress.advance(1)
        return result

    def release(self) -> None:
        self._reader.release()

    close = release


class ThreadJob:
    def __init__(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> None:
        self._site = Site(source, layout.kept_bytes, layout.lanes)
        self._pool = ThreadPoolExecutor(layout.lanes, "slabwise")
        self._tasks, self._count_read = layout.tasks, count_read

    def run(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        import dask.threaded

        from slabwise.engine.graph import GraphFlow

        flow = GraphFlow(self._site, self._tasks)
        keys: Any = [flow.key_of(build(flow, *args)), *flow.kept.values()]
        self._site.progress = progress or Progress()
        self._site.share = 1 / max(flow.n_reads * len(self._tasks), 1)
        with one_blas_thread.held(self._site.blas):
            value, *kept = dask.threaded.get(flow.graph, keys, pool=self._pool, chunksize=1)
        for state, values in zip(flow.kept, kept, strict=True):
            state.values = list(values)
        for _ in range(flow.n_reads):
            self._count_read()
        return value

    def release(self) -> None:
        self._site.release()

    def close(self) -> None:
        """After an error or Ctrl-C, the tasks that still run stop at their next slab."""
        self._site.cancelled = True
        self._pool.shutdown(cancel_futures=True)
        self._site.close()
