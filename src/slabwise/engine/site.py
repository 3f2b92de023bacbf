"""A job's presence in one process: it reads the slabs, keeps them, and hosts the tasks."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.engine.threads import hosting, one_blas_thread
from slabwise.store.sources import Source

T = TypeVar("T")


class Reader:
    """Gives each task its slabs, and keeps them for the next pass while there is room."""

    def __init__(self, source: Source, kept_bytes: int) -> None:
        self.source, self._kept_bytes, self._room = source, kept_bytes, kept_bytes
        self._kept: dict[int, list[Any]] = {}
        self._lock = threading.Lock()
        self.cancelled = False
        self.progress, self.share = Progress(), 0.0

    def slabs(self, task: int, spans: Sequence[Any]) -> Iterator[Any]:
        with closing(self._fetch(task, spans)) as slabs:
            yield from self.watched(slabs, len(spans))

    def watched(self, slabs: Iterable[Any], count: int) -> Iterator[Any]:
        for slab in slabs:
            if self.cancelled:
                raise CancelledError
            yield slab
            del slab
            self.progress.advance(self.share / count)

    def release(self) -> None:
        self._room = self._kept_bytes
        self._kept.clear()

    def _fetch(self, task: int, spans: Sequence[Any]) -> Any:
        if task in self._kept:
            yield from self._kept.get(task) or self.source.read(spans)
        elif self.source.in_memory:
            yield from self.source.read(spans)
        elif self._reserve(spans):
            slabs = []
            for slab in self._read_ahead(spans):
                slabs.append(slab)
                yield slab
            self._kept[task] = slabs
        else:
            yield from self._read_ahead(spans)

    def _reserve(self, spans: Sequence[Any]) -> bool:
        n_bytes = sum(map(self.source.span_cells, spans)) * self.source.cell_bytes
        with self._lock:
            fits = n_bytes < self._room
            self._room -= fits * n_bytes
        return fits

    def _read_ahead(self, spans: Sequence[Any]) -> Iterator[Any]:
        """The slabs, each read on another thread while the one before is in use."""
        slabs = self.source.read(spans)
        if len(spans) < 2:
            yield from slabs
            return
        with ThreadPoolExecutor(1, "slabwise-read") as pool:
            coming = pool.submit(next, slabs, None)
            while (slab := coming.result()) is not None:
                coming = pool.submit(next, slabs, None)
                yield slab
                del slab


class Site(Reader):
    """Runs a job's tasks in this process, at most ``lanes`` passes over slabs at a time."""

    def __init__(self, source: Source, kept_bytes: int, lanes: int) -> None:
        from threadpoolctl import ThreadpoolController

        super().__init__(source, kept_bytes)
        self.blas = ThreadpoolController()
        self._lanes, self._gate = lanes, threading.Semaphore(lanes)
        self._pool = ThreadPoolExecutor(lanes, "slabwise-rows")

    def here(self) -> "Site":
        return self

    def fold(self, function: Callable[..., T], slabs: Any, *args: Any) -> T:
        with self._gate, one_blas_thread.held(self.blas), closing(slabs), np.errstate(all="ignore"):
            return function(slabs, *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        hosting.site = self
        try:
            with one_blas_thread.held(self.blas), np.errstate(all="ignore"):
                return function(*args)
        finally:
            hosting.site = None

    def spread(self, function: Callable[[slice], T], blocks: list[slice]) -> list[T]:
        bounds = [len(blocks) * lane // self._lanes for lane in range(self._lanes + 1)]
        shares = map(blocks.__getitem__, map(slice, bounds, bounds[1:]))
        results = self._pool.map(lambda share: list(map(function, share)), shares)
        return [result for share in results for result in share]

    def close(self) -> None:
        self.cancelled = True
        self.release()
        self._pool.shutdown(wait=False)
