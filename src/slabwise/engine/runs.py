"""A run of passes over one source, and its forms in this process: inline, or on threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from slabwise.engine.flow import Flow, Handle, InlineFlow, Step
from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.site import Reader, Site
from slabwise.engine.threads import one_blas_thread
from slabwise.store.sources import Source

T = TypeVar("T")


class Run(ABC):
    """Passes over one source under one layout. Slabs stay in memory between them, if planned."""

    layout: Layout

    def reduce(self, a_pass: Pass[T], *args: Any, progress: Progress | None = None) -> T:
        """One read. ``a_pass`` must take no more memory than the pass that was planned."""
        return self.compute(_one_pass, a_pass, args, progress=progress)

    @abstractmethod
    def compute(
        self, build: Callable[..., Handle[T]], *args: Any, progress: Progress | None = None
    ) -> T:
        """Run ``build(flow, *args)`` as one graph, in which ``progress`` advances by 1."""

    @abstractmethod
    def release(self) -> None:
        """Let go of the slabs that are kept, to make room for another run."""

    @abstractmethod
    def close(self) -> None: ...


def _one_pass(flow: Flow, a_pass: Pass[T], args: tuple) -> Handle[T]:
    return flow.reduce(a_pass, *map(flow.input, args))


class InlineRun(Run):
    """For work too small to gain from threads: the same kernels, with no graph or BLAS limit."""

    def __init__(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> None:
        self.layout = layout
        self._reader = Reader(source, layout.kept_bytes)
        self._flow = InlineFlow(self._reader, layout.tasks, count_read)

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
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


class ThreadRun(Run):
    def __init__(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> None:
        self.layout = layout
        self._site = Site(source, layout.kept_bytes, layout.threads)
        self._pool = ThreadPoolExecutor(layout.threads, "slabwise")
        self._tasks, self._count_read = layout.tasks, count_read

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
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
