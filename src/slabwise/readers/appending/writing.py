"""The segments that an append writes: one of new data, and perhaps one that merges older ones."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.kernels.survey import Survey, merge_surveys
from slabwise.readers.appending.merging import Merger
from slabwise.readers.appending.placing import Placement
from slabwise.readers.describing import LossyCastError, cast, stored_dtype
from slabwise.readers.inputs import Batch, DenseInput, SparseInput
from slabwise.readers.opening import open_input, rearranged, sparse_source
from slabwise.readers.routing import as_array, stored_batches
from slabwise.readers.storing.copying import copy_array, own_dtype
from slabwise.store.joined import some_slices, survey_entries
from slabwise.store.segments import Growth, Written
from slabwise.store.sources import DenseSource, Source, SparseSource
from slabwise.store.sparse import SparseWriter
from slabwise.store.tensor import Tensor, source_of

_MANY_ENTRIES = 1 << 20
_NOTHING = Survey(total=0.0)


def add_cells(
    growth: Growth, tensor: Tensor, data: DenseInput, placed: Placement, session: Session
) -> None:
    """New slices for a dense store."""
    mode, before, array = tensor.slab_mode, source_of(tensor), data.array
    picks = [None if n == mode or r is None else np.argsort(r) for n, r in enumerate(placed.rows)]
    if placed.order != tuple(range(tensor.ndim)) or any(own is not None for own in picks):
        source = open_input(DenseInput(array), session).source.prepared()
        array = as_array(rearranged(source, placed.order, picks, session), session)
    write = functools.partial(_write_cells, growth, array, session)
    written = _in_narrowest(write, growth, tensor, own_dtype(array))
    growth.add_segment(np.arange(tensor.shape[mode], placed.shape[mode]), written, is_news=True)
    found = written.survey
    if found.missing is not None:
        shifts = (tensor.shape[mode] * (n == mode) for n in range(tensor.ndim))
        found = found._replace(missing=tuple(map(sum, zip(found.missing, shifts, strict=True))))
    growth.set_totals(math.prod(placed.shape), merge_surveys(before.survey or _NOTHING, found))


def add_entries(
    growth: Growth, tensor: Tensor, data: SparseInput, placed: Placement, session: Session
) -> None:
    """New entries for a sparse store."""
    before, length = source_of(tensor), tensor.shape[tensor.slab_mode]
    batches = (_placed_batch(batch, placed) for batch in data.batches)
    raw = replace(data, shape=placed.shape, batches=batches, labels=placed.labels, transform=None)
    new = sparse_source(raw, tensor.slab_mode, session)
    late = np.flatnonzero(np.diff(new.offsets[: length + 1]))
    slices = np.append(late, np.arange(length, new.extents[0]))
    if not len(slices):
        raise InputError("The new data has no entries and no new slices. Check it.")
    old = some_slices(before, late) if len(late) else None
    header, n_old = growth.header, 0 if old is None else old.n_cells
    holds_means = data.aggregate == "mean"
    merger = Merger(
        old, some_slices(new, slices), slices, placed.labels, header.get("transform"), holds_means
    )

    def write(dtype: np.dtype) -> Written:
        entries = merger.entries(_step(before, session))
        return _write_entries(growth, entries, len(slices), n_old + new.n_cells, dtype, session)

    written = _in_narrowest(write, growth, tensor, new.dtype)
    growth.add_segment(slices, written, is_news=True)
    removed = _NOTHING if old is None else old.survey
    found = _replaced(growth, before.survey or _NOTHING, removed, written.survey)
    growth.set_totals(tensor.nnz - n_old + int(written.offsets[-1]), found)
    if n_old > max(tensor.nnz // 2, 8 * new.n_cells, _MANY_ENTRIES):
        note(
            f'Most slices along "{tensor.mode_names[tensor.slab_mode]}" got new entries, so they '
            "were written again. Appends are quick along the slab mode: copy the store with "
            "save_tensor(..., slab_mode=...), and name the mode that grows."
        )
    elif len(late) and data.is_indexed:
        note(f"By their indices, entries were added to {len(late):,} of the store's own slices.")


def merge_segments(growth: Growth, session: Session) -> None:
    """Keep the segments few, so that a sweep is as fast as over a store written at once."""
    if not len(slices := growth.slices_to_merge()):
        return
    source = some_slices(growth.source(), slices)
    if isinstance(source, DenseSource):
        written = _write_cells(growth, as_array(source, session), session, source.dtype)
    else:
        batches = stored_batches(source, _step(source, session))
        entries = ((coords[:, list(source.modes)], values) for coords, values in batches)
        written = _write_entries(
            growth, entries, len(slices), source.n_cells, source.dtype, session
        )
    growth.add_segment(slices, written, is_news=False)


def _in_narrowest(
    write: Callable[[np.dtype], Written], growth: Growth, tensor: Tensor, own: np.dtype
) -> Written:
    """``write`` in the store's dtype. One of integers is widened if the new values need it."""
    own, dtype = stored_dtype(own, None), tensor.dtype
    if "dtype" in growth.header["ingest"]:  # the user chose it
        return write(dtype)
    if dtype.kind == "f":
        if own.kind == "f" and own.itemsize > dtype.itemsize:
            note(f"The new values are rounded from {own} to the store's {dtype}.")
        return write(dtype)
    *narrow, widest = dict.fromkeys(
        [dtype, np.result_type(dtype, own), np.result_type(dtype, own, np.int64), np.dtype(float)]
    )
    for dtype in narrow:
        with suppress(LossyCastError):
            return write(dtype)
    return write(widest)


def _write_cells(growth: Growth, array: Any, session: Session, dtype: np.dtype) -> Written:
    header = growth.header
    written, found = copy_array(array, header["slab_mode"], dtype, growth.new_place(), session)
    written.write_metadata(header["mode_names"])
    return Written(dtype, written.chunks, np.arange(written.shape[0] + 1), found)


def _placed_batch(batch: Batch, placed: Placement) -> Batch:
    coords = batch[0][:, list(placed.order)].astype(np.int64, copy=False)
    for mode, rows in enumerate(placed.rows):
        if rows is not None:
            coords[:, mode] = rows[coords[:, mode]]
    return coords, batch[1]


def _step(source: Source, session: Session) -> int:
    """Entries to take at a time. Merging holds about 16 numbers for each, and its coordinates."""
    return max(min(session.memory // 4 // (128 + 32 * len(source.shape)), 1 << 17), 1024)


def _write_entries(
    growth: Growth,
    entries: Iterable[Batch],
    n_slices: int,
    most_entries: int,
    dtype: np.dtype,
    session: Session,
) -> Written:
    """Write sorted entries, with coordinates in storage order."""
    ndim = len(growth.header["shape"])
    writer = SparseWriter(growth.new_place(), ndim, dtype, most_entries, session.memory // 16)
    offsets = np.zeros(n_slices + 1, np.int64)

    def counted() -> Iterator[Batch]:
        for coords, sums in entries:
            counts = np.bincount(coords[:, 0] - (first := int(coords[0, 0])))
            offsets[first + 1 : first + 1 + len(counts)] += counts
            yield coords[:, 1:], cast(sums, dtype)

    found, _ = writer.finish(writer.write(counted()))
    writer.write_offsets(n_slices, [(np.arange(n_slices), offsets[1:])])
    found = merge_surveys(_NOTHING, found)
    return Written(dtype, [writer.chunk_entries], np.cumsum(offsets, out=offsets), found)


def _replaced(growth: Growth, before: Survey, removed: Survey, added: Survey) -> Survey:
    """The store's survey, once some of its entries have made way for others."""
    share = removed.norm / before.norm if before.norm else 0.0
    kept = before.norm * math.sqrt(max(1 - share**2, 0))
    if (norm := math.hypot(kept, added.norm)) >= before.norm / 8:
        return Survey(norm, total=before.total - removed.total + added.total)
    whole = growth.source()  # the difference has lost too many digits
    assert isinstance(whole, SparseSource)
    return survey_entries(whole)
