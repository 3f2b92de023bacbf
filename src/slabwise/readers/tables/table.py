"""The one table reader: any source, as columns of ids and columns of numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slabwise.engine.crew import Crew
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.files.paths import is_parquet
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import Share, gathered, read_shares, readers_of
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import Batch, SharedBatches
from slabwise.readers.options import Options
from slabwise.readers.tables.frames import Frame
from slabwise.readers.tables.lots import Lot, number_lots, return_freed_ids, shelve_lot
from slabwise.readers.tables.numbering import Numbering, check_room, has_room
from slabwise.readers.tables.partitions import with_partitions
from slabwise.readers.tables.parts import MAX_COLUMNS, Distinct, Part
from slabwise.readers.tables.scanning import RowBatch, RowTally, Scan
from slabwise.readers.tables.times import TimeColumn
from slabwise.store.spill import Shelf, Spool

_TABLE_OPTIONS = ("modes", "value", "transform", "drop_missing", "bucket")
_TEXT_OPTIONS = ("encoding", "decimal", "sep", "header")


@dataclass(frozen=True)
class Rows:
    """The chosen columns of every row that was kept, in the table's order.

    ``batches`` is read once. Each is the ids as positions in ``labels``, ``(n, n_ids)`` uint32,
    and the finite float64 numbers, or ones. A column's labels are an array, or ``ShelvedLabels``.
    ``names`` are those of the ids and then the numbers, as the table spells them. ``dtypes`` are
    the types that the numbers came in.
    """

    names: tuple[str, ...]
    labels: tuple[Any, ...]
    dtypes: tuple[np.dtype, ...]
    batches: SharedBatches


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
    parts: list[Any],
    ids: Sequence[Any],
    numbers: Sequence[Any],
    workspace: Workspace,
    drop_missing: bool = False,
    text_cure: Callable[[str], str] = lambda _: "",
    *,
    times: Mapping[int, TimeColumn] | None = None,
    gap_advice: str = "",
) -> Rows:
    """Parse the columns named in ``ids``, and one of ``numbers`` or none, in bounded memory.

    The ids at the positions in ``times`` become the starts of their buckets, once that is certain.
    """
    options: dict[str, Any] = {"text_cure": text_cure, "gap_advice": gap_advice}
    options |= {"ids": ids, "numbers": numbers, "drop_missing": drop_missing}
    scan_of: Callable[..., Scan] = partial(Scan, **options)
    scan, times = scan_of(parts), times or {}
    crew, size = readers_of([part.file for part in parts], workspace)
    shares = [Share(parts, 0)]
    if crew.is_remote:
        shares = gathered([x for part in parts for x in part.shares(size, crew.workspace)], size)

    def guessed_right(share: Share, found: _ParsedShare) -> bool:
        pairs = zip(times.values(), found.times, strict=True)
        is_news = (
            share.stretch and share.stretch.n_before is None and share.known.lacks(found.marks)
        )
        return not is_news and all(own.agrees_with(other) for own, other in pairs)

    read, parsed = partial(_parse_share, scan_of, times, crew.is_remote), []
    with closing(read_shares(crew, read, shares, guessed_right)) as results:
        for share, found in results:
            scan.add(found.tally)
            for own, other in zip(times.values(), found.times, strict=True):
                own.learn(other)
            if share.stretch is not None:
                share.known.learn(found.marks)
                if share.stretch.stop is None:
                    share.known.check()
            parsed.append(found)
    scan.finish()
    labels = _numbered([each.columns for each in parsed], crew)
    coded = [_CodedShare(each.spool, [own.positions for own in each.columns]) for each in parsed]
    batches = SharedBatches(coded, crew if crew.is_remote else None)
    return Rows(scan.names, labels, scan.dtypes, batches)


class _ColumnLots:
    """A column's ids in one share: ``lots`` that are shelved, and the rest in ``numbering``.

    In the end, ``positions`` has each lot's count of batches, and its ids' places in the labels.
    """

    def __init__(self, numbering: Numbering) -> None:
        self.numbering, self.lots, self.n_batches = numbering, list[Lot](), [0]
        self.positions: list[tuple[int, Any]] = []

    def shelve(self, shelf: Shelf, memory: int) -> None:
        if self.numbering.n_bytes:
            self.lots.append(shelve_lot(self.numbering, shelf, memory))
            self.n_batches.append(0)
            return_freed_ids()


class _ParsedShare(NamedTuple):
    spool: Spool
    columns: list[_ColumnLots]
    tally: RowTally
    times: list[TimeColumn]
    marks: Any


def _parse_share(
    scan_of: Callable[[list[Part]], Scan],
    times: Mapping[int, TimeColumn],
    is_remote: bool,
    workspace: Workspace,
    share: Share,
) -> _ParsedShare:
    scan, shelf = scan_of(share.parts), workspace.shelf()
    numberings, spool = scan.numberings, Spool(workspace.shelf(workspace.memory // 8))
    columns = list(map(_ColumnLots, numberings))
    for run in scan:
        if not run.n_kept:
            continue
        for index, times_column in times.items():
            run.ids[index] = _bucketed(run, index, times_column)
        spool.add(_batch(numberings, run))
        for column in sorted(columns, key=lambda column: -column.numbering.n_bytes):
            column.n_batches[-1] += 1
            # What a lot frees is not all given back, so those after the first are smaller.
            is_full = not has_room(
                [*numberings, *[column.numbering] * bool(column.lots)], workspace
            )
            if is_full and column.numbering.is_plain:
                column.shelve(shelf, workspace.memory)
        check_room(numberings, workspace)
    for column in columns:
        if is_remote or column.lots:
            column.shelve(shelf, workspace.memory)
    return _ParsedShare(spool, columns, scan.tally, list(times.values()), share.known)


def _numbered(shares: list[list[_ColumnLots]], crew: Crew) -> tuple[Any, ...]:
    """Each column's labels. Those whose ids are in memory go first, which frees that."""
    labels, by_column = {}, list(zip(*shares, strict=True))
    for index, columns in enumerate(by_column):
        if (numbering := columns[0].numbering).n_bytes:
            labels[index], positions = numbering.finish()
            columns[0].positions = [(columns[0].n_batches[0], positions)]
    for index, columns in enumerate(by_column):
        if lots := [lot for column in columns for lot in column.lots]:
            labels[index], found = number_lots(lots, columns[0].numbering.name, crew)
            for column in columns:
                column.positions = [(count, found.pop(0)) for count in column.n_batches[:-1]]
    return tuple(labels[index] for index in range(len(by_column)))


class _CodedShare:
    """A share's entries, with its own numbers for ids replaced by their places in the labels."""

    def __init__(self, spool: Spool, positions: list[list[tuple[int, Any]]]) -> None:
        self._spool, self._positions = spool, positions

    def __iter__(self) -> Iterator[Batch]:
        columns = [
            chain.from_iterable(repeat(places[:], count) for count, places in lots)
            for lots in self._positions
        ]
        self._positions = []
        for codes, cells in self._spool:
            for index, column in enumerate(columns):
                codes[:, index] = next(column)[codes[:, index]]
            yield codes, cells[:, 0] if cells.shape[1] else np.ones(len(codes))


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
