"""What each kind of table provides: named columns, and chunks of the ones that are asked for."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from slabwise.errors import InputError
from slabwise.readers.files.text import quoted

MAX_COLUMNS = 20_000
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
"""What stands for a missing number, in lower case. Only an empty cell is a missing id."""


class Distinct(NamedTuple):
    """The cells of one chunk as positions in ``ids``. A missing cell is -1."""

    codes: np.ndarray
    ids: pd.Index

    def where(self, text: str) -> np.ndarray:
        """Which cells are ``text``."""
        if self.ids.dtype == object and (found := self.ids.to_numpy() == text).any():
            return self.codes == found.argmax()
        return np.zeros(len(self.codes), bool)


class Chunk(NamedTuple):
    """Some rows, by column. Each of ``ids`` is an array, or is `Distinct` already.

    In ``numbers``, float64 (columns, rows) with any strides, NaN is a missing cell, and infinity
    any other that is no finite number. ``cell(row, column)`` gives a cell's place and text.
    """

    ids: list[Any]
    numbers: np.ndarray
    cell: Callable[[int, int], tuple[str, str]]


class Part(Protocol):
    """One file or DataFrame. Columns go by position, as names may repeat or be empty.

    For ``read_rows`` it also has its ``file`` or None, and a file has ``shares(size, workspace)``.
    """

    name: str
    columns: list[str]
    is_text: bool
    has_header: bool

    def dtype(self, column: int) -> np.dtype:
        """The type that holds the column's numbers: float32, int64 or float64."""

    def is_numeric(self, column: int) -> bool:
        """Whether the column holds numbers, by its type or its first cells."""

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]: ...


def row_place(name: str, row: int) -> str:
    """For a message, in a table that has no lines."""
    return f"{name}, row {row} (counting from 0)"


def plain_name(name: object) -> str:
    """A column's name without its letter case and padding."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def list_columns(part: Part) -> str:
    named = [name for name in part.columns if name]
    more = f" and {len(named) - 50:,} more" if len(named) > 50 else ""
    return ", ".join(map(quoted, named[:50])) + more


def find_column(part: Part, name: object) -> int:
    """The position of the column ``name``. An exact match goes before a loose one."""
    for form in (str, plain_name):
        wanted = form(name)
        found = [at for at, column in enumerate(part.columns) if form(column) == wanted]
        if len(found) > 1:
            raise InputError(
                f"{part.name} has {len(found)} columns named {quoted(name)}. Rename all but one."
            )
        if found:
            return found[0]
    cure = " If the cells are split wrongly, name what splits them with sep= or --sep."
    raise InputError(
        f"{part.name} has no column {quoted(name)}. Choose from: {list_columns(part)}."
        + cure * (part.is_text and len(part.columns) == 1)
    )
