"""Whatever a user passes as a tensor, sent to the reader that knows it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from slabwise.engine.windows import BoxReader, SourceArray
from slabwise.engine.workspace import Workspace
from slabwise.readers.files.paths import is_file_list, names_files
from slabwise.readers.files.shares import crew_for
from slabwise.readers.inputs import Batch, DenseInput, Input, SharedBatches, SparseInput
from slabwise.readers.objects import entries_per_batch, read_object
from slabwise.store.boxes import whole
from slabwise.store.header import find_header
from slabwise.store.location import locate
from slabwise.store.sources import DenseSource, Source, SparseSource
from slabwise.store.tensor import Tensor, open_tensor, source_of


def read_tensor(tensor: Any, workspace: Workspace) -> Tensor | Input:
    if isinstance(tensor, Tensor):
        return tensor
    if not names_files(tensor):
        return read_object(tensor, workspace)
    from slabwise.readers.formats import is_store, read_file

    if is_store(tensor):
        return open_tensor(tensor)
    if not is_file_list(tensor):
        parent, name = os.path.split(str(locate(tensor)))
        if name == "data" and not f"/{parent}".endswith("/") and find_header(locate(parent)):
            return open_tensor(parent)  # as plain Zarr, its missing chunks would read as zeros
    return read_file(tensor, workspace)


def stored_input(tensor: Tensor, workspace: Workspace) -> Input:
    """A store of ours, as input to be written again."""
    source = source_of(tensor)
    if isinstance(source, DenseSource):
        return DenseInput(as_array(source, workspace), tensor.mode_names, tensor.labels)
    batches = stored_batches(source, entries_per_batch(tensor.ndim, workspace))
    return SparseInput(tensor.shape, batches, tensor.dtype, tensor.mode_names, tensor.labels)


def as_array(source: Source, workspace: Workspace) -> SourceArray:
    """A dense source as something to slice, for a copy within the budget."""
    assert isinstance(source, DenseSource)
    return SourceArray(source, workspace.memory // 32 // source.cell_bytes)


def shared_batches(source: SparseSource, workspace: Workspace) -> Iterable[Batch]:
    """``stored_batches``, in shares for workers to sort, if there are any that can read them."""
    is_open = not (source.in_memory or source.private)
    crew = crew_for(workspace, is_open * source.n_cells * source.cell_bytes, [_StoredShare(source)])
    step = entries_per_batch(len(source.shape), crew.workspace)
    if not crew.is_remote:
        return stored_batches(source, step)
    count = crew.n_tasks(source.n_cells, 1 << 16, 1 << 24)
    starts = source.offsets.searchsorted(np.arange(count) * source.n_cells // count)
    bounds = pairwise(sorted({*starts.tolist(), source.extents[0]}))
    return SharedBatches([_StoredShare(source, step, slice(*pair)) for pair in bounds], crew)


@dataclass(frozen=True)
class _StoredShare:
    source: SparseSource
    step: int = 0
    slices: slice | None = None

    def __str__(self) -> str:
        return "the stored entries"

    def is_there(self) -> bool:
        return self.source.unreachable() is None

    def __iter__(self) -> Iterator[Batch]:
        return stored_batches(self.source, self.step, self.slices)


def stored_batches(source: SparseSource, step: int, slices: slice | None = None) -> Iterator[Batch]:
    first, *rest = whole(source.extents)
    slabs = BoxReader(source, step).parts((slices or first, *rest))
    return ((source.coordinates(slab), slab.values) for slab in slabs)
