"""The one table reader: any source, as columns of ids and columns of numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError
from slabwise.readers.inputs import Batch
from slabwise.readers.options import Options
from slabwise.readers.paths import is_parquet
from slabwise.readers.remote import File
from slabwise.readers.tables.frames import Frame
from slabwise.readers.tables.numbering import Numbering
from slabwise.readers.tables.partitions import with_partitions
from slabwise.readers.tables.parts import MAX_COLUMNS, Distinct, Part
from slabwise.readers.tables.scanning import RowBatch, Scan
from slabwise.readers.tables.times import TimeColumn
from slabwise.readers.text import quoted
from slabwise.store.spill import Spool

_TABLE_OPTIONS = ("modes", "value", "transform", "drop_missing", "bucket")
_TEXT_OPTIONS = ("encoding", "decimal", "sep", "header")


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
    source: list[File] | Any, options: Options, workspace: Workspace, expected: Sequence[Any] = ()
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

        kinds = list(map(is_parquet, source))
        if all(kinds):
            options.only(_TABLE_OPTIONS, f"the Parquet file {source[0]}")
        options.only((*_TABLE_OPTIONS, *_TEXT_OPTIONS), f"the table {source[0]}")
        for path, is_typed in zip(source, kinds, strict=True):
            if is_typed:
                parts.append(ParquetFile(path, workspace))
            else:
                parts.append(DelimitedFile(path, options, expected, workspace))
        parts = with_partitions(parts, source, expected)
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
    text_cure: Callable[[str], str] = lambda _: "",
    *,
    times: Mapping[int, TimeColumn] | None = None,
    gap_advice: str = "",
) -> Rows:
    """Parse the columns named in ``ids`` and ``numbers``, once, in bounded memory.

    The ids at the positions in ``times`` become the starts of their buckets, once that is certain.
    """
    scan = Scan(parts, ids, numbers, drop_missing, text_cure=text_cure, gap_advice=gap_advice)
    numberings, spool = scan.numberings, Spool(workspace, workspace.memory // 8)
    for run in scan:
        if run.n_kept:
            for index, column in (times or {}).items():
                run.ids[index] = _bucketed(run, index, column)
            spool.add(_batch(numberings, run))
            check_room(numberings, workspace)
    scan.finish()
    finished = [numbering.finish() for numbering in numberings]
    batches = _in_label_order(spool.drain(), [order for _, order in finished])
    labels = tuple(labels for labels, _ in finished)
    return Rows(scan.names, labels, scan.dtypes, scan.n_rows, scan.n_dropped, batches)


def _bucketed(run: RowBatch, index: int, column: TimeColumn) -> Distinct:
    codes, ids = run.ids[index]
    if (starts := column.starts(ids)) is None:
        return run.ids[index]
    if len(bad := np.arange(len(codes))[run.kept][np.isnat(starts)[codes[run.kept]]]):
        raise InputError(
            f"{run.place(int(bad[0]))}: {quoted(ids[codes[bad[0]]])} in column "
            f"{quoted(column.name)} is no time, so it has no bucket. Write it as 2024-01-31 09:30."
        )
    places, distinct = pd.factorize(starts)
    return Distinct(places[codes], pd.Index(distinct))


def _batch(numberings: list[Numbering], run: RowBatch) -> Batch:
    codes = np.empty((run.n_kept, len(run.ids)), np.uint32)
    for index, (numbering, each) in enumerate(zip(numberings, run.ids, strict=True)):
        codes[:, index] = numbering.number(each.codes[run.kept], each.ids)
    return codes, np.ascontiguousarray(run.numbers[run.kept])


def check_room(numberings: list[Numbering], workspace: Workspace) -> None:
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
