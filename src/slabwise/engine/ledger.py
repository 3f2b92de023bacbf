"""State on a cluster, and the record from which it is rebuilt when a worker is lost.

This process holds each state as it was at the last *snapshot*, and every graph that has changed
one since. Running those again restores the states, to the bit.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from slabwise.engine.state import State

_MOST_GRAPHS = 64  # the scheduler remembers each graph behind a state, until that is sent anew
_MOST_BYTES = 32 << 20
_LEAST_SECONDS = 60
_WORK_PER_SNAPSHOT = 30


class RemoteState(State):
    """``values`` are those of the last snapshot, and ``futures`` the latest, on the workers."""

    def __init__(self, values: Sequence[Any], ledger: "Ledger") -> None:
        super().__init__(values)
        self.futures: list[Any] = []
        self.latest: list[Any] | None = self.values
        self._ledger = ledger

    def fetch(self) -> list[Any]:
        if self.latest is None:
            self.latest = self._ledger.gather(self)
        return list(self.latest)


class Ledger:
    """``retrying(action)`` repeats an action until no worker is lost in the course of it."""

    def __init__(self, client: Any, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        self._client, self._retrying = client, retrying
        self._states: list[RemoteState] = []
        self._replays: list[Callable[[], Any]] = []
        self._n_bytes, self._due = 0, time.monotonic() + _LEAST_SECONDS
        self.doubted = False

    def state(self, values: Sequence[Any]) -> RemoteState:
        self._states.append(RemoteState(values, self))
        return self._states[-1]

    def gather(self, state: RemoteState) -> list[Any]:
        return self._retrying(lambda: self._client.gather(state.futures))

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
