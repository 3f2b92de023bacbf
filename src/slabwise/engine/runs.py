"""A run of passes over one source, and its forms in this process: inline, on threads, or held."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from slabwise.engine.cutting import shared_out
from slabwise.engine.executor import Executor
from slabwise.engine.flow import Flow, Handle, InlineFlow, Step
from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.state import State
from slabwise.engine.threads import ThreadGroup, one_blas_thread
from slabwise.store.sources import Source

T = TypeVar("T")
_Kept = Iterable[tuple[State, list[Any]]]
_TASKS_A_THREAD = 2  # so that uneven items even out


class Run(ABC):
    """Passes over one source under one layout. Slabs stay in memory between them, if planned."""

    layout: Layout

    def reduce(self, a_pass: Pass[T], *args: Any, progress: Progress | None = None) -> T:
        """One read. ``a_pass`` must take no more memory than the pass that was planned."""
        return self.compute(_one_read, a_pass, args, progress=progress)

    def each_of(
        self, function: Callable[..., T], items: Sequence[Any], merge: Step, *args: Any
    ) -> T:
        """``function(item, *args)`` for each item, merged in order, in tasks that read no slab.

        Each may take the memory that was planned for a fold, and may be run twice.
        """
        shares = shared_out(items, _TASKS_A_THREAD * self.n_threads())

        def build(flow: Flow) -> Handle[T]:
            parts = [flow.work(function, own, merge, *args) for own in shares]
            return flow.call(functools.reduce, merge, parts)

        return self.compute(build)

    def n_upsets(self) -> int:
        """It grows whenever tasks may have been given up, which could still be running."""
        return 0

    def n_threads(self) -> int:
        """In all processes, as of now."""
        return self.layout.threads

    @abstractmethod
    def compute(
        self, build: Callable[..., Handle[T]], *args: Any, progress: Progress | None = None
    ) -> T:
        """Run ``build(flow, *args)`` as one graph, in which ``progress`` advances by 1."""

    def release(self) -> None:  # noqa: B027
        """Let go of the slabs that are kept, to make room for another run."""

    def close(self) -> None:
        self.release()


def _one_read(flow: Flow, a_pass: Pass[T], args: tuple) -> Handle[T]:
    return flow.reduce(a_pass, *map(flow.input, args))


class LocalRun(Run):
    """In this process: a graph on threads or, for work too small to gain from that, inline."""

    def __init__(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> None:
        self.layout, self._source, self._count_read = layout, source, count_read
        self._executor = Executor(source, layout.kept_bytes, layout.threads)

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        compute = self._inline if self.layout.inline else self._on_threads
        value, kept = compute(build, args, progress or Progress())
        for state, values in kept:
            state.values = list(values)
        return value

    def release(self) -> None:
        self._executor.release()

    def _inline(self, build: Step, args: tuple, progress: Progress) -> tuple[Any, _Kept]:
        """The same kernels, with no graph or BLAS limit."""
        flow = InlineFlow(self._executor, self.layout.tasks, self._count_read)
        value = build(flow, *args)
        progress.advance(1)
        return value, flow.kept.items()

    def _on_threads(self, build: Step, args: tuple, progress: Progress) -> tuple[Any, _Kept]:
        from slabwise.engine.graph import GraphFlow, TaskSet, run_graph

        executor, layout = self._executor, self.layout
        flow = GraphFlow(TaskSet(executor, layout.tasks))
        keys = [flow.key_of(build(flow, *args)), *flow.kept.values()]
        executor.progress, executor.share = progress, 1 / max(flow.n_reads * len(layout.tasks), 1)
        with one_blas_thread(), ThreadGroup() as group:
            try:
                value, *kept = run_graph(flow.graph, keys, group, layout.threads)
            except BaseException:
                executor.close()  # the tasks that still run stop at their next slab
                self._executor = Executor(self._source, layout.kept_bytes, layout.threads)
                raise
        for _ in range(flow.n_reads):
            self._count_read()
        return value, zip(flow.kept, kept, strict=True)


class HeldRun(Run):
    """Over slabs that the caller holds, such as a small core. It needs no session and no plan.

    Its one task is the caller's thread, and its reads are not counted. It has no ``layout``.
    """

    def __init__(self, slabs: Sequence[Any]) -> None:
        self._flow = _HeldFlow(slabs)

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        with np.errstate(all="ignore"):
            return build(self._flow, *args)


class _HeldFlow(InlineFlow):
    def __init__(self, slabs: Sequence[Any]) -> None:
        self._slabs = slabs

    def each(self, function: Step, *args: Any) -> list[Any]:
        return [function(iter(self._slabs), *args)]

    def call(self, function: Step, *args: Any) -> Any:
        return function(*args)
