"""A model's predictions, for a table that is read a run of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder
from slabwise.methods.regress.design import level_text
from slabwise.methods.regress.opening import MISSING_CATEGORIES, open_parts
from slabwise.readers.options import Options
from slabwise.readers.tables.matrix import Matrix
from slabwise.readers.tables.parts import Part
from slabwise.readers.tables.scanning import Run, Scan
from slabwise.readers.text import quoted

if TYPE_CHECKING:
    from slabwise.methods.regress.model import Regression

COLUMN = "prediction"


def predictions(
    model: "Regression", data: Any, drop_missing: bool | None, options: Options, session: Session
) -> Iterator[np.ndarray]:
    design, coef = model._design, model.coef.to_numpy()
    parts = open_parts(data, None, model.features, options, session)
    _name_columns(parts[0], model, isinstance(data, np.ndarray | list | tuple))
    drop = model.drop_missing if drop_missing is None else drop_missing
    scan = Scan(parts, list(design.categories), design.numbers, drop, MISSING_CATEGORIES)
    weights = coef[[design.places[name].start for name in design.numbers]]
    effects = [
        _Effects(name, labels, np.append([0] * design.n_base(name), coef[design.places[name]]))
        for name, labels in design.categories.items()
    ]
    for run in scan:
        margins = np.full(len(run.numbers), np.nan)
        # Unlike BLAS, einsum starts no threads to spin beside the parser's.
        margins[run.kept] = np.einsum("ij,j->i", run.numbers[run.kept], weights) + model.intercept
        for index, each in enumerate(effects):
            margins[run.kept] += each.of(run, index)
        yield expit(margins) if model.family == "logistic" else margins
    if scan.n_dropped:
        n_read = scan.n_rows + scan.n_dropped
        note(f"{scan.n_dropped:,} of {n_read:,} rows have a missing cell, and so no prediction.")


def gathered(runs: Iterable[np.ndarray], session: Session) -> np.ndarray:
    held, n_bytes = [np.zeros(0)], 0
    for run in runs:
        held.append(run)
        n_bytes += run.nbytes
        session.require(3 * n_bytes, "Holding the predictions so far", ", or write them to out")
    return np.concatenate(held)


def _name_columns(part: Part, model: "Regression", is_array: bool) -> None:
    """A matrix has the columns of the matrix that was fitted, or else the features in order."""
    if not (is_array or isinstance(part, Matrix)):
        return
    width = model._matrix_width or len(model.features)
    if len(part.columns) != width:
        raise InputError(
            f"The model takes a matrix of {width:,} column(s), but this one has "
            f"{len(part.columns):,}. Give each case a row; one case has the shape (1, {width})."
        )
    if model._matrix_width is None:
        part.columns = list(model.features)


class _Effects:
    """What each category of one column adds to the margin."""

    def __init__(self, name: str, labels: np.ndarray, effects: np.ndarray) -> None:
        self._name, self._labels, self._effects = name, labels, effects
        self._index = LabelFinder(labels)

    def of(self, run: Run, index: int) -> np.ndarray:
        codes, ids = run.ids[index]
        found = self._index.find(ids)[codes[run.kept]]
        if (found < 0).any():
            row = int(np.arange(len(codes))[run.kept][found.argmin()])
            known = ", ".join(quoted(level_text(label)) for label in self._labels[:10])
            raise InputError(
                f"{run.place(row)}: {quoted(level_text(ids[codes[row]]))} in column "
                f"{quoted(self._name)} is a category that the model has not seen. It knows "
                f"{known}{', ...' * (len(self._labels) > 10)}. Correct the cell, or fit again with "
                "rows of that category."
            )
        return self._effects[found]
