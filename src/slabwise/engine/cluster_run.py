"""A run on a cluster: where its tasks run, what is sent to them, and what workers hold for it."""

import math
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from slabwise.engine.cluster import LOST, Cluster
from slabwise.engine.cutting import Tasks, split_tasks
from slabwise.engine.executor import Executor
from slabwise.engine.flow import Step
from slabwise.engine.graph import GraphFlow, Place, TaskSet
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.state import State
from slabwise.engine.workspace import out_of_reach
from slabwise.store.sources import Source

_lock = threading.Lock()
_executors: dict[tuple[str, str], Executor] = {}  # by run and worker, which may share a process
_ended: deque[str] = deque(maxlen=100)  # so that a late task does not bring its run back


@dataclass(frozen=True)
class RunSpec:
    """All that a worker needs to take part in a run, even one that joins halfway."""

    name: str
    source: bytes
    kept_bytes: int
    threads: int

    def here(self) -> Executor:
        key = (self.name, distributed.get_worker().address)
        with _lock:
            if self.name in _ended:
                raise CancelledError
            if key not in _executors:
                for (_, address), other in _executors.items():
                    if address == key[1]:  # its client may be dead, and the budget is ours now
                        other.release()
                _executors[key] = Executor(pickle.loads(self.source), self.kept_bytes, self.threads)
            return _executors[key]


def _end_runs(names: list[str]) -> None:
    with _lock:
        _ended.extend(names)
        for key in [key for key in _executors if key[0] in names]:
            _executors.pop(key).close()


def _unreachable(spec: RunSpec) -> str | None:
    return pickle.loads(spec.source).unreachable()


@dataclass(frozen=True)
class _Pins:
    """Dask's ``workers`` annotation: where each task that reads would like to run."""

    workers: dict[Any, list[str]]

    def __call__(self, key: Any) -> list[str] | None:
        return self.workers.get(key)


class _SentSlabs(State):
    """Each task's spans, and the future of its slabs once they have been sent."""

    def __init__(self, tasks: Tasks) -> None:
        super().__init__(tasks)
        self.futures: dict[int, Any] = {}


class _Submission(NamedTuple):
    """A graph with all that it takes to run it. The fields are those of ``GraphFlow``."""

    graph: dict[Any, Any]
    inputs: dict[Any, Any]
    result: Any
    places: dict[Any, Place]
    borrowed: dict[Any, tuple[Any, int]]
    kept: dict[Any, list[Any]]


class ClusterRun(Run):
    """Each task has a worker of its own choice, which keeps its slabs from pass to pass.

    Dask itself runs a dead worker's tasks again. What it cannot restore is data that was sent
    from here, so when that is lost, it is sent again and the graph starts over.
    """

    def __init__(
        self, cluster: Cluster, source: Source, layout: Layout, count_read: Callable[[], None]
    ) -> None:
        self._cluster, self._client, self._source = cluster, cluster.client, source
        self.layout, self._count_read = layout, count_read
        self._sends_slabs = source.in_memory or source.private
        recipe = pickle.dumps(None if self._sends_slabs else source)
        self._spec = RunSpec("", recipe, layout.kept_bytes, layout.threads)
        self._names: list[str] = []
        self._planned = self._for_reduce = self._task_set(layout.tasks)
        self._n_pieces, self._may_split = 1, True
        # If the scheduler is in this process, the workers can be reached without a hop through it.
        scheduler = getattr(self._client.cluster, "scheduler", None)
        self._direct = isinstance(scheduler, distributed.Scheduler) or None
        self._workers: list[str] = []
        self._n_upsets = 0
        self._homes: dict[int, list[str]] = {}  # for a count of tasks, the worker of each

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        if self._may_split:
            self._split_for(len(self._cluster.retrying(self._cluster.workers)))
        flow = GraphFlow(self._planned, self._for_reduce, remote=True)
        result = flow.key_of(build(flow, *args))
        if flow.read_as_planned:  # the method tells tasks apart, and workers keep only one cut
            self._for_reduce, self._may_split = self._planned, False
        work = _Submission(flow.graph, flow.inputs, result, flow.places, flow.borrowed, flow.kept)
        progress = progress or Progress()
        value = self._cluster.retrying(lambda: self._attempt(work, progress))
        for _ in range(flow.n_reads):
            self._count_read()
        if work.kept:
            self._record(work)
        progress.advance(1)
        return value

    def n_upsets(self) -> int:
        self._cluster.retrying(self._follow_workers)
        return self._n_upsets

    def n_threads(self) -> int:
        return self.layout.threads * max(len(self._workers), self.layout.workers)

    def release(self) -> None:
        """A worker lets go of the slabs that it read by itself, when another run begins."""
        for task_set in (self._planned, self._for_reduce):
            if isinstance(task_set.sent, _SentSlabs):
                task_set.sent.futures.clear()

    def close(self) -> None:
        self.release()
        with suppress(*LOST, RuntimeError, distributed.client.ClosedClientError):
            self._client.run(_end_runs, self._names, on_error="ignore")

    def _task_set(self, tasks: Tasks) -> TaskSet:
        self._names.append(uuid.uuid4().hex)
        spec = replace(self._spec, name=self._names[-1])
        return TaskSet(spec, tasks, _SentSlabs(tasks) if self._sends_slabs else None)

    def _split_for(self, n_workers: int) -> None:
        """Split the tasks if workers have joined that would have none."""
        tasks, n_threads = self.layout.tasks, n_workers * self.layout.threads
        if n_workers <= self.layout.workers or n_threads <= len(tasks) * self._n_pieces:
            return
        evenly = n_threads // math.gcd(n_threads, len(tasks))
        self._n_pieces = min(evenly, 4 * n_threads // len(tasks))
        self.release()
        self._for_reduce = self._task_set(split_tasks(self._source, tasks, self._n_pieces))

    def _record(self, work: _Submission) -> None:
        # Pickled, since the method may go on to change the arrays in it.
        frozen = distributed.protocol.pickle.dumps({"graph": work.graph, "inputs": work.inputs})
        rest = work._replace(graph={}, inputs={})
        for state in work.kept:
            state.latest = None
        self._cluster.lineage.record(
            lambda: self._attempt(rest._replace(**pickle.loads(frozen)), Progress()), len(frozen)
        )

    def _attempt(self, work: _Submission, progress: Progress) -> Any:
        self._follow_workers()
        token = uuid.uuid4().hex  # a Client gives the old result for a key that it has seen
        own = [*work.graph, *work.inputs]
        keys = {key: (f"{key[0]}-{token}", key[1]) for key in own}
        keys |= {key: self._part(*part).key for key, part in work.borrowed.items()}
        inputs = {keys[key]: value for key, value in work.inputs.items()}
        _sent = inputs and self._send(inputs, self._workers)  # kept until the graph ends
        wanted = [work.result, *(key for parts in work.kept.values() for key in parts)]
        graph = self._pinned(work, keys)
        futures = self._client.get(graph, [keys[key] for key in wanted], sync=False)
        try:
            for future in futures:
                self._cluster.wait(future, lambda: self._is_stalled(progress))
            value = self._client.gather(futures[0], direct=self._direct)
        except BaseException:
            self._n_upsets += 1
            with suppress(Exception):
                self._client.cancel(list(futures))
            raise
        by_key = dict(zip(wanted, futures, strict=True))
        for state, parts in work.kept.items():
            state.futures = [by_key[key] for key in parts]
        return value

    def _is_stalled(self, progress: Progress) -> bool:
        """Whether tasks wait for a worker that will not run them."""
        progress.advance(0)  # keeps its clock going
        running = set(self._cluster.running())
        if running >= set(self._workers):
            return False
        if not self._cluster.known().keys() & self._workers:
            return True  # pinned tasks would wait for ever
        return bool(running and self._cluster.stranded(running))

    def _follow_workers(self) -> None:
        workers = self._cluster.workers()
        if workers != self._workers:
            if not self._sends_slabs and (joined := sorted(set(workers) - set(self._workers))):
                self._check_visible(joined)
            self._homes = {n: _reassigned(homes, n, workers) for n, homes in self._homes.items()}
            self._n_upsets += not set(self._workers) <= set(workers)
            self._workers = workers

    def _home(self, place: Place) -> str:
        """A task's worker. Neighbours share one, so that they merge there."""
        if place.n_tasks not in self._homes:
            self._homes[place.n_tasks] = _reassigned([], place.n_tasks, self._workers)
        return self._homes[place.n_tasks][place.task]

    def _part(self, state: Any, part: int) -> Any:
        """The future of a task's slabs or of its part of a state, which is sent if need be."""
        count = len(state.values)
        if isinstance(state, _SentSlabs):
            if part not in state.futures or state.futures[part].status != "finished":
                slabs = list(self._source.read(state.values[part]))
                state.futures[part] = self._send([slabs], [self._home(Place(part, count))])[0]
        elif not state.futures:
            state.futures = [
                self._send([value], [self._home(self._planned.place_of(number, count))])[0]
                for number, value in enumerate(state.values)
            ]
        return state.futures[part]

    def _pinned(self, work: _Submission, keys: dict[Any, Any]) -> HighLevelGraph:
        """The graph under new keys, with loose pins: strict ones hang when their worker dies."""
        graph = {keys[key]: task.substitute(keys, keys[key]) for key, task in work.graph.items()}
        pins = {keys[key]: [self._home(place)] for key, place in work.places.items()}
        annotations = {"workers": _Pins(pins), "allow_other_workers": True}
        layer = MaterializedLayer(graph, annotations=annotations)
        return HighLevelGraph({self._names[0]: layer}, {self._names[0]: set()})

    def _check_visible(self, workers: list[str]) -> None:
        found = self._client.run(_unreachable, self._spec, workers=workers, on_error="return")
        for address, fault in found.items():
            if isinstance(fault, LOST):
                raise fault
            if fault is not None:
                cause = f"see {fault}" if isinstance(fault, str) else f"read the data ({fault})"
                raise out_of_reach(f"The worker {address} cannot {cause}")

    def _send(self, values: Any, workers: list[str]) -> Any:
        try:
            return self._client.scatter(values, workers, direct=self._direct, hash=False, timeout=5)
        except (KeyError, ValueError) as error:  # how Dask says that they have left or paused
            if set(workers) <= set(self._cluster.running()):
                raise
            raise ConnectionError("a worker left as it was being sent data") from error


def _reassigned(homes: list[str], n_tasks: int, workers: list[str]) -> list[str]:
    """A worker for each task, in even shares, with as few tasks moved as may be."""
    room = {
        address: n_tasks * (n + 1) // len(workers) - n_tasks * n // len(workers)
        for n, address in enumerate(sorted(workers, key=homes.count))
    }
    kept: list[str | None] = [None] * n_tasks
    for task, address in enumerate(homes):
        if room.get(address):
            kept[task], room[address] = address, room[address] - 1
    free = (address for address, count in room.items() for _ in range(count))
    return [address or next(free) for address in kept]
