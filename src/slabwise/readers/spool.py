"""Parsed batches, set aside until the end of the file says what they mean."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import StoreError
from slabwise.readers.inputs import Batch


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Report a failed write, such as to a full disk, as the scratch folder's fault."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot write to the scratch folder: {error}. "
            "Free some space, or name another with Engine(scratch=...) or --scratch."
        ) from error


class Spool:
    """A queue of batches: the first ``room`` bytes in memory, and the rest in a scratch file."""

    def __init__(self, workspace: Workspace, room: int) -> None:
        self._workspace = workspace
        self._room = room
        self._held: deque[Batch] = deque()
        self._path: Path | None = None
        self._n_spilled = 0

    def add(self, batch: Batch) -> None:
        self._room -= sum(part.nbytes for part in batch)
        if self._room >= 0:
            self._held.append(batch)
            return
        if self._path is None:
            self._path = self._workspace.folder() / "batches"
        with writing_scratch(), self._path.open("ab") as file:
            for part in batch:
                np.save(file, part, allow_pickle=False)
        self._n_spilled += 1

    def drain(self) -> Iterator[Batch]:
        """The batches in order. Each is given once, and its space is freed."""
        while self._held:
            yield self._held.popleft()
        if self._path is not None:
            with self._path.open("rb") as file:
                for _ in range(self._n_spilled):
                    yield np.load(file), np.load(file)
            self._path.unlink()
