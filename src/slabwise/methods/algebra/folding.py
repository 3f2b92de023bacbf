"""A task's share of a product: its slabs, times the matching parts of the partners."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.windows import BoxReader
from slabwise.methods.algebra.blocks import IndexedArray, Pairing
from slabwise.methods.algebra.terms import FLOAT64, Indices
from slabwise.readers.storing.sorting import KeyCode
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, SparseSlab, SparseSource

Sides = dict[int, slice]
"""A box, as the range of each index."""

GATHER_CELLS = 1 << 15


class Partner(NamedTuple):
    """A second source, with its indices in storage order."""

    reader: BoxReader
    indices: Indices

    def parts(self, sides: Sides) -> Iterator[Any]:
        return self.reader.parts(tuple(sides[index] for index in self.indices))


@dataclass(frozen=True)
class Recipe:
    """The same for every task. ``indices`` and ``extents`` are the driver's, in storage order.

    ``panel`` is the box of the result that the pass makes.
    """

    indices: Indices
    extents: tuple[int, ...]
    partners: Sequence[Partner]
    dtype: np.dtype
    slab_cells: int
    on_cluster: bool
    panel: Sides


class Pieces:
    """A partial result: the sum of some blocks, each over a box. Only what was touched is held."""

    def __init__(self) -> None:
        self._blocks: dict[tuple, IndexedArray] = {}

    def __iter__(self) -> Iterator[tuple[IndexedArray, Sides]]:
        for key, block in self._blocks.items():
            yield block, {i: slice(*side) for i, side in zip(block.indices, key, strict=True)}

    def add(self, block: IndexedArray, sides: Sides) -> None:
        """Takes ``block`` over. Sums of several are float64."""
        key = _key(block.indices, sides)
        if (earlier := self._blocks.get(key)) is not None:
            total = earlier.cells.astype(FLOAT64, copy=not earlier.cells.flags.writeable)
            block = IndexedArray(np.add(total, block.cells, out=total), block.indices)
        self._blocks[key] = block

    def matrix(self, rows: Sequence[int], columns: Sequence[int], sides: Sides) -> np.ndarray:
        """The block over ``sides`` as a matrix, to be added to."""
        indices = (*rows, *columns)
        shape = boxes.extents(tuple(sides[index] for index in indices))
        if (key := _key(indices, sides)) not in self._blocks:
            self._blocks[key] = IndexedArray(np.zeros(shape), indices)
        return self._blocks[key].cells.reshape(math.prod(shape[: len(rows)]), -1)


def _key(indices: Indices, sides: Sides) -> tuple:
    return tuple((sides[index].start, sides[index].stop) for index in indices)


def merge_pieces(left: Pieces, right: Pieces) -> Pieces:
    for block, sides in right:
        left.add(block, sides)
    return left


def multiply_slabs(slabs: Iterator[Any], recipe: Recipe) -> Pieces:
    pieces, panel = Pieces(), recipe.panel
    for partner in recipe.partners if recipe.on_cluster else ():
        partner.reader.check_visible()
    for slab in slabs if recipe.indices[0] in panel else _stacked(slabs, recipe):
        if isinstance(slab, DenseSlab):
            cells = slab.cells if recipe.partners else slab.cells.astype(recipe.dtype, "C")
            own = panel | dict(zip(recipe.indices, slab.box, strict=True))
            _add_dense(
                IndexedArray(cells, recipe.indices), own, recipe.partners, recipe.dtype, pieces
            )
            del cells
        else:
            whole = dict(zip(recipe.indices, boxes.whole(recipe.extents), strict=True)) | panel
            entries = _Listing.of(slab, recipe.indices).inside(panel)
            _add_sparse(entries, whole | {recipe.indices[0]: slab.slices}, recipe.partners, pieces)
            del entries
        del slab
    return pieces


def _stacked(slabs: Iterator[Any], recipe: Recipe) -> Iterator[Any]:
    """Thin slabs, joined along a summed slab mode, where each would cost a visit to the panel."""
    stack, start, filled, rest = np.empty(0), 0, 0, ()
    for slab in slabs:
        thin = isinstance(slab, DenseSlab) and 4 * slab.cells.size <= recipe.slab_cells
        follows = thin and (slab.box[0].start, slab.box[1:]) == (start + filled, rest)
        if filled and not (follows and filled + len(slab.cells) <= len(stack)):
            yield DenseSlab((slice(start, start + filled), *rest), stack[:filled])
            filled = 0
        if not thin:
            yield slab
            continue
        if not filled:
            start, rest, shape = slab.box[0].start, slab.box[1:], slab.cells.shape[1:]
            stack = np.empty((recipe.slab_cells // math.prod(shape), *shape), recipe.dtype)
        stack[filled : filled + len(slab.cells)] = slab.cells
        filled += len(slab.cells)
    if filled:
        yield DenseSlab((slice(start, start + filled), *rest), stack[:filled])


def _add_dense(
    block: IndexedArray, sides: Sides, partners: Sequence[Partner], dtype: np.dtype, pieces: Pieces
) -> None:
    if not partners:
        return pieces.add(block, sides)
    partner, own = partners[0], tuple(sides[index] for index in block.indices)
    for box, cells in partner.parts(sides):
        narrowed = sides | dict(zip(partner.indices, box, strict=True))
        part = block.cells[boxes.within(tuple(narrowed[index] for index in block.indices), own)]
        pairing = Pairing(IndexedArray(part, block.indices), IndexedArray(cells, partner.indices))
        _add_dense(pairing.multiply(dtype, 1), narrowed, partners[1:], dtype, pieces)


class _Listing(NamedTuple):
    """Sparse entries. ``coords`` has a column for each of ``indices``, and the first is sorted."""

    coords: np.ndarray
    values: np.ndarray
    indices: Indices

    @classmethod
    def of(cls, slab: SparseSlab, indices: Indices) -> "_Listing":
        coords = np.empty((len(slab.values), len(indices)), np.uint32, "F")
        slices = np.arange(slab.slices.start, slab.slices.stop, dtype=np.uint32)
        coords[:, 0], coords[:, 1:] = np.repeat(slices, np.diff(slab.offsets)), slab.coords
        return cls(coords, np.asarray(slab.values, FLOAT64), indices)

    def column(self, index: int) -> np.ndarray:
        return self.coords[:, self.indices.index(index)]

    def taken(self, which: Any) -> "_Listing":
        return _Listing(self.coords[which], self.values[which], self.indices)

    def inside(self, sides: Sides) -> "_Listing":
        entries = self
        if side := sides.get(self.indices[0]):
            ends = np.array([side.start, side.stop], np.uint32)
            entries = self.taken(slice(*self.coords[:, 0].searchsorted(ends)))
        for index in sides.keys() & self.indices[1:]:
            column, side = entries.column(index), sides[index]
            if not (kept := (column >= side.start) & (column < side.stop)).all():
                entries = entries.taken(kept)
        return entries

    def places(self, indices: Sequence[int], sides: Sides) -> np.ndarray:
        """Each entry's position in the flattened box of these indices."""
        places = np.zeros(len(self.values), np.int64)
        for index in indices:
            places *= sides[index].stop - sides[index].start
            places += self.column(index) - sides[index].start
        return places


def _add_sparse(
    entries: _Listing, sides: Sides, partners: Sequence[Partner], pieces: Pieces, used: Indices = ()
) -> None:
    """``used`` are the indices that earlier partners have summed."""
    if not len(entries.values):
        return
    if not partners:
        rows = [index for index in entries.indices if index not in used]
        total = pieces.matrix(rows, (), sides)[:, 0]
        return np.add.at(total, entries.places(rows, sides), entries.values)
    partner = partners[0]
    summed = tuple(index for index in entries.indices if index in partner.indices)
    for part in partner.parts(sides):
        if isinstance(partner.reader.source, SparseSource):
            _add_matches(entries, _Listing.of(part, partner.indices).inside(sides), sides, pieces)
            continue
        box = dict(zip(partner.indices, part.box, strict=True))
        inside = entries.inside({i: side for i, side in box.items() if side != sides[i]})
        block = IndexedArray(part.cells, partner.indices)
        if len(summed) < len(partner.indices):
            _add_rows(inside, block, sides | box, pieces)
        else:
            weights = block.cells[tuple(inside.column(i) - box[i].start for i in block.indices)]
            weighted = inside._replace(values=inside.values * weights)
            _add_sparse(weighted, sides, partners[1:], pieces, used + summed)


def _roles(own: Indices, other: Indices) -> tuple[list[int], list[int], list[int]]:
    """The indices that only ``own`` has, that both have, and that only ``other`` has."""
    return (
        [index for index in own if index not in other],
        [index for index in own if index in other],
        [index for index in other if index not in own],
    )


def _add_rows(entries: _Listing, block: IndexedArray, sides: Sides, pieces: Pieces) -> None:
    from slabwise.kernels.scatter import add_rows

    rows, summed, columns = _roles(entries.indices, block.indices)
    total, cells = pieces.matrix(rows, columns, sides), block.arranged(summed + columns)
    step = max(GATHER_CELLS // total.shape[1], 1)
    for start in range(0, len(entries.values), step):
        run = entries.taken(slice(start, start + step))
        gathered = cells[tuple(run.column(index) - sides[index].start for index in summed)]
        shape = (len(run.values), total.shape[1])
        gathered = np.broadcast_to(gathered.reshape(-1, shape[1]), shape)  # if nothing is summed
        add_rows(total, run.places(rows, sides), run.values, gathered)


def _add_matches(entries: _Listing, others: _Listing, sides: Sides, pieces: Pieces) -> None:
    from slabwise.kernels.scatter import add_matches

    rows, summed, columns = _roles(entries.indices, others.indices)

    def keys(of: _Listing) -> np.ndarray:
        stops = [sides[index].stop for index in of.indices]
        return KeyCode(stops, [of.indices.index(index) for index in summed]).pack(of.coords)

    wanted, known = keys(entries), keys(others)
    order = np.argsort(known, kind="stable")
    known, right = known[order], (others.places(columns, sides)[order], others.values[order])
    runs = known.searchsorted(wanted, "left"), known.searchsorted(wanted, "right")
    left = (entries.places(rows, sides), np.ascontiguousarray(entries.values))
    add_matches(pieces.matrix(rows, columns, sides), left, right, *runs)
