"""An iterator of dense slices, copied into a store's chunks, however many there turn out to be."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.readers.copying import LEAST_BUDGET, Pieces, store_chunks, write_pieces
from slabwise.readers.describing import cast, stored_dtype
from slabwise.store import boxes
from slabwise.store.borrowed import unmasked
from slabwise.store.chunks import ChunkedArray
from slabwise.store.location import Location
from slabwise.store.sources import storage_order


class Slices:
    """Takes the first slice at once, for its shape and dtype. It holds one slice at a time."""

    def __init__(self, items: Iterator[Any], dtype: Any) -> None:
        self._items, self._count, self._may_round = items, 0, dtype is not None
        self._first = self._taken()
        if self._first is None:
            raise InputError("The iterator gave no slices. Has it been used up already?")
        self.shape, self.dtype = self._first.shape, stored_dtype(self._first.dtype, dtype)
        self._least_budget = max(2 * self._first.nbytes, LEAST_BUDGET)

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
                cells = unmasked(item)
                stored_dtype(cells.dtype, None)
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"Slice {self._count - 1}, a {type(item).__name__}, is no dense array of real "
                    "numbers. Convert it, or pass sparse data as one array or as a table."
                ) from error
            return cells
        return None
