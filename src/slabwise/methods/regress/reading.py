"""From a user's data to rows that passes can read. Text is parsed here, once."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.methods.regress.design import Design
from slabwise.methods.regress.losses import Loss, Squares, log_loss, wrong_classes
from slabwise.methods.regress.opening import (
    MISSING_CATEGORIES,
    choose_features,
    is_name,
    listed,
    open_parts,
    spelled,
    typed_categories,
)
from slabwise.readers.options import Options
from slabwise.readers.tables.matrix import Matrix
from slabwise.readers.tables.parts import Part
from slabwise.readers.tables.scanning import Scan
from slabwise.readers.tables.table import check_room
from slabwise.store.location import Folder
from slabwise.store.rows import MatrixRows, RowSource, RowWriter
from slabwise.store.sources import DenseSource

_CHUNK_BYTES = 16 << 20
_SENT_BYTES = 16 << 20  # a table up to this size is sent to workers, so needs no shared scratch
_MOST_CLASSES = 20  # reading stops at this many: the target is plainly a quantity or an id


@dataclass(frozen=True)
class Request:
    """What the user asked to have read."""

    logistic: bool
    features: Any = None
    categorical: Any = None
    fit_intercept: bool = True
    drop_missing: bool = False
    encoding: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Data:
    """A row of ``source`` holds the design's numbers, and then a code for each categorical column.

    ``ranks`` turn each such column's codes into positions among its categories. A matrix is used
    unchecked, and ``check_cells()`` names its first cell that is no finite number, if it has one.
    """

    source: RowSource
    design: Design
    target: str
    loss: Loss
    ranks: list[np.ndarray]
    n_dropped: int
    drop_missing: bool
    matrix_width: int | None
    check_cells: Callable[[], object] = lambda: None


def read_data(data: Any, target: Any, request: Request, session: Session) -> Data:
    features = None if request.features is None else listed("features", request.features)
    categorical, named = listed("categorical", request.categorical), is_name(target)
    expected = [*([target] if named else []), *(features or ()), *categorical]
    options = Options(encoding=request.encoding, decimal=request.decimal)
    vector = None if named else np.asarray(None) if target is None else target
    parts = open_parts(data, vector, expected, options, session)
    first = parts[0]
    name = spelled(first, target) if named else first.columns[-1]
    categorical = [spelled(first, column) for column in categorical]
    chosen = choose_features(first, name, features, categorical)
    declared = {*categorical, *typed_categories(data)}
    table = _Table(parts, name, chosen, [each for each in chosen if each in declared], request)
    is_plain = features is None and not (categorical or request.drop_missing)
    return (is_plain and _in_place(table, session)) or _parsed(table, session)


@dataclass(frozen=True)
class _Table:
    parts: list[Part]
    target: str
    features: tuple[str, ...]
    categorical: list[str]
    request: Request

    @property
    def matrix_width(self) -> int | None:
        return self.parts[0].source.shape[1] if isinstance(self.parts[0], Matrix) else None

    def scan(self) -> Scan:
        """The target is the last of the ids, or else of the numbers."""
        ids = list(self.categorical)
        numbers = [name for name in self.features if name not in self.categorical]
        (ids if self.request.logistic else numbers).append(self.target)
        drop = self.request.drop_missing
        return Scan(self.parts, ids, numbers, drop, MISSING_CATEGORIES, self._text_cure)

    def _text_cure(self, name: str) -> str:
        if name == self.target:
            return " For two classes, use logistic_regression or --family logistic."
        names = [*self.categorical, name]
        as_list = json.dumps(names, ensure_ascii=False)
        return (
            f" If the column holds categories, pass categorical={as_list}"
            f" or --categorical {shlex.quote(','.join(names))}. To leave it out, list the columns "
            "to use in features or --features."
        )


def _in_place(table: _Table, session: Session) -> Data | None:
    """A dense matrix where it lies, if its rows can be read so, and its target is sound."""
    matrix = table.parts[0]
    if not isinstance(matrix, Matrix) or matrix.vector is None:
        return None
    source, y = matrix.source, matrix.vector.to_numpy()
    streams = source.slab_mode == 0 and not session.on_cluster
    if not (isinstance(source, DenseSource) and (source.in_memory or streams)):
        return None
    if y.dtype.kind not in "biuf" or (loss := _loss_of(table, y)) is None:
        return None
    design = Design(table.features, {}, table.request.fit_intercept)

    def check_cells() -> None:
        for _ in table.scan():
            pass

    return Data(
        MatrixRows(source, y),
        design,
        table.target,
        loss,
        [],
        0,
        False,
        source.shape[1],
        check_cells,
    )


def _loss_of(table: _Table, y: np.ndarray) -> Loss | None:
    if not table.request.logistic:
        squares = Squares().plus(y)
        return squares if math.isfinite(squares.mean) else None
    ends = np.array([y.min(), y.max()])
    counts = [np.count_nonzero(y == end) for end in ends]
    exact = ends.astype(np.float64)
    if sum(counts) != len(y) or not np.isfinite(exact).all() or exact[0] == exact[1]:
        return None
    return log_loss(table.target, ends, counts, ends)


def _parsed(table: _Table, session: Session) -> Data:
    scan, logistic = table.scan(), table.request.logistic
    writer = RowWriter(
        len(table.features) + 1,
        min(_CHUNK_BYTES, session.memory // 32),
        min(session.memory // 4, _SENT_BYTES) if session.on_cluster else session.memory // 4,
        lambda: Folder(session.folder() / "rows.zarr", durable=False),
    )
    squares, counts = Squares(), np.zeros(_MOST_CLASSES, int)
    for run in filter(lambda run: run.n_kept, scan):
        numbers = run.numbers[run.kept]
        codes = [
            numbering.number(each.codes[run.kept], each.ids)[:, None]
            for numbering, each in zip(scan.numberings, run.ids, strict=True)
        ]
        if not logistic:
            squares = squares.plus(numbers[:, -1])
            writer.add([numbers[:, :-1], *codes, numbers[:, -1:]] if codes else [numbers])
        elif codes[-1].max() < _MOST_CLASSES:
            counts += np.bincount(codes[-1][:, 0], minlength=_MOST_CLASSES)
            writer.add([numbers, *codes])
        else:
            labels = scan.numberings[-1].finish()[0]
            raise wrong_classes(table.target, labels, f"{len(labels):,} or more")
        check_room(scan.numberings, session)
    scan.finish()
    finished = [numbering.finish() for numbering in scan.numberings]
    categories = dict(zip(table.categorical, (labels for labels, _ in finished), strict=False))
    design = Design(table.features, categories, table.request.fit_intercept)
    loss = _classes(table.target, *finished.pop(), counts) if logistic else squares
    ranks, dropped = [ranks for _, ranks in finished], (scan.n_dropped, table.request.drop_missing)
    return Data(writer.finish(), design, table.target, loss, ranks, *dropped, table.matrix_width)


def _classes(name: str, labels: np.ndarray, ranks: np.ndarray, counts: np.ndarray) -> Loss:
    codes = np.argsort(ranks)
    return log_loss(name, labels, counts[codes], codes)
