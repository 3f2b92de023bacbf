"""What a method sees of the engine: it says which passes and small steps follow which.

A method writes ``build(flow, ...)``. The flow either does each step at once or adds it to a graph,
so what its methods return are handles, good only as arguments of later steps, alone or in lists.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from slabwise.engine.cutting import Tasks
from slabwise.engine.site import Reader

Step = Callable[..., Any]


class Flow(Protocol):
    def input(self, value: Any) -> Any:
        """Bring in a large value, such as a factor. A worker is sent it once."""

    def each(self, function: Step, *args: Any) -> list[Any]:
        """One read: for every task, ``function(slabs, *args)`` on an iterator of its slabs."""

    def fold(self, function: Step, merge: Step, *args: Any) -> Any:
        """``each``, then a tree of ``merge(left, right)``, which may change and return ``left``."""

    def call(self, function: Step, *args: Any) -> Any:
        """One task. It must not change its arguments."""


class InlineFlow:
    """Does each step at once, on the caller's thread."""

    def __init__(self, reader: Reader, tasks: Tasks, count_read: Callable[[], None]) -> None:
        self._reader, self._tasks, self._count_read = reader, tasks, count_read

    def input(self, value: Any) -> Any:
        return value

    def each(self, function: Step, *args: Any) -> list[Any]:
        self._count_read()
        slabs = (self._reader.slabs(task, spans) for task, spans in enumerate(self._tasks))
        return [self.call(function, run, *args) for run in slabs]

    def fold(self, function: Step, merge: Step, *args: Any) -> Any:
        return functools.reduce(merge, self.each(function, *args))

    def call(self, function: Step, *args: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*args)
