"""What every reader hands on: a dense array to slice, or a stream of sparse entries."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slabwise.engine.crew import Crew

LEAST_BUDGET = 1 << 20
"""For copying or sorting an input of any size."""
Batch = tuple[np.ndarray, np.ndarray]
"""Coordinates ``(n, ndim)``, integers from 0 and inside the shape, and ``n`` real values."""


@dataclass(frozen=True)
class SharedBatches:
    """Batches in ``shares``, which a ``crew`` of workers can read apart, or anyone in turn.

    Each batch goes through ``steps``. ``endings`` are then told how many entries went in and came
    out in all.
    """

    shares: Sequence[Iterable[Batch]]
    crew: Crew | None = None
    steps: tuple[Callable[[Batch], Batch], ...] = ()
    endings: tuple[Callable[[int, int], None], ...] = ()

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "SharedBatches":
        return batches if isinstance(batches, SharedBatches) else cls([batches])

    def then(self, step: Callable[[Batch], Batch], *endings: Any) -> "SharedBatches":
        return replace(self, steps=(*self.steps, step), endings=self.endings + endings)

    def __iter__(self) -> Iterator[Batch]:
        counts = np.zeros(2, np.int64)
        for share in self.shares:
            yield from stepped(share, self.steps, counts)
        self.end(counts)

    def end(self, counts: np.ndarray) -> None:
        for ending in self.endings:
            ending(*counts.tolist())


def stepped(share: Iterable[Batch], steps: Sequence[Any], counts: np.ndarray) -> Iterator[Batch]:
    """The batches after ``steps``. This adds the entries before and after them to ``counts``."""
    for batch in share:
        counts[0] += len(batch[1])
        for step in steps:
            batch = step(batch)
        counts[1] += len(batch[1])
        yield batch


@dataclass(frozen=True)
class DenseInput:
    """A dense tensor where it lies.

    ``array`` has ``shape``, ``dtype`` and slicing by a tuple of slices, and perhaps ``chunks``, or
    ``slowest_first`` if it is contiguous with its modes in another order than C's.
    Missing cells are NaN or masked. ``labels`` holds an array or None for each mode.
    ``slab_mode`` is the mode along which the data came in parts, if it did. ``settled`` are
    reading options as they were resolved.
    """

    array: Any
    mode_names: tuple[str, ...] | None = None
    labels: tuple[np.ndarray | None, ...] | None = None
    slab_mode: int | None = None
    settled: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.array.shape))


@dataclass(frozen=True)
class SparseInput:
    """A sparse tensor as batches of entries, in any order and perhaps with duplicates.

    ``batches`` is read once, and each batch is small beside the memory budget. While it is
    read, the reader holds at most a quarter of the budget: the sort takes the rest.
    ``dtype`` is what the values are to be stored as. Duplicates give their sum or mean, by
    ``aggregate``, and ``transform`` is applied to that. With ``counting``, duplicates are the
    point, and get no note; ``all_distinct_note`` is shown if there are none. ``slab_mode`` is the
    mode that will grow, if one is known. ``settled`` are reading options as they were resolved.
    ``is_indexed`` data states its indices, so that if it is appended, they are the store's.
    ``spelling(mode)`` gives labels that were read as floats as the text has them, such as 1.10.
    For ``ingest`` alone, a mode's labels may be ``ShelvedLabels``.
    """

    shape: tuple[int, ...]
    batches: Iterable[Batch]
    dtype: np.dtype
    mode_names: tuple[str, ...] | None = None
    labels: tuple[np.ndarray | None, ...] | None = None
    transform: str | None = None
    counting: bool = False
    aggregate: str = "sum"
    slab_mode: int | None = None
    all_distinct_note: str | None = None
    is_indexed: bool = False
    settled: Mapping[str, Any] = field(default_factory=dict)
    spelling: Callable[[int], np.ndarray] | None = None


Input = DenseInput | SparseInput


def labels_beside(data: Input, mode: int, known: np.ndarray) -> Any:
    """A mode's labels, or None, for a look-up in ``known``. Among codes, 1.10 is not 1.1."""
    own = data.labels[mode] if data.labels else None
    is_measured = own is not None and own.dtype.kind == "f" and known.dtype == object
    if is_measured and isinstance(data, SparseInput) and data.spelling is not None:
        return data.spelling(mode)
    return own
