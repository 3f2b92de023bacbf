"""A regression's predictions, for a table that is read a run of rows at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from slabwise.checks import check_choice
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.predictions import NO_VALUE, KeepingScan, KnownLabels, Predicted
from slabwise.methods.regress.design import DesignMatrix
from slabwise.methods.regress.opening import (
    MISSING_CATEGORIES,
    listed,
    open_parts,
    spelled,
    tabulated,
)
from slabwise.readers.options import Options
from slabwise.readers.tables.matrix import Matrix, column_names, free_name
from slabwise.readers.tables.parts import Part
from slabwise.readers.tables.scanning import RowBatch
from slabwise.store.sources import SparseSource

_FATES = {"base": "were taken for the first category"} | NO_VALUE


class Predictor:
    """``coef`` has a row for the intercept and for each coefficient, and a column for a margin."""

    def __init__(
        self,
        design: DesignMatrix,
        coef: np.ndarray,
        classes: tuple[Any, ...] | None,
        matrix_width: int | None,
        unknown: str,
    ) -> None:
        check_choice("unknown", unknown, ("error", *_FATES))
        self._design, self._classes, self._matrix_width = design, classes or (), matrix_width
        by_kernel = np.zeros((design.width + 1, coef.shape[1]))  # the last row is a base's
        by_kernel[design.order] = coef[1:]
        self._intercept = coef[0]
        self._slopes = by_kernel[design.intercept :][: len(design.numbers)]
        self._categories = []
        for name, labels in design.categories.items():
            effects = by_kernel[design.dummies[name]]  # and last, those of an unknown category
            effects = np.vstack([effects, effects[0] * (np.nan if unknown == "nan" else 1)])
            self._categories.append((KnownLabels(name, labels, unknown, _FATES), effects))

    def runs(
        self, data: Any, keep: Any, drop_missing: bool, options: Options, session: Session
    ) -> Iterator[Predicted]:
        design, keep = self._design, listed("keep", keep)
        expected = [*design.features, *keep]
        parts = open_parts(tabulated(data), None, expected, options, session, self._indices)
        self._name_columns(parts[0], isinstance(data, np.ndarray | list | tuple))
        keep = [spelled(parts[0], name) for name in keep]
        numbers, margins_of = self._linear_part(parts[0])
        ids = list(design.categories)
        for run, kept in KeepingScan(parts, keep, ids, numbers, drop_missing, MISSING_CATEGORIES):
            margins = np.full((len(run.numbers), len(self._intercept)), np.nan)
            margins[run.kept] = margins_of(run)
            for index, (known, effects) in enumerate(self._categories):
                margins[run.kept] += effects[known.positions(run, index)]
            yield self._predicted(kept, margins)
        for known, _ in self._categories:
            known.tell_of_unknown()

    def _linear_part(self, part: Part) -> tuple[list[str], Callable[[RowBatch], np.ndarray]]:
        """The columns of numbers to read, and what those add to the margins of each next run."""
        numbers, start = self._design.numbers, 0
        if not (isinstance(part, Matrix) and isinstance(part.source, SparseSource)):
            # Unlike BLAS, einsum starts no threads to spin beside the parser's.
            return numbers, lambda run: np.einsum("ij,jk->ik", run.numbers[run.kept], self._slopes)
        factor = np.zeros((part.source.shape[1], len(self._intercept)))
        factor[pd.Index(part.columns).get_indexer(numbers)] = self._slopes

        def product(run: RowBatch) -> np.ndarray:
            nonlocal start
            return part.times(slice(start, start := start + len(run.numbers)), factor)[run.kept]

        return numbers[:1], product  # the entries are multiplied as they lie

    def _predicted(self, kept: dict[str, Any], margins: np.ndarray) -> Predicted:
        margins = margins + self._intercept
        if len(self._classes) > 2:
            return Predicted(kept, softmax(margins, axis=1), self._classes)
        return Predicted(kept, expit(margins[:, 0]) if self._classes else margins[:, 0])

    def _own_indices(self) -> range | None:
        """The indices that the features' names span, if the model came from libsvm text."""
        names = self._design.features
        if self._matrix_width is None and all(re.fullmatch("x(0|[1-9][0-9]*)", n) for n in names):
            indices = [int(name[1:]) for name in names]
            return range(min(indices), max(indices) + 1)
        return None

    def _indices(self, least: int, most: int) -> range:
        """Which of the features of libsvm text are the model's."""
        if (own := self._own_indices()) is not None:
            return own
        width = self._matrix_width or len(self._design.features)
        if (least == 0) == (most >= width) or most > width:
            raise InputError(
                f"The model has {width:,} columns, and the libsvm text has indices from {least} to "
                f"{most}, so which is which is in doubt. The file must list index 0 if it counts "
                f"from there, or else {width}, if only with the value 0, and none beyond."
            )
        return range(least, least + width)

    def _name_columns(self, part: Part, is_array: bool) -> None:
        """A matrix has the columns of the matrix that was fitted, or else the features in order."""
        if isinstance(part, Matrix):
            if part.first is not None and self._own_indices() is not None:
                return
        elif not is_array:
            return
        found = part.source.shape[1] if isinstance(part, Matrix) else len(part.columns)
        if found != (width := self._matrix_width or len(self._design.features)):
            raise InputError(
                f"The model takes a matrix of {width:,} column(s), but this one has "
                f"{found:,}. Give each case a row; one case has the shape (1, {width})."
            )
        names = self._design.features if self._matrix_width is None else column_names(width)
        part.columns = [*names, *(free_name(name, "y", names) for name in part.columns[width:])]
