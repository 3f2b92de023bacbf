"""A ``distributed`` cluster: connecting, the checks before a run, and lost workers."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import distributed

from slabwise.engine import worker
from slabwise.engine.ledger import Ledger
from slabwise.engine.planner import Capacity, default_budget
from slabwise.errors import InputError, SlabwiseError, note

T = TypeVar("T")
_ATTEMPTS = 5
_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 600  # a batch queue may take a while to start the first worker
POLL_SECONDS = 1
LOST = (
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
        self.ledger = Ledger(client, self.retrying)

    def retrying(self, action: Callable[[], T]) -> T:
        """Do ``action``, and again if a worker is lost with data that Dask cannot restore."""
        for _ in range(_ATTEMPTS):
            try:
                self.ledger.restore()
                return action()
            except LOST as error:
                last, self.ledger.doubted = error, True
            if self.client.status != "running":
                raise SlabwiseError(
                    "The connection to the scheduler was lost. Run the call again; with "
                    "checkpoint= it goes on where it stopped."
                ) from last
            note("A worker was lost with data that it had been sent. Repeating the step.")
        raise SlabwiseError(
            f"Workers were lost {_ATTEMPTS} times in a row ({last}). Look at their "
            "logs, and if they ran out of memory, state a smaller budget."
        ) from last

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
            time.sleep(POLL_SECONDS / 4)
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
