"""A start that the user gives: a model, ours or a peer's, or a matrix for each mode."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.errors import InputError
from slabwise.lookup import compare_labels, labels_text, match_modes
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import LEAST_SHARE, extremes
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.cells import FAULTS
from slabwise.methods.cp.losses.counts import Counts
from slabwise.methods.cp.starts.base import Start, Wanted
from slabwise.methods.cp.state import Iterate
from slabwise.readers.multipliers import row_labels
from slabwise.readers.opening import Opened
from slabwise.store.matrices import StoredMatrix, row_runs
from slabwise.store.unread_labels import UnreadLabels

_SIDES = ("init", "the data")


@dataclass(frozen=True, kw_only=True)
class GivenStart(Start):
    """``matrices`` are by mode."""

    name = "given"
    matrices: list[np.ndarray]

    @property
    def settings(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for matrix in self.matrices:
            for _, rows in row_runs(matrix):
                digest.update(np.ascontiguousarray(rows, np.float64).data)
        return {"init": f"factors {digest.hexdigest()[:12]}"}

    def chosen(self, wanted: Wanted) -> list[np.ndarray]:
        return [self.matrices[mode] for mode in wanted.problem.run.layout.source.modes]


def check_reach(problem: Problem, state: Iterate) -> None:
    """Refuse fixed columns under which some count could not have happened."""
    if not isinstance(problem.loss, Counts) or not any(c.is_fixed for c in problem.constraints):
        return
    modes, name = problem.run.layout.source.modes, problem.loss.name
    for mode, matrix in zip(modes, state.matrices, strict=True):
        if extremes(matrix)[1].max() > 0:
            row = next(
                at + int(m.min(axis=1).argmin()) for at, m in row_runs(matrix) if m.min() < 0
            )
            raise InputError(
                f"Row {row} of init's factor {mode} has an entry below 0, "
                f'which loss="{name}" does not allow. Mend it, or free that mode.'
            )
    model = Kruskal(np.ones(state.rank), state.matrices)
    for cell, count in problem.run.reduce(FAULTS, model, _is_ruled_out, modes):
        raise InputError(
            f"Cell {cell} is {count:g}, but the fixed modes make every component 0 there, which "
            f'loss="{name}" does not allow. Give those rows of init a small value above 0.'
        )


def _is_ruled_out(x: np.ndarray, m: np.ndarray) -> np.ndarray:
    return (x > 0) & (m == 0)


def given_matrices(
    init: Any, data: Opened, rank: int, rng: np.random.Generator, fixed: Sequence[int]
) -> list[np.ndarray]:
    """A matrix for each of the data's modes. Those given as None are drawn, unless ``fixed``."""
    factors = _by_label(init, data, fixed) if hasattr(init, "labels") else split_model(init)[1]
    if isinstance(factors, list | tuple) and len(factors) == len(data.shape):
        factors = [
            rng.random((data.shape[mode], rank))
            if own is None and fixed and mode not in fixed
            else _in_order(own, data, mode)
            for mode, own in enumerate(factors)
        ]
    matrices = check_factors(factors, data.shape, rank, "init")
    for mode, matrix in enumerate(matrices):
        used = np.any([rows.any(axis=0) for _, rows in row_runs(matrix)], axis=0)
        if not used.any():
            raise InputError(f"init's factor {mode} is all zeros, which ALS cannot leave. Fill it.")
        if mode in fixed and not used.all():
            raise InputError(
                f"Column {used.argmin()} of init's factor {mode} is all zeros, so has no direction "
                "to fix. Leave it out, and lower the rank."
            )
    return _weighted(matrices, init)


def _in_order(matrix: Any, data: Opened, mode: int) -> Any:
    """A DataFrame is matched by label, unless its index only counts the rows."""
    if (own := row_labels(matrix)) is None or (wanted := data.labels[mode]) is None:
        return matrix
    return np.asarray(matrix)[_known_rows(own, wanted, data.mode_names[mode])]


def _known_rows(known: np.ndarray, wanted: np.ndarray, name: str) -> np.ndarray:
    rows, new, _ = compare_labels(known, wanted, name, _SIDES)
    if len(new):
        raise InputError(
            f'Mode "{name}" has {labels_text(wanted[new])} in the data, but not in init, so their '
            "loadings are not known. Cut them from the data, or add them to init."
        )
    return rows


def _by_label(model: Any, data: Opened, fixed: Sequence[int]) -> list[np.ndarray]:
    """A model of other days' data. Labels that have gone are dropped, and new ones start at 0."""
    same_store = data.store_id and getattr(model, "_store_id", None) == data.store_id
    if len(model.factors) != len(data.shape) or (same_store and _lies_as(model, data)):
        return model.factors
    matrices: list[np.ndarray] = []
    modes = match_modes(model.mode_names, data.mode_names, _SIDES)
    for mode, wanted, name in zip(modes, data.labels, data.mode_names, strict=True):
        matrix, known = model.factors[mode], model.labels[mode]
        if known is not None and wanted is not None and not _are_same(known, wanted):
            rows, new, _ = compare_labels(known, wanted, name, _SIDES)
            if len(new) == len(rows):
                raise InputError(
                    f'Mode "{name}" has {labels_text(known)} in init, but {labels_text(wanted)} in '
                    "the data, and no label in both. To go by position, pass init.factors."
                )
            matrix = matrix[_known_rows(known, wanted, name) if len(matrices) in fixed else rows]
            matrix[new] = 0
        matrices.append(matrix)
    return matrices


def _lies_as(model: Any, data: Opened) -> bool:
    """A model whose labels are still unread has the rows of the store that it was fitted to."""
    return isinstance(model.labels, UnreadLabels) and model.shape == data.shape


def _are_same(known: np.ndarray, wanted: np.ndarray) -> bool:
    return known.dtype == wanted.dtype and np.array_equal(known, wanted)


def _weighted(matrices: list[np.ndarray], init: Any) -> list[np.ndarray]:
    """With a model's relative weights multiplied in. Only a non-negative update looks at them."""
    weights = split_model(init)[0]
    if np.shape(weights) != matrices[0].shape[1:] or not np.isfinite(weights).all():
        return matrices
    shares = np.abs(weights) / (np.abs(weights).max() or 1)
    first, shares = matrices[0], np.maximum(shares, LEAST_SHARE)
    first = first.times(np.diag(shares)) if isinstance(first, StoredMatrix) else first * shares
    return [first, *matrices[1:]]


def split_model(model: Any) -> tuple[Any, Any]:
    """The weights, if any, and the matrices of a model, unchecked.

    It may be ours, TensorLy's or pyttb's, a (weights, factors) pair, or just a list of matrices.
    """
    for name in ("factors", "factor_matrices"):
        if hasattr(model, name):
            return getattr(model, "weights", None), getattr(model, name)
    pair = (
        isinstance(model, list | tuple) and len(model) == 2 and isinstance(model[1], list | tuple)
    )
    if pair and all(map(_is_matrix, model[1])):
        return model[0], model[1]
    return None, model


def _is_matrix(item: Any) -> bool:
    nested = isinstance(item, list | tuple) and all(isinstance(row, list | tuple) for row in item)
    return nested or getattr(item, "ndim", 0) == 2


def check_factors(
    factors: Any, shape: Sequence[int], rank: int | None, name: str, unused: int | None = None
) -> list[np.ndarray]:
    """A finite (length, rank) matrix for each mode. The ``unused`` mode's comes back empty."""
    if not isinstance(factors, list | tuple) or len(factors) != len(shape):
        found = (
            f"has {len(factors)}" if isinstance(factors, list | tuple) else f"is {factors!r:.60}"
        )
        raise InputError(
            f"{name} must be a list of {len(shape)} matrices, one for each mode, but it {found}."
        )
    matrices = {}
    for mode, length in enumerate(shape):
        if mode != unused:
            matrices[mode] = _check_matrix(factors[mode], length, rank, f"{name}'s matrix {mode}")
            rank = matrices[mode].shape[1]
    return [matrices.get(mode, np.empty((0, rank or 0), np.float32)) for mode in range(len(shape))]


def _check_matrix(given: Any, length: int, rank: int | None, name: str) -> np.ndarray:
    try:
        matrix: Any = given if isinstance(given, StoredMatrix) else np.asarray(given)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Make it a matrix.") from error
    if matrix.ndim != 2 or matrix.shape != (length, rank or matrix.shape[1] or None):
        raise InputError(
            f"{name} has the shape {matrix.shape}, but must have ({length}, {rank or 'rank'}): "
            "the mode's length, by the rank."
        )
    check_dtype(matrix.dtype, name)
    if not all(np.isfinite(rows).all() for _, rows in row_runs(matrix)):
        raise InputError(f"{name} holds NaN or infinity. Replace those entries.")
    return matrix
