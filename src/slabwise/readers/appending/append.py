"""``append``: new data, added to a store."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, NoRowsError, note
from slabwise.limits import check_shape
from slabwise.readers.appending import new_data
from slabwise.readers.appending.placing import Placement, in_store_terms, placement
from slabwise.readers.appending.writing import add_cells, add_entries, merge_segments
from slabwise.readers.formats import is_store
from slabwise.readers.inputs import DenseInput, Input, SparseInput
from slabwise.readers.options import Options
from slabwise.readers.storing.record import (
    files_of,
    fingerprints,
    ingest_record,
    marked,
    remembered_options,
    starts_as,
    text_starts,
)
from slabwise.readers.storing.relabelling import relabelled
from slabwise.store.header import Attributes
from slabwise.store.location import Location, PathLike, locate
from slabwise.store.segments import growing
from slabwise.store.tensor import Tensor, open_tensor, store_id

_SLICE_BYTES = 160  # the store's index, and the offsets of each source that is read


def append(
    store: Tensor | PathLike,
    source: Any,
    *,
    labels: Mapping[Any, Any] | Sequence[Any] | None = None,
    again: bool = False,
    engine: Engine | None = None,
    **options: Any,
) -> Tensor:
    """Add new data to a store, at a cost in proportion to that data.

    A dense store takes new slices along its slab mode. A sparse one also takes new labels in any
    mode, and late events for cells that it has, which are summed. Modes are matched by name and
    indices by label. Labels that are there keep their indices, and new ones follow them.

    The store changes in one step or not at all. A `Tensor` that was opened before, and a fit that
    is running, go on seeing the store as it was.

    Parameters
    ----------
    store : Tensor, path or URL
        What `ingest` or `save_tensor` wrote.
    source : tensor, iterator, or whatever `ingest` reads
        The new data, or one slice of it. Slices with no labels follow the store's last, except
        that coordinate text has the indices of the whole tensor.
    labels : dict, optional
        By mode, labels for new data that brings none, such as the dates of an array's slices.
    again : bool
        Take a file, a DataFrame or a store even if its content has been added before.
    engine : Engine, optional
        The memory budget, threads and scratch folder to use.
    **options
        How to read a file or a table, as for `ingest`. By default, as the store was ingested.

    Returns
    -------
    Tensor
        The grown store.

    Examples
    --------
    >>> import pandas as pd
    >>> monday = pd.DataFrame({"shop": ["b", "c"], "day": [1, 1], "sold": [1, 2]})
    >>> tuesday = pd.DataFrame({"shop": ["a", "b"], "day": [2, 1], "sold": [5, 3]})
    >>> _ = sw.ingest(monday, "shops.zarr", modes=["shop", "day"], value="sold")
    >>> tensor = sw.append("shops.zarr", tuesday)
    >>> tensor.labels[0].tolist(), tensor.to_numpy().tolist()
    (['b', 'c', 'a'], [[4, 0], [2, 0], [0, 5]])
    """
    location = locate(store.path if isinstance(store, Tensor) else store)
    open_tensor(location)  # which refuses all else, before anything is written there
    try:
        return _append(location, source, labels, again, engine, options)
    except NoRowsError:
        note(f"The new table has no rows, so {location} stays as it is.")
        return open_tensor(location)


def _append(
    location: Location,
    source: Any,
    labels: Any,
    again: bool,
    engine: Engine | None,
    options: dict[str, Any],
) -> Tensor:
    with open_session(engine) as session, growing(location) as growth:
        tensor, header = Tensor(growth.before), growth.header
        source = open_tensor(source) if is_store(source) else source
        record = header.setdefault("ingest", {"options": {}, "files": []})
        given = _checked_options(options, tensor, header)
        _record_content(source, record["options"] | given, again, header)
        data = _read(source, tensor, header, given, session, engine)
        data, placed = _placed(data, tensor, record, given, labels, session)
        session.require(_SLICE_BYTES * placed.shape[tensor.slab_mode], "The index of the slices")
        header["shape"] = list(placed.shape)
        if isinstance(data, DenseInput):
            add_cells(growth, tensor, data, placed, session)
        else:
            add_entries(growth, tensor, data, placed, session)
        merge_segments(growth, session)
        growth.add_labels(tensor.labels, placed.labels)
    return Tensor(header)


def _checked_options(options: dict[str, Any], tensor: Tensor, header: Attributes) -> dict[str, Any]:
    """Those that say how to read. What the values mean was settled by the first ingest."""
    given = {name: value for name, value in options.items() if value is not None}
    readable = {field.name for field in fields(Options)} - {"inherited", "day_first", "stacked"}
    for name in sorted(set(given) - readable):
        if not _is_as_stored(name, given.pop(name), tensor):
            raise InputError(
                f"append takes no {name}={options[name]!r:.60}. The store keeps its modes, slab "
                f"mode and dtype, and the options for reading are {', '.join(sorted(readable))}."
            )
    Options(**given)
    own = remembered_options(header)
    stated = {"transform": tensor.transform, "aggregate": own.get("aggregate", "sum")}
    is_raw = tensor.dtype.kind != "f" and given.get("transform", "binary") != "binary"
    for name, value in stated.items():
        is_known = own or (name == "transform" and (value or is_raw))
        if is_known and given.get(name, value) != value:
            raise InputError(
                f"The store was ingested with {name}={value!r}, so it cannot take data with "
                f"{name}={given[name]!r}. Leave it out, or ingest all of the data afresh."
            )
    if "transform" in given and tensor.is_sparse:
        header["transform"] = given["transform"]
    return given


def _is_as_stored(name: str, value: Any, tensor: Tensor) -> bool:
    """So that the options of the first ``ingest`` may be passed again as they were."""
    mode = tensor.slab_mode
    if name == "slab_mode":
        return value in (mode, mode - tensor.ndim, tensor.mode_names[mode])
    if name == "mode_names":
        return np.array_equal(value, tensor.mode_names)
    return name == "dtype" and check_dtype(value, "The requested dtype") == tensor.dtype


def _record_content(source: Any, options: dict[str, Any], again: bool, header: Attributes) -> None:
    """Refuse what has gone in before."""
    record, files = header["ingest"], files_of(source)
    cure = "To count it twice, pass again=True or --again."
    marks = [store_id(source)] if isinstance(source, Tensor) else fingerprints(source, files)
    known = {*record["files"], *header["earlier_ids"]}
    for mark, what in zip(marks, [*map(str, files or ())] or ["this data"], strict=False):
        if mark in known and not again:
            raise InputError(f"{header.location} already holds {what}, or a copy of it. {cure}")
    record["files"] += sorted(set(marks) - set(record["files"]))
    for file, start in text_starts(files, options):
        if not starts_as(start, record.get("starts", [])):
            record.setdefault("starts", []).extend(marked(start))
        elif not again:
            raise InputError(
                f"{file} starts with the rows of an earlier file of {header.location}, so it may "
                f"be a copy or a log that has grown. Pass only the new rows. {cure}"
            )


def _read(
    source: Any,
    tensor: Tensor,
    header: Attributes,
    given: dict[str, Any],
    session: Session,
    engine: Engine | None,
) -> Input:
    """The new data, with the store's count of modes, and dense or sparse as the store is."""
    own = remembered_options(header)
    data = new_data.read_files(source, tensor, own, given, session)
    if data is None:
        data = new_data.read_objects(source, tensor, given, session, engine)
    if len(data.shape) == tensor.ndim - 1 and "modes" not in data.settled:
        data = new_data.as_one_slice(data, source, tensor, session)
    check_shape(data.shape)
    if isinstance(data, DenseInput):
        if not tensor.is_sparse:
            return data
        data = new_data.as_entries(data, session)
    elif not tensor.is_sparse:
        raise InputError(
            f"{header.location} is dense, and the new data is sparse or a table. Pass a dense "
            "array, with NaN in the cells that were not measured."
        )
    _check_buckets(own, data)
    if isinstance(source, Tensor):
        data = new_data.as_sums(data, source.transform, header.get("transform"))
    return replace(data, aggregate=(own | given).get("aggregate", "sum"))


def _placed(
    data: Input,
    tensor: Tensor,
    record: dict[str, Any],
    given: dict[str, Any],
    labels: Any,
    session: Session,
) -> tuple[Input, Placement]:
    """A store that has no ``record`` of its options learns them from the first that it is given."""
    settled = data.settled
    buckets = [settled.get("bucket", {}).get(name) for name in data.mode_names or ()]
    is_as_recorded = "modes" in record["options"] and "modes" in settled and "modes" not in given
    data, order = in_store_terms(data, tensor, by_position=is_as_recorded)
    if not record["options"]:
        record["options"] = ingest_record(None, given, data, None)["options"]
        if "modes" in settled:
            record["options"]["modes"] = [settled["modes"][axis] for axis in order]
    if "day_first" in settled:
        record["options"]["day_first"] = settled["day_first"]
    if "stacked" in settled and labels is not None:  # which go before the files' names
        data = replace(data, labels=(None, *(data.labels or ())[1:]))
    data = relabelled(data, None, labels, False, session)
    placed = placement(tensor, data, order, buckets)
    check_shape(placed.shape)
    return data, placed


def _check_buckets(own: dict[str, Any], data: SparseInput) -> None:
    before, now = (list(each.get("bucket", {}).values()) for each in (own, data.settled))
    if "modes" in own and "modes" in data.settled and sorted(before) != sorted(now):
        raise InputError(
            f"The store was ingested with bucket={own.get('bucket')}, so it cannot take data with "
            f"bucket={data.settled.get('bucket')}. Leave it out, or ingest all of the data afresh."
        )
