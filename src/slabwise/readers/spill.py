"""A scratch file of arrays, for work that does not fit in memory."""

import functools
import os
import tempfile
from dataclasses import dataclass
from typing import IO

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.readers.spool import writing_scratch


class SpillFile:
    """Made on first use, with no name, so that even a killed process leaves nothing in it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._end = workspace, 0

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return self._workspace.enter_context(tempfile.TemporaryFile(dir=self._workspace.folder()))

    def write(self, position: int, array: np.ndarray) -> None:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with writing_scratch():
            while len(content):
                n_written = os.pwrite(self._file.fileno(), content.data, position)
                content, position = content[n_written:], position + n_written

    def read(self, position: int, count: int, dtype: np.dtype) -> np.ndarray:
        with writing_scratch():
            content = os.pread(self._file.fileno(), count * dtype.itemsize, position)
        return np.frombuffer(content, dtype, count)

    def append(self, vector: np.ndarray) -> "SpilledVector":
        start, self._end = self._end, self._end + vector.nbytes
        self.write(start, vector)
        return SpilledVector(self, start, len(vector), vector.dtype)


@dataclass(frozen=True)
class SpilledVector:
    file: SpillFile
    position: int
    length: int
    dtype: np.dtype

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        position = self.position + part.start * self.dtype.itemsize
        return self.file.read(position, max(part.stop - part.start, 0), self.dtype)
