"""Numbers in text cells, with a decimal point or a decimal comma."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.parts import MISSING_WORDS

_GROUPS = "^[-+]?[1-9][0-9]{0,2}"
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$"

Mark = tuple[str, bool]
"""A point or a comma, and whether it is sure to be decimal: in 1.234 it may mark thousands."""


def parse_numbers(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """The number in each string: NaN if it is missing, and infinity if it is none.

    Without ``decimal``, either mark is the decimal one. True and False are 1 and 0.
    """
    if decimal != "," and (values := _cast(cells)) is not None:
        return values
    text = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING_WORDS)), None, text)
    if decimal is not None:
        text = _without_thousands(text, decimal)
    text = pc.replace_substring(text, ",", ".")
    if (values := _cast(text)) is not None:
        return values
    text = pc.replace_substring(text, "−", "-")
    for word, number in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), number, text)
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, "inf")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _cast(text: pa.Array) -> np.ndarray | None:
    try:
        text[:64].cast(pa.float64())  # a cast goes on to the end after a failure, and slowly
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _without_thousands(text: pa.Array, decimal: str) -> pa.Array:
    other = "," if decimal == "." else "."
    marks = f"[{other} '’\xa0\u202f]"
    grouped = pc.match_substring_regex(text, f"{_GROUPS}({marks}[0-9]{{3}})+([{decimal}][0-9]*)?$")
    if pc.any(grouped).as_py():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, marks, ""), text)
    return pc.if_else(pc.match_substring(text, other), "inf", text)


class DecimalMarks:
    """Checks that reading either mark as the decimal one was right for a whole file."""

    def __init__(self, name: str, sep: str) -> None:
        self._name, self._sep = name, sep
        self._first: dict[Mark, tuple[str, str]] = {}

    def knows_points(self, text: bytes) -> bool:
        """Whether no point in ``text`` would be news."""
        return (".", True) in self._first or b"." not in text

    def find(self, cells: pa.Array) -> dict[Mark, int]:
        """The first of ``cells`` with each mark that would be news."""
        found, characters = {}, np.frombuffer(cells.buffers()[2] or b"", np.uint8)
        for mark in ".,":
            if (mark, True) not in self._first and (characters == ord(mark)).any():
                unsure = pc.match_substring_regex(
                    pc.utf8_trim_whitespace(cells), f"{_GROUPS}[{mark}][0-9]{{3}}$"
                )
                sure = pc.and_not(pc.match_substring(cells, mark), unsure)
                found[mark, False] = pc.index(unsure, True).as_py()
                found[mark, True] = pc.index(sure, True).as_py()
        return {mark: at for mark, at in found.items() if at >= 0}

    def add(self, mark: Mark, cell: Callable[[], tuple[str, str]]) -> None:
        if mark not in self._first:
            self._first[mark] = cell()

    def lacks(self, later: "DecimalMarks") -> bool:
        """Whether a copy that read later rows found news."""
        return any(self._is_news(mark) for mark in later._first)

    def learn(self, later: "DecimalMarks") -> None:
        self._first |= {mark: cell for mark, cell in later._first.items() if self._is_news(mark)}

    def _is_news(self, mark: Mark) -> bool:
        return mark not in self._first and (mark[0], True) not in self._first

    def check(self) -> None:
        point, comma = (self._first.get((x, True)) or self._first.get((x, False)) for x in ".,")
        cure = 'Name the decimal mark with decimal="." or ",", or with --decimal.'
        if point and comma:
            raise InputError(
                f"{comma[0]}: {quoted(comma[1])} has a comma, but {quoted(point[1])} "
                f"({point[0]}) has a point. If one of them separates thousands: {cure}"
            )
        # Spreadsheets separate cells by semicolons where the decimal mark is a comma.
        unsure = ("." if self._sep == ";" else ",", False)
        if self._first.keys() == {unsure}:
            place, text = self._first[unsure]
            raise InputError(f"{place}: {quoted(text)} may be a decimal or thousands. {cure}")
        if comma:
            note(f"{self._name}: read the comma in {quoted(comma[1])} as a decimal mark.")
