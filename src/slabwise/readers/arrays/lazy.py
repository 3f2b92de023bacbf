"""An array in an open file, read a part at a time."""

from typing import Any

import numpy as np

from slabwise.readers.arrays.choosing import reading


class LazyArray:
    """Slices of ``source`` as NumPy arrays. A failure to read one names the file.

    With ``reverse`` the modes come in the opposite order, as MATLAB means them.
    """

    def __init__(
        self, source: Any, chunks: Any, where: object, form: str, *, reverse: bool = False
    ) -> None:
        self._source, self._where, self._form = source, where, form
        self._step = -1 if reverse else 1
        self.shape: tuple[int, ...] = tuple(source.shape)[:: self._step]
        self.ndim = len(self.shape)
        self.dtype: np.dtype = source.dtype
        self.chunks = tuple(chunks)[:: self._step] if chunks else None

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        whole = (*key, *[slice(None)] * (self.ndim - len(key)))
        with reading(self._where, self._form):
            block = np.asarray(self._source[whole[:: self._step]])
        return block.T if self._step < 0 else block
