"""A dense result by passes of the engine: a pass for each panel of it that fits in memory.

The caller receives the panels, and puts them in an array or hands them to a store's writer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.planner import Layout
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.engine.threads import threads_for
from slabwise.engine.windows import BoxReader
from slabwise.methods.algebra.blocks import SUM_CELLS, IndexedArray, weighted_sum
from slabwise.methods.algebra.folding import (
    GATHER_CELLS,
    Partner,
    Pieces,
    Recipe,
    Sides,
    merge_pieces,
    multiply_slabs,
)
from slabwise.methods.algebra.terms import Update
from slabwise.sizes import bytes_text, shape_text
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.mapping import shared_map, transient
from slabwise.store.sources import storage_order

_PANEL_CELLS = [1 << power for power in range(24, 11, -1)]
_LEAST_PART = 1 << 14
_WRITER_PANELS = 8  # a store's writer asks for blocks of an eighth of its memory, and uses half
_LEAST_WRITER_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class PanelSize:
    """Panels of ``most_cells``, beside ``kept`` bytes of result and perhaps a store's writer."""

    update: Update
    most_cells: int
    kept: int
    writes: bool
    session: Session

    def as_pass(self) -> Pass[Pieces]:
        return Pass(
            multiply_slabs, merge_pieces, self.memory, seconds_per_cell=self.seconds_per_cell
        )

    @property
    def cells(self) -> int:
        return min(self.most_cells, math.prod(self.update.product.shape))

    @property
    def seconds_per_cell(self) -> float:
        product = self.update.product
        width = math.prod(n for i, n in product.lengths.items() if i not in product.driver.indices)
        return (5e-8 if product.driver.operand.is_sparse else 5e-10) + 1e-10 * width

    @property
    def writer_bytes(self) -> int:
        return self.writes * max(_WRITER_PANELS * 8 * self.most_cells, _LEAST_WRITER_BYTES)

    @property
    def partial_bytes(self) -> int:
        """A slice that sparse slabs share is in the block of each, so in as many as three."""
        return 8 * self.cells * (3 if self.update.product.driver.operand.is_sparse else 1)

    @property
    def addend(self) -> BoxReader | None:
        addend = self.update.addend
        return BoxReader(addend.source, max(self.cells, _LEAST_PART)) if addend else None

    @property
    def caller_bytes(self) -> int:
        sums = 16 * min(self.cells, SUM_CELLS * threads_for(self.cells, self.session.threads))
        reading = self.addend.n_bytes + self.addend.source.held_bytes if self.addend else 0
        return self.kept + self.writer_bytes // 2 + 8 * self.cells + sums + reading

    def partners(self, size: SlabSize) -> list[Partner]:
        product = self.update.product
        partners = []
        for factor in product.partners:
            source, cells = factor.operand.source, max(size.cells, _LEAST_PART)
            if product.driver.operand.is_sparse and factor.operand.array is not None:
                cells = source.n_cells  # entries pick their cells from it, with no copy
            partners.append(Partner(BoxReader(source, cells), factor.stored))
        return partners

    def memory(self, size: SlabSize) -> Memory:
        driver, partners = self.update.product.driver.operand, self.partners(size)
        if driver.is_sparse:
            scratch = size.cells * _entry_bytes(driver.ndim + len(partners))
            scratch += 24 * max(GATHER_CELLS, self.cells)
        else:  # a stack of slabs, its copy, what is left between vectors, and a block being added
            scratch = 8 * size.cells * (2 if len(partners) < 2 else 4) + 12 * self.cells
        shared = 0 if self.session.on_cluster else self.caller_bytes
        for (reader, indices), factor in zip(partners, self.update.product.partners, strict=True):
            source = reader.source
            copy = _entry_bytes(len(indices)) if factor.operand.is_sparse else 8
            in_place = driver.is_sparse and not factor.operand.is_sparse
            scratch += reader.n_bytes + (0 if in_place else copy * reader.part_cells)
            sent = self.session.on_cluster and source.in_memory
            shared += source.held_bytes + sent * source.n_cells * source.cell_bytes
        return Memory(shared, self.partial_bytes, scratch)


def _entry_bytes(n_columns: int) -> int:
    """Coordinates, values, keys and places, before and after some entries are picked out."""
    return 20 * n_columns + 64


class Panels:
    """The value of an update, a box at a time. Making it plans the passes, or refuses them.

    ``keeps`` is whether a new array will hold all of it, and ``writes`` whether a store will. It
    slices as an array does, which is all that a store's writer needs.
    """

    def __init__(self, update: Update, session: Session, *, keeps: bool, writes: bool) -> None:
        self._update, self._session, self._product = update, session, update.product
        product, driver = update.product, update.product.driver
        self.shape, self.dtype, self.chunks = product.shape, update.dtype, (1,) * len(product.shape)
        self.modes = tuple(product.result.index(index) for index in product.order)
        kept = keeps * math.prod(self.shape) * self.dtype.itemsize
        sizes = [PanelSize(update, cells, kept, writes, session) for cells in _PANEL_CELLS]
        self._plan(sizes)  # before any temporary copy is made for nothing
        for operand, indices in product.partners:
            mode_of = {index: mode for mode, index in enumerate(indices)}
            operand.cut_along(mode_of.get(driver.stored[0], operand.source.slab_mode), session)
            operand.share_with_workers(session)
        if update.addend is not None and self.modes:
            update.addend.cut_along(self.slab_mode, session)
        self._layout, self.size = self._plan(sizes)

    @property
    def slab_mode(self) -> int:
        return next((mode for mode in self.modes if self.shape[mode] > 1), self.modes[0])

    def _plan(self, sizes: Sequence[PanelSize]) -> tuple[Layout, PanelSize]:
        """The largest panels that leave a third of the free memory for slabs."""
        session, least = self._session, sizes[-1]
        what = "This product"
        if least.kept > self._product.driver.operand.source.held_bytes:
            what = (
                f"Keeping the {shape_text(self.shape) or 'one-cell'} result "
                f"({bytes_text(least.kept)}) in memory, and not in a store given as out=path,"
            )
        if session.on_cluster:
            session.require(least.caller_bytes + 2 * least.partial_bytes, what)
        room = (2 * session.memory + least.kept) / 3
        fitting = [
            size
            for size in sizes[:-1]
            if size.caller_bytes + 3 * session.threads * size.partial_bytes <= room
        ]
        passes = {size.as_pass(): size for size in (*fitting, least)}
        layout = session.plan(self._product.driver.operand.source, list(passes), what)
        return layout, passes[layout.chosen]

    def new_array(self) -> np.ndarray:
        """An empty result, laid out in the order in which it is made."""
        return _empty(self.shape, self.modes, self.dtype)

    def __getitem__(self, box: Box) -> np.ndarray:
        modes = storage_order(len(box), self.slab_mode)
        block = _empty(boxes.extents(box), modes, self.dtype)
        self.fill(block, box, Progress())
        return block

    def fill(self, out: np.ndarray, box: Box, progress: Progress) -> None:
        """Set ``out`` to the result's cells in ``box``. ``progress`` advances by 1 for each."""
        lengths, mapped = boxes.extents(box), shared_map(out)
        steps = boxes.grown([1] * len(box), [lengths[mode] for mode in self.modes], self.size.cells)
        for part in boxes.tiles(boxes.whole(lengths), [steps[n] for n in np.argsort(self.modes)]):
            target = _view(out, part)
            target = target if mapped is None else transient(target, mapped)
            self._fill_panel(target, boxes.shifted(part, box), progress)

    def _fill_panel(self, out: np.ndarray, panel: Box, progress: Progress) -> None:
        update, result, threads = self._update, self._product.result, self._session.threads
        # The product comes first, as ``out`` may be the driver's own cells.
        pieces = self._pieces(panel, progress) if update.alpha else ()
        self._set_to_addend(out, panel)
        for block, sides in pieces:
            part = _view(out, boxes.within(tuple(sides[index] for index in result), panel))
            terms = [(update.alpha, block.arranged(result)), (1.0, part)]
            weighted_sum(part, terms, np.result_type(block.cells, part), threads)

    def _pieces(self, box: Box, progress: Progress) -> Sequence[tuple[IndexedArray, Sides]]:
        panel = dict(zip(self._product.result, box, strict=True))
        session, layout, driver = self._session, self._layout, self._product.driver
        source, partners = driver.operand.source, self.size.partners(layout.size)
        recipe = Recipe(
            driver.stored,
            source.extents,
            partners,
            self.dtype,
            layout.size.cells,
            session.on_cluster,
            panel,
        )
        sides = zip(driver.stored, boxes.whole(source.extents), strict=True)
        feeding = tuple(panel.get(index, side) for index, side in sides)
        with session.open(layout.within(feeding)) as run:
            return list(run.reduce(layout.chosen, recipe, progress=progress))

    def _set_to_addend(self, out: np.ndarray, panel: Box) -> None:
        update, threads = self._update, self._session.threads
        if (reader := self.size.addend) is None:
            return out.fill(0)
        if not panel:
            return weighted_sum(out, [(update.beta, out)], self.dtype, threads)
        modes = reader.source.modes
        box = tuple(panel[mode] for mode in modes)
        for part, cells in reader.parts(box):
            target = out.transpose(modes)[boxes.within(part, box)]
            weighted_sum(target, [(update.beta, cells)], self.dtype, threads)


def _view(array: np.ndarray, box: Box) -> np.ndarray:
    return array[box] if box else array  # indexing an array of order 0 would give a number


def _empty(shape: Sequence[int], modes: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.empty([shape[mode] for mode in modes], dtype).transpose(np.argsort(modes))
