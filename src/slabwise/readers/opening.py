"""Whatever a user passes as a tensor, as a slab source for a method."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.limits import check_shape
from slabwise.readers.derived import RearrangedSource, Rows
from slabwise.readers.describing import (
    choose_slab_mode,
    names_and_labels,
    stored_dtype,
)
from slabwise.readers.inputs import Batch, DenseInput, SparseInput
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.preprocessed import (
    CentredSource,
    PreprocessedTensor,
    Preprocessing,
    ScaledSource,
    parts_of,
)
from slabwise.readers.routing import as_array, read_tensor, stored_batches
from slabwise.readers.storing.copying import least_copy_budget, own_dtype, store_chunks
from slabwise.readers.storing.entries import Entries
from slabwise.readers.storing.saving import write_entries, write_input
from slabwise.store.borrowed import ZarrSource, array_source, is_zarr_array
from slabwise.store.boxes import Box
from slabwise.store.labels import Labels, default_names
from slabwise.store.location import Location
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSource, storage_order
from slabwise.store.tensor import (
    Tensor,
    record_of,
    source_of,
    store_id,
    unread_label_bytes,
    unread_labels,
)

_SMALL_BYTES = 16 << 20  # sorted entries up to this size stay in memory under any budget


@dataclass(frozen=True)
class Opened:
    """A method's input. ``store_id`` is set if it is a store that outlives the call.

    ``transform`` names what was applied to its values when it was ingested, and ``preprocessing``
    is what ``source`` does to them as it reads. ``held_bytes`` are the caller's, and count in
    the plans of a call that it hands this to. ``table_options`` read the table that it came from.
    """

    source: Source
    mode_names: tuple[str, ...]
    read_labels: Callable[[], Labels]
    store_id: str | None = None
    transform: str | None = None
    preprocessing: Preprocessing | None = None
    held_bytes: int = 0
    table_options: Mapping[str, Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def labels(self) -> Labels:
        return self.read_labels()

    def check_transform(self, fitted: str | None) -> None:
        """Refuse values that are after another transform than those of a model."""
        if fitted and self.transform and fitted != self.transform:
            raise InputError(
                f'The model is of values after "{fitted}", but the data is after '
                f'"{self.transform}". Ingest it with transform="{fitted}".'
            )
        if fitted and not self.transform:
            note(f'The model is of values after "{fitted}". The data is taken to be so already.')

    def preprocessed(self, preprocessing: Preprocessing) -> "Opened":
        source = preprocessing.source(self.source)
        return replace(self, source=source, store_id=None, preprocessing=preprocessing)

    def unprocessed(self) -> "Opened":
        """The data in the user's units."""
        if not isinstance(self.source, CentredSource | ScaledSource):
            return self
        return replace(self, source=self.source.inner, preprocessing=None)


def open_input(tensor: Any, session: Session, least_order: int = 2) -> Opened:
    """Use ``tensor`` where it lies if that can be done, and otherwise by way of scratch space."""
    if isinstance(tensor, Opened):
        session.held += tensor.held_bytes
        return tensor
    data = read_tensor(tensor, session)
    if isinstance(data, Tensor):
        return _opened_tensor(data, session)
    check_shape(data.shape, least_order)
    names, labels = names_and_labels(data)
    from_file = isinstance(tensor, str | os.PathLike)
    if isinstance(data, SparseInput):
        slab_mode = choose_slab_mode(data.shape, names, None, sparse=True)
        source: Source = sparse_source(data, slab_mode, session, from_file)
    else:
        source = _dense_source(data, names, session, from_file)
    return Opened(source, names, lambda: labels)


def _opened_tensor(tensor: Tensor, session: Session) -> Opened:
    options = record_of(tensor).get("ingest", {}).get("options", {})
    data = Opened(
        source_of(tensor),
        tensor.mode_names,
        lambda: tensor.labels,
        transform=tensor.transform,
        table_options=options if "modes" in options else None,
    )
    if isinstance(tensor, PreprocessedTensor):
        source, steps, options = parts_of(tensor)
        return replace(data, source=source, preprocessing=steps, table_options=options)
    session.held += unread_label_bytes(tensor)
    return replace(data, store_id=store_id(tensor), read_labels=StoreLabels(tensor))


@dataclass(frozen=True)
class StoreLabels:
    """Reads a store's labels. A method that cannot hold them may take them ``unread``."""

    tensor: Tensor

    def __call__(self) -> Labels:
        return self.tensor.labels

    @property
    def unread(self) -> Any:
        """None if the tensor has read them."""
        return unread_labels(self.tensor) if unread_label_bytes(self.tensor) else None


def cut_along(source: Source, slab_mode: int, session: Session) -> Source:
    """A temporary copy of ``source`` with another slab mode. Making it takes one read."""
    if isinstance(source, SparseSource):
        batches = stored_batches(source, entries_per_batch(len(source.shape), session))
        return sparse_source(SparseInput(source.shape, batches, source.dtype), slab_mode, session)
    data = DenseInput(as_array(source, session))
    return source_of(write_input(data, temporary_store(session), session, slab_mode=slab_mode))


def rearranged(source: Source, order: Sequence[int], rows: Rows, session: Session) -> Source:
    """``source.transpose(order)``, and then ``rows`` of each mode. Sparse data is sorted anew."""
    rows = [
        None if own is None or np.array_equal(own, np.arange(source.shape[mode])) else own
        for mode, own in zip(order, rows, strict=True)
    ]
    if list(order) == sorted(order) and all(own is None for own in rows):
        return source
    if isinstance(source, DenseSource):
        return RearrangedSource(source, order, rows)
    assert isinstance(source, SparseSource)
    shape, places = [source.shape[mode] for mode in order], {}
    for mode, own in enumerate(rows):
        if own is not None:
            places[mode] = np.full(shape[mode] + 1, -1)  # the last is for the rows that are -1
            places[mode][own], shape[mode] = np.arange(len(own)), len(own)

    def batches() -> Iterator[Batch]:
        for coords, values in stored_batches(source, entries_per_batch(len(order), session)):
            coords = coords[:, list(order)]
            for mode, own in places.items():
                coords[:, mode] = own[coords[:, mode]]
            kept = (coords >= 0).all(axis=1)
            yield (coords, values) if kept.all() else (coords[kept], values[kept])

    data = SparseInput(tuple(shape), batches(), source.dtype)
    on_disk = not (source.in_memory or source.private)
    return sparse_source(data, order.index(source.slab_mode), session, on_disk)


def temporary_store(session: Session) -> Location:
    return session.place().child("tensor.zarr")


def sparse_source(
    data: SparseInput, slab_mode: int, session: Session, from_file: bool = True, spared: int = 0
) -> SparseSource:
    """The entries, sorted: in memory if they are few, and otherwise in a temporary store.

    The sort leaves ``spared`` bytes of the budget alone.
    """
    # A sort this small is lost beside the interpreter, so that the one refusal is the plan's.
    memory = max(session.memory - session.held - spared, _SMALL_BYTES)
    entries = Entries(data, slab_mode, None, session.with_memory(memory))
    small = _SMALL_BYTES if session.stated_memory else session.memory // 16
    if entries.most_bytes <= small and not entries.is_remote:
        return entries.in_memory()
    if len(data.shape) == 1:  # no store holds a vector
        session.require(4 * entries.most_bytes, "Sorting the vector's entries")
        return entries.in_memory()
    names, labels = default_names(len(data.shape)), (None,) * len(data.shape)
    source = source_of(write_entries(entries, names, labels, temporary_store(session)))
    assert isinstance(source, SparseSource)
    # What was in memory is sent to workers, as an array is.
    source.private = not (from_file or entries.is_remote)
    return source


def _dense_source(
    data: DenseInput, names: tuple[str, ...], session: Session, from_file: bool
) -> Source:
    check_dtype(data.array.dtype)
    if is_zarr_array(data.array):
        return ZarrSource(data.array)
    if not isinstance(data.array, np.ndarray) and len(names) == 1:
        session.require(2 * data.shape[0] * data.array.dtype.itemsize, "Loading the vector")
        data, from_file = DenseInput(np.asanyarray(data.array[:])), True
    if not isinstance(data.array, np.ndarray):
        return _PendingCopy(data, names, session)
    source = array_source(data.array, from_file)
    source.held_bytes = data.array.nbytes if from_file and source.in_memory else 0
    return source


class _PendingCopy(DenseSource):
    """A lazy array, laid out as its temporary store will be, so that plans need not wait for it."""

    def __init__(self, data: DenseInput, names: tuple[str, ...], session: Session) -> None:
        array = data.array
        slab_mode = choose_slab_mode(array.shape, names, data.slab_mode, sparse=False)
        dtype = stored_dtype(own_dtype(array), None)
        super().__init__(array.shape, dtype, storage_order(len(names), slab_mode))
        self.chunks = store_chunks(self.extents, dtype, session)
        self.maps_files = not session.scratch_is_remote
        self.read_bytes = 0 if self.maps_files else 3 * math.prod(self.chunks) * dtype.itemsize
        self.least_budget = least_copy_budget(array)
        self._data, self._session = DenseInput(array), session

    @functools.cached_property
    def _copy(self) -> Source:
        path = temporary_store(self._session)
        return source_of(write_input(self._data, path, self._session, slab_mode=self.slab_mode))

    def prepared(self) -> Source:
        return self._copy

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        return self._copy.read(spans)
