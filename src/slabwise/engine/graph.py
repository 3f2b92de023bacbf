"""The flow that builds a Dask graph."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cloudpickle
from dask.task_spec import DataNode, List, Task, TaskRef

from slabwise.engine.cutting import Tasks
from slabwise.engine.flow import Flow, Step
from slabwise.engine.state import PerTask, State, changed_places, count_of, share_of, with_copies

_SMALL_BYTES = 16_000  # these ride in the graph


class GraphFlow(Flow):
    """Adds each step to ``graph``.

    ``home.here()`` gives a task its ``Site``. On a cluster (``remote``) data stays out of the
    graph: ``inputs`` are yet to be sent, and ``borrowed`` keys stand for the parts of states. There
    ``held`` may be a state that has each task's slabs.
    """

    def __init__(
        self, home: Any, tasks: Tasks, *, remote: bool = False, held: State | None = None
    ) -> None:
        self._home, self._tasks, self._remote, self._held = home, tasks, remote, held
        self.graph: dict[Any, Any] = {}
        self.inputs: dict[Any, Any] = {}
        self.borrowed: dict[Any, tuple[State, int]] = {}
        self.kept: dict[State, list[Any]] = {}  # the keys of each state's new parts
        self.places: dict[Any, int] = {}  # for a key, the task beside whose slabs it belongs
        self.n_reads = 0
        self._users: dict[Any, list[Any]] = defaultdict(list)

    def input(self, value: Any) -> Any:
        key = self._key("input")
        if self._remote and _is_large(value):
            self.inputs[key] = value
        else:
            self.graph[key] = DataNode(key, value)
        return TaskRef(key)

    def each(self, function: Step, *args: Any) -> list[Any]:
        self.n_reads += 1
        runner, slabs = (
            (_read, self._tasks) if self._held is None else (_use, self.parts(self._held))
        )
        return [
            self._add(function, runner, (task, slabs[task]), args, task, task)
            for task in range(len(self._tasks))
        ]

    def tree(self, merge: Step, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = self.tree(merge, parts[:half]), self.tree(merge, parts[half:])
        return self._add(merge, _call, (), (PerTask([left], changed=True), right))

    def call(self, function: Step, *args: Any) -> Any:
        return self._add(function, _call, (), args)

    def map(self, function: Step, *args: Any) -> list[Any]:
        count = count_of(args, len(self._tasks))
        return [
            self._add(function, _call, (), args, task, self._place(task, count))
            for task in range(count)
        ]

    def pick(self, parts: list[Any], key: Any) -> list[Any]:
        return [
            self._add(_pick, _call, (), (part, key), place=self.places.get(part.key))
            for part in parts
        ]

    def parts(self, state: State) -> list[Any]:
        handles = []
        for task, value in enumerate(state.values):
            key = self._key("state")
            if self._remote:
                self.borrowed[key] = (state, task)
            else:
                self.graph[key] = DataNode(key, value)
            self.places[key] = self._place(task, len(state.values))
            handles.append(TaskRef(key))
        return handles

    def keep(self, state: State, parts: list[Any]) -> None:
        self.kept[state] = [part.key for part in parts]

    def key_of(self, result: Any) -> Any:
        """The key of what a ``build`` returned: a handle, a list of them, or None."""
        return (result if isinstance(result, TaskRef) else self.call(_result, result)).key

    def _place(self, part: int, count: int) -> int:
        return part * len(self._tasks) // count

    def _key(self, name: str) -> tuple[str, int]:
        number = len(self.graph) + len(self.inputs) + len(self.borrowed)
        return name.strip("_"), number

    def _add(
        self,
        function: Step,
        runner: Step,
        slabs: tuple,
        args: Sequence[Any],
        task: int = 0,
        place: int | None = None,
    ) -> TaskRef:
        key = self._key(getattr(function, "func", function).__name__)
        own = [List(*arg) if isinstance(arg, list) and arg else arg for arg in share_of(args, task)]
        changed = changed_places(args)
        # A cluster may run a task twice, so it changes copies. Threads wait for earlier users.
        guard: Any = changed
        if not self._remote:
            parts = [own[n].key for n in changed if isinstance(own[n], TaskRef)]
            users = [TaskRef(user) for part in parts for user in self._users[part]]
            guard = Task(None, _no_copies, *users) if users else ()
        self.graph[key] = Task(key, runner, self._home, function, guard, *slabs, *own)
        for needed in self.graph[key].dependencies:
            self._users[needed].append(key)
        if place is not None:
            self.places[key] = place
        return TaskRef(key)


def _is_large(value: Any) -> bool:
    """Whether it pays to send ``value`` ahead. Dask's ``sizeof`` does not look inside objects."""
    buffers: list[pickle.PickleBuffer] = []
    frame = cloudpickle.dumps(value, 5, buffers.append)
    return len(frame) + sum(memoryview(buffer).nbytes for buffer in buffers) > _SMALL_BYTES


def step_name(key: tuple[str, int]) -> str:
    return key[0]


def _read(home: Any, function: Step, copied: tuple, task: int, spans: list, *args: Any) -> Any:
    site = home.here()
    return site.fold(function, site.slabs(task, spans), *with_copies(args, copied))


def _use(home: Any, function: Step, copied: tuple, _task: int, slabs: list, *args: Any) -> Any:
    site = home.here()
    return site.fold(function, site.watched(slabs, len(slabs)), *with_copies(args, copied))


def _call(home: Any, function: Step, copied: tuple, *args: Any) -> Any:
    return home.here().call(function, *with_copies(args, copied))


def _no_copies(*_finished: Any) -> tuple:
    return ()


def _pick(part: Any, key: Any) -> Any:
    return part[key]


def _result(value: Any) -> Any:
    return value
