"""Checks of the arguments that several public functions share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.errors import InputError


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not _is_whole(value) or value < least:
        raise InputError(
            f"{name} must be a whole number of {least} or more, but it is {value!r:.60}."
        )
    return int(value)


def check_counts(name: str, values: Any, ndim: int) -> tuple[int, ...]:
    """A count for each mode, from a list of them or from one for all."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, list | tuple | range):
        return (check_count(name, values),) * ndim
    if len(values) != ndim:
        raise InputError(
            f"{name} has {len(values)} numbers, but the tensor has {ndim} modes. Give one for "
            "each mode, or a single number for all."
        )
    return tuple(check_count(f"{name}[{mode}]", value) for mode, value in enumerate(values))


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise InputError(f"{name} must be {listed}, but it is {value!r:.60}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but it is {value!r:.60}.")
    return bool(value)


def check_tolerance(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a number of 0 or more, but it is {value!r:.60}.")
    return float(value)


def check_real(name: str, value: Any) -> float:
    number = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise InputError(f"{name} must be a finite real number, but it is {value!r:.60}.")
    return float(number)


def check_mode(mode: Any, mode_names: Sequence[str], name: str = "mode") -> int:
    """The number of a mode that is given by number, perhaps from the end, or by name."""
    if isinstance(mode, str) and mode in mode_names:
        return mode_names.index(mode)
    if _is_whole(mode) and -len(mode_names) <= mode < len(mode_names):
        return int(mode) % len(mode_names)
    raise InputError(
        f"{name}={mode!r:.60} is no mode of this tensor. Give a number from 0 to "
        f"{len(mode_names) - 1}, or one of {', '.join(map(repr, mode_names))}."
    )


def check_modes(modes: Any, mode_names: Sequence[str], name: str) -> list[int]:
    """The distinct numbers of a list of modes, of a single one, or of None."""
    several = np.iterable(modes) and not isinstance(modes, str)
    listed = modes if several else () if modes is None else [modes]
    return list(dict.fromkeys(check_mode(mode, mode_names, name) for mode in listed))


def check_random_state(random_state: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise InputError(
            "random_state must be a whole number of 0 or more, a NumPy Generator or None, "
            f"but it is {random_state!r:.60}."
        ) from error


def check_dtype(dtype: Any, what: str = "The data") -> np.dtype:
    """A dtype of real numbers."""
    try:
        dtype = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f'{dtype!r:.60} is no dtype. Give one such as "float32".') from error
    if dtype.kind == "c":
        raise InputError(
            f"{what} is complex ({dtype}), and Slabwise works on real numbers. "
            "Pass the real part or the magnitude."
        )
    if dtype.kind not in "biuf":
        raise InputError(f"{what} has dtype {dtype}, which is not numeric. Convert it to float.")
    return dtype
