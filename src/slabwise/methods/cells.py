"""The cells that a user asks a model about."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError
from slabwise.lookup import positions_of_indices, positions_of_labels
from slabwise.store.labels import Labels, default_names


def cell_positions(
    coords: Any, shape: Sequence[int], names: Sequence[str], labels: Labels
) -> list[np.ndarray]:
    """For each mode, the cells' positions along it."""
    if isinstance(coords, pd.DataFrame):
        columns = _mode_columns(coords, names)
        return [
            positions_of_indices(column, length, name)
            if known is None
            else positions_of_labels(column, known, name)
            for column, length, name, known in zip(columns, shape, names, labels, strict=True)
        ]
    try:
        indices = np.asarray(coords)
    except ValueError:
        indices = np.empty(len(coords))
    if indices.ndim != 2 or indices.shape[1] != len(shape):
        raise InputError(
            f"coords has the shape {indices.shape}, but must have (n, {len(shape)}): a row of "
            "indices for each cell. Labels go in a DataFrame."
        )
    return list(map(positions_of_indices, indices.T, shape, names))


def _mode_columns(table: pd.DataFrame, names: Sequence[str]) -> list[pd.Series]:
    """Columns by name, whatever their case or padding; by position if the modes have no names."""
    columns = []
    for mode, name in enumerate(names):
        exact = [n for n, column in enumerate(table.columns) if column == name]
        folded = [str(column).strip().casefold() for column in table.columns]
        found = exact or [n for n, text in enumerate(folded) if text == name.strip().casefold()]
        if not found and tuple(names) == default_names(table.shape[1]):
            found = [mode]
        if len(found) != 1:
            raise InputError(
                f'The DataFrame must have one column named "{name}", but has {len(found)}. '
                f"Give it the columns {', '.join(names)}."
            )
        columns.append(table.iloc[:, found[0]])
    return columns
