"""A user's ratings, from a table or a matrix, as a stream of checked entries."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.limits import check_shape
from slabwise.readers.files import table_source
from slabwise.readers.inputs import Batch, DenseInput, SparseInput
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.options import Options
from slabwise.readers.routing import read_tensor, stored_input
from slabwise.readers.tables.parts import Chunk, Part, find_column, list_columns, plain_name
from slabwise.readers.tables.table import open_table, read_rows
from slabwise.readers.text import quoted
from slabwise.store import boxes
from slabwise.store.borrowed import unmasked
from slabwise.store.tensor import Tensor

ROLES = ("user", "item", "value")
_NEGATIVE = "is negative. A rating counts plays, purchases or stars: correct it, or leave it out."
_NOT_RATINGS = (
    " If this column holds no ratings, name another with value= or --value, or count rows with "
    "value=False or --no-value."
)


@dataclass(frozen=True)
class Reading:
    """How to read a table. `implicit_als` describes the fields."""

    user: Any = None
    item: Any = None
    value: Any = None
    encoding: str | None = None
    decimal: str | None = None
    drop_missing: bool = False


@dataclass(frozen=True)
class Ratings:
    """``entries`` has users as mode 0. ``columns`` are a table's: user, item and perhaps value."""

    entries: SparseInput
    columns: tuple[str, ...]
    from_file: bool


def read_ratings(
    data: Any, reading: Reading, workspace: Workspace, like: Sequence[str] = ()
) -> Ratings:
    """A table that has the id columns ``like`` is read by those names, unless others are given."""
    from_file = isinstance(data, str | os.PathLike | Tensor)
    if (table := table_source(data)) is not None:
        return Ratings(*_from_table(table, reading, workspace, like), from_file)
    for name, given in vars(reading).items():
        if given is not getattr(Reading, name):
            raise InputError(
                f"{name} applies to a table, but these ratings are a matrix, whose rows are the "
                "users and whose columns are the items. Leave it out."
            )
    return Ratings(_from_matrix(data, workspace), (), from_file)


def _from_table(
    table: Any, reading: Reading, workspace: Workspace, like: Sequence[str]
) -> tuple[SparseInput, tuple[str, ...]]:
    named = [reading.user, reading.item, reading.value]
    options = Options(encoding=reading.encoding, decimal=reading.decimal)
    expected = [name for name in named if name is not None and name is not False]
    parts = open_table(table, options, workspace, expected)
    have = set(map(plain_name, parts[0].columns))
    if like and not expected and have.issuperset(map(plain_name, like[:2])):
        valued = reading.value is None and len(like) > 2 and plain_name(like[2]) in have
        named = [like[0], like[1], like[2] if valued else False]
    columns = _chosen_columns(parts[0], named)
    checked: list[Any] = [_NoNegatives(part) for part in parts]
    drop = bool(reading.drop_missing)
    rows = read_rows(checked, columns[:2], columns[2:], workspace, drop, lambda _: _NOT_RATINGS)
    valued = len(columns) > 2
    entries = SparseInput(
        shape=tuple(map(len, rows.labels)),
        batches=((at, cells[:, 0] if valued else np.ones(len(at))) for at, cells in rows.batches),
        dtype=np.dtype(np.float64),
        mode_names=rows.names[:2],
        labels=rows.labels,
        counting=not valued,
    )
    return entries, rows.names


def _chosen_columns(part: Part, named: list[Any]) -> list[Any]:
    """Each role has the column that was named for it, or else the one in its own place."""
    taken = [find_column(part, name) for name in named if name is not None and name is not False]
    chosen = []
    for at, (role, name) in enumerate(zip(ROLES, named, strict=True)):
        there = at < len(part.columns)
        if role == "value" and (name is False or (name is None and not there)):
            break
        if name is None and (at in taken or not there or not part.columns[at]):
            none = ", or pass value=False or --no-value to count rows" * (role == "value")
            raise InputError(
                f"{part.name}: which column holds the {role}? Name it with {role}= or "
                f"--{role}{none}. Choose from: {list_columns(part)}."
            )
        chosen.append(part.columns[at] if name is None else name)
    return chosen


class _NoNegatives:
    """A part that refuses a negative number while its place in the file is still known."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        for chunk in self._part.chunks(ids, numbers):
            for at, column in zip(numbers, chunk.numbers, strict=True):
                if (negative := column < 0).any():
                    place, text = chunk.cell(int(negative.argmax()), at)
                    name = quoted(self._part.columns[at])
                    raise InputError(f"{place}: {quoted(text)} in column {name} {_NEGATIVE}")
            yield chunk


def _from_matrix(matrix: Any, workspace: Workspace) -> SparseInput:
    data = read_tensor(matrix, workspace)
    data = stored_input(data, workspace) if isinstance(data, Tensor) else data
    if len(data.shape) != 2:
        raise InputError(
            f"The ratings have the shape {data.shape}, but must be users by items. "
            "Pass a matrix, or a table with a column of users and one of items."
        )
    check_shape(data.shape)
    if isinstance(data, DenseInput):
        batches = _listed(data.array, entries_per_batch(2, workspace))
        data = SparseInput(data.shape, batches, data.array.dtype, data.mode_names, data.labels)
    check_dtype(data.dtype, "The matrix of ratings")
    return replace(data, batches=_without_negatives(data.batches))


def _listed(array: Any, step: int) -> Iterator[Batch]:
    """The cells of a dense matrix that are neither zero nor missing."""
    for box in boxes.tiles(boxes.whole(array.shape), boxes.grown((1, 1), array.shape, step)):
        block = unmasked(np.asanyarray(array[box]))
        rated = (block != 0) & ~np.isnan(block)
        yield np.argwhere(rated) + np.array([side.start for side in box]), block[rated]


def _without_negatives(batches: Iterable[Batch]) -> Iterator[Batch]:
    for coords, values in batches:
        if (negative := values < 0).any():
            (row, column), value = coords[negative.argmax()], values[negative.argmax()]
            raise InputError(
                f"The ratings, row {row}, column {column} (counting from 0): {value:g} {_NEGATIVE}"
            )
        yield coords, values
