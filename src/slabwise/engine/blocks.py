"""Sharded rows that no process could hold: a tall matrix in blocks, in scratch space.

Tasks read and write the blocks, and only what is as small as a Gram matrix comes back. No block
belongs to a worker, so workers may come and go. Methods use `by_blocks` and `over_blocks`, which
take an array as one block.
"""

import copy
import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.threads import BLOCK_ROWS
from slabwise.store import matrices
from slabwise.store.chunks import ChunkedArray
from slabwise.store.header import METADATA
from slabwise.store.location import Location
from slabwise.store.matrices import Checksums, StoredMatrix, write_rows

_FLOAT64 = np.dtype(np.float64)


class Tally(NamedTuple):
    """What is known of rows that were written: by column, their sums and those of their sizes."""

    checksums: Checksums
    gram: np.ndarray
    sums: np.ndarray
    sizes: np.ndarray


def added(left: Any, right: Any) -> Any:
    """The sum of two arrays, of two lists, or field by field of two tuples."""
    if isinstance(left, tuple):
        return getattr(left, "_make", tuple)(map(added, left, right))
    return None if left is None else left + right


class BlockShelf:
    """Where one call's blocks lie, and who works on them: ``run``, and after it this process.

    A block has at most ``most_rows`` of ``width`` columns, unless its matrix has a length that is
    listed as ``whole``. The files go with the session, unless a matrix was `handed_out`.
    """

    def __init__(
        self,
        session: Session,
        run: Run | None,
        width: int,
        most_rows: int,
        whole: Sequence[int] = (),
    ) -> None:
        self._width, self._most_rows, self._whole = width, most_rows, set(whole)
        self._n_threads = 1 if run is None else run.layout.threads * run.layout.workers
        self._open = None if run is None else (session, run)
        self.handed_out: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        own = session.shared.apart()
        self._remove = weakref.finalize(self, own.close)
        self._place = own.place()
        session.callback(self._end)

    def steps(self, length: int) -> tuple[int, int]:
        """The rows in a block of a matrix of this length, and in a chunk, which divides that."""
        n_blocks = max(-(-length // self._most_rows), min(self._n_threads, length // BLOCK_ROWS))
        rows = length if length in self._whole else -(-length // n_blocks)
        n_chunks = min(-(-8 * self._width * rows // matrices.SMALL_BYTES), rows)
        return -(-rows // n_chunks) * n_chunks, -(-rows // n_chunks)

    def each(
        self, function: Callable, items: Sequence[Any], *args: Any, merge: Callable = added
    ) -> Any:
        """``function(item, *args)`` for each item, merged."""
        if self._open is None:
            return functools.reduce(merge, (function(item, *args) for item in items))
        return self._open[1].each_of(function, items, merge, *args)

    def n_upsets(self) -> int:
        return 0 if self._open is None else self._open[1].n_upsets()

    def reaches(self, location: Location, key: str) -> bool:
        """Whether tasks see this file."""
        return self._open is None or self._open[0].workers_see(location, key)

    def new_array(self, length: int, width: int) -> ChunkedArray:
        chunks = (self.steps(length)[1], width)
        return ChunkedArray(self._place, uuid.uuid4().hex, (length, width), chunks, _FLOAT64)

    def matrix(self, array: ChunkedArray, written: Tally) -> "BlockMatrix":
        """The matrix whose blocks have been written to ``array``. Its files go when it does."""
        _finish(array, written.checksums)
        own = ChunkedArray(array.location, array.name, array.shape, array.chunks, array.dtype)
        weakref.finalize(own, array.location.child(array.name).remove)
        return BlockMatrix(own, written, self.steps(array.shape[0])[0], self)

    def copy_of(self, matrix: Any) -> "BlockMatrix":
        """Tasks copy a stored matrix that they can see, and this process any other."""
        array = self.new_array(*matrix.shape)
        if isinstance(matrix, StoredMatrix):
            plain, step = StoredMatrix(matrix.array, mix=matrix.mix), self.steps(len(matrix))[0]
            if self.reaches(plain.array.location, f"{plain.array.name}/{METADATA}"):
                starts = range(0, len(matrix), step)
                return self.matrix(array, self.each(_copy_in, starts, step, plain, array))
        step = array.chunks[0]
        parts = (_copy_in(first, step, matrix, array) for first in range(0, len(matrix), step))
        return self.matrix(array, functools.reduce(added, parts))

    def drawn(self, draw: Any, shape: tuple[int, int]) -> "BlockMatrix":
        """``draw(shape)``, for a method of a generator, which is left as that call leaves it."""
        (length, width), step, blocks = shape, self.steps(shape[0])[0], []
        for first in range(0, length, step):
            blocks.append(
                (first, n_rows := min(step, length - first), copy.deepcopy(draw.__self__))
            )
            for done in range(0, n_rows, BLOCK_ROWS):
                draw((min(BLOCK_ROWS, n_rows - done), width))
        array = self.new_array(*shape)
        return self.matrix(array, self.each(_draw_block, blocks, draw.__name__, array))

    def _end(self) -> None:
        self._open = None
        if not self.handed_out:
            self._remove()


class BlockMatrix(StoredMatrix):
    """A matrix on a shelf, in blocks of ``step`` rows. ``token`` stands for its values.

    Scaling, picking or mixing its columns gives another such matrix, and reads nothing.
    """

    def __init__(
        self,
        array: ChunkedArray,
        known: Tally,
        step: int,
        shelf: BlockShelf,
        mix: np.ndarray | None = None,
    ) -> None:
        super().__init__(array, known.gram, mix)
        self._known, self.step, self.shelf = known._replace(checksums=[]), step, shelf
        self.starts = range(0, len(self), step)
        self.token = array.name if mix is None else uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shelf": None}

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """In place, as in ``matrix *= scales``, it gives the name a new matrix too."""
        other = inputs[inputs[0] is self] if len(inputs) == 2 and method == "__call__" else self
        if not isinstance(other, StoredMatrix) and options.get("out", [self])[0] is self:
            if ufunc is np.matmul and inputs[0] is self and np.ndim(other) == 2:
                return self.times(other)
            scales = ufunc is np.multiply or (ufunc is np.divide and inputs[0] is self)
            if scales and np.shape(other)[:-1] in ((), (1,)):
                return self.times(np.diag(ufunc(np.ones(self.shape[1]), other).ravel()))
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index if isinstance(index, tuple) and len(index) == 2 else (index, 0)
        is_all = rows is ... or (isinstance(rows, slice) and rows == slice(None))
        if not is_all or isinstance(columns, int | np.integer):
            return super().__getitem__(index)
        mix = np.eye(self.shape[1])[:, columns]
        return self if np.array_equal(mix, np.eye(len(mix))) else self.times(mix)

    def times(self, mix: np.ndarray) -> "BlockMatrix":
        _, gram, sums, sizes = self._known
        sizes = np.where(np.count_nonzero(mix, axis=0) > 1, np.nan, sizes @ np.abs(mix))
        known = Tally([], mix.T @ gram @ mix, sums @ mix, sizes)
        whole = mix if self.mix is None else self.mix @ mix
        return BlockMatrix(self.array, known, self.step, self.shelf, whole)

    def sum(self, axis: int | None = None) -> Any:
        return self._known.sums if axis == 0 else np.asarray(self).sum(axis)

    def block(self, first: int) -> np.ndarray:
        return self.rows(slice(first, min(first + self.step, len(self))))

    def write(self, location: Location, name: str) -> None:
        """Tasks copy the blocks, if they can see the store, which has the array's group."""
        if not self.shelf.reaches(location, f"{name.rpartition('/')[0]}/{METADATA}"):
            return super().write(location, name)
        target = self.array_at(location, name)
        return _finish(target, self.shelf.each(_copy_out, self.starts, self, target))


class _HandedOut(StoredMatrix):
    def __init__(self, blocks: BlockMatrix) -> None:
        super().__init__(blocks.array, blocks.gram, blocks.mix)
        self._blocks = blocks

    def __reduce__(self) -> tuple:
        return np.asarray, (np.asarray(self),)

    def times(self, mix: np.ndarray) -> StoredMatrix:
        return handed_out(self._blocks.times(mix))

    def write(self, location: Location, name: str) -> None:
        self._blocks.write(location, name)


def handed_out(matrix: Any) -> Any:
    """For users: blocks become a plain stored matrix, which keeps its files while it lives."""
    if not isinstance(matrix, BlockMatrix):
        return matrix
    result = matrix.shelf.handed_out[uuid.uuid4().hex] = _HandedOut(matrix)
    return result


def is_cut(matrix: Any) -> bool:
    """Whether it has several blocks."""
    return isinstance(matrix, BlockMatrix) and matrix.step < len(matrix)


def by_blocks(function: Callable[..., np.ndarray], matrix: Any, *args: Any) -> Any:
    """The matrix of ``function(rows, *args)``, which is as wide as ``matrix``.

    ``rows`` are the array itself, or a copy of a block. Of other blocks and of ranges among
    ``args``, the function gets the same rows.
    """
    if not isinstance(matrix, BlockMatrix):
        return function(matrix, *args)
    shelf, array = matrix.shelf, matrix.shelf.new_array(*matrix.shape)
    written = shelf.each(_write_block, matrix.starts, array, function, (matrix, *args))
    return shelf.matrix(array, written)


def over_blocks(function: Callable, matrix: Any, *args: Any, merge: Callable = added) -> Any:
    """As `by_blocks`, for a function whose small results are merged."""
    if not isinstance(matrix, BlockMatrix):
        return function(matrix, *args)
    return matrix.shelf.each(_apply, matrix.starts, function, (matrix, *args), merge=merge)


def drawn_beside(matrix: Any, draw: Any, width: int) -> Any:
    """``draw((len(matrix), width))``, in blocks if ``matrix`` is."""
    shape = (len(matrix), width)
    return matrix.shelf.drawn(draw, shape) if isinstance(matrix, BlockMatrix) else draw(shape)


def widened(matrix: BlockMatrix, width: int) -> BlockMatrix:
    """With columns of zeros after its own."""
    return matrix if width == matrix.shape[1] else matrix.times(np.eye(matrix.shape[1], width))


def settled(matrix: Any) -> Any:
    """Blocks whose `column_sizes` are known, as tasks need them: mixed columns are written out."""
    return by_blocks(np.asarray, matrix) if np.isnan(matrix._known.sizes).any() else matrix


def column_sizes(matrix: Any) -> np.ndarray:
    """The sum of the absolute values in each column."""
    if isinstance(matrix, BlockMatrix) and not np.isnan(sizes := matrix._known.sizes).any():
        return sizes
    return over_blocks(_sizes, matrix)


def write_block(array: ChunkedArray, first: int, rows: np.ndarray) -> Tally:
    """For a task that fills a block of `BlockShelf.new_array`."""
    ones = np.ones(len(rows))
    with np.errstate(all="ignore"):
        return Tally(
            write_rows(array, first, rows), rows.T @ rows, ones @ rows, ones @ np.abs(rows)
        )


def _sizes(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows).sum(axis=0)


def _finish(array: ChunkedArray, checksums: Checksums) -> None:
    array.written |= dict(checksums)
    array.write_metadata()


def _apply(first: int, function: Callable[..., Any], args: tuple) -> Any:
    def share(arg: Any) -> Any:
        if isinstance(arg, BlockMatrix):
            return np.require(arg.block(first), requirements="W")
        return arg[first : first + args[0].step] if isinstance(arg, range) else arg

    return function(*map(share, args))


def _write_block(first: int, target: ChunkedArray, function: Callable, args: tuple) -> Tally:
    return write_block(target, first, _apply(first, function, args))


def _draw_block(block: tuple[int, int, Any], method: str, target: ChunkedArray) -> Tally:
    first, n_rows, rng = block
    return write_block(
        target, first, getattr(copy.deepcopy(rng), method)((n_rows, target.shape[1]))
    )


def _copy_in(first: int, step: int, source: Any, target: ChunkedArray) -> Tally:
    return write_block(target, first, np.asarray(source[first : first + step], _FLOAT64))


def _copy_out(first: int, source: BlockMatrix, target: ChunkedArray) -> Checksums:
    return write_rows(target, first, source.block(first))
