"""How a text table is laid out: its separator, and the row that names its columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from slabwise.errors import InputError
from slabwise.readers.tables.parts import plain_name
from slabwise.readers.text import MAX_LINE_LENGTH, open_text, read_lines

_SEPARATORS = "\t;|,"  # in a tie the comma loses, as it may be a decimal comma
_SAMPLE_LINES = 100


@dataclass(frozen=True)
class Dialect:
    """The rows start below line ``n_lines``. Of those lines, ``n_titles`` are a title or notes."""

    separator: str
    columns: list[str]
    n_lines: int
    n_titles: int


class Record(NamedTuple):
    """A row that is not empty, on the lines from ``start`` up to ``end``, counted from 0."""

    start: int
    end: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells without the empty ones at the end."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)


def read_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 100 * MAX_LINE_LENGTH))
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        if cells:
            yield Record(start, reader.line_num, cells)
        start = reader.line_num


def find_dialect(path: Path, encoding: str | None, expected: Sequence[object]) -> Dialect:
    """The header is the first row with the ``expected`` names, or else the first full row.

    With no header, the columns are column1, column2 and so on. A file is read so if those are
    the names expected, or if its first row is all numbers.
    """
    with open_text(path, encoding) as file:
        lines = list(islice(read_lines(file, path), _SAMPLE_LINES))
    wanted = set(map(plain_name, expected))
    samples = {
        separator: [record for record in read_records(lines, separator) if record.width]
        for separator in _SEPARATORS
    }
    if not all(samples.values()):
        raise InputError(f"{path} is empty. Check the step that made it.")
    separator = max(samples, key=lambda each: _score(samples[each], wanted))
    records = samples[separator]
    header = max(records, key=lambda record: _n_found(record, wanted))
    if not _n_found(header, wanted):
        first = next((record for record in records if record.width > 1), records[0])
        numbered = wanted and all(re.fullmatch(r"column\d+", name) for name in wanted)
        if numbered or _all_numbers(first):
            columns = [f"column{at + 1}" for at in range(len(first.cells))]
            return Dialect(separator, columns, first.start, records.index(first))
        usual = Counter(record.width for record in records).most_common(1)[0][0]
        header = next(record for record in records if record.width >= usual)
    columns = [cell.strip() for cell in header.cells[: header.width]]
    return Dialect(separator, columns, header.end, records.index(header))


def _score(records: list[Record], wanted: set[str]) -> tuple[int, int]:
    """How well a separator does: by the names that it reveals, then by rows of equal length."""
    lengths = Counter(len(record.cells) for record in records if record.width > 1)
    return max(_n_found(record, wanted) for record in records), max(lengths.values(), default=0)


def _n_found(record: Record, wanted: set[str]) -> int:
    return len(wanted.intersection(map(plain_name, record.cells))) if record.width > 1 else 0


def _all_numbers(record: Record) -> bool:
    return all(re.fullmatch(r"[-+]?[\d.,]*(e[-+]?\d+)?", cell.strip()) for cell in record.cells)
