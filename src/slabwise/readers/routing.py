"""Whatever a user passes as a tensor, sent to the reader that knows it."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.engine.windows import BoxReader
from slabwise.engine.workspace import Workspace
from slabwise.readers.inputs import Batch, DenseInput, SparseInput
from slabwise.readers.objects import entries_per_batch, read_object
from slabwise.readers.paths import is_file_list
from slabwise.store.boxes import Box, whole
from slabwise.store.header import find_header, is_unfinished
from slabwise.store.location import locate
from slabwise.store.sources import DenseSource, SparseSource
from slabwise.store.tensor import Tensor, open_tensor, source_of


def read_tensor(tensor: Any, workspace: Workspace) -> Tensor | DenseInput | SparseInput:
    if isinstance(tensor, Tensor):
        return tensor
    if not isinstance(tensor, str | os.PathLike) and not is_file_list(tensor):
        return read_object(tensor, workspace)
    from slabwise.readers.files import is_web_file, read_file

    if is_file_list(tensor) or is_web_file(tensor):
        return read_file(tensor, workspace)
    location = locate(tensor)
    if find_header(location) is not None or is_unfinished(location):
        return open_tensor(location)
    parent, name = os.path.split(str(location))
    if name == "data" and not f"/{parent}".endswith("/") and find_header(locate(parent)):
        return open_tensor(parent)  # as plain Zarr, its missing chunks would read as zeros
    return read_file(tensor, workspace)


def stored_input(tensor: Tensor, workspace: Workspace) -> DenseInput | SparseInput:
    """A store of ours, as input to be written again."""
    source = source_of(tensor)
    if isinstance(source, DenseSource):
        return DenseInput(_StoredCells(tensor, source), tensor.mode_names, tensor.labels)
    batches = stored_batches(source, entries_per_batch(tensor.ndim, workspace))
    return SparseInput(tensor.shape, batches, tensor.dtype, tensor.mode_names, tensor.labels)


class _StoredCells:
    """A dense store's cells. Its local chunks are mapped, so a part of one is cheap to read."""

    def __init__(self, tensor: Tensor, source: DenseSource) -> None:
        self._tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype
        self.slowest_first = source.modes
        if source.chunks and not source.maps_files:
            self.chunks = tuple(source.chunks[axis] for axis in np.argsort(source.modes))

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._tensor[box]


def stored_batches(source: SparseSource, step: int) -> Iterator[Batch]:
    slabs = BoxReader(source, step).parts(whole(source.extents))
    return ((source.coordinates(slab), slab.values) for slab in slabs)
