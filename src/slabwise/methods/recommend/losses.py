"""What a fit minimises. A loss solves for a slab's rows, and gives their terms of the objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from slabwise.engine.sharded import LocalRows
from slabwise.errors import InputError, note, warn
from slabwise.kernels.implicit import SOLVERS, RatedRows, rated_loss, solve_explicit, squared_errors
from slabwise.store.sources import SparseSlab

USUAL_L2 = 0.055
_NO_GAIN = 1e-4  # of the objective that factors of zeros would have
_SUSPECT_MEAN = 1e6
_PRIOR_RATINGS = 100  # the penalty on a row is as if it had so many more
_MOST_BIAS_PENALTY = 5.0
_HELD_OUT = 10  # one rating in so many, while l2 is chosen
_FEWEST_TO_CHOOSE = 200
_MOST_STEPS = 10


class StarScale(NamedTuple):
    """``spread`` is the ratings' standard deviation, or 1 if all are equal."""

    mean: float
    spread: float
    lowest: float
    highest: float


class RatingSums(NamedTuple):
    n_ratings: int
    n_nonzero: int
    scale: StarScale


class Biases(NamedTuple):
    """What an explicit model adds to ``xᵀy``."""

    scale: StarScale
    users: np.ndarray
    items: np.ndarray


@dataclass(frozen=True)
class ImplicitLoss:
    """``Σ c (p − xᵀy)² + l2 (Σ n ‖x‖² + Σ m ‖y‖²)``, over every pair of a user and an item."""

    rank: int
    l2: float
    alpha: float
    solver: str
    cell_bytes: ClassVar[int] = 0
    start_scale: ClassVar[float] = 0.01

    def solve(
        self, slab: SparseSlab, fixed: LocalRows, gram: np.ndarray, mode: int, rows: np.ndarray
    ) -> float:
        run = (slab.offsets, fixed.places(slab.coords), slab.values)
        SOLVERS[self.solver](run, fixed.rows, gram, self.alpha, self.l2, rows)
        squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
        penalty = self.l2 * float(np.diff(slab.offsets) @ squares)
        return penalty + (rated_loss(run, fixed.rows, self.alpha, rows) if mode == 1 else 0.0)

    def unlisted(self, user_gram: np.ndarray, item_gram: np.ndarray) -> float:
        """``Σ (xᵀy)²`` over every pair, which `solve` has corrected for the rated ones."""
        return float(np.vdot(user_gram, item_gram))

    def biases(self, users: np.ndarray, items: np.ndarray) -> Biases | None:
        return None

    def prepare(self, factor: np.ndarray, mode: int, biases: np.ndarray | None) -> None:
        """Fill in the columns past ``rank``."""

    def check_ratings(self, sums: RatingSums) -> None:
        if not sums.n_nonzero:
            raise InputError("No rating is above zero, so there is nothing to learn from.")
        if (mean := sums.scale.mean * sums.n_ratings / sums.n_nonzero) > _SUSPECT_MEAN:
            note(
                f"The mean rating is {mean:.3g}. If these values are times or ids, name another "
                "column with value=, or count rows with value=False or --no-value."
            )

    def check_result(self, sums: RatingSums, objective: float) -> None:
        """Zero attracts the factors only if l2 is about the mean confidence, or more."""
        at_zero = sums.n_nonzero + self.alpha * sums.scale.mean * sums.n_ratings
        confidence = at_zero / sums.n_ratings
        if objective > (1 - _NO_GAIN) * at_zero and self.l2 > 0.9 * confidence:
            warn(
                f"l2={self.l2:g} is so large that it drives the factors to zero, and the "
                f"recommendations mean nothing. Lower l2 well below {confidence:.3g}, "
                "the mean confidence, or raise alpha."
            )


@dataclass(frozen=True)
class ExplicitLoss:
    """``Σ (r − mean − a − b − xᵀy)²`` over the ratings, and the penalties of `explicit_als`.

    A user's row is ``[x, a, 1]`` and an item's is ``[y, 1, b]``, so that their product has the
    biases, and one solve gives a row's factors and its bias together.
    """

    rank: int
    l2: float
    scale: StarScale
    alpha: ClassVar[None] = None
    solver: ClassVar[str] = "exact"
    cell_bytes: ClassVar[int] = 48

    @property
    def start_scale(self) -> float:
        return 0.1 * math.sqrt(self.scale.spread)

    def solve(
        self, slab: SparseSlab, fixed: LocalRows, gram: np.ndarray, mode: int, rows: np.ndarray
    ) -> float:
        run = self._centred(slab, fixed)
        flat, per_rating = self._solve(run, fixed.rows, mode, rows)
        counts = np.diff(slab.offsets).astype(np.float64)
        penalty = flat @ np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        penalty += per_rating @ np.einsum("i,ij,ij->j", counts, rows, rows)
        return float(penalty) + (squared_errors(run, fixed.rows, rows) if mode == 1 else 0.0)

    def _centred(self, slab: SparseSlab, fixed: LocalRows) -> RatedRows:
        return slab.offsets, fixed.places(slab.coords), slab.values - self.scale.mean

    def _solve(self, run: RatedRows, fixed: np.ndarray, mode: int, rows: np.ndarray) -> np.ndarray:
        """Returns each column's penalty: for a row, and for each of its ratings."""
        penalties = np.zeros((2, rows.shape[1]))
        penalties[:, : self.rank] = self.l2 * self.scale.spread * np.array([[_PRIOR_RATINGS], [1]])
        penalties[0, self.rank + mode] = min(self.l2 * _PRIOR_RATINGS, _MOST_BIAS_PENALTY)
        solve_explicit(run, fixed, penalties[0], penalties[1], self.rank + 1 - mode, rows)
        return penalties

    def unlisted(self, user_gram: np.ndarray, item_gram: np.ndarray) -> float:
        return 0.0

    def biases(self, users: np.ndarray, items: np.ndarray) -> Biases | None:
        return Biases(self.scale, users[:, self.rank].copy(), items[:, self.rank + 1].copy())

    def prepare(self, factor: np.ndarray, mode: int, biases: np.ndarray | None) -> None:
        factor[:, self.rank + mode] = 0 if biases is None else biases
        factor[:, self.rank + 1 - mode] = 1

    def check_ratings(self, sums: RatingSums) -> None:
        if sums.scale.mean > _SUSPECT_MEAN:
            note(
                f"The mean rating is {sums.scale.mean:.3g}. If these values are times or ids, name "
                "another column with value= or --value."
            )

    def check_result(self, sums: RatingSums, objective: float) -> None:
        """Factors of zeros leave the biases, which are a model too."""


RatingLoss = ImplicitLoss | ExplicitLoss


class HeldOutLoss(ExplicitLoss):
    """Solves without a tenth of the ratings, and gives the squared errors on that tenth."""

    def solve(
        self, slab: SparseSlab, fixed: LocalRows, gram: np.ndarray, mode: int, rows: np.ndarray
    ) -> float:
        run, held = self._centred(slab, fixed), _held_out(slab, mode)
        offsets = np.searchsorted(np.flatnonzero(held), run[0])
        self._solve(
            (run[0] - offsets, run[1][:, 0][~held, None], run[2][~held]), fixed.rows, mode, rows
        )
        if mode == 0:
            return 0.0
        return squared_errors((offsets, run[1][held], run[2][held]), fixed.rows, rows)


def _held_out(slab: SparseSlab, mode: int) -> np.ndarray:
    """A hash of each pair, so that the ratings by user and by item hold out the same ones."""
    odd = np.array([0x9E3779B1, 0x85EBCA77], np.uint32)
    indices = np.arange(slab.slices.start, slab.slices.stop, dtype=np.uint32)
    mixed = (indices * odd[mode]).repeat(np.diff(slab.offsets))
    mixed += slab.coords[:, 0] * odd[1 - mode]
    mixed ^= mixed >> 15
    mixed *= np.uint32(0x2C1B3C6D)
    return mixed < 2**32 // _HELD_OUT


def with_chosen_l2(
    loss: ExplicitLoss, n_ratings: int, iterate: Callable[[RatingLoss], float]
) -> ExplicitLoss:
    """Halve l2, or else double it, for as long as that clearly helps on held-out ratings.

    ``iterate`` runs one iteration, from where the last left off, so the fit goes on from here.
    """

    def error(l2: float, n_iter: int) -> float:
        return [iterate(HeldOutLoss(loss.rank, l2, loss.scale)) for _ in range(n_iter)][-1]

    if n_ratings < _FEWEST_TO_CHOOSE:
        return loss
    clearly = 1 - max(0.005, 0.5 / math.sqrt(n_ratings / _HELD_OUT))
    best, least = loss.l2, error(loss.l2, 5)
    for step in (0.5, 2.0):
        for _ in range(_MOST_STEPS):
            if not (found := error(step * best, 2)) < clearly * least:
                break
            best, least = step * best, found
        if best != loss.l2:
            break
    return replace(loss, l2=best)
