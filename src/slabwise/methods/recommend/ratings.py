"""A user's ratings, from a table or a matrix, as a stream of checked entries."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.limits import check_shape
from slabwise.methods.recommend.columns import ROLES, chosen_columns
from slabwise.readers.describing import held_labels
from slabwise.readers.files.shares import Share
from slabwise.readers.files.text import quoted
from slabwise.readers.formats import table_source
from slabwise.readers.inputs import Batch, DenseInput, SharedBatches, SparseInput
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.options import Options
from slabwise.readers.routing import read_tensor, shared_batches, stored_input
from slabwise.readers.tables.parts import Chunk, Part, plain_name
from slabwise.readers.tables.table import open_table, read_rows
from slabwise.store import boxes
from slabwise.store.borrowed import unmasked
from slabwise.store.sources import SparseSource
from slabwise.store.tensor import Tensor, source_of

_NEGATIVE = "is negative. A rating counts plays, purchases or stars: correct it, or leave it out."
_NOT_RATINGS = " If this column holds no ratings, name another with value= or --value"
_COUNT_ROWS = ", or count rows with value=False or --no-value"


@dataclass(frozen=True)
class Reading:
    """How to read a table. `implicit_als` describes the fields."""

    user: Any = None
    item: Any = None
    value: Any = None
    encoding: str | None = None
    decimal: str | None = None
    drop_missing: bool = False
    sep: str | None = None
    header: bool | None = None

    def open(
        self, table: Any, like: Sequence[str], workspace: Workspace, more: Sequence[str] = ()
    ) -> tuple[list[Part], list[Any]]:
        """A table's parts, and the names that are known of the user's, item's and value's columns.

        A table that has the id columns ``like`` is read by those names, unless others are given.
        Its value is then False if ``like``'s is not there. ``more`` are other columns that it has.
        """
        named = [self.user, self.item, self.value]
        expected = [name for name in named if name is not None and name is not False]
        options = Options(
            encoding=self.encoding, decimal=self.decimal, sep=self.sep, header=self.header
        )
        parts = open_table(table, options, workspace, [*expected, *more])
        have = set(map(plain_name, parts[0].columns))
        if like and not expected and have.issuperset(map(plain_name, like[:2])):
            valued = self.value is None and len(like) > 2 and plain_name(like[2]) in have
            named = [like[0], like[1], like[2] if valued else False]
        return parts, named


@dataclass(frozen=True)
class Ratings:
    """``entries`` has users as mode 0. ``columns`` are a table's: user, item and perhaps value."""

    entries: SparseInput
    columns: tuple[str, ...]
    from_file: bool


def read_ratings(
    data: Any,
    reading: Reading,
    workspace: Workspace,
    like: Sequence[str] = (),
    explicit: bool = False,
) -> Ratings:
    """``explicit`` ratings are stars: they may be negative, and those of one pair are averaged."""
    from_file = isinstance(data, str | os.PathLike | Tensor)
    if (table := table_source(data)) is not None:
        entries, columns = _from_table(table, reading, workspace, like, explicit)
    else:
        entries, columns = _from_matrix(data, reading, workspace, explicit), ()
    return Ratings(replace(entries, aggregate="mean") if explicit else entries, columns, from_file)


def check_indices(entries: SparseInput, known: Sequence[np.ndarray], what: str) -> None:
    """The indices of a matrix must not pass for a model's ids."""
    for labels, ids, role in zip(entries.labels or (None, None), known, ROLES, strict=False):
        if labels is None and not np.array_equal(ids, np.arange(len(ids))):
            raise InputError(
                f"{what} are a matrix with no labels, but the model knows each {role} by an id. "
                "Pass them as a table."
            )


def _from_table(
    table: Any, reading: Reading, workspace: Workspace, like: Sequence[str], explicit: bool
) -> tuple[SparseInput, tuple[str, ...]]:
    parts, (user, item, value) = reading.open(table, like, workspace)
    columns = chosen_columns(
        parts[0], [user, item, reading.value if explicit and not value else value]
    )
    if explicit and len(columns) < len(ROLES):
        raise InputError(
            f"{parts[0].name}: explicit_als needs a column of ratings. Name it with value= or "
            "--value. For a log with none, use implicit_als."
        )
    checked: list[Any] = parts if explicit else list(map(_NoNegatives, parts))
    drop, cure = bool(reading.drop_missing), _NOT_RATINGS + _COUNT_ROWS * (not explicit) + "."
    rows = read_rows(checked, columns[:2], columns[2:], workspace, drop, lambda _: cure)
    pairs = zip(rows.labels, rows.names, strict=False)
    entries = SparseInput(
        shape=tuple(map(len, rows.labels)),
        batches=rows.batches,
        dtype=np.dtype(np.float64),
        mode_names=rows.names[:2],
        labels=tuple(held_labels(*pair, workspace) for pair in pairs),
        counting=len(columns) == 2,
    )
    return entries, rows.names


class _NoNegatives:
    """A part that refuses a negative number while its place in the file is still known."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def __reduce__(self) -> tuple:
        return _NoNegatives, (self._part,)

    def shares(self, size: int, workspace: Workspace) -> list[Share]:
        shares = self._part.shares(size, workspace)
        return [replace(each, parts=list(map(_NoNegatives, each.parts))) for each in shares]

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


def _from_matrix(
    matrix: Any, reading: Reading, workspace: Workspace, explicit: bool
) -> SparseInput:
    for name, given in vars(reading).items():
        if given is not getattr(Reading, name):
            raise InputError(
                f"{name} applies to a table, but these ratings are a matrix, whose rows are the "
                "users and whose columns are the items. Leave it out."
            )
    data = read_tensor(matrix, workspace)
    if isinstance(data, Tensor):
        source, data = source_of(data), stored_input(data, workspace)
        if isinstance(source, SparseSource) and isinstance(data, SparseInput):
            data = replace(data, batches=shared_batches(source, workspace))
    if len(data.shape) != 2:
        raise InputError(
            f"The ratings have the shape {data.shape}, but must be users by items. "
            "Pass a matrix, or a table with a column of users and one of items."
        )
    check_shape(data.shape)
    if isinstance(data, DenseInput):
        batches = _listed(data.array, entries_per_batch(2, workspace), explicit)
        data = SparseInput(data.shape, batches, data.array.dtype, data.mode_names, data.labels)
    check_dtype(data.dtype, "The matrix of ratings")
    checked = SharedBatches.of(data.batches).then(_without_negatives)
    return data if explicit else replace(data, batches=checked)


def _listed(array: Any, step: int, explicit: bool) -> Iterator[Batch]:
    """The cells of a dense matrix that are not missing, nor zero unless that can be a rating."""
    tiles = list(boxes.tiles(boxes.whole(array.shape), boxes.grown((1, 1), array.shape, step)))

    def blocks() -> Iterator[np.ndarray]:
        return (unmasked(np.asanyarray(array[box])) for box in tiles)

    zeros_count, n_zeros = explicit and any(np.isnan(block).any() for block in blocks()), 0
    for box, block in zip(tiles, blocks(), strict=True):
        rated = ((block != 0) | zeros_count) & ~np.isnan(block)
        n_zeros += block.size - int(np.count_nonzero(block))
        yield np.argwhere(rated) + np.array([side.start for side in box]), block[rated]
    if explicit and n_zeros:
        note(
            f"The matrix has NaN for no rating, so its {n_zeros:,} zero(s) count as ratings."
            if zeros_count
            else f"Took the matrix's {n_zeros:,} zero(s) as no rating. If 0 is one, use NaN."
        )


def _without_negatives(batch: Batch) -> Batch:
    coords, values = batch
    if (negative := values < 0).any():
        (row, column), value = coords[negative.argmax()], values[negative.argmax()]
        raise InputError(
            f"The ratings, row {row}, column {column} (counting from 0): {value:g} {_NEGATIVE}"
        )
    return batch
