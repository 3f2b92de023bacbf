"""Whatever a user appends, read as the store was, and with as many modes as it has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine
from slabwise.engine.windows import BoxReader
from slabwise.errors import InputError
from slabwise.readers.appending.merging import untransformed
from slabwise.readers.describing import (
    check_labels,
    names_and_labels,
    with_new_mode,
)
from slabwise.readers.files.paths import names_files
from slabwise.readers.formats import read_file, table_source
from slabwise.readers.inputs import Batch, DenseInput, Input, SparseInput
from slabwise.readers.objects import axes_of, entries_per_batch, is_data_frame, pandas_cells
from slabwise.readers.opening import open_input, temporary_store
from slabwise.readers.options import Options
from slabwise.readers.routing import read_tensor, stored_input
from slabwise.readers.storing.copying import computed
from slabwise.readers.storing.saving import save_tensor
from slabwise.store.boxes import whole
from slabwise.store.labels import default_names
from slabwise.store.tensor import Tensor


def read_files(
    source: Any, tensor: Tensor, own: Mapping[str, Any], given: Mapping[str, Any], session: Session
) -> Input | None:
    """A file or a table, by the store's ``own`` options and those given. None for all else."""
    if not (names_files(source) or (is_data_frame(source) and tensor.is_sparse)):
        return None
    options = {**own, **given}
    is_labelled = tensor.is_sparse and all(labels is not None for labels in tensor.labels)
    if "modes" not in options and is_labelled and table_source(source) is not None:
        if "value" not in options:
            raise InputError(
                "The store does not record how it was ingested. This once, name the column of "
                "values with value= or --value, or count rows with value=False or --no-value, and "
                "give the store's transform if it has one."
            )
        options["modes"] = tensor.mode_names
    options["inherited"] = frozenset(own) - set(given)
    data = read_file(source, session, **options)
    if len(data.shape) > tensor.ndim and options.pop("stacked", None):  # a file of several slices
        return read_file(source, session, **options)
    return data


def read_objects(
    source: Any, tensor: Tensor, given: Mapping[str, Any], session: Session, engine: Engine | None
) -> Input:
    """A tensor of any library, or an iterator of slices."""
    Options(**given).only(("transform", "aggregate") * tensor.is_sparse, "this tensor")
    if isinstance(source, Iterator) and not hasattr(source, "shape"):
        scratch: Any = temporary_store(session)
        source = save_tensor(source, scratch, slab_mode=tensor.slab_mode, engine=engine)
    elif is_data_frame(source) and (axes := axes_of(source)) is not None:
        return DenseInput(pandas_cells(source), *axes)
    data = read_tensor(source, session)
    return stored_input(data, session) if isinstance(data, Tensor) else data


def as_sums(data: SparseInput, own: str | None, wanted: str | None) -> SparseInput:
    """Entries that have had the transform ``own``, as they were before it."""
    if own is None:
        return data
    if own != wanted:
        raise InputError(
            f'The new data has the transform "{own}", and the store has '
            f"{'none' if wanted is None else repr(wanted)}. Append the file that it came from."
        )
    batches = ((coords, untransformed(values, own)) for coords, values in data.batches)
    return replace(data, batches=batches)


def as_one_slice(data: Input, source: Any, tensor: Tensor, session: Session) -> Input:
    """Data that lacks the slab mode. A DataArray's scalar coordinate of that name is its label."""
    mode, (own, labels) = tensor.slab_mode, names_and_labels(data)
    name, mark = tensor.mode_names[mode], None
    if isinstance(coords := getattr(source, "coords", None), Mapping) and name in coords:
        (mark,) = check_labels([np.atleast_1d(coords[name].to_numpy())], [1], [name])
    if name in own and name not in default_names(len(own)):
        raise InputError(
            f"The new data has the modes {', '.join(data.mode_names or ())}, but the store has "
            f'{", ".join(tensor.mode_names)}. Only its slab mode, "{name}", may be left out.'
        )
    names, labels = with_new_mode(own, labels, mode, name, mark)
    described: dict[str, Any] = {"mode_names": names, "labels": labels}
    if isinstance(data, SparseInput):
        batches = ((np.insert(at, mode, 0, axis=1), values) for at, values in data.batches)
        shape = (*data.shape[:mode], 1, *data.shape[mode:])
        return replace(data, shape=shape, batches=batches, is_indexed=False, **described)
    cells = data.array
    if not isinstance(cells, np.ndarray):
        session.require(4 * int(np.prod(data.shape)) * cells.dtype.itemsize, "Reading the slice")
        cells = computed(cells[whole(data.shape)])
    return DenseInput(cells[(slice(None),) * mode + (None,)], **described)


def as_entries(data: DenseInput, session: Session) -> SparseInput:
    """The cells that are not 0."""
    source = open_input(DenseInput(data.array), session).source.prepared()
    reader = BoxReader(source, entries_per_batch(len(data.shape), session))

    def batches() -> Iterator[Batch]:
        for box, cells in reader.parts(whole(source.extents)):
            coords = np.argwhere(cells) + np.array([side.start for side in box])
            yield coords[:, np.argsort(source.modes)], cells[cells != 0]

    return SparseInput(data.shape, batches(), source.dtype, data.mode_names, data.labels)
