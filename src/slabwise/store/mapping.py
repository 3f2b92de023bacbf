"""Memory maps whose pages leave the process with the arrays that show them."""

import mmap
import sys
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np

_HUGE_PAGE = 2 << 20  # a fault may map this much around the byte that caused it
_MOST_SPAN = 8 << 20


def map_range(file: IO[bytes], start: int, stop: int) -> np.ndarray:
    """Bytes ``start`` to ``stop`` of a file, fetched from the disk before this returns."""
    skipped = start % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(
        file.fileno(), stop - start + skipped, access=mmap.ACCESS_READ, offset=start - skipped
    )
    return _fetched(np.frombuffer(mapping, np.uint8, offset=skipped), mapping, 0, len(mapping))


def _fetched(view: np.ndarray, mapping: mmap.mmap, start: int, length: int) -> np.ndarray:
    with suppress(AttributeError, OSError):  # only some systems read and map in huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, length)
    # Touching the pages here, without the GIL, keeps the wait for the disk out of the kernels.
    view[:: mmap.PAGESIZE].max()
    return view


def shared_map(array: Any) -> np.memmap | None:
    """The ``numpy.memmap`` that ``array`` looks into, unless it is copy-on-write."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array if array.mode != "c" else None
        array = array.base
    return None


def transient(view: np.ndarray, whole: np.memmap) -> np.ndarray:
    """``view`` of the map ``whole``, whose pages are given back once it is no longer used."""
    mapping: Any = whole.base
    origin = whole.ctypes.data - whole.offset % mmap.ALLOCATIONGRANULARITY
    low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(view))
    start = max(low - _HUGE_PAGE, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    length = high + _HUGE_PAGE - start
    if view.flags.c_contiguous:
        _fetched(view.reshape(-1).view(np.uint8), mapping, start, length)
    if sys.platform != "win32":  # which trims a process's unused pages by itself
        weakref.finalize(view, mapping.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
    return view


def copied(view: np.ndarray, whole: np.memmap) -> np.ndarray:
    """A copy of ``view``, made in parts, as a strided view touches far more than it holds."""
    result = np.empty_like(view, subok=False)
    parts = [(view, result)]
    while parts:
        part, place = parts.pop()
        reaches = np.abs(part.strides) * (np.array(part.shape) - 1)
        if reaches.sum() <= _MOST_SPAN:
            place[...] = transient(part.view(), whole)
        else:
            halves = (np.array_split(array, 2, reaches.argmax()) for array in (part, place))
            parts += reversed(list(zip(*halves, strict=True)))
    return result
