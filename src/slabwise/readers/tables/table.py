"""The one table reader: any source, as columns of ids and columns of numbers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError, note
from slabwise.readers.inputs import Batch
from slabwise.readers.options import Options
from slabwise.readers.paths import is_parquet
from slabwise.readers.spool import Spool
from slabwise.readers.tables.frames import Frame
from slabwise.readers.tables.numbering import Distinct, Numbering
from slabwise.readers.tables.parts import MAX_COLUMNS, Chunk, Part, find_column
from slabwise.readers.text import quoted

_TABLE_OPTIONS = ("modes", "value", "transform", "drop_missing")
_DROP = "drop such rows with drop_missing=True or --drop-missing"


@dataclass(frozen=True)
class Rows:
    """The chosen columns of every row that was kept, in the table's order.

    ``batches`` is read once. Each is the ids as positions in ``labels``, ``(n, n_ids)`` uint32,
    and the numbers, ``(n, n_numbers)`` float64 and finite. ``names`` are those of the ids and then
    the numbers, as the table spells them. ``dtypes`` are the types that the numbers came in.
    """

    names: tuple[str, ...]
    labels: tuple[np.ndarray, ...]
    dtypes: tuple[np.dtype, ...]
    n_rows: int
    n_dropped: int
    batches: Iterator[Batch]


def open_table(
    source: list[Path] | Any, options: Options, workspace: Workspace, expected: Sequence[Any] = ()
) -> list[Part]:
    """The parts of a DataFrame, or of files from ``find_files``. Only their headers are read.

    The column names ``expected`` help to tell a text file's header from a title above it.
    """
    parts: list[Part] = []
    if not isinstance(source, list):
        options.only(_TABLE_OPTIONS, "a DataFrame")
        parts.append(Frame(source, workspace))
    else:
        from slabwise.readers.tables.delimited import DelimitedFile
        from slabwise.readers.tables.parquet import ParquetFile

        for path in source:
            if is_parquet(path):
                options.only(_TABLE_OPTIONS, f"the Parquet file {path}")
                parts.append(ParquetFile(path, workspace))
            else:
                options.only((*_TABLE_OPTIONS, "encoding", "decimal"), f"the table {path}")
                parts.append(DelimitedFile(path, options, expected, workspace))
    for part in parts:
        if len(part.columns) > MAX_COLUMNS:
            raise InputError(
                f"{part.name} has {len(part.columns):,} columns, and the limit is "
                f"{MAX_COLUMNS:,}. Save only the columns that you need."
            )
    return parts


def read_rows(
    parts: list[Part],
    ids: Sequence[Any],
    numbers: Sequence[Any],
    workspace: Workspace,
    drop_missing: bool = False,
) -> Rows:
    """Parse the columns named in ``ids`` and ``numbers``, once, in bounded memory."""
    positions = [_positions(part, [*ids, *numbers]) for part in parts]
    names = tuple(parts[0].columns[at] for at in positions[0])
    numberings = [Numbering(name) for name in names[: len(ids)]]
    spool, n_rows, n_dropped = Spool(workspace, workspace.memory // 8), 0, 0
    for part, columns in zip(parts, positions, strict=True):
        for chunk in part.chunks(columns[: len(ids)], columns[len(ids) :]):
            found = [each.split(cells) for each, cells in zip(numberings, chunk.ids, strict=True)]
            keep = _whole_rows(part, columns, chunk, found, drop_missing)
            n_kept = int(keep.sum())
            n_rows, n_dropped = n_rows + n_kept, n_dropped + len(keep) - n_kept
            if n_kept:
                spool.add(_batch(numberings, found, chunk.numbers, keep))
                _check_room(numberings, workspace)
    where = parts[0].name + (f" and {len(parts) - 1:,} more file(s)" if len(parts) > 1 else "")
    if not n_rows:
        without = " without a missing cell" if n_dropped else ""
        raise InputError(f"{where} has no rows{without}. Check the step that made it.")
    if n_dropped:
        note(f"{where}: dropped {n_dropped:,} of {n_rows + n_dropped:,} rows for a missing cell.")
    finished = [numbering.finish() for numbering in numberings]
    dtypes = tuple(
        np.result_type(*{part.dtype(at[index]) for part, at in zip(parts, positions, strict=True)})
        for index in range(len(ids), len(names))
    )
    batches = _in_label_order(spool.drain(), [order for _, order in finished])
    return Rows(names, tuple(labels for labels, _ in finished), dtypes, n_rows, n_dropped, batches)


def _positions(part: Part, names: Sequence[Any]) -> list[int]:
    positions = [find_column(part, name) for name in names]
    for name, at in zip(names, positions, strict=True):
        if positions.count(at) > 1:
            raise InputError(f"Column {quoted(name)} is asked for twice. Name each column once.")
    return positions


def _whole_rows(
    part: Part, columns: list[int], chunk: Chunk, found: list[Distinct], drop_missing: bool
) -> np.ndarray:
    """Which rows have no missing cell. The first cell that may not be dropped is an error."""
    missing = [each.codes < 0 for each in found] + [np.isnan(each) for each in chunk.numbers]
    wrong = [np.zeros_like(missing[0])] * len(found) + [np.isinf(each) for each in chunk.numbers]
    bad = np.array(wrong) if drop_missing else np.array(wrong) | np.array(missing)
    _refuse_second_header(part, columns, chunk, found)
    if not bad.any():
        return ~np.any(missing, axis=0)
    row = int(bad.any(axis=0).argmax())
    index = int(bad[:, row].argmax())
    place, text = chunk.cell(row, columns[index])
    column = f"column {quoted(part.columns[columns[index]])}"
    if missing[index][row]:
        cause = f"is missing ({quoted(text)})" if text else "is empty"
        raise InputError(f"{place}: the cell in {column} {cause}. Fill it in, or {_DROP}.")
    grouped = re.fullmatch(r"[-+]?[0-9]+([.,'’\s][0-9]+)+", text)
    cure = "If it has thousands separators, name the decimal mark with decimal= or --decimal."
    raise InputError(
        f"{place}: {quoted(text)} in {column} is not a finite number. "
        + (cure if grouped else "Correct the cell, or leave it empty to mark it as missing.")
    )


def _refuse_second_header(
    part: Part, columns: list[int], chunk: Chunk, found: list[Distinct]
) -> None:
    """Files that were joined end to end repeat their header, which would pass for ids."""
    pairs = [(each, part.columns[at]) for each, at in zip(found, columns, strict=False)]
    same = np.all([each.where(name) for each, name in pairs], axis=0)
    if len(pairs) > 1 and same.any():
        place, _ = chunk.cell(int(same.argmax()), columns[0])
        raise InputError(
            f"{place}: this row repeats the header. Delete it. To read several files as "
            'one table, name them by a pattern such as "parts/*.csv".'
        )


def _batch(
    numberings: list[Numbering], found: list[Distinct], numbers: list[np.ndarray], keep: np.ndarray
) -> Batch:
    n_kept = int(keep.sum())
    rows = slice(None) if n_kept == len(keep) else keep
    codes, values = np.empty((n_kept, len(found)), np.uint32), np.empty((n_kept, len(numbers)))
    for index, (numbering, each) in enumerate(zip(numberings, found, strict=True)):
        codes[:, index] = numbering.number(each.codes[rows], each.ids)
    for index, column in enumerate(numbers):
        values[:, index] = column[rows]
    return codes, values


def _check_room(numberings: list[Numbering], workspace: Workspace) -> None:
    """Labels stay in memory. They may take half of the budget while they are gathered."""
    needed = 2 * sum(numbering.n_bytes for numbering in numberings)
    if needed > workspace.memory:
        name = max(numberings, key=lambda numbering: numbering.n_bytes).name
        what = f"Holding the distinct ids of column {quoted(name)}"
        cure = ", or more if the rest of the table holds many new ones"
        raise over_budget(what, 2 * needed, workspace.memory, cure)


def _in_label_order(batches: Iterator[Batch], orders: list[np.ndarray]) -> Iterator[Batch]:
    for codes, values in batches:
        for index, order in enumerate(orders):
            codes[:, index] = order[codes[:, index]]
        yield codes, values
