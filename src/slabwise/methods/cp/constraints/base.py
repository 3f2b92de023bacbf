"""``Constraint``, and the absence of one."""

import numpy as np

from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.systems import System


class Constraint:
    """A set that a factor must lie in. A new one needs only ``project``.

    The loop and the model rescale columns at will, so the set must not depend on their lengths.
    """

    by_row = True
    """Whether it can take a block of rows at a time. If not, it is handed whole columns."""
    signed = False
    """Whether a column may change sign. If not, it may also be driven to zero, and be redrawn."""
    is_free = False
    """Whether it allows every matrix, and adds no penalty but a ridge."""

    def project(self, rows: np.ndarray) -> np.ndarray:
        """The nearest matrix in the set. It may overwrite ``rows``."""
        raise NotImplementedError

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """New rows that do no worse in ``system`` than ``rows``, which must stay as they are.

        This is HALS: each column in turn moves to its best value, and is projected.
        """
        rows = rows.astype(np.float64)
        for r in list(range(rows.shape[1])) * 3:
            gram = system.column(r)
            curvature = gram[:, r] if self.by_row else gram[:, r].max()
            slope = system.targets[:, r] - np.vecdot(rows, gram)
            best = rows[:, r] + slope / np.where(curvature > 0, curvature, np.inf)
            rows[:, r] = self.project(best[:, None])[:, 0]
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        """Columns in the set, from a start whose signs mean nothing. It may overwrite them."""
        kept, flipped = self.project(columns.copy()), self.project(-columns)
        return np.where(np.square(kept).sum(0) >= np.square(flipped).sum(0), kept, flipped)

    def ridge(self, gram: np.ndarray, first: bool) -> np.ndarray | None:
        """What it adds to the diagonal of a Gram product, in the ``first`` sweep or later."""
        return None

    def penalty(self, factor: Factor) -> float:
        """What it adds to the loss."""
        return 0.0

    def slope(self, rows: np.ndarray) -> np.ndarray | float:
        """Half the gradient of that penalty."""
        return 0.0


class Free(Constraint):
    """Plain ALS."""

    signed = is_free = True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return system.solved()
