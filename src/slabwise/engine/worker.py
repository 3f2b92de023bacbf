"""The part of a cluster job that lives on the workers and the scheduler."""

import pickle
import threading
from collections import deque
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from distributed import get_worker

from slabwise.engine.site import Site
from slabwise.machine import memory_limit

_lock = threading.Lock()
_sites: dict[tuple[str, str], Site] = {}  # by job and worker: several workers may share a process
_ended: deque[str] = deque(maxlen=100)  # so that a late task does not bring its job back


@dataclass(frozen=True)
class Ticket:
    """All that a worker needs to take part in a job, even one that joins halfway."""

    job: str
    source: bytes
    kept_bytes: int
    lanes: int

    def here(self) -> Site:
        key = (self.job, get_worker().address)
        with _lock:
            if self.job in _ended:
                raise CancelledError
            if key not in _sites:
                for (_, address), other in _sites.items():
                    if address == key[1]:  # its client may be dead, and the budget is ours now
                        other.release()
                _sites[key] = Site(pickle.loads(self.source), self.kept_bytes, self.lanes)
            return _sites[key]


@dataclass(frozen=True)
class Pins:
    """Dask's ``workers`` annotation: where each task that reads would like to run."""

    workers: dict[Any, list[str]]

    def __call__(self, key: Any) -> list[str] | None:
        return self.workers.get(key)


def close_site(job: str) -> None:
    with _lock:
        _ended.append(job)
        for key in [key for key in _sites if key[0] == job]:
            _sites.pop(key).close()


def unreachable(ticket: Ticket) -> str | None:
    return pickle.loads(ticket.source).unreachable()


def own_memory_limit() -> int:
    return memory_limit()
