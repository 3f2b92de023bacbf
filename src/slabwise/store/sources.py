"""Slab sources: a tensor, wherever it lies, as something that yields slabs.

A *span* names a slab, and a source turns spans into slabs. A source's ``modes`` are the tensor's
modes in storage order: the slab mode first. Spans and slabs have their axes in that order.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.survey import Survey
from slabwise.store.boxes import Box, extents


class DenseSlab(NamedTuple):
    """The cells of ``box``, in the source's dtype and with any strides."""

    box: Box
    cells: np.ndarray


class SparseSpan(NamedTuple):
    slices: slice
    entries: slice


class SparseSlab(NamedTuple):
    """A run of ``slices``, laid out as ``kernels.sparse`` describes."""

    slices: slice
    offsets: np.ndarray
    coords: np.ndarray
    values: np.ndarray


class Source(ABC):
    """What the engine needs to know of a tensor in order to cut it and read it."""

    survey: Survey | None = None
    """Known without a read, for our own stores."""
    in_memory = False
    """Slabs add nothing to this process's memory, and workers must be sent them."""
    private = False
    """Only this process can read it, though a read makes a copy."""
    maps_files = False
    """A slab holds a file descriptor."""
    read_bytes = 0
    """Memory that a reader needs beside the slab, whatever the slab's size."""
    read_copies = 0
    """Memory that a reader needs beside the slab, in multiples of the slab."""
    least_budget = 0
    """What ``prepared`` needs, which it gives back before a job begins."""
    held_bytes = 0
    """Memory that was allocated for this source, and stays as long as it does."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, modes: Sequence[int]) -> None:
        self.shape, self.dtype, self.modes = tuple(map(int, shape)), dtype, tuple(modes)
        self.extents = tuple(self.shape[mode] for mode in self.modes)

    @property
    def slab_mode(self) -> int:
        return self.modes[0]

    @property
    @abstractmethod
    def n_cells(self) -> int:
        """The count of stored cells or entries."""

    def n_observed(self, missing: str) -> int:
        """The cells that are not ``missing``. NaN is known of only after a survey."""
        n_cells = self.n_cells if missing == "unlisted" else math.prod(self.shape)
        return n_cells - (self.survey.n_missing if self.survey else 0)

    @property
    @abstractmethod
    def cell_bytes(self) -> int: ...

    @abstractmethod
    def span_cells(self, span: Any) -> int: ...

    @abstractmethod
    def read(self, spans: Iterable[Any]) -> Iterator[Any]: ...

    def prepared(self) -> "Source":
        """This source, ready to be read. One that is a copy yet to be made makes it now."""
        return self

    def check_identity(self) -> None:  # noqa: B027 (only a store can be replaced)
        """Raise a ``StoreError`` if the data is no longer what was opened."""

    def unreachable(self) -> str | None:
        """What this process cannot see, or None. Each worker is asked before a run."""
        return None


class DenseSource(Source):
    grain: tuple[int, ...] | None = None
    """The extents of the smallest box that is worth reading, if larger than one cell."""
    chunks: tuple[int, ...] | None = None
    """The grid within which a box needs no copy, if there is one."""
    grid_starts: Sequence[int] = (0,)
    """The slices at which that grid starts anew, ascending."""
    contiguous = True
    """Whether slabs come C-contiguous."""

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    @property
    def cell_bytes(self) -> int:
        return self.dtype.itemsize

    def span_cells(self, span: Box) -> int:
        return math.prod(extents(span))


class SparseSource(Source):
    """Entries sorted by the slab mode, and then by the other modes."""

    chunk_entries: int | None = None
    """The length of the chunks within which a span needs no copy, if there are any."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, slab_mode: int) -> None:
        super().__init__(shape, dtype, storage_order(len(shape), slab_mode))

    @property
    @abstractmethod
    def offsets(self) -> np.ndarray:
        """Slice k holds the entries from ``offsets[k]`` to ``offsets[k + 1]``."""

    @abstractmethod
    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Coordinates and values for each run of entries."""

    @property
    def cell_bytes(self) -> int:
        return self.dtype.itemsize + 4 * (len(self.shape) - 1)

    def span_cells(self, span: SparseSpan) -> int:
        return span.entries.stop - span.entries.start

    def chunk_end(self, entry: int) -> int:
        """The first entry of the chunk after the one that holds ``entry``."""
        step = self.chunk_entries or self.n_cells + 1
        return (entry // step + 1) * step

    def span_of(self, start: int, stop: int) -> SparseSpan:
        """The span of a run of entries, which may begin and end inside slices."""
        first, last = np.searchsorted(self.offsets, [start, stop - 1], side="right") - 1
        return SparseSpan(slice(int(first), int(last) + 1), slice(start, stop))

    def read(self, spans: Iterable[SparseSpan]) -> Iterator[SparseSlab]:
        spans, ahead = itertools.tee(spans)
        runs = self.read_entries(span.entries for span in ahead)
        for slices, entries in spans:
            offsets = self.offsets[slices.start : slices.stop + 1].clip(entries.start, entries.stop)
            offsets -= entries.start
            yield SparseSlab(slices, offsets, *next(runs))

    def coordinates(self, slab: SparseSlab) -> np.ndarray:
        """A slab's full coordinates, (n, ndim), in the user's order of modes."""
        indices = np.repeat(np.arange(slab.slices.start, slab.slices.stop), np.diff(slab.offsets))
        return np.insert(slab.coords.astype(np.int64), self.slab_mode, indices, axis=1)


class SparseView(SparseSource):
    """The entries of ``inner``, cut and reached as they are. A subclass changes what is read."""

    def __init__(self, inner: SparseSource, dtype: np.dtype) -> None:
        super().__init__(inner.shape, dtype, inner.slab_mode)
        self.inner, self.chunk_entries = inner, inner.chunk_entries
        self.in_memory, self.private = inner.in_memory, inner.private
        self.read_bytes, self.read_copies = inner.read_bytes, inner.read_copies
        self.maps_files, self.held_bytes = inner.maps_files, inner.held_bytes

    @property
    def offsets(self) -> np.ndarray:
        return self.inner.offsets

    @property
    def n_cells(self) -> int:
        return self.inner.n_cells

    def chunk_end(self, entry: int) -> int:
        return self.inner.chunk_end(entry)

    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self.inner.read_entries(runs)

    def check_identity(self) -> None:
        self.inner.check_identity()

    def unreachable(self) -> str | None:
        return self.inner.unreachable()


def storage_order(ndim: int, slab_mode: int) -> tuple[int, ...]:
    """The slab mode, then the others ascending. ALS updates the modes in this order too."""
    return (slab_mode, *(mode for mode in range(ndim) if mode != slab_mode))
