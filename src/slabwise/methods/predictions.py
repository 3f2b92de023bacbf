"""Predictions for a table, a run of rows at a time, with some of its columns beside them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slabwise.checks import check_choice
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder, labels_text
from slabwise.readers.exports.tables import write_frames
from slabwise.readers.files.text import quoted
from slabwise.readers.formats import table_source
from slabwise.readers.options import Options
from slabwise.readers.tables.parts import (
    Chunk,
    Distinct,
    Part,
    find_column,
    list_columns,
    plain_name,
)
from slabwise.readers.tables.scanning import RowBatch, Scan
from slabwise.readers.tables.table import open_table
from slabwise.store.labels import default_names
from slabwise.store.location import PathLike

COLUMN = "prediction"
NO_VALUE = {"nan": "have no prediction"}
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})(\.[0-9]{0,99})?([eE][-+]?[0-9]{1,3})?")


class Predicted(NamedTuple):
    """``values`` has a number for each row, or a probability for each of the ``classes``."""

    kept: dict[str, Any]
    values: np.ndarray
    classes: Sequence[Any] = ()

    def to_frame(self) -> pd.DataFrame:
        own: dict[str, Any] = {COLUMN: self.values}
        if len(self.classes):
            best = np.where(np.isnan(self.values[:, 0]), -1, self.values.argmax(axis=1))
            own[COLUMN] = pd.array(list(self.classes)).take(best, allow_fill=True)
            own |= {f"p_{name}": p for name, p in zip(self.classes, self.values.T, strict=True)}
        for name in own.keys() & self.kept.keys():
            raise InputError(f"The predictions have a column {quoted(name)} too. Rename yours.")
        return pd.DataFrame(self.kept | own, copy=False)


def delivered(
    runs: Iterable[Predicted],
    as_table: bool,
    out: PathLike | None,
    overwrite: bool,
    workspace: Workspace,
) -> Any:
    """One or more ``runs`` as an array or a DataFrame, or else written to ``out``."""
    if out is not None:
        return write_frames(map(Predicted.to_frame, runs), out, workspace, overwrite, COLUMN)
    held: list[Any] = []
    n_bytes = 0
    for run in runs:
        held.append(run.to_frame() if as_table else run.values)
        n_bytes += held[-1].memory_usage(deep=True).sum() if as_table else run.values.nbytes
        workspace.require(3 * n_bytes, "Holding the predictions so far", ", or write them to out")
    if not as_table:
        return np.concatenate(held)
    texts = {name for frame in held for name in frame if frame[name].dtype.kind == "O"}
    for at, frame in enumerate(held):  # ids that began as whole numbers may go on as text
        held[at] = frame.astype({name: "string" for name in texts if frame[name].dtype.kind == "i"})
    return pd.concat(held, ignore_index=True)


class KeepingScan:
    """A ``Scan`` whose runs each come with their cells of the columns ``keep``.

    A table with no rows gives one empty run. The rows that lack a cell are told of at the end.
    """

    def __init__(self, parts: list[Part], keep: Sequence[str], *scanned: Any, **more: Any) -> None:
        self._kept: dict[str, Any] = dict.fromkeys(keep, np.zeros(0, object))
        keeping: list[Any] = [_KeepingPart(part, keep, self._kept) for part in parts]
        self._scan = Scan(keeping, *scanned, **more)

    def __iter__(self) -> Iterator[tuple[RowBatch, dict[str, Any]]]:
        for run in self._scan:
            yield run, dict(self._kept)
        if not (n_read := self._scan.n_rows + (n_dropped := self._scan.n_dropped)):
            none = Distinct(np.zeros(0, int), pd.Index([], object))
            n_ids = len(self._scan.numberings)
            numbers = np.zeros((0, len(self._scan.names) - n_ids))
            yield RowBatch([none] * n_ids, numbers, slice(None), 0, str), self._kept
        if n_dropped:
            note(f"{n_dropped:,} of {n_read:,} rows have a missing cell, and so no prediction.")


class _KeepingPart:
    """A part that also leaves, in ``kept``, its latest chunk's cells of the columns ``names``."""

    def __init__(self, part: Part, names: Sequence[str], kept: dict[str, Any]) -> None:
        self._part, self._kept = part, kept
        self._columns = {name: find_column(part, name) for name in names}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        asked = list(dict.fromkeys([*ids, *self._columns.values()]))
        for chunk in self._part.chunks(asked, numbers):
            for name, at in self._columns.items():
                self._kept[name] = _as_column(chunk.ids[asked.index(at)])
            yield chunk._replace(ids=chunk.ids[: len(ids)])


def _as_column(cells: Any) -> Any:
    if not isinstance(cells, Distinct):
        is_coded = getattr(cells, "dtype", None) == "category"  # anew in each of Dask's partitions
        return pd.Series(np.asarray(cells) if is_coded else cells).array
    ids = pd.Series(cells.ids.infer_objects())
    if ids.dtype.kind in "biu" and (cells.codes < 0).any():
        ids = ids.convert_dtypes()  # a gap would round them to floats
    return ids.array.take(cells.codes, allow_fill=True)


class KnownLabels:
    """Finds a column's cells among a model's ``labels``.

    ``fates`` has each choice for a cell that is not there but "error", with how to tell of it.
    """

    def __init__(self, name: str, labels: np.ndarray, unknown: str, fates: dict[str, str]) -> None:
        self._name, self._labels, self._fates = name, labels, fates
        self._unknown = check_choice("unknown", unknown, ("error", *fates))
        self._finder, self._n_unknown, self._example = LabelFinder(labels), 0, ""

    def positions(self, run: RowBatch, index: int) -> np.ndarray:
        """Of the run's whole rows, in its column of ids ``index``. An unknown one's is -1."""
        codes, ids = run.ids[index]
        places = self._finder.find(ids)
        if (places < 0).any():
            places[places < 0] = self._by_value.find([*map(_value_text, ids[places < 0])])
        found = places[codes[run.kept]]
        if n_unknown := int((found < 0).sum()):
            row = int(np.arange(len(codes))[run.kept][found.argmin()])
            self._n_unknown += n_unknown
            self._example = f"{quoted(ids[codes[row]])} in column {quoted(self._name)}"
            if self._unknown == "error":
                raise InputError(
                    f"{run.place(row)}: the model has not seen {self._example}. It knows "
                    f"{labels_text(self._labels)}. Correct the cell, or set unknown (--unknown) to "
                    f"{' or '.join(map(quoted, self._fates))}."
                )
        return found

    @cached_property
    def _by_value(self) -> LabelFinder:
        return LabelFinder(np.array(list(map(_value_text, self._labels)), object))

    def tell_of_unknown(self) -> None:
        if self._n_unknown:
            note(
                f"{self._n_unknown:,} row(s) hold what the model has not seen, such as "
                f"{self._example}, and {self._fates[self._unknown]}."
            )


def _value_text(label: Any) -> str:
    """One text for every way to save a value: 3 and "3.0", True and "TRUE". 007 is not 7."""
    text = str(pd.Timestamp(label) if isinstance(label, np.datetime64) else label)
    if _NUMBER.fullmatch(text):
        return str(Fraction(text))
    return {"true": "1", "false": "0"}.get(text.lower(), text.removesuffix(" 00:00:00"))


def cell_predictions(
    model: Any,
    table: Any,
    options: Options,
    workspace: Workspace,
    modes: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    unknown: str = "error",
    drop_missing: bool = False,
) -> Iterator[Predicted]:
    """For a table with a column for each of a model's modes, those and the cells' values."""
    if (source := table_source(table)) is None:
        raise InputError(
            f"{table} is no table. Give CSV or Parquet with a row for each cell, and the columns "
            f"{', '.join(model.mode_names)}."
        )
    is_named = options.header is not False and model.mode_names != default_names(len(model.shape))
    parts = open_table(source, options, workspace, [*(modes or model.mode_names * is_named), *keep])
    modes = _mode_columns(parts[0], model.mode_names, modes)
    if transform := getattr(model, "transform", None):
        note(f'The predictions are of the values after the transform "{transform}".')
    known = [
        KnownLabels(name, np.arange(length) if labels is None else labels, unknown, NO_VALUE)
        for name, length, labels in zip(modes, model.shape, model.labels, strict=True)
    ]
    for run, kept in KeepingScan(parts, [*keep, *modes], modes, (), drop_missing):
        indices = np.column_stack([each.positions(run, at) for at, each in enumerate(known)])
        values, found = np.full(len(run.numbers), np.nan), (indices >= 0).all(axis=1)
        if found.any():
            values[np.arange(len(values))[run.kept][found]] = model.predict(indices[found])
        yield Predicted(kept, values)
    for each in known:
        each.tell_of_unknown()


def _mode_columns(part: Part, names: tuple[str, ...], given: Sequence[str] | None) -> list[str]:
    """The columns go by the modes' names, or if one side has no names, by position."""
    present = set(map(plain_name, part.columns))
    if given is None and all(plain_name(name) in present for name in names):
        given = names
    elif given is None and (not part.has_header or names == default_names(len(part.columns))):
        given = part.columns[: len(names)]
    if given is None or len(given) != len(names):
        raise InputError(
            f"The model's modes are {', '.join(names)}, and {part.name} has the columns "
            f"{list_columns(part)}. Name one for each mode, in that order, with --modes."
        )
    return [part.columns[find_column(part, name)] for name in given]
