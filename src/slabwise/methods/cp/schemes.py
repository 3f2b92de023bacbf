"""The ways to arrange a sweep as reads, for the planner to choose from. All give one result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory
from slabwise.engine.threads import BLOCK_ROWS
from slabwise.methods.cp import dense_pass, sparse_pass
from slabwise.methods.cp.steps import Partial, Step, total_rows
from slabwise.store.sources import DenseSource, Source


@dataclass(frozen=True)
class Scheme:
    """A list of steps, as the planner's ``Way``.

    ``held`` counts the bytes that the fit keeps beside the sweep's own factors.
    """

    source: Source
    width: int
    steps: tuple[Step, ...]
    min_slices: int = 1
    has_gaps: bool = False
    held: int = 0

    @property
    def fold(self) -> Callable[..., Partial]:
        dense = isinstance(self.source, DenseSource)
        return dense_pass.dense_slices if dense else sparse_pass.sparse_slices

    @property
    def whole_slices(self) -> bool:
        return self.steps[0].solves

    @property
    def seconds_per_cell(self) -> float:
        source, width = self.source, max(self.width, 8)
        per_cell = 4e-11 if isinstance(source, DenseSource) else 1.5e-10 * (len(source.shape) - 1)
        return width * (per_cell + 2e-9 * sum(source.shape) / max(source.n_cells, 1))

    def memory(self, size: SlabSize) -> Memory:
        source, row_bytes = self.source, 8 * self.width
        converts = source.dtype != np.float64  # float32 too, as its last read is in float64
        if isinstance(source, DenseSource):
            copies = (converts or not source.contiguous) + 2 * self.has_gaps
            scratch = max(
                dense_pass.scratch_bytes(size.extents, step, self.width, copies)
                for step in self.steps
            )
        else:
            copies = converts + 2 * self.has_gaps
            scratch = sparse_pass.scratch_bytes(size.extents[0], size.cells, self.width, copies)
            if source.dtype == np.float32:
                longest = max(source.extents[1:])
                scratch += sparse_pass.carry_bytes(longest, source.n_cells, self.width)
        scratch = max(scratch, 3 * min(max(source.extents), BLOCK_ROWS) * row_bytes)  # a solve
        # The old factors and the new, and the slab mode's rows before and after they are joined.
        shared = 2 * (sum(source.extents) + source.extents[0]) * row_bytes
        partial = max(total_rows(step, source.extents) for step in self.steps) * row_bytes
        gram = 0 if self.has_gaps else self.width * row_bytes  # two a factor, several in a solve
        return Memory(
            shared + self.held + 2 * len(source.shape) * gram, partial, scratch + 8 * gram
        )


def update_order(source: Source) -> list[int]:
    """The axes as ALS takes them: the slab mode, then the other modes ascending."""
    return [0, *sorted(range(1, len(source.modes)), key=source.modes.__getitem__)]


def sweep_schemes(
    source: Source, width: int, *, alone: int | None = None, **traits: Any
) -> list[Scheme]:
    """The fastest first. The last needs no whole slices, and the least memory.

    Models side by side get the schemes, and so the reads, of one that is ``alone`` columns wide.
    """
    order, alone = update_order(source)[1:], alone or width

    def fused(groups: Sequence[Sequence[int]], **options: Any) -> Scheme:
        steps = tuple(Step(tuple(group), solves=n == 0) for n, group in enumerate(groups))
        return Scheme(source, width, steps, **options, **traits)

    schemes = []
    if isinstance(source, DenseSource) and len(order) > 1:
        if dense_pass.is_small(source.extents, alone) or dense_pass.is_thin(source.extents):
            schemes.append(fused([order]))
        else:  # one read pays only if enough slices share each visit to its large total
            schemes += [fused([order], min_slices=n) for n in (16, 8, 4) if 4 * n >= alone]
        schemes += [fused(groups) for groups in _halves(order, source.extents)[:1]]
    one_by_one = tuple(Step((axis,)) for axis in [0, *order])
    return [
        *schemes,
        fused([[axis] for axis in order]),
        Scheme(source, width, one_by_one, **traits),
    ]


def _halves(order: list[int], extents: Sequence[int]) -> list[list[list[int]]]:
    """The ways to update all of one side of a slice, and then all of the other."""
    found = []
    for split in dense_pass.splits(extents):
        rows, columns = (
            [axis for axis in order if (axis < split) == side] for side in (True, False)
        )
        found += [pair for pair in ([rows, columns], [columns, rows]) if pair[0] + pair[1] == order]
    return found


def mttkrp_scheme(source: Source, width: int, axis: int) -> Scheme:
    return Scheme(source, width, (Step((axis,)),))
