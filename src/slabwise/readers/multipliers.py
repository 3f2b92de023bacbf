"""Vectors and matrices that multiply a tensor along a mode, matched to it by name and label."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from slabwise.errors import InputError, note
from slabwise.lookup import match_labels
from slabwise.readers.describing import is_made_up
from slabwise.readers.inputs import DenseInput
from slabwise.readers.objects import axes_of, is_data_frame, pandas_cells
from slabwise.store.labels import Labels


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def mode_names(self) -> tuple[str, ...]: ...

    @property
    def labels(self) -> Labels: ...


def as_matrix(given: Any) -> Any:
    """Where a matrix is asked for, a pandas DataFrame is one and not a table."""
    axes = axes_of(given) if is_data_frame(given) else None
    return given if axes is None else DenseInput(pandas_cells(given), *axes)


def row_labels(matrix: Any) -> np.ndarray | None:
    """Those of a DataFrame or a DataArray that stands for a factor."""
    axes = axes_of(matrix) if getattr(matrix, "ndim", None) == 2 else None
    return None if axes is None else axes[1][0]


def along_mode(given: Any, cells: np.ndarray, mode: int, tensor: Described) -> np.ndarray:
    """The ``cells`` of ``given``, with a last axis that follows the labels of a tensor's mode."""
    if (axes := axes_of(given)) is None:
        return cells
    names = tensor.mode_names
    axis = summed_axis(axes[0], cells.shape, tensor, mode)
    own, what = axes[1][axis], "the vector" if cells.ndim == 1 else "the matrix"
    wanted = None if own is None else tensor.labels[mode]
    check_named_mode(axes[0][axis], mode, names, wanted is not None)
    rows = match_labels(own, wanted, names[mode], (what, "the tensor"))
    cells = np.moveaxis(cells, axis, -1)
    return cells if rows is None else cells[..., rows]


def summed_axis(names: Sequence[str], shape: Sequence[int], tensor: Described, mode: int) -> int:
    """The last axis, unless only the first has the mode's name and it is as long as the mode."""
    name = tensor.mode_names[mode]
    named = names[0] == name and names[-1] != f"{name}_2" and not is_made_up(name)
    return 0 if named and shape[0] == tensor.shape[mode] else len(names) - 1


def check_named_mode(name: str, mode: int, names: Sequence[str], by_label: bool) -> None:
    """Refuse an axis that is named after another mode, unless labels say how it fits this one."""
    if name == names[mode] or name not in names or is_made_up(name):
        return
    fault = f'An array along "{name}" is given for the mode "{names[mode]}".'
    if not by_label:
        raise InputError(f"{fault} Give it for its own mode, or rename its dimension.")
    note(f"{fault} It is matched by label.")
