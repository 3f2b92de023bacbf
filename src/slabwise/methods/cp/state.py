"""One start between two sweeps: when it may stop, and the model that it stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slabwise.methods.cp.matching import match_of
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import Options
from slabwise.methods.cp.update import Factor, column_lengths
from slabwise.store.labels import Labels

REVIVAL_SWEEPS = 12  # a component that has vanished gets this long to come back


@dataclass(frozen=True)
class State:
    """``factors`` are by axis, and ``modes`` gives each axis's mode. ``norm`` is the data's.

    ``penalty`` is the ``l2`` term, in units of the squared norm. ``unobserved`` has, by axis, the
    rows with no observed cell. ``previous`` and ``streak`` are the acceleration's memory.
    ``runaways`` are the components that lie almost wholly in missing cells, and ``restarts`` counts
    how often the start was begun again on their account.
    """

    factors: list[Factor]
    modes: tuple[int, ...]
    rank: int
    norm: float
    history: list[float]
    penalty: float = 0.0
    unobserved: tuple[np.ndarray, ...] = ()
    previous: list[np.ndarray] | None = None
    streak: int = 0
    runaways: tuple[int, ...] = ()
    restarts: int = 0

    @property
    def dtype(self) -> np.dtype:
        """The precision of the kernels."""
        return self.factors[0].matrix.dtype

    @property
    def loss(self) -> float:
        """What the fit minimises."""
        return (1 - self.history[-1]) ** 2 + self.penalty

    @property
    def _resolution(self) -> float:
        """The least change in fit that is not rounding. It is large where the error is small."""
        error, rounding = 1 - self.history[-1], 2 * float(np.finfo(self.dtype).eps)
        return math.sqrt(error**2 + rounding * max(1 - error**2, 0)) - error

    def is_slow(self, tol: float) -> bool:
        """Whether the fit's last change is under ``tol``, or is only rounding."""
        return abs(self.history[-1] - self.history[-2]) < max(tol, self._resolution)

    def _can_be_judged(self, tol: float) -> bool:
        """An accelerated sweep may gain little because it overshot, so only plain ones count."""
        return tol > 0 and len(self.history) > 1 and not self.streak

    def needs_float64(self, tol: float) -> bool:
        """Whether float32 has done what it can, but cannot show that ``tol`` is met."""
        if self.dtype == np.float64 or not self._can_be_judged(tol):
            return False
        return tol < self._resolution and (
            self.is_slow(tol) or (self.history[-1] < self.history[-2] and not self.penalty)
        )

    def has_converged(self, tol: float) -> bool:
        """Whether the fit's last change is under ``tol``, or under what float64 can resolve."""
        if not self._can_be_judged(tol) or self.needs_float64(tol):
            return False
        earlier, previous, fit = [0.0, *self.history[-3:]][-3:]
        change = abs(fit - previous)
        # From a random start, a very sparse tensor's fit begins far under tol, and then grows.
        still = change < self._resolution or (change < tol and change <= abs(previous - earlier))
        return still and (
            len(self.history) > REVIVAL_SWEEPS
            or bool(column_lengths(self.factors, self.rank).all())
        )


def ranked(states: Sequence[State]) -> list[int]:
    """The places of ``states``, the best first."""
    return sorted(range(len(states)), key=lambda n: states[n].loss)


def best_model(
    states: Sequence[State],
    converged: Sequence[bool],
    options: Options,
    *,
    n_reads: int,
    mode_names: tuple[str, ...],
    labels: Labels,
) -> CPModel:
    """The model of the best of several starts, with how the others compare."""
    order = ranked(states)
    best, *others = (states[n] for n in order)
    axes = np.argsort(best.modes)
    factors = [best.factors[axis] for axis in axes]
    columns = np.argsort(-column_lengths(factors, best.rank).prod(axis=0), kind="stable")
    weights, matrices = _normalised(factors, columns, options.non_negative)
    matches = [match_of(best.factors, other.factors, best.rank, best.rank) for other in others]
    return CPModel(
        weights=weights * best.norm,
        factors=matrices,
        fit=best.history[-1],
        history=list(best.history),
        n_iter=len(best.history),
        converged=converged[order[0]],
        n_reads=n_reads,
        mode_order=(best.modes[0], *sorted(best.modes[1:])),
        mode_names=mode_names,
        labels=labels,
        non_negative=options.non_negative,
        l2=options.l2,
        missing=options.missing,
        unobserved={m: best.unobserved[a] for m, a in enumerate(axes) if len(best.unobserved[a])},
        runaways=tuple(np.flatnonzero(np.isin(columns, best.runaways)).tolist()),
        other_fits=tuple(other.history[-1] for other in others),
        other_matches=tuple(matches),
    )


def _normalised(
    factors: list[Factor], order: np.ndarray, non_negative: tuple[int, ...]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Weights and unit columns, in ``order``. The last unbounded mode takes the signs."""
    lengths, flipped = column_lengths(factors, len(order))[:, order], np.ones(len(order))
    matrices = []
    signed = max(set(range(len(factors))) - set(non_negative), default=None)
    for mode, factor in enumerate(factors):
        matrix = factor.matrix.take(order, axis=1).astype(np.float64, copy=False)
        signs = np.where(matrix.max(axis=0) >= -matrix.min(axis=0), 1.0, -1.0)
        signs = flipped if mode == signed else signs
        flipped = flipped * signs
        vanished = lengths[mode] == 0
        matrix *= np.where(vanished, 0, signs) / np.where(vanished, 1, lengths[mode])
        matrix[np.abs(matrix[:, 0]).argmax(), vanished] = 1  # weight 0, but still a unit column
        matrices.append(matrix)
    return lengths.prod(axis=0), matrices
