"""The largest tensors that Slabwise takes, and the check that holds them."""

import math
from collections.abc import Sequence

from slabwise.errors import InputError

MAX_ORDER = 32
MAX_MODE_LENGTH = 2**32 - 1  # so that every coordinate is a uint32
MAX_DENSE_CELLS = 2**60  # so that every count of bytes or slabs is an int64


def check_shape(shape: Sequence[int], least_order: int = 2) -> None:
    """Refuse a shape that is no tensor, or is beyond the limits."""
    shape = tuple(int(length) for length in shape)
    if len(shape) < least_order:
        raise InputError(
            f"The data has shape {shape}, but a tensor needs at least {least_order} modes. "
            "Pass a matrix or an array of higher order."
        )
    if len(shape) > MAX_ORDER:
        raise InputError(
            f"The data has {len(shape)} modes, and the limit is {MAX_ORDER}. Merge or drop some."
        )
    for mode, length in enumerate(shape):
        if length < 1:
            raise InputError(
                f"Mode {mode} is empty: the shape is {shape}. Check the step that made the data."
            )
        if length > MAX_MODE_LENGTH:
            raise InputError(
                f"Mode {mode} has length {length:,}, and the limit is {MAX_MODE_LENGTH:,}. "
                "If its indices are ids, ingest them as a table, which numbers them from 0."
            )


def check_dense_cells(shape: Sequence[int]) -> None:
    if (n_cells := math.prod(shape)) > MAX_DENSE_CELLS:
        raise InputError(
            f"A dense tensor of shape {tuple(shape)} has {float(min(n_cells, 10**308)):.1e} cells, "
            f"and the limit is {MAX_DENSE_CELLS:.1e}. Check the shape, or store it as sparse."
        )
