"""The flow that builds a Dask graph, and running that on threads."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
from dask.callbacks import local_callbacks
from dask.local import get_async, synchronous_executor
from dask.task_spec import DataNode, List, Task, TaskRef

from slabwise.engine.cutting import Tasks
from slabwise.engine.flow import Flow, Step, merged
from slabwise.engine.passes import Pass
from slabwise.engine.state import PerTask, State, changed_places, count_of, share_of, with_copies
from slabwise.engine.threads import ThreadGroup

_SMALL_BYTES = 16_000  # these ride in the graph


class Place(NamedTuple):
    """Beside the slabs of this task, of so many."""

    task: int
    n_tasks: int


class TaskSet(NamedTuple):
    """The tasks of a read. ``spec.here()`` gives one its ``Executor``, wherever it runs.

    If workers cannot read the source, ``sent`` is the state that holds each task's slabs.
    """

    spec: Any
    tasks: Tasks
    sent: State | None = None

    def place_of(self, part: int, n_parts: int) -> Place:
        return Place(part * len(self.tasks) // n_parts, len(self.tasks))


class GraphFlow(Flow):
    """Adds each step to ``graph``.

    A plain reduction cannot tell tasks apart, so it may have other ones, ``for_reduce``. On a
    cluster (``remote``) data stays out of the graph: ``inputs`` are yet to be sent, and
    ``borrowed`` keys stand for the parts of states.
    """

    def __init__(
        self, planned: TaskSet, for_reduce: TaskSet | None = None, *, remote: bool = False
    ) -> None:
        self._planned, self._for_reduce, self._remote = planned, for_reduce or planned, remote
        self.graph: dict[Any, Any] = {}
        self.inputs: dict[Any, Any] = {}
        self.borrowed: dict[Any, tuple[State, int]] = {}
        self.kept: dict[State, list[Any]] = {}  # the keys of each state's new parts
        self.places: dict[Any, Place] = {}
        self.n_reads, self.read_as_planned = 0, False
        self._users: dict[Any, list[Any]] = defaultdict(list)

    def input(self, value: Any) -> Any:
        key = self._key("input")
        if self._remote and _is_large(value):
            self.inputs[key] = value
        else:
            self.graph[key] = DataNode(key, value)
        return TaskRef(key)

    def each(self, function: Step, *args: Any) -> list[Any]:
        self.read_as_planned = True
        return self._fold(self._planned, function, args)

    def reduce(self, a_pass: Pass, *args: Any) -> Any:
        if any(isinstance(arg, PerTask) for arg in args):
            return super().reduce(a_pass, *args)
        return self.tree(a_pass.merge, self._fold(self._for_reduce, a_pass.fold, args))

    def tree(self, merge: Step, parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = self.tree(merge, parts[:half]), self.tree(merge, parts[half:])
        return self._add(merge, (PerTask([left], changed=True), right))

    def call(self, function: Step, *args: Any) -> Any:
        return self._add(function, args)

    def work(self, function: Step, items: Sequence[Any], merge: Step, *args: Any) -> Any:
        return self._add(function, args, runner=(_work, self._for_reduce.spec, items, merge))

    def map(self, function: Step, *args: Any) -> list[Any]:
        count = count_of(args, len(self._planned.tasks))
        return [
            self._add(function, args, task, self._planned.place_of(task, count))
            for task in range(count)
        ]

    def pick(self, parts: list[Any], key: Any) -> list[Any]:
        return [self._add(_pick, (part, key), place=self.places.get(part.key)) for part in parts]

    def parts(self, state: State) -> list[Any]:
        return self._parts(self._planned, state)

    def keep(self, state: State, parts: list[Any]) -> None:
        self.kept[state] = [part.key for part in parts]

    def key_of(self, result: Any) -> Any:
        """The key of what a ``build`` returned: a handle, a list of them, or None."""
        return (result if isinstance(result, TaskRef) else self.call(_result, result)).key

    def _fold(self, task_set: TaskSet, function: Step, args: Sequence[Any]) -> list[Any]:
        self.n_reads += 1
        spec, tasks, sent = task_set
        runner, slabs = (_read, tasks) if sent is None else (_use, self._parts(task_set, sent))
        return [
            self._add(function, args, task, Place(task, len(tasks)), (runner, spec, task, own))
            for task, own in enumerate(slabs)
        ]

    def _parts(self, task_set: TaskSet, state: State) -> list[Any]:
        handles = []
        for part, value in enumerate(state.values):
            key = self._key("state")
            if self._remote:
                self.borrowed[key] = (state, part)
            else:
                self.graph[key] = DataNode(key, value)
            self.places[key] = task_set.place_of(part, len(state.values))
            handles.append(TaskRef(key))
        return handles

    def _key(self, name: str) -> tuple[str, int]:
        number = len(self.graph) + len(self.inputs) + len(self.borrowed)
        return name.strip("_"), number

    def _add(
        self,
        function: Step,
        args: Sequence[Any],
        task: int = 0,
        place: Place | None = None,
        runner: tuple = (),
    ) -> TaskRef:
        """``runner`` is what calls ``function``, and its first arguments."""
        key = self._key(getattr(function, "func", function).__name__)
        own = [List(*arg) if isinstance(arg, list) and arg else arg for arg in share_of(args, task)]
        changed = changed_places(args)
        # A cluster may run a task twice, so it changes copies. Threads wait for earlier users.
        guard: Any = changed
        if not self._remote:
            parts = [own[n].key for n in changed if isinstance(own[n], TaskRef)]
            users = [TaskRef(user) for part in parts for user in self._users[part]]
            guard = Task(None, _no_copies, *users) if users else ()
        runner = runner or (_call, self._for_reduce.spec)
        self.graph[key] = Task(key, *runner, function, guard, *own)
        for needed in self.graph[key].dependencies:
            self._users[needed].append(key)
        if place is not None:
            self.places[key] = place
        return TaskRef(key)


def run_graph(graph: dict[Any, Any], keys: list[Any], group: ThreadGroup, threads: int) -> Any:
    """The values of ``keys``. A task that nothing can run beside stays on the caller's thread.

    Most of a sweep's tasks are such, and to wake a thread and be woken takes longer than they do.
    """
    running: set[Any] = set()

    def watch(_graph: Any, state: dict[str, Any]) -> None:
        nonlocal running
        running = state["running"]

    def submit(*task: Any) -> Any:
        return (synchronous_executor if len(running) == 1 else group).submit(*task)

    with local_callbacks() as users:
        callbacks = [*users, (None, watch, None, None, None)]
        return get_async(submit, threads, graph, keys, callbacks=callbacks, chunksize=1)


def _is_large(value: Any) -> bool:
    """Whether it pays to send ``value`` ahead. Dask's ``sizeof`` does not look inside objects."""
    buffers: list[pickle.PickleBuffer] = []
    frame = cloudpickle.dumps(value, 5, buffers.append)
    return len(frame) + sum(memoryview(buffer).nbytes for buffer in buffers) > _SMALL_BYTES


def step_name(key: tuple[str, int]) -> str:
    return key[0]


def _read(spec: Any, task: int, spans: Any, function: Step, copied: tuple, *args: Any) -> Any:
    return spec.here().read(function, task, spans, *with_copies(args, copied))


def _use(spec: Any, _task: int, slabs: list, function: Step, copied: tuple, *args: Any) -> Any:
    executor = spec.here()
    return executor.fold(function, executor.watched(slabs, len(slabs)), *with_copies(args, copied))


def _call(spec: Any, function: Step, copied: tuple, *args: Any) -> Any:
    return spec.here().call(function, *with_copies(args, copied))


def _work(spec: Any, items: Any, merge: Step, function: Step, _copied: tuple, *args: Any) -> Any:
    executor = spec.here()
    return executor.fold(merged, executor.watched(items, len(items)), function, merge, args)


def _no_copies(*_finished: Any) -> tuple:
    return ()


def _pick(part: Any, key: Any) -> Any:
    return part[key]


def _result(value: Any) -> Any:
    return value
