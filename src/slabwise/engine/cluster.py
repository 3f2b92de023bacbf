"""A ``distributed`` cluster: connecting, its workers, and the state that is lost with one."""

import asyncio
import concurrent.futures
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import cloudpickle
import distributed

from slabwise.engine.planner import Capacity, default_budget
from slabwise.engine.state import State
from slabwise.errors import InputError, SlabwiseError, note
from slabwise.machine import memory_limit

T = TypeVar("T")
_ATTEMPTS = 5
_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 600  # a batch queue may take a while to start the first worker
_POLL_SECONDS = 1
_STALLED_POLLS = 3  # Dask moves no task off a paused worker, but most pauses are short
LOST = (
    concurrent.futures.CancelledError,
    asyncio.CancelledError,
    distributed.KilledWorker,
    OSError,  # a closed connection, or a worker that left as it was being sent data
)
_MOST_GRAPHS = 64  # the scheduler remembers each graph behind a state, until that is sent anew
_MOST_BYTES = 32 << 20
_LEAST_SECONDS = 60
_WORK_PER_SNAPSHOT = 30


@contextmanager
def connect(client: Any) -> Iterator["Cluster"]:
    """The cluster behind a Client, a cluster object or an address. What opens here closes here."""
    with ExitStack() as stack:
        if not isinstance(client, distributed.Client):
            client = stack.enter_context(_new_client(client))
        with suppress(ValueError, KeyError, AttributeError):  # not in a task, or seceded already
            distributed.secede()  # a task that waits for tasks must give up its place to them
            stack.callback(distributed.rejoin)
        cluster = Cluster(client)
        stack.callback(cluster.close)
        yield cluster


def _new_client(address: Any) -> distributed.Client:
    try:
        return distributed.Client(address, set_as_default=False, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cure = "Start one with `dask scheduler`, or check the address"
        if str(address).startswith("tls://"):
            cure = "With TLS, pass a Client that was made with your certificates"
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}. {cure}.") from error


class Cluster:
    def __init__(self, client: Any) -> None:
        if client.status != "running":
            raise InputError(f"The Client is {client.status}. Pass one that is connected.")
        self.client, self.lineage = client, Lineage(self)
        self._checked: set[str] = set()
        self._demand: Any = None

    def close(self) -> None:
        self._demand = None
        self.lineage.forget()

    def retrying(self, action: Callable[[], T]) -> T:
        """Do ``action``, and again if a worker is lost with data that Dask cannot restore."""
        for _ in range(_ATTEMPTS):
            try:
                self.lineage.restore()
                return action()
            except LOST as error:
                last, self.lineage.doubted = error, True
            if self.client.status != "running":
                raise SlabwiseError(
                    "The connection to the scheduler was lost. Run the call again; with "
                    "checkpoint= it goes on where it stopped."
                ) from last
            note("A worker was lost or paused with work that it had been sent. Repeating the step.")
        raise SlabwiseError(
            f"Workers were lost {_ATTEMPTS} times in a row ({last}). Look at their "
            "logs, and if they ran out of memory, state a smaller budget."
        ) from last

    def running(self) -> list[str]:
        """The addresses of the workers that are neither paused nor retiring."""
        return sorted(self.client.sync(self.client.scheduler.ncores_running))

    def workers(self) -> list[str]:
        """The running workers, with their versions checked. If there are none, this waits."""
        deadline = time.monotonic() + _WORKER_WAIT_SECONDS
        if not (workers := self.running()):
            note("The cluster has no running worker. Waiting for one; press Ctrl-C to stop.")
            # An adaptive cluster starts a worker for a task, and keeps it while it has the result.
            self._demand = self.client.submit(int, pure=False)
        while not workers:
            if time.monotonic() > deadline:
                raise SlabwiseError(
                    f"No worker joined the cluster, or went on from a pause, in "
                    f"{_WORKER_WAIT_SECONDS} s. Start some with `dask worker ADDRESS`."
                )
            time.sleep(_POLL_SECONDS / 10)
            workers = self.running()
        if joined := sorted(set(workers) - self._checked):
            self._check_versions(joined)
            self._checked.update(joined)
        return workers

    def wait(self, future: Any, is_stalled: Callable[[], bool]) -> None:
        """Until ``future`` has a result. If it is stalled poll after poll, it counts as lost."""
        stalled = 0
        while future.status != "finished":
            with suppress(TimeoutError):
                future.exception(timeout=_POLL_SECONDS)  # distributed.wait needs a default Client
            if future.status in ("error", "cancelled"):
                future.result()
            stalled = stalled + 1 if future.status != "finished" and is_stalled() else 0
            if stalled == _STALLED_POLLS:
                raise ConnectionError("the workers that had the tasks left or paused")

    def stranded(self, running: Iterable[str]) -> set[Any]:
        """The keys of the tasks that wait on a paused worker, while none runs on it."""
        known = self.known()
        idle = [
            address
            for address in known.keys() - running
            if not known[address]["metrics"].get("task_counts", {}).get("executing")
        ]
        return set().union(*self.client.processing(idle).values()) if idle else set()

    def known(self) -> dict[str, Any]:
        """What the scheduler says of each worker, running or not."""
        return self.client.scheduler_info(n_workers=-1)["workers"]

    def capacity(self, memory: int | None) -> Capacity:
        """What the smallest running worker can do."""
        workers: list[Any] = []
        while not workers:
            running, known = self.workers(), self.known()
            workers = [known[address] for address in running if address in known]
        limits = [info["memory_limit"] for info in workers]
        if not all(limits):
            limits += self.client.run(_own_memory_limit).values()
        limit = min(filter(None, limits))
        # A stated budget may exceed the default share, but not what would make Dask pause a worker.
        budget = min(memory, int(1.2 * default_budget(limit))) if memory else default_budget(limit)
        return Capacity(budget, min(info["nthreads"] for info in workers), len(workers))

    def unseen(self, places: Sequence[Any]) -> tuple[str, str] | None:
        """A worker and a place that it does not find, if any. ``places`` have ``is_there()``."""
        self.workers()
        found = self.client.run(_first_unseen, cloudpickle.dumps(places), on_error="return")
        for address, place in found.items():
            if place is not None and not isinstance(place, LOST):
                return address, place if isinstance(place, str) else f"the data ({place})"
        return None

    def _check_versions(self, workers: list[str]) -> None:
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


def _first_unseen(places: bytes) -> str | None:
    return next((str(each) for each in pickle.loads(places) if not each.is_there()), None)


def _own_memory_limit() -> int:
    return memory_limit()


class RemoteState(State):
    """``values`` are those of the last snapshot, and ``futures`` the latest, on the workers."""

    def __init__(self, values: Sequence[Any], cluster: Cluster) -> None:
        super().__init__(values)
        self.futures: list[Any] = []
        self.latest: list[Any] | None = self.values
        self._cluster = cluster

    def fetch(self) -> list[Any]:
        if self.latest is None:
            self.latest = self._cluster.retrying(self._gather)
        return list(self.latest)

    def _gather(self) -> list[Any]:
        return self._cluster.client.gather(self.futures)


class Lineage:
    """The record from which the states are rebuilt when a worker is lost.

    This process holds each state as it was at the last *snapshot*, and every graph that has changed
    one since. Running those again restores the states, to the bit.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._states: list[RemoteState] = []
        self._replays: list[Callable[[], Any]] = []
        self._n_bytes, self._due = 0, time.monotonic() + _LEAST_SECONDS
        self.doubted = False

    def state(self, values: Sequence[Any]) -> RemoteState:
        self._states.append(RemoteState(values, self._cluster))
        return self._states[-1]

    def restore(self) -> None:
        """If a part of a state may have been lost, rebuild them all."""
        futures = (future for state in self._states for future in state.futures)
        if self.doubted or any(future.status != "finished" for future in futures):
            self.doubted = True
            for state in self._states:
                state.futures = []
            for replay in self._replays:
                replay()
            self.doubted = False

    def record(self, replay: Callable[[], Any], n_bytes: int) -> None:
        """Note a graph that changed a state, and take a snapshot if one is due."""
        self._replays.append(replay)
        self._n_bytes += n_bytes
        if (
            len(self._replays) >= _MOST_GRAPHS
            or self._n_bytes > _MOST_BYTES
            or time.monotonic() > self._due
        ):
            self.snapshot()

    def snapshot(self) -> None:
        if not self._replays:
            return
        start = time.monotonic()
        latest = [state.fetch() for state in self._states]
        for state, values in zip(self._states, latest, strict=True):
            if state.latest is not state.values:
                state.values = state.latest = values
                state.futures = []
        self._replays, self._n_bytes = [], 0
        self._due = start + max((time.monotonic() - start) * _WORK_PER_SNAPSHOT, _LEAST_SECONDS)

    def forget(self) -> None:
        """Let the workers drop the states, without waiting for Python to collect the cycles."""
        self._replays.clear()
        for state in self._states:
            state.futures = []
