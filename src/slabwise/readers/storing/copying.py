"""Dense input, copied into a store's chunks in bounded memory, whatever its own chunks or order."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.threads import ordered_map
from slabwise.engine.windows import SourceArray
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.readers.describing import cast, refuse_infinite
from slabwise.readers.inputs import LEAST_BUDGET
from slabwise.store import boxes
from slabwise.store.borrowed import ZarrSource, is_zarr_array, modes_by_stride, unmasked
from slabwise.store.boxes import Box
from slabwise.store.chunks import ChunkedArray
from slabwise.store.dense import chunk_extents
from slabwise.store.location import Location
from slabwise.store.mapping import copied, shared_map
from slabwise.store.sources import storage_order
from slabwise.store.spill import SpillFile
from slabwise.store.writing import check_space

Pieces = Iterator[tuple[Box, np.ndarray]]
"""The chunks of the new store, each with its box, in storage order and perhaps as views."""

_SEQUENTIAL_BYTES = 4 << 20  # a run of a file that is long enough to read efficiently
_BLOCK_BYTES = 128 << 20  # larger reads are no faster


def own_dtype(array: Any) -> np.dtype:
    """An array's dtype, or float64 if it has integers and masked cells, which become NaN."""
    lazily_masked = np.ma.isMaskedArray(getattr(array, "_meta", None))
    masked = lazily_masked or (np.ma.isMaskedArray(array) and np.ma.is_masked(array))
    return np.dtype(np.float64 if masked and array.dtype.kind in "biu" else array.dtype)


def computed(block: Any) -> np.ndarray:
    """A slice of any array, as a plain one."""
    return unmasked(block.compute() if hasattr(block, "compute") else block)


def store_chunks(extents: Sequence[int], dtype: np.dtype, workspace: Workspace) -> tuple[int, ...]:
    """Chunks of which the budget holds the few copies that each writing thread makes."""
    memory = max(workspace.memory, LEAST_BUDGET)
    return chunk_extents(extents, dtype.itemsize, memory // (8 * (_writers(workspace) + 1)))


def _own_chunk(array: Any) -> list[int] | None:
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple):
        return None
    return np.minimum([np.max(sizes) for sizes in chunks], array.shape).tolist()


def least_copy_budget(array: Any) -> int:
    """The smallest budget for ``copy_array``. A chunk of the source is read whole, and copied."""
    return max(2 * math.prod(_own_chunk(array) or [0]) * array.dtype.itemsize, LEAST_BUDGET)


def _writers(workspace: Workspace) -> int:
    return min(workspace.threads, 4)


def copy_array(
    array: Any, slab_mode: int, dtype: np.dtype, location: Location, workspace: Workspace
) -> tuple[ChunkedArray, Survey]:
    """Write the chunks of ``data`` from anything that can be sliced."""
    if is_zarr_array(array):  # for its retries and its errors
        array = SourceArray(ZarrSource(array), math.prod(array.shape))
    least = least_copy_budget(array)
    workspace.require(least, "Copying the data", ", or rechunk it" * (least > LEAST_BUDGET))
    modes = storage_order(len(array.shape), slab_mode)
    extents = [int(array.shape[mode]) for mode in modes]
    check_space(location, math.prod(extents) * dtype.itemsize)
    chunks = store_chunks(extents, dtype, workspace)
    target = ChunkedArray(location, "data", extents, chunks, dtype, modes)
    pieces = _Rechunker(array, target, workspace).pieces()
    return target, write_pieces(pieces, target, workspace, math.prod(extents))


def write_pieces(
    pieces: Pieces, target: ChunkedArray, workspace: Workspace, total: int | None
) -> Survey:
    def write_chunk(piece: tuple[Box, np.ndarray]) -> Survey:
        box, block = piece[0], cast(unmasked(piece[1]), target.dtype)
        found = survey(block, box, target.order)
        refuse_infinite(found.infinite)
        target.write_chunk(boxes.grid_index(box, target.chunks), block)
        progress.advance(block.size)
        return found

    with workspace.progress("Writing", total) as progress:
        return functools.reduce(
            merge_surveys, ordered_map(write_chunk, pieces, _writers(workspace))
        )


class _Rechunker:
    """Reads blocks that suit the source, and yields the target's chunks.

    Where no block that fits in memory suits both, the cells pass through a spill file: each block
    adds a piece to the region of every chunk that it touches. So the source is read only once.
    """

    def __init__(self, array: Any, target: ChunkedArray, workspace: Workspace) -> None:
        self._array, self._target, self._workspace = array, target, workspace
        self._mapped = shared_map(array)
        self._itemsize = max(array.dtype.itemsize, target.dtype.itemsize)
        self._most = workspace.memory // 8 // self._itemsize
        if isinstance(array, np.ndarray):
            self._slowest_first = modes_by_stride(array)
        else:
            self._slowest_first = getattr(array, "slowest_first", tuple(range(len(target.order))))

    def pieces(self) -> Pieces:
        target = self._target
        if isinstance(self._array, np.ndarray) and self._mapped is None:
            cells = self._array.transpose(target.order)
            return (
                (box, cells[box]) for box in boxes.tiles(boxes.whole(target.shape), target.chunks)
            )
        grain = self._grain()
        both = [
            min(-(-grain[mode] // step) * step, length)
            for mode, step, length in zip(target.order, target.chunks, target.shape, strict=True)
        ]
        if math.prod(both) <= self._most:
            return self._direct(boxes.grown(both, target.shape, self._block_cells))
        block = self._grown(grain, self._block_cells)
        return self._spilled([block[mode] for mode in target.order])

    @property
    def _block_cells(self) -> int:
        return min(self._most, _BLOCK_BYTES // self._itemsize)

    def _grown(self, grain: Sequence[int], cells: int) -> list[int]:
        """``boxes.grown``, along the modes that are fastest in the source."""
        order, shape = self._slowest_first, self._array.shape
        extents = boxes.grown(
            [grain[mode] for mode in order], [shape[mode] for mode in order], cells
        )
        return [extents[order.index(mode)] for mode in range(len(order))]

    def _grain(self) -> list[int]:
        """The source's chunk, or else a contiguous run of it, in its own order of modes."""
        cells = min(_SEQUENTIAL_BYTES // self._itemsize, self._most)
        return _own_chunk(self._array) or self._grown([1] * len(self._array.shape), cells)

    def _read(self, box: Box) -> np.ndarray:
        order = self._target.order
        block = self._array[tuple(box[axis] for axis in np.argsort(order))]
        if self._mapped is not None:
            block = copied(block, self._mapped)
        block = computed(block).transpose(order)
        if block.shape != boxes.extents(box):
            raise InputError(
                f"A slice of the source has the shape {block.shape}, which does not agree with "
                f"the source's own, {self._array.shape}. Convert it to a NumPy or Dask array."
            )
        return block

    def _direct(self, steps: Sequence[int]) -> Pieces:
        for box in boxes.tiles(boxes.whole(self._target.shape), steps):
            block = self._read(box)
            for chunk in boxes.tiles(box, self._target.chunks):
                yield chunk, block[boxes.within(chunk, box)]
            del block

    def _spilled(self, steps: Sequence[int]) -> Pieces:
        target, spill = self._target, SpillFile(self._workspace)
        everything = boxes.whole(target.shape)
        chunks = {
            boxes.grid_index(box, target.chunks): box
            for box in boxes.tiles(everything, target.chunks)
        }
        starts = {index: n * target.chunk_bytes for n, index in enumerate(chunks)}
        ends = dict(starts)
        with self._workspace.progress("Reading", math.prod(target.shape)) as progress:
            for box in boxes.tiles(everything, steps):
                block = self._read(box)
                for part in boxes.tiles(box, target.chunks):
                    index = boxes.grid_index(part, target.chunks)
                    piece = cast(block[boxes.within(part, box)], target.dtype)
                    spill.write(ends[index], piece)
                    ends[index] += piece.nbytes
                progress.advance(block.size)
                del block, piece
        for index, box in chunks.items():
            chunk = np.empty(boxes.extents(box), target.dtype)
            cells = spill.read(starts[index], chunk.size, target.dtype)
            for part in boxes.tiles(box, steps):  # the order in which the pieces were added
                place = chunk[boxes.within(part, box)]
                place[...], cells = cells[: place.size].reshape(place.shape), cells[place.size :]
            yield box, chunk
