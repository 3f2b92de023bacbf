"""What the tasks of one read give, and how that is merged."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.engine.threads import by_row_blocks
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.objective import Objective, Read, Update

Updater = Callable[[Sequence[Factor], int, Objective], Update]


class SlabSums(NamedTuple):
    """Runs of slab-mode ``rows``, each with its place, and the ``total`` for the other targets."""

    rows: list[tuple[slice, np.ndarray]]
    total: np.ndarray

    @classmethod
    def empty(cls, read: Read, objective: Objective, dtype: DTypeLike = np.float64) -> "SlabSums":
        shape = total_rows(read, objective.extents), objective.columns.width
        return cls([], aligned(shape, dtype))

    def add_rows(
        self, place: slice, sums: np.ndarray, old: np.ndarray, update: Update | None
    ) -> np.ndarray:
        """Keep some slices' ``sums``, or the rows solved from them. Gives the rows to use."""
        if update is None:
            self.rows.append((place, sums))
            return old
        update(sums, old, new := np.zeros(old.shape, old.dtype))
        self.rows.append((place, new))
        return new

    def joined_rows(self, length: int) -> np.ndarray:
        """The slab mode's rows as one matrix. Those from the parts of a cut slice add up."""
        dtype = self.rows[0][1].dtype if self.rows else np.float64
        matrix = aligned((length, self.total.shape[1]), dtype)
        for place, rows in self.rows:
            matrix[place] += rows
        return matrix


def total_rows(read: Read, extents: Sequence[int]) -> int:
    return 0 if read.targets == (0,) else math.prod(extents[axis] for axis in read.targets)


def merge(left: SlabSums, right: SlabSums) -> SlabSums:
    total = left.total
    by_row_blocks(lambda rows: np.add(total[rows], right.total[rows], total[rows]), len(total))
    return SlabSums(left.rows + right.rows, total)
