"""A run on a cluster: where its tasks run, and what is sent to them."""

import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from slabwise.engine import worker
from slabwise.engine.cluster import LOST, POLL_SECONDS, Cluster
from slabwise.engine.flow import Step
from slabwise.engine.graph import GraphFlow
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.state import State
from slabwise.errors import InputError
from slabwise.store.sources import Source


class _Work(NamedTuple):
    """A graph with all that it takes to run it. The fields are those of ``GraphFlow``."""

    graph: dict[Any, Any]
    inputs: dict[Any, Any]
    result: Any
    places: dict[Any, int]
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
        self.layout, self._tasks, self._count_read = layout, layout.tasks, count_read
        self._slabs = State(layout.tasks) if source.in_memory or source.private else None
        recipe = pickle.dumps(None if self._slabs else source)
        self._ticket = worker.Ticket(uuid.uuid4().hex, recipe, layout.kept_bytes, layout.threads)
        # If the scheduler is in this process, the workers can be reached without a hop through it.
        scheduler = getattr(self._client.cluster, "scheduler", None)
        self._direct = isinstance(scheduler, distributed.Scheduler) or None
        self._workers: list[str] = []
        self._homes: list[str] = []
        self._held: list[Any] = [None] * len(self._tasks)

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        flow = GraphFlow(self._ticket, self._tasks, remote=True, held=self._slabs)
        result = flow.key_of(build(flow, *args))
        work = _Work(flow.graph, flow.inputs, result, flow.places, flow.borrowed, flow.kept)
        progress = progress or Progress()
        value = self._cluster.retrying(lambda: self._attempt(work, progress))
        for _ in range(flow.n_reads):
            self._count_read()
        if work.kept:
            self._record(work)
        progress.advance(1)
        return value

    def release(self) -> None:
        """A worker lets go of kept slabs by itself when another job begins."""
        self._held = [None] * len(self._tasks)

    def close(self) -> None:
        self._held.clear()
        with suppress(*LOST, RuntimeError, distributed.client.ClosedClientError):
            self._client.run(worker.close_site, self._ticket.job, on_error="ignore")

    def _record(self, work: _Work) -> None:
        # Pickled, since the method may go on to change the arrays in it.
        frozen = distributed.protocol.pickle.dumps({"graph": work.graph, "inputs": work.inputs})
        rest = work._replace(graph={}, inputs={})
        for state in work.kept:
            state.latest = None
        self._cluster.ledger.record(
            lambda: self._attempt(rest._replace(**pickle.loads(frozen)), Progress()), len(frozen)
        )

    def _attempt(self, work: _Work, progress: Progress) -> Any:
        self._place()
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
                self._wait(future, progress)
            value = self._client.gather(futures[0], direct=self._direct)
        except BaseException:
            with suppress(Exception):
                self._client.cancel(list(futures))
            raise
        by_key = dict(zip(wanted, futures, strict=True))
        for state, parts in work.kept.items():
            state.futures = [by_key[key] for key in parts]
        return value

    def _wait(self, future: Any, progress: Progress) -> None:
        while future.status != "finished":
            with suppress(TimeoutError):
                future.exception(timeout=POLL_SECONDS)  # distributed.wait needs a default Client
            if future.status in ("error", "cancelled"):
                future.result()
            if future.status != "finished":
                progress.advance(0)
                if not set(self._workers) & set(self._client.nthreads()):
                    raise ConnectionError("every worker left")  # pinned tasks would wait for ever

    def _place(self) -> None:
        """Give each task a live worker. Neighbours share one, so that they merge there."""
        workers = self._cluster.workers()
        if workers != self._workers:
            joined = sorted(set(workers) - set(self._workers))
            if self._workers and joined:
                self._cluster.check_versions(joined)
            if joined and not self._slabs:
                self._check_visible(joined)
            self._homes = _reassigned(self._homes, len(self._tasks), workers)
            self._workers = workers

    def _part(self, state: Any, task: int) -> Any:
        """The future of a task's slabs or of its part of a state, which is sent if need be."""
        if state is self._slabs:
            if self._held[task] is None or self._held[task].status != "finished":
                slabs = list(self._source.read(self._tasks[task]))
                self._held[task] = self._send([slabs], [self._homes[task]])[0]
            return self._held[task]
        if not state.futures:
            state.futures = [
                self._send([value], [self._homes[part * len(self._homes) // len(state.values)]])[0]
                for part, value in enumerate(state.values)
            ]
        return state.futures[task]

    def _pinned(self, work: _Work, keys: dict[Any, Any]) -> HighLevelGraph:
        """The graph under new keys, with loose pins: strict ones hang when their worker dies."""
        graph = {keys[key]: task.substitute(keys, keys[key]) for key, task in work.graph.items()}
        pins = {keys[key]: [self._homes[task]] for key, task in work.places.items()}
        annotations = {"workers": worker.Pins(pins), "allow_other_workers": True}
        layer = MaterializedLayer(graph, annotations=annotations)
        return HighLevelGraph({self._ticket.job: layer}, {self._ticket.job: set()})

    def _check_visible(self, workers: list[str]) -> None:
        found = self._client.run(
            worker.unreachable, self._ticket, workers=workers, on_error="return"
        )
        for address, fault in found.items():
            if isinstance(fault, LOST):
                raise fault
            if fault is not None:
                cause = f"see {fault}" if isinstance(fault, str) else f"read the data ({fault})"
                raise InputError(
                    f"The worker {address} cannot {cause}. Workers read the data themselves: put "
                    "it on a shared file system or an object store. For a temporary store, "
                    "name a shared folder with Engine(scratch=...) or --scratch."
                )

    def _send(self, values: Any, workers: list[str]) -> Any:
        return self._client.scatter(values, workers, direct=self._direct, hash=False, timeout=5)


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
