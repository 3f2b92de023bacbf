"""The threads, the ways to use them, and the limit on BLAS's own threads."""

import functools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from slabwise.errors import SlabwiseError
from slabwise.machine import core_count

T = TypeVar("T")
U = TypeVar("U")
BLOCK_ROWS = 4096  # of a factor: a block, its solution and their products stay in the cache
_START_CELLS = 1 << 18  # a core reads about this many in the time that it takes to wake a thread
_IDLE_SECONDS = 1.0


class _Pool:
    """Starts a thread whenever none is idle, so work that waits for other work cannot deadlock.

    Each caller bounds what it has running. The latest thread to fall idle is used first, and the
    others soon end, which ``ThreadPoolExecutor``'s never do.
    """

    def __init__(self) -> None:
        self.idle: list[SimpleQueue] = []

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        try:
            inbox = self.idle.pop()
        except IndexError:
            inbox = self._new_thread()
        future: Future[T] = Future()
        inbox.put((future, function, args))
        return future

    def _new_thread(self) -> SimpleQueue:
        inbox: SimpleQueue = SimpleQueue()
        try:
            threading.Thread(None, self._serve, "slabwise", [inbox], daemon=True).start()
        except RuntimeError as error:
            raise SlabwiseError(
                "Cannot start a thread, as the process is at its limit of threads or of memory. "
                "Use fewer, with Engine(threads=...) or --threads."
            ) from error
        return inbox

    def _serve(self, inbox: SimpleQueue) -> None:
        while True:
            try:
                self._do(inbox, *inbox.get(timeout=_IDLE_SECONDS))
            except Empty:
                with suppress(ValueError):  # it was taken just now, so work is on its way
                    return self.idle.remove(inbox)

    def _do(self, inbox: SimpleQueue, future: Future, function: Callable, args: tuple) -> None:
        if not future.set_running_or_notify_cancel():
            return self.idle.append(inbox)
        try:
            finish, outcome = future.set_result, function(*args)
        except BaseException as error:
            finish, outcome = future.set_exception, error  # type: ignore[assignment]
        self.idle.append(inbox)  # first, so that whoever waits for this result finds it idle
        finish(outcome)


# Each thread has a heap that keeps its largest size, so those that read ahead never fold.
_pool, _readers = _Pool(), _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.idle.clear)
    os.register_at_fork(after_in_child=_readers.idle.clear)


class ThreadGroup:
    """Work on the pool that does not outlive a ``with`` block: leaving it waits for what runs."""

    def __init__(self, pool: _Pool = _pool) -> None:
        self._pool = pool
        self._unfinished: set[Future] = set()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future = self._pool.submit(function, *args)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def __enter__(self) -> "ThreadGroup":
        return self

    def __exit__(self, *_: object) -> None:
        if running := [future for future in self._unfinished.copy() if not future.cancel()]:
            wait(running)


def ordered_map(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """``map`` on threads. At most ``threads + 1`` items or results are alive at a time."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadGroup() as group:
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(group.submit(function, item))
            del item
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """``items``, each made on another thread while the one before is in use."""
    item = next(items, None)
    with ThreadGroup(_readers) as group:
        while item is not None:
            coming = group.submit(next, items, None)
            yield item
            del item
            item = coming.result()


def threads_for(cells: int, threads: int) -> int:
    """How many to use for work like a read of ``cells``, on at most ``threads`` cores.

    BLAS's idle threads spin for a tenth of a second after each call, and the system gives them an
    even share of the cores. Where all cores may be used, more threads win most of that back.
    """
    most = 2 * threads if threads >= core_count() > 1 else threads
    return max(min(most, math.isqrt(cells // _START_CELLS)), 1)


def spread(function: Callable[[T], U], items: Sequence[T], threads: int) -> list[U]:
    """``map`` on ``threads`` threads, the caller's among them, with one BLAS thread each."""
    if len(items) == 1 and threads == 1:
        return [function(items[0])]
    results: list[Any] = [None] * len(items)
    waiting = enumerate(items)

    def work() -> None:
        try:
            with task_setting(1):
                for number, item in waiting:
                    results[number] = function(item)
        finally:
            deque(waiting, 0)  # after an error or Ctrl-C, the others find nothing left to do

    with one_blas_thread(), ThreadGroup() as group:
        helpers = [group.submit(work) for _ in range(min(threads, len(items)) - 1)]
        work()
    for helper in helpers:
        if not helper.cancelled():
            helper.result()
    return results


def row_blocks(n_rows: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, n_rows, BLOCK_ROWS)]


def by_row_blocks(function: Callable[[slice], T], n_rows: int) -> list[T]:
    """``function`` of each block of rows, in order.

    Inside a merge or a solve this uses the threads that the pass has left idle. As tasks of their
    own, the blocks would have to copy a long factor apart and together again.
    """
    return on_task_threads(function, row_blocks(n_rows))


def on_task_threads(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """``map``, on the threads that the running task may use."""
    if _task.threads == 1 or len(items) < 2:
        return list(map(function, items))
    return spread(function, items, _task.threads)


class _TaskThreads(threading.local):
    threads = 1


_task = _TaskThreads()


@contextmanager
def task_setting(threads: int) -> Iterator[None]:
    """One BLAS thread, no NumPy warnings, and ``threads`` for ``by_row_blocks``."""
    before, _task.threads = _task.threads, threads
    try:
        with one_blas_thread(), np.errstate(all="ignore"):
            yield
    finally:
        _task.threads = before


class _BlasLimit:
    """Limits the BLAS libraries to one thread, and leaves them as they were.

    Most have one setting for the process, which the last thread to leave restores. MKL and builds
    on OpenMP have one for each thread.
    """

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._shared: list[Callable[[], None]] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        own: list[Callable[[], None]] = []
        with self._lock:
            for library, setter, per_thread in _blas_libraries(len(sys.modules)):
                if (before := library.num_threads) not in (1, None):
                    (own if per_thread else self._shared).append(functools.partial(setter, before))
                    setter(1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                while self._shared and not self._holders:
                    self._shared.pop()()
                for restore in own:
                    restore()


one_blas_thread = _BlasLimit()


@functools.lru_cache(1)
def _blas_libraries(_n_modules: int) -> list[tuple[Any, Callable[[int], None], bool]]:
    """Each with its setter, and whether that acts on one thread. An import may load another."""
    from threadpoolctl import ThreadpoolController

    return [
        (
            library,
            # From threadpoolctl 3.8, OpenBLAS's public setter obeys only the first thread to call.
            getattr(library, "_real_set_num_threads", library.set_num_threads),
            library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp",
        )
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
    ]
