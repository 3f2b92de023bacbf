"""One trip over a table, in which each row is kept, counted as dropped, or named in an error."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabwise.errors import InputError, NoRowsError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.numbering import Numbering
from slabwise.readers.tables.parts import Chunk, Distinct, Part, find_column

_DROP = "drop such rows with drop_missing=True or --drop-missing"


class RowBatch(NamedTuple):
    """Some rows, of which ``kept`` picks the ``n_kept`` that have no missing cell.

    ``numbers`` is (rows, columns), with any strides. ``place(row)`` words a row's place.
    """

    ids: list[Distinct]
    numbers: np.ndarray
    kept: slice | np.ndarray
    n_kept: int
    place: Callable[[int], str]


class RowTally(NamedTuple):
    n_rows: int
    n_dropped: int
    has_gaps: bool


class Scan:
    """The runs of the columns named in ``ids`` and ``numbers``, to be iterated once.

    In text files, the ids in ``missing_ids`` (in lower case) are missing cells, as empty ones are.
    ``text_cure(name)`` words a further cure for a cell of text in that column of numbers, and
    ``missing_cure`` one for a missing cell. Ids after the first ``n_needed_ids`` may be missing.
    ``gap_advice`` ends what is said of a missing number.
    """

    def __init__(
        self,
        parts: list[Part],
        ids: Sequence[Any],
        numbers: Sequence[Any],
        drop_missing: bool = False,
        missing_ids: Collection[str] = (),
        text_cure: Callable[[str], str] = lambda _: "",
        missing_cure: str = _DROP,
        n_needed_ids: int | None = None,
        gap_advice: str = "",
    ) -> None:
        self._parts = [(part, _positions(part, [*ids, *numbers])) for part in parts]
        self._drop_missing, self._missing_ids = drop_missing, missing_ids
        self._text_cure, self._missing_cure = text_cure, missing_cure
        self._n_needed_ids = len(ids) if n_needed_ids is None else n_needed_ids
        self.names = tuple(parts[0].columns[at] for at in self._parts[0][1])
        self.numberings = [Numbering(name) for name in self.names[: len(ids)]]
        self.dtypes = tuple(
            np.result_type(*{part.dtype(columns[index]) for part, columns in self._parts})
            for index in range(len(ids), len(self.names))
        )
        self.n_rows = self.n_dropped = 0
        self._gap_advice, self._has_gaps = gap_advice, False

    def __iter__(self) -> Iterator[RowBatch]:
        n_ids = len(self.numberings)
        for part, columns in self._parts:
            for chunk in part.chunks(columns[:n_ids], columns[n_ids:]):
                found = list(map(Numbering.split, self.numberings, chunk.ids))
                for each in found if self._missing_ids and part.is_text else ():
                    absent = [str(text).lower() in self._missing_ids for text in each.ids]
                    each.codes[np.isin(each.codes, np.flatnonzero(absent))] = -1
                _refuse_second_header(part, columns, chunk, found)
                keep, n_read = self._whole_rows(part, columns, chunk, found), chunk.numbers.shape[1]
                n_kept = n_read if isinstance(keep, slice) else int(keep.sum())
                self.n_rows, self.n_dropped = self.n_rows + n_kept, self.n_dropped + n_read - n_kept
                yield RowBatch(
                    found, chunk.numbers.T, keep, n_kept, partial(_place, chunk, columns[0])
                )

    @property
    def tally(self) -> RowTally:
        return RowTally(self.n_rows, self.n_dropped, self._has_gaps)

    def add(self, tally: RowTally) -> None:
        """Count the rows that a scan of a share of this table found."""
        self.n_rows, self.n_dropped = self.n_rows + tally.n_rows, self.n_dropped + tally.n_dropped
        self._has_gaps |= tally.has_gaps

    def finish(self) -> None:
        """Refuse a table with no rows, and tell of those that were dropped."""
        n_more, n_dropped = len(self._parts) - 1, self.n_dropped
        where = self._parts[0][0].name + (f" and {n_more:,} more file(s)" if n_more else "")
        if not self.n_rows:
            without = " without a missing cell" if n_dropped else ""
            raise (InputError if n_dropped else NoRowsError)(
                f"{where} has no rows{without}. Check the step that made it."
            )
        if n_dropped:
            n_read = self.n_rows + n_dropped
            advice = self._gap_advice * self._has_gaps
            note(f"{where}: dropped {n_dropped:,} of {n_read:,} rows for a missing cell.{advice}")

    def _whole_rows(
        self, part: Part, columns: list[int], chunk: Chunk, found: list[Distinct]
    ) -> slice | np.ndarray:
        """Which rows have no missing cell. The first cell that may not be dropped is an error."""
        absent = [(each.codes < 0) & (n < self._n_needed_ids) for n, each in enumerate(found)]
        if np.isfinite(chunk.numbers).all() and not np.any(absent):
            return slice(None)
        missing = np.vstack([*absent, np.isnan(chunk.numbers)])
        bad = np.zeros_like(missing) if self._drop_missing else missing.copy()
        bad[len(found) :] |= np.isinf(chunk.numbers)
        if not bad.any():
            self._has_gaps |= bool(missing[len(found) :].any())
            return np.logical_not(missing.any(axis=0))
        row = int(bad.any(axis=0).argmax())
        index = int(bad[:, row].argmax())
        place, text = chunk.cell(row, columns[index])
        name = part.columns[columns[index]]
        column = f"column {quoted(name)}"
        if missing[index, row]:
            cause = f"is missing ({quoted(text)})" if text else "is empty"
            raise InputError(
                f"{place}: the cell in {column} {cause}. Fill it in, or {self._missing_cure}."
                + self._gap_advice * (index >= len(found))
            )
        cure = "Correct the cell, or leave it empty to mark it as missing." + self._text_cure(name)
        if re.fullmatch(r"[-+]?[0-9]+([.,'’\s][0-9]+)+", text):
            cure = "If it has thousands separators, name the decimal mark with decimal= or "
            cure += "--decimal."
        raise InputError(f"{place}: {quoted(text)} in {column} is not a finite number. {cure}")


def _place(chunk: Chunk, column: int, row: int) -> str:
    return chunk.cell(row, column)[0]


def _positions(part: Part, names: Sequence[Any]) -> list[int]:
    positions = [find_column(part, name) for name in names]
    for name, at in zip(names, positions, strict=True):
        if positions.count(at) > 1:
            raise InputError(f"Column {quoted(name)} is asked for twice. Name each column once.")
    return positions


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
