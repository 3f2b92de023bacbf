"""Places that tasks in several processes write to, though a task may die, or run twice at once."""

import functools
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from slabwise.errors import StoreError
from slabwise.store.location import Folder, Location, Remote, locate
from slabwise.store.spill import SpilledArray

_STAGING = ".staging"
_reopened = functools.lru_cache(4)(locate)  # to connect to an object store takes a while


class Mark(NamedTuple):
    """An empty file. A process that finds it sees the place, and whoever put it is still there."""

    place: str
    key: str

    def __str__(self) -> str:
        return self.place

    def is_there(self) -> bool:
        with suppress(StoreError):
            return _reopened(self.place).read(self.key) is not None
        return False


@contextmanager
def marked(location: Location) -> Iterator[Mark]:
    mark = Mark(str(location), f".mark-{uuid.uuid4().hex}")
    location.write(mark.key, b"")
    try:
        yield mark
    finally:
        location.child(mark.key).remove()


class _SharedFile(NamedTuple):
    place: str
    key: str

    def read(self, position: int, count: int, dtype: np.dtype) -> np.ndarray:
        array = np.empty(count, dtype)
        if count and not _reopened(self.place).read_into(self.key, position, array.view(np.uint8)):
            raise StoreError(
                f"The scratch file {self.place}/{self.key} is missing or cut short. Name a scratch "
                "folder that nothing else clears, with Engine(scratch=...) or --scratch."
            )
        return array


class SharedShelf:
    """One task's arrays, for later tasks anywhere. They go into files of about ``room`` bytes.

    Each file has a new name, so what a lost task left is never read.
    """

    def __init__(self, mark: Mark, room: int) -> None:
        self._mark, self._room = mark, room
        self._begin()

    def _begin(self) -> None:
        self._file, self._end = _SharedFile(self._mark.place, uuid.uuid4().hex), 0
        self._pieces: list[Any] = []

    def __reduce__(self) -> tuple:
        return SharedShelf, (self._mark, self._room)

    def put(self, array: np.ndarray) -> SpilledArray:
        shelved = SpilledArray(self._file, self._end, array.shape, array.dtype)
        self._pieces.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._end += array.nbytes
        if self._end > self._room:
            self.flush()
        return shelved

    def flush(self) -> None:
        if self._end:
            self.check()
            place = _reopened(self._mark.place)
            if isinstance(place, Folder):
                place = Folder(place.path, durable=False)
            place.write(self._file.key, *self._pieces)
        self._begin()

    def check(self) -> None:
        """Stop a task whose caller has given up, or that runs where the place is not seen."""
        if not self._mark.is_there():
            raise StoreError(
                f"A worker cannot see the scratch space {self._mark}. Name a shared folder or a "
                "URL with Engine(scratch=...) or --scratch."
            )

    def clear(self) -> None:
        """The files stay until the call ends, as the task that read them may have to run again."""


class _StagedFolder(Folder):
    """A draft in which each file appears whole, and which a late task does not bring back."""

    def stream(self, key: str, pieces: Iterable[Any]) -> None:
        staged = self.path / _STAGING / uuid.uuid4().hex
        with self.reporting("write"):
            self._fill(staged, pieces)
            folder = self.path
            for name in key.split("/")[:-1]:
                (folder := folder / name).mkdir(exist_ok=True)
            os.replace(staged, self.path / key)


@contextmanager
def shared_draft(draft: Location, members: Iterable[str]) -> Iterator[Location]:
    """``draft``, for other processes to write the arrays ``members`` in."""
    if isinstance(draft, Remote):  # an object is put whole
        draft.expect(members)
        yield draft
        return
    staging, closed = draft.child(_STAGING), draft.child(f"{_STAGING}.closed")
    with draft.reporting("write"):
        staging.path.mkdir(parents=True)
    try:
        yield _StagedFolder(draft.path, durable=draft.durable)
    finally:
        with suppress(OSError):
            staging.path.rename(closed.path)  # so that no file joins it as it is being removed
        closed.remove()
