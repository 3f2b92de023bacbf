"""One read that estimates every mode's singular values and vectors. Axes are in storage order.

A Gram matrix costs as many flops for each cell as the mode is long. A count sketch costs one, is a
sum over cells, and stays small where a mode is long.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.kernels.sketching import scatter_rows, scatter_segments
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.methods.compress import dense_blocks
from slabwise.methods.compress.passes import Sums, merge_sums
from slabwise.methods.compress.sparse_trees import entry_runs
from slabwise.methods.compress.unfoldings import rank_within, tails_of
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, SparseSlab

_BLOCK_CELLS = 1 << 18  # a block stays in the cache from one axis to the next
_RUN_ENTRIES = 1 << 15
_SEGMENT = 128
_COPIES = 4  # of each sparse entry. With one, two heavy fibres would often fall together for good
_LEAST_COLUMNS = 16


def merged(slabs: Iterable[Any], tail: Sequence[int]) -> Iterator[Any]:
    """The slabs with their last axes, whose lengths are ``tail``, made one."""
    count, length = len(tail), math.prod(tail)
    for slab in slabs:
        if count == 1:
            yield slab
        elif isinstance(slab, SparseSlab):
            last = np.ravel_multi_index(tuple(slab.coords[:, -count:].T), tail).astype(np.uint32)
            yield slab._replace(coords=np.column_stack([slab.coords[:, :-count], last]))
        else:
            lead, inside = slab.cells.shape[:-count], slab.box[-count:]
            steps = boxes.grown([1] * len(lead), lead, max(slab.cells.size // length, 1))
            for part in boxes.tiles(boxes.whole(lead), steps):
                cells = slab.cells[part]
                if cells.shape[-count:] != tuple(tail):  # zeros add nothing to any sum
                    cells = np.zeros((*boxes.extents(part), *tail), cells.dtype)
                    cells[(..., *inside)] = slab.cells[part]
                box = (*boxes.shifted(part, slab.box[:-count]), slice(0, length))
                yield DenseSlab(box, cells.reshape(boxes.extents(box)))


def sketch_columns(extents: Sequence[int], is_sparse: bool) -> dict[int, int]:
    """The size of a sketch, for each axis that is worth one.

    A dense tensor's slab axis is not: it is cheaper to keep whole while the others shrink.
    """
    n_cells, columns = math.prod(extents), {}
    cells, least = (1 << 23, 256) if is_sparse else (min(n_cells // 128, 1 << 21), 64)
    for axis, length in enumerate(extents):
        count = min(max(cells // length, least), 4096 if length <= 1024 else 1024)
        count = min(count, n_cells // length // 4)
        if length > 2 and count >= _LEAST_COLUMNS and (axis or is_sparse):
            columns[axis] = count
    return columns


@dataclass(frozen=True)
class SketchPass(Pass[Sums]):
    """It takes ``(extents, tail, columns, seed, modes to survey)``."""

    columns: Mapping[int, int] = field(default_factory=dict)


def sketch_passes(extents: Sequence[int], columns: Mapping[int, int]) -> list[SketchPass]:
    """For these sketches, and then for ever smaller ones, which tight budgets may need."""
    return [
        _sketch_pass(extents, {axis: max(n >> k, _LEAST_COLUMNS) for axis, n in columns.items()})
        for k in range(6)
    ]


def _sketch_pass(extents: Sequence[int], columns: Mapping[int, int]) -> SketchPass:
    sizes = [8 * extents[axis] * count for axis, count in columns.items()]
    squares = [8 * min(extents[axis], count) ** 2 for axis, count in columns.items()]

    def memory(size: SlabSize) -> Memory:
        block = min(size.cells, _BLOCK_CELLS)
        scratch = 8 * (3 * block + 6 * max(block // extents[-1], min(block, _RUN_ENTRIES)))
        # Beside the sketches: their eigenvectors, and the work of finding them and a basis.
        return Memory(sum(squares) + 4 * max(squares) + 2 * max(sizes), sum(sizes), scratch)

    return SketchPass(sketch_slabs, merge_sums, memory, columns, seconds_per_cell=2e-9)


def sketch_slabs(
    slabs: Iterator[Any],
    extents: Sequence[int],
    tail: Sequence[int],
    columns: Mapping[int, int],
    seed: int,
    modes: tuple[int, ...] | None,
) -> Sums:
    """A (length, columns) sketch for each axis of ``columns``. ``extents`` are the merged ones."""
    rng, last = np.random.default_rng(seed), len(extents) - 1
    strides = rng.integers(2**64, size=len(extents) + 1, dtype=np.uint64) | np.uint64(1)
    signs = rng.choice([-1.0, 1.0], _SEGMENT)
    sketches: dict[int, np.ndarray] = {}
    found = Survey()
    for slab in slabs:
        for axis in columns.keys() - sketches.keys():
            is_flipped = axis == last and isinstance(slab, DenseSlab)
            shape = (extents[axis], columns[axis])
            sketches[axis] = np.zeros(shape, order="F" if is_flipped else "C")
        if isinstance(slab, SparseSlab):
            _add_entries(next(merged([slab], tail)), strides, sketches)
            continue
        for box, cells in dense_blocks.blocks([slab], _BLOCK_CELLS):
            if modes is not None:
                found = merge_surveys(found, survey(cells, box, modes))
            for block in merged([DenseSlab(box, cells)], tail):
                _add_block(block, strides, signs, sketches)
    return Sums(
        [sketches.get(axis, np.zeros((extents[axis], n))) for axis, n in columns.items()], found
    )


def _add_block(
    block: DenseSlab, strides: np.ndarray, signs: np.ndarray, sketches: dict[int, np.ndarray]
) -> None:
    *lead, side = block.box
    rows = block.cells.reshape(-1, block.cells.shape[-1])
    indices = np.ix_(*(np.arange(own.start, own.stop) for own in lead))
    terms = [own.view(np.uint64) * stride for own, stride in zip(indices, strides, strict=False)]
    keys = sum(terms, strides[-1])
    for axis, sketch in sketches.items():
        if axis == len(lead):
            scatter_rows(rows, keys.ravel(), side.start, sketch.T)
        else:
            places = np.broadcast_to(indices[axis], keys.shape).ravel()
            own = signs[: sketch.shape[1] // 4]
            scatter_segments(rows, (keys - terms[axis]).ravel(), side.start, places, own, sketch)


def _add_entries(slab: SparseSlab, strides: np.ndarray, sketches: dict[int, np.ndarray]) -> None:
    weight = np.array([_COPIES**-0.5])
    for indices, values in entry_runs(slab, _RUN_ENTRIES):
        terms = [own.view(np.uint64) * step for own, step in zip(indices, strides, strict=False)]
        keys = sum(terms, strides[-1])
        for axis, sketch in sketches.items():
            fibres = keys - terms[axis]
            for copy in range(_COPIES):
                scatter_segments(values[:, None], fibres, copy, indices[axis], weight, sketch)


class Spectrum:
    """What a sketch shows of one unfolding. Energies are shares of the data's."""

    def __init__(self, sketch: np.ndarray) -> None:
        self._sketch, (self.length, self._columns) = sketch, sketch.shape
        self._is_wide = self.length <= self._columns
        values, vectors = np.linalg.eigh(sketch @ sketch.T if self._is_wide else sketch.T @ sketch)
        self._values, self._vectors = values[::-1], vectors[:, ::-1]
        self.most = min(3 * self.length // 4, self._columns // 2)
        """A wider basis would save too little, or be too poor."""
        # A basis fits its own sketch better than it fits the data.
        optimism = (1 - np.arange(self.most + 1) / self._columns) ** 2
        self.tails = tails_of(self._values)[: self.most + 1] / optimism

    def width_within(self, loss: float) -> int | None:
        """The narrowest basis that should lose no more than ``loss``, if one is worth having."""
        width = rank_within(self.tails, loss)
        return width if self.tails[width] <= loss else None

    def width_above_noise(self) -> int | None:
        """A basis for what stands out, if the values fall steeply and then stay level."""
        values, count = self._values, len(self._values)
        ranks = np.arange(1, count // 2 + 1)
        spread = 1.3 * (1 + math.sqrt(count / max(self._sketch.shape))) ** 2  # Marchenko-Pastur
        is_level = values[ranks] * (count - ranks) <= spread * tails_of(values)[ranks]
        found = ranks[is_level & (values[ranks // 2] > 8 * values[ranks])]
        return min(int(1.25 * found[0]) + 4, self.most) if len(found) else None

    def basis(self, width: int) -> np.ndarray:
        vectors = self._vectors[:, :width]
        columns = vectors if self._is_wide else np.linalg.qr(self._sketch @ vectors).Q
        return np.ascontiguousarray(columns)
