"""Checks of the routines' modes and vectors. Every refusal gives the shapes that disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_dtype, check_mode
from slabwise.errors import InputError, note
from slabwise.methods.algebra.terms import Operand
from slabwise.store.borrowed import unmasked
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
    for mode, array in zip(numbers, arrays, strict=True):
        if array.shape != (tensor.shape[mode],):
            raise InputError(f"{shapes} Mode {mode} needs one of shape ({tensor.shape[mode]},).")
    return dict(zip(numbers, arrays, strict=True))


def _as_array(vector: Any) -> np.ndarray:
    try:
        array = unmasked(vector.todense() if hasattr(vector, "todense") else vector)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The vector does not make an array: {error}. For several vectors, give as many modes."
        ) from error
    check_dtype(array.dtype, "The vector")
    return array.copy() if shared_map(array) is not None else array


def check_paired(a: Operand, b: Operand, modes_a: Sequence[int], modes_b: Sequence[int]) -> None:
    """Refuse modes of different lengths, and say so if their labels differ.

    Ranges stand for all the modes, of tensors that are taken cell by cell.
    """
    lengths = tuple(a.shape[mode] for mode in modes_a), tuple(b.shape[mode] for mode in modes_b)
    if lengths[0] != lengths[1]:
        cure = (
            "They must have one shape"
            if isinstance(modes_a, range)
            else f"The modes {modes_a} of the first have the lengths {lengths[0]}, and the modes "
            f"{modes_b} of the second {lengths[1]}. Pair modes of equal length"
        )
        raise InputError(f"The tensors have the shapes {a.shape} and {b.shape}. {cure}.")
    for first, second in zip(modes_a, modes_b, strict=True):
        ours, theirs = a.labels[first], b.labels[second]
        if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
            note(
                f'The modes "{a.mode_names[first]}" and "{b.mode_names[second]}" have different '
                "labels. They are paired by position."
            )
