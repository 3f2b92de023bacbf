"""The flow that builds a Dask graph."""

import copy
import uuid
from collections.abc import Sequence
from typing import Any

from dask.task_spec import DataNode, List, Task, TaskRef

from slabwise.engine.cutting import Tasks
from slabwise.engine.flow import Step


class GraphFlow:
    """Adds each step to ``graph``.

    ``home.here()`` gives a task its ``Site``. On a cluster (``remote``), inputs stay out of the
    graph, in ``inputs``, and ``held`` may have for each task the slabs that are there already.
    """

    def __init__(
        self, home: Any, tasks: Tasks, *, remote: bool = False, held: Sequence[Any] | None = None
    ) -> None:
        self._home, self._tasks, self._remote, self._held = home, tasks, remote, held
        self.inputs: dict[Any, Any] = {}
        self._token = uuid.uuid4().hex  # a Client gives the old result for a key that it has seen
        self.graph: dict[Any, Any] = {}
        self.readers: dict[Any, int] = {}  # the key of each task that reads, and whose slabs
        self.n_reads = 0

    def input(self, value: Any) -> Any:
        key = self._key("input")
        if self._remote:
            self.inputs[key] = value
        else:
            self.graph[key] = DataNode(key, value)
        return TaskRef(key)

    def each(self, function: Step, *args: Any) -> list[Any]:
        self.n_reads += 1
        results = []
        for task, spans in enumerate(self._tasks):
            if self._held is None:
                result = self._add(function.__name__, _read, function, task, spans, *_nested(args))
            else:
                result = self._add(
                    function.__name__, _use, function, self._held[task], *_nested(args)
                )
            self.readers[result.key] = task
            results.append(result)
        return results

    def fold(self, function: Step, merge: Step, *args: Any) -> Any:
        return self._tree(merge, self.each(function, *args))

    def call(self, function: Step, *args: Any) -> Any:
        return self._add(function.__name__, _call, function, *_nested(args))

    def _tree(self, merge: Step, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = self._tree(merge, parts[:half]), self._tree(merge, parts[half:])
        # A cluster may run a task twice, so there a merge works on a copy.
        return self._add(merge.__name__, _on_copy if self._remote else _call, merge, left, right)

    def _key(self, name: str) -> tuple[str, int]:
        return f"{name.strip('_')}-{self._token}", len(self.graph) + len(self.inputs)

    def _add(self, name: str, runner: Step, *args: Any) -> TaskRef:
        key = self._key(name)
        self.graph[key] = Task(key, runner, self._home, *args)
        return TaskRef(key)


def step_name(key: tuple[str, int]) -> str:
    return key[0].rpartition("-")[0]


def _nested(args: Sequence[Any]) -> list[Any]:
    return [List(*arg) if isinstance(arg, list) and arg else arg for arg in args]


def _read(home: Any, function: Step, task: int, spans: Sequence[Any], *args: Any) -> Any:
    site = home.here()
    return site.fold(function, site.slabs(task, spans), *args)


def _use(home: Any, function: Step, slabs: Sequence[Any], *args: Any) -> Any:
    site = home.here()
    return site.fold(function, site.watched(slabs, len(slabs)), *args)


def _call(home: Any, function: Step, *args: Any) -> Any:
    return home.here().call(function, *args)


def _on_copy(home: Any, merge: Step, left: Any, right: Any) -> Any:
    return home.here().call(merge, copy.deepcopy(left), right)
