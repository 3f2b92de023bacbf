"""A scratch file of arrays, for work that does not fit in memory."""

import functools
import math
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from slabwise.errors import StoreError


class ScratchOwner(Protocol):
    """Gives out scratch folders, and closes what it is handed when the call ends."""

    def folder(self) -> Path: ...

    def enter_context(self, cm: AbstractContextManager[Any]) -> Any: ...


@contextmanager
def writing_scratch(folder: Path | None = None) -> Iterator[None]:
    """Report a failed write, such as to a full disk, as the fault of the scratch ``folder``."""
    try:
        yield
    except OSError as error:
        where = "" if folder is None else f" {folder}"
        raise StoreError(
            f"Cannot write to the scratch folder{where}: {error}. "
            "Free some space, or name another with Engine(scratch=...) or --scratch."
        ) from error


class SpillFile:
    """Made on first use, with no name, so that even a killed process leaves nothing in it."""

    def __init__(self, owner: ScratchOwner) -> None:
        self._owner, self._end = owner, 0
        self._lock = threading.Lock()  # threads share the position in the file

    @functools.cached_property
    def _folder(self) -> Path:
        return self._owner.folder()

    @functools.cached_property
    def _file(self) -> Any:
        return self._owner.enter_context(tempfile.TemporaryFile(buffering=0, dir=self._folder))

    def write(self, position: int, array: np.ndarray) -> None:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock, writing_scratch(self._folder):
            self._file.seek(position)
            while len(content):
                content = content[self._file.write(content.data) :]

    def read(self, position: int, count: int, dtype: np.dtype) -> np.ndarray:
        array = np.empty(count, dtype)
        rest = array.view(np.uint8)
        with self._lock, writing_scratch(self._folder):
            self._file.seek(position)
            while len(rest):
                if not (n_read := self._file.readinto(rest.data)):
                    raise OSError("a file in it was cut short")
                rest = rest[n_read:]
        return array

    def append(self, array: np.ndarray) -> "SpilledArray":
        start, self._end = self._end, self._end + array.nbytes
        self.write(start, array)
        return SpilledArray(self, start, array.shape, array.dtype)

    def mapped(self, dtype: Any, shape: Any = None, order: Any = "C") -> np.memmap:
        """All that was appended, as one array, which may outlive the file's owner."""
        with self._lock:
            return np.memmap(self._file, dtype, "r", shape=shape, order=order)

    def clear(self) -> None:
        """Give the space back. What was appended can no longer be read."""
        if self._end:
            self._end = self._file.truncate(0)


@dataclass(frozen=True)
class SpilledArray:
    """An array in a spill file. A slice of it reads those rows."""

    file: Any  # with the ``read`` of a SpillFile
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        part = self.part(rows)
        return self.file.read(part.position, math.prod(part.shape), self.dtype).reshape(part.shape)

    def part(self, rows: slice) -> "SpilledArray":
        """Some rows, which are not read yet."""
        span, row_shape = range(len(self))[rows], self.shape[1:]
        position = self.position + span.start * math.prod(row_shape) * self.dtype.itemsize
        return replace(self, position=position, shape=(len(span), *row_shape))


class Shelf:
    """Arrays for later: the first ``room`` bytes in memory, and the rest spilled."""

    def __init__(self, owner: ScratchOwner, room: int) -> None:
        self._spill, self._room, self._lock = SpillFile(owner), room or -1, threading.Lock()

    def put(self, array: np.ndarray) -> Any:
        """Gives the array or a ``SpilledArray``. A slice of either is an array."""
        with self._lock:
            self._room -= array.nbytes
            return array if self._room >= 0 else self._spill.append(array)

    def clear(self) -> None:
        self._spill.clear()


class Spool:
    """A queue of pairs of arrays, on a shelf."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._queue: deque[Any] = deque()

    def add(self, batch: tuple[np.ndarray, np.ndarray]) -> None:
        self._queue.append(tuple(map(self._shelf.put, batch)))

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The batches in order. Each is given once, and its space is freed."""
        while self._queue:
            first, second = self._queue.popleft()
            yield first[:], second[:]
        self._shelf.clear()
