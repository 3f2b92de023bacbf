"""What one call may use in this process: memory, threads, scratch space and a progress bar."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TypeVar

from slabwise.engine.progress import Progress, progress_bar
from slabwise.errors import InputError
from slabwise.sizes import bytes_text

T = TypeVar("T")
U = TypeVar("U")


class OverBudgetError(InputError):
    """A job cannot fit the budget. A method that has a thriftier plan may catch this."""


def over_budget(what: str, needed: int, budget: int, cure: str = "") -> InputError:
    """The refusal of a job that cannot fit, with the smallest budget that would do."""
    enough = bytes_text(needed)
    return OverBudgetError(
        f"{what} needs a memory budget of at least {enough}, and the budget is "
        f'{bytes_text(budget)}. Pass Engine(memory="{enough}") or --memory {enough}{cure}.'
    )


def ordered_map(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """``map`` on threads. At most ``threads + 1`` items or results are alive at a time."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            del item
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class Workspace(ExitStack):
    """The resources of one call. Leaving it removes its scratch and closes what it opened."""

    def __init__(
        self,
        memory: int,
        threads: int,
        scratch: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__()
        self.memory = memory
        self.threads = threads
        self._scratch = scratch
        self._progress = progress

    def folder(self) -> Path:
        """A new empty folder in the scratch space."""
        try:
            if self._scratch is not None:
                os.makedirs(self._scratch, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix="slabwise-", dir=self._scratch)
        except OSError as error:
            raise InputError(
                f"Cannot write to the scratch folder: {error}. "
                "Name another with Engine(scratch=...) or --scratch."
            ) from error
        return Path(self.enter_context(folder)).absolute()

    def with_memory(self, memory: int) -> "Workspace":
        """A workspace with another budget, which ends when this one does."""
        return self.enter_context(Workspace(memory, self.threads, self._scratch, self._progress))

    def require(self, needed: int, what: str, cure: str = "") -> None:
        """Refuse ``what`` unless the budget is at least ``needed`` bytes."""
        if needed > self.memory:
            raise over_budget(what, needed, self.memory, cure)

    def progress(self, title: str, total: float | None) -> AbstractContextManager[Progress]:
        return progress_bar(self._progress, title, total)
