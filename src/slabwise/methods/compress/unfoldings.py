"""Leading singular vectors of, and products with, arrays that may lie in scratch space.

All work goes a tile at a time, so an array in memory and one on disk take the same code.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.settings import open_session
from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError
from slabwise.store import boxes
from slabwise.store.chunks import ChunkedArray
from slabwise.store.disk_arrays import DiskArray
from slabwise.store.header import Attributes
from slabwise.store.location import Folder
from slabwise.store.mapping import copied, shared_map
from slabwise.store.models import read_member
from slabwise.store.spill import SpillFile
from slabwise.store.writing import check_space

Cells = np.ndarray | DiskArray

_TILE_CELLS = 1 << 21
_TILE_ROWS = 1024  # so that a tile's rows are runs long enough to read
_GRAM_SIDE = 1024  # beyond this, a few vectors come sooner by iteration
_FIRST_WIDTH = 64
_FAR_APART = 1e-9  # a Gram matrix gives an eigenvalue this small to about six digits
_SMALL_MEMBER = 1 << 24  # cells


class Room:
    """Shares out the budget: a quarter for each of two arrays, and the rest for matrices."""

    def __init__(self, workspace: Workspace, what: str, cure: str) -> None:
        self._workspace, self._held = workspace, 0
        self.what, self.cure, self.memory = what, cure, workspace.memory
        self.tile_cells = min(max(self.memory // 256, 1 << 10), _TILE_CELLS)

    def empty(self, shape: Sequence[int], dtype: Any = np.float64) -> Cells:
        """An array in memory if the budget allows, and otherwise on disk until it is dropped."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if self.holds(n_bytes):
            return self.hold(np.empty(shape, dtype))
        owner = self._workspace.with_memory(0)
        scratch = Folder(owner.folder(), durable=False)
        try:
            check_space(scratch, n_bytes, f"{self.what} works on a dense array, which")
        except InputError as error:
            raise InputError(f"{str(error).removesuffix('.')}{self.cure}.") from None
        file = SpillFile(owner)
        weakref.finalize(file, owner.close)
        return DiskArray(file, tuple(shape), np.dtype(dtype))

    def holds(self, n_bytes: int) -> bool:
        """Whether a new array of this size would be in memory."""
        return n_bytes <= self.memory // 4 and self.has(n_bytes)

    def hold(self, array: np.ndarray) -> np.ndarray:
        """Count ``array`` against the budget for as long as it lives."""
        self._held += array.nbytes
        weakref.finalize(array, self._release, array.nbytes)
        return array

    def _release(self, n_bytes: int) -> None:
        self._held -= n_bytes

    def has(self, n_bytes: int) -> bool:
        return self._held + n_bytes + 4 * 8 * self.tile_cells <= self.memory

    def require(self, n_bytes: int) -> None:
        if not self.has(n_bytes):  # under a larger budget, more arrays would be in memory
            raise over_budget(self.what, 3 * (self._held + n_bytes), self.memory, self.cure)


def parts_of(
    y: Cells, most_cells: int, corner: Sequence[int] = ()
) -> Iterator[tuple[boxes.Box, np.ndarray]]:
    """Tiles of ``y``, or of its leading ``corner``. A map's pages are given back after each."""
    shape, mapped = corner or y.shape, shared_map(y)
    for box in boxes.tiles(boxes.whole(shape), boxes.grown([1] * len(shape), shape, most_cells)):
        yield box, y[box] if mapped is None else copied(y[box], mapped)


def in_hand(y: Cells) -> np.ndarray:
    """``y`` as an array that outlives the call. One on disk is mapped."""
    return y.mapped() if isinstance(y, DiskArray) else y


def read_large(header: Attributes, name: str, *shape: int) -> np.ndarray:
    """An array of a saved model: in memory if there is room, or else mapped from a scratch copy."""
    if math.prod(shape) <= _SMALL_MEMBER:
        return read_member(header, name, *shape)
    stored = ChunkedArray.open(header.location, name, header["id"])
    with open_session(None) as session:
        cells = Room(session, "Loading the model", "").empty(stored.shape, stored.dtype)
        for box in boxes.tiles(boxes.whole(stored.shape), stored.chunks):
            cells[box] = stored.read(box)
        return in_hand(cells)


def unfolded_at(y: Cells, n_axes: int) -> Cells:
    """The matrix whose rows are the first ``n_axes`` of ``y``."""
    return y.reshape((math.prod(y.shape[:n_axes]), math.prod(y.shape[n_axes:])))


def energy(y: Cells, room: Room) -> float:
    """The sum of squares. NumPy adds in pairs, which loses fewer digits than BLAS."""
    return math.fsum(np.square(cells).sum() for _, cells in parts_of(y, room.tile_cells))


def rearranged(
    y: Cells,
    corner: Sequence[int],
    axes: Sequence[int],
    room: Room,
    scale: float = 1,
    dtype: Any = float,
) -> Cells:
    """``scale`` times the leading ``corner`` of ``y``, transposed by ``axes``."""
    result = room.empty([corner[axis] for axis in axes], dtype)
    # A tile has long runs both where it is read and where it is written.
    written = boxes.grown([1] * len(axes), result.shape, math.isqrt(room.tile_cells))
    steps = boxes.grown([written[n] for n in np.argsort(axes)], corner, room.tile_cells)
    for box in boxes.tiles(boxes.whole(corner), steps):
        result[tuple(box[axis] for axis in axes)] = scale * y[box].transpose(axes)
    return result


def _panels(y: Cells, most_rows: int, room: Room) -> tuple[list[slice], list[slice]]:
    """The runs of rows and of columns that cut a matrix into tiles."""
    n_rows, n_columns = y.shape
    height = min(n_rows, max(most_rows, room.tile_cells // n_columns))
    width = max(room.tile_cells // height, 1)
    return (
        [slice(n, min(n + height, n_rows)) for n in range(0, n_rows, height)],
        [slice(n, min(n + width, n_columns)) for n in range(0, n_columns, width)],
    )


def projected(y: Cells, basis: np.ndarray, room: Room, *, flipped: bool = False) -> Cells:
    """``basis.T @ y``, or if ``flipped`` its transpose."""
    every, shape = slice(0, basis.shape[1]), (basis.shape[1], y.shape[1])
    result = room.empty(shape[::-1] if flipped else shape)
    rows, columns = _panels(y, max(_TILE_ROWS, basis.shape[1]), room)
    for run in columns:
        pairs = ((y[part, run], basis[part]) for part in rows)
        products = (tile.T @ own if flipped else own.T @ tile for tile, own in pairs)
        total = next(products)
        for product in products:
            total += product
        result[(run, every) if flipped else (every, run)] = total
    return result


def _times(y: Cells, z: Cells, room: Room) -> np.ndarray:
    """``y @ z.T``, where ``z`` has few rows."""
    result, every = np.zeros((y.shape[0], z.shape[0])), slice(0, z.shape[0])
    rows, columns = _panels(y, max(_TILE_ROWS, z.shape[0]), room)
    for run in columns:
        right = z[every, run].T
        for part in rows:
            result[part] += y[part, run] @ right
    return result


def _gram_spectrum(y: Cells, room: Room) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues, descending, and the eigenvectors of the smaller Gram matrix."""
    side, is_wide = min(y.shape), y.shape[0] <= y.shape[1]
    gram, step = np.zeros((side, side)), max(room.tile_cells // side, side // 2)
    for box in boxes.tiles(boxes.whole(y.shape), (side, step) if is_wide else (step, side)):
        tile = y[box]
        gram += tile @ tile.T if is_wide else tile.T @ tile
    values, vectors = np.linalg.eigh(gram)
    return values[::-1], vectors[:, ::-1]


def tails_of(values: np.ndarray, beyond: float = 0) -> np.ndarray:
    """The energy that is lost at each rank, from 0 to ``len(values)``."""
    return np.append(np.cumsum(values[::-1])[::-1], 0) + beyond


def rank_within(tails: np.ndarray, loss: float) -> int:
    """The least rank that loses no more than ``loss``, or else the greatest."""
    enough = tails[1:] <= loss
    return 1 + int(enough.argmax()) if enough.any() else len(enough)


class Truncation(NamedTuple):
    """Orthonormal columns, and the energy that other counts of them would lose."""

    basis: np.ndarray
    tails: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.tails[self.basis.shape[1]])


def truncated(
    y: Cells, loss: float, most_loss: float, room: Room, rng: np.random.Generator, rank: int = 0
) -> Truncation:
    """The fewest left singular vectors of ``y`` that lose at most ``loss``, or else ``rank``.

    Of a large matrix up to ``most_loss`` may go, if it is noise that only many vectors would keep.
    """
    side, width = min(y.shape), 2 * rank + 10 if rank else _FIRST_WIDTH
    gram_bytes = 5 * 8 * side**2
    while 2 * width < side and (side > _GRAM_SIDE or not room.has(gram_bytes)):
        basis, tails = _iterated(y, width, room, rng)
        is_noise = tails[-1] <= most_loss and tails[width // 2] <= 1.25 * tails[-1]
        if rank or tails[3 * width // 4] <= loss or is_noise:
            count = rank or rank_within(tails, loss)
            return Truncation(room.hold(basis[:, :count].copy()), tails)
        width *= 4 if room.has(_iteration_bytes(y, 4 * width)) else 2
    room.require(gram_bytes)
    values, vectors = _gram_spectrum(y, room)
    tails = tails_of(values)
    basis = np.ascontiguousarray(vectors[:, : rank or rank_within(tails, loss)])
    del vectors
    if y.shape[0] > side:
        basis = _left_vectors(y, basis, values[: basis.shape[1]], room)
    return Truncation(room.hold(basis), tails)


def _left_vectors(y: Cells, right: np.ndarray, values: np.ndarray, room: Room) -> np.ndarray:
    """Of a tall matrix, from its ``right`` singular vectors and its squared singular ``values``.

    They may be as large as the data, so QR, with its copies, is only for values that are far apart.
    """
    if not values[-1] > _FAR_APART * values[0]:
        room.require(_iteration_bytes(y, len(values)))
        return np.linalg.qr(_times(y, right.T, room)).Q
    room.require(8 * len(values) * (y.shape[0] + 5 * len(values)))
    left = _times(y, (right / np.sqrt(values)).T, room)
    mend = np.linalg.inv(np.linalg.cholesky(left.T @ left)).T  # what rounding left askew
    for box, rows in parts_of(left, max(room.tile_cells, len(values))):
        left[box] = rows @ mend
    return left


def _iteration_bytes(y: Cells, width: int) -> int:
    """A basis, and the copies that a QR factorisation makes of it."""
    return 5 * 8 * y.shape[0] * width


def _iterated(y: Cells, width: int, room: Room, rng: np.random.Generator) -> Truncation:
    """Randomised subspace iteration."""
    room.require(_iteration_bytes(y, width))
    basis = rng.standard_normal((y.shape[0], width))
    for _ in range(2):
        basis = _times(y, projected(y, basis, room), room)
        basis = np.linalg.qr(basis).Q
    values, vectors = _gram_spectrum(projected(y, basis, room), room)
    return Truncation(basis @ vectors, tails_of(values, energy(y, room) - math.fsum(values)))
