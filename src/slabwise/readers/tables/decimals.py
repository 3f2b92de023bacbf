"""Numbers in text cells, with a decimal point or a decimal comma."""

from collections.abc import Callable

import numpy as np

from slabwise.errors import InputError, note
from slabwise.readers.tables.parts import MISSING_WORDS
from slabwise.readers.text import quoted

# What a cell shows of the file's habit. In 1.234 or 1,234 the mark may separate thousands.
_KINDS = _POINT, _POINT_OR_GROUP, _COMMA, _COMMA_OR_GROUP = 1, 2, 3, 4
_GROUPS = r"[-+]?[1-9][0-9]{0,2}"

Mark = tuple[int, int, int]
"""A kind of decimal mark, and the row and column where it stands."""


def plain_number_sql(cell: str, decimal: str | None) -> str:
    """SQL for the number in the column ``cell``, or NULL if it takes ``number_sql`` to tell."""
    # DuckDB would move a cast of the bare column into its scan, where it no longer only tries.
    return "NULL::DOUBLE" if decimal == "," else f"TRY_CAST(nullif({cell}, '') AS DOUBLE)"


def number_sql(cell: str, decimal: str | None) -> str:
    """SQL for the number in the column ``cell``: NaN if missing, and infinity if it is none."""
    text = f"replace(replace(trim({cell}), '−', '-'), ',', '.')"
    if decimal is not None:
        point, group = (".", ",") if decimal == "." else (",", ".")
        grouped = f"{_GROUPS}([{group} ''’\xa0\u202f][0-9]{{3}})+([{point}][0-9]*)?"
        digits = f"replace(regexp_replace({cell}, '[^-+0-9{point}]', '', 'g'), ',', '.')"
        text = (
            f"CASE WHEN regexp_full_match(trim({cell}), '{grouped}') THEN {digits} "
            f"WHEN NOT contains({cell}, '{group}') THEN {text} END"
        )
    missing = f"{cell} IS NULL OR lower(trim({cell})) IN {MISSING_WORDS}"
    return (
        f"coalesce(TRY_CAST({text} AS DOUBLE), "
        f"CASE WHEN {missing} THEN 'nan'::DOUBLE ELSE 'inf'::DOUBLE END)"
    )


def mark_sql(cell: str, separator: str, plain: bool) -> str:
    """SQL for what the column ``cell`` shows of the decimal mark. ``plain`` ones have no comma."""
    if plain and separator != ";":
        return f"contains({cell}, '.')::UTINYINT"  # true is _POINT

    def kind(mark: str, sure: int, unsure: int) -> str:
        groups = f"regexp_full_match(trim({cell}), '{_GROUPS}[{mark}][0-9]{{3}}')"
        return f"CASE WHEN {groups} THEN {unsure} ELSE {sure} END"

    point = kind(".", _POINT, _POINT_OR_GROUP) if separator == ";" else _POINT
    return (
        f"(CASE WHEN contains({cell}, '.') THEN {point} WHEN contains({cell}, ',') "
        f"THEN {kind(',', _COMMA, _COMMA_OR_GROUP)} ELSE 0 END)::UTINYINT"
    )


def first_marks(kinds: np.ndarray, column: int) -> list[Mark]:
    """The first of each kind among one column's results of ``mark_sql``."""
    rows = {kind: int((kinds == kind).argmax()) for kind in _KINDS if len(kinds)}
    return [(kind, row, column) for kind, row in rows.items() if kinds[row] == kind]


def listed_marks(places: np.ndarray) -> list[Mark]:
    """The same from the kernel, which gives a row and a column for each kind."""
    pairs = zip(_KINDS, places.tolist(), strict=True)
    return [(kind, row, column) for kind, (row, column) in pairs if row >= 0]


class DecimalMarks:
    """Checks that reading either mark as the decimal one was right for a whole file."""

    def __init__(self, name: str, separator: str) -> None:
        self._name = name
        self._separator = separator
        self._first: dict[int, tuple[str, str]] = {}

    def add(self, kind: int, cell: Callable[[], tuple[str, str]]) -> None:
        if kind not in self._first:
            self._first[kind] = cell()

    def check(self) -> None:
        point = self._first.get(_POINT) or self._first.get(_POINT_OR_GROUP)
        comma = self._first.get(_COMMA) or self._first.get(_COMMA_OR_GROUP)
        cure = 'Name the decimal mark with decimal="." or ",", or with --decimal.'
        if point and comma:
            raise InputError(
                f"{comma[0]}: {quoted(comma[1])} has a comma, but {quoted(point[1])} "
                f"({point[0]}) has a point. If one of them separates thousands: {cure}"
            )
        # Spreadsheets separate cells by semicolons where the decimal mark is a comma.
        unsure = _POINT_OR_GROUP if self._separator == ";" else _COMMA_OR_GROUP
        if self._first.keys() == {unsure}:
            place, text = self._first[unsure]
            raise InputError(f"{place}: {quoted(text)} may be a decimal or thousands. {cure}")
        if comma:
            note(f"{self._name}: read the comma in {quoted(comma[1])} as a decimal mark.")
