"""The MTTKRPs of a tensor in memory. A product with one half of the axes serves the other half.

Stacks of tensors and factors give stacks of results.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from slabwise.kernels.chains import along
from slabwise.kernels.rows import khatri_rao
from slabwise.methods.cp.objective import Read


@functools.lru_cache(maxsize=64)
def halves(shape: tuple[int, ...]) -> tuple[Read, Read]:
    """The axes, parted where the tensor makes the squarest matrix."""
    axes = tuple(range(len(shape)))
    middle = min(axes[1:], key=lambda n: max(math.prod(shape[:n]), math.prod(shape[n:])))
    return Read(axes[:middle]), Read(axes[middle:])


def half_product(cells: np.ndarray, matrices: Sequence[np.ndarray], read: Read) -> np.ndarray:
    """A row for each cell of the read's half, with the other half summed away."""
    is_left, stack = read.targets[0] == 0, cells.shape[: -len(matrices)]
    middle = len(read.targets) if is_left else read.targets[0]
    summed = khatri_rao(matrices[middle:] if is_left else matrices[:middle])
    flat = cells.reshape(*stack, *(-1, summed.shape[-2])[:: 1 if is_left else -1])
    if stack:
        return (flat if is_left else flat.mT) @ summed
    return along(flat, summed, 1) if is_left else along(flat, summed, 0).T


def narrowed_half(
    half: np.ndarray, matrices: Sequence[np.ndarray], read: Read, axis: int
) -> np.ndarray:
    """One axis's MTTKRP, from the product for its half."""
    *stack, _, rank = half.shape
    if before := [matrices[n] for n in read.targets if n < axis]:
        rows = khatri_rao(before)
        half = np.einsum(
            "...pir,...pr->...ir", half.reshape(*stack, rows.shape[-2], -1, rank), rows
        )
    if after := [matrices[n] for n in read.targets if n > axis]:
        rows = khatri_rao(after)
        half = np.einsum(
            "...iqr,...qr->...ir", half.reshape(*stack, -1, rows.shape[-2], rank), rows
        )
    return half


def all_mttkrps(cells: np.ndarray, matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    sums = []
    for read in halves(cells.shape):
        half = half_product(cells, matrices, read)
        sums += [narrowed_half(half, matrices, read, axis) for axis in read.targets]
    return sums


def model_cells(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """The full tensor of a model whose matrices hold its weights."""
    shape = tuple(map(len, matrices))
    middle = len(halves(shape)[0].targets)
    return (khatri_rao(matrices[:middle]) @ khatri_rao(matrices[middle:]).T).reshape(shape)


def half_rows(shape: Sequence[int]) -> int:
    """The rows of both halves together."""
    return sum(math.prod(shape[axis] for axis in read.targets) for read in halves(tuple(shape)))
