"""How a text table is laid out: its separator, and the row that names its columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from slabwise.errors import InputError, note
from slabwise.readers.tables.parts import plain_name
from slabwise.readers.text import MAX_LINE_LENGTH, open_text, quoted, read_lines

_SEPARATORS = "\t;|,"  # in a tie the comma loses, as it may be a decimal comma
_GAPS = {"::": "::", " ": r"[ \t]+"}  # what splits cells but is no separator that CSV knows
_SAMPLE_LINES = 100
_NUMBER = re.compile(r"[-+]?[.,]?\d+([.,]\d+)*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """The rows start below line ``n_lines``. Of those lines, ``n_titles`` are a title or notes.

    With a ``gap``, the text has the ``separator`` only once it has been through `with_tabs`.
    """

    separator: str
    columns: list[str]
    n_lines: int
    n_titles: int
    gap: str | None = None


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


def with_tabs(text: str, gap: str | None) -> str:
    """Whole lines that are split by ``gap``, as lines that are split by tabs."""
    if gap is None:
        return text
    if gap == " " and any(mark in f"\n{text}" for mark in ("  ", "\t", "\n ", " \n")):
        text = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text)
    elif '"' not in text:
        return text.replace(gap, "\t")
    if '"' not in text:
        return re.sub(_GAPS[gap], "\t", text)
    cell = rf'(?<![^\n\t{gap[0]}])("[^"\n]*")+'
    return re.sub(rf"({cell})|{_GAPS[gap]}", lambda match: match[1] or "\t", text)


def find_dialect(path: Path, encoding: str | None, expected: Sequence[object]) -> Dialect:
    """The header is the first row with the ``expected`` names, or else the first full row.

    With no header, the columns are column1, column2 and so on. A file is read so if those are
    the names expected, if its first row is all numbers, or if no name is expected and the first
    full row is like the rows below it.
    """
    with open_text(path, encoding) as file:
        lines = list(islice(read_lines(file, path), _SAMPLE_LINES))
    wanted = set(map(plain_name, expected))
    numbered = bool(wanted) and all(re.fullmatch(r"column\d+", name) for name in wanted)
    samples = {separator: _sample(lines, separator) for separator in _SEPARATORS}
    if not all(samples.values()):
        raise InputError(f"{path} is empty. Check the step that made it.")
    separator = max(samples, key=lambda each: _score(samples[each], wanted))
    records, gap = samples[separator], None
    for rival in _GAPS:
        split = _sample([with_tabs(line, rival) for line in lines], "\t")
        if _splits_better(split, records, separator, set() if numbered else wanted):
            separator, records, gap = "\t", split, rival
            break
    header = max(records, key=lambda record: _n_found(record, wanted))
    if not _n_found(header, wanted):
        first = next((record for record in records if record.width > 1), records[0])
        header = _first_full(records, gap)
        if gap or not (numbered or _all_numbers(first)):
            first = header
        below = records[records.index(first) + 1 :]
        if numbered or _all_numbers(first) or not (wanted or _is_header(first, below, path)):
            columns = [f"column{at + 1}" for at in range(len(first.cells))]
            return Dialect(separator, columns, first.start, records.index(first), gap)
    columns = [cell.strip() for cell in header.cells[: header.width]]
    return Dialect(separator, columns, header.end, records.index(header), gap)


def _sample(lines: list[str], separator: str) -> list[Record]:
    return [record for record in read_records(lines, separator) if record.width]


def _usual_width(records: list[Record]) -> int:
    """In a tie the later rows win, as the earlier may be a title."""
    return Counter(record.width for record in reversed(records)).most_common(1)[0][0]


def _splits_better(
    split: list[Record], records: list[Record], separator: str, wanted: set[str]
) -> bool:
    """Whether a gap does better than the best ``separator``. Cells may well hold spaces."""
    if not split:
        return False
    if wanted:
        return _score(split, wanted)[0] > _score(records, wanted)[0]
    if _usual_width(split) <= _usual_width(records):
        return False
    cells = [cell for record in split[len(split) // 2 :] for cell in record.cells]
    doubtful = [cell for cell in cells if separator == "\t" or separator in cell]
    return _usual_width(records) == 1 or all(map(_NUMBER.fullmatch, doubtful))


def _first_full(records: list[Record], gap: str | None) -> Record:
    """Spaces split a title or a comment too, so there it cannot be told by being short."""
    if gap is None:
        usual = Counter(record.width for record in records).most_common(1)[0][0]
        return next(record for record in records if record.width >= usual)
    rows = [record for record in records if not record.cells[0].startswith(("#", "%"))] or records
    usual = _usual_width(rows)
    return next(row for row in rows if row.width == usual or _n_numbers(row) > row.width / 2)


def _n_numbers(record: Record) -> int:
    return sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in record.cells)


def _is_header(first: Record, below: list[Record], path: Path) -> bool:
    """A word above numbers is a name. A number, or a cell that comes again below, is data."""
    columns = zip(*(record.cells for record in below if record.width >= first.width), strict=False)
    pairs = [(cell.strip(), column) for cell, column in zip(first.cells, columns, strict=False)]
    for cell, column in pairs:
        numbers = all(_NUMBER.fullmatch(each.strip()) for each in column)
        if numbers and cell and not re.search(r"\d", cell):
            return True
    if _n_numbers(first) or any(cell and cell in column for cell, column in pairs):
        return False
    if pairs and not any(map(_n_numbers, below)):
        note(
            f"{path}: took {quoted(', '.join(first.cells))} as the header. If the file has none, "
            "name its columns as column1, column2 and so on."
        )
    return True


def _score(records: list[Record], wanted: set[str]) -> tuple[int, int]:
    """How well a separator does: by the names that it reveals, then by rows of equal length."""
    lengths = Counter(len(record.cells) for record in records if record.width > 1)
    return max(_n_found(record, wanted) for record in records), max(lengths.values(), default=0)


def _n_found(record: Record, wanted: set[str]) -> int:
    return len(wanted.intersection(map(plain_name, record.cells))) if record.width > 1 else 0


def _all_numbers(record: Record) -> bool:
    return all(re.fullmatch(r"[-+]?[\d.,]*(e[-+]?\d+)?", cell.strip()) for cell in record.cells)
