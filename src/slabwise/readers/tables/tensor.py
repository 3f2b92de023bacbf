"""A table as a sparse tensor: a mode for each column of ids."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_mode
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.limits import MAX_ORDER
from slabwise.lookup import labels_text
from slabwise.readers.describing import held_labels
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.readers.options import Options
from slabwise.readers.tables.parts import Part, find_column, list_columns, plain_name
from slabwise.readers.tables.scanning import Scan
from slabwise.readers.tables.table import open_table, read_rows
from slabwise.readers.tables.times import Bucket, TimeColumn, counts_time, note_holes
from slabwise.store.labels import ShelvedLabels

_UNLISTED = (
    " A fit takes the cells of dropped rows for zeros. If they were not measured, fit with "
    'missing="unlisted" or --missing unlisted.'
)


def read_table(source: list[File] | Any, options: Options, workspace: Workspace) -> SparseInput:
    given: Any = options.modes
    if isinstance(given, str):
        given = given.split(",")
    modes = list(given) if isinstance(given, Iterable) else []
    values = [] if options.value is None or options.value is False else [options.value]
    parts = open_table(source, options, workspace, [*modes, *values])
    if not 2 <= len(modes) <= MAX_ORDER:
        raise InputError(
            f"{parts[0].name} is a table. Name 2 to {MAX_ORDER} of its columns as the modes, with "
            "ingest(..., modes=[...]) or slabwise ingest --modes a,b,c. "
            f"Choose from: {list_columns(parts[0])}."
        )
    if options.aggregate == "mean" and not values:
        raise InputError('aggregate="mean" needs values. Name their column with value= or --value.')
    used = [find_column(parts[0], name) for name in modes]
    times = _time_columns(options, [parts[0].columns[at] for at in used])
    rows = read_rows(
        parts, modes, values, workspace, options.drop_missing, times=times, gap_advice=_UNLISTED
    )
    labels, places = list(rows.labels), {}
    for mode, (own, name) in enumerate(zip(rows.labels, rows.names, strict=False)):
        if mode in times:
            own = held_labels(own, name, workspace)
            labels[mode], places[mode] = _buckets(own, times[mode], workspace)
        elif not isinstance(own, ShelvedLabels) or (
            8 * own.n_bytes < workspace.memory and counts_time(own.runs[0][:1], name)
        ):
            note_holes(held_labels(own, name, workspace), name)
    settled: dict[str, Any] = {"modes": list(map(str, modes))}
    settled |= {"value": str(values[0])} if values else {}
    if times:
        settled["bucket"] = {each.name: each.bucket.freq for each in times.values()}
    if shown := {
        plain_name(x.name): x.day_first for x in times.values() if x.day_first is not None
    }:
        settled["day_first"] = shown

    def spelling(mode: int) -> np.ndarray:
        return _spelling(parts, modes[mode], held_labels(labels[mode], rows.names[mode], workspace))

    return SparseInput(
        shape=tuple(map(len, labels)),
        batches=rows.batches.then(partial(_in_buckets, places)),
        dtype=rows.dtypes[0] if values else np.dtype(np.int64),
        mode_names=rows.names[: len(modes)],
        labels=tuple(labels),
        counting=not values,
        slab_mode=min(times) if len(times) == 1 else None,
        all_distinct_note=_forgotten_value(parts[0], used) if options.value is None else None,
        settled=settled,
        spelling=spelling if all(part.is_text for part in parts) else None,
    )


def _spelling(parts: list[Part], name: Any, labels: np.ndarray) -> np.ndarray:
    """The text of each float, from one more trip over its column."""
    texts: dict[float, str] = {}
    for run in Scan(parts, [name], [], drop_missing=True):
        for text in map(str, run.ids[0].ids):
            with suppress(ValueError):  # in a row that was dropped
                texts.setdefault(float(text.replace(",", ".")), text)
    return np.array([texts[label] for label in labels], object)


def _time_columns(options: Options, names: list[str]) -> dict[int, TimeColumn]:
    bucket, day_first = options.bucket, options.day_first or {}
    if bucket is not None and not isinstance(bucket, Mapping):
        raise InputError(
            f'bucket must be a dict by mode, such as {{"{names[0]}": "1D"}}, not {bucket!r:.60}.'
        )
    columns, spelt = {}, {plain_name(name): name for name in names}
    for key, freq in (bucket or {}).items():
        is_loose = isinstance(key, str) and key not in names
        mode = check_mode(
            spelt.get(plain_name(key), key) if is_loose else key, names, "bucket's key"
        )
        columns[mode] = TimeColumn(
            names[mode], Bucket(freq), day_first.get(plain_name(names[mode]))
        )
    return columns


def _buckets(
    labels: np.ndarray, column: TimeColumn, workspace: Workspace
) -> tuple[np.ndarray, np.ndarray]:
    """Every bucket from the first to the last, and the position among them of each label."""
    starts, name = column.starts(pd.Index(labels, dtype=labels.dtype)), quoted(column.name)
    if starts is None:
        raise InputError(
            f"Dates such as {quoted(labels[-1])} in column {name} may have the day or the month "
            "first. Write them as 2024-01-31, or pass a DataFrame in which they are parsed."
        )
    if np.isnat(starts).any():
        raise InputError(f"{labels_text(labels[np.isnat(starts)])} in column {name} is no time.")
    ends = np.array([starts.min(), starts.max()])
    count = column.bucket.count(*ends)
    what = f"Column {name}, with {count:,} buckets between {labels_text(ends)},"
    workspace.require(64 * count, what, ", or take longer buckets, or correct stray times")
    buckets = column.bucket.between(*ends)
    return buckets, np.searchsorted(buckets, starts)


def _in_buckets(places: dict[int, np.ndarray], batch: Batch) -> Batch:
    for mode, own in places.items():
        batch[0][:, mode] = own[batch[0][:, mode]]
    return batch


def _forgotten_value(part: Part, used: list[int]) -> str | None:
    for at, name in enumerate(part.columns):
        if name and at not in used and part.is_numeric(at):
            return (
                f"Each row of {part.name} is a cell of its own, so every count is 1. If a column "
                f"such as {quoted(name)} holds the values, name it with value= or --value."
            )
    return None
