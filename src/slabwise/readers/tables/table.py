"""The one table reader: any source, as columns of ids and columns of numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError
from slabwise.readers.inputs import Batch
from slabwise.readers.options import Options
from slabwise.readers.paths import is_parquet
from slabwise.readers.tables.frames import Frame
from slabwise.readers.tables.numbering import Numbering
from slabwise.readers.tables.parts import MAX_COLUMNS, Part
from slabwise.readers.tables.scanning import Run, Scan
from slabwise.readers.text import quoted
from slabwise.store.spill import Spool

_TABLE_OPTIONS = ("modes", "value", "transform", "drop_missing")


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
    text_cure: Callable[[str], str] = lambda _: "",
) -> Rows:
    """Parse the columns named in ``ids`` and ``numbers``, once, in bounded memory."""
    scan = Scan(parts, ids, numbers, drop_missing, text_cure=text_cure)
    numberings, spool = scan.numberings, Spool(workspace, workspace.memory // 8)
    for run in scan:
        if run.n_kept:
            spool.add(_batch(numberings, run))
            check_room(numberings, workspace)
    scan.finish()
    finished = [numbering.finish() for numbering in numberings]
    batches = _in_label_order(spool.drain(), [order for _, order in finished])
    labels = tuple(labels for labels, _ in finished)
    return Rows(scan.names, labels, scan.dtypes, scan.n_rows, scan.n_dropped, batches)


def _batch(numberings: list[Numbering], run: Run) -> Batch:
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
