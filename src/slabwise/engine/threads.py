"""Threads for work on arrays in memory that is over in milliseconds, so needs no graph."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from slabwise.machine import core_count

T = TypeVar("T")
U = TypeVar("U")
BLOCK_ROWS = 4096  # of a factor: a block, its solution and their products stay in the cache
hosting = threading.local()
_START_CELLS = 1 << 18  # a core reads about this many in the time that it takes to wake a thread


class _BlasLimit:
    """One BLAS thread while any task runs. The setting is process-wide, so it is counted."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._limiter: Any = None

    @contextmanager
    def held(self, controller: Any) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limiter = controller.limit(limits=1, user_api="blas")
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limiter.restore_original_limits()


one_blas_thread = _BlasLimit()


@functools.cache
def _numpy_blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Threads that outlive a call, as starting them costs a tenth of it. A fork gets its own."""
    return ThreadPoolExecutor(2 * core_count(), "slabwise-arrays")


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
            with np.errstate(all="ignore"):
                for number, item in waiting:
                    results[number] = function(item)
        finally:
            deque(waiting, 0)  # after an error or Ctrl-C, the others find nothing left to do

    with one_blas_thread.held(_numpy_blas()):
        helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
        try:
            work()
        finally:
            helpers = [helper for helper in helpers if not helper.cancel()]
            wait(helpers)
        for helper in helpers:
            helper.result()
    return results


def row_blocks(n_rows: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, n_rows, BLOCK_ROWS)]


def by_row_blocks(function: Callable[[slice], T], n_rows: int) -> list[T]:
    """``function`` of each block of rows, in order.

    Inside a merge or a solve this uses the threads that the pass has left idle. As tasks of their
    own, the blocks would have to copy a long factor apart and together again.
    """
    blocks, site = row_blocks(n_rows), getattr(hosting, "site", None)
    return (
        list(map(function, blocks))
        if site is None or len(blocks) < 2
        else site.spread(function, blocks)
    )
