"""``save_tensor``: any tensor, written as a store."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from slabwise.checks import check_mode
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import Workspace
from slabwise.kernels.survey import Survey
from slabwise.limits import check_shape
from slabwise.readers.describing import (
    check_labels,
    check_names,
    choose_slab_mode,
    names_and_labels,
    stored_dtype,
)
from slabwise.readers.inputs import Input, SparseInput
from slabwise.readers.routing import read_tensor, stored_input
from slabwise.readers.storing.copying import copy_array, own_dtype
from slabwise.readers.storing.entries import Entries
from slabwise.readers.storing.slices import Slices
from slabwise.store import dense, sparse
from slabwise.store.chunks import ChunkedArray
from slabwise.store.labels import Labels, finish_labels, write_labels
from slabwise.store.location import Location, PathLike
from slabwise.store.tensor import Tensor, open_tensor, record_of, unread_label_bytes
from slabwise.store.writing import check_destination, new_store

_COPYING_BYTES = 32 << 20  # ample for a sort, or for a few chunks


def save_tensor(
    source: Any,
    path: PathLike,
    *,
    slab_mode: int | str | None = None,
    mode_names: Sequence[str] | None = None,
    labels: Sequence[Any] | Mapping[Any, Any] | None = None,
    dtype: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Tensor:
    """Write a tensor as a store, within the engine's memory budget.

    The store appears only once it is whole. Sparse input gives a sparse store, with its
    duplicates summed.

    Parameters
    ----------
    source : tensor or iterator
        A tensor of order 2 or more, anything with ``shape``, ``dtype`` and slicing, or an
        iterator of dense slices along the slab mode. Slices that are DataFrames or DataArrays are
        aligned with the first by name and label.
    path : str or path
        A folder or an fsspec URL.
    slab_mode : int or str, optional
        The mode along which the store is cut. By default the last, unless that is a poor cut.
    mode_names : list of str, optional
        By default the source's own, or else ``mode_0``, ``mode_1`` and so on.
    labels : list or dict, optional
        For each mode, None or a label for every index: numbers, dates or strings. A mode that
        a dict leaves out keeps the source's own.
    dtype : data-type, optional
        The type to store values in. By default the source's.
    overwrite : bool
        Replace a Slabwise store that is already at ``path``. Nothing else is ever replaced.
    engine : Engine, optional
        The memory budget, threads and scratch folder to use.

    Examples
    --------
    >>> frames = (np.full((4, 5), day) for day in range(3))
    >>> sw.save_tensor(frames, "frames.zarr", mode_names=["y", "x", "day"]).shape
    (4, 5, 3)
    """
    with open_session(engine) as workspace:
        target = check_destination(path, overwrite)
        if isinstance(source, Iterator) and not hasattr(source, "shape"):
            with new_store(target, dense.KIND, overwrite=overwrite) as draft:
                _write_slices(source, slab_mode, mode_names, labels, dtype, draft, workspace)
            return open_tensor(target)
        data = read_tensor(source, workspace)
        left: Workspace = workspace
        record = None
        if isinstance(data, Tensor):
            left, record = _beside_labels(data, workspace), record_of(data)
            data = stored_input(data, left)
        check_shape(data.shape)
        names = check_names(data.mode_names if mode_names is None else mode_names, len(data.shape))
        own = data.labels
        own = own if labels is None else check_labels(labels, data.shape, names, own)
        data = replace(data, mode_names=names, labels=own)
        return write_input(
            data,
            target,
            left,
            slab_mode=slab_mode,
            dtype=dtype,
            overwrite=overwrite,
            record=record,
        )


def _beside_labels(tensor: Tensor, workspace: Workspace) -> Workspace:
    """What the budget leaves for a store's copy, once its labels are read and written again."""
    if (labels := 2 * unread_label_bytes(tensor)) <= _COPYING_BYTES // 8:
        return workspace
    workspace.require(labels + _COPYING_BYTES, "Copying the labels")
    return workspace.with_memory(workspace.memory - labels)


def write_input(
    data: Input,
    path: PathLike | Location,
    workspace: Workspace,
    *,
    slab_mode: int | str | None = None,
    dtype: Any = None,
    overwrite: bool = False,
    record: Mapping[str, Any] | None = None,
) -> Tensor:
    """Write what a reader found. ``record`` holds attributes that say how it came about."""
    check_shape(data.shape)
    names, labels = names_and_labels(data)
    if slab_mode is None:
        slab_mode = data.slab_mode
    mode = choose_slab_mode(data.shape, names, slab_mode, sparse=isinstance(data, SparseInput))
    if isinstance(data, SparseInput):
        entries = Entries(data, mode, dtype, workspace)
        return write_entries(entries, names, labels, path, overwrite=overwrite, record=record)
    dtype = stored_dtype(own_dtype(data.array), dtype)
    with new_store(path, dense.KIND, overwrite=overwrite) as draft:
        draft[1].update(record or {})
        _finish_dense(
            *copy_array(data.array, mode, dtype, draft[0], workspace), names, labels, draft
        )
    return open_tensor(path)


def write_entries(
    entries: Entries,
    names: Sequence[str],
    labels: Labels,
    path: PathLike | Location,
    *,
    overwrite: bool = False,
    record: Mapping[str, Any] | None = None,
) -> Tensor:
    with new_store(path, sparse.KIND, overwrite=overwrite) as (location, attributes):
        found, nnz = entries.write(location, names, labels)
        attributes |= record or {}
        attributes |= dense.tensor_attributes(entries.shape, entries.slab_mode, nnz, found)
        attributes |= finish_labels(location, names, labels)
    return open_tensor(path)


def _write_slices(
    items: Iterator[Any],
    slab_mode: Any,
    mode_names: Any,
    labels: Any,
    dtype: Any,
    draft: tuple[Location, dict[str, Any]],
    workspace: Workspace,
) -> None:
    slices = Slices(items, dtype)
    names = check_names(mode_names, len(slices.shape) + 1)
    mode = check_mode(-1 if slab_mode is None else slab_mode, names, "slab_mode")
    check_shape((*slices.shape[:mode], 1, *slices.shape[mode:]))
    array, found = slices.write(mode, draft[0], workspace)
    own_names, own_labels = slices.description(mode)
    names = own_names if mode_names is None else names
    _finish_dense(
        array, found, names, check_labels(labels, array.own_shape, names, own_labels), draft
    )


def _finish_dense(
    array: ChunkedArray,
    found: Survey,
    names: Sequence[str],
    labels: Labels,
    draft: tuple[Location, dict[str, Any]],
) -> None:
    location, attributes = draft
    array.write_metadata(names)
    attributes |= dense.tensor_attributes(
        array.own_shape, array.order[0], math.prod(array.shape), found
    )
    attributes |= write_labels(location, names, labels)
