"""An iterator of dense slices, copied into a store's chunks, however many there turn out to be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.kernels.survey import Survey
from slabwise.lookup import match_labels, match_modes
from slabwise.readers.describing import (
    cast,
    check_labels,
    stored_dtype,
    with_new_mode,
)
from slabwise.readers.inputs import LEAST_BUDGET
from slabwise.readers.objects import axes_of, dense_cells
from slabwise.readers.storing.copying import Pieces, store_chunks, write_pieces
from slabwise.store import boxes
from slabwise.store.chunks import ChunkedArray
from slabwise.store.labels import Labels, default_names
from slabwise.store.location import Location
from slabwise.store.sources import storage_order


class Aligner:
    """Gives each slice of a series the modes and the order of labels that the first one has."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] | None = None
        self.labels: list[np.ndarray | None] = []
        self._first, self._by_position = "", set[int]()

    def aligned(
        self,
        cells: np.ndarray,
        names: Sequence[str],
        labels: Labels,
        what: str,
        numbered: bool = False,
    ) -> np.ndarray:
        """``numbered`` is whether the first mode's labels may be mere numbers of a table's rows."""
        if self.names is None:
            self.names, self.labels, self._first = tuple(names), list(labels), what
            return cells
        sides = (what, self._first)
        order = match_modes(names, self.names, sides)
        cells = cells.transpose(order)
        for mode, own in enumerate(labels[axis] for axis in order):
            if own is None or mode in self._by_position:
                continue
            if (known := self.labels[mode]) is None:
                self.labels[mode] = own
            elif self._runs_on(known, own, numbered and order[mode] == 0):
                note(
                    f'The slices share no label of mode "{self.names[mode]}", so they are stacked '
                    "by position, and that mode has no labels."
                )
                self.labels[mode] = None
                self._by_position.add(mode)
            elif (rows := match_labels(own, known, self.names[mode], sides)) is not None:
                cells = cells.take(rows, mode)
        return cells

    @staticmethod
    def _runs_on(known: np.ndarray, own: np.ndarray, numbered: bool) -> bool:
        """Whether these are the next times or rows of one long series that was cut into slices."""
        kinds = {known.dtype.kind, own.dtype.kind}
        return (kinds == {"M"} or (numbered and kinds == {"i"})) and not np.isin(own, known).any()


class Slices:
    """Takes the first slice at once, for its shape and dtype. It holds one slice at a time."""

    def __init__(self, items: Iterator[Any], dtype: Any) -> None:
        self._items, self._count, self._may_round = items, 0, dtype is not None
        self._aligner, self._marks = Aligner(), defaultdict[str, list[Any]](list)
        self._first = self._taken()
        if self._first is None:
            raise InputError("The iterator gave no slices. Has it been used up already?")
        self.shape, self.dtype = self._first.shape, stored_dtype(self._first.dtype, dtype)
        self._least_budget = max(2 * self._first.nbytes, LEAST_BUDGET)

    def description(self, slab_mode: int) -> tuple[tuple[str, ...], Labels]:
        """The names and labels that the slices so far have brought, for the whole tensor."""
        own = self._aligner.names or default_names(len(self.shape))
        labels = self._aligner.labels or [None] * len(own)
        marks = [
            (name, check_labels([np.array(values)], [self._count], [name])[0])
            for name, values in self._marks.items()
            if len(set(values)) == self._count > 1
        ]
        name, along = marks[0] if len(marks) == 1 else (None, None)
        return with_new_mode(own, labels, slab_mode, name, along)

    def write(
        self, slab_mode: int, location: Location, workspace: Workspace
    ) -> tuple[ChunkedArray, Survey]:
        workspace.require(self._least_budget, "Copying the slices")
        chunks = store_chunks((2**30, *self.shape), self.dtype, workspace)
        opening = [self._run(chunks[0])]
        chunks = (len(opening[0]), *chunks[1:])
        modes = storage_order(len(chunks), slab_mode)
        target = ChunkedArray(location, "data", (0, *self.shape), chunks, self.dtype, modes)

        def pieces() -> Pieces:
            while len(run := opening.pop() if opening else self._run(chunks[0])):
                box = (slice(target.shape[0], target.shape[0] + len(run)), *boxes.whole(self.shape))
                target.shape = (box[0].stop, *self.shape)
                for chunk in boxes.tiles(box, chunks):
                    yield chunk, np.array(run[boxes.within(chunk, box)], copy=len(run) == 1)
                del run

        return target, write_pieces(pieces(), target, workspace, None)

    def _run(self, length: int) -> np.ndarray:
        """The next slices. One by itself is the iterator's own array, which it may reuse."""
        if length == 1 and (cells := self._next()) is not None:
            return cells[None]
        run = np.empty((length, *self.shape), self.dtype)
        for filled in range(length):
            if (cells := self._next()) is None:
                return run[:filled]
            run[filled] = cast(cells, self.dtype)
        return run

    def _next(self) -> np.ndarray | None:
        cells, self._first = self._taken() if self._first is None else self._first, None
        if cells is None:
            return None
        name = f"Slice {self._count - 1}"
        if cells.shape != self.shape:
            raise InputError(
                f"{name} has the shape {cells.shape}, but slice 0 has {self.shape}. "
                "All slices must have one shape."
            )
        narrows = not self._may_round and not np.can_cast(
            stored_dtype(cells.dtype, None), self.dtype
        )
        if narrows and not np.array_equal(cast(cells, self.dtype), cells, equal_nan=True):
            raise InputError(
                f"{name} has dtype {cells.dtype}, and would be rounded to slice 0's {self.dtype}. "
                "Name the type to store with dtype=."
            )
        return cells

    def _taken(self) -> np.ndarray | None:
        for item in self._items:
            self._count += 1
            try:
                cells = dense_cells(item)
                stored_dtype(cells.dtype, None)
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"Slice {self._count - 1}, a {type(item).__name__}, is no dense array of real "
                    "numbers. Convert it, or pass sparse data as one array or as a table."
                ) from error
            return self._aligned(item, cells)
        return None

    def _aligned(self, item: Any, cells: np.ndarray) -> np.ndarray:
        """A DataArray's scalar coordinates are kept, as one of them may tell the slices apart."""
        if (axes := axes_of(item)) is None:
            return cells
        for name, coordinate in getattr(item, "coords", {}).items():
            if not coordinate.ndim:
                self._marks[str(name)].append(coordinate.to_numpy()[()])
        numbered = hasattr(item, "iloc") and item.index.name is None
        return self._aligner.aligned(cells, *axes, f"slice {self._count - 1}", numbered)
