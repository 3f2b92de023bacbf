"""What a method sees of the engine: it says which passes and small steps follow which.

A method writes ``build(flow, ...)``. The flow either does each step at once or adds it to a graph,
so what its methods return are handles, good only as arguments of later steps, alone or in lists.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from slabwise.engine.cutting import Tasks
from slabwise.engine.executor import Executor
from slabwise.engine.passes import Pass
from slabwise.engine.state import State, count_of, share_of

T = TypeVar("T")
Step = Callable[..., Any]


class Handle(Generic[T]):
    """The type of a value of a flow. In a graph it is a key; inline it is the value itself."""


class Flow(ABC):
    @abstractmethod
    def input(self, value: T) -> Handle[T]:
        """Bring in a large value, such as a factor. A worker is sent it once."""

    @abstractmethod
    def each(self, function: Callable[..., T], *args: Any) -> list[Handle[T]]:
        """One read: for every task, ``function(slabs, *args)`` on an iterator of its slabs.

        Of a ``PerTask`` among ``args``, a task gets its part.
        """

    @abstractmethod
    def tree(self, merge: Callable[[T, T], T], parts: list[Handle[T]]) -> Handle[T]:
        """A tree of ``merge(left, right)``, which may change and return ``left``."""

    def reduce(self, a_pass: Pass[T], *args: Any) -> Handle[T]:
        """One read: the pass's folds, and the tree of its merges."""
        return self.tree(a_pass.merge, self.each(a_pass.fold, *args))

    @abstractmethod
    def call(self, function: Callable[..., T], *args: Any) -> Handle[T]:
        """One task. It must not change its arguments."""

    def work(
        self, function: Callable[..., T], items: Sequence[Any], merge: Step, *args: Any
    ) -> Handle[T]:
        """One task, on any worker: ``function(item, *args)``, merged. It counts as a fold."""
        return self.call(merged, items, function, merge, args)

    @abstractmethod
    def map(self, function: Callable[..., T], *args: Any) -> list[Handle[T]]:
        """``function(*args)`` for each part of the ``PerTask`` arguments, where it lies."""

    @abstractmethod
    def pick(self, parts: list[Any], key: Any) -> list[Any]:
        """Item ``key`` of each part, taken where the part lies."""

    def exchange(self, outboxes: list[Any], senders: Sequence[Iterable[int]]) -> list[list[Any]]:
        """For each receiver r, ``[outboxes[s][r] for s in senders[r]]``. Only the pieces move."""
        return [
            self.pick([outboxes[sender] for sender in its_senders], receiver)
            for receiver, its_senders in enumerate(senders)
        ]

    @abstractmethod
    def parts(self, state: State) -> list[Any]:
        """The values that earlier graphs left in ``state``."""

    @abstractmethod
    def keep(self, state: State, parts: list[Any]) -> None:
        """Leave ``parts`` in ``state``, for the graphs after this one."""


def merged(items: Iterable[Any], function: Step, merge: Step, args: tuple) -> Any:
    return functools.reduce(merge, (function(item, *args) for item in items))


class InlineFlow(Flow):
    """Does each step at once, on the caller's thread."""

    def __init__(self, executor: Executor, tasks: Tasks, count_read: Callable[[], None]) -> None:
        self._executor, self._tasks, self._count_read = executor, tasks, count_read
        self.kept: dict[State, list[Any]] = {}

    def input(self, value: Any) -> Any:
        return value

    def each(self, function: Step, *args: Any) -> list[Any]:
        self._count_read()
        return [
            self.call(function, self._executor.slabs(task, spans), *share_of(args, task))
            for task, spans in enumerate(self._tasks)
        ]

    def tree(self, merge: Step, parts: list[Any]) -> Any:
        return functools.reduce(merge, parts)

    def call(self, function: Step, *args: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*args)

    def map(self, function: Step, *args: Any) -> list[Any]:
        count = count_of(args, len(self._tasks))
        return [self.call(function, *share_of(args, task)) for task in range(count)]

    def pick(self, parts: list[Any], key: Any) -> list[Any]:
        return [part[key] for part in parts]

    def parts(self, state: State) -> list[Any]:
        return list(state.values)

    def keep(self, state: State, parts: list[Any]) -> None:
        self.kept[state] = list(parts)
