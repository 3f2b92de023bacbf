"""A run's presence in one process: it reads the slabs, keeps them, and executes the tasks."""

import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any, TypeVar

from slabwise.engine.cutting import Spans
from slabwise.engine.passes import Prepared
from slabwise.engine.progress import Progress
from slabwise.engine.threads import read_ahead, task_setting
from slabwise.store.sources import Source

T = TypeVar("T")


class Executor:
    """At most ``threads`` tasks fold slabs at a time, and ``kept_bytes`` stay for the next pass.

    ``progress`` advances by ``share`` in the course of each task's slabs.
    """

    def __init__(self, source: Source, kept_bytes: int, threads: int) -> None:
        self._source, self._kept_bytes, self._room = source, kept_bytes, kept_bytes
        self._kept: dict[Hashable, list[Any]] = {}
        self._prepared: dict[Hashable, Any] = {}
        self._lock = threading.Lock()
        self._threads, self._gate = threads, threading.Semaphore(threads)
        self._closed = False
        self.progress, self.share = Progress(), 0.0

    def here(self) -> "Executor":
        """On threads, tasks are handed the executor itself in place of a ``RunSpec``."""
        return self

    def fold(self, function: Callable[..., T], slabs: Any, *args: Any) -> T:
        with self._gate, task_setting(1), closing(slabs):
            return function(slabs, *args)

    def read(self, function: Callable[..., T], task: Hashable, spans: Spans, *args: Any) -> T:
        """A task's fold over its own slabs."""
        if not isinstance(function, Prepared):
            return self.fold(function, self.slabs(task, spans), *args)
        if (copy := self._prepared.get(task)) is None:
            copy = self._prepared[task] = self.fold(function.prepare, self.slabs(task, spans))
        else:
            self.progress.advance(self.share)
        with self._gate, task_setting(1):
            return function.fold(copy, *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        with task_setting(self._threads):
            return function(*args)

    def slabs(self, task: Hashable, spans: Spans) -> Iterator[Any]:
        with closing(self._fetch(task, spans)) as slabs:
            yield from self.watched(slabs, len(spans))

    def watched(self, slabs: Iterable[Any], count: int) -> Iterator[Any]:
        for slab in slabs:
            if self._closed:
                raise CancelledError
            yield slab
            del slab
            self.progress.advance(self.share / count)

    def release(self) -> None:
        """Let go of the slabs that are kept."""
        self._room = self._kept_bytes
        self._kept.clear()
        self._prepared.clear()

    def close(self) -> None:
        """After an error or Ctrl-C, the tasks that still run stop at their next slab."""
        self._closed = True
        self.release()

    def _fetch(self, task: Hashable, spans: Spans) -> Generator[Any, None, None]:
        if (kept := self._kept.get(task)) is not None:
            yield from kept
            return
        slabs = self._source.read(spans)
        if self._source.in_memory:
            yield from slabs
            return
        slabs = read_ahead(slabs) if len(spans) > 1 else slabs
        if not self._reserve(spans):
            yield from slabs
            return
        kept = []
        for slab in slabs:
            kept.append(slab)
            yield slab
        self._kept[task] = kept

    def _reserve(self, spans: Spans) -> bool:
        if not self._room:
            return False
        n_bytes = sum(map(self._source.span_cells, spans)) * self._source.cell_bytes
        with self._lock:
            fits = n_bytes < self._room
            self._room -= fits * n_bytes
        return fits
