"""The head of a text table: what splits its cells, and where its rows start."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from slabwise.errors import InputError, note
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import MAX_LINE_LENGTH, open_text, quoted, read_lines
from slabwise.readers.options import Options
from slabwise.readers.tables.headers import ask_for_header, count_usual, is_header, is_number
from slabwise.readers.tables.parts import plain_name

_SEPARATORS = ("\t", ";", "|", ",")  # in a tie the comma loses, as it may be a decimal comma
_SPELLINGS = {r"\t": "\t", "tab": "\t", r"\s+": " "}
_HEAD_LINES = 100


@dataclass(frozen=True)
class Dialect:
    """The rows start below line ``n_lines``. Of those lines, ``n_titles`` are a title or notes.

    ``numeric`` tells which columns hold numbers in the first rows.
    """

    sep: str
    columns: list[str]
    has_header: bool
    n_lines: int
    n_titles: int
    numeric: list[bool]


class Record(NamedTuple):
    """A row, on the lines from ``start`` up to ``end``, counted from 0.

    ``width`` is the number of cells without the empty ones at the end.
    """

    start: int
    end: int
    cells: list[str]
    width: int


def delimiter(sep: str) -> str:
    """The one byte that splits cells once the text has been through `with_delimiter`."""
    return sep if len(sep.encode()) == 1 and sep != " " else "\t"


def with_delimiter(text: str, sep: str) -> str:
    """Whole lines, with tabs where a run of spaces, or a ``sep`` such as ``::``, splits them."""
    if delimiter(sep) == sep:
        return text
    gap = r"[ \t]++" if sep == " " else re.escape(sep)
    if sep == " " and any(mark in f"\n{text}" for mark in ("  ", "\t", "\n ", " \n")):
        text = re.sub(r"(?m)^[ \t]++|(?<![ \t])[ \t]++$", "", text)
    elif '"' not in text:
        return text.replace(sep, "\t")
    if '"' not in text:
        return re.sub(gap, "\t", text)
    cell = rf'(?<![^\n\t{re.escape(sep[-1])}])(?:"[^"\n]*+")++'
    return re.sub(rf"({cell})|{gap}", lambda match: match[1] or "\t", text)


def read_records(lines: Iterable[str], mark: str) -> Iterator[Record]:
    """Rows with their line numbers and of any length, as the head and messages need them."""
    csv.field_size_limit(max(csv.field_size_limit(), 100 * MAX_LINE_LENGTH))
    reader, start = csv.reader(lines, delimiter=mark, skipinitialspace=True), 0
    for cells in reader:
        width = len(cells)
        while width and not cells[width - 1].strip():
            width -= 1
        if cells:
            yield Record(start, reader.line_num, cells, width)
        start = reader.line_num


def head_records(
    path: File, options: Options, expected: Sequence[object] = ()
) -> tuple[str, list[Record]]:
    """The separator, and the first rows that are not empty.

    Without ``sep``, it is the one that shows the ``expected`` names, or splits most rows alike.
    """
    lines, room = [], MAX_LINE_LENGTH
    with open_text(path, options.encoding) as file:
        for line in islice(read_lines(file, path), _HEAD_LINES):
            lines.append(line)
            if (room := room - len(line)) < 0 and len(lines) > 3:
                break

    def split(sep: str) -> list[Record]:
        records = read_records((with_delimiter(line, sep) for line in lines), delimiter(sep))
        return [record for record in records if record.width]

    if options.sep is not None:
        sep = _SPELLINGS.get(options.sep, options.sep)
    else:
        wanted, text = set(map(plain_name, expected)), "".join(lines)
        present = [each for each in _SEPARATORS if each in text] or ["\t"]
        sep = max(present, key=lambda each: _score(split(each), wanted))
        gaps = (gap for gap in ("::", " ") if gap in text)
        sep = next((gap for gap in gaps if _is_gap(split(gap), split(sep), sep, wanted)), sep)
    if not (records := split(sep)):
        raise InputError(f"{path} is empty. Check the step that made it.")
    return sep, records


def _score(records: list[Record], wanted: set[str]) -> tuple[int, int]:
    lengths = Counter(len(record.cells) for record in records if record.width > 1)
    n_found = max((_n_found(record, wanted) for record in records), default=0)
    return n_found, max(lengths.values(), default=0)


def _is_gap(split: list[Record], records: list[Record], sep: str, wanted: set[str]) -> bool:
    """Whether spaces or ``::`` do better than ``sep``. Cells may well hold spaces."""
    if not (split and records):
        return False
    if wanted:
        return _score(split, wanted)[0] > _score(records, wanted)[0]
    cells = [cell for record in split[len(split) // 2 :] for cell in record.cells]
    numeric = all(is_number(cell) for cell in cells if sep == "\t" or sep in cell)
    return _usual_width(split) > _usual_width(records) and (_usual_width(records) == 1 or numeric)


def _usual_width(records: list[Record]) -> int:
    """In a tie the later rows win, as the earlier may be a title."""
    return Counter(record.width for record in reversed(records)).most_common(1)[0][0]


def _n_found(record: Record, wanted: set[str]) -> int:
    cells = record.cells if wanted and record.width > 1 else ()
    return len(wanted.intersection(map(plain_name, cells)))


def find_dialect(path: File, options: Options, expected: Sequence[object]) -> Dialect:
    """The header is the first row with the ``expected`` names, or else the first full row.

    With no header the columns are column1, column2 and so on, and to expect those says so.
    """
    numbered = bool(expected) and all(re.fullmatch(r"column\d+", plain_name(x)) for x in expected)
    sep, records = head_records(path, options, () if numbered else expected)
    wanted = set(map(plain_name, expected))
    records = _uncommented(records, wanted)
    top = max(records, key=lambda record: _n_found(record, wanted))
    has_header, is_named = options.header, _n_found(top, wanted) > 0
    if not is_named:
        top = _below_groups(records, _first_full(records, sep))
    first = top if delimiter(sep) != sep else _first_of_data(records, top, numbered)
    if has_header is None:
        verdict = is_named or is_header(top.cells, _rows_below(records, top))
        if verdict and numbered and not is_named:
            note(f"{path}: read {_shown(top, sep)} as data. If it is a header, pass header=True.")
        if verdict is None and not wanted:
            raise ask_for_header(f"{path}, line {top.start + 1}", sep.join(top.cells))
        is_data = numbered or _all_numbers(first) or not (wanted or verdict)
        has_header = is_named or not is_data or (verdict is True and top != first and not numbered)
    if not has_header:
        top = first
    columns = [cell.strip() for cell in top.cells[: top.width]]
    if not has_header or (numbered and not is_named):
        columns = [f"column{at + 1}" for at in range(len(top.cells))]
    n_titles, n_lines = records.index(top), top.end if has_header else top.start
    sample = [x.cells for x in records[n_titles + has_header :][:5] if len(x.cells) >= len(columns)]
    numeric = [any(is_number(row[at]) for row in sample) for at in range(len(columns))]
    is_inferred = has_header and options.header is None and not wanted
    if is_inferred and not any(numeric) and count_usual(columns) < 2:
        note(f"{path}: took {_shown(top, sep)} as the header. If it is data, pass header=False.")
    return Dialect(sep, columns, has_header, n_lines, n_titles, numeric)


def _uncommented(records: list[Record], wanted: set[str]) -> list[Record]:
    """NumPy and SNAP put a # before the header. It may also be a column's name, or part of one."""
    for at, record in enumerate(records):
        first, *rest = record.cells
        if first.startswith("#") and plain_name(first) not in wanted:
            is_extra = first == "#" and len(rest) == len(records[-1].cells)
            cells = rest if is_extra else [first[1:], *rest]
            if (
                (is_extra or plain_name(cells[0]) in wanted)
                and wanted
                and wanted <= {*map(plain_name, cells)}
            ):
                bare = record._replace(cells=cells, width=record.width - is_extra)
                is_only = all(_n_found(x, wanted) < len(wanted) for x in records[at + 1 :])
                return [*records[:at], bare, *records[at + 1 :]] if is_only else records
    return records


def _first_full(records: list[Record], sep: str) -> Record:
    """Spaces split a title or a comment too, so there it cannot be told by being short."""
    if delimiter(sep) == sep:
        usual = Counter(record.width for record in records).most_common(1)[0][0]
        return next(record for record in records if record.width >= usual)
    rows = [record for record in records if not record.cells[0].startswith(("#", "%"))] or records
    usual = _usual_width(rows)
    full = (x for x in rows if x.width == usual or sum(map(is_number, x.cells)) > x.width / 2)
    return next(full)


def _below_groups(records: list[Record], top: Record) -> Record:
    """The header below ``top``, if that only groups the columns, as merged cells are saved."""
    rest = records[records.index(top) + 1 :]
    if not rest or all(map(str.strip, top.cells[1 : top.width])):
        return top
    names, below = rest[0].cells, _rows_below(records, rest[0])
    are_words = all(map(str.strip, names)) and not any(map(is_number, top.cells + names))
    has_numbers = any(is_number(cell) for row in below for cell in row)
    return rest[0] if are_words and has_numbers and is_header(names, below) else top


def _first_of_data(records: list[Record], full: Record, numbered: bool) -> Record:
    """In a file with no header, a first row that lacks a cell is a fault and no title."""
    for record in records[: records.index(full)]:
        is_like = numbered or len(record.cells) == len(full.cells) or _all_numbers(record)
        if record.width > 1 and is_like and not record.cells[0].startswith(("#", "%")):
            return record
    return full


def _all_numbers(record: Record) -> bool:
    return all(is_number(cell) for cell in record.cells if cell.strip())


def _rows_below(records: list[Record], top: Record) -> list[list[str]]:
    below = records[records.index(top) + 1 :]
    return [
        each.cells for each in below if len(each.cells) >= top.width and each.cells != top.cells
    ]


def _shown(record: Record, sep: str) -> str:
    return quoted(sep.join(record.cells))
