"""Whether two arrays show the same cells, in memory or through two maps of one file."""

import mmap
import os
from typing import Any

import numpy as np


def share_cells(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether writing to one may change the other."""
    if np.may_share_memory(a, b):
        return True
    (file, start), (other, other_start) = _place(a), _place(b)
    if file is None or file != other:
        return False
    low, high = (bound - a.ctypes.data + start for bound in np.lib.array_utils.byte_bounds(a))
    bounds = [bound - b.ctypes.data + other_start for bound in np.lib.array_utils.byte_bounds(b)]
    return low < bounds[1] and bounds[0] < high


def same_cells(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether each cell of one is that very cell of the other."""
    return (_place(a), a.shape, a.strides, a.dtype) == (_place(b), b.shape, b.strides, b.dtype)


def _place(array: np.ndarray) -> tuple[object, int]:
    """The file that an array maps, or None, and where its first cell is in that or in memory."""
    whole: Any = array
    while isinstance(whole, np.ndarray):
        if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap):
            return _file(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data
        whole = whole.base
    return None, array.ctypes.data


def _file(name: Any) -> object:
    """The same for all names of one file. Files that have no name now may all be one."""
    try:
        status = os.stat(name)
    except (OSError, TypeError):
        return "nameless"
    return status.st_dev, status.st_ino
