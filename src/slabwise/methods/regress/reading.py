"""From a user's data to rows that passes can read. Text is parsed here, once."""

import json
import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.methods.regress.design import DesignMatrix
from slabwise.methods.regress.losses import RegressionLoss, SquaredLoss, check_classes, class_loss
from slabwise.methods.regress.opening import (
    MISSING_CATEGORIES,
    as_series,
    check_length,
    choose_features,
    is_column_of,
    is_name,
    listed,
    open_parts,
    spelled,
    tabulated,
    typed_categories,
    with_vector,
)
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.readers.objects import entries_per_batch, is_data_frame
from slabwise.readers.opening import sparse_source
from slabwise.readers.options import Options
from slabwise.readers.routing import stored_batches
from slabwise.readers.tables.frames import as_numbers
from slabwise.readers.tables.matrix import Matrix
from slabwise.readers.tables.numbering import check_room
from slabwise.readers.tables.parts import Part
from slabwise.readers.tables.scanning import RowBatch, Scan
from slabwise.store.rows import MatrixRows, RowSource, RowWriter, SparseRows
from slabwise.store.sources import DenseSource, SparseSource

_CHUNK_BYTES = 16 << 20
_SENT_BYTES = 16 << 20  # a table up to this size is sent to workers, so needs no shared scratch


@dataclass(frozen=True)
class ColumnChoice:
    """What the user asked to have read."""

    logistic: bool
    target: Any
    weights: Any = None
    features: Any = None
    categorical: Any = None
    fit_intercept: bool = True
    drop_missing: bool = False
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Cases:
    """A row of ``source`` holds the design's numbers, and then a code for each categorical column.

    ``ranks`` turn each such column's codes into positions among its categories. Every weight is
    above 0. A matrix is used unchecked, and ``check_cells()`` names its first cell that is no
    finite number, if it has one.
    """

    source: RowSource | SparseRows
    design: DesignMatrix
    target: str
    weights: str | None
    loss: RegressionLoss
    ranks: list[np.ndarray]
    n_dropped: int
    matrix_width: int | None
    check_cells: Callable[[], None]


def read_cases(data: Any, choice: ColumnChoice, session: Session) -> Cases:
    table = _open_columns(tabulated(data), choice, session)
    matrix = table.parts[0]
    if isinstance(matrix, Matrix) and not table.categorical:
        source = matrix.source
        if isinstance(source, SparseSource):
            return _sparse_cases(table, source, session)
        is_plain = not choice.drop_missing and table.is_all(source)
        if isinstance(table.weights, pd.Series):
            is_plain = is_plain and bool(as_numbers(table.weights).all())
        streams = source.slab_mode == 0 and not session.on_cluster
        if is_plain and isinstance(source, DenseSource) and (source.in_memory or streams):
            y, weights, loss, kept, _ = _outcomes(table, session)
            if kept is None:
                return table.cases(MatrixRows(source, y, weights), loss)
    return _parsed_cases(table, session)


@dataclass(frozen=True)
class _ChosenColumns:
    """``weights`` is a column's name, or a vector for a matrix or a file, or None."""

    parts: list[Part]
    target: str
    weights: str | pd.Series | None
    features: tuple[str, ...]
    categorical: list[str]
    choice: ColumnChoice

    def is_all(self, source: Any) -> bool:
        """Whether the features are the columns of the matrix ``source``, in order."""
        return list(self.features) == self.parts[0].columns[: source.shape[1]]

    def cases(
        self, source: Any, loss: RegressionLoss, n_dropped: int = 0, labelled: Any = ()
    ) -> Cases:
        """``labelled`` holds the labels and the ranks of each categorical column."""
        categories = {name: each[0] for name, each in zip(self.categorical, labelled, strict=True)}
        design = DesignMatrix(self.features, categories, self.choice.fit_intercept)
        part, ranks, weights = self.parts[0], [each[1] for each in labelled], self.weights
        width = part.source.shape[1] if isinstance(part, Matrix) and part.first is None else None
        name = str(weights.name or "weights") if isinstance(weights, pd.Series) else weights
        return Cases(source, design, self.target, name, loss, ranks, n_dropped, width, self._check)

    def _check(self) -> None:
        for _ in _CaseScan(self, self.features).scan if isinstance(self.parts[0], Matrix) else ():
            pass

    def text_cure(self, name: str) -> str:
        if name == self.target:
            return " For classes, use logistic_regression or --family logistic."
        if name not in self.features:
            return ""
        names = [*self.categorical, name]
        as_list = json.dumps(names, ensure_ascii=False)
        return (
            f" If the column holds categories, pass categorical={as_list}"
            f" or --categorical {shlex.quote(','.join(names))}. To leave it out, list the columns "
            "to use in features or --features."
        )


def _open_columns(data: Any, choice: ColumnChoice, session: Session) -> _ChosenColumns:
    features = None if choice.features is None else listed("features", choice.features)
    categorical = listed("categorical", choice.categorical)
    target, weights = choice.target, choice.weights
    declared = typed_categories(data)
    if is_column_of(data, weights):
        weights = str(weights.name)
    elif not (weights is None or is_name(weights)) and is_data_frame(data):
        data, weights = with_vector(data, weights, "weights", session)
    expected = [*filter(is_name, (target, weights)), *(features or ()), *categorical]
    parts = open_parts(data, target, expected, choice.options, session)
    first = parts[0]
    is_libsvm = isinstance(first, Matrix) and first.first is not None
    if target is None and not is_libsvm:
        raise InputError("target must be given (--target): the column or the vector to explain.")
    if is_libsvm and isinstance(target, str) and target != first.columns[-1]:
        raise InputError(
            f"The target of libsvm text is its labels, not {quoted(target)}. Leave it out."
        )
    target = spelled(first, target) if is_name(target) and not is_libsvm else first.columns[-1]
    if weights is not None:
        weights = (
            spelled(first, weights) if is_name(weights) else as_series(weights, "weights", session)
        )
    categorical = [spelled(first, column) for column in categorical]
    column = weights if isinstance(weights, str) else None
    chosen = choose_features(first, target, column, features, categorical)
    typed = {*categorical, *declared}
    categorical = [name for name in chosen if name in typed] if typed else []
    return _ChosenColumns(parts, target, weights, chosen, categorical, choice)


class _CaseScan:
    """One trip over the target, the weights and some ``features``, which sums up the target.

    For each run it yields which of its rows count, and those rows' blocks of columns: the numbers,
    each category's codes, the weights if there are any, and the target or its codes.
    """

    def __init__(self, table: _ChosenColumns, features: tuple[str, ...]) -> None:
        self._table, self._logistic = table, table.choice.logistic
        ids = [*(table.categorical if features else ()), *[table.target] * self._logistic]
        numbers = [name for name in features if name not in table.categorical]
        self._n_numbers = len(numbers)
        numbers += [table.target] * (not self._logistic)
        if isinstance(table.weights, str):
            numbers += [table.weights] * (table.weights not in numbers)
            self._weights_at = numbers.index(table.weights)
        drop = table.choice.drop_missing
        self.scan = Scan(table.parts, ids, numbers, drop, MISSING_CATEGORIES, table.text_cure)
        self._squares, self._totals = SquaredLoss(), np.zeros(0)
        self._n_read = self._n_counted = 0

    def __iter__(self) -> Iterator[tuple[Any, list[np.ndarray]]]:
        for run in self.scan:
            kept, weights = self._weighed(run)
            numbers, self._n_read = run.numbers[kept], self._n_read + len(run.numbers)
            self._n_counted += len(numbers)
            yield kept, self._blocks(run, kept, numbers, weights) if len(numbers) else []

    def _blocks(
        self, run: RowBatch, kept: Any, numbers: np.ndarray, weights: Any
    ) -> list[np.ndarray]:
        codes = [
            numbering.number(each.codes[kept], each.ids)[:, None]
            for numbering, each in zip(self.scan.numberings, run.ids, strict=True)
        ]
        y = codes.pop() if self._logistic else numbers[:, self._n_numbers, None]
        if self._logistic:
            totals = np.bincount(y[:, 0], weights, len(self._totals)).astype(np.float64)
            totals[: len(self._totals)] += self._totals
            self._totals = totals
            check_classes(self._table.target, len(totals), max(self._n_counted, 500))
        else:
            self._squares = self._squares.plus(y[:, 0], weights)
        beside = [] if weights is None else [weights[:, None]]
        if not (codes or beside or self._logistic):
            return [numbers]
        return [numbers[:, : self._n_numbers], *codes, *beside, y]

    def _weighed(self, run: RowBatch) -> tuple[Any, np.ndarray | None]:
        """Which rows are whole and have a weight above 0, and their weights."""
        given, n_rows = self._table.weights, len(run.numbers)
        if given is None:
            return run.kept, None
        if isinstance(given, str):
            weights = run.numbers[:, self._weights_at]
        else:  # a vector that is too short is refused at the end, when the rows have been counted
            weights = as_numbers(given.iloc[self._n_read : self._n_read + n_rows])
            weights = np.append(weights, np.zeros(n_rows - len(weights)))
        kept = np.zeros(n_rows, bool)
        kept[run.kept] = True
        if self._table.choice.drop_missing and (n := int((kept & np.isnan(weights)).sum())):
            kept &= ~np.isnan(weights)
            self.scan.n_rows, self.scan.n_dropped = self.scan.n_rows - n, self.scan.n_dropped + n
        if (bad := kept & ~((weights >= 0) & (weights < np.inf))).any():
            row = int(bad.argmax())
            cell = weights[row] if isinstance(given, str) else given.iloc[self._n_read + row]
            raise InputError(
                f"{run.place(row)}: the weight is {quoted(cell)}. Give a finite number, 0 or more."
            )
        kept &= weights > 0
        return kept, weights[kept]

    def finish(self) -> tuple[RegressionLoss, list[tuple[np.ndarray, np.ndarray]]]:
        """The loss, and the labels and ranks of each categorical column."""
        if isinstance(self._table.weights, pd.Series):
            check_length(self._table.weights, self._n_read, "weights")
        self.scan.finish()
        if not self._n_counted:
            raise InputError("Every weight is zero. Give some rows a weight above 0.")
        if n_idle := self.scan.n_rows - self._n_counted:
            note(f"Left out {n_idle:,} of {self.scan.n_rows:,} rows, whose weight is 0.")
        labelled = [numbering.finish() for numbering in self.scan.numberings]
        if not self._logistic:
            return self._squares, labelled
        labels, ranks = labelled.pop()
        check_classes(self._table.target, len(labels), self._n_counted)
        totals = np.bincount(ranks, self._totals)
        return class_loss(self._table.target, labels, totals, ranks), labelled


def _parsed_cases(table: _ChosenColumns, session: Session) -> Cases:
    trip, weighted = _CaseScan(table, table.features), table.weights is not None
    writer = RowWriter(
        len(table.features) + weighted + 1,
        min(_CHUNK_BYTES, session.memory // 32),
        min(session.memory // 4, _SENT_BYTES) if session.on_cluster else session.memory // 4,
        lambda: session.place().child("rows.zarr"),
    )
    for _, blocks in trip:
        if blocks:
            writer.add(blocks)
            check_room(trip.scan.numberings, session)
    loss, labelled = trip.finish()
    return table.cases(writer.finish(weighted), loss, trip.scan.n_dropped, labelled)


def _outcomes(table: _ChosenColumns, session: Session) -> tuple:
    """A matrix's target, weights and loss; which rows count, unless all do; and those dropped."""
    matrix = table.parts[0]
    assert isinstance(matrix, Matrix)
    if (plain := _plain_outcomes(table, matrix)) is not None:
        return *plain, None, 0
    trip, masks, parts = _CaseScan(table, ()), [], []
    session.require(48 * matrix.source.shape[0], "Holding the target")
    for kept, blocks in trip:
        masks.append(np.ones(len(blocks[0]), bool) if isinstance(kept, slice) else kept)
        parts += [np.hstack(blocks, dtype=np.float64)] if blocks else []
    loss, _ = trip.finish()
    cells, kept = np.concatenate(parts), np.concatenate(masks)
    weights = None if table.weights is None else cells[:, 0]
    return cells[:, -1], weights, loss, None if kept.all() else kept, trip.scan.n_dropped


def _plain_outcomes(table: _ChosenColumns, matrix: Matrix) -> tuple | None:
    """The target's vector as it is, if it has no weights, and is finite numbers or two of them."""
    if table.weights is not None or matrix.vector is None:
        return None
    if (y := matrix.vector.to_numpy()).dtype.kind not in "biuf":
        return None
    if not table.choice.logistic:
        squares = SquaredLoss().plus(y, None)
        return (y, None, squares) if math.isfinite(squares.mean) else None
    ends = np.array([y.min(), y.max()])
    counts, exact = np.array([np.count_nonzero(y == end) for end in ends]), ends.astype(np.float64)
    if counts.sum() != len(y) or not np.isfinite(exact).all() or exact[0] == exact[1]:
        return None
    return y, None, class_loss(table.target, ends, counts, None)


def _sparse_cases(table: _ChosenColumns, source: SparseSource, session: Session) -> Cases:
    y, weights, loss, kept, n_dropped = _outcomes(table, session)
    if kept is not None or not table.is_all(source):
        columns = pd.Index(table.features).get_indexer(table.parts[0].columns)
        rows = np.arange(len(y)) if kept is None else np.where(kept, kept.cumsum() - 1, -1)

        def batches(whole: SparseSource = source) -> Iterator[Batch]:
            for coords, values in stored_batches(whole, entries_per_batch(2, session)):
                coords = np.column_stack([rows[coords[:, 0]], columns[coords[:, 1]]])
                chosen = (coords >= 0).all(axis=1)
                yield coords[chosen], values[chosen]

        part = SparseInput((len(y), len(table.features)), batches(), source.dtype)
        source = sparse_source(part, 0, session, not (source.in_memory or source.private))
    return table.cases(SparseRows(source, y, weights), loss, n_dropped)
