"""Checks of the routines' arguments, which are matched by name and label.

Every refusal gives the shapes that disagree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_dtype, check_mode
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.algebra.terms import Operand, precedence
from slabwise.readers.multipliers import along_mode, check_named_mode, summed_axis
from slabwise.readers.objects import dense_cells
from slabwise.store.mapping import shared_map


def is_several(modes: Any) -> bool:
    return isinstance(modes, list | tuple | range) or np.ndim(modes) > 0


def check_modes(modes: Any, tensor: Operand, name: str, shapes: str) -> list[int]:
    """One mode or several, by number or by name. ``shapes`` is a sentence for a refusal."""
    names = tensor.mode_names
    try:
        numbers = [check_mode(m, names, name) for m in (modes if is_several(modes) else [modes])]
    except InputError as error:
        raise InputError(f"{shapes} {error}") from None
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{shapes} {name}={modes!r:.60} has a mode twice. Give each once.")
    return numbers


def check_vectors(vectors: Any, modes: Any, tensor: Operand) -> dict[int, np.ndarray]:
    """The vector for each mode that is to be summed."""
    if not is_several(modes):
        vectors = [vectors]
    elif not isinstance(vectors, list | tuple | np.ndarray) or not np.iterable(vectors):
        raise InputError(f"mode={modes!r:.60} is a list, so give a list of vectors, one for each.")
    elif len(modes) == 1 and len(vectors) and np.ndim(vectors[0]) == 0:
        vectors = [vectors]
    arrays = [_as_array(vector) for vector in vectors]
    found = " and ".join(str(array.shape) for array in arrays[:32])
    noun = "vector" if len(arrays) == 1 else "vectors"
    shapes = f"The tensor has shape {tensor.shape}, and the {noun} {found}."
    numbers = check_modes(modes, tensor, "mode", shapes)
    if len(numbers) != len(arrays):
        raise InputError(f"{shapes} Give one vector for each of the modes {numbers}.")
    checked = {}
    for mode, vector, array in zip(numbers, vectors, arrays, strict=True):
        if array.ndim == 1:
            array = along_mode(vector, array, mode, tensor)
        if array.shape != (tensor.shape[mode],):
            raise InputError(f"{shapes} Mode {mode} needs one of shape ({tensor.shape[mode]},).")
        checked[mode] = array
    return checked


def _as_array(vector: Any) -> np.ndarray:
    try:
        array = dense_cells(vector.todense() if hasattr(vector, "todense") else vector)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The vector does not make an array: {error}. For several vectors, give as many modes."
        ) from error
    check_dtype(array.dtype, "The vector")
    return array.copy() if shared_map(array) is not None else array


def match_matrix(matrix: Operand, tensor: Operand, mode: int, session: Session) -> None:
    """Make the columns of ``matrix`` run along the tensor's ``mode``."""
    axis = summed_axis(matrix.mode_names, matrix.shape, tensor, mode)
    own = matrix.labels[axis]
    wanted = None if own is None else tensor.labels[mode]
    check_named_mode(matrix.mode_names[axis], mode, tensor.mode_names, wanted is not None)
    matrix.rearrange((1 - axis, axis), (None, wanted), ("the matrix", "the tensor"), session)


def match_cells(first: Operand, second: Operand, session: Session) -> None:
    """Arrange ``second`` as ``first`` is, for a routine that takes them cell by cell."""
    shapes = f"The tensors have the shapes {first.shape} and {second.shape}."
    if first.ndim == second.ndim and first.is_described and second.is_described:
        second.follow(first.mode_names, first.labels, ("one tensor", "the other"), session)
    if first.shape != second.shape:
        raise InputError(f"{shapes} They must have one shape.")


def match_pairs(a: Operand, b: Operand, pairs: Mapping[int, int], session: Session) -> None:
    """Give one order to the labels of each mode of ``a`` and its pair. The smaller tensor moves."""
    if a.is_described and b.is_described:
        sides = ("the first tensor", "the second")
        if precedence(a) < precedence(b):
            moving, labels = a, {first: b.labels[second] for first, second in pairs.items()}
        else:
            moving, labels = b, {second: a.labels[first] for first, second in pairs.items()}
            sides = ("the second tensor", "the first")
        modes = range(moving.ndim)
        moving.rearrange(modes, tuple(map(labels.get, modes)), sides, session)


def check_lengths(a: Operand, b: Operand, modes_a: Sequence[int], modes_b: Sequence[int]) -> None:
    lengths = tuple(a.shape[mode] for mode in modes_a), tuple(b.shape[mode] for mode in modes_b)
    if lengths[0] != lengths[1]:
        raise InputError(
            f"The tensors have the shapes {a.shape} and {b.shape}. The modes {modes_a} of the "
            f"first have the lengths {lengths[0]}, and the modes {modes_b} of the second "
            f"{lengths[1]}. Pair modes of equal length."
        )
