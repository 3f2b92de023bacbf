"""Tasks that need nothing of one another, such as those of an ingest.

A task is ``function(workspace, item)``. It leaves what is large on ``workspace.shelf()``, where
later tasks find it, and returns the rest. So a task that is lost can simply run again.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from slabwise.engine.workspace import Workspace
from slabwise.store.location import Location

T = TypeVar("T")
U = TypeVar("U")


class Crew:
    """Runs tasks in this process, one at a time, each with all of ``workspace`` and its threads."""

    is_remote = False

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.memory = workspace.memory  # of a process, which may run several tasks

    def n_tasks(self, work: int, least: int, most: int) -> int:
        """Into how many tasks to cut ``work``, if one should get ``least`` to ``most`` of it."""
        return 1

    def groups(self, items: Sequence[T]) -> list[Sequence[T]]:
        """``items`` in runs, of which a task takes one."""
        count = self.n_tasks(len(items), 1, 16)
        bounds = [len(items) * n // count for n in range(count + 1)]
        return [items[start:stop] for start, stop in itertools.pairwise(bounds)]

    def map(
        self, function: Callable[[Workspace, T], U], items: Sequence[T], title: str
    ) -> Generator[U, None, None]:
        """The results in order. A task's notes and its error come in its turn."""
        for item in items:
            yield function(self.workspace, item)

    def writing(
        self, draft: Location, members: Iterable[str]
    ) -> AbstractContextManager[tuple["Crew", Location]]:
        """Who is to write the arrays ``members`` of a new store, and what they write them to."""
        return nullcontext((self, draft))
