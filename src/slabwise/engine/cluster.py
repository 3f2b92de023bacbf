"""Jobs on a ``distributed`` cluster: the checks before a run, placement, and lost workers."""

import asyncio
import concurrent.futures
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from slabwise.engine import worker
from slabwise.engine.flow import Step
from slabwise.engine.graph import GraphFlow
from slabwise.engine.planner import Capacity, Layout, default_budget
from slabwise.engine.progress import Progress
from slabwise.errors import InputError, SlabwiseError, note
from slabwise.store.sources import Source

_ATTEMPTS = 5
_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 600  # a batch queue may take a while to start the first worker
_POLL_SECONDS = 1
_LOST = (
    concurrent.futures.CancelledError,
    asyncio.CancelledError,
    distributed.KilledWorker,
    OSError,  # a closed connection, or a worker that left as it was being sent data
)


@contextmanager
def connect(client: Any) -> Iterator["Cluster"]:
    """The cluster behind a Client or an address. A connection made here is closed here."""
    if not isinstance(client, str):
        yield Cluster(client)
        return
    try:
        own = distributed.Client(client, set_as_default=False, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {client}: {error}. Start one with "
            "`dask scheduler`, or check the address."
        ) from error
    with own:
        yield Cluster(own)


class Cluster:
    def __init__(self, client: Any) -> None:
        if client.status != "running":
            raise InputError(f"The Client is {client.status}. Pass one that is connected.")
        self.client = client

    def workers(self) -> list[str]:
        """The live workers' addresses. If there are none, this waits for one."""
        deadline = time.monotonic() + _WORKER_WAIT_SECONDS
        if not (threads := self.client.nthreads()):
            note("The cluster has no workers. Waiting for one; press Ctrl-C to stop.")
        while not threads:
            if time.monotonic() > deadline:
                raise SlabwiseError(
                    f"No worker joined the cluster in {_WORKER_WAIT_SECONDS} s. "
                    "Start some with `dask worker ADDRESS`."
                )
            time.sleep(_POLL_SECONDS / 4)
            threads = self.client.nthreads()
        return sorted(threads)

    def capacity(self, memory: int | None) -> Capacity:
        """What the smallest worker can do."""
        while not (workers := self.client.scheduler_info(n_workers=-1)["workers"].values()):
            self.workers()
        self.check_versions()
        limits = [info["memory_limit"] for info in workers]
        if not all(limits):
            limits += self.client.run(worker.own_memory_limit).values()
        limit = min(filter(None, limits))
        # A stated budget may exceed the default share, but not what would make Dask pause a worker.
        budget = min(memory, int(1.2 * default_budget(limit))) if memory else default_budget(limit)
        return Capacity(budget, min(info["nthreads"] for info in workers), len(workers))

    def check_versions(self, workers: list[str] | None = None) -> None:
        def version() -> str:  # a closure travels by value, so it runs where Slabwise is absent
            try:
                return "Slabwise " + __import__("slabwise").__version__
            except ImportError:
                return "no Slabwise"

        found = self.client.run(version, workers=workers, on_error="ignore")
        places = {f"The worker {address}": theirs for address, theirs in found.items()}
        places["The scheduler"] = self.client.run_on_scheduler(version)
        for place, theirs in places.items():
            if theirs != version():
                raise InputError(
                    f"{place} has {theirs}, and this process has {version()}. "
                    "Install the same version on the scheduler and on every worker."
                )

    def job(self, source: Source, layout: Layout, count_read: Callable[[], None]) -> "ClusterJob":
        return ClusterJob(self, source, layout, count_read)


class ClusterJob:
    """Each task has a worker of its own choice, which keeps its slabs from pass to pass.

    Dask itself runs a dead worker's tasks again. What it cannot restore is data that was sent
    from here, so when that is lost, it is sent again and the graph starts over.
    """

    def __init__(
        self, cluster: Cluster, source: Source, layout: Layout, count_read: Callable[[], None]
    ) -> None:
        self._cluster, self._client, self._source = cluster, cluster.client, source
        self._tasks, self._count_read = layout.tasks, count_read
        self._sends_slabs = source.in_memory or source.private
        recipe = pickle.dumps(None if self._sends_slabs else source)
        self._ticket = worker.Ticket(uuid.uuid4().hex, recipe, layout.kept_bytes, layout.lanes)
        # If the scheduler is in this process, the workers can be reached without a hop through it.
        scheduler = getattr(self._client.cluster, "scheduler", None)
        self._direct = isinstance(scheduler, distributed.Scheduler) or None
        self._workers: list[str] = []
        self._homes: list[str] = []
        self._held: list[Any] = [None] * len(self._tasks)

    def run(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                result = self._attempt(build, args, progress or Progress())
                break
            except _LOST as error:
                if self._client.status != "running":
                    raise SlabwiseError(
                        "The connection to the scheduler was lost. Run the call again; with "
                        "checkpoint= it goes on where it stopped."
                    ) from error
                if attempt == _ATTEMPTS:
                    raise SlabwiseError(
                        f"Workers were lost {_ATTEMPTS} times in a row ({error}). Look at their "
                        "logs, and if they ran out of memory, state a smaller budget."
                    ) from error
                note("A worker was lost with data that it had been sent. Repeating the step.")
        if progress is not None:
            progress.advance(1)
        return result

    def release(self) -> None:
        """A worker lets go of kept slabs by itself when another job begins."""
        self._held = [None] * len(self._tasks)

    def close(self) -> None:
        self._held.clear()
        with suppress(*_LOST, RuntimeError, distributed.client.ClosedClientError):
            self._client.run(worker.close_site, self._ticket.job, on_error="ignore")

    def _attempt(self, build: Step, args: tuple, progress: Progress) -> Any:
        self._place()
        held = self._held if self._sends_slabs else None
        flow = GraphFlow(self._ticket, self._tasks, remote=True, held=held)
        result = build(flow, *args)
        _sent = flow.inputs and self._send(flow.inputs, self._workers)  # kept until the graph ends
        future = self._client.get(self._pinned(flow), result.key, sync=False)
        try:
            value = self._wait(future, progress)
        except BaseException:
            with suppress(Exception):
                future.cancel()
            raise
        for _ in range(flow.n_reads):
            self._count_read()
        return value

    def _wait(self, future: Any, progress: Progress) -> Any:
        while True:
            with suppress(TimeoutError):
                future.exception(timeout=_POLL_SECONDS)  # distributed.wait needs a default Client
            if future.done():
                return self._client.gather(future, direct=self._direct)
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
            if joined and not self._sends_slabs:
                self._check_visible(joined)
            self._homes = _reassigned(self._homes, len(self._tasks), workers)
            self._workers = workers
        for task, held in enumerate(self._held if self._sends_slabs else []):
            if held is None or held.status != "finished":
                slabs = list(self._source.read(self._tasks[task]))
                self._held[task] = self._send([slabs], [self._homes[task]])[0]

    def _check_visible(self, workers: list[str]) -> None:
        found = self._client.run(
            worker.unreachable, self._ticket, workers=workers, on_error="return"
        )
        for address, fault in found.items():
            if isinstance(fault, _LOST):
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

    def _pinned(self, flow: GraphFlow) -> HighLevelGraph:
        """The graph, with loose pins: strict ones hang when their worker dies."""
        pins = {key: [self._homes[task]] for key, task in flow.readers.items()}
        annotations = {"workers": worker.Pins(pins), "allow_other_workers": True}
        layer = MaterializedLayer(flow.graph, annotations=annotations)
        return HighLevelGraph({self._ticket.job: layer}, {self._ticket.job: set()})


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
