"""What a sweep is handed: a loss, a constraint for each axis, and the reads that serve them.

Here and below, an *axis* is a mode's place in storage order. The slab mode is axis 0.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.runs import Run
from slabwise.kernels.rows import aligned, padded_width
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.factors import FLOAT64, Factor
from slabwise.methods.cp.systems import Gram, System
from slabwise.store.sources import Source

Update = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""``update(sums, old, new)`` fills rows of a new factor, from their sums and their old values."""


class Read(NamedTuple):
    """A read that yields the sums of the axes ``targets``, in the order of their updates.

    With several targets, the read sums over every other axis only, and each axis's sums are then
    taken from that. With ``solves``, the read also updates the slab mode: a slice's row needs no
    other slice, so it is solved at once, and the new row is used for the targets.
    One that ``foresees`` keeps its product for each slice. Once the targets are updated, that
    gives the slab mode's sums for the next sweep. A sparse read may take the other axes in
    ``runs``, each as if it were one axis. The targets are then one of those.
    """

    targets: tuple[int, ...]
    solves: bool = False
    foresees: bool = False
    runs: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Sweep(Pass[Any]):
    """A sweep as a list of ``reads`` of one pass, with room for factors ``width`` columns wide.

    ``fold(slabs, factors, read, objective, updater)`` gives a partial, and
    ``sums(partial, factors, read, axis, objective)`` takes one axis's sums from the merged one.
    For axis 0 of a read that solves, those are the new rows.
    If the loss lags, ``measure(partial)`` of the first read stands in for the overlap.
    A ``pair`` has the same iterates in fewer reads: a sweep that foresees, and one to follow it.
    """

    reads: tuple[Read, ...]
    width: int
    sums: Callable[..., np.ndarray]
    measure: Callable[[Any], np.ndarray] | None = None
    in_float32: bool = True
    pair: "tuple[Sweep, Sweep] | None" = None


class Columns(NamedTuple):
    """Models side by side in one set of factors, so that they share each read.

    Model n has the columns ``blocks[n]``, all within ``span``. Up to ``width`` follow columns
    that the loss derives from those, of which model n has ``derived[n]``.
    """

    blocks: tuple[slice, ...]
    span: int
    width: int
    derived: tuple[slice, ...] = ()

    @property
    def are_own(self) -> bool:
        """Whether there is one model, whose own arrays serve as they are."""
        return len(self.blocks) == 1 and not self.derived

    def joined(self, factors: Sequence[Factor]) -> Factor:
        """One axis's factor, from that of each model."""
        if self.are_own:
            return factors[0]
        matrix = aligned((len(factors[0].matrix), self.width), factors[0].matrix.dtype)
        gram = np.zeros((self.span, self.span))
        for factor, block in zip(factors, self.blocks, strict=True):
            own = slice(block.stop - block.start)
            matrix[:, block], gram[block, block] = factor.matrix[:, own], factor.gram[own, own]
        return Factor(matrix, gram)

    def parted(self, factor: Factor, model: int) -> Factor:
        """One model's share of a joined factor."""
        if self.are_own:
            return factor
        block = self.blocks[model]
        rank = block.stop - block.start
        matrix = np.zeros((len(factor.matrix), padded_width(rank)), factor.matrix.dtype)
        gram = np.zeros((padded_width(rank),) * 2)
        matrix[:, :rank], gram[:rank, :rank] = factor.matrix[:, block], factor.gram[block, block]
        return Factor(matrix, gram)


@functools.lru_cache(maxsize=512)
def side_by_side(ranks: tuple[int, ...], derived: tuple[int, ...] = ()) -> Columns:
    """``derived`` counts the columns of each further block."""

    def blocks(counts: Sequence[int], first: int) -> tuple[slice, ...]:
        bounds = itertools.accumulate(counts, initial=first)
        return tuple(itertools.starmap(slice, itertools.pairwise(bounds)))

    def padded(count: int) -> int:
        """The factors narrow as models finish. Coarse steps leave few widths to compile."""
        return -(-count // 16) * 16 if len(ranks) > 1 and count > 8 else padded_width(count)

    span = padded(sum(ranks))
    width = span + (padded(sum(derived)) if derived else 0)
    return Columns(blocks(ranks, 0), span, width, blocks(derived, span))


class Loss(ABC):
    """What a read gathers, the system that this gives for each row, and the measure of fit.

    Models are fitted to the data divided by ``norm``.
    """

    in_float32 = False
    """Whether float32 data may be read by float32 kernels."""
    lags = False
    """Whether a read needs every factor, and shows the fit of those, not of their updates."""
    gaps = False
    """Whether some cells may be missing."""
    delta = 0.0
    """Where it stops being quadratic, if it does."""

    def __init__(self, norm: float = 1.0) -> None:
        self.norm = norm

    def against(self, run: Run) -> Self:
        """The loss with what it must know of this data. Cells that it cannot fit are refused."""
        return self

    def columns(self, ranks: tuple[int, ...]) -> Columns:
        return side_by_side(ranks)

    @abstractmethod
    def sweeps(
        self, source: Source, ranks: tuple[int, ...], by_row: bool, held: int
    ) -> list[Sweep]:
        """The sweeps that the planner may choose from, the fastest first. All give one result.

        ``by_row`` says whether the slab mode may be updated slab by slab, and ``held`` counts the
        bytes that the fit keeps beside the sweep's own factors.
        """

    def parts(self, cells: np.ndarray, columns: Columns) -> list[tuple[np.ndarray, slice]]:
        """What a read of MTTKRPs multiplies by the factors, and by which of their columns."""
        return [(cells, slice(columns.width))]

    def exposure(self, factors: Sequence[Factor], axis: int | None) -> np.ndarray | None:
        """For counts: each component's sum over a slice of ``axis``, at a loading of 1."""
        return None

    @abstractmethod
    def system(self, sums: np.ndarray, gram: Gram, columns: Columns, model: int) -> System:
        """One model's system for the rows that have these ``sums``."""

    @abstractmethod
    def fits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list[float]:
        """Each model's fit, from the ``overlap`` of any one factor with its sums."""

    def misfits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list:
        """Each model's deviance over the squared norm, or None if that is ``(1 - fit)²``."""
        return [None] * len(columns.blocks)

    def derive(self, rows: np.ndarray, columns: Columns, sums: np.ndarray | None = None) -> None:  # noqa: B027
        """Fill in the derived columns of ``rows``, which were just solved if there are ``sums``."""

    def unobserved(self, factor: Factor, columns: Columns) -> np.ndarray:
        """The rows of an updated factor that have no observed cell."""
        return np.empty(0, np.int64)

    def runaways(
        self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns
    ) -> list[tuple[int, ...]]:
        """For each model, the components that the observed cells hardly see."""
        return [()] * len(columns.blocks)


class Objective(NamedTuple):
    """All that a task needs to know of one sweep. ``dtype`` is the kernels' precision."""

    loss: Loss
    columns: Columns
    extents: tuple[int, ...]
    n_entries: int
    dtype: np.dtype = FLOAT64
    constraints: Sequence[Constraint] = ()
    first: bool = False

    def joined(self, models: Sequence[Sequence[Factor]]) -> list[Factor]:
        """The sweep's factors, from those of each model."""
        factors = list(map(self.columns.joined, zip(*models, strict=True)))
        for factor in factors:
            self.loss.derive(factor.matrix, self.columns)
        return factors
