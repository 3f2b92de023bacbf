"""A fit between two sweeps: when it may stop, and the model that it stands for."""

import math
from dataclasses import dataclass

import numpy as np

from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.update import Factor
from slabwise.store.labels import Labels


@dataclass(frozen=True)
class State:
    """``factors`` are by axis, and ``modes`` gives each axis's mode. ``norm`` is the data's."""

    factors: list[Factor]
    modes: tuple[int, ...]
    rank: int
    norm: float
    history: list[float]
    n_reads: int

    @property
    def dtype(self) -> np.dtype:
        """The precision of the kernels."""
        return self.factors[0].matrix.dtype

    @property
    def _resolution(self) -> float:
        """The least change in fit that is not rounding. It is large where the error is small."""
        error, rounding = 1 - self.history[-1], 2 * float(np.finfo(self.dtype).eps)
        return math.sqrt(error**2 + rounding * max(1 - error**2, 0)) - error

    def needs_float64(self, tol: float) -> bool:
        """Whether float32 has done what it can, but cannot show that ``tol`` is met."""
        if self.dtype == np.float64 or tol == 0 or len(self.history) < 2:
            return False
        return max(self.history[-1] - self.history[-2], tol) < self._resolution

    def has_converged(self, tol: float) -> bool:
        """Whether the fit's last change is under ``tol``, or under what float64 can resolve."""
        if tol == 0 or len(self.history) < 2 or self.needs_float64(tol):
            return False
        earlier, previous, fit = [0.0, *self.history[-3:]][-3:]
        change = abs(fit - previous)
        # From a random start, a very sparse tensor's fit begins far under tol, and then grows.
        return change < self._resolution or (change < tol and change <= abs(previous - earlier))

    def model(self, mode_names: tuple[str, ...], labels: Labels, converged: bool) -> CPModel:
        factors = [self.factors[axis] for axis in np.argsort(self.modes)]
        weights, matrices = _normalised(factors, self.rank)
        return CPModel(
            weights=weights * self.norm,
            factors=matrices,
            fit=self.history[-1],
            history=list(self.history),
            n_iter=len(self.history),
            converged=converged,
            n_reads=self.n_reads,
            mode_order=(self.modes[0], *sorted(self.modes[1:])),
            mode_names=mode_names,
            labels=labels,
        )


def _normalised(factors: list[Factor], rank: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Descending weights, and unit columns whose largest entry is positive but in the last mode."""
    lengths = np.sqrt([factor.gram.diagonal()[:rank] for factor in factors])
    order = np.argsort(-lengths.prod(axis=0), kind="stable")
    lengths, flipped, matrices = lengths[:, order], np.ones(rank), []
    for mode, factor in enumerate(factors):
        matrix = factor.matrix.take(order, axis=1).astype(np.float64, copy=False)
        signs = np.where(matrix.max(axis=0) >= -matrix.min(axis=0), 1.0, -1.0)
        signs = flipped if mode == len(factors) - 1 else signs
        flipped = flipped * signs
        vanished = lengths[mode] == 0
        matrix *= signs / np.where(vanished, 1, lengths[mode])
        matrix[np.abs(matrix[:, 0]).argmax(), vanished] = 1  # weight 0, but still a unit column
        matrices.append(matrix)
    return lengths.prod(axis=0), matrices
